"""One small study on real Ray processes, started as a user starts it. Other tests on Ray are in tests/integration."""

import json
import subprocess
import sys

import pytest
from pytest import approx
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from raystereo import plan_study
from raystereo.trial_key import AXES
from tests.support.studies import ROOT, TINY, get_manifest_mtimes, read_study_table, retrain_locally, run_cli
from tests.support.wandb_runs import read_offline_run

TRACKING = ["tracking.mlflow.tracking_uri=sqlite:///mlflow.db", "tracking.wandb={project: glass, mode: offline}"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ray") / "my study [é]"


@pytest.fixture(scope="module", autouse=True)
def result(directory):
    """Runs the study in `directory`. The trackers write to its parent."""
    command = [sys.executable, ROOT / "tune_ablation.py", "smoke", *TINY, *TRACKING, "--out", directory]
    result = subprocess.run(command, cwd=directory.parent, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result


def test_ablate_prints_the_plan_the_dashboard_and_the_comparison(directory, result):
    for text in (str(directory), "4 to run", "http://127.0.0.1:", "Stage 1  polarized", "aligned  unpolarized"):
        assert text in result.stdout


def test_ablate_writes_ray_output_only_to_the_log(directory, result):
    assert result.stderr == "" and "pid=" not in result.stdout
    log = (directory / "ray.log").read_text()
    assert "RayTrainWorker" in log and "stage1: step 0 of 4" in log


def test_tune_runs_each_trial_once(directory):
    names = sorted(path.parent.name.rpartition("-")[0] for path in directory.glob("ray/tune-*/*/result.json"))
    assert names == sorted(job.name for job in plan_study(directory / "config.yaml").trials)


def read_rows_by_name(directory):
    names = [job.name for job in plan_study(directory / "config.yaml").trials]
    return dict(zip(names, read_study_table(directory), strict=True))


def test_each_trial_has_a_flat_config_and_reports_its_model(directory):
    for name, row in read_rows_by_name(directory).items():
        (trial_directory,) = directory.glob(f"ray/tune-*/{name}-*")
        assert json.loads((trial_directory / "params.json").read_text()) == {axis: row[axis] for axis in AXES}
        (checkpoint,) = trial_directory.glob("checkpoint_*/*")
        assert checkpoint.read_bytes() == (directory / row["checkpoint"]).read_bytes()


def test_mlflow_has_the_config_curve_and_scores_of_each_trial(directory, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    client, rows = MlflowClient(f"sqlite:///{directory.parent / 'mlflow.db'}"), read_rows_by_name(directory)
    runs = client.search_runs([client.get_experiment_by_name(directory.name).experiment_id])
    assert sorted((run.info.run_name, run.info.status) for run in runs) == [(name, "FINISHED") for name in sorted(rows)]
    for run in runs:
        row = rows[run.info.run_name]
        assert run.data.params == {axis: str(row[axis]) for axis in AXES}
        assert run.data.metrics["glass_epe"] == row["glass_epe"] and "pid" not in run.data.metrics
        manifest = json.loads((directory / row["checkpoint"]).with_name("manifest.json").read_text())
        losses = client.get_metric_history(run.info.run_id, "loss")
        assert [[point.step, point.value] for point in losses] == manifest["losses"]


def test_offline_wandb_has_the_config_curve_and_scores_of_each_trial(directory):
    runs = [read_offline_run(path) for path in directory.parent.glob("wandb/offline-run-*/*.wandb")]
    rows = read_rows_by_name(directory)
    assert sorted((run.name, run.project, run.group) for run in runs) == [
        (name, "glass", directory.name) for name in sorted(rows)
    ]
    for run in runs:
        assert all(run.config[axis] == rows[run.name][axis] for axis in AXES)
        assert [point["_step"] for point in run.history if "loss" in point] == [2, 4]
        assert run.history[-1]["glass_epe"] == rows[run.name]["glass_epe"]


def test_trials_score_the_same_on_ray_and_locally(directory, tmp_path):
    local_study = retrain_locally(directory, tmp_path, "trials")
    assert read_study_table(local_study, "scores") == read_study_table(directory, "scores")


def test_tensorboard_reads_the_curves_of_each_job(directory):
    events = EventMultiplexer().AddRunsFromDirectory(str(directory)).Reload()
    job_keys = [path.parent.relative_to(directory).as_posix() for path in directory.glob("*/*/model.safetensors")]
    assert sorted(events.Runs()) == sorted(job_keys) and len(job_keys) == 5
    for job_key in job_keys:
        manifest = json.loads((directory / job_key / "manifest.json").read_text())
        for tag, key in (("loss", "losses"), ("validation_epe", "validations")):
            assert [[point.step, approx(point.value)] for point in events.Scalars(job_key, tag)] == manifest[key]


def test_repeated_ablate_trains_nothing(directory):
    manifest_mtimes = get_manifest_mtimes(directory)
    result = run_cli("ablate", "smoke", *TINY, "--out", directory)
    assert (result.returncode, get_manifest_mtimes(directory)) == (0, manifest_mtimes)
    assert "4 done, 0 to run" in result.stdout
