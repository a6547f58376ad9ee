"""Pauses a training job after the second checkpoint that this process writes for it. See ../breakpoints.py.

Python imports this module at startup if its directory is on PYTHONPATH, so it also runs in every Ray worker.
"""

import os
import time
from collections import Counter
from pathlib import Path

_original_replace = os.replace
_checkpoint_counts = Counter()


def _pause_job(job_directory):
    """Block until the test deletes the marker, a symbolic link from this process's PID to `job_directory`."""
    marker = Path(os.environ["TEST_BREAKPOINT_DIRECTORY"], str(os.getpid()))
    try:
        marker.symlink_to(job_directory)
    except FileNotFoundError:  # the test has disabled the breakpoints
        return
    while marker.is_symlink():
        time.sleep(0.05)


def _replace_and_pause(source, destination, **options):
    _original_replace(source, destination, **options)
    if (path := Path(os.fsdecode(destination))).match("resume*.safetensors"):
        _checkpoint_counts[path.parent] += 1
        if _checkpoint_counts[path.parent] == 2:
            _pause_job(path.parent.absolute())


os.replace = _replace_and_pause
