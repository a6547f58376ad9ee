"""Data augmentation: converts a scene into one fixed-size training sample."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from raystereo.scene import SIZE_MULTIPLE, Array, Scene, Views

# Magnified samples stand in for large, soft photographs, in which the coarse scales carry most of the information.
_ZOOM_PROBABILITY, _MAX_ZOOM = 0.25, 3.0
_ROW_FLIP_PROBABILITY = 0.25
_MAX_MATCH_STRIDE = 4  # pixels per row of the coarsest array in `Scene.matches`


class Sample(NamedTuple):
    """Labels are (H, W) float32, NaN where unknown. Only labels that a user could collect on a real rig are used."""

    views: Views
    disparity: Array
    glass: Array
    match: tuple[Array, ...] = ()  # the window of `Scene.matches` that belongs to `views`
    mirror: tuple[bool, ...] = ()  # whether the refiner sees the rows, and the columns, in reverse order


def _build_sample(scene: Scene, light: str) -> Sample:
    glass = np.full(scene.disparity.shape, np.nan) if scene.glass is None else scene.glass
    return Sample(scene.views[light], scene.disparity, glass.astype(np.float32))


def _resize_sample(sample: Sample, size: tuple[int, int]) -> Sample:
    height, width = sample.disparity.shape
    if size == (width, height):
        return sample
    interpolation = cv2.INTER_AREA if size[0] < width else cv2.INTER_LINEAR
    views = sample.views.map(
        lambda view: np.atleast_3d(cv2.resize(view.astype(np.float32), size, interpolation=interpolation))
    )
    # Labels use nearest-neighbour sampling: averaging across a depth edge gives a disparity of neither surface.
    disparity, glass = (cv2.resize(label, size, interpolation=cv2.INTER_NEAREST_EXACT) for label in sample[1:3])
    return Sample(views, disparity * np.float32(size[0] / width), glass)


def resize_scene(scene: Scene, light: str, width: int) -> Sample:
    old_height, old_width = scene.disparity.shape
    return _resize_sample(_build_sample(scene, light), (width, max(round(old_height * width / old_width), 1)))


def _crop_sample(sample: Sample, crop: tuple[int, int], top: int, left: int, row_step: int = 1) -> Sample:
    """If `crop` exceeds the scene, views are edge-padded and labels NaN-padded. A `row_step` of -1 flips the rows."""
    (height, width), (crop_width, crop_height) = sample.disparity.shape, crop
    window = np.s_[top : top + crop_height, left : left + crop_width]
    views, labels = sample.views.map(lambda view: view[window]), [label[window] for label in sample[1:3]]
    if height < crop_height or width < crop_width:
        padding = ((0, max(crop_height - height, 0)), (0, max(crop_width - width, 0)))
        views = views.map(lambda view: np.pad(view, (*padding, (0, 0)), "edge"))
        labels = [np.pad(label, padding, constant_values=np.nan) for label in labels]
    return Sample(views.map(lambda view: view[::row_step]), labels[0][::row_step], labels[1][::row_step])


def _crop_and_flip(sample: Sample, crop: tuple[int, int], rng: np.random.Generator) -> Sample:
    top, left = (
        int(rng.integers(max(size - limit, 0) + 1))
        for size, limit in zip(sample.disparity.shape, crop[::-1], strict=True)
    )
    # A horizontal flip is not allowed: it would swap the views, and therefore the analyzers.
    return _crop_sample(sample, crop, top, left, 1 if rng.random() < 1 - _ROW_FLIP_PROBABILITY else -1)


def _crop_at_scale(sample: Sample, crop: tuple[int, int], scale: float, rng: np.random.Generator) -> Sample:
    """Return a `crop` of `sample` magnified by `scale`. Cropping first avoids resizing unused pixels."""
    window = max(round(crop[0] / scale), 1), max(round(crop[1] / scale), 1)
    return _resize_sample(_crop_and_flip(sample, window, rng), crop)


def _apply_colour_jitter(views: Views, rng: np.random.Generator) -> Views:
    """Apply the same linear colour transform to all views, which keeps I∥ − I⊥ proportional to the intensity."""
    channels = views.left.shape[-1]
    order, balance = rng.permutation(channels), rng.uniform(0.8, 1.25, channels)
    grey = np.full((channels, channels), 1 / channels, np.float32)
    mixing = grey if rng.random() < 0.15 else np.diag(balance).astype(np.float32)[order]
    return views.map(lambda view: np.atleast_3d(cv2.transform(view.astype(np.float32, copy=False), mixing)))


def _apply_asymmetric_jitter(view: Array, rng: np.random.Generator, strength: float) -> Array:
    """Randomize the exposure, gamma and spatial gain of a single view."""
    height, width, channels = view.shape
    grid_side = rng.integers(2, 10)
    log_gain = (
        rng.normal(0, strength, (grid_side, grid_side, 1))
        + rng.normal(0, strength)
        + rng.normal(0, strength / 5, channels)
    )
    gain = cv2.resize(np.exp(log_gain).astype(np.float32), (width, height))
    return np.atleast_3d(cv2.pow(np.maximum(view, 1e-12), np.exp(rng.normal(0, strength / 2)))) * np.atleast_3d(gain)


def augment_glass_scene(scene: Scene, light: str, crop: tuple[int, int], rng: np.random.Generator) -> Sample:
    """Resize to the crop width, crop, and jitter all views identically.

    The full width is kept, because a pane's depth is inferred from its frame.
    """
    sample = _crop_at_scale(_build_sample(scene, light), crop, crop[0] / scene.disparity.shape[1], rng)
    return sample._replace(views=_apply_colour_jitter(sample.views, rng))


def augment_for_frozen_matcher(scene: Scene, light: str, crop: tuple[int, int], rng: np.random.Generator) -> Sample:
    """Resize to the crop width, crop the rows, and choose how to mirror the refiner's inputs.

    None of this changes what the matcher computes, so its stored outputs stay valid.
    """
    sample = resize_scene(scene, light, crop[0])
    top = _MAX_MATCH_STRIDE * int(rng.integers(max(len(sample.disparity) - crop[1], 0) // _MAX_MATCH_STRIDE + 1))
    match, padded_height = scene.matches.get(light, ()), math.ceil(crop[1] / SIZE_MULTIPLE) * SIZE_MULTIPLE
    windows, mirror = [], (rng.random() < _ROW_FLIP_PROBABILITY, rng.random() < 0.5)
    for array in match:
        stride = len(match[0]) // len(array)
        windows.append(array.take(np.arange(top, top + padded_height, stride) // stride, axis=0, mode="clip"))
    return _crop_sample(sample, crop, top, 0)._replace(match=tuple(windows), mirror=mirror)


def augment_opaque_scene(
    scene: Scene, light: str, crop: tuple[int, int], max_disparity: float, rng: np.random.Generator
) -> Sample:
    """Crop at a random scale that keeps disparities within `max_disparity`, and jitter the two views separately."""
    sample = _build_sample(scene, light)
    zoom_limit = _MAX_ZOOM if rng.random() < _ZOOM_PROBABILITY else 1.0
    max_scale = min(zoom_limit, max_disparity / np.nanmax(scene.disparity[::2, ::2], initial=1e-6))
    min_scale = min(max_scale, crop[0] / scene.disparity.shape[1])
    sample = _crop_at_scale(sample, crop, min_scale * (max_scale / min_scale) ** rng.random(), rng)
    left, right, *_ = _apply_colour_jitter(sample.views, rng)
    strength = 0.45 * rng.random() ** 4
    return sample._replace(
        views=Views(_apply_asymmetric_jitter(left, rng, strength), _apply_asymmetric_jitter(right, rng, strength))
    )
