import json
import shutil
import subprocess
import sys
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pytest import approx

import raystereo
from raystereo import plan_study
from raystereo.data.reader.images import write_image
from raystereo.errors import DataError, SettingsError, TrainingError
from raystereo.evaluation import metrics
from raystereo.inference.model_loader import find_checkpoint
from raystereo.model.checkpoint import load_checkpoint
from raystereo.report.examples import build_examples
from raystereo.study import jobs
from raystereo.study.lock import lock_study
from raystereo.study.results import read_results
from raystereo.study.store import Store
from raystereo.trial_key import Arm
from tests.support.images import read_pixels
from tests.support.studies import TINY, get_manifest_mtimes, read_study_table


@pytest.fixture
def study_copy(study, tmp_path):
    return shutil.copytree(study, tmp_path / "study")


def train_and_list_written_jobs(study, *overrides, evaluations=False):
    """Return the keys of the evaluation jobs that ran if `evaluations`, and otherwise those of the other jobs."""
    before = get_manifest_mtimes(study)
    raystereo.train("smoke", [*TINY, *overrides], study)
    written_keys = [job_key for job_key, mtime in get_manifest_mtimes(study).items() if before.get(job_key) != mtime]
    return sorted(job_key for job_key in written_keys if ("/evaluations/" in job_key) == evaluations)


def test_tables_contain_every_trial_and_test_scene(study):
    results, scores = read_study_table(study), read_study_table(study, "scores")
    assert [(row["light"], row["scenes"], row["status"]) for row in results] == [
        (light, scenes, "done") for light in ("polarized", "unpolarized") for scenes in (3, 6)
    ]
    for row in results:
        trial_scores = [score for score in scores if (score["light"], score["scenes"]) == (row["light"], row["scenes"])]
        assert len(trial_scores) == 8
        for column in metrics.SCORES:
            assert row[column] == approx(fmean(score[column] for score in trial_scores if score[column] is not None))
    assert [(row["test_set"], row["light"]) for row in read_study_table(study, "stage1")] == [
        ("stage1", "unpolarized"),
        ("stage2", "polarized"),
        ("stage2", "unpolarized"),
    ]


def test_find_checkpoint_returns_best_validated_model_with_lineage(study):
    best = min(read_study_table(study)[:2], key=lambda row: row["validation_epe"])
    assert find_checkpoint(study) == study / best["checkpoint"]
    card = load_checkpoint(find_checkpoint(study)).card
    assert (card.injection, card.light, card.rig.kind, card.settings.width) == ("aligned", "polarized", "asymmetric", 8)
    assert [(stage["stage"], stage["scenes"]) for stage in card.lineage] == [(1, 50), (2, best["scenes"])]
    assert study / card.lineage[0]["address"] == find_checkpoint(study / "stage1").parent


def test_rerun_of_complete_study_runs_no_job(study, study_copy):
    assert train_and_list_written_jobs(study_copy) == []
    assert raystereo.train(study_copy / "config.yaml") == read_study_table(study_copy) == read_study_table(study)
    assert get_manifest_mtimes(study_copy) == get_manifest_mtimes(study)


def test_added_seed_runs_only_new_jobs(study, study_copy):
    written_keys = train_and_list_written_jobs(study_copy, "space.seed=[0,1]")
    assert [job_key.split("/")[0] for job_key in written_keys] == ["scenes", *["trials"] * 4]
    assert all("seed1" in job_key for job_key in written_keys[1:])
    assert read_study_table(study_copy)[:4] == read_study_table(study)


def test_changed_learning_rate_retrains_all_trials(study, study_copy):
    assert len(train_and_list_written_jobs(study_copy, "stage2.learning_rate=0.02")) == 4
    for new, old in zip(read_study_table(study_copy), read_study_table(study), strict=True):
        assert new["checkpoint"] != old["checkpoint"] and new["all_epe"] != old["all_epe"]


@pytest.mark.parametrize("truncated_pattern", ["model.safetensors", "*.safetensors", "manifest.json"])
def test_truncated_output_is_rewritten_and_retrained_only_without_resume_checkpoint(
    study, study_copy, truncated_pattern
):
    directory = (study_copy / read_study_table(study_copy)[1]["checkpoint"]).parent
    for path in directory.glob(truncated_pattern):
        path.write_bytes(path.read_bytes()[:1000])
    assert train_and_list_written_jobs(study_copy) == [directory.relative_to(study_copy).as_posix()]
    # The results include `train_seconds`, so they are equal only if the trial was not retrained.
    assert (read_study_table(study_copy) == read_study_table(study)) == (truncated_pattern != "*.safetensors")
    assert read_study_table(study_copy, "scores") == read_study_table(study, "scores")


def test_truncated_scores_are_evaluated_again_without_training(study, study_copy):
    (study_copy / read_study_table(study_copy)[1]["evaluation"] / "scores.json").write_text("{")
    assert train_and_list_written_jobs(study_copy) == []
    assert read_study_table(study_copy, "scores") == read_study_table(study, "scores")


def test_retrained_model_invalidates_its_evaluations_on_all_test_sets(study_copy):
    row = read_study_table(study_copy)[0]
    (study_copy / row["checkpoint"]).unlink()
    train_and_list_written_jobs(study_copy, "stage2.test_scenes=9")
    assert train_and_list_written_jobs(study_copy, evaluations=True) == [row["evaluation"]]


def test_more_test_scenes_evaluate_stored_models_without_training_or_training_shards(study, study_copy):
    shutil.rmtree(study_copy / "scenes")
    written_keys = train_and_list_written_jobs(study_copy, "stage2.test_scenes=12")
    assert [job_key.split("/")[0] for job_key in written_keys] == ["scenes"] * 2  # each stage's test scenes
    assert len(read_study_table(study_copy, "scores")) == 4 * 12
    for new, old in zip(read_study_table(study_copy), read_study_table(study), strict=True):
        assert (new["checkpoint"], new["train_seconds"]) == (old["checkpoint"], old["train_seconds"])


def test_new_metrics_revision_evaluates_stored_models_without_training(study, study_copy, monkeypatch):
    monkeypatch.setattr(metrics, "REVISION", metrics.REVISION + 1)
    assert train_and_list_written_jobs(study_copy) == []
    assert read_study_table(study_copy, "scores") == read_study_table(study, "scores")
    assert read_study_table(study_copy)[0]["evaluation"] != read_study_table(study)[0]["evaluation"]


def test_failed_evaluation_fails_trial_and_is_retried_without_training(study_copy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "render_example", lambda *arguments: 1 / 0)
        rows = raystereo.train("smoke", [*TINY, "space.scenes=4"], study_copy)
    error = "evaluation failed: ZeroDivisionError: division by zero"
    assert [(row["status"], row["error"]) for row in rows] == [("failed", error)] * 2
    assert [(trial.status, trial.error) for trial in raystereo.get_status(study_copy).trials] == [("failed", error)] * 2
    assert train_and_list_written_jobs(study_copy, "space.scenes=4") == []
    assert [row["status"] for row in read_study_table(study_copy)] == ["done"] * 2


def test_examples_show_trial_and_control_on_same_typical_scene(study):
    typical, worst = build_examples(read_results(study), Arm("curriculum", "aligned", "polarized"))
    scores = [row for row in read_study_table(study, "scores") if (row["light"], row["scenes"]) == ("polarized", 6)]
    assert {"left view", "aligned", "control", "error of control"} <= typical["tiles"].keys()
    assert (worst["error"], worst["scene"]) == max((row["all_epe"], row["scene"]) for row in scores)


def test_report_shows_examples_without_torch_shards_and_checkpoints(study, tmp_path):
    directory = shutil.copytree(study, tmp_path / "study", ignore=shutil.ignore_patterns("scenes", "*.safetensors"))
    script = "import sys; sys.modules.update(torch=None)\nimport raystereo; raystereo.answer_from(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", script, directory, tmp_path / "report"], check=True)
    assert "error of control" in (tmp_path / "report" / "report.html").read_text()


def test_plan_describes_simulated_subject(study):
    subject = json.loads((study / "plan.json").read_text())["subject"]
    assert list(subject) == ["Data", "Rig", "Distance to the glass", "Image size"]
    assert (subject["Data"], subject["Image size"]) == ("Simulated", "64×32") and "6.5 cm baseline" in subject["Rig"]


def test_plan_describes_dataset_subject(study_copy, tmp_path):
    rig_overrides = ["rig.field_of_view_deg=60", "rig.working_distance_m=0.5"]
    raystereo.render(tmp_path / "panes", 10, glass=True, size="96x48", overrides=rig_overrides)
    overrides = [f"stage2.data={tmp_path / 'panes'}", "stage2.check_data=false", "space.scenes=3"]
    raystereo.train("smoke", [*TINY, *overrides, "space.light=polarized"], study_copy)
    subject = json.loads((study_copy / "plan.json").read_text())["subject"]
    assert subject["Data"].endswith("dataset: panes") and subject["Image size"] == "96×48, trained at a width of 64"
    assert all(0.3 < float(bound) < 0.8 for bound in subject["Distance to the glass"].removesuffix(" m").split("–"))


def test_study_as_model_is_never_a_control(study_copy, caplog):
    raystereo.train("smoke", [*TINY, "space.light=unpolarized"], study_copy)
    with pytest.raises(DataError, match="only controls"):
        find_checkpoint(study_copy)
    raystereo.train("smoke", [*TINY, "space.exclude=[{light: polarized, scenes: 6}]"], study_copy)
    table = pq.read_table(study_copy / "results.parquet")
    errors = pa.array([9.0, 1.0, 2.0])
    table = table.set_column(table.schema.get_field_index("validation_epe"), "validation_epe", errors)
    pq.write_table(table, study_copy / "results.parquet")
    with caplog.at_level("INFO", "raystereo"):
        assert raystereo.load(study_copy).model.card.light == "polarized"
    assert "aligned-3-seed0" in caplog.text


def test_study_on_unpolarized_data_as_model_is_its_best_trial(study_copy, opaque_directory):
    overrides = [f"stage2.data={opaque_directory}", "stage2.check_data=false", "space.scenes=3"]
    (row,) = raystereo.train("smoke", [*TINY, *overrides], study_copy)
    assert find_checkpoint(study_copy) == study_copy / row["checkpoint"]


def test_failed_trials_record_error_and_are_retried(study_copy):
    diverging_overrides = [*TINY, "stage2.learning_rate=1e30"]
    for _ in range(2):
        rows = raystereo.train("smoke", diverging_overrides, study_copy)
        assert all(
            row["status"] == "failed" and "diverged" in row["error"] and row["glass_epe"] is None for row in rows
        )
    assert read_study_table(study_copy) == rows and read_study_table(study_copy, "scores") == []


def test_stage1_failure_raises_and_leaves_tables_empty(study_copy):
    with pytest.raises(TrainingError, match="Stage 1 failed: training diverged"):
        raystereo.train("smoke", [*TINY, "stage1.learning_rate=1e30"], study_copy)
    assert read_study_table(study_copy) == read_study_table(study_copy, "stage1") == []


def test_train_rejects_locked_study(study_copy):
    with lock_study(Store(study_copy)), pytest.raises(SettingsError, match="another run"):
        raystereo.train("smoke", TINY, study_copy)


def test_trial_equals_control_with_polarization_disabled(study_copy):
    """Null experiment: any difference would come from the pipeline, not from polarization."""
    trial, control = raystereo.train("smoke", [*TINY, "rig.polarization=false", "space.scenes=[6]"], study_copy)
    assert (trial["glass_epe"], trial["other_epe"], trial["reliance"]) == (
        control["glass_epe"],
        control["other_epe"],
        0,
    )


def test_every_injection_and_path_trains_on_dual_rig(study_copy):
    overrides = ["rig.kind=dual", "space.scenes=[3]", "space.light=polarized", "stage2.replay=0.5"]
    include_override = "space.include=[{injection: [implicit, input, refinement, volume]}, {path: [adapted, scratch]}]"
    rows = raystereo.train("smoke", [*TINY, *overrides, include_override], study_copy)
    assert [(row["status"], row["total_steps"]) for row in rows] == [("done", 8)] * 7


def test_study_trains_on_real_and_externally_rendered_datasets(real_data, tmp_path):
    data = [f"stage1.data={real_data / 'middlebury'}", f"stage2.data={real_data / 'polarized'}"]
    rows = raystereo.train("smoke", [*TINY, *data], tmp_path)
    assert [row["status"] for row in rows] == ["done"] * 4
    assert all(row["glass_epe"] > 0 and row["reliance"] is not None for row in rows)
    assert plan_study(tmp_path / "config.yaml").is_done()


def test_train_runs_without_ray_optuna_and_pydantic(tmp_path):
    script = (
        "import sys; sys.modules.update(ray=None, optuna=None, pydantic=None)\n"
        "from raystereo.cli.main import app\n"
        f"app(['train', 'smoke', *{TINY}, 'space.scenes=3', '--out', sys.argv[1]])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True)
    assert [row["status"] for row in read_study_table(tmp_path)] == ["done", "done"]


def test_failed_data_check_stops_study_and_preserves_tables(study, study_copy, tmp_path):
    data = tmp_path / "data"
    raystereo.render(data, 10, glass=True)
    label = data / "scene_00003_disparity.exr"
    original_bytes = label.read_bytes()
    write_image(label, 2 * read_pixels(label))
    settings = [*TINY, f"stage2.data={data}", "space.scenes=3", "space.light=polarized"]
    with pytest.raises(DataError, match=r"scene_00003_disparity\.exr"):
        raystereo.train("smoke", settings, study_copy)
    assert (get_manifest_mtimes(study_copy), read_study_table(study_copy)) == (
        get_manifest_mtimes(study),
        read_study_table(study),
    )
    assert raystereo.train("smoke", [*settings, "stage2.check_data=false"], study_copy)[0]["status"] == "done"

    label.write_bytes(original_bytes)
    assert (
        len(
            [job_key for job_key in train_and_list_written_jobs(study_copy, *settings) if job_key.startswith("checks/")]
        )
        == 1
    )
    assert not [
        job_key
        for job_key in train_and_list_written_jobs(study_copy, *settings, "space.seed=1")
        if job_key.startswith("checks/")
    ]
