import shutil
from dataclasses import fields, replace

import numpy as np
import pytest

from raystereo import plan_study
from raystereo.data.reader.images import write_image
from raystereo.errors import SettingsError
from raystereo.evaluation import metrics
from raystereo.model import network
from raystereo.model.plugins import Plugin
from raystereo.study.jobs import TrainingJob
from raystereo.training import loop


@pytest.fixture
def build_plan(tmp_path):
    return lambda *overrides: plan_study("smoke", overrides, tmp_path / "study")


def get_job_keys(plan):
    return {job.key for job in plan.trials}


def get_scene_ids(scenes):
    return {(scenes.shards[index // 50], index) for index in scenes.indices}


def copy_dataset(directory, destination, ignore_patterns=()):
    return shutil.copytree(directory, destination, ignore=shutil.ignore_patterns(*ignore_patterns))


@pytest.mark.parametrize("use_dataset", [False, True])
def test_training_subsets_are_nested_paired_and_disjoint_from_held_out(build_plan, glass_directory, use_dataset):
    plan = build_plan("space.seed=[0,1]", *[f"stage2.data={glass_directory}"] * use_dataset)
    trials = plan.trials
    scene_ids = {job.name: get_scene_ids(job.glass) for job in trials}
    assert scene_ids["aligned-3-seed0"] < scene_ids["aligned-6-seed0"] == scene_ids["aligned-unpolarized-6-seed0"]
    assert scene_ids["aligned-3-seed0"] != scene_ids["aligned-3-seed1"]
    (validation,), test = (
        {frozenset(get_scene_ids(job.validation)) for job in trials},
        get_scene_ids(plan.variants[""].test),
    )
    assert validation and test and not validation & test
    assert not (validation | test) & set().union(*scene_ids.values())


def test_trials_share_stage1_and_total_steps(build_plan):
    plan = build_plan("space.path=[curriculum,adapted,scratch]")
    for job in plan.trials:
        assert job.initial_model_key == (None if job.trial_key.path == "scratch" else plan.variants[""].stage1.key)
        assert job.training.steps + (plan.variants[""].stage1.training.steps if job.initial_model_key else 0) == 50
        assert job.twin_steps == (10 if job.trial_key.path == "adapted" else 0)


@pytest.mark.parametrize(
    "override", ["space.seed=[1,0]", "space.scenes=[6,3,200]", "resources.workers=2", "rig.size=96X64"]
)
def test_job_keys_survive_larger_grid_and_resource_changes(build_plan, override):
    assert get_job_keys(build_plan()) <= get_job_keys(build_plan(override))


@pytest.mark.parametrize(
    ("override", "keeps_stage1"),
    [
        *(
            (f"stage2.{setting}", True)
            for setting in ("learning_rate=1e-4", "steps=21", "replay=0", "matcher_rate=1", "validation_scenes=5")
        ),
        ("stage2.validate_by=glass_epe", True),
        *((f"rig.{setting}", True) for setting in ("lamp_strength=3", "kind=dual", "twin_light_gain=2")),
        *(
            (setting, False)
            for setting in (
                "stage1.learning_rate=1e-4",
                "stage1.seed=1",
                "stage1.simulated_scenes=49",
                "model.rounds=2",
            )
        ),
    ],
)
def test_changed_setting_changes_dependent_job_keys(build_plan, override, keeps_stage1):
    before, after = build_plan(), build_plan(override)
    assert not get_job_keys(before) & get_job_keys(after)
    assert (before.stage1_jobs[0].key == after.stage1_jobs[0].key) == keeps_stage1


@pytest.mark.parametrize("field_name", [field.name for field in fields(TrainingJob)])
def test_training_job_key_depends_on_every_field(build_plan, field_name):
    """A new field needs an entry in `job_spec.build_training_spec` and a changed value here."""
    job = build_plan().trials[0]
    other_subset = replace(job.validation, indices=[0])
    changed_values = {
        "model": replace(job.model, width=job.model.width + 4),
        "training": replace(job.training, steps=job.training.steps + 1),
        "rig": replace(job.rig, baseline_m=0.123),
        "seed": job.seed + 1,
        **dict.fromkeys(("validation", "opaque", "glass"), other_subset),
        "opaque_fraction": job.opaque_fraction / 2,
        "trial_key": job.trial_key._replace(scenes=job.trial_key.scenes + 1),
        "initial_model_key": "stage1/other",
        "matcher_rate": job.matcher_rate / 2,
        "twin_steps": job.twin_steps + 1,
        "validate_by": "glass_epe",
        "validate_initial": True,
        "plugins": (Plugin("my_modes", {"my_modes.py": b""}),),
    }
    changed_job = replace(job, **{field_name: changed_values[field_name]})
    # Compare only the hashes, because the key's prefix contains the trial name.
    assert changed_job.key.rpartition("-")[2] != job.key.rpartition("-")[2]


def get_evaluation_keys(plan):
    return {job.key for trial in plan.trials for job in plan.build_model_jobs(trial).evaluations}


@pytest.mark.parametrize("module", [network, loop, metrics])
def test_code_revision_changes_dependent_job_keys(build_plan, monkeypatch, module):
    before = build_plan()
    training_keys, evaluation_keys = get_job_keys(before), get_evaluation_keys(before)
    monkeypatch.setattr(module, "REVISION", -1)
    after = build_plan()
    assert training_keys & get_job_keys(after) == (training_keys if module is metrics else set())
    assert not evaluation_keys & get_evaluation_keys(after)


@pytest.mark.parametrize("override", ["stage1.test_scenes=5", "stage2.test_scenes=60"])
def test_test_scenes_change_only_evaluation_keys(build_plan, override):
    before, after = build_plan(), build_plan(override)
    assert get_job_keys(before) == get_job_keys(after)
    assert not get_evaluation_keys(before) & get_evaluation_keys(after)


def test_job_keys_depend_on_dataset_content_not_path(build_plan, glass_directory, tmp_path):
    moved = copy_dataset(glass_directory, tmp_path / "moved")
    before = get_job_keys(build_plan(f"stage2.data={glass_directory}"))
    assert get_job_keys(build_plan(f"stage2.data={moved}")) == before
    write_image(moved / "scene_00004_disparity.exr", np.ones((32, 64)))
    assert not get_job_keys(build_plan(f"stage2.data={moved}")) & before


def test_stage1_rejects_polarized_data_and_glass_labels(build_plan, glass_directory, opaque_directory, tmp_path):
    with pytest.raises(SettingsError, match="is polarized"):
        build_plan(f"stage1.data={glass_directory}")
    directory = copy_dataset(opaque_directory, tmp_path / "opaque")
    write_image(directory / "scene_00005_glass_mask.png", np.zeros((32, 64), np.uint8))
    assert len(build_plan(f"stage1.data={directory}").stage1_jobs[0].opaque.indices) == 4
    write_image(directory / "scene_00005_glass_mask.png", np.eye(32, 64, dtype=np.uint8))
    with pytest.raises(SettingsError, match=r"glass labelled in .*scene_00005_glass_mask"):
        build_plan(f"stage1.data={directory}")


def test_plan_rejects_scene_count_exceeding_dataset_or_disk(build_plan, glass_directory):
    with pytest.raises(SettingsError, match=r"has 10 scenes, of which 6 are left .* needs 7"):
        build_plan(f"stage2.data={glass_directory}", "space.scenes=[7]")
    with pytest.raises(SettingsError, match="GB free"):
        build_plan("rig.size=4096x4096", "space.scenes=[100000]")


def test_plan_uses_implicit_as_control_without_twins(build_plan, glass_directory, tmp_path):
    captures = copy_dataset(glass_directory, tmp_path / "captures", ignore_patterns=("*_left.exr", "*_right.exr"))
    plan = build_plan(f"stage2.data={captures}", "space.scenes=[3]")
    assert [job.name for job in plan.trials] == ["aligned-3-seed0", "implicit-3-seed0"]
    assert "not whether polarization does" in plan.notes[0]


def test_plan_has_only_unpolarized_trials_for_unpolarized_data(build_plan, opaque_directory):
    plan = build_plan(f"stage2.data={opaque_directory}", "space.scenes=[3]")
    assert [job.name for job in plan.trials] == ["aligned-unpolarized-3-seed0"]


def test_splits_keep_each_capture_together(build_plan, real_data):
    """Motorcycle and MotorcycleE share their left view, as do Piano and PianoL."""
    directory = real_data / "middlebury"
    plan = build_plan(f"stage1.data={directory}", f"stage2.data={directory}", "space.scenes=[4]")
    (job,) = plan.trials
    for split in (job.validation, plan.variants[""].test, plan.variants[""].stage1.opaque):
        assert (1 in split.indices, 3 in split.indices) == (2 in split.indices, 4 in split.indices)
    assert not get_scene_ids(plan.variants[""].stage1.opaque) & (
        get_scene_ids(plan.variants[""].test) | get_scene_ids(job.validation)
    )


def test_plan_rejects_non_empty_output_directory(build_plan, tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "config.yaml").write_text("mine")
    with pytest.raises(SettingsError, match="not empty and is not a study"):
        build_plan()
