"""Stereo geometry: image rectification, and conversion of disparity to depth and 3D points."""

from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np

from raystereo.data.calibration.cameras import Size
from raystereo.data.calibration.lens import Lens
from raystereo.errors import DataError
from raystereo.scene import Array, Views


def is_in_bounds(coordinates: tuple[Array, Array], size: Size) -> Array:
    """Return a mask of the (x, y) pixel coordinates that lie inside an image of `size`."""
    x, y = coordinates
    return (x >= -0.5) & (x <= size[0] - 0.5) & (y >= -0.5) & (y <= size[1] - 0.5)


@dataclass(frozen=True)
class Rectifier:
    """Maps one camera's raw image to its rectified view, which has the same size."""

    lens: Lens
    rotation: Array  # (3, 3), from the camera's frame to the rectified frame
    matrix: Array  # (3, 3), the camera matrix of the rectified view
    size: Size

    @property
    def is_identity(self) -> bool:
        is_unrotated = np.allclose(self.rotation, np.eye(3), atol=1e-6)
        return self.lens.is_ideal and is_unrotated and np.allclose(self.lens.matrix, self.matrix, rtol=0, atol=1e-3)

    @cached_property
    def _raw_coordinates(self) -> tuple[Array, Array]:
        return self.lens.map_to_raw(self.rotation, self.matrix, self.size)

    @cached_property
    def valid_mask(self) -> Array:
        """(H, W): the rectified pixels that map inside the raw image."""
        return is_in_bounds(self._raw_coordinates, self.size)

    def rectify_image(self, raw_image: Array) -> Array:
        """Rectify an (H, W) or (H, W, channels) image. Pixels outside `valid_mask` are 0."""
        if raw_image.shape[1::-1] != self.size:
            raise DataError(
                "the calibration was loaded for images of {}x{}, but this image is {}x{}".format(
                    *self.size, *raw_image.shape[1::-1]
                )
            )
        pixels = raw_image if raw_image.dtype in (np.uint8, np.uint16) else raw_image.astype(np.float32)
        view: Array = cv2.remap(pixels, *self._raw_coordinates, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        view[~self.valid_mask] = 0
        return view.reshape(raw_image.shape)

    def points(self, raw: Array) -> Array:
        """Map raw pixel coordinates, (N, 2) as (x, y), to the rectified view."""
        return self.lens.map_to_ideal(np.asarray(raw), self.rotation, self.matrix)


@dataclass(frozen=True)
class Calibration:
    """The parameters of a rectified stereo pair."""

    focal: tuple[float, float]  # (fx, fy), pixels
    centre: tuple[float, float]  # the left camera's principal point (cx, cy), pixels
    baseline_m: float
    doffs: float = 0.0  # the right camera's cx minus the left camera's, pixels
    rectifiers: tuple[Rectifier, Rectifier] | None = field(default=None, compare=False, repr=False)  # left, right

    @property
    def is_rectified(self) -> bool:
        """False if the images are raw and need `rectify`."""
        return self.rectifiers is None

    def rectify(self, left: Array, right: Array) -> tuple[Array, Array]:
        """Rectify two (H, W) or (H, W, channels) images. If `is_rectified`, return them unchanged."""
        if self.rectifiers is None:
            return left, right
        return self.rectifiers[0].rectify_image(left), self.rectifiers[1].rectify_image(right)

    def rectify_views(self, views: Views) -> Views:
        if views.left_cross is None or views.right_parallel is None:
            return Views(*self.rectify(views.left, views.right))
        return Views(*self.rectify(views.left, views.right), *self.rectify(views.left_cross, views.right_parallel))

    def depth(self, disparity: Array) -> Array:
        """Convert disparity in pixels to Z in metres, which is infinite where `disparity + doffs <= 0`.

        For a full (H, W) disparity map, the result is NaN outside the left rectifier's `valid_mask`.
        """
        with np.errstate(divide="ignore"):
            depth = self.focal[0] * self.baseline_m / np.maximum(disparity + self.doffs, 0)
        if self.rectifiers and np.shape(depth) == self.rectifiers[0].valid_mask.shape:
            depth[~self.rectifiers[0].valid_mask] = np.nan
        return depth

    def points(self, depth: Array) -> Array:
        """Back-project an (H, W) depth map to (H, W, 3) points, in metres; NaN where the depth is not finite.

        The frame is the rectified left camera's: x right, y down, z forward.
        """
        grid: Array = np.indices(depth.shape, np.float32)
        rows, columns = grid
        rays: list[Array] = [
            (columns - self.centre[0]) / self.focal[0],
            (rows - self.centre[1]) / self.focal[1],
            np.ones_like(rows),
        ]
        return np.stack(rays, axis=-1) * np.where(np.isfinite(depth), depth, np.nan)[..., None]
