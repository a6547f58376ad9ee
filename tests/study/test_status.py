import shutil
import time
from dataclasses import replace

import pytest
from pytest import approx

from raystereo import plan_study
from raystereo.study.config import save_settings
from raystereo.study.lock import lock_study
from raystereo.study.status import JobStatus, SearchBudget, StudyStatus, read_status
from raystereo.study.tables import write_tables
from tests.support.studies import TINY, read_study_table, run_cli


def build_status(trials, max_concurrency, stage1=None, budget=None):
    stage1_jobs = [stage1 or JobStatus("stage1", "done", 100, 100, 10, 50.0)]
    return StudyStatus(True, True, 0, 0, stage1_jobs, trials, budget, max_concurrency)


@pytest.mark.parametrize(
    ("running_count", "max_concurrency", "expected_seconds"), [(2, 2, 700), (2, 8, 700), (4, 4, 300), (0, 8, 200)]
)
def test_remaining_time_uses_throughput_and_observed_concurrency(running_count, max_concurrency, expected_seconds):
    """Eight trials of 200 s each remain, and `running_count` of them are half complete."""
    trials = [JobStatus("", "done", 100, 100, 10, 200.0)]
    trials += [JobStatus("", "running", 50, 100, 10, 100.0)] * running_count
    trials += [JobStatus("", "waiting", 0, 100, 10, 0)] * (8 - running_count)
    assert build_status(trials, max_concurrency).estimate_remaining_seconds() == approx(expected_seconds)


def test_remaining_time_uses_stage1_throughput_before_first_trial():
    trials = [JobStatus("", "waiting", 0, 100, 20, 0)] * 4
    status = build_status(trials, 2, JobStatus("stage1", "running", 40, 100, 10, 40.0))
    assert status.estimate_remaining_seconds() == approx(60 + 400)
    assert build_status(trials, 2, JobStatus("stage1", "running", 0, 100, 10, 0)).estimate_remaining_seconds() is None


@pytest.mark.parametrize(
    ("max_trials", "deadline_s", "expected_seconds"),
    [(8, None, 700), (8, 9000, 700), (8, 300, 300), (None, 300, 300), (None, -5, 75)],
)
def test_remaining_time_of_a_search_ends_at_its_first_limit(monkeypatch, max_trials, deadline_s, expected_seconds):
    """The ended trials took 125 s on average, and the running one has 75 s left."""
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    trials = [JobStatus("", "done", 100, 100, 10, 200.0), JobStatus("", "pruned", 25, 100, 10, 50.0)]
    trials.append(JobStatus("", "running", 25, 100, 10, 25.0))
    budget = SearchBudget(max_trials, deadline_s and 200, deadline_s and 1000 + deadline_s)
    assert build_status(trials, 1, budget=budget).estimate_remaining_seconds() == approx(expected_seconds)


def test_search_with_budget_left_is_not_finished(study, tmp_path):
    directory = shutil.copytree(study, tmp_path / "study")
    plan = plan_study("smoke", [*TINY, "space.light=polarized", "search.trials=2"], directory)
    save_settings(directory / "config.yaml", plan.settings)
    write_tables(plan)
    assert read_status(plan.store).budget == SearchBudget(2, None)
    outcome = {"number": 0, "state": "complete", "error": 1.0, "settings": {"scenes": 3, "injection": "aligned"}}
    summary = {"trials": [outcome], "budget": {"max_trials": 2, "is_finished": False}}
    write_tables(replace(plan, trials=plan.candidates[:1], search=summary))
    output = run_cli("status", directory).stdout
    assert all(text in output for text in ("stopped; run the same command", "1 of 2 trials", "Time left"))
    assert [f"trials/{trial.name}" for trial in read_status(plan.store).trials] == [plan.candidates[0].key]


def test_status_lists_each_distinct_stage1(study, tmp_path):
    variants = "space.variants={same: {}, slow: {stage2.learning_rate: 0.001}, wide: {model.width: 16}}"
    plan = plan_study("smoke", [*TINY, variants], shutil.copytree(study, tmp_path / "study"))
    write_tables(plan)
    status = read_status(plan.store)
    assert [(job.name, job.status) for job in status.stage1_jobs] == [
        ("stage1-same", "done"),
        ("stage1-wide", "waiting"),
    ]
    assert status.stage1.name == "stage1-wide" and len(status.filter_trials("done")) == 4 and not status.is_finished


def test_trained_trial_is_done_only_once_it_is_evaluated(study, tmp_path):
    directory = shutil.copytree(study, tmp_path / "study")
    evaluation_key = read_study_table(directory)[0]["evaluation"]
    shutil.rmtree(directory / evaluation_key)
    plan = plan_study("smoke", TINY, directory)
    assert [trial.status for trial in read_status(plan.store).trials] == ["waiting", "done", "done", "done"]
    with lock_study(plan.store):
        plan.store.write_state(evaluation_key, {})
        write_tables(plan)
        trial = read_status(plan.store).trials[0]
    assert (trial.status, trial.step, len(read_study_table(plan.store.root))) == ("running", 4, 3)


def test_status_reports_trial_states_and_detects_stopped_run(study, tmp_path):
    directory = shutil.copytree(study, tmp_path / "study")
    plan = plan_study("smoke", [*TINY, "space.seed=[0,1]"], directory)
    with lock_study(plan.store):
        write_tables(plan)
        plan.store.write_state(plan.trials[4].key, {"step": 1, "seconds": 100.0})
        plan.store.record_failure(plan.trials[5].key, "it [broke]")
        output = run_cli("status", directory).stdout
    for text in ("4 done, 1 running, 1 failed, 2 waiting", "aligned-3-seed1: step 1 of 4", "it [broke]", "Time left"):
        assert text in output
    assert read_status(plan.store).filter_trials("running") == []
    assert "stopped; run the same command to resume" in run_cli("status", directory).stdout
    assert ": finished" in run_cli("status", study).stdout
