"""Metrics against ground truth, and the SGBM baseline."""
