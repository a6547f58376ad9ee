"""Rectifying and realigning an input pair, rejecting views that do not match, and predicting from the result."""

import logging
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from raystereo.data.calibration import Calibration
from raystereo.data_check.alignment import (
    Alignment,
    Mismatch,
    estimate_negative_range,
    find_black_border,
    find_mismatch,
    measure_views,
    realign_views,
)
from raystereo.errors import DataError
from raystereo.inference.left_margin import fill_left_margin
from raystereo.inference.periodic_matches import resolve_periodic_matches
from raystereo.model.batching import get_batch_pixels, split_into_batches
from raystereo.model.hardware import map_in_threads
from raystereo.model.model import Estimate, Model
from raystereo.scene import POLARIZED, Views

logger = logging.getLogger(__name__)

# Each follows the names of the two images.
_MISMATCH_DESCRIPTIONS = {
    Mismatch.ROTATED: "do not match: one is upside down. Rotate it by 180°.",
    Mismatch.FLIPPED: "do not match: one is flipped from top to bottom. Flip it.",
    Mismatch.MIRRORED: "do not match: one is mirrored from left to right. Mirror it.",
    Mismatch.VERTICAL: "do not match along rows: they are a vertical pair. Rotate both images by 90°.",
    Mismatch.UNRELATED: "do not match: they show unrelated scenes, or are far from rectified.",
    Mismatch.NOT_RECTIFIED: "are not rectified: {offset}. Pass the raw cameras' calibration with --calibration.",
    Mismatch.NEGATIVE_DISPARITY: "are swapped: matching points have negative disparity. Exchange the two images.",
}
_CONVERGING_HINT = (
    " If they are from converging cameras instead, pass --calibration, or --unchecked to get negative disparities."
)
# Vertical errors, as (pixels, fraction of the width).
_MIN_LOGGED_ERROR = (1.0, 0.0)
_MAX_RECTIFICATION_ERROR = (0.0, 0.0015)  # above this, the input is tested for being rectified already
_MAX_RECTIFIED_INPUT_ERROR = (0.0, 0.003)
_PASS_SCALE = 4  # of a forward pass's pixels, relative to scoring, which may share its device with other trials


class AlignedPair(NamedTuple):
    views: Views  # rectified and realigned
    negative_range: int  # how far below zero to search, pixels


def _describe_mismatch(
    mismatch: Mismatch | None, alignment: Alignment, input_views: Views, calibration: Calibration | None
) -> str | None:
    """Return the text that follows the names of the images in an error message, or None if the views match."""
    left = input_views.left
    if np.array_equal(left, input_views.right) and (left != left[0, 0]).any():
        return "are the same image. Pass one image from each camera."
    error_px = alignment.vertical_error_px or 0
    offset = f"matching points are {error_px:.1f} rows apart"
    if calibration and not calibration.is_rectified and alignment.is_reliable:
        if alignment.exceeds_limit(_MAX_RECTIFICATION_ERROR):
            raw = measure_views(input_views)
            is_aligned = raw.is_reliable and not raw.exceeds_limit(_MAX_RECTIFIED_INPUT_ERROR)
            if is_aligned and (raw.vertical_error_px or 0) < error_px / 3:
                return f"are already rectified; after a second rectification, {offset}. Add --rectified."
        if mismatch == Mismatch.NOT_RECTIFIED:
            return (
                f"are misaligned after rectification: {offset}, so the calibration does not match them. Check that "
                "each image is from the corresponding camera, and that the cameras have not moved since calibration."
            )
    if mismatch is None:
        return None
    may_converge = mismatch == Mismatch.NEGATIVE_DISPARITY and not (calibration and calibration.doffs)
    return _MISMATCH_DESCRIPTIONS[mismatch].format(offset=offset) + (_CONVERGING_HINT if may_converge else "")


def align_pair(
    pair_name: str,
    input_views: Views,
    calibration: Calibration | None = None,
    *,
    light: str | None = None,
    check: bool = True,
    doffs: float = 0.0,
) -> AlignedPair:
    """Rectify raw views, and remove a small vertical error. Aligned views are returned unchanged.

    Args:
        pair_name: Identifies the pair in messages.
        input_views: Linear views; raw if `calibration` has rectifiers.
        calibration: The pair's calibration, if known.
        light: The light that the views are assumed to be taken in. Polarized views that seem unrelated cause only a
            warning, because glass that fills the view can show a reflection in I∥ and the background in I⊥.
        check: Raise DataError if the views do not match; otherwise log a warning.
        doffs: In pixels, for views without a `calibration`.
    """
    views = calibration.rectify_views(input_views) if calibration and not calibration.is_rectified else input_views
    doffs = calibration.doffs if calibration else doffs
    alignment = measure_views(views)
    mismatch = find_mismatch(alignment, doffs)
    if description := _describe_mismatch(mismatch, alignment, input_views, calibration):
        may_be_glass = mismatch == Mismatch.UNRELATED and light == POLARIZED
        if check and not may_be_glass:
            raise DataError(f"{pair_name} {description}")
        logger.warning("Warning: %s %s%s", pair_name, description, " Glass can also cause this." * may_be_glass)
    if alignment.needs_realignment and alignment.exceeds_limit(_MIN_LOGGED_ERROR):
        logger.info("Realigned %s, whose rows were %.1f px apart.", pair_name, alignment.vertical_error_px)
    return AlignedPair(realign_views(views, alignment), estimate_negative_range(alignment, doffs))


def _correct_matches(views: Views, estimate: Estimate) -> Estimate:
    """Correct the see-through disparity, which is also the first surface's wherever there is no glass."""
    see_through = fill_left_margin(resolve_periodic_matches(views, estimate.see_through), estimate.confidence)
    disparity = np.where(estimate.disparity == estimate.see_through, see_through, estimate.disparity)
    return estimate._replace(disparity=disparity, see_through=see_through)


def predict_aligned(model: Model, pairs: Sequence[AlignedPair], max_disparity: int | None = None) -> list[Estimate]:
    """Predict disparities from `-negative_range` to `max_disparity`. Confidence is 0 in a black border.

    `pairs` share forward passes, so they must have the same size and `negative_range`.
    """
    shift = pairs[0].negative_range

    def pad_views(views: Views) -> Views:
        """Padding opposite sides adds `shift` to every disparity, and crops neither view."""
        paddings = cycle(((0, 0), columns, (0, 0)) for columns in ((shift, 0), (0, shift)))
        return views.map(lambda view: np.pad(view, next(paddings), "edge")) if shift else views

    def postprocess_estimate(pair: AlignedPair, views: Views, estimate: Estimate) -> Estimate:
        disparity, see_through, glass, confidence = (maps[:, shift:] for maps in _correct_matches(views, estimate))
        confidence = np.where(find_black_border(pair.views.left), np.float32(0), confidence)
        return Estimate(disparity - shift, see_through - shift, np.ascontiguousarray(glass), confidence)

    batch = [pad_views(pair.views) for pair in pairs]
    search_fraction = min((max_disparity + shift) / batch[0].left.shape[1], 1.0) if max_disparity else None
    passes = split_into_batches(batch, Views.count_pixels, _PASS_SCALE * get_batch_pixels(model.device))
    estimates = [estimate for views in passes for estimate in model.predict_batch(views, search_fraction)]
    return map_in_threads(postprocess_estimate, pairs, batch, estimates)
