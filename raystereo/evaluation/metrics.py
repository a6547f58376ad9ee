"""Per-scene metrics, their means over a dataset, and the glass error per slice.

A metric is None if its region has no valid pixels. Slices group the glass pixels by object kind, angle of incidence
and strength of the polarization cue.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from statistics import fmean
from typing import Any

import cv2
import numpy as np

from raystereo.errors import TrainingError
from raystereo.scene import POLARIZED, UNPOLARIZED, Array, ObjectKind, Scene

# Part of every evaluation job's hash. Increment it whenever the same prediction gets different scores or example
# images. Training validates by EPE, so a change to EPE itself also needs a new `training.loop.REVISION`.
REVISION = 2

REGIONS = ("glass", "other", "all")
REGION_METRICS = ("epe", "bad1", "bad2", "d1", "abs_rel")
RATE_METRICS = ("glass_miss_rate", "false_obstacle_rate", "object_miss_rate")
METRICS = (
    *(f"{region}_{metric}" for region in REGIONS for metric in REGION_METRICS),
    *RATE_METRICS,
    "glass_iou",
    "glass_fraction",
)
SCORES = (*METRICS, "twin_glass_epe", "reliance")

_D1_THRESHOLD_PX, _D1_THRESHOLD_FRACTION = 3.0, 0.05
_DEPTH_TOLERANCE = 0.1  # fraction of the true depth
_MIN_PARALLAX_PX = 0.5  # parallax is disparity + doffs; below this, stereo cannot resolve a depth from infinity
_MAX_RELATIVE_DEPTH_ERROR = 1.0  # per pixel; the error is otherwise unbounded as the predicted parallax approaches 0
_MIN_OBJECT_PIXELS = 20

_INCIDENCE_BIN_EDGES = (0, 20, 40, 60, 90)  # degrees
_CUE_BIN_EDGES = (0, 2, 5, 20, 100)  # percent
_MIN_SLICE_PIXELS = 20

Row = dict[str, Any]


def _compute_object_miss_rate(glass: Array, valid: Array, is_missed: Array) -> float | None:
    """Return the fraction of 8-connected `glass` regions in which over half of the `valid` pixels are missed.

    `glass` and `valid` are (H, W), and `is_missed` has one element per valid pixel. Regions with fewer than
    `_MIN_OBJECT_PIXELS` valid pixels are ignored.
    """
    label_count, labels = cv2.connectedComponents(glass.astype(np.uint8), connectivity=8)
    valid_labels = labels[valid]
    pixel_counts, miss_counts = (
        np.bincount(selected, minlength=label_count)[1:] for selected in (valid_labels, valid_labels[is_missed])
    )
    is_object = pixel_counts >= _MIN_OBJECT_PIXELS
    return float((2 * miss_counts > pixel_counts)[is_object].mean()) if is_object.any() else None


def _compute_mean(values: Array) -> float | None:
    return float(values.mean()) if values.size else None


def score_scene(scene: Scene, disparity: Array, glass_probability: Array | None = None) -> Row:
    """Score an (H, W) `disparity`. Without a glass mask, only the all-pixel metrics are defined.

    EPE is in pixels; bad-1, bad-2 and D1 are in percent; the other metrics are fractions.
    """
    if disparity.shape != scene.disparity.shape:
        raise ValueError(f"the estimate has shape {disparity.shape}, but the labels have {scene.disparity.shape}")
    if not np.isfinite(disparity).all():
        raise TrainingError(f"the estimate for {scene.name} is not finite")
    valid = scene.valid_mask
    expected, predicted = scene.disparity[valid].astype(np.float64), disparity[valid].astype(np.float64)
    error = np.abs(predicted - expected)
    # Depth is inversely proportional to parallax, so predicted depth / true depth = true / predicted parallax.
    true_parallax, predicted_parallax = expected + scene.doffs, predicted + scene.doffs
    depth_ratio = np.maximum(true_parallax, _MIN_PARALLAX_PX) / np.maximum(predicted_parallax, _MIN_PARALLAX_PX)
    pixel_scores = {
        "epe": error,
        "bad1": 100.0 * (error > 1),
        "bad2": 100.0 * (error > 2),
        "d1": 100.0 * ((error > _D1_THRESHOLD_PX) & (error > _D1_THRESHOLD_FRACTION * expected)),
        "abs_rel": np.minimum(np.abs(depth_ratio - 1), _MAX_RELATIVE_DEPTH_ERROR),
    }
    row: Row = {"scene": scene.name, **dict.fromkeys(METRICS)}
    row |= {f"all_{metric}": _compute_mean(scores) for metric, scores in pixel_scores.items()}
    if scene.glass is None:
        return row
    is_glass = scene.glass[valid]
    for region, mask in (("glass", is_glass), ("other", ~is_glass)):
        row |= {f"{region}_{metric}": _compute_mean(scores[mask]) for metric, scores in pixel_scores.items()}
    # The parallax is not clamped here, because distant glass could then never be missed.
    is_too_far = true_parallax > (1 + _DEPTH_TOLERANCE) * predicted_parallax
    row["glass_miss_rate"] = _compute_mean(is_too_far[is_glass])
    row["false_obstacle_rate"] = _compute_mean(depth_ratio[~is_glass] < 1 - _DEPTH_TOLERANCE)
    row["object_miss_rate"] = _compute_object_miss_rate(scene.glass, valid, is_too_far)
    row["glass_fraction"] = _compute_mean(is_glass)
    if glass_probability is not None and scene.glass.any():
        predicted_glass = glass_probability > 0.5
        row["glass_iou"] = float((predicted_glass & scene.glass).sum() / (predicted_glass | scene.glass).sum())
    return row


def average_over_scenes(rows: list[Row], columns: Iterable[str] = METRICS) -> Row:
    values_by_column = {column: [row[column] for row in rows if row[column] is not None] for column in columns}
    return {column: fmean(values) if values else None for column, values in values_by_column.items()}


def _compute_cue_percent(scene: Scene) -> Array:
    """Return |I∥ − I⊥| / (I∥ + I⊥) in the left view, after a 5×5 box filter that suppresses noise."""
    parallel, mean = (
        cv2.blur(scene.views[light].left.mean(-1, np.float32), (5, 5)) for light in (POLARIZED, UNPOLARIZED)
    )
    return 100 * np.abs(parallel - mean) / np.maximum(mean, 1e-12)


def _iterate_bins(dimension: str, values: Array, edges: tuple[int, ...], unit: str) -> Iterator[tuple[str, Array]]:
    bin_indices = np.digitize(values, edges[1:-1])
    for index, (low, high) in enumerate(pairwise(edges)):
        yield f"{dimension}/{low}–{high}{unit}", bin_indices == index


def _iterate_slices(scene: Scene) -> Iterator[tuple[str, Array]]:
    if scene.kind is not None:
        yield from ((f"kind/{kind.name.lower().replace('_', ' ')}", scene.kind == kind) for kind in ObjectKind)
    if scene.incidence is not None:
        yield from _iterate_bins("incidence", scene.incidence, _INCIDENCE_BIN_EDGES, "°")
    if len(scene.views) == 2:
        yield from _iterate_bins("cue", _compute_cue_percent(scene), _CUE_BIN_EDGES, "%")


def compute_slice_errors(scene: Scene, disparity: Array) -> dict[str, float]:
    """Return the glass EPE by `DIMENSION/GROUP`, such as `kind/door`.

    The slices depend only on the scene, so they are comparable between models.
    """
    if scene.glass is None:
        return {}
    error = np.abs(disparity - scene.disparity)
    valid_glass = scene.glass & np.isfinite(error)
    errors_by_slice = {name: error[mask & valid_glass] for name, mask in _iterate_slices(scene)}
    return {name: float(errors.mean()) for name, errors in errors_by_slice.items() if len(errors) >= _MIN_SLICE_PIXELS}
