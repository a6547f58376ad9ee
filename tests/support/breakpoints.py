"""Breakpoints in training, so that a test injects a fault at a known step regardless of the machine's speed.

A process with `Breakpoints.environment` pauses each training job once, after writing two checkpoints for it. With
`CHECKPOINT_EVERY_STEP`, that is two steps after the step at which the process started or resumed the job.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from raystereo.model.checkpoint import load_checkpoint
from tests.support.studies import wait_until

CHECKPOINT_EVERY_STEP = "resources.checkpoint_seconds=0"


@dataclass(frozen=True)
class PausedJob:
    process: psutil.Process
    directory: Path
    checkpoints: dict[int, Path]  # by step

    @property
    def name(self):
        return self.directory.name.rpartition("-")[0] or "stage1"

    @property
    def step(self):
        return max(self.checkpoints)

    @property
    def start_step(self):
        """The step at which the process started or resumed the job."""
        return min(self.checkpoints) - 1


class Breakpoints:
    def __init__(self, directory):
        self._directory, self._reported_markers = directory / "breakpoints", set()
        self._directory.mkdir()
        python_path = [str(Path(__file__).with_name("breakpoint_hook")), os.environ.get("PYTHONPATH")]
        self.environment = os.environ | {
            "TEST_BREAKPOINT_DIRECTORY": str(self._directory),
            "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        }

    def _list_new_markers(self):
        return list({(link.name, link.readlink()) for link in self._directory.iterdir()} - self._reported_markers)

    def wait_for_pause(self, while_running):
        """Return the next job that pauses."""
        pid, directory = marker = wait_until(self._list_new_markers, while_running=while_running)[0]
        self._reported_markers.add(marker)
        checkpoints = {load_checkpoint(path).progress["step"]: path for path in directory.glob("resume*.safetensors")}
        return PausedJob(psutil.Process(int(pid)), directory, checkpoints)

    def release_job(self, job):
        (self._directory / str(job.process.pid)).unlink()

    def disable_all(self):
        """Release all paused jobs, and pause no others."""
        self._directory.rename(self._directory.with_name("disabled-breakpoints"))
