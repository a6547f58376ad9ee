import cv2
import numpy as np
import pytest
from pytest import approx

from raystereo.data.layouts import open_dataset
from raystereo.data.sources import build_dataset_block
from raystereo.errors import DataError
from raystereo.scene import UNPOLARIZED
from tests.support.layouts import make_capture, write_files

PAIR = {"day/a_left.png": make_capture(0).left, "day/a_right.png": make_capture(0).right}
DEPTH = {"day/a_depth.pfm": np.full((32, 48), 2, np.float32)}
CALIB = (
    "cam0=[100 0 22; 0 100 16; 0 0 1]\ncam1=[100 0 25; 0 100 16; 0 0 1]\ndoffs=3\nbaseline=200\nwidth=48\nheight=32\n"
)
FILE_LIST = "left,right,depth,calibration\nday/a_left.png,day/a_right.png,day/a_depth.pfm,cameras.txt\n"


def write_and_read_scene(directory, files):
    return open_dataset(write_files(directory, files)).entries[0].read()


@pytest.mark.parametrize(
    "files",
    [
        {"calib.txt": CALIB},
        {"rig.json": {"calibration": "setup\\cameras.txt"}, "setup/cameras.txt": CALIB, "calib.txt": "unused"},
        {"list.csv": FILE_LIST, "cameras.txt": CALIB, "rig.json": {"focal_px": 1, "baseline_m": 1}},
    ],
)
def test_depth_conversion_uses_calibration_that_enters_job_key(tmp_path, files):
    assert write_and_read_scene(tmp_path, PAIR | DEPTH | files).disparity == approx(100 * 0.2 / 2 - 3)
    original_spec = build_dataset_block(open_dataset(tmp_path)).build_spec()
    write_files(tmp_path, {name: CALIB.replace("200", "201") for name, content in files.items() if content == CALIB})
    assert build_dataset_block(open_dataset(tmp_path)).build_spec() != original_spec


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"rig.json": {"calibration": "lost.txt"}}, r"rig\.json names the calibration .*lost\.txt"),
        ({"rig.json": {"calibration": "calib.txt", "focal_px": 100}}, "keep one"),
        ({"calib.txt": CALIB.replace("48", "96")}, "is for images of 96x32"),
        ({"calib.txt": CALIB, "day/a_depth.pfm": DEPTH["day/a_depth.pfm"] * 1000}, "depth_unit_m"),
        ({"calib.txt": CALIB, "day/a_depth.pfm": -DEPTH["day/a_depth.pfm"]}, "depths are negative"),
        ({"rig.json": {"focal_px": 100, "baseline_m": 65}}, "check its unit"),
        (
            {"rig.json": {"focal_px": 100, "baseline_m": 0.1, "rectified": False}},
            'needs depth labels and a "calibration"',
        ),
    ],
)
def test_depth_conversion_rejects_missing_or_inconsistent_geometry(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        write_and_read_scene(tmp_path, PAIR | DEPTH | files)


def write_unrectified_scene(directory):
    """Write an unrectified scene and return its rig config.

    Two rotated cameras with barrel distortion, 100 mm apart, face a textured plane 1 m from the left camera.
    """
    matrix, distortion = np.array([[200.0, 0, 80], [0, 200, 60], [0, 0, 1]]), np.array([[-0.15, 0, 0, 0, 0]])
    rotation, right_position = cv2.Rodrigues(np.array([0.02, 0.06, 0.03]))[0], np.array([0.098, 0.002, 0.02])
    pixels = np.indices((120, 160), np.float64)[::-1].reshape(2, -1).T
    rays = np.c_[cv2.undistortPoints(pixels[:, None], matrix, distortion)[:, 0], np.ones(len(pixels))]
    for side, camera_rotation, origin in (("left", np.eye(3), np.zeros(3)), ("right", rotation, right_position)):
        directions = rays @ camera_rotation
        x, y, _ = (origin + directions * (1 - origin[2]) / directions[:, 2:]).T
        write_files(directory, {f"a_{side}.npy": (2 + np.sin(50 * x) + np.sin(40 * y)).reshape(120, 160)})
    matrices_by_file = {
        "intrinsics.yml": {"M1": matrix, "D1": distortion, "M2": matrix, "D2": distortion},
        "extrinsics.yml": {"R": rotation, "T": -1000 * rotation @ right_position[:, None]},
    }
    for name, matrices in matrices_by_file.items():
        storage = cv2.FileStorage(str(directory / name), cv2.FILE_STORAGE_WRITE)
        for key, value in matrices.items():
            storage.write(key, value)
        storage.release()
    write_files(directory, {"a_depth.npy": np.ones((120, 160))})
    return {"calibration": list(matrices_by_file), "calibration_unit_m": 0.001, "rectified": False}


def test_rectified_depth_label_matches_rectified_views(tmp_path):
    scene = write_and_read_scene(tmp_path, {"rig.json": write_unrectified_scene(tmp_path)})
    left, right = (view[..., 0] for view in scene.views[UNPOLARIZED][:2])
    rows, columns = np.indices(left.shape, np.float32)

    def compute_warp_error(scale):
        warped = cv2.remap(right, columns - scale * np.nan_to_num(scene.disparity), rows, cv2.INTER_LINEAR)
        return np.abs(warped - left)[20:-20, 50:-20].mean()

    assert compute_warp_error(1) < 0.01 < min(compute_warp_error(0.99), compute_warp_error(1.01))


@pytest.mark.parametrize("omitted_key", ["calibration_unit_m", "rectified"])
def test_unrectified_scene_requires_calibration_unit_and_rectified_keys(tmp_path, omitted_key):
    with pytest.raises(DataError, match=f'"{omitted_key}"'):
        write_and_read_scene(tmp_path, {"rig.json": write_unrectified_scene(tmp_path) | {omitted_key: None}})
