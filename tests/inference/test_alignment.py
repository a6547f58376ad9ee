"""Realignment, negative disparities and rejection, on random textures with known shifts."""

import cv2
import numpy as np
import pytest
from pytest import approx

import raystereo
from raystereo.data.calibration import Calibration
from raystereo.data.reader.images import write_image
from raystereo.data_check.alignment import find_black_border
from raystereo.errors import DataError, SettingsError
from raystereo.inference.rectification import align_pair
from raystereo.scene import Views
from tests.data_check.corruptions import shift_and_rotate
from tests.support.images import read_label

WIDTH, HEIGHT, MARGIN = 192, 128, 32
TOP, BOTTOM = np.s_[8:56, 40:-40], np.s_[72:-8, 40:-40]


def build_pair(top=6, bottom=14, seed=0):
    """Return (H, W, 1) float views whose top and bottom halves have the given disparities."""
    rng, size = np.random.default_rng(seed), (WIDTH + 2 * MARGIN, HEIGHT)
    octaves = [cv2.resize(rng.random((HEIGHT // step, size[0] // step), np.float32), size) for step in (2, 4, 16)]
    texture = np.mean(octaves, axis=0)[..., None]
    halves = zip(np.split(texture, 2), (top, bottom), strict=True)
    right = np.vstack([half[:, MARGIN + disparity :][:, :WIDTH] for half, disparity in halves])
    return Views(texture[:, MARGIN:-MARGIN].copy(), right)


def write_pair(directory, views, name="a"):
    paths = [directory / f"{name}_{side}.png" for side in ("left", "right")]
    for path, view in zip(paths, views, strict=False):
        write_image(path, (255 * view.clip(0, 1)).astype(np.uint8))
    return paths


def count_points(directory):
    return int((directory / "cloud.ply").read_bytes().split(b"element vertex ")[1].split()[0])


@pytest.fixture(scope="module")
def predictor():
    return raystereo.load("stereo")


@pytest.mark.parametrize(("dy", "degrees"), [(0.6, 0), (-2, 0), (0, 0.6), (1.5, -0.5)])
def test_align_pair_undoes_row_offset_and_roll(dy, degrees):
    left, right, *_ = build_pair()
    moved = shift_and_rotate(right, dy, degrees)
    views, negative_range = align_pair("views", Views(left, moved, left, 2 * moved))
    error_before, error_after = (np.abs(view - right)[8:-8, 8:-8].mean() for view in (moved, views.right))
    assert error_after < 0.5 * error_before and negative_range == 0
    assert views.left is left and views.right_parallel == approx(2 * views.right)


def test_align_pair_does_not_resample_aligned_views():
    views = build_pair()
    assert align_pair("views", views).views is views


def test_predictor_realigns_arrays(predictor):
    left, right, *_ = build_pair()
    disparity = predictor.predict(left, shift_and_rotate(right, 2.5)).disparity
    assert np.mean(np.abs(disparity[TOP] - 6) < 1) > 0.95 and np.mean(np.abs(disparity[BOTTOM] - 14) < 1) > 0.95


def test_evaluate_realigns_scene_that_check_rejects(tmp_path):
    left, right, *_ = build_pair(10, 10)
    write_pair(tmp_path, (left, shift_and_rotate(right, 2.5)))
    label = np.full((HEIGHT, WIDTH), 10, np.float32)
    label[:, :16] = np.inf
    write_image(tmp_path / "a_disparity.pfm", label)
    assert raystereo.evaluate("stereo", tmp_path)[0]["all_epe"] < 0.5
    assert [fault.kind for fault in raystereo.check(tmp_path).faults] == ["not_rectified"]


@pytest.mark.parametrize(("bottom", "doffs"), [(8, None), (-4, 20)])
def test_predictor_finds_negative_disparity(predictor, bottom, doffs):
    calibration = doffs and Calibration((200, 200), (96, 64), 0.1, doffs)
    disparity = predictor.predict(*build_pair(-12, bottom), calibration=calibration).disparity
    assert disparity.shape == (HEIGHT, WIDTH)
    assert (np.median(disparity[TOP]), np.median(disparity[BOTTOM])) == approx((-12, bottom), abs=0.4)


MISMATCHES = {
    "upside down": lambda left, right: (left, right[::-1, ::-1]),
    "flipped": lambda left, right: (left, right[::-1]),
    "mirrored": lambda left, right: (left, right[:, ::-1]),
    "vertical pair": lambda left, right: (left.swapaxes(0, 1), right.swapaxes(0, 1)),
    "unrelated": lambda left, _: (left, build_pair(seed=1).right),
    "same image": lambda left, _: (left, left.copy()),
    "swapped.*converging": lambda left, right: (right, left),
    "not rectified": lambda left, right: (left, shift_and_rotate(right, 8)),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_align_pair_names_cause_of_mismatch(message, caplog):
    views = Views(*MISMATCHES[message](*build_pair()[:2]))
    with pytest.raises(DataError, match=message):
        align_pair("views", views)
    align_pair("views", views, check=False)
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_predictor_only_warns_about_swapped_arrays_without_calibration(predictor, caplog):
    disparity = predictor.predict(*build_pair()[1::-1]).disparity
    assert "swapped" in caplog.text and np.median(disparity[TOP]) == approx(-6, abs=0.4)


@pytest.mark.parametrize(
    "pattern",
    [lambda x, y: 0 * x, lambda x, y: x / 400 + y / 300, lambda x, y: x // 6 % 2, lambda x, y: (x // 8 + y // 8) % 2],
    ids=["blank", "gradient", "stripes", "chessboard"],
)
@pytest.mark.parametrize("noise", [0, 0.03])
def test_align_pair_accepts_views_without_distinct_texture(pattern, noise):
    y, x = np.indices((HEIGHT, WIDTH))[..., None]
    rng = np.random.default_rng(0)
    views = Views(*(np.float32(0.2 + pattern(x + shift, y) + rng.normal(0, noise, x.shape)) for shift in (0, 3)))
    assert align_pair("views", views).views is views


def test_align_pair_accepts_polarized_views_of_reflection_and_background():
    views = Views(build_pair(seed=1).left, build_pair().right)
    assert align_pair("views", views, light="polarized").views is views


def test_find_black_border_ignores_interior_and_isolated_black_pixels():
    view, expected = build_pair().left, np.zeros((HEIGHT, WIDTH), bool)
    expected[:, -9:] = True
    view[expected] = view[40:80, 40:80] = view[0, 5] = 0
    assert np.array_equal(find_black_border(view), expected)


def test_predict_omits_black_border_and_low_confidence_points(tmp_path):
    views = build_pair()
    for view in views[:2]:
        view[:6] = view[:, -20:] = 0
    paths, border = write_pair(tmp_path, views), views.left[..., 0] == 0
    (directory,) = raystereo.predict("stereo", *paths, out=tmp_path / "out", focal_px=200, baseline_m=0.07)
    depth, confidence = read_label(directory / "depth.pfm"), read_label(directory / "confidence.png")
    assert np.array_equal(np.isnan(depth), border) and not confidence[border].any()
    assert np.median(depth[BOTTOM]) == approx(1, rel=0.03)
    assert count_points(directory) == approx(((confidence > 127) & np.isfinite(depth)).sum(), abs=20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"focal_px": 200}, "both --focal-px and --baseline-m"),
        ({"focal_px": 200, "baseline_m": 0.1, "calibration": "rig.json"}, "either --calibration"),
        ({"focal_px": float("nan"), "baseline_m": 0.1}, "--focal-px is nan"),
        ({"focal_px": 200, "baseline_m": 65}, "--baseline-m is 65"),
        ({"min_confidence": 50}, "--min-confidence is 50"),
    ],
)
def test_predict_rejects_invalid_options(tmp_path, options, message):
    with pytest.raises(SettingsError, match=message):
        raystereo.predict("stereo", *write_pair(tmp_path, build_pair()[:2]), out=tmp_path / "out", **options)


def test_predict_continues_after_rejected_pairs(tmp_path):
    left, right, *_ = build_pair()
    for name, views in {"a": (left, left), "b": (left, right), "c": (right, left)}.items():
        write_pair(tmp_path / "data", views, name)
    with pytest.raises(DataError, match=r"rejected 2 of 3 pairs:\n.*a_left.*same image.*\n.*c_left.*swapped"):
        raystereo.predict("stereo", tmp_path / "data", out=tmp_path / "out")
    assert [path.parent.name for path in (tmp_path / "out").glob("*/disparity.pfm")] == ["b"]
