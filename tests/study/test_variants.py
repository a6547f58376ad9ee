"""`space.variants` and `space.grid`: their config forms, the jobs that they share, and their tables."""

import json

import numpy as np
import pytest

import raystereo
from raystereo import plan_study
from raystereo.errors import DataError, SettingsError
from raystereo.simulator.scenes import render_glass_scene
from raystereo.simulator.settings import RigSettings
from raystereo.study.config import load_settings, save_settings
from raystereo.study.data_source import APPEARANCE_SETTINGS
from raystereo.study.model_resolver import find_checkpoint
from tests.support.studies import TINY, copy_study, get_manifest_mtimes, read_study_table

ONE_TRIAL = [*TINY, "space.scenes=3", "space.light=polarized"]
THREE_RIGS = "space.variants={default: {}, small_lamp: {rig.lamp_width_m: 0.1}, narrow: {rig.baseline_m: 0.03}}"


@pytest.fixture
def build_plan(tmp_path):
    return lambda *overrides: plan_study("smoke", overrides, tmp_path / "study")


def list_trial_names(*overrides):
    return [key.name for key in load_settings("smoke", [*ONE_TRIAL, *overrides]).space.list_trial_keys()]


def test_variants_are_the_product_of_names_and_grid():
    overrides = ["space.variants={base: , dual: {rig.kind: dual}}", "space.grid.stage2.learning_rate=[2e-3,0.006]"]
    variants = load_settings("smoke", overrides).list_variants()
    assert {v.name: (v.settings.rig.kind, v.settings.stage2.learning_rate) for v in variants} == {
        f"{name},stage2.learning_rate={rate}": (kind, rate)
        for name, kind in (("base", "asymmetric"), ("dual", "dual"))
        for rate in (0.002, 0.006)
    }
    assert all(len(variant.trial_keys) == 4 and variant.settings.stage2.steps == 20 for variant in variants)


def test_dotted_and_nested_keys_merge_and_null_removes_a_grid_key(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "space:\n  variants: {a: {rig: {kind: dual}, stage2.data: 2024_01_15}}\n"
        "  grid: {model.width: [8, 16], rig: {baseline_m: [0.03, [0.04, 0.05]]}}"
    )
    overrides = ["space.grid.model.width=null", "space.variants.a.rig.kind=asymmetric"]
    first, second = load_settings(tmp_path / "a.yaml", overrides).list_variants()
    assert (first.name, second.name) == ("a,rig.baseline_m=0.03", "a,rig.baseline_m=[0.04,0.05]")
    assert (first.settings.rig.kind, first.settings.stage2.data) == ("asymmetric", "2024_01_15")
    assert second.settings.rig.baseline_m == [0.04, 0.05]


def test_saved_config_has_absolute_paths_and_the_same_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = load_settings("smoke", ["space.grid.stage1.checkpoint=[null, stereo, raft.pth, old/stage1]"])
    save_settings(tmp_path / "config.yaml", settings)
    monkeypatch.chdir("/")
    variants = load_settings(tmp_path / "config.yaml").list_variants()
    assert [variant.name for variant in variants] == [variant.name for variant in settings.list_variants()]
    expected_paths = [None, "stereo", str(tmp_path / "raft.pth"), str(tmp_path / "old/stage1")]
    assert [variant.settings.stage1.checkpoint for variant in variants] == expected_paths


def test_exclude_include_and_variant_axes_select_trials():
    assert list_trial_names(
        "space.variants={a: {}, b: {space.path: adapted}}",
        "space.grid.model.width=[8,12]",
        "space.exclude=[{variant: a, model.width: 12}]",
        "space.include=[{variant: b, model.width: 16, seed: 1}]",
    ) == [
        "aligned-3-seed0-a,model.width=8",
        "adapted-aligned-3-seed0-b,model.width=8",
        "adapted-aligned-3-seed0-b,model.width=12",
        "adapted-aligned-3-seed1-b,model.width=16",
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.width=[8,16]"], r"write 'space.grid.model.width=\[8,16\]'"),
        (["rig.kind=[dual,asymmetric]"], r"write 'space.grid.rig.kind=\[dual,asymmetric\]'"),
        (["space.variants.a.model.width=[8,16]"], "variant 'a': model.width takes one value"),
        (["space.grid.model.widht=[8]"], "no setting 'model.widht'. Did you mean 'width'"),
        (["space.grid.width=[8]"], "such as model.width"),
        (["space.grid.resources.workers=[1,2]"], "cannot be varied"),
        (["space.grid.seed=[0,1]"], "an axis already: space.seed"),
        (["space.grid.model.width=[]"], "space.grid.model.width is empty"),
        (["space.grid.model.width=[8,10]"], "variant 'model.width=10': .* multiple of 4"),
        (["space.grid.stage2.steps=[many]"], "stage2.steps: Value 'many'"),
        (["space.grid.stage2.data=[a/x,b/x]"], "two values .* 'stage2.data=x'"),
        (["space.grid=[8]"], "space.grid must hold"),
        (["space.variants={a: 1}"], "space.variants.a must hold"),
        (["space.variants={a/b: {}}"], "has the name 'a/b'"),
        (["space.variants={a: {space.path: adaptd}}"], "Did you mean 'adapted'"),
        (["space.variants={a: {model.width: 8}}", "space.grid.model.width=[8]"], "set by both"),
        (["space.variants={dual: {}}", "space.exclude=[{variant: duel}]"], "Did you mean 'dual'"),
        ([f"space.grid.stage2.steps={list(range(1, 300))}"], "at most 200"),
    ],
)
def test_load_settings_reports_cause_of_invalid_variant(overrides, message):
    with pytest.raises(SettingsError, match=message):
        load_settings("smoke", overrides)


@pytest.mark.parametrize(
    ("override", "stage1_count", "training_count"),
    [
        (THREE_RIGS, 1, 3),
        ("space.grid.model.width=[8,12]", 2, 2),
        ("space.grid.stage2.learning_rate=[0.006,0.002]", 1, 2),
        ("space.grid.model.refiner_width=[null,12]", 1, 2),
        ("space.grid.stage2.test_scenes=[8,5]", 1, 1),
    ],
)
def test_variants_share_jobs_with_equal_inputs(build_plan, override, stage1_count, training_count):
    plain_plan, plan = build_plan(*ONE_TRIAL), build_plan(*ONE_TRIAL, override)
    models = plan.list_unfinished(plan.trials)
    assert (len(plan.stage1_jobs), len(models)) == (stage1_count, training_count)
    assert sum(len(model.evaluations) for model in models) == len(plan.variants)
    assert plan.trials[0].key == plain_plan.trials[0].key


def test_trial_settings_are_flat_and_resolved(build_plan):
    plan = build_plan(*ONE_TRIAL, THREE_RIGS)
    axes = {"path": "curriculum", "injection": "aligned", "light": "polarized", "scenes": 3, "seed": 0}
    assert plan.get_trial_settings(plan.trials[1]) == axes | {
        "variant": "small_lamp",
        "rig.lamp_width_m": 0.1,
        "rig.baseline_m": 0.065,
    }


def test_plan_rejects_rig_variant_of_dataset(build_plan, glass_directory):
    with pytest.raises(SettingsError, match=r"variant 'small_lamp': rig.lamp_width_m applies only to the simulator"):
        build_plan(*ONE_TRIAL, THREE_RIGS, f"stage2.data={glass_directory}")


def test_appearance_settings_leave_ground_truth_unchanged():
    default_rig = RigSettings(size="64x32")
    changes = {"kind": "dual", "colour": False, "polarization": False, "bit_depth": 8, "twin_light_gain": 2}
    changes |= {"jpeg_probability": 1, "projector_probability": 1, "dust": [0.0]}
    changes |= {name: [getattr(default_rig, name)[-1]] for name in APPEARANCE_SETTINGS if name not in changes}
    for index in range(12):
        expected, actual = (
            render_glass_scene(rig, "test", index) for rig in (default_rig, RigSettings(size="64x32", **changes))
        )
        assert np.array_equal(actual.disparity, expected.disparity, equal_nan=True)
        assert np.array_equal(actual.glass, expected.glass)


def test_added_variants_train_only_new_trials_and_get_separate_rows(study, tmp_path):
    directory = copy_study(study, tmp_path)
    before = get_manifest_mtimes(directory)
    overrides = [*ONE_TRIAL, THREE_RIGS, "space.variants.copy={}", "space.grid.stage2.learning_rate=[0.006]"]
    rows = {row["variant"].partition(",")[0]: row for row in raystereo.train("smoke", overrides, directory)}
    after = get_manifest_mtimes(directory)
    new_models = {key for key in after.keys() - before if key.count("/") == 1 and not key.startswith("scenes/")}
    assert before.items() <= after.items()
    assert new_models == {rows[name]["checkpoint"].rpartition("/")[0] for name in ("small_lamp", "narrow")}
    assert rows["copy"]["all_epe"] == rows["default"]["all_epe"] != rows["small_lamp"]["all_epe"]
    for column in ("scale", "test_set"):
        assert rows["default"][column] == rows["small_lamp"][column] != rows["narrow"][column]

    labels = [row["variant"] for row in rows.values()]
    assert [row["stage2.learning_rate"] for row in read_study_table(directory)] == [0.006] * 4
    for table, row_count in (("scores", 8), ("stage1", 3)):
        assert [row["variant"] for row in read_study_table(directory, table)] == list(np.repeat(labels, row_count))
    entries = json.loads((directory / "plan.json").read_text())["variants"]
    assert "3 cm baseline" in entries[2]["subject"]["Rig"] and entries[2]["origin"]["trained_here"]
    with pytest.raises(DataError, match=r"(?s)not comparable.*narrow"):
        find_checkpoint(directory)


def test_failed_stage1_fails_only_the_trials_of_its_variant(study, tmp_path):
    overrides = [*ONE_TRIAL, "space.grid.stage1.learning_rate=[1e30,0.006]"]
    failed, done = raystereo.train("smoke", overrides, copy_study(study, tmp_path))
    assert (failed["status"], done["status"]) == ("failed", "done")
    assert failed["error"].startswith("Stage 1 failed: training diverged")


def test_search_samples_variants_and_any_listed_setting(build_plan):
    plan = build_plan(
        *ONE_TRIAL,
        "space.variants={base: {}, dual: {rig.kind: dual}}",
        "search.trials=4",
        "search.settings={model.width: [8, 12], validations: [1, 2], stage2.replay: {low: 0, high: 0.5}}",
    )
    assert plan.settings.get_search_domains() == {
        "scenes": [3],
        "injection": ["aligned"],
        "variant": ["base", "dual"],
        "model.width": [8, 12],
        "stage2.validations": [1, 2],
        "replay": {"low": 0.0, "high": 0.5, "log": False},
    }
    sample = {"scenes": 3, "injection": "aligned", "variant": "dual", "replay": 0.3}
    sample |= {"model.width": 12, "stage2.validations": 1}
    grid_plan = build_plan(*ONE_TRIAL, "rig.kind=dual", "model.width=12", "stage2.validations=1", "stage2.replay=0.3")
    assert plan.build_search_job(sample).key == grid_plan.trials[0].key
    assert plan.settings.apply_search_parameters(sample) == grid_plan.settings


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.settings.rig.baseline_m=[0.03,0.06]", "not comparable"),
        ("search.settings.model.width={low: 8, high: 16}", "must be a list of values"),
        ("space.grid.stage2.replay=[0,0.5]", "set by both"),
        ("space.variants={a: {}, b: {}}", "one model for 'a' and 'b'"),
        ("space.variants={a: {space.seed: 1}}", "cannot set space.seed"),
    ],
)
def test_plan_rejects_invalid_search_over_variants(build_plan, override, message):
    with pytest.raises(SettingsError, match=message):
        build_plan(*ONE_TRIAL, "search.trials=2", "search.settings.replay=[0,0.5]", override)
