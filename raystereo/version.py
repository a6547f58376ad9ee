"""The package version, which pyproject.toml reads too."""

__version__ = "0.9.1"
