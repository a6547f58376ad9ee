"""One study on Ray that is interrupted in every way, and still produces the tables of an uninterrupted one.

Starting Ray dominates the run time, so each fixture continues the study where the previous fixture left it.
"""

import contextlib
import ipaddress
import signal
from types import SimpleNamespace

import psutil
import pytest

from tests.support.breakpoints import Breakpoints
from tests.support.faults import INTERRUPTIBLE, simulate_partial_writes
from tests.support.processes import get_live_processes, kill_tree, start_cli
from tests.support.studies import copy_study, get_manifest_mtimes, read_comparable_tables, read_study_table, run_cli

WORKER_KILL_COUNT = 3  # one more than the restarts that Ray Train is allowed


def list_listening_addresses(processes):
    addresses = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                if connection.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(connection.laddr.ip)
                    addresses.append((getattr(address, "ipv4_mapped", None) or address, process.name()))
    return addresses


def build_arguments(directory):
    return "ablate", "smoke", *INTERRUPTIBLE, "--out", directory


def start_ablate(directory, breakpoints):
    # One CPU runs the trials in order, and gives Stage 1 the thread count, and thus the rounding, of `raystereo train`.
    return start_cli(*build_arguments(directory), env=breakpoints.environment | {"RAY_OVERRIDE_RESOURCES": '{"CPU":1}'})


def interrupt_process(process):
    """Send SIGINT, as Ctrl-C does. Return the exit code, and the descendants that are still alive."""
    children = process.children(recursive=True)
    process.send_signal(signal.SIGINT)
    return process.wait(300), get_live_processes(children)


@pytest.fixture(scope="module")
def directory(study, tmp_path_factory):
    return copy_study(study, tmp_path_factory.mktemp("faults"), "stage1", "trials")


@pytest.fixture(scope="module")
def breakpoints(directory):
    return Breakpoints(directory.parent)


@pytest.fixture(scope="module")
def stage1_interrupt(directory, breakpoints):
    """Run 1: Ctrl-C during Stage 1."""
    with start_ablate(directory, breakpoints) as process:
        job = breakpoints.wait_for_pause(process)
        added_niceness = job.process.nice() - process.nice()
        return SimpleNamespace(job=job, added_niceness=added_niceness, outcome=interrupt_process(process))


@pytest.fixture(scope="module")
def trial_interrupt(stage1_interrupt, directory, breakpoints):
    """Run 2: Ctrl-C during the first trial."""
    with start_ablate(directory, breakpoints) as process:
        resumed_job = breakpoints.wait_for_pause(process)
        breakpoints.release_job(resumed_job)
        job = breakpoints.wait_for_pause(process)
        addresses = list_listening_addresses([process, *process.children(recursive=True)])
        outcome = interrupt_process(process)
    rows = read_study_table(directory)
    return SimpleNamespace(resumed_job=resumed_job, job=job, addresses=addresses, outcome=outcome, rows=rows)


@pytest.fixture(scope="module")
def crash(trial_interrupt, directory, breakpoints):
    """Run 3: SIGKILL of all processes during the second trial, which leaves partially written files."""
    with start_ablate(directory, breakpoints) as process:
        resumed_job = breakpoints.wait_for_pause(process)
        breakpoints.release_job(resumed_job)
        job = breakpoints.wait_for_pause(process)
        assert get_live_processes(kill_tree(process)) == []
    simulate_partial_writes(job)
    return SimpleNamespace(resumed_job=resumed_job, job=job, manifest_mtimes=get_manifest_mtimes(directory))


@pytest.fixture(scope="module")
def worker_kills(crash, directory, breakpoints):
    """Run 4: the second trial's worker is killed repeatedly, a concurrent run is attempted, and the study completes."""
    with start_ablate(directory, breakpoints) as process:
        jobs = [breakpoints.wait_for_pause(process)]
        concurrent_result = run_cli(*build_arguments(directory))
        for _ in range(WORKER_KILL_COUNT):
            jobs[-1].process.kill()
            assert get_live_processes([jobs[-1].process]) == []
            jobs.append(breakpoints.wait_for_pause(process))
        breakpoints.disable_all()
        assert process.wait(600) == 0, process.stderr.read()
    return SimpleNamespace(jobs=jobs, concurrent_result=concurrent_result)


def test_ctrl_c_in_stage1_exits_with_130_and_leaves_no_process(stage1_interrupt):
    assert (stage1_interrupt.job.name, stage1_interrupt.outcome) == ("stage1", (130, []))


def test_worker_has_the_priority_of_its_driver(stage1_interrupt):
    assert stage1_interrupt.added_niceness == 0


def test_stage1_resumes_after_ctrl_c(stage1_interrupt, trial_interrupt):
    job, resumed_job = stage1_interrupt.job, trial_interrupt.resumed_job
    assert (resumed_job.directory, resumed_job.start_step) == (job.directory, job.step)


def test_ctrl_c_in_a_trial_exits_with_130_and_leaves_no_process(trial_interrupt):
    assert (trial_interrupt.job.name, trial_interrupt.outcome) == ("aligned-3-seed0", (130, []))


def test_interrupted_trial_has_no_row(trial_interrupt):
    assert trial_interrupt.rows == []


def test_ray_listens_only_on_loopback(trial_interrupt):
    assert trial_interrupt.addresses
    assert [(address, name) for address, name in trial_interrupt.addresses if not address.is_loopback] == []


def test_trial_resumes_after_ctrl_c(trial_interrupt, crash):
    job, resumed_job = trial_interrupt.job, crash.resumed_job
    assert (resumed_job.directory, resumed_job.start_step) == (job.directory, job.step)


def test_trial_resumes_from_the_older_checkpoint_if_the_newest_is_truncated(crash, worker_kills):
    resumed_job = worker_kills.jobs[0]
    assert (resumed_job.directory, resumed_job.start_step) == (crash.job.directory, crash.job.step - 1)


def test_jobs_that_were_complete_before_a_crash_are_kept(crash, worker_kills, directory):
    assert any(job_key.startswith("trials/") for job_key in crash.manifest_mtimes)
    assert get_manifest_mtimes(directory).items() >= crash.manifest_mtimes.items()


def test_resumed_trial_leaves_no_temporary_files(crash, worker_kills):
    names = sorted(path.name for path in crash.job.directory.iterdir())
    assert names == ["evaluations", "events.out.tfevents.0", "manifest.json", "model.safetensors", "resume.safetensors"]


def test_each_killed_worker_is_replaced_and_resumes_from_its_checkpoint(worker_kills):
    jobs = worker_kills.jobs
    assert [job.start_step for job in jobs[1:]] == [job.step for job in jobs[:-1]]


def test_concurrent_run_on_the_same_study_is_rejected(worker_kills):
    result = worker_kills.concurrent_result
    assert result.returncode == 2 and "another run is using" in result.stderr


def test_interrupted_study_has_the_tables_of_an_uninterrupted_one(worker_kills, directory, uninterrupted_tables):
    assert read_comparable_tables(directory) == uninterrupted_tables
