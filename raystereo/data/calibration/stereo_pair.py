"""Building a `Calibration` from two cameras, and rejecting parameters that would give wrong depths.

If the files contain only intrinsics and poses, the rectification is computed here.
"""

import math
from dataclasses import replace
from itertools import takewhile

import cv2
import numpy as np

from raystereo.data.calibration.cameras import Camera, CameraSet, Size
from raystereo.data.calibration.geometry import Calibration, Rectifier, is_in_bounds
from raystereo.data.calibration.lens import Lens
from raystereo.errors import DataError, SettingsError, require
from raystereo.scene import Array

_METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}
_MIN_BASELINE_M, _MAX_BASELINE_M = 0.0005, 20.0
# A baseline in this range is in metres: in any other unit, or in board squares, it would be implausibly short.
_METRIC_BASELINE_RANGE = (0.01, 1.0)
# A fraction of the width or height. A principal point farther from the image centre indicates another image size.
_MAX_PRINCIPAL_POINT_OFFSET = 0.08
# Candidate rectified focal lengths, as multiples of the raw one. The lower bound is for fisheye lenses: a pinhole
# projection of their full field of view would leave few pixels for its centre.
_FOCAL_SCALES = np.geomspace(2.0, 0.8, 93)
_GRID_SIZE = 33  # samples along each axis when testing a rectified view for invalid pixels
_ZERO_BASELINE_MESSAGE = (
    "{} has a baseline of zero: the cameras were calibrated separately. Calibrate them as a stereo pair."
)


class CalibrationOptionError(DataError):
    """The `unit` or `rectified` option is missing, or conflicts with the calibration files."""


def build_calibration(pair: CameraSet, size: Size, unit: str | float | None, rectified: bool) -> Calibration:
    """Build the calibration for images of `size`. `pair` is the result of `CameraSet.select_pair`."""
    left, right = pair.by_name.values()
    if pair.rectification_error and not rectified:
        raise CalibrationOptionError(f"{pair.rectification_error} If the images are rectified, add --rectified.")
    _validate_image_size(pair, size)
    is_raw = _needs_rectification(pair, size, rectified)
    if any(camera.projection is None or (is_raw and camera.rotation is None) for camera in (left, right)):
        if not is_raw:
            raise CalibrationOptionError(
                f"{pair.source} describes only the raw cameras, so the focal length of images that were rectified "
                "elsewhere is unknown. Pass the raw images, or the calibration of the rectified images."
            )
        assert left.pose is not None and right.pose is not None
        if np.allclose((right.pose @ np.linalg.inv(left.pose))[:3, 3], 0, atol=1e-9):
            raise DataError(_ZERO_BASELINE_MESSAGE.format(pair.source))
        left, right = _compute_rectification(left, right, size)

    default_principal_point = np.zeros((3, 4))
    default_principal_point[:2, 2] = (np.array(size) - 1) / 2
    projections, rectifiers = [], []
    for camera in (left, right):
        assert camera.projection is not None
        projection = np.where(np.isnan(camera.projection), default_principal_point, camera.projection)
        if is_raw:
            assert camera.lens and camera.rotation is not None
            # KITTI's rectified images are smaller than its raw images. Keep the raw size, with the same centre.
            margin = np.subtract(size, camera.rectified_size or size) / 2
            projection[:2] += np.outer(margin, projection[2])
            rectifiers.append(Rectifier(camera.lens, camera.rotation, projection[:, :3].copy(), size))
        projections.append(projection)
    left_projection, right_projection = projections
    return Calibration(
        focal=(float(left_projection[0, 0]), float(left_projection[1, 1])),
        centre=(float(left_projection[0, 2]), float(left_projection[1, 2])),
        baseline_m=_convert_to_metres(pair, _compute_baseline(pair, left_projection, right_projection), unit),
        doffs=float(right_projection[0, 2] - left_projection[0, 2]),
        rectifiers=None if all(rectifier.is_identity for rectifier in rectifiers) else (rectifiers[0], rectifiers[1]),
    )


def build_ideal_calibration(focal_px: float, baseline_m: float, size: Size) -> Calibration:
    """Build the calibration of rectified images of `size` whose principal point is the image centre."""
    require(0 < focal_px < math.inf, f"--focal-px is {focal_px:g}; expected a positive number of pixels")
    require(
        _MIN_BASELINE_M <= baseline_m <= _MAX_BASELINE_M,
        f"--baseline-m is {baseline_m:g}; expected {_MIN_BASELINE_M:g} to {_MAX_BASELINE_M:g} metres",
    )
    return Calibration((focal_px, focal_px), ((size[0] - 1) / 2, (size[1] - 1) / 2), baseline_m)


def _validate_image_size(pair: CameraSet, size: Size) -> None:
    """Compare `size` with the calibrated sizes or, if the files have none, with the principal point."""
    for camera in pair.by_name.values():
        calibrated_sizes = list(filter(None, dict.fromkeys((camera.rectified_size, camera.raw_size))))
        if calibrated_sizes and size not in calibrated_sizes:
            expected = " or, before rectification, ".join(f"{width}x{height}" for width, height in calibrated_sizes)
            raise DataError(f"{pair.source} is for images of {expected}, but the images are {size[0]}x{size[1]}")
        matrix = camera.lens.matrix if camera.lens else camera.projection
        assert matrix is not None
        if calibrated_sizes or not pair.size_hint:
            continue
        if (np.abs(matrix[:2, 2] / size - 0.5) > _MAX_PRINCIPAL_POINT_OFFSET).any():
            raise DataError(
                f"{pair.source} appears to be for another image size: its principal point, ({matrix[0, 2]:.0f}, "
                f"{matrix[1, 2]:.0f}), is far from the centre of a {size[0]}x{size[1]} image. To state the size "
                f"that was calibrated, {pair.size_hint}."
            )


def _needs_rectification(pair: CameraSet, size: Size, rectified: bool) -> bool:
    """Decide from `size` if the raw and rectified sizes differ; otherwise from `rectified` and the files."""
    left, right = pair.by_name.values()
    if left.raw_size and left.rectified_size and left.raw_size != left.rectified_size:
        if rectified and size == left.raw_size:
            raise CalibrationOptionError(
                f"according to {pair.source}, images of {size[0]}x{size[1]} are raw; omit --rectified"
            )
        return size == left.raw_size
    return not rectified and all(camera.lens for camera in (left, right))


def _compute_baseline(pair: CameraSet, left: Array, right: Array) -> float:
    """Return the baseline, in the files' unit, if the (3, 4) projections form a horizontal rectified pair."""
    left_name, right_name = pair.by_name
    x, y, _ = np.linalg.solve(left[:, :3], left[:, 3]) - np.linalg.solve(right[:, :3], right[:, 3])
    if x == y == 0:
        raise DataError(_ZERO_BASELINE_MESSAGE.format(pair.source))
    if abs(y) > abs(x):
        raise DataError(
            f"{pair.source} describes a vertical rig, with one camera above the other, but raystereo matches along "
            "rows. Rotate the images by 90° and calibrate again."
        )
    if x < 0:
        raise DataError(
            f"{pair.source} places '{right_name}' to the left of '{left_name}' (Tx is positive). If '{right_name}' "
            f"is on the right, so that near objects lie further left in its image, the sign is wrong: negate the "
            f"fourth number of its P, or T if there is no P. Otherwise the cameras are swapped: pass the image of "
            f"'{right_name}' as the left image, with --cameras {right_name},{left_name}"
        )
    if not np.allclose(left[:2, :2], right[:2, :2], rtol=1e-3) or abs(left[1, 2] - right[1, 2]) > 0.5:
        raise DataError(
            f"the two views of {pair.source} differ in focal length or cy, so they are not a rectified pair"
        )
    return float(x)


def _parse_unit(unit: str | float) -> float:
    """Return the length of `unit` in metres."""
    try:
        metres_per_unit = _METRES_PER_UNIT.get(str(unit).strip().lower()) or float(unit)
    except ValueError:
        metres_per_unit = math.nan
    if not 0 < metres_per_unit < math.inf:
        raise SettingsError(
            f"the calibration unit is '{unit}'; expected {', '.join(_METRES_PER_UNIT)} or a length in metres"
        )
    return metres_per_unit


def _convert_to_metres(pair: CameraSet, baseline: float, unit: str | float | None) -> float:
    metres_per_unit = pair.metres_per_unit if unit is None else _parse_unit(unit)
    if metres_per_unit is None and _METRIC_BASELINE_RANGE[0] <= baseline < _METRIC_BASELINE_RANGE[1]:
        return baseline
    if metres_per_unit is None:
        raise CalibrationOptionError(
            f"{pair.source} has a baseline of {baseline:.4g} in the unit of the calibration board, which it does not "
            f"specify. Pass --calibration-unit with {', '.join(_METRES_PER_UNIT)} or, if lengths are in board "
            "squares, the square size in metres."
        )
    if pair.metres_per_unit not in (None, metres_per_unit):
        raise CalibrationOptionError(f"the format of {pair.source} defines its unit of length; omit --calibration-unit")
    baseline_m = baseline * metres_per_unit
    if not _MIN_BASELINE_M <= baseline_m <= _MAX_BASELINE_M:
        raise CalibrationOptionError(
            f"{pair.source} gives an implausible baseline of {baseline_m:.4g} m; check its unit of length"
        )
    return baseline_m


def _compute_rectification(left: Camera, right: Camera, size: Size) -> tuple[Camera, Camera]:
    """Return both cameras with `rotation` and `projection` computed from their lenses and poses."""
    assert left.lens and right.lens and left.pose is not None and right.pose is not None
    relative_pose = right.pose @ np.linalg.inv(left.pose)
    rotation, translation = relative_pose[:3, :3].copy(), relative_pose[:3, 3:].copy()
    # Use only stereoRectify's rotations, which do not depend on the lenses. Its projections fail for wide fisheyes.
    left_rotation, right_rotation = cv2.stereoRectify(
        np.eye(3), np.zeros(4), np.eye(3), np.zeros(4), size, rotation, translation
    )[:2]
    has_same_intrinsics = np.allclose(left.lens.matrix, right.lens.matrix)
    is_parallel = np.allclose([left_rotation, right_rotation], np.eye(3), atol=1e-6)
    if has_same_intrinsics and is_parallel and left.lens.is_ideal and right.lens.is_ideal:
        matrix = left.lens.matrix
    else:
        matrix = _find_widest_camera_matrix([(left.lens, left_rotation), (right.lens, right_rotation)], size)
    right_extrinsics = np.hstack([np.eye(3), right_rotation @ translation])
    return (
        replace(left, rotation=left_rotation, projection=matrix @ np.eye(3, 4)),
        replace(right, rotation=right_rotation, projection=matrix @ right_extrinsics),
    )


def _find_widest_camera_matrix(views: list[tuple[Lens, Array]], size: Size) -> Array:
    """Return the camera matrix with the widest field of view that leaves no invalid pixel in either view.

    `views` has each camera's lens and rectifying rotation. The result is centred on the mean of the raw image centres.
    If no candidate is valid, it has the raw focal length.
    """
    image_centre = (np.array([size]) - 1) / 2
    centre_ray = np.mean([lens.map_to_ideal(image_centre, rotation, np.eye(3))[0] for lens, rotation in views], axis=0)
    raw_focal = np.mean([lens.matrix.diagonal()[:2] for lens, _ in views])

    def build_matrix(focal_scale: float) -> Array:
        focal = focal_scale * raw_focal
        cx, cy = image_centre[0] - focal * centre_ray
        return np.array([[focal, 0, cx], [0, focal, cy], [0, 0, 1]])

    def is_valid_scale(focal_scale: float) -> bool:
        return all(_has_only_valid_pixels(*view, build_matrix(focal_scale), size) for view in views)

    valid_scales = list(takewhile(is_valid_scale, _FOCAL_SCALES))
    return build_matrix(valid_scales[-1] if valid_scales else 1.0)


def _has_only_valid_pixels(lens: Lens, rotation: Array, matrix: Array, size: Size) -> bool:
    """Return whether a grid of samples over the rectified view maps entirely inside the raw image."""
    pixel_to_grid = np.diag([(_GRID_SIZE - 1) / (size[0] - 1), (_GRID_SIZE - 1) / (size[1] - 1), 1])
    return bool(is_in_bounds(lens.map_to_raw(rotation, pixel_to_grid @ matrix, (_GRID_SIZE, _GRID_SIZE)), size).all())
