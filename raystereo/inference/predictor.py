"""Inference on NumPy arrays."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from raystereo.data.calibration import Calibration
from raystereo.data.encoding import ENCODINGS, require_same_dtype, to_linear
from raystereo.data.reader.images import drop_alpha, require_same_size
from raystereo.errors import DataError, require, require_choice
from raystereo.inference.model_loader import open_model
from raystereo.inference.rectification import AlignedPair, align_pair, predict_aligned
from raystereo.model.hardware import map_in_threads
from raystereo.model.model import Estimate, Model
from raystereo.scene import Array, Views
from raystereo.simulator.settings import MIN_IMAGE_SIDE
from raystereo.storage.paths import StoragePath

_MAX_PIXELS = 25_000_000
_MAX_HEIGHT_TO_WIDTH = 8  # glass is detected at a fixed width, so memory grows with height / width

ImageBatch = Array | Sequence[Array]
_View = TypeVar("_View")


def require_usable_size(name: object, view: Array) -> None:
    height, width = view.shape[:2]
    if min(height, width) < MIN_IMAGE_SIDE or height * width > _MAX_PIXELS or height > _MAX_HEIGHT_TO_WIDTH * width:
        raise DataError(
            f"{name} is {width}x{height}; an image must be at least {MIN_IMAGE_SIDE}x{MIN_IMAGE_SIDE}, at most "
            f"{_MAX_PIXELS // 10**6} million pixels, and at most {_MAX_HEIGHT_TO_WIDTH} times as high as it is wide"
        )


def _require_valid_range(max_disparity: int | None) -> None:
    require(max_disparity is None or max_disparity > 0, f"the maximum disparity is {max_disparity}; it must be above 0")


def _name_arguments(
    left: _View, right: _View, left_cross: _View | None, right_parallel: _View | None
) -> dict[str, _View]:
    require((left_cross is None) == (right_parallel is None), "pass both left_cross and right_parallel, or neither")
    named_views = zip(Views._fields, (left, right, left_cross, right_parallel), strict=True)
    return {name: view for name, view in named_views if view is not None}


def _build_linear_views(images: dict[str, Array], encoding: str | None = None) -> Views:
    """Validate the images and convert them to linear intensity. `images` is keyed by name, in `Views` order."""
    if encoding is not None:
        require_choice("encoding", encoding, ENCODINGS)
    pixels: dict[object, Array] = {}
    for name, image in images.items():
        try:
            pixels[name] = drop_alpha(np.asarray(image))
        except ValueError as error:
            raise DataError(f"{name} is not an image: {error}") from None
    require_same_size(pixels)
    require_same_dtype(pixels)
    require_usable_size(*next(iter(pixels.items())))
    return Views(*(to_linear(name, image, encoding) for name, image in pixels.items()))


class Predictor:
    """A loaded model that predicts from NumPy arrays. `raystereo.load` returns one."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def predict(
        self,
        left: Array,
        right: Array,
        left_cross: Array | None = None,
        right_parallel: Array | None = None,
        *,
        encoding: str | None = None,
        max_disparity: int | None = None,
        calibration: Calibration | None = None,
    ) -> Estimate:
        """Predict disparity, glass probability and confidence for one stereo pair.

        Args:
            left: The left image, (H, W) or (H, W, channels), in RGB order.
            right: The right image, with the same size and dtype.
            left_cross: A dual rig's second left image.
            right_parallel: A dual rig's second right image.
            encoding: The images' encoding. Default: sRGB for 8-bit images, linear for 16-bit and float images.
            max_disparity: The search range, in pixels. Default: estimated from the pair.
            calibration: Rectifies raw images, and makes views that do not match an error instead of a logged warning.
                With or without it, a small row offset or roll is removed.

        Returns:
            The estimate for the rectified left view. Confidence is 0 in a black border.
        """
        images = _name_arguments(left, right, left_cross, right_parallel)
        return self.predict_aligned(self._align_images(images, encoding, calibration), max_disparity)

    @torch.inference_mode()
    def predict_batch(
        self,
        left: ImageBatch,
        right: ImageBatch,
        left_cross: ImageBatch | None = None,
        right_parallel: ImageBatch | None = None,
        *,
        encoding: str | None = None,
        max_disparity: int | None = None,
        calibration: Calibration | None = None,
    ) -> list[Estimate]:
        """Return the estimate of `predict` for each pair. Each view is a list of images or an array (B, H, W, ...).

        With `max_disparity`, pairs of the same size share forward passes. Without it, each pair is searched over
        its own estimated range in a separate pass, so that no estimate depends on the other pairs.
        """
        _require_valid_range(max_disparity)
        batches = _name_arguments(left, right, left_cross, right_parallel)
        lengths = {name: len(batch) for name, batch in batches.items()}
        require(len(set(lengths.values())) == 1, f"the views have different numbers of images: {lengths}")
        images = [{f"{name}[{index}]": batches[name][index] for name in batches} for index in range(len(left))]
        pairs = map_in_threads(partial(self._align_images, encoding=encoding, calibration=calibration), images)
        indices_by_pass = defaultdict(list)
        for index, pair in enumerate(pairs):
            indices_by_pass[(pair.views.left.shape, pair.negative_range) if max_disparity else index].append(index)
        estimates: dict[int, Estimate] = {}
        for indices in indices_by_pass.values():
            batch = [pairs[index] for index in indices]
            estimates.update(zip(indices, predict_aligned(self.model, batch, max_disparity), strict=True))
        return [estimates[index] for index in range(len(pairs))]

    def _align_images(
        self, images: dict[str, Array], encoding: str | None, calibration: Calibration | None
    ) -> AlignedPair:
        pair_name, views = " and ".join(list(images)[:2]), _build_linear_views(images, encoding)
        return self.align_pair(pair_name, views, calibration, check=calibration is not None)

    def align_pair(self, pair_name: str, views: Views, calibration: Calibration | None, check: bool) -> AlignedPair:
        """Rectify and realign the linear views that the model needs. The arguments are those of `align_pair`."""
        card = self.model.card
        if not card.rig.is_dual:
            views = Views(views.left, views.right)
        elif views.left_cross is None:
            raise DataError("this model is for a dual rig, and also needs the views left_cross and right_parallel")
        return align_pair(pair_name, views, calibration, light=card.light if card.injection else None, check=check)

    @torch.inference_mode()
    def predict_aligned(self, pair: AlignedPair, max_disparity: int | None = None) -> Estimate:
        _require_valid_range(max_disparity)
        return predict_aligned(self.model, [pair], max_disparity)[0]


def load_predictor(model: str | StoragePath, device: str | torch.device | None = None) -> Predictor:
    return Predictor(open_model(model, device))
