"""Camera intrinsics and lens distortion models."""

from dataclasses import dataclass

import cv2
import numpy as np

from raystereo.data.calibration.documents import parse_numbers
from raystereo.errors import DataError
from raystereo.scene import Array

# Kalibr's, ROS's and OpenCV's names for the two supported distortion models.
_RADIAL_TANGENTIAL_MODELS = ("radtan", "radial-tangential", "plumb_bob", "rational_polynomial", "none")
_FISHEYE_MODELS = ("equidistant", "equi", "fisheye")
COEFFICIENT_COUNTS = (0, 4, 5, 8, 12, 14)


@dataclass(frozen=True)
class Lens:
    matrix: Array  # (3, 3), the camera matrix
    distortion: Array  # coefficients, in OpenCV's order
    is_fisheye: bool

    @property
    def is_ideal(self) -> bool:
        """True for a pinhole camera without distortion."""
        return not self.is_fisheye and not self.distortion.any()

    def map_to_raw(self, rotation: Array, matrix: Array, size: tuple[int, int]) -> tuple[Array, Array]:
        """Return the raw x and y, each (H, W), of every pixel of an ideal camera with `rotation` and `matrix`."""
        build_maps = cv2.fisheye.initUndistortRectifyMap if self.is_fisheye else cv2.initUndistortRectifyMap
        return build_maps(self.matrix, self.distortion, rotation, matrix, size, cv2.CV_32FC1)

    def map_to_ideal(self, points: Array, rotation: Array, matrix: Array) -> Array:
        """Map raw points, (N, 2), to the ideal camera: the inverse of `map_to_raw`."""
        undistort = cv2.fisheye.undistortPoints if self.is_fisheye else cv2.undistortPoints
        return undistort(points[:, None].astype(np.float64), self.matrix, self.distortion, R=rotation, P=matrix)[:, 0]


def validate_camera_matrix(location: str, matrix: Array) -> Array:
    """Return `matrix` if it is a valid (3, 3) camera matrix or (3, 4) projection matrix."""
    if not (matrix[0, 0] > 0 and matrix[1, 1] > 0 and np.allclose(matrix[2, :3], (0, 0, 1), atol=1e-6)):
        reason = "is transposed" if matrix[2, :2].all() else "is invalid" if matrix.any() else "is all zeros"
        raise DataError(f"{location} {reason}: its rows must begin fx 0 cx, 0 fy cy and 0 0 1, with fx and fy above 0")
    return matrix


def validate_rotation(location: str, matrix: Array) -> Array:
    """Return `matrix` if it is a (3, 3) rotation matrix."""
    if not np.allclose(matrix @ matrix.T, np.eye(3), atol=2e-3) or np.linalg.det(matrix) < 0:
        raise DataError(f"{location} is not a rotation matrix; check it for a mistyped value")
    return matrix


def parse_lens(location: str, camera_matrix: Array, coefficients: object, distortion_model: object) -> Lens:
    """Build a lens from unparsed distortion fields. `location` names the camera."""
    model_name = str(distortion_model).strip().lower()
    if model_name not in _RADIAL_TANGENTIAL_MODELS + _FISHEYE_MODELS:
        raise DataError(
            f"{location} has the distortion model '{distortion_model}'; only radtan and equidistant are supported"
        )
    is_fisheye = model_name in _FISHEYE_MODELS
    distortion = parse_numbers(f"{location}: the distortion", coefficients, [4] if is_fisheye else COEFFICIENT_COUNTS)
    if model_name == "none" or not distortion.size:
        distortion = np.zeros(4)
    return Lens(validate_camera_matrix(f"{location}: the camera matrix", camera_matrix), distortion, is_fisheye)
