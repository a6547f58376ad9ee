"""Prediction from arrays and from files, on rectified pairs."""

from unittest.mock import patch

import cv2
import numpy as np
import pytest
import torch
from pytest import approx

import raystereo
from raystereo.data.calibration import load_calibration
from raystereo.data.reader.images import write_image
from raystereo.errors import DataError, SettingsError
from raystereo.inference.model_loader import resolve_device
from raystereo.inference.predictor import Predictor
from raystereo.model import hardware
from tests.support.images import read_label
from tests.support.models import build_small_model

CALIBRATION = """cam0=[500 0 70; 0 500 40; 0 0 1]
cam1=[500 0 90; 0 500 40; 0 0 1]
doffs=20
baseline=100
width=160
height=96
"""


@pytest.fixture(scope="module")
def stereo_predictor():
    return raystereo.load("stereo")


def build_shifted_pair(width, height, disparity):
    """Return two 8-bit RGB views of a textured fronto-parallel plane."""
    rng, size = np.random.default_rng(0), (width + disparity, height)
    octaves = [
        cv2.resize(rng.random((height // scale + 2, size[0] // scale + 2, 3), np.float32), size) for scale in (2, 6, 24)
    ]
    texture = (255 * np.mean(octaves, axis=0)).astype(np.uint8)
    return texture[:, :width], texture[:, disparity:]


def write_pair(left, right):
    for path, view in zip((left, right), build_shifted_pair(160, 96, 12), strict=True):
        write_image(path, view)
    return left, right


@pytest.mark.parametrize(
    ("width", "height", "disparity"), [(32, 32, 3), (33, 71, 5), (161, 97, 12), (640, 97, 300), (2001, 130, 230)]
)
@pytest.mark.parametrize("model", ["stereo", "polarized"])
def test_predictor_estimates_disparity_range_at_any_size(model, width, height, disparity):
    estimate = raystereo.load(model).predict(*build_shifted_pair(width, height, disparity))
    assert all(output.shape == (height, width) and output.dtype == np.float32 for output in estimate)
    assert np.median(np.abs(estimate.see_through[:, disparity:] - disparity)) < 0.4
    assert estimate.glass.min() >= 0 and estimate.confidence.max() <= 1


@pytest.mark.parametrize(
    "convert",
    [
        lambda view: view[..., 0],
        lambda view: np.dstack([view, np.zeros_like(view[..., 0])]),
        lambda view: view.astype(np.uint16) * 16,
        lambda view: view.astype(np.float64) * 1e-9,
        lambda view: view.astype(np.float32) * 1e6,
        lambda view: view[::-1, :, ::-1],
    ],
    ids=["grey", "rgba", "12 of 16 bits", "dim", "bright", "negative strides"],
)
def test_predictor_accepts_array_format(stereo_predictor, convert):
    estimate = stereo_predictor.predict(*map(convert, build_shifted_pair(160, 96, 12)))
    assert np.median(estimate.disparity) == approx(12, abs=0.2)


def test_predictor_returns_finite_values_for_black_images(stereo_predictor):
    assert np.isfinite(stereo_predictor.predict(*np.zeros((2, 40, 50), np.uint8))).all()


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        (np.ones((40, 50)), np.ones((40, 51)), "right is 51x40 but left is 50x40"),
        (np.ones((31, 50)), np.ones((31, 50)), "at least 32x32"),
        (*np.broadcast_to(np.uint8(1), (2, 6000, 6000)), "25 million"),
        (*np.ones((2, 3, 40, 50)), "not an image"),
        (np.ones((40, 50), np.uint8), np.ones((40, 50)), "cannot be compared"),
        (*np.ones((2, 40, 50), np.int64), "int64"),
        (*np.full((2, 40, 50), np.nan), "NaN"),
    ],
)
def test_predictor_rejects_invalid_arrays(stereo_predictor, left, right, message):
    with pytest.raises(DataError, match=message):
        stereo_predictor.predict(left, right)


@pytest.mark.parametrize(("max_disparity", "expected_batch_sizes"), [(None, [1, 1, 1]), (40, [2, 1])])
def test_predict_batch_matches_predict(monkeypatch, max_disparity, expected_batch_sizes):
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda device: False)
    predictor = raystereo.load("polarized", device="cpu")
    pairs = [build_shifted_pair(160, 96, 5), build_shifted_pair(96, 64, 9), build_shifted_pair(160, 96, 30)]
    pairs[2][0][:8] = pairs[2][1][:8] = 0
    with patch.object(predictor.model, "predict_batch", wraps=predictor.model.predict_batch) as forward:
        estimates = predictor.predict_batch(*zip(*pairs, strict=True), max_disparity=max_disparity)
    assert [len(call.args[0]) for call in forward.call_args_list] == expected_batch_sizes
    assert not estimates[2].confidence[:8].any()
    for pair, estimate in zip(pairs, estimates, strict=True):
        difference = np.abs(np.subtract(estimate, predictor.predict(*pair, max_disparity=max_disparity)))
        assert np.quantile(difference, 0.999) < 1e-2


def test_predict_batch_limits_the_pixels_of_a_forward_pass():
    predictor = raystereo.load("stereo", device="cpu")
    left, right = np.stack([build_shifted_pair(384, 256, disparity) for disparity in (4, 11, 20)], axis=1)
    with patch.object(predictor.model, "predict_batch", wraps=predictor.model.predict_batch) as forward:
        estimates = predictor.predict_batch(left, right, max_disparity=32)
    assert [len(call.args[0]) for call in forward.call_args_list] == [2, 1]
    assert [np.median(estimate.disparity) for estimate in estimates] == approx([4, 11, 20], abs=0.2)


def test_predict_batch_takes_stacked_arrays_and_names_the_invalid_image(stereo_predictor):
    left, right = np.stack([build_shifted_pair(96, 64, disparity) for disparity in (4, 11)], axis=1)
    estimates = stereo_predictor.predict_batch(left, right, max_disparity=32)
    assert [np.median(estimate.disparity) for estimate in estimates] == approx([4, 11], abs=0.2)
    with pytest.raises(DataError, match=r"right\[1\] is 95x64 but left\[1\] is 96x64"):
        stereo_predictor.predict_batch(left, [right[0], right[1, :, 1:]])
    with pytest.raises(SettingsError, match="different numbers of images"):
        stereo_predictor.predict_batch(left, right[:1])


def test_device_must_be_one_that_pytorch_finds(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [resolve_device(name) for name in ("cpu", "cuda:1")] == [torch.device("cpu"), torch.device("cuda", 1)]
    with pytest.raises(SettingsError, match="cuda:2 is not available: PyTorch finds 2 GPUs"):
        raystereo.load("stereo", device="cuda:2")


def test_predict_and_evaluate_reject_an_unknown_device(glass_directory, tmp_path):
    with pytest.raises(SettingsError, match="expected cpu, cuda or cuda:INDEX"):
        raystereo.predict("stereo", glass_directory, out=tmp_path, device="gpu")
    with pytest.raises(SettingsError, match="expected cpu, cuda or cuda:INDEX"):
        raystereo.evaluate("stereo", glass_directory, device="gpu")


def test_dual_rig_predictor_requires_four_views():
    predictor, views = Predictor(build_small_model("input", rig="dual")), np.ones((4, 40, 50))
    assert predictor.predict(*views).disparity.shape == (40, 50)
    with pytest.raises(DataError, match="dual rig"):
        predictor.predict(*views[:2])


def test_predict_writes_depth_and_point_cloud(stereo_predictor, tmp_path):
    (tmp_path / "calib.txt").write_text(CALIBRATION)
    paths = write_pair(tmp_path / "l.png", tmp_path / "r.png")
    (output_directory,) = raystereo.predict(
        "stereo", *paths, out=tmp_path / "out", calibration=tmp_path / "calib.txt", min_confidence=0
    )
    disparity = cv2.imread(str(output_directory / "disparity.pfm"), cv2.IMREAD_UNCHANGED)
    assert np.array_equal(disparity, stereo_predictor.predict(*build_shifted_pair(160, 96, 12)).disparity)
    assert read_label(output_directory / "depth.pfm") == approx(500 * 0.1 / (disparity + 20))
    assert all(
        cv2.imread(str(output_directory / f"{name}.png")).shape == (96, 160, 3)
        for name in ("glass", "confidence", "preview")
    )

    header, body = (output_directory / "cloud.ply").read_bytes().split(b"end_header\n")
    assert b"element vertex 15360" in header and len(body) == 15360 * 23
    x, y, z = np.frombuffer(body, "<f4", 3, offset=23 * (50 * 160 + 120))
    assert (x, y, z) == approx((z * 50 / 500, z * 10 / 500, 50 / 32), rel=0.02)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("160", "640", "images of 640x96"),
        ("=100", "=0.1", "millimetres"),
        ("=20", "=20,5", "line 3"),
        ("cam0", "k", "cam0"),
    ],
)
def test_load_calibration_rejects_invalid_middlebury_file(tmp_path, old, new, message):
    (tmp_path / "calib.txt").write_text(CALIBRATION.replace(old, new))
    with pytest.raises(DataError, match=message):
        load_calibration(tmp_path / "calib.txt", 160, 96)


def test_predict_pairs_images_in_directories(tmp_path):
    for name in ("a", "b c"):
        write_pair(tmp_path / "left" / f"{name}.png", tmp_path / "right" / f"{name}.tif")
    write_pair(tmp_path / "mixed" / "x_left.png", tmp_path / "mixed" / "x_right.png")
    write_pair(tmp_path / "mixed" / "y" / "im0.png", tmp_path / "mixed" / "y" / "im1.png")
    output_directory = tmp_path / "out"
    reported = []
    directories = raystereo.predict(
        "stereo", tmp_path / "left", tmp_path / "right", out=output_directory, progress=reported.append
    )
    directories += raystereo.predict("stereo", tmp_path / "mixed", out=output_directory, progress=reported.append)
    assert directories == reported == [output_directory / name for name in ("a", "b c", "x", "y")]
    assert [np.median(read_label(directory / "disparity.pfm")) for directory in directories] == approx(
        [12] * 4, abs=0.2
    )
    (tmp_path / "right" / "a.tif").unlink()
    with pytest.raises(DataError, match=r"a\.png has no partner"):
        raystereo.predict("stereo", tmp_path / "left", tmp_path / "right", out=output_directory)
