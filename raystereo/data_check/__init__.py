"""Dataset validation before training or evaluation."""

# Increment whenever the same data can yield different faults: it is part of the job key of a passed check.
REVISION = 2
