"""The classical baseline: OpenCV's semi-global block matching, with fixed settings."""

import math

import cv2
import numpy as np

from raystereo.data.encoding import estimate_white_level, to_srgb
from raystereo.scene import Array, Views

_FIXED_POINT_SCALE = 16  # OpenCV returns disparities in units of 1/16 pixel
_BASELINE_SETTINGS = {"P1": 600, "P2": 2400, "uniquenessRatio": 10}


def to_uint8_pair(views: Views, from_srgb: bool) -> tuple[Array, Array]:
    """Re-encode sRGB sources as sRGB. Scale linear sources by their joint 99th percentile, with gamma 2.2."""
    images = np.stack([views.left, views.right]).astype(np.float32)
    if from_srgb:
        images = to_srgb(images)
    else:
        images = np.rint(255 * (images / estimate_white_level(images)).clip(0, 1) ** (1 / 2.2)).astype(np.uint8)
    left, right = np.ascontiguousarray(np.broadcast_to(images, (*images.shape[:3], 3)))
    return left, right


def compute_sparse_disparity(left: Array, right: Array, max_disparity: float, settings: dict[str, int]) -> Array:
    """Return the (H, W) disparity of two 8-bit views, in pixels; negative where it is unknown."""
    disparity_count = 16 * max(math.ceil(max_disparity / 16), 1)
    matcher = cv2.StereoSGBM.create(
        numDisparities=disparity_count,
        blockSize=5,
        disp12MaxDiff=1,
        preFilterCap=63,
        speckleWindowSize=100,
        speckleRange=2,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
        **settings,
    )
    # OpenCV leaves the first `disparity_count` columns invalid, so pad the views by that many.
    padded = (cv2.copyMakeBorder(view, 0, 0, disparity_count, 0, cv2.BORDER_REPLICATE) for view in (left, right))
    return matcher.compute(*padded)[:, disparity_count:].astype(np.float32) / _FIXED_POINT_SCALE


def compute_sgbm_disparity(left: Array, right: Array, max_disparity: float) -> Array:
    """Return a dense (H, W) disparity map, in pixels, for two 8-bit colour views."""
    return _fill_holes(compute_sparse_disparity(left, right, max_disparity, _BASELINE_SETTINGS))


def _propagate_from_left(disparity: Array) -> Array:
    last_valid = np.maximum.accumulate(np.where(disparity >= 0, np.arange(disparity.shape[1]), 0), axis=1)
    propagated = np.take_along_axis(disparity, last_valid, axis=1)
    return np.where(propagated >= 0, propagated, np.inf)


def _fill_holes(disparity: Array) -> Array:
    """Fill each hole with the smaller of its nearest valid neighbours in the row: holes are mainly occlusions."""
    background = np.minimum(_propagate_from_left(disparity), _propagate_from_left(disparity[:, ::-1])[:, ::-1])
    return np.nan_to_num(background, posinf=0)
