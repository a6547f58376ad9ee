"""Corrects regions that are matched a whole number of periods off, as on a chessboard, tiles or a fence.

Only the left and right ends of such a pattern determine its disparity, and they can lie outside the network's
receptive field. Semi-global matching propagates them along whole rows, so it proposes an alternative.
"""

from collections.abc import Iterator

import cv2
import numpy as np

from raystereo.data_check.downsampling import dilate_mask, resize_image
from raystereo.evaluation.sgbm import compute_sparse_disparity, to_uint8_pair
from raystereo.scene import Array, Views

# Regions are found on a copy of at most this width. The lengths and the area below are in its pixels.
_THUMBNAIL_WIDTH = 320
_MIN_PERIOD, _MIN_REGION_AREA = 4, 64
# A high penalty for discontinuities, and no uniqueness test, which would reject exactly these regions.
_SGBM_SETTINGS = {"P1": 200, "P2": 3200, "uniquenessRatio": 0}
# Correlations between the two views over a region.
_MIN_CURRENT_CORRELATION, _MIN_PROPOSED_CORRELATION = 0.6, 0.8
_CORRELATION_TOLERANCE, _MIN_CORRELATION_DIP = 0.05, 0.5
# Fractions of a region's row ends. One end may continue into a background by chance, which gives 0.5. Semi-global
# matching errs towards the far period where a pattern leaves the right view, so one end refutes a farther proposal.
_MAX_CONTINUITY_IF_NEARER, _MAX_CONTINUITY_IF_FARTHER = 0.6, 0.2


def _iterate_disagreements(current: Array, proposed: Array) -> Iterator[Array]:
    """Yield the mask of each connected region in which `proposed` is larger, or smaller, by at least a period."""
    for offset in (proposed - current, current - proposed):
        differs = cv2.morphologyEx((offset >= _MIN_PERIOD).astype(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(differs, connectivity=4)
        for label in 1 + np.flatnonzero(statistics[1:, cv2.CC_STAT_AREA] >= _MIN_REGION_AREA):
            yield labels == label


def _is_periodic(left: Array, right: Array, mask: Array, current: Array, proposed: Array) -> bool:
    """Return whether the pixels of `mask` match at `current` and as well at `proposed`, but not in between."""
    rows, columns = np.nonzero(mask & (np.arange(mask.shape[1]) >= np.maximum(current, proposed)))
    if len(rows) < _MIN_REGION_AREA:
        return False
    fractions = np.array([0, 1, 1 / 2, 1 / 4, 1 / 8])[:, None]  # one of the last three is out of phase
    disparities = (1 - fractions) * current[rows, columns] + fractions * proposed[rows, columns]
    samples = np.vstack([left[rows, columns], right[rows, np.rint(columns - disparities).astype(int)]])
    with np.errstate(all="ignore"):  # a blank region gives NaN, which fails every comparison
        at_current, at_proposed, *in_between = np.corrcoef(samples)[0, 1:]
    return bool(
        at_current > _MIN_CURRENT_CORRELATION
        and at_proposed > max(_MIN_PROPOSED_CORRELATION, at_current - _CORRELATION_TOLERANCE)
        and min(in_between) < at_proposed - _MIN_CORRELATION_DIP
    )


def _is_anchored(mask: Array, current: Array, proposed: Array) -> bool:
    """Return whether `current` continues past the ends of the rows of `mask`, into pixels where the two agree."""
    agreed = np.where(np.abs(proposed - current) < _MIN_PERIOD / 2, current, np.nan)
    sides = np.s_[:, _MIN_PERIOD:], np.s_[:, :-_MIN_PERIOD]
    steps = [(current[inner] - agreed[outer])[mask[inner] & ~mask[outer]] for inner, outer in (sides, sides[::-1])]
    is_continuous = np.abs(np.concatenate(steps)) < _MIN_PERIOD / 2
    limit = _MAX_CONTINUITY_IF_NEARER if (proposed > current)[mask].any() else _MAX_CONTINUITY_IF_FARTHER
    return bool(is_continuous.sum() > limit * is_continuous.size)


def resolve_periodic_matches(views: Views, disparity: Array) -> Array:
    """Return the (H, W) non-negative `disparity` of `views`, with the semi-global match in misplaced regions."""
    height, width = disparity.shape
    scale = min(_THUMBNAIL_WIDTH / width, 1)
    size = round(width * scale), max(round(height * scale), 1)
    left, right = (np.mean(cv2.split(resize_image(view, size)), axis=0) for view in views[:2])
    current = scale * cv2.resize(disparity, size, interpolation=cv2.INTER_NEAREST_EXACT)
    left_uint8, right_uint8 = to_uint8_pair(Views(left[..., None], right[..., None]), from_srgb=False)
    max_disparity = min(current.max() + _MIN_PERIOD, size[0])
    proposed = compute_sparse_disparity(left_uint8[..., 0], right_uint8[..., 0], max_disparity, _SGBM_SETTINGS)
    proposed = np.where(proposed >= 0, proposed, current)
    is_misplaced = np.zeros(current.shape, bool)
    for mask in _iterate_disagreements(current, proposed):
        if _is_periodic(left, right, mask, current, proposed) and not _is_anchored(mask, current, proposed):
            is_misplaced |= mask
    if not is_misplaced.any():
        return disparity
    # Dilation covers the network's transition between the two matches, which the thumbnail does not resolve.
    small_replacement = np.where(dilate_mask(is_misplaced, 1), proposed / scale, np.nan).astype(np.float32)
    replacement = cv2.resize(small_replacement, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return np.where(np.abs(replacement - disparity) > 1 / scale, replacement, disparity)
