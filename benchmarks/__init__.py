"""Benchmarks for the figures in docs/. Times are on one core, with any baseline measured in the same run."""
