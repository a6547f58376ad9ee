"""Prediction on raw pairs: a textured plane at a known depth, imaged by two distorted, non-parallel cameras."""

import json

import cv2
import numpy as np
import pytest
from pytest import approx

import raystereo
from raystereo.data.calibration import load_calibration
from raystereo.data.reader.images import write_image
from raystereo.errors import DataError, SettingsError
from raystereo.inference.rectification import align_pair
from raystereo.scene import Views
from tests.support.images import read_label, read_pixels
from tests.support.studies import run_cli

SIZE, PLANE_DEPTH_M = (256, 192), 1.25
K, D = np.array([[240, 0, 130], [0, 240, 94], [0, 0, 1.0]]), np.array([-0.2, 0.05, 0, 0, 0])
R, T = cv2.Rodrigues(np.array([0.03, 0.0, 0.01]))[0], np.array([-80.0, 0, 0])  # T is in millimetres


def render_plane(rotation, translation):
    rng = np.random.default_rng(0)
    octaves = [cv2.resize(rng.random((side, side, 3), np.float32), (600, 600)) for side in (20, 60, 150)]
    texture = np.mean(octaves, axis=0)
    pixels = np.indices(SIZE[::-1], np.float64)[::-1].reshape(2, -1).T.copy()
    rays = np.column_stack([cv2.undistortPoints(pixels[:, None], K, D)[:, 0], np.ones(len(pixels))]) @ rotation
    origin = -translation @ rotation / 1000
    intersections = origin + rays * (PLANE_DEPTH_M - origin[2]) / rays[:, 2:]
    texture_coordinates = (300 + 300 * intersections[:, :2]).astype(np.float32).reshape(*SIZE[::-1], 2)
    return (255 * cv2.remap(texture, texture_coordinates, None, cv2.INTER_LINEAR)).astype(np.uint8)


@pytest.fixture(scope="module")
def raw_directory(tmp_path_factory):
    """The raw pair and its OpenCV calibration."""
    directory = tmp_path_factory.mktemp("raw")
    write_image(directory / "l.png", render_plane(np.eye(3), np.zeros(3)))
    write_image(directory / "r.png", render_plane(R, T))
    r1, r2, p1, p2 = cv2.stereoRectify(K, D, K, D, SIZE, R, T[:, None], alpha=1)[:4]
    files = {
        "intrinsics": {"M1": K, "D1": D, "M2": K, "D2": D},
        "extrinsics": {"R": R, "T": T, "R1": r1, "R2": r2, "P1": p1, "P2": p2},
    }
    for name, content in files.items():
        (directory / f"{name}.json").write_text(json.dumps({key: value.tolist() for key, value in content.items()}))
    return directory


@pytest.fixture(scope="module")
def output_directory(raw_directory, tmp_path_factory):
    """The output of the `predict` command for the raw pair."""
    directory = tmp_path_factory.mktemp("out")
    images = raw_directory / "l.png", raw_directory / "r.png"
    options = ["--calibration", raw_directory / "intrinsics.json", "--calibration", raw_directory / "extrinsics.json"]
    options += ["--calibration-unit", "mm", "--min-confidence", "0"]
    process = run_cli("predict", "stereo", *images, "--out", directory, *options)
    assert process.returncode == 0, process.stderr
    return directory


def predict_pair(left, right, out, **options):
    (directory,) = raystereo.predict("stereo", left, right, out=out, **options)
    return directory


def test_predict_recovers_plane_depth_from_raw_pair(output_directory):
    depth = read_label(output_directory / "depth.pfm")
    assert depth.shape == SIZE[::-1]
    assert np.percentile(depth[30:-30, 50:-30], [5, 95]) == approx(PLANE_DEPTH_M, rel=0.02)
    invalid_mask = ~read_pixels(output_directory / "rectified_left.png").any(axis=-1)
    assert invalid_mask.any() and np.array_equal(np.isnan(depth), invalid_mask)
    assert not read_label(output_directory / "confidence.png")[invalid_mask].any()
    assert f"element vertex {np.isfinite(depth).sum()}\n".encode() in (output_directory / "cloud.ply").read_bytes()


def test_predict_reproduces_result_from_rectified_output(raw_directory, output_directory, tmp_path):
    images = output_directory / "rectified_left.png", output_directory / "rectified_right.png"
    expected_disparity = read_label(output_directory / "disparity.pfm")
    for directory in (
        predict_pair(*images, tmp_path / "a", calibration=output_directory / "rectified_calib.txt"),
        predict_pair(*images, tmp_path / "b", calibration=raw_directory, calibration_unit="mm", rectified=True),
    ):
        assert read_label(directory / "depth.pfm")[30:-30, 50:-30] == approx(PLANE_DEPTH_M, rel=0.1)
        assert np.median(np.abs(read_label(directory / "disparity.pfm") - expected_disparity)) < 0.05
        assert not list(directory.glob("rectified*"))


def test_predictor_matches_file_prediction_on_raw_arrays(raw_directory, output_directory):
    calibration = load_calibration(raw_directory, *SIZE, unit="mm")
    images = [read_pixels(raw_directory / f"{name}.png") for name in "lr"]
    estimate = raystereo.load("stereo").predict(*images, calibration=calibration)
    assert np.median(np.abs(estimate.disparity - read_label(output_directory / "disparity.pfm"))) < 0.02
    with pytest.raises(DataError, match="256x192, but this image is 200x192"):
        calibration.rectify(*(image[:, :200] for image in images))


def test_align_pair_uses_matching_camera_for_dual_rig_views(raw_directory):
    left, right = (read_pixels(raw_directory / f"{name}.png").astype(np.float32) for name in "lr")
    calibration = load_calibration(raw_directory, *SIZE, unit="mm")
    views, _ = align_pair("a pair", Views(left, right, 2 * left, 4 * right), calibration)
    assert np.array_equal(views.left_cross, 2 * views.left) and np.array_equal(views.right_parallel, 4 * views.right)


def test_predict_rejects_misaligned_pairs(raw_directory, output_directory, tmp_path):
    raw_images = raw_directory / "l.png", raw_directory / "r.png"
    rectified_images = output_directory / "rectified_left.png", output_directory / "rectified_right.png"
    calibration_options = {"calibration": raw_directory, "calibration_unit": "mm"}
    for images, options, message in [
        (raw_images, {}, r"l\.png and .*r\.png are not rectified: matching points are [678]\.\d rows apart"),
        (raw_images[::-1], calibration_options, "calibration does not match"),
        (rectified_images, calibration_options, "already rectified"),
        (rectified_images[::-1], {}, "swapped"),
    ]:
        with pytest.raises(DataError, match=message):
            predict_pair(*images, tmp_path, **options)
    with pytest.raises(SettingsError, match="need --calibration"):
        predict_pair(*raw_images, tmp_path, cameras="2,1")
    assert not list(tmp_path.iterdir())
    assert (predict_pair(*raw_images, tmp_path, unchecked=True) / "disparity.pfm").is_file()


def test_predict_does_not_rectify_kitti_twice(real_data, tmp_path):
    split_directory = real_data / "kitti2015" / "training"
    images = (split_directory / camera / "000046_10.png" for camera in ("image_2", "image_3"))
    depth = read_label(predict_pair(*images, tmp_path, calibration=real_data / "calibration" / "kitti") / "depth.pfm")
    disparity_gt = read_label(split_directory / "disp_occ_0" / "000046_10.png") / 256
    valid_mask = disparity_gt > 0
    assert np.median(depth[valid_mask] * disparity_gt[valid_mask]) == approx(721.54 * 0.5327, rel=0.02)
    assert not list(tmp_path.glob("rectified*"))
