"""Statistical analysis of a table of trials, as described in docs/answer.md. Does not import PyTorch."""
