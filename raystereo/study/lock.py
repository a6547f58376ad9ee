"""Mutual exclusion between runs of a study.

On one machine or one file system, a file lock is sufficient. Object storage has no locks, so each run also renews a
lease file from a heartbeat thread. Other machines, workers and `raystereo status` read it to detect a live run.
A run that was suspended until another took over has lost its lease, and ends without another write.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from raystereo.errors import SettingsError, TrainingError, require
from raystereo.storage.cache import get_cache_path, get_machine_id
from raystereo.storage.files import remove_temporary_files, write_json
from raystereo.storage.paths import StoragePath, guard_writes
from raystereo.study.interrupts import run_watchdog
from raystereo.study.store import Store

HEARTBEAT_INTERVAL_S, LEASE_TIMEOUT_S = 5.0, 30.0

_LEASE_DIRECTORY = ".launches"


def _read_leases(store: Store) -> dict[str, dict[str, Any]]:
    directory = store.root / _LEASE_DIRECTORY
    run_ids = [path.name for path in directory.iterdir() if not path.name.startswith(".")] if directory.is_dir() else []
    return {run_id: lease for run_id in run_ids if (lease := store.read_optional_json(_LEASE_DIRECTORY, run_id))}


def get_active_run_id(store: Store) -> str | None:
    return next(
        (run_id for run_id, lease in _read_leases(store).items() if time.time() - lease["at"] < LEASE_TIMEOUT_S), None
    )


def require_study_visible(store: Store) -> None:
    """Check that a worker shares the study's storage. A copy at the same path fails: it lacks this run's lease."""
    require(
        store.run_id and store.get_path(_LEASE_DIRECTORY, store.run_id).is_file(),
        f"a worker cannot see {store.root}. Give --out a bucket (s3://…), or a directory that all nodes share",
    )


def _wait_for_stale_leases(store: Store) -> None:
    """Delete the leases of other runs once they are stale. Raise `SettingsError` if one is renewed while waiting.

    The caller writes its lease first, so at least one of two concurrent runs detects the other.
    """
    for run_id, lease in _read_leases(store).items():
        if run_id == store.run_id:
            continue
        # A run that shares our file lock has exited, because we hold the lock. For any other run, clock skew makes
        # the timestamp unreliable, so poll the lease for a renewal.
        if not isinstance(store.root, Path) and lease["machine"] != get_machine_id():
            deadline = time.monotonic() + min(
                max(LEASE_TIMEOUT_S - (time.time() - lease["at"]), 2 * HEARTBEAT_INTERVAL_S), LEASE_TIMEOUT_S
            )
            while (current_lease := store.read_optional_json(_LEASE_DIRECTORY, run_id)) and time.monotonic() < deadline:
                require(current_lease == lease, _format_in_use_message(store))
                time.sleep(HEARTBEAT_INTERVAL_S / 5)
        store.get_path(_LEASE_DIRECTORY, run_id).unlink(missing_ok=True)


def _format_in_use_message(store: Store) -> str:
    return f"another run is using {store.root}; wait for it, or choose another output directory"


class _Lease:
    def __init__(self, store: Store, run_id: str) -> None:
        self.path = store.get_path(_LEASE_DIRECTORY, run_id)
        self._store, self._lock, self._is_lost = store, threading.Lock(), False
        self._write_file()

    def _write_file(self) -> None:
        now = time.time()  # the monotonic clock stops while the machine sleeps
        write_json(self.path, {"machine": get_machine_id(), "at": now})
        self._renewed_at = now

    def renew_lease(self) -> None:
        """Raise `TrainingError` if another run has deleted the lease, or is about to because it has expired."""
        with self._lock:
            is_expired = time.time() - self._renewed_at > LEASE_TIMEOUT_S
            self._is_lost = (
                self._is_lost
                or not self.path.is_file()
                or (is_expired and _read_leases(self._store).keys() != {self.path.name})
            )
            if self._is_lost:
                raise TrainingError(
                    f"this run lost its lease on {self._store.root}, so it has stopped: another run took over while "
                    "it was suspended or offline, or the study was deleted"
                )
            self._write_file()

    def guard_write(self, path: StoragePath) -> None:
        """No run deletes a lease that is under two heartbeats old, so only an older one is verified."""
        if path != self.path and (self._is_lost or time.time() - self._renewed_at > 2 * HEARTBEAT_INTERVAL_S):
            self.renew_lease()


@contextmanager
def _hold_lease(store: Store) -> Iterator[None]:
    store.run_id = uuid.uuid4().hex
    lease = _Lease(store, store.run_id)
    try:
        with guard_writes(store.root, lease.guard_write), run_watchdog(lease.renew_lease, HEARTBEAT_INTERVAL_S):
            yield
    finally:
        lease.path.unlink(missing_ok=True)


@contextmanager
def lock_study(store: Store) -> Iterator[None]:
    """Create the study if needed and lock it. Raise `SettingsError` if another run holds the lock."""
    store.create_root()
    try:
        lock = FileLock(get_cache_path(store.root / ".lock")).acquire(blocking=False)
    except Timeout:
        raise SettingsError(_format_in_use_message(store)) from None
    with lock:
        if isinstance(store.root, Path):
            remove_temporary_files(store.root)
        with _hold_lease(store):
            _wait_for_stale_leases(store)
            yield
