"""Detects a running Ray cluster without importing Ray, whose environment depends on the result."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def find_address_file() -> Path | None:
    """Return the file in which `ray start` recorded its cluster's address. Only `ray stop` deletes it."""
    for directory in (os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR"), "/tmp"):
        if directory and (address_file := Path(directory, "ray", "ray_current_cluster")).is_file():
            return address_file
        if "RAY_TMPDIR" in os.environ:
            break
    return None


def find_cluster_address() -> str | None:
    """Return the address in `RAY_ADDRESS`, or the one that `ray start` recorded on this machine, or None."""
    address = os.environ.get("RAY_ADDRESS")
    if address and address != "auto":
        return None if address == "local" else address
    address_file = find_address_file()
    return address_file.read_text().strip() if address_file else address or None


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set environment variables in the block, for the addresses that Ray takes in no other way."""
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_values)
