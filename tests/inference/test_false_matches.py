"""The corrections that `predict` applies to periodic patterns and to the left margin."""

import numpy as np
import pytest

import raystereo
from raystereo.inference.left_margin import fill_left_margin
from raystereo.inference.periodic_matches import resolve_periodic_matches
from raystereo.scene import POLARIZED, Views
from raystereo.simulator.scenes import render_glass_scene
from raystereo.simulator.settings import RigSettings
from tests.support.patterns import render_periodic_pair


@pytest.mark.parametrize(("seed", "scale"), [(3, 1), (7, 1), (17, 1), (15, 2)])
def test_predict_matches_periodic_board_at_its_true_disparity(seed, scale):
    left, right, expected, mask = render_periodic_pair(seed, scale)
    estimate = raystereo.load("stereo").predict(left, right)
    assert np.mean(np.abs(estimate.disparity - expected)[mask] > 2 * scale) < 0.1
    assert np.array_equal(estimate.disparity, estimate.see_through)


@pytest.mark.parametrize("seed", range(12))
def test_correct_disparity_of_periodic_board_is_kept(seed):
    left, right, expected, _ = render_periodic_pair(seed)
    views = Views(*(np.float32(view[..., None] / 255) ** 2.2 for view in (left, right)))
    assert np.mean(resolve_periodic_matches(views, expected) != expected) < 0.005


def test_tiled_floor_that_leaves_the_right_view_is_kept():
    scene = render_glass_scene(RigSettings(size="1700x600"), "gpu", 2)
    views = scene.views[POLARIZED]
    disparity = raystereo.load("stereo").model.predict(views).disparity
    corrected = resolve_periodic_matches(views, disparity)
    assert np.abs(corrected - scene.disparity).mean() < 1.1 * np.abs(disparity - scene.disparity).mean()


def test_disparity_of_blank_views_is_kept():
    view, disparity = np.full((64, 96, 3), 0.5, np.float32), np.full((64, 96), 20, np.float32)
    assert np.array_equal(resolve_periodic_matches(Views(view, view), disparity), disparity)


@pytest.mark.parametrize(
    ("region", "region_confidence", "expected"),
    [
        (np.s_[:4, :20], 0.2, 50),
        (np.s_[:4, :20], 0.9, 10),  # confident
        (np.s_[:100, :20], 0.2, 10),  # large
        (np.s_[:4, 100:120], 0.2, 10),  # visible to the right camera
    ],
)
def test_left_margin_replaces_only_small_unconfident_regions(region, region_confidence, expected):
    disparity, confidence = np.full((200, 320), 50.0), np.full((200, 320), 0.9)
    expected_disparity = disparity.copy()
    disparity[region], confidence[region], expected_disparity[region] = 10, region_confidence, expected
    assert np.array_equal(fill_left_margin(disparity, confidence), expected_disparity)
