"""Removes false matches from the left margin, whose surfaces lie outside the right camera's view."""

import cv2
import numpy as np

from raystereo.scene import Array

_MAX_DISPARITY_RATIO = 0.7  # of a false match to the surface beside it
_MAX_AREA_FRACTION = 0.002  # of the image; a larger region is more often a real background


def fill_left_margin(disparity: Array, confidence: Array) -> Array:
    """Extend each row's first confident disparity over small, much farther regions that precede it in the margin."""
    first_confident_column = (confidence > 0.5).argmax(axis=1)[:, None]
    row_disparity = np.take_along_axis(disparity, first_confident_column, axis=1)
    is_in_margin = np.arange(disparity.shape[1]) < np.minimum(first_confident_column, row_disparity)
    is_outlier = is_in_margin & (disparity < _MAX_DISPARITY_RATIO * row_disparity)
    if not is_outlier.any():
        return disparity
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(is_outlier.astype(np.uint8))
    is_small = statistics[:, cv2.CC_STAT_AREA] < _MAX_AREA_FRACTION * disparity.size
    return np.where(is_outlier & is_small[labels], row_disparity, disparity)
