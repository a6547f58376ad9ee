"""The training loop, with its losses, optimizer, data loading and resume checkpoints."""
