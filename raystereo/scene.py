"""Core data types: a stereo scene with its views and labels, and the camera rig that captured it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

POLARIZED = "polarized"
UNPOLARIZED = "unpolarized"
LIGHTS = (POLARIZED, UNPOLARIZED)

# asymmetric: a 0° analyzer on the left camera and a 90° analyzer on the right. dual: each camera records both angles.
ASYMMETRIC, DUAL = POLARIZED_RIGS = ("asymmetric", "dual")
UNPOLARIZED_RIG = "unpolarized"
SIZE_MULTIPLE = 32  # a network pads its views to a multiple of this
ANALYZER_ANGLES = (0, 45, 90, 135)  # analyzer angles of a polarization camera, in degrees


class ObjectKind(IntEnum):
    """The type of object that the first surface at a pixel belongs to."""

    MATTE = 0
    GLOSSY = 1
    FRAME = 2
    EMPTY_FRAME = 3
    OPAQUE_TWIN = 4
    FRAMED_PANE = 5
    FRAMELESS_PANE = 6
    DOOR = 7
    STACKED_PANES = 8
    TINTED_PANE = 9
    BOTTLE = 10
    CUP = 11
    SPHERE = 12
    GLASS_WALL = 13
    METAL = 14
    MIRROR = 15
    SCREEN = 16


class Views(NamedTuple):
    """Linear-intensity images, each (H, W, 1 or 3), RGB.

    Under polarized light `left` is I∥ and `right` is I⊥. Only a dual rig has `left_cross` and `right_parallel`.
    """

    left: Array
    right: Array
    left_cross: Array | None = None
    right_parallel: Array | None = None

    def count_pixels(self) -> int:
        """Return the number of pixels in one view."""
        return int(self.left.shape[0] * self.left.shape[1])

    def map(self, transform: Callable[[Array], Array]) -> "Views":
        return Views(*(transform(view) for view in self if view is not None))


@dataclass(frozen=True)
class Scene:
    """A stereo pair with its ground truth. Labels are (H, W) and aligned with the left view.

    The unpolarized views of a polarized scene are its twin: the same scene captured without polarization.
    """

    name: str
    views: dict[str, Views]  # keyed by light
    disparity: Array  # of the first surface, including glass; pixels, NaN where unknown
    glass: Array | None = None
    see_through: Array | None = None  # disparity of the first opaque surface
    occluded: Array | None = None  # true where the first surface is not visible in the right view
    kind: Array | None = None  # ObjectKind values
    incidence: Array | None = None  # angle between the viewing ray and the surface normal, in degrees
    scored: Array | None = None  # the benchmark's evaluation mask; None means every labelled pixel
    disparity_range: int | None = None  # the upper bound on disparity that the dataset specifies
    from_srgb: bool = False  # the views were decoded from sRGB images
    doffs: float = 0.0  # pixels; depth is inversely proportional to disparity + doffs
    # By light, a frozen matcher's outputs for the padded views at the training width, each (rows, columns, channels).
    matches: dict[str, tuple[Array, ...]] = field(default_factory=dict)

    @property
    def valid_mask(self) -> Array:
        """(H, W) bool: the pixels that are included in error metrics."""
        return np.isfinite(self.disparity) & (True if self.scored is None else self.scored)

    @property
    def main_light(self) -> str:
        return POLARIZED if POLARIZED in self.views else UNPOLARIZED


@dataclass(frozen=True)
class Rig:
    """Parallel, rectified cameras. `focal_px` and `baseline_m` are None if unknown or not constant across scenes."""

    kind: str
    focal_px: float | None = None
    baseline_m: float | None = None

    @property
    def is_dual(self) -> bool:
        return self.kind == DUAL
