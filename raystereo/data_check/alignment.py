"""Label-free measurement of a stereo pair's alignment, shared by `predict`, `evaluate` and `check`.

The network searches only leftwards along rows. A small vertical error and negative disparities can be corrected
before it runs; views that do not match cannot.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

import cv2
import numpy as np

from raystereo.data_check.downsampling import (
    compute_downsampled_size,
    dilate_mask,
    downsample_to_grey,
    resize_image,
    stabilize_variance,
)
from raystereo.data_check.matching import (
    COARSE_PIXELS,
    NCC_THRESHOLD,
    Matches,
    Warp,
    apply_high_pass,
    compute_local_ncc,
    find_matches,
    fit_plane,
)
from raystereo.scene import Array, Views

MIN_FIT_MATCHES = 5  # to propose a correction that `check` then verifies against the label
_MIN_MATCHES = 12  # to correct or reject a pair without a label
# Inlier thresholds of the vertical fit, in downsampled pixels. The larger allows for lens distortion.
_INLIER_TOLERANCE, _DISTORTED_INLIER_TOLERANCE = 0.6, 2.5
_MIN_T_STATISTIC = 4.0  # a term of the vertical fit below this many standard errors is noise
# A vertical error is corrected between these limits. Each is (full-resolution pixels, fraction of the width), and
# the larger of the two applies.
_MIN_CORRECTED_ERROR, _MAX_CORRECTED_ERROR = (0.25, 0.0003), (3.0, 0.015)
_MAX_UNCORRECTED_ERROR = (3.0, 0.006)  # of an error that is not planar
_MAX_COMPETING_MATCH_RATIO = 0.7  # of the matches that agree on another row offset to the inliers
_MAX_NEGATIVE_FRACTION = 0.85  # of the matches; above this, the views are swapped or the cameras converge
_MIN_NEGATIVE_MATCHES = 5  # fewer may be false matches
_NEGATIVE_RANGE_MARGIN = 1.25
# Unrelated views have texture, but match in neither corners, patches nor shading. Straight edges match by chance.
_MIN_TEXTURED_FRACTION, _MAX_MATCHED_PATCH_FRACTION = 0.15, 0.35
_MIN_SAME_ROW_MATCHES, _MAX_SHADING_CORRELATION = 3, 0.35
_PATCH_SIDE, _MIN_PATCH_COUNT, _MIN_PATCH_TEXTURED_FRACTION = 21, 20, 0.25
_SHADING_PIXELS = 48 * 32


class Mismatch(Enum):
    """A fault that realignment cannot correct."""

    ROTATED = auto()  # one view, by 180°
    FLIPPED = auto()  # one view, top to bottom
    MIRRORED = auto()  # one view, left to right
    VERTICAL = auto()
    UNRELATED = auto()
    NOT_RECTIFIED = auto()
    NEGATIVE_DISPARITY = auto()


@dataclass(frozen=True)
class Alignment:
    """The geometric relation of two views. Lengths are in downsampled pixels unless their name ends in `_px`."""

    left: Array  # (h, w), from `stabilize_variance`
    right: Array
    scale: float  # full-resolution pixels per downsampled pixel
    matches: Matches
    inliers: Matches  # the matches that agree on the vertical error; empty if most do not agree
    # (a, b, c) of dy = a·x + b·y + c at the left view's (x, y), which models roll, zoom and offset. None if the error
    # is unknown or not planar.
    plane: Array | None

    @property
    def vertical_error_px(self) -> float | None:
        """The RMS vertical disparity at the inliers."""
        if not len(self.inliers.left):
            return None
        dy = self.inliers.dy if self.plane is None else self.inliers.left @ self.plane[:2] + self.plane[2]
        return float(np.sqrt(np.mean(dy**2))) * self.scale

    @property
    def is_reliable(self) -> bool:
        return len(self.inliers.left) >= _MIN_MATCHES

    def exceeds_limit(self, limit: tuple[float, float]) -> bool:
        """Compare the vertical error with `limit`: (full-resolution pixels, fraction of the width)."""
        return (self.vertical_error_px or 0) > max(limit[0], limit[1] * self.left.shape[1] * self.scale)

    @property
    def is_correctable(self) -> bool:
        limit = _MAX_UNCORRECTED_ERROR if self.plane is None else _MAX_CORRECTED_ERROR
        return self.is_reliable and not self.exceeds_limit(limit)

    @property
    def needs_realignment(self) -> bool:
        return self.is_correctable and self.plane is not None and self.exceeds_limit(_MIN_CORRECTED_ERROR)


def _fit_significant_plane(matches: Matches) -> Array:
    """Fit dy = a·x + b·y + c, with insignificant terms set to zero, so that clustered matches do not extrapolate."""
    centroid = matches.left.mean(axis=0)
    design = np.column_stack([matches.left - centroid, np.ones(len(matches.left))])
    inverse = np.linalg.pinv(design)
    noise = np.linalg.norm(design @ (inverse @ matches.dy) - matches.dy) / (len(design) - 3) ** 0.5
    is_significant = np.abs(inverse @ matches.dy) > _MIN_T_STATISTIC * noise * np.linalg.norm(inverse, axis=1)
    is_significant[2] |= is_significant.any()
    a, b, c = np.linalg.pinv(design * is_significant) @ matches.dy
    return np.array([a, b, c - centroid @ (a, b)])


def measure_alignment(left: Array, right: Array, scale: float = 1.0, mask: Array | None = None) -> Alignment:
    """Match corners within `mask`, and fit their vertical disparities. The arguments are as for `find_matches`."""
    matches = find_matches(left, right, mask)
    count = len(matches.left)
    for tolerance in (_INLIER_TOLERANCE, _DISTORTED_INLIER_TOLERANCE) if count >= MIN_FIT_MATCHES else ():
        inliers = matches.select_subset(fit_plane(matches.left, matches.dy, tolerance)[1])
        if len(inliers.left) >= max(MIN_FIT_MATCHES, count / 2):
            plane = _fit_significant_plane(inliers) if tolerance == _INLIER_TOLERANCE else None
            return Alignment(left, right, scale, matches, inliers, plane)
    return Alignment(left, right, scale, matches, matches.select_subset(np.zeros(count, bool)), None)


def find_black_border(view: Array) -> Array:
    """Return the (H, W) mask of the zero-valued regions that touch the image's edge, as rectification leaves them."""
    if all(edge.any(axis=-1).all() for edge in (view[0], view[-1], view[:, 0], view[:, -1])):
        return np.zeros(view.shape[:2], bool)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(np.asarray(~view.any(axis=-1), np.uint8), connectivity=8)
    is_border = np.zeros(len(stats), bool)
    is_border[np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = True
    is_border[0] = False  # the non-zero pixels
    # A few clipped pixels are noise.
    return (is_border & (stats[:, cv2.CC_STAT_AREA] >= min(labels.shape) / 4))[labels]


def measure_views(views: Views) -> Alignment:
    """Measure full-resolution views. Corners of a black border are ignored, because they are not in the scene."""
    left, right = (stabilize_variance(downsample_to_grey(view)) for view in (views.left, views.right))
    mask = ~dilate_mask(find_black_border(left[..., None]), max(left.shape[1] // 32, 4))
    return measure_alignment(left, right, views.left.shape[1] / left.shape[1], mask)


def _compute_texture_mask(image: Array) -> Array:
    """Return the pixels with texture above the noise: where two interleaved subsamples correlate."""
    height, width = (side // 2 * 2 for side in image.shape)
    first, second = (apply_high_pass(np.ascontiguousarray(image[start:height:2, start:width:2])) for start in (0, 1))
    ncc = compute_local_ncc(first, second, Warp(np.zeros_like(first)))
    return resize_image(ncc, (image.shape[1], image.shape[0])) > NCC_THRESHOLD


def are_textures_unrelated(
    left: Array, right: Array, min_textured_fraction: float, max_matched_fraction: float, mask: Array | None = None
) -> bool:
    """Return whether both views are textured, but few textured patches within `mask` have a match near their row.

    Unlike `find_matches`, this accepts an ambiguous match, so repetitive texture counts as related.
    """
    textured = _compute_texture_mask(left) & (True if mask is None else mask)
    left_fraction = textured.mean() / (1 if mask is None else max(mask.mean(), 1e-9))
    if min(left_fraction, _compute_texture_mask(right).mean()) < min_textured_fraction:
        return False
    size = compute_downsampled_size(left.shape[1], left.shape[0], COARSE_PIXELS)
    left, right = (apply_high_pass(resize_image(view, size)) for view in (left, right))
    side, texture_density = _PATCH_SIDE, resize_image(textured, size)
    scores = [
        cv2.matchTemplate(right[max(y - 2, 0) : y + side + 2], left[y : y + side, x : x + side], cv2.TM_CCOEFF_NORMED)
        for y in range(0, size[1] - side + 1, side // 2)
        for x in range(0, size[0] - side + 1, side // 2)
        if texture_density[y : y + side, x : x + side].mean() > _MIN_PATCH_TEXTURED_FRACTION
    ]
    matched_count = sum(score.max() > NCC_THRESHOLD for score in scores)
    return bool(len(scores) >= _MIN_PATCH_COUNT and matched_count <= max_matched_fraction * len(scores))


def _correlate_shading(left: Array, right: Array) -> float:
    """Return the highest correlation of the views' coarse structure over disparities of −1/4 to 1/2 of the width."""
    size = compute_downsampled_size(left.shape[1], left.shape[0], _SHADING_PIXELS)
    # Remove the gradients that many scenes share, such as a bright top.
    left, right = (view - cv2.GaussianBlur(view, (0, 0), 4) for view in (resize_image(v, size) for v in (left, right)))
    correlations = []
    for disparity in range(-(size[0] // 4), size[0] // 2 + 1):
        start, stop = max(disparity, 0), size[0] + min(disparity, 0)
        overlaps = left[:, start:stop], right[:, start - disparity : stop - disparity]
        correlations.append(cv2.matchTemplate(*overlaps, cv2.TM_CCOEFF_NORMED).item())
    return max(correlations)


def _are_views_unrelated(alignment: Alignment) -> bool:
    left, right = alignment.left, alignment.right
    return bool(
        np.count_nonzero(np.abs(alignment.matches.dy) < 1) < _MIN_SAME_ROW_MATCHES
        and are_textures_unrelated(left, right, _MIN_TEXTURED_FRACTION, _MAX_MATCHED_PATCH_FRACTION)
        and _correlate_shading(left, right) < _MAX_SHADING_CORRELATION
    )


def _is_row_offset_ambiguous(alignment: Alignment) -> bool:
    """Return whether nearly as many outliers agree on another offset, as a vertically repeating texture causes."""
    other_dy = alignment.matches.dy[~np.isin(alignment.matches.dy, alignment.inliers.dy)]
    agreeing_counts = (np.abs(other_dy[:, None] - other_dy) < _INLIER_TOLERANCE).sum(axis=1)
    return bool(agreeing_counts.max(initial=0) > _MAX_COMPETING_MATCH_RATIO * len(alignment.inliers.left))


def find_mismatch(alignment: Alignment, doffs: float = 0.0) -> Mismatch | None:
    """Return the fault that the views show, or None if they match or have too little texture to tell."""
    left, right, inliers = alignment.left, alignment.right, alignment.inliers
    explained_count = len(inliers.left) if alignment.is_correctable else 0
    # The parallax of a vertical pair can resemble a row offset, but it leaves no horizontal disparity.
    if not explained_count or (alignment.needs_realignment and np.median(np.abs(inliers.dx)) < 1):
        transposed = measure_alignment(left.T.copy(), right.T.copy(), alignment.scale)
        if transposed.is_correctable and len(transposed.inliers.left) > 1.2 * explained_count:
            return Mismatch.VERTICAL
    if explained_count:
        negative_fraction = np.mean(inliers.dx + doffs / alignment.scale < -1)
        return Mismatch.NEGATIVE_DISPARITY if negative_fraction > _MAX_NEGATIVE_FRACTION else None
    counts = {
        mismatch: len(measure_alignment(left, np.flip(right, axes).copy()).inliers.left)
        for mismatch, axes in ((Mismatch.ROTATED, (0, 1)), (Mismatch.FLIPPED, 0), (Mismatch.MIRRORED, 1))
    }
    if max(counts.values()) >= 2 * max(_MIN_MATCHES, len(inliers.left)):
        return max(counts, key=counts.__getitem__)
    if alignment.is_reliable:
        return None if _is_row_offset_ambiguous(alignment) else Mismatch.NOT_RECTIFIED
    return Mismatch.UNRELATED if _are_views_unrelated(alignment) else None


def realign_views(views: Views, alignment: Alignment) -> Views:
    """Warp the right views by the similarity transform that removes the vertical error, if it needs removing."""
    if not alignment.needs_realignment:
        return views
    assert alignment.plane is not None
    height, width = views.left.shape[:2]
    roll, zoom, offset = alignment.plane
    # The plane is a function of the left view's x, which exceeds the right view's by the disparity.
    offset = (offset + roll * np.median(alignment.inliers.dx)) * alignment.scale
    # Rows do not reveal a horizontal translation, so the image centre keeps its column.
    matrix = np.array([[1 - zoom, roll, (zoom * width - roll * height) / 2], [-roll, 1 - zoom, -offset]])

    def warp_view(view: Array) -> Array:
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        pixels = np.ascontiguousarray(view, np.float32)
        warped = cv2.warpAffine(pixels, matrix, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)
        return np.maximum(warped, 0).reshape(view.shape)

    right_parallel = None if views.right_parallel is None else warp_view(views.right_parallel)
    return views._replace(right=warp_view(views.right), right_parallel=right_parallel)


def estimate_negative_range(alignment: Alignment, doffs: float = 0.0) -> int:
    """Return how far below zero to search for disparities, in full-resolution pixels.

    Points at infinity have the disparity −`doffs`. That range is skipped only if the matches are all positive.
    """
    disparities = np.sort(alignment.inliers.dx) if alignment.is_reliable else np.zeros(_MIN_NEGATIVE_MATCHES)
    # The lowest match is ignored, because it may be false.
    range_px = max(doffs, 0) if disparities[1] < 1 else 0
    if disparities[_MIN_NEGATIVE_MATCHES - 1] + range_px / alignment.scale < -0.5:
        range_px = (2 - _NEGATIVE_RANGE_MARGIN * disparities[2]) * alignment.scale
    return math.ceil(min(range_px, alignment.left.shape[1] * alignment.scale / 2))
