"""The shipped weights load into the current network, and are accurate on held-out data."""

import numpy as np
import pytest

import raystereo
from raystereo.data.encoding import to_srgb
from raystereo.data.layouts import open_dataset
from raystereo.model.checkpoint import load_checkpoint
from raystereo.model.settings import WEIGHTS_DIRECTORY
from raystereo.scene import POLARIZED, UNPOLARIZED
from raystereo.simulator.scenes import render_opaque_scene
from raystereo.study.model_resolver import find_checkpoint
from tests.support.studies import plan_without_disk_check


def read_lineage(name):
    stages = load_checkpoint(find_checkpoint(name)).card.lineage
    return [tuple(stage[key] for key in ("stage", "steps", "batch", "scenes", "seed")) for stage in stages]


def test_shipped_weights_are_small():
    assert sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.iterdir()) < 12e6


def test_stereo_model_halves_sgbm_bad2_on_middlebury(real_data):
    assert raystereo.evaluate("stereo", real_data / "middlebury")[0]["all_bad2"] <= 13.9 / 2


def test_stereo_model_beats_sgbm_by_two_fifths_on_eth3d(real_data):
    assert raystereo.evaluate("stereo", real_data / "eth3d")[0]["all_bad1"] <= 0.6 * 13.3


def test_stereo_model_predicts_small_disparity_for_clear_sky():
    views = render_opaque_scene("320x200", "sky", 0).views[UNPOLARIZED]
    left, right = (np.broadcast_to(to_srgb(view), (200, 320, 3)).copy() for view in views[:2])
    left[:90] = right[:90] = np.linspace((70, 130, 190), (110, 160, 205), 90)[:, None]
    assert np.quantile(raystereo.load("stereo").predict(left, right).disparity[:80], 0.99) < 4


def test_polarized_model_halves_glass_epe_on_external_renders(real_data):
    polarized, stereo, sgbm = (
        raystereo.evaluate(model, real_data / "polarized")[0] for model in ("polarized", "stereo", "sgbm")
    )
    assert polarized["glass_epe"] <= min(stereo["glass_epe"], sgbm["glass_epe"]) / 2
    assert polarized["other_epe"] <= sgbm["other_epe"]


def test_polarized_model_retains_middlebury_accuracy(real_data):
    stereo, polarized = (raystereo.evaluate(model, real_data / "middlebury")[0] for model in ("stereo", "polarized"))
    assert polarized["all_epe"] <= 1.1 * stereo["all_epe"]


@pytest.mark.parametrize("gain", [0.7, 1.0, 1.05, 1.4])
def test_polarized_model_finds_glass_only_in_the_filled_frame_at_any_gain(real_data, gain):
    predictor = raystereo.load("polarized")
    scenes = {entry.name: entry.read() for entry in open_dataset(real_data / "polarized").entries}
    for name in ("scene_0030", "scene_0035"):  # a pane, and an empty frame
        views = scenes[name].views[POLARIZED]
        is_glass = predictor.predict(views.left, gain * views.right).glass > 0.5
        assert np.mean(is_glass != scenes[name].glass) < 0.02, name


def test_lineages_match_the_preset_and_share_stage1():
    plan = plan_without_disk_check("shipped")
    (stage1,), (stage2,) = plan.stage1_jobs, plan.trials
    expected = [
        (stage, job.training.steps, job.training.batch, len(scenes.indices), job.seed)
        for stage, job, scenes in ((1, stage1, stage1.opaque), (2, stage2, stage2.glass))
    ]
    assert (read_lineage("stereo"), read_lineage("polarized")) == (expected[:1], expected)
    stereo, polarized = (load_checkpoint(find_checkpoint(name)).card for name in ("stereo", "polarized"))
    assert (polarized.lineage[0], polarized.injection) == (stereo.lineage[0], stage2.trial_key.injection)
