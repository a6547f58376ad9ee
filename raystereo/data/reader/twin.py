"""Synthesizes the twin (unpolarized counterpart) of a scene recorded with both analyzers at both viewpoints."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from raystereo.scene import Array, Views

_BRIGHTNESS_BINS = 8
_MAD_TO_STD = 1.4826
# High-pass filter with zero response to linear ramps and axis-aligned edges. It preserves the variance of white noise.
_NOISE_FILTER = np.outer([1, -2, 1], [1, -2, 1]).astype(np.float32) / 6


class NoiseCorrelation(NamedTuple):
    """The spatial correlation that interpolation introduces into the noise of demosaiced views."""

    filter_noise: Callable[[Array], Array]  # maps (H, W) white sensor noise to the resulting noise in I∥ − I⊥
    spacing: int  # distance in pixels at which the noise is uncorrelated


def _compute_residual(image: Array, spacing: int) -> Array:
    return np.abs(cv2.filter2D(image[::spacing, ::spacing], -1, _NOISE_FILTER)).ravel()


def _estimate_removed_noise_std(mean: Array, half_difference: Array, spacing: int) -> Array:
    """Estimate the per-pixel standard deviation of the noise removed by averaging, as a function of brightness."""
    residual, sampled_mean = _compute_residual(half_difference, spacing), mean[::spacing, ::spacing].ravel()
    bins = np.array_split(np.argsort(sampled_mean, kind="stable"), min(_BRIGHTNESS_BINS, len(sampled_mean)))
    brightness = [np.median(sampled_mean[pixels]) for pixels in bins]
    variance = [(_MAD_TO_STD * np.median(residual[pixels])) ** 2 for pixels in bins]
    return np.sqrt(np.interp(mean, brightness, variance)).astype(np.float32)


def _sample_unit_noise(shape: tuple[int, ...], correlation: NoiseCorrelation | None, rng: np.random.Generator) -> Array:
    """Sample noise for which `_estimate_removed_noise_std` returns 1."""
    if correlation is None:
        return rng.standard_normal(shape, np.float32)
    noise = correlation.filter_noise(rng.standard_normal(shape[:2], np.float32))
    noise_std = _MAD_TO_STD * float(np.median(_compute_residual(noise, correlation.spacing)))
    return noise / (noise_std or 1)


def synthesize_unpolarized_views(
    left_parallel: Array,
    right_cross: Array,
    left_cross: Array,
    right_parallel: Array,
    *,
    seed: int,
    correlation: NoiseCorrelation | None = None,
) -> Views:
    """Return the mean of I∥ and I⊥ at each viewpoint, with the noise variance of a single image.

    Averaging two images halves the noise variance, which would give the control cleaner images than the polarized
    trial. The removed variance is estimated from the difference of the images and added back as synthetic noise.
    """
    rng = np.random.default_rng(seed)
    noisy_views = []
    for parallel, cross in ((left_parallel, left_cross), (right_parallel, right_cross)):
        mean, half_difference = (parallel + cross) / 2, (parallel - cross) / 2
        noise = _estimate_removed_noise_std(
            mean, half_difference, correlation.spacing if correlation else 1
        ) * _sample_unit_noise(mean.shape, correlation, rng)
        # Opposite signs give the two twin images of a viewpoint independent noise, as in a real dual rig.
        noisy_views.append((mean + noise, mean - noise))
    return Views(noisy_views[0][0], noisy_views[1][0], noisy_views[0][1], noisy_views[1][1])
