"""Photometric measurements of a scene: saturation, the gain ratio of the cameras, and the polarization cue."""

import cv2
import numpy as np

from raystereo.data.reader.roles import CROSS_PARALLEL, PARALLEL_CROSS, SIDES
from raystereo.data_check.diagnosis import Diagnosis
from raystereo.data_check.downsampling import DownsampledScene, dilate_mask
from raystereo.data_check.matching import NCC_THRESHOLD, Warp
from raystereo.evaluation.sgbm import compute_sgbm_disparity, to_uint8_pair
from raystereo.scene import Array, Scene, Views

MIN_PIXEL_COUNT = 50  # a statistic over fewer pixels is not reported

_SUBSAMPLED_SIDE = 160


def _subsample_image(image: Array) -> Array:
    stride = max(max(image.shape[:2]) // _SUBSAMPLED_SIDE, 1)
    return image[::stride, ::stride]


def compute_saturation_masks(scene: Scene) -> tuple[Array, Array]:
    """Return the pixels of the subsampled left and right view in which any channel is at full scale.

    Full scale is the maximum value of the pair, so that 12-bit data in a 16-bit file is handled too.
    """
    views = scene.views[scene.main_light]
    channel_maxima = [
        np.maximum.reduce(list(np.moveaxis(_subsample_image(view), 2, 0))) for view in (views.left, views.right)
    ]
    full_scale = max(float(maximum.max()) for maximum in channel_maxima)
    left, right = ((maximum >= 0.998 * full_scale) & (full_scale > 0) for maximum in channel_maxima)
    return left, right


def compute_saturated_fractions(scene: Scene) -> tuple[float, float | None]:
    """Return the saturated fraction of the more saturated view, and that of the left view's glass pixels."""
    left, right = compute_saturation_masks(scene)
    on_glass = np.empty(0) if scene.glass is None else left[_subsample_image(scene.glass)]
    return float(max(left.mean(), right.mean())), float(on_glass.mean()) if on_glass.size else None


def _blur_image(grey: Array) -> Array:
    return cv2.blur(grey, (5, 5))


def estimate_right_gain(scene: DownsampledScene, diagnosis: Diagnosis) -> float | None:
    """Return the median right / left intensity off glass. Prefers the twin, which no analyzer affects."""
    left, right = scene.pairs.get(SIDES, scene.main_pair)
    left, right = _blur_image(left), _blur_image(Warp(scene.disparity).warp_image(right))
    valid = diagnosis.evaluation_mask & (diagnosis.ncc > NCC_THRESHOLD) & (left > 0.1 * left.mean()) & (right > 0)
    return float(np.median(right[valid] / left[valid])) if valid.sum() >= MIN_PIXEL_COUNT else None


def _warp_cross_view(scene: DownsampledScene, gain: float) -> tuple[Array, Array]:
    """Return I⊥ warped from the right to the left view, and its valid mask.

    On glass the views correspond at the see-through disparity, which SGBM estimates.
    """
    left, right = scene.main_pair
    disparity = scene.disparity
    if scene.glass is not None and scene.glass.any():
        max_disparity = min(float(disparity.max()), left.shape[1])
        see_through = compute_sgbm_disparity(
            *to_uint8_pair(Views(left[..., None], right[..., None] / gain), from_srgb=False), max_disparity
        )
        disparity = np.where(scene.glass, see_through, disparity)
    warp = Warp(disparity)
    occluded = warp.compute_occlusion_mask() | Warp(scene.disparity).compute_occlusion_mask()
    return warp.warp_image(right) / gain, ~dilate_mask(~warp.compute_in_bounds_mask() | occluded, 2)


def compute_cue(scene: DownsampledScene, gain: float | None) -> Array | None:
    """Return the smoothed (I∥ − I⊥) / (I∥ + I⊥) of the left view, (h, w), NaN where unknown. None if unpolarized."""
    if PARALLEL_CROSS not in scene.pairs:
        return None
    parallel = scene.main_pair[0]
    valid = np.ones(parallel.shape, bool)
    if CROSS_PARALLEL in scene.pairs:
        cross = scene.pairs[CROSS_PARALLEL][0]
    elif SIDES in scene.pairs:
        cross = 2 * scene.pairs[SIDES][0] - parallel
    else:
        cross, valid = _warp_cross_view(scene, gain or 1.0)
    total = _blur_image(parallel + cross)
    return np.where(valid & (total > 0), _blur_image(parallel - cross) / np.maximum(total, 1e-30), np.nan).clip(-1, 1)
