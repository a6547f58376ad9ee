"""The diagnostic images of check.html."""

from collections.abc import Sequence

import cv2
import numpy as np

from raystereo import visualization
from raystereo.data.encoding import estimate_white_level
from raystereo.data_check import photometry
from raystereo.data_check.diagnosis import Diagnosis, diagnose_scene
from raystereo.data_check.downsampling import DownsampledScene, downsample_scene, resize_image
from raystereo.data_check.matching import Warp, fit_plane
from raystereo.scene import Array, Scene

_MIN_LONGER_SIDE = 320  # small scenes are upscaled, so that a match line is thinner than one of their pixels
_UNKNOWN_COLOUR, _HIGHLIGHT_COLOUR = (250, 240, 205), (255, 140, 0)


def _upscale_image(image: Array) -> Array:
    factor = -(-_MIN_LONGER_SIDE // max(image.shape[:2]))
    return np.ascontiguousarray(image.repeat(factor, axis=0).repeat(factor, axis=1))


def _encode_jpeg(image: Array) -> bytes:
    options = [cv2.IMWRITE_JPEG_QUALITY, 85, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    return cv2.imencode(".jpg", _upscale_image(image)[..., ::-1], options)[1].tobytes()


def _visualize_grey(grey: Array, white_level: float) -> Array:
    return visualization.visualize_view(grey[..., None], white_level)


def _fill_mask(image: Array, mask: Array, colour: tuple[int, int, int]) -> Array:
    return np.where(mask[..., None], np.array(colour, np.uint8), image)


def _draw_overlay(left: Array, right: Array, warp: Warp) -> Array:
    image = visualization.overlay_images(
        left / estimate_white_level(left), warp.warp_image(right) / estimate_white_level(right)
    )
    return _fill_mask(image, ~warp.compute_in_bounds_mask() | warp.compute_occlusion_mask(), _UNKNOWN_COLOUR)


def _draw_matches(view: Array, diagnosis: Diagnosis) -> Array:
    image = _upscale_image(view)
    matches = diagnosis.matches
    if diagnosis.vertical_error_px is not None:
        # Omit the outliers, which did not affect the verdict.
        matches = matches.select_subset(fit_plane(matches.left, matches.dy, 1.0)[1])
    for endpoints in np.stack(matches, axis=1):
        start, end = np.rint((endpoints + 0.5) * len(image) / len(view)).astype(int).tolist()
        cv2.line(image, start, end, _HIGHLIGHT_COLOUR, 1, cv2.LINE_AA)
        cv2.circle(image, start, 2, _HIGHLIGHT_COLOUR, cv2.FILLED, cv2.LINE_AA)
    return image


def _draw_photometry_tiles(scene: Scene, downsampled: DownsampledScene, diagnosis: Diagnosis) -> dict[str, Array]:
    tiles = {}
    left = downsampled.main_pair[0]
    if downsampled.glass is not None:
        tiles["glass mask"] = visualization.visualize_fraction(downsampled.glass)
    cue = photometry.compute_cue(downsampled, photometry.estimate_right_gain(downsampled, diagnosis))
    if cue is not None:
        tiles["cue"] = _fill_mask(visualization.visualize_cue(np.nan_to_num(cue)), np.isnan(cue), _UNKNOWN_COLOUR)
    saturated = resize_image(photometry.compute_saturation_masks(scene)[0], (left.shape[1], left.shape[0])) > 0.5
    if saturated.mean() > 0.01:
        view = _visualize_grey(left, estimate_white_level(left))
        tiles["saturated, in orange"] = _fill_mask(view, saturated, _HIGHLIGHT_COLOUR)
    return tiles


def draw_scene_tiles(scene: Scene, focal_px: float | None, include_photometry: bool) -> dict[str, bytes]:
    """Return JPEG images by caption. `include_photometry` adds the glass mask, the cue and the saturated pixels."""
    downsampled = downsample_scene(scene, focal_px)
    diagnosis = diagnose_scene(downsampled)
    left, right = downsampled.pairs[diagnosis.roles]
    white_level = estimate_white_level(left)
    label = visualization.visualize_disparity(downsampled.disparity, float(np.percentile(downsampled.disparity, 99.5)))
    tiles = {
        f"{diagnosis.roles[0]}, with matches": _draw_matches(_visualize_grey(left, white_level), diagnosis),
        diagnosis.roles[1]: _visualize_grey(right, white_level),
        "label": _fill_mask(label, ~downsampled.label_mask, _UNKNOWN_COLOUR),
        "overlay, warped by the label": _draw_overlay(left, right, Warp(downsampled.disparity)),
    }
    if diagnosis.correction:
        tiles["overlay after correction"] = _draw_overlay(left, right, diagnosis.correction.warp)
    if include_photometry:
        tiles |= _draw_photometry_tiles(scene, downsampled, diagnosis)
    return {caption: _encode_jpeg(image) for caption, image in tiles.items()}


def draw_left_views(scenes: Sequence[Scene]) -> dict[str, bytes]:
    """Return JPEG images by scene name."""
    views = {scene.name: downsample_scene(scene).main_pair[0] for scene in scenes}
    return {name: _encode_jpeg(_visualize_grey(view, estimate_white_level(view))) for name, view in views.items()}
