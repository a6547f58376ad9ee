"""After a crash or a full disk, the same command resumes and produces the tables of an uninterrupted study."""

import errno
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.breakpoints import Breakpoints, PausedJob
from tests.support.faults import INTERRUPTIBLE, simulate_partial_writes
from tests.support.processes import get_live_processes, kill_tree, start_cli
from tests.support.studies import copy_study, get_manifest_mtimes, read_comparable_tables


@dataclass(frozen=True)
class Recovery:
    study: Path
    last_valid_step: int
    manifest_mtimes: dict  # after the fault
    resumed_job: PausedJob


def start_training(study, breakpoints):
    return start_cli("train", "smoke", *INTERRUPTIBLE, "--out", study, env=breakpoints.environment)


def pause_second_trial(breakpoints, process):
    breakpoints.release_job(breakpoints.wait_for_pause(process))
    return breakpoints.wait_for_pause(process)


def resume_study(study, breakpoints, last_valid_step):
    manifest_mtimes = get_manifest_mtimes(study)
    with start_training(study, breakpoints) as process:
        resumed_job = breakpoints.wait_for_pause(process)
        breakpoints.disable_all()
        assert process.wait(600) == 0, process.stderr.read()
    return Recovery(study, last_valid_step, manifest_mtimes, resumed_job)


def fill_disk(path):
    with path.open("wb", buffering=0) as file, pytest.raises(OSError) as raised:
        while True:
            file.write(bytes(2**20))
    assert raised.value.errno == errno.ENOSPC


@pytest.fixture(scope="module")
def kill_recovery(study, tmp_path_factory):
    directory = tmp_path_factory.mktemp("kill")
    study, breakpoints = copy_study(study, directory, "trials"), Breakpoints(directory)
    with start_training(study, breakpoints) as process:
        job = pause_second_trial(breakpoints, process)
        assert get_live_processes(kill_tree(process)) == []
    simulate_partial_writes(job)
    return resume_study(study, breakpoints, job.step - 1)


@pytest.fixture(scope="module")
def full_disk(study, tmp_path_factory):
    """The exit code and stderr of a command whose disk filled up, and the recovery after space was freed."""
    directory = tmp_path_factory.mktemp("full-disk")
    disk, breakpoints = directory / "disk", Breakpoints(directory)
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
    try:
        study = copy_study(study, disk, "trials")
        with start_training(study, breakpoints) as process:
            job = pause_second_trial(breakpoints, process)
            fill_disk(disk / "filler")
            breakpoints.release_job(job)
            stderr = process.communicate(timeout=600)[1]
        (disk / "filler").unlink()
        yield process.returncode, stderr, resume_study(study, breakpoints, job.step)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.fixture(params=["kill", pytest.param("full_disk", marks=pytest.mark.slow)])
def recovery(request):
    if request.param == "kill":
        return request.getfixturevalue("kill_recovery")
    return request.getfixturevalue("full_disk")[-1]


@pytest.mark.slow
def test_train_reports_a_full_disk_without_a_traceback(full_disk):
    exit_code, stderr, _ = full_disk
    assert exit_code == 1
    assert "No space left" in stderr and "Traceback" not in stderr


def test_train_resumes_from_the_last_valid_checkpoint(recovery):
    assert recovery.resumed_job.start_step == recovery.last_valid_step > 0


def test_train_keeps_the_jobs_that_were_complete(recovery):
    assert any(job_key.startswith("trials/") for job_key in recovery.manifest_mtimes)
    assert get_manifest_mtimes(recovery.study).items() >= recovery.manifest_mtimes.items()


def test_resumed_study_has_the_tables_of_an_uninterrupted_one(recovery, uninterrupted_tables):
    assert read_comparable_tables(recovery.study) == uninterrupted_tables


def test_resumed_trial_leaves_no_temporary_files(recovery):
    names = sorted(path.name for path in recovery.resumed_job.directory.iterdir())
    assert names == ["evaluations", "events.out.tfevents.0", "manifest.json", "model.safetensors", "resume.safetensors"]
