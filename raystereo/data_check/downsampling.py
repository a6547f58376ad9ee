"""Low-resolution greyscale copies of a scene, on which the check runs."""

from dataclasses import dataclass

import cv2
import numpy as np

from raystereo.data.reader.roles import CROSS_PARALLEL, PARALLEL_CROSS, SIDES
from raystereo.scene import POLARIZED, Array, Scene

_MAX_PIXELS = 320 * 240


def compute_downsampled_size(width: int, height: int, max_pixels: int) -> tuple[int, int]:
    """Return the (width, height) with the same aspect ratio and about `max_pixels` pixels. Never upsamples."""
    scale = min((max_pixels / (width * height)) ** 0.5, 1.0)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def resize_image(image: Array, size: tuple[int, int]) -> Array:
    """Resize to `size` (width, height) by area averaging, as float32."""
    return cv2.resize(np.ascontiguousarray(image, np.float32), size, interpolation=cv2.INTER_AREA)


def downsample_to_grey(view: Array) -> Array:
    """Convert (H, W, 1 or 3) to (h, w). Intensities stay linear."""
    resized = resize_image(view, compute_downsampled_size(view.shape[1], view.shape[0], _MAX_PIXELS))
    return np.maximum(resized if resized.ndim == 2 else cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY), 0)


def stabilize_variance(grey: Array) -> Array:
    """Normalize by the mean and take the square root, which makes shot noise independent of brightness."""
    return np.sqrt(grey / max(float(grey.mean()), 1e-30))


def fill_nearest(values: Array, valid_mask: Array) -> Array:
    """Replace each pixel outside `valid_mask` with the value of the nearest valid pixel."""
    if valid_mask.all():
        return values
    if not valid_mask.any():
        return np.zeros_like(values)
    _, nearest = cv2.distanceTransformWithLabels(
        (~valid_mask).astype(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return values[valid_mask][nearest.astype(np.intp) - 1]


def dilate_mask(mask: Array, radius: int) -> Array:
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)) > 0


@dataclass(frozen=True)
class DownsampledScene:
    """All arrays are (h, w), and disparity is in downsampled pixels."""

    pairs: dict[tuple[str, str], tuple[Array, Array]]  # (left, right) views by their roles; the main pair is first
    disparity: Array  # with holes filled, so that a sparse label can be used for warping
    label_mask: Array  # the pixels that had a label before filling
    glass: Array | None
    scale: float  # full-resolution pixels per downsampled pixel
    may_have_unmasked_glass: bool  # the scene is polarized and has no glass mask
    focal: float | None  # downsampled pixels; None if unknown
    doffs: float  # downsampled pixels

    @property
    def main_pair(self) -> tuple[Array, Array]:
        return next(iter(self.pairs.values()))


def downsample_scene(scene: Scene, focal_px: float | None = None) -> DownsampledScene:
    pairs = {}
    for light in sorted(scene.views, key=lambda light: light != scene.main_light):
        views = scene.views[light]
        pairs[PARALLEL_CROSS if light == POLARIZED else SIDES] = (
            downsample_to_grey(views.left),
            downsample_to_grey(views.right),
        )
        if light == POLARIZED and views.left_cross is not None and views.right_parallel is not None:
            pairs[CROSS_PARALLEL] = downsample_to_grey(views.left_cross), downsample_to_grey(views.right_parallel)
    height, width = scene.disparity.shape
    size = compute_downsampled_size(width, height, _MAX_PIXELS)
    is_labelled = np.isfinite(scene.disparity)
    weight = resize_image(is_labelled, size)
    label_mask = weight > 1e-4
    mean_disparity = resize_image(np.where(is_labelled, scene.disparity, 0), size) / np.maximum(weight, 1e-4)
    return DownsampledScene(
        pairs,
        fill_nearest(mean_disparity * np.float32(size[0] / width), label_mask),
        label_mask,
        None if scene.glass is None else resize_image(scene.glass, size) > 0.5,
        width / size[0],
        scene.glass is None and scene.main_light == POLARIZED,
        focal_px and focal_px * size[0] / width,
        scene.doffs * size[0] / width,
    )
