"""Local and remote paths, atomic writes, the node cache, checksums and CSV input."""
