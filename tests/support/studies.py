"""Settings for studies that train in seconds, and helpers that run and read them."""

import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import raystereo
from raystereo import plan_study
from raystereo.storage.paths import resolve_path
from raystereo.study.results import read_rows

ROOT = Path(__file__).parents[2]
TINY = [
    "rig.size=64x32",
    "stage1.simulated_size=64x32",
    *(f"{stage}.{setting}" for stage in ("stage1", "stage2") for setting in ("steps=4", "crop=64x32")),
]


def plan_without_disk_check(preset, *overrides):
    """Plan a study even if the disk is too small for its scenes."""
    with TemporaryDirectory() as directory, patch("raystereo.study.plan.check_disk_space"):
        return plan_study(preset, overrides, directory)


def copy_study(study, parent, *excluded_patterns):
    return shutil.copytree(study, parent / "study", ignore=shutil.ignore_patterns(*excluded_patterns))


def retrain_locally(study, parent, subdirectory):
    """Return a copy of `study` in which the jobs of `subdirectory` were trained again in this process."""
    copy = copy_study(study, parent, "ray", subdirectory)
    raystereo.train(copy / "config.yaml")
    return copy


def read_study_table(study, name="results"):
    return read_rows(resolve_path(study), name)


def get_manifest_mtimes(study):
    """Return the modification time of each complete job's manifest, by job key."""
    return {path.parent.relative_to(study).as_posix(): path.stat().st_mtime_ns for path in study.rglob("manifest.json")}


def build_cli_command(*arguments):
    return [str(Path(sys.executable).with_name("raystereo")), *map(str, arguments)]


def run_cli(*arguments, cwd=None, env=None):
    return subprocess.run(build_cli_command(*arguments), capture_output=True, text=True, cwd=cwd, env=env, timeout=900)


def read_comparable_tables(study):
    """Return all the tables without `train_seconds`, the only column that is not deterministic."""
    rows = [row | {"train_seconds": None} for row in read_study_table(study)]
    return rows, *(read_study_table(study, name) for name in ("scores", "slices", "stage1"))


def wait_until(condition, timeout_s=600, while_running=None):
    """Poll `condition` and return its first true result. Fail if the process `while_running` exits first."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_s} s"
        assert while_running is None or while_running.poll() is None, (
            f"the process exited with code {while_running.returncode} before the condition was true"
        )
        time.sleep(0.1)
    return result
