from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

import raystereo
from raystereo.data.layouts import open_dataset
from raystereo.data.reader.images import write_image
from raystereo.data.shards import read_scene, write_shard
from raystereo.errors import TrainingError
from raystereo.evaluation.evaluator import score_model
from raystereo.evaluation.metrics import average_over_scenes, score_scene
from raystereo.model.model import Estimate
from raystereo.scene import POLARIZED, UNPOLARIZED, Scene, Views
from tests.support.models import build_small_model

SCENE = Scene("a", {}, np.array([[10, 10, 1, 1, 1, np.nan]], np.float32), np.array([[1, 1, 0, 0, 0, 1]], bool))
PREDICTION = np.array([[2, 10, 1, 3, 2, 99]], np.float32)


def test_score_scene_separates_glass_other_and_all_pixels():
    row = score_scene(SCENE, PREDICTION, np.array([[0.9, 0.1, 0.9, 0, 0, 0.9]]))
    expected = {"glass_epe": 4, "glass_bad2": 50, "other_epe": 1, "other_bad2": 0, "all_epe": 2.2, "all_bad2": 20}
    expected |= {"glass_bad1": 50, "other_bad1": 100 / 3, "all_bad1": 40, "glass_iou": 0.5, "glass_fraction": 0.4}
    assert {name: row[name] for name in expected} == approx(expected)


def score_pixels(expected, predicted, is_glass, **scene_fields):
    disparity = np.atleast_2d(np.array(expected, np.float32))
    scene = Scene("a", {}, disparity, np.broadcast_to(np.array(is_glass, bool), disparity.shape), **scene_fields)
    return score_scene(scene, np.atleast_2d(np.array(predicted, np.float32)))


def test_d1_needs_an_error_over_both_3_px_and_5_percent():
    assert score_pixels([100, 100, 10, 10], [104, 106, 13, 14], False)["all_d1"] == 50


def test_miss_and_false_obstacle_rates_use_a_10_percent_depth_tolerance():
    """The predicted depths are 1.111, 1.099, 0.893 and 0.909 times the true one, and then twice and half of it."""
    predicted = [9, 9.1, 11.2, 11, 5, 20]
    glass_row, other_row = (score_pixels([10] * 6, predicted, is_glass) for is_glass in (True, False))
    assert (glass_row["glass_miss_rate"], glass_row["false_obstacle_rate"]) == (approx(2 / 6), None)
    assert (other_row["glass_miss_rate"], other_row["false_obstacle_rate"]) == (None, approx(2 / 6))


def test_abs_rel_is_relative_depth_error_bounded_at_1():
    row = score_pixels([10, 10, 10, 10], [8, 20, 0, -3], [1, 1, 0, 0])
    assert (row["glass_abs_rel"], row["other_abs_rel"], row["all_abs_rel"]) == approx((0.375, 1, 0.6875))


def test_subpixel_error_on_sky_is_no_depth_error():
    row = score_pixels([0.01, 0.01, 0.3, 0.01], [0.4, 0, 0.1, 2], False)
    assert (row["false_obstacle_rate"], row["other_abs_rel"]) == approx((0.25, 0.75 / 4))


def test_distant_glass_can_be_missed():
    assert score_pixels([0.4, 0.4], [0.1, 0.4], True)["glass_miss_rate"] == 0.5


def test_depth_metrics_add_doffs_to_disparity():
    row = score_pixels([10], [5], True, doffs=90)
    assert (row["glass_miss_rate"], row["glass_abs_rel"], row["glass_epe"]) == approx((0, 100 / 95 - 1, 5))


def test_doffs_is_read_from_calib_txt_and_stored_in_shard(tmp_path):
    for name in ("im0.png", "im1.png"):
        write_image(tmp_path / name, np.zeros((32, 32), np.uint8))
    write_image(tmp_path / "disp0.pfm", np.ones((32, 32), np.float32))
    (tmp_path / "calib.txt").write_text("cam0=[50 0 16; 0 50 16; 0 0 1]\ndoffs=12.5\nbaseline=100\n")
    write_shard(tmp_path / "shard", [open_dataset(tmp_path).entries[0].read()])
    assert read_scene(tmp_path / "shard", 0).doffs == 12.5


def test_object_miss_rate_counts_connected_regions_and_ignores_small_ones():
    expected, glass = np.full((10, 30), 10.0), np.zeros((10, 30), bool)
    predicted = expected.copy()
    glass[:4, :5] = glass[:4, 6:11] = True
    predicted[:2, :5] = predicted[:2, 6:11] = predicted[2, 6] = 1  # 10 and 11 of 20 pixels are missed
    glass[:3, 12:16] = glass[3:6, 16:20] = True  # one region of 24 pixels, connected by a corner
    glass[9, :19], predicted[9] = True, 1  # 19 pixels
    assert score_pixels(expected, predicted, glass)["object_miss_rate"] == approx(1 / 3)
    assert score_pixels(expected[9], predicted[9], glass[9])["object_miss_rate"] is None


def test_mean_glass_epe_ignores_scenes_without_glass():
    opaque_scene = replace(SCENE, glass=np.zeros((1, 6), bool))
    assert (
        average_over_scenes([score_scene(SCENE, PREDICTION), score_scene(opaque_scene, PREDICTION)])["glass_epe"] == 4
    )
    assert average_over_scenes([score_scene(replace(SCENE, glass=None), PREDICTION)])["glass_epe"] is None


def test_score_scene_rejects_padded_or_non_finite_estimate():
    with pytest.raises(ValueError, match="estimate has shape"):
        score_scene(SCENE, np.pad(PREDICTION, 1))
    with pytest.raises(TrainingError, match="not finite"):
        score_scene(SCENE, PREDICTION * np.nan)


def test_reliance_is_glass_epe_increase_on_twin():
    model = build_small_model("aligned")
    model.predict_batch = lambda batch, search_fraction, matches: [Estimate(*[views.left] * 4) for views in batch]
    scene = replace(
        SCENE, views={POLARIZED: Views(PREDICTION, PREDICTION), UNPOLARIZED: Views(PREDICTION * 0, PREDICTION)}
    )
    assert score_model(model, [scene], POLARIZED)[0]["reliance"] == 10 - 4
    assert (
        score_model(model, [replace(scene, views={POLARIZED: Views(PREDICTION, PREDICTION)})], POLARIZED)[0]["reliance"]
        is None
    )


def test_sgbm_reproduces_reference_scores(real_data):
    assert raystereo.evaluate("sgbm", real_data / "middlebury")[0]["all_bad2"] == approx(13.9, abs=0.05)
    summary, _ = raystereo.evaluate("sgbm", real_data / "polarized")
    assert (summary["glass_epe"], summary["other_epe"]) == approx((16.4, 2.2), abs=0.05)
