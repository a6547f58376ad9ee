"""Failed trials, data-parallel trials and searches on real Ray processes."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import optuna
import psutil
import pytest
from optuna.trial import TrialState
from pytest import approx

import raystereo
from raystereo import plan_study
from tests.support.dashboard import API_KEY
from tests.support.studies import (
    ROOT,
    TINY,
    copy_study,
    get_manifest_mtimes,
    read_study_table,
    retrain_locally,
    run_cli,
)

ONE_TRIAL = [*TINY, "space.scenes=[3]", "space.light=polarized"]
SEARCH = [
    *TINY,
    "space.light=polarized",
    "stage2.steps=20",
    "stage2.validations=4",
    "search.trials=4",
    "search.settings.learning_rate={low: 1e-4, high: 1e-2, log: true}",
    "search.settings.optimizer=[muon, adamw]",
]


def test_failed_trial_reports_its_error_and_the_other_completes(study, tmp_path):
    study = copy_study(study, tmp_path)
    raystereo.train("smoke", [*ONE_TRIAL, "space.seed=1"], study)
    shard = study / plan_study(study / "config.yaml").trials[0].glass.shards[0] / "scenes.arrow"
    shard.write_bytes(bytes(shard.stat().st_size))
    result = run_cli("ablate", "smoke", *ONE_TRIAL, "space.injection=input", "space.seed=[1,0]", "--out", study)
    rows = read_study_table(study)
    assert result.returncode == 1
    assert [(row["seed"], row["status"]) for row in rows] == [(0, "done"), (1, "failed")]
    assert "input-3-seed1 (failed: " in result.stdout and "damaged" in rows[1]["error"]


@pytest.mark.skipif(psutil.cpu_count() < 2, reason="two workers need two CPUs")
def test_two_workers_match_the_losses_of_one_in_both_stages(study, tmp_path):
    study = copy_study(study, tmp_path, "stage1", "trials")
    overrides = [*ONE_TRIAL, "stage1.validations=4", "stage2.validations=4", "resources.workers=2"]
    result = run_cli("ablate", "smoke", *overrides, "--out", study)
    assert result.returncode == 0, result.stderr
    for subdirectory, table in (("stage1", "stage1"), ("trials", "results")):
        job_key = read_study_table(study, table)[0]["checkpoint"].removesuffix("model.safetensors")
        studies = study, retrain_locally(study, tmp_path / subdirectory, subdirectory)
        two, one = (json.loads((root / job_key / "manifest.json").read_text()) for root in studies)
        assert (two["ran_on"]["workers"], one["ran_on"]["workers"]) == (2, 1)
        assert [loss for _, loss in two["losses"]] == approx([loss for _, loss in one["losses"]], rel=0.01)


def test_ablate_rejects_an_infeasible_worker_count_before_any_job(tmp_path):
    result = run_cli("ablate", "smoke", "resources.workers=4096", "--out", tmp_path)
    assert (result.returncode, get_manifest_mtimes(tmp_path)) == (2, {})
    assert "cannot be scheduled" in result.stderr


@pytest.fixture(scope="module")
def session(study, tmp_path_factory):
    """Runs a search and then a trial that diverges on one Ray instance. Has the record of each."""
    search, diverged = (copy_study(study, tmp_path_factory.mktemp(name)) for name in ("search", "diverged"))
    studies = {str(search): SEARCH, str(diverged): [*ONE_TRIAL, "stage2.learning_rate=1e30"]}
    command = [sys.executable, "-m", "tests.support.dashboard", search.parent / "records.json", json.dumps(studies)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    records = json.loads((search.parent / "records.json").read_text())
    return SimpleNamespace(search_study=search, diverged_study=diverged, search=records[0], diverged=records[1])


@pytest.fixture
def search_study(session):
    return session.search_study


def test_search_leaves_no_failed_task_or_train_run(session):
    assert (session.search["failed_tasks"], session.search["train_runs"]) == ([], [["FINISHED", 1]] * 4)


def test_diverged_trial_fails_its_train_run_without_a_restart(session):
    assert session.diverged["train_runs"][4:] == [["ERRORED", 1]]
    assert read_study_table(session.diverged_study)[0]["error"].startswith("training diverged at step")


def test_callback_receives_the_settings_and_the_model_of_each_row(session, search_study):
    trials = {trial["config"]["stage2.learning_rate"]: trial for trial in session.search["trials"]}
    for row in read_study_table(search_study):
        name, config, checkpoint = trials[row["stage2.learning_rate"]].values()
        assert (search_study / "trials" / name).is_dir()
        assert config.items() <= row.items() and config.keys() >= {"scenes", "light", "seed", "stage2.optimizer"}
        if row["status"] == "done":
            assert Path(checkpoint, "model.safetensors").read_bytes() == (search_study / row["checkpoint"]).read_bytes()
        else:  # ASHA prunes at a quarter or at half of the steps
            assert checkpoint is None and row["steps"] in (5, 10) and row["validation_epe"] > 0
    configs = [result.config for result in raystereo.get_result_grid(search_study)]
    assert configs == [trials[config["stage2.learning_rate"]]["config"] for config in configs] and len(configs) == 4


def test_study_does_not_store_the_callback(search_study):
    assert [path for path in search_study.rglob("*") if path.is_file() and API_KEY.encode() in path.read_bytes()] == []


def test_status_shows_the_spent_budget(search_study):
    stdout = run_cli("status", search_study).stdout
    assert ": finished" in stdout and "4 of 4 trials" in stdout and "Time left" not in stdout


def load_optuna_trials(study):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{study / 'optuna.db'}").trials


def read_answer(study):
    return json.loads((study / "answer.json").read_text())


def test_search_rows_match_the_optuna_database(search_study):
    rows, statuses = read_study_table(search_study), {TrialState.COMPLETE: "done", TrialState.PRUNED: "pruned"}
    expected = [(trial.number, statuses[trial.state]) for trial in load_optuna_trials(search_study)]
    assert [(row["search_trial"], row["status"]) for row in rows] == expected
    assert len(rows) == 4


def test_search_trials_do_not_enter_the_verdict(search_study):
    assert read_answer(search_study)["polarization"]["runs"] == 0


def test_repeated_search_trains_nothing(search_study):
    expected = get_manifest_mtimes(search_study), read_study_table(search_study)
    assert run_cli("ablate", "smoke", *SEARCH, "--out", search_study).returncode == 0
    assert (get_manifest_mtimes(search_study), read_study_table(search_study)) == expected


def test_search_writes_a_confirmation_grid_that_reuses_stage1(search_study):
    grid = plan_study(search_study / "best.yaml")
    best_trial = load_optuna_trials(search_study)[read_answer(search_study)["search"]["best"]]
    assert grid.settings.stage2.learning_rate == best_trial.params["learning_rate"]
    assert grid.settings.stage2.optimizer == best_trial.params["stage2.optimizer"]
    assert {(job.trial_key.light, job.seed) for job in grid.trials} == {
        (light, seed) for light in ("polarized", "unpolarized") for seed in (1, 2, 3)
    }
    assert not grid.filter_pending(grid.stage1_jobs)
