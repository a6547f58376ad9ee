"""Calibration loading: synthetic cameras with closed-form projections, saved in each format, and real files."""

import json

import cv2
import numpy as np
import pytest
import yaml
from pytest import approx
from scipy.spatial.transform import Rotation

from raystereo.data.calibration import CalibrationOptionError, load_calibration
from raystereo.data.calibration.middlebury import format_calibration
from raystereo.errors import DataError, SettingsError

SIZE = (320, 240)
K = [np.array([[300, 0, 163], [0, 302, 117], [0, 0, 1.0]]), np.array([[310, 0, 155], [0, 309, 124], [0, 0, 1.0]])]
D = [np.array([-0.25, 0.08, 0.002, -0.001, 0]), np.array([-0.2, 0.05, -0.001, 0.002, 0])]
R, T = Rotation.from_rotvec([0.02, -0.04, 0.03]).as_matrix(), np.array([-0.1, 0.004, 0.002])
POSE = np.vstack([np.column_stack([R, T]), [0, 0, 0, 1]])
R1, R2, P1, P2 = cv2.stereoRectify(K[0], D[0], K[1], D[1], SIZE, R, T[:, None], alpha=1)[:4]


def render_point(point, camera_index, is_fisheye):
    """Return a raw image with a Gaussian blob at the projection of `point`, which is in the left camera's frame."""
    x, y, z = R @ point + T if camera_index else point
    x, y, (a, b, c, d, _) = x / z, y / z, D[camera_index]
    r2 = x * x + y * y
    if is_fisheye:
        angle = np.arctan(r2**0.5)
        x, y = np.multiply((x, y), angle * np.polyval([d, c, b, a, 1], angle**2) / r2**0.5)
    else:
        radial = 1 + a * r2 + b * r2**2
        x, y = x * radial + 2 * c * x * y + d * (r2 + 2 * x * x), y * radial + c * (r2 + 2 * y * y) + 2 * d * x * y
    u, v, _ = K[camera_index] @ (x, y, 1)
    rows, columns = np.indices(SIZE[::-1])
    return np.exp(-((columns - u) ** 2 + (rows - v) ** 2) / 8)


def compute_centroid(image):
    rows, columns = np.indices(image.shape)
    return np.average(columns, weights=image), np.average(rows, weights=image)


def write_opencv(directory, name="stereo.yml", **overrides):
    storage = cv2.FileStorage(str(directory / name), cv2.FILE_STORAGE_WRITE)
    for key, value in ({"M1": K[0], "D1": D[0], "M2": K[1], "D2": D[1], "R": R, "T": T} | overrides).items():
        if value is not None:
            storage.write(key, value)
    storage.release()
    return directory


def write_kalibr(directory, model="radtan", poses=({}, {"T_cn_cnm1": POSE}), **overrides):
    chain = {
        f"cam{index}": {
            "camera_model": "pinhole",
            "intrinsics": K[index % 2][[0, 1, 0, 1], [0, 1, 2, 2]].tolist(),
            "distortion_model": model,
            "distortion_coeffs": D[index % 2][:4].tolist(),
            "resolution": list(SIZE),
            **{key: value.tolist() for key, value in pose.items()},
            **overrides,
        }
        for index, pose in enumerate(poses)
    }
    (directory / "camchain.yaml").write_text(yaml.safe_dump(chain))
    return directory


def write_ros(directory, names=("left", "right"), keys=None, right_projection=P2):
    keys = keys or ("image_width", "image_height", "camera_matrix", "distortion_coefficients", "rectification_matrix")
    for name, *matrices in zip(names, K, D, (R1, R2), (P1, right_projection), strict=True):
        values = [
            *SIZE,
            *(
                {"data": matrix.ravel().tolist()} if "image_width" in keys else matrix.ravel().tolist()
                for matrix in matrices
            ),
        ]
        content = dict(zip((*keys, "projection_matrix")[:6], values, strict=True))
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(content) + "---\n")
    return directory


def format_values(values):
    return " ".join(map(str, np.ravel(values)))


def write_ost(directory):
    sections = (
        f"[image]\nwidth\n320\nheight\n240\n\n[stereo/{name}]\n"
        f"camera matrix\n{format_values(k)}\ndistortion\n{format_values(d)}\n"
        f"rectification\n{format_values(r)}\nprojection\n{format_values(p)}\n"
        for name, k, d, r, p in zip(("left", "right"), K, D, (R1, R2), (P1, P2), strict=True)
    )
    (directory / "ost.txt").write_text("# oST version 5.0 parameters\n".join(["", *sections]))
    return directory


def write_kitti(directory):
    parameters = {"S": (SIZE, SIZE), "K": K, "D": D, "S_rect": [(300, 200)] * 2, "R_rect": (R1, R2), "P_rect": (P1, P2)}
    lines = [
        f"{key}_0{index + 2}: {format_values(values[index])}" for index in (0, 1) for key, values in parameters.items()
    ]
    (directory / "calib_cam_to_cam.txt").write_text("\n".join(lines))
    return directory


def write_json_lists(directory):
    content = {"K_left": K[0], "dist_left": D[0], "K_right": K[1], "dist_right": D[1], "T": T}
    content["R"] = Rotation.from_matrix(R).as_rotvec()
    (directory / "stereo.json").write_text(json.dumps({key: value.tolist() for key, value in content.items()}))
    return directory


IMU_POSE = np.array([[0, -1, 0, 0.3], [1, 0, 0, 0.1], [0, 0, 1, 0.2], [0, 0, 0, 1]])
WRITERS = {
    "opencv yaml": write_opencv,
    "opencv xml": lambda directory: write_opencv(directory, "stereo.xml"),
    "opencv json": lambda directory: write_opencv(directory, "stereo.json"),
    "opencv with rectification": lambda directory: write_opencv(directory, R1=R1, R2=R2, P1=P1, P2=P2),
    "opencv in two files": lambda directory: write_opencv(
        write_opencv(directory, R=None, T=None), "e.xml", M1=None, M2=None, D1=None, D2=None
    ),
    "opencv fisheye": lambda directory: write_opencv(directory, D1=D[0][:4], D2=D[1][:4], distortion_model="fisheye"),
    "lists in json": write_json_lists,
    "kalibr": write_kalibr,
    "kalibr fisheye": lambda directory: write_kalibr(directory, "equidistant"),
    "kalibr with imu poses": lambda directory: write_kalibr(
        directory, poses=[{"T_cam_imu": pose} for pose in (IMU_POSE, POSE @ IMU_POSE)]
    ),
    "openvins": lambda directory: write_kalibr(
        directory, poses=[{"T_imu_cam": np.linalg.inv(pose)} for pose in (IMU_POSE, POSE @ IMU_POSE)]
    ),
    "ros": write_ros,
    "ros topics": lambda directory: write_ros(directory, ("b", "a"), ("width", "height", "k", "d", "r", "p")),
    "ost": write_ost,
    "ros and ost": lambda directory: write_ost(write_ros(directory)),
    "kitti": write_kitti,
}


@pytest.mark.parametrize("name", WRITERS)
def test_calibration_rectifies_and_triangulates_known_points(name, tmp_path):
    calibration = load_calibration(WRITERS[name](tmp_path), *SIZE, unit="m")
    assert not calibration.is_rectified and calibration.baseline_m == approx(np.linalg.norm(T))
    for point in np.array([[0.3, 0.2, 1.0], [-0.15, -0.2, 0.8], [0.1, 0.05, 2.0]]):
        raw_images = [render_point(point, index, "fisheye" in name) for index in (0, 1)]
        (x, y), (right_x, right_y) = map(compute_centroid, calibration.rectify(*raw_images))
        assert y == approx(right_y, abs=0.05)
        assert calibration.rectifiers[0].points([compute_centroid(raw_images[0])])[0] == approx((x, y), abs=0.05)
        actual = calibration.points(calibration.depth(np.full(SIZE[::-1], x - right_x)))[round(y), round(x)]
        assert actual == approx(R1 @ point, abs=0.008)


@pytest.mark.parametrize("model", ["radtan", "equidistant"])
def test_computed_rectification_is_wide_and_has_no_invalid_pixels(model, tmp_path):
    calibration = load_calibration(write_kalibr(tmp_path, model), *SIZE)
    assert all(rectifier.valid_mask.all() for rectifier in calibration.rectifiers) and calibration.focal[0] < 330


def test_rectify_returns_rectified_images_unchanged(tmp_path):
    (tmp_path / "kitti").mkdir()
    inferred_from_size = load_calibration(write_kitti(tmp_path / "kitti"), 300, 200)
    set_by_option = load_calibration(write_ros(tmp_path), *SIZE, unit="m", rectified=True)
    image = np.ones((3, 3))
    for calibration in (inferred_from_size, set_by_option):
        assert calibration.is_rectified and calibration.rectify(image, image)[0] is image
        assert (calibration.focal[0], *calibration.centre) == approx((P1[0, 0], *P1[:2, 2]))


def test_load_calibration_treats_parallel_pinhole_cameras_as_rectified(tmp_path):
    write_opencv(tmp_path, M2=K[0], D1=np.zeros(5), D2=np.zeros(5), R=np.eye(3), T=np.array([-60.0, 0, 0]))
    calibration = load_calibration(tmp_path, *SIZE, unit="mm")
    assert calibration.is_rectified and (*calibration.focal, calibration.baseline_m) == approx((300, 302, 0.06))


def test_load_calibration_selects_cameras_by_name(tmp_path):
    write_kalibr(tmp_path, poses=({}, {"T_cn_cnm1": POSE}, {"T_cn_cnm1": POSE}))
    assert load_calibration(tmp_path, *SIZE, cameras="cam0,cam2").baseline_m == approx(np.linalg.norm(R @ T + T))
    for camera_names in (None, "cam0,cam7", "cam1,cam1"):
        with pytest.raises(DataError, match="cam0, cam1, cam2"):
            load_calibration(tmp_path, *SIZE, cameras=camera_names)


def test_format_calibration_round_trips(tmp_path):
    original = load_calibration(write_kalibr(tmp_path), *SIZE)
    (tmp_path / "calib.txt").write_text(format_calibration(original, SIZE))
    reloaded = load_calibration(tmp_path / "calib.txt", *SIZE)
    assert reloaded.is_rectified
    assert (*reloaded.focal, *reloaded.centre, reloaded.baseline_m) == approx(
        (*original.focal, *original.centre, original.baseline_m)
    )


def test_rig_json_principal_point_is_image_centre(tmp_path):
    (tmp_path / "custom.json").write_text('{"focal_px": 200, "baseline_m": 0.1}')
    calibration = load_calibration(tmp_path / "custom.json", 101, 51)
    assert calibration.is_rectified and (*calibration.centre, calibration.baseline_m) == approx((50, 25, 0.1))


def write_rectify_output(directory):
    return write_opencv(directory, **dict.fromkeys(["M1", "D1", "M2", "D2", "R", "T"]), R1=R1, R2=R2, P1=P1, P2=P2)


def write_zero_rotation(directory):
    for name, k, p in zip(("left", "right"), K, (P1, P2), strict=True):
        content = {"width": 320, "height": 240, "K": k.tolist(), "D": [], "R": [0] * 9, "P": p.tolist()}
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(content))
    return directory


def write_orb_slam(directory):
    lines = ["%YAML:1.0", "Viewer.PointSize:2"]
    for side, *matrices in zip(("LEFT", "RIGHT"), K, D, (R1, R2), (P1, P2), strict=True):
        lines += [f"{side}.width: 320", f"{side}.height: 240"]
        for key, matrix in zip("KDRP", matrices, strict=True):
            lines += [f"{side}.{key}: !!opencv-matrix", "   dt: d", f"   data:{matrix.ravel().tolist()}"]
    (directory / "camera.yaml").write_text("\n".join(lines))
    return directory


def write_booster(directory):
    matrices = {"mtx": K, "dist": D, "rect": (R1, R2), "proj_mat": (P1, P2), "w": (320, 320), "h": (240, 240)}
    fields = {key + side: values[index] for key, values in matrices.items() for index, side in enumerate("LR")}
    return write_opencv(directory, "calib.xml", **dict.fromkeys(["M1", "D1", "M2", "D2", "R", "T"]), **fields)


@pytest.mark.parametrize("write_files", [write_rectify_output, write_zero_rotation, write_orb_slam, write_booster])
def test_load_calibration_reads_projections_of_rectified_images(write_files, tmp_path):
    calibration = load_calibration(write_files(tmp_path), *SIZE, rectified=True)
    assert (calibration.is_rectified, calibration.focal[0], calibration.baseline_m) == approx(
        (True, P1[0, 0], np.linalg.norm(T))
    )


ALIAS_BOMB = (
    "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)) + "P1: *a60\nP2: *a60"
)


def build_text_writer(name, text, encoding="utf-8"):
    return lambda directory: (directory / name).write_text(text, encoding) and directory / name


@pytest.mark.parametrize(
    ("write_files", "options", "message"),
    [
        (lambda directory: write_opencv(directory, T=-T), {}, "swapped.*--cameras 2,1"),
        (lambda directory: write_opencv(directory, T=T[[1, 0, 2]]), {}, "vertical rig"),
        (lambda directory: write_opencv(directory, T=0 * T), {}, "baseline of zero"),
        (lambda directory: write_ros(directory, right_projection=P1), {}, "calibrated separately"),
        (lambda directory: write_ros(directory) / "left.yaml", {}, "only one camera"),
        (
            lambda directory: write_ost(write_ros(directory, right_projection=P2 * [1, 1, 1, 2])),
            {},
            "right camera, and they differ",
        ),
        (lambda directory: write_opencv(directory, R=None, T=None), {}, "lacks R, T"),
        (lambda directory: write_opencv(directory, M1=K[0].T.copy()), {}, "M1.* transposed"),
        (lambda directory: write_opencv(directory, R=R * 1.1), {}, "R is not a rotation"),
        (lambda directory: write_opencv(directory, T=T * np.nan), {}, "T contains"),
        (lambda directory: write_opencv(directory, D1=D[0][:4]), {}, "four coefficients"),
        (lambda directory: write_opencv(directory, M1=K[0] * [[2], [2], [1]]), {}, "another image size"),
        (
            lambda directory: write_opencv(directory, image_width=640, image_height=480),
            {},
            "images of 640x480, but the images are 320x240",
        ),
        (lambda directory: write_opencv(directory, M1=K[0] * [[0.8], [0.8], [1]]), {}, "another image size"),
        (build_text_writer("calib.txt", "cam0=[600 0 320; 0 600 240; 0 0 1]\nbaseline=100"), {}, "another image size"),
        (build_text_writer("camera.conf", "[LEFT_CAM_HD]\nfx=700"), {}, "--focal-px .* --baseline-m"),
        (build_text_writer("a.yaml", ALIAS_BOMB), {}, "aliases expand"),
        (build_text_writer("a.yaml", "M1: &a [*a]"), {}, "not valid YAML"),
        (lambda directory: write_ros(directory, right_projection=P2 * [1, 1, 1, -1]), {}, "negate the fourth number"),
        (lambda directory: write_kalibr(directory, camera_model="omni"), {}, "camera model 'omni'"),
        (lambda directory: write_kalibr(directory, "fov"), {}, "distortion model 'fov'"),
        (lambda directory: write_kalibr(directory, poses=({}, {})), {}, "T_cn_cnm1"),
        (lambda directory: write_kalibr(write_opencv(directory)), {}, "only the files of one"),
        (lambda directory: directory, {}, "contains no calibration"),
        (lambda directory: directory / "missing.yaml", {}, "does not exist"),
        (build_text_writer("a.yaml", "cam0: [1\n"), {}, "not valid YAML.*line"),
        (build_text_writer("a.txt", "P2: 1,5 0"), {}, "line 1: P2 contains '1,5'"),
        (build_text_writer("a.txt", "P2: 1 0", "utf-16"), {}, "not UTF-8"),
    ],
)
def test_load_calibration_rejects_invalid_files(write_files, options, message, tmp_path):
    with pytest.raises(DataError, match=message) as error:
        load_calibration(write_files(tmp_path), *SIZE, **{"unit": "m"} | options)
    assert not isinstance(error.value, CalibrationOptionError)


@pytest.mark.parametrize(
    ("write_files", "options", "message"),
    [
        (
            lambda directory: write_opencv(directory, T=40 * T),
            {"unit": None},
            "baseline of 4.004 .* --calibration-unit",
        ),
        (
            lambda directory: write_ros(directory, right_projection=P2 * [1, 1, 1, 40]),
            {"unit": None},
            "--calibration-unit",
        ),
        (write_rectify_output, {}, "lacks M1, D1, M2, D2.* add --rectified"),
        (write_zero_rotation, {}, "R of zeros.* add --rectified"),
        (lambda directory: write_opencv(directory, T=1000 * T), {}, "implausible baseline of 100.1 m"),
        (write_kalibr, {"unit": "mm"}, "defines its unit"),
        (write_kalibr, {"rectified": True}, "rectified elsewhere"),
        (write_kitti, {"rectified": True}, "are raw"),
    ],
)
def test_load_calibration_rejects_wrong_unit_or_rectified_option(write_files, options, message, tmp_path):
    with pytest.raises(CalibrationOptionError, match=message):
        load_calibration(write_files(tmp_path), *SIZE, **{"unit": "m"} | options)


@pytest.mark.parametrize("unit", ["furlong", "-1", "nan", 0])
def test_load_calibration_rejects_invalid_unit(unit, tmp_path):
    with pytest.raises(SettingsError, match="a length in metres"):
        load_calibration(write_opencv(tmp_path), *SIZE, unit=unit)


@pytest.mark.parametrize(
    ("name", "size", "options", "expected"),
    [
        ("middlebury/Motorcycle-Q", (741, 497), {}, (True, 0.193001, 32.778)),
        ("kitti", (1242, 375), {}, (True, 0.5327, 0)),
        ("kitti", (1242, 375), {"grey": True}, (True, 0.5372, 0)),
        ("kitti", (1392, 512), {}, (False, 0.5327, 0)),
        ("kalibr/euroc_mav", (752, 480), {}, (False, 0.1101, 0)),
        ("opencv/stereo_calib", (640, 480), {"unit": "mm"}, (False, 0.1003, 0)),
        ("ros/uby56", (640, 480), {"unit": "m", "cameras": "right,left"}, (False, 0.0631, 0)),
    ],
)
def test_load_calibration_reads_real_files(real_data, name, size, options, expected):
    calibration = load_calibration(real_data / "calibration" / name, *size, **options)
    assert (calibration.is_rectified, calibration.baseline_m, calibration.doffs) == approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [("kalibr/mono", "only one camera"), ("ros/uby56", "swapped"), ("ros/uby56/ost.txt", "swapped")],
)
def test_load_calibration_rejects_unusable_real_files(real_data, name, message):
    with pytest.raises(DataError, match=message):
        load_calibration(real_data / "calibration" / name, 640, 480)


def test_load_calibration_reads_kitti_projection_only_file(real_data, tmp_path):
    lines = (real_data / "calibration/kitti/calib_cam_to_cam.txt").read_text().splitlines()
    (tmp_path / "000000.txt").write_text("\n".join(f"P{line[8:]}" for line in lines if line.startswith("P_rect")))
    calibration = load_calibration(tmp_path, 1242, 375)
    assert (calibration.is_rectified, calibration.focal[0], calibration.baseline_m) == approx(
        (True, 721.5377, 0.5327), abs=1e-4
    )
    with pytest.raises(DataError, match="another image size"):
        load_calibration(tmp_path, 1392, 512)


@pytest.mark.parametrize(
    ("name", "images", "pattern_size", "options", "tolerance_px"),
    [
        ("opencv/stereo_calib", ("left01.jpg", "right01.jpg"), (9, 6), {}, 0.5),
        ("ros/uby56", ("right-0000.png", "left-0000.png"), (8, 6), {"cameras": "right,left"}, 2),
    ],
)
def test_rectify_aligns_rows_of_real_chessboard(real_data, name, images, pattern_size, options, tolerance_px):
    """In the raw pairs, matching points are 12 and 37 rows apart."""
    directory = real_data / "calibration" / name
    calibration = load_calibration(directory, 640, 480, unit=0.01, **options)
    views = calibration.rectify(*(cv2.imread(str(directory / image), cv2.IMREAD_GRAYSCALE) for image in images))
    left, right = (cv2.findChessboardCornersSB(view, pattern_size)[1].reshape(-1, 2) for view in views)
    disparity, vertical_offset = (left - right).T
    assert np.abs(vertical_offset).mean() < tolerance_px and disparity.min() > 0
