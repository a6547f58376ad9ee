"""Correspondence between two views: label-free 2D corner matching, dense warping and local NCC.

NCC is the zero-mean normalized cross-correlation.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from raystereo.data_check.downsampling import compute_downsampled_size, resize_image
from raystereo.scene import Array

NCC_THRESHOLD = 0.6  # a local NCC that unrelated windows rarely exceed
COARSE_PIXELS = 128 * 96  # the resolution of exhaustive searches

_NCC_WINDOW = 7
_MAX_CORNERS = 120
_PATCH_RADIUS = 3
_VERTICAL_SEARCH_FRACTION = 0.22  # of the image height
_MIN_MATCH_NCC = 0.8
# Ratio test: (1 − best NCC) / (1 − second-best NCC). It rejects repetitive texture.
_MAX_AMBIGUITY_RATIO = 0.6
_RANSAC_ITERATIONS = 64


class Matches(NamedTuple):
    """Corresponding points in the two views, each (N, 2) as (x, y)."""

    left: Array
    right: Array

    @property
    def dx(self) -> Array:
        """The horizontal disparity."""
        return self.left[:, 0] - self.right[:, 0]

    @property
    def dy(self) -> Array:
        return self.left[:, 1] - self.right[:, 1]

    def select_subset(self, mask: Array) -> "Matches":
        return Matches(self.left[mask], self.right[mask])


def _compute_local_moments(image: Array, window: int) -> tuple[Array, Array]:
    """Return the mean and standard deviation around each pixel. An epsilon keeps the deviation above zero."""
    mean = cv2.blur(image, (window, window))
    return mean, np.sqrt(np.maximum(cv2.blur(image * image, (window, window)) - mean * mean, 0) + 1e-5)


def _normalize_contrast(image: Array) -> Array:
    """Return a gain-invariant uint8 image in which faint texture has nearly the contrast of strong texture."""
    mean, std = _compute_local_moments(image, 9)
    return (128 + 48 * (image - mean) / (std + 0.3 * std.mean())).clip(0, 255).astype(np.uint8)


def _match_corners(left: Array, right: Array, mask: Array) -> Matches:
    """Match the corners of `left` within `mask` by exhaustive NCC search, to integer pixels."""
    radius = _PATCH_RADIUS
    window, max_dy = 2 * radius + 1, round(_VERTICAL_SEARCH_FRACTION * len(left))
    interior = np.zeros(left.shape, np.uint8)
    interior[radius:-radius, radius:-radius] = mask[radius:-radius, radius:-radius]
    spacing = max((interior.sum() / _MAX_CORNERS) ** 0.5 * 0.55, 2.5)
    corners = cv2.goodFeaturesToTrack(
        _normalize_contrast(left), _MAX_CORNERS, 0.03, spacing, mask=interior, blockSize=5
    )
    inverse_norms = 1 / (window * _compute_local_moments(right, window)[1])
    points = np.zeros((0, 2), int) if corners is None else corners.reshape(-1, 2).astype(int)
    offsets = np.arange(-radius, radius + 1)
    patches = left[points[:, 1, None, None] + offsets[:, None], points[:, 0, None, None] + offsets]
    patches -= patches.mean(axis=(1, 2), keepdims=True)
    patches /= np.linalg.norm(patches, axis=(1, 2), keepdims=True) + 1e-9
    matches = []
    for (x, y), patch in zip(points.tolist(), patches, strict=True):
        top = max(y - max_dy, 0)
        band = slice(top, y + max_dy + 1)
        scores = cv2.filter2D(right[band], -1, patch) * inverse_norms[band]
        _, best_score, _, (u, v) = cv2.minMaxLoc(scores)
        scores[max(v - 2, 0) : v + 3, max(u - 2, 0) : u + 3] = -1
        if best_score > _MIN_MATCH_NCC and 1.01 - best_score < _MAX_AMBIGUITY_RATIO * (1.01 - scores.max()):
            matches.append((x, y, u, v + top))
    return Matches(*np.hsplit(np.array(matches, np.float32).reshape(-1, 4), 2))


def find_matches(left: Array, right: Array, mask: Array | None = None) -> Matches:
    """Match corners at a coarse resolution, and refine them with Lucas-Kanade optical flow.

    `left` and `right` are (h, w), from `stabilize_variance`. `mask` restricts the corners of the left view.
    """
    height, width = left.shape
    size = compute_downsampled_size(width, height, COARSE_PIXELS)
    coarse_mask = np.ones(size[::-1], bool) if mask is None else resize_image(mask, size) > 0
    coarse = _match_corners(resize_image(left, size), resize_image(right, size), coarse_mask)
    if not len(coarse.left):
        return coarse
    scale = np.array([width / size[0], height / size[1]], np.float32)
    left_points, initial_points = ((points + 0.5) * scale - 0.5 for points in coarse)
    window = 2 * round(_PATCH_RADIUS * float(scale[0])) + 1
    right_points, status, _ = cv2.calcOpticalFlowPyrLK(
        _normalize_contrast(left),
        _normalize_contrast(right),
        left_points,
        initial_points.copy(),
        winSize=(window, window),
        maxLevel=int(scale[0] > 1.5),
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_valid = (status.ravel() > 0) & (np.abs(right_points - initial_points) <= scale).all(axis=1)
    return Matches(left_points, right_points).select_subset(is_valid)


def fit_plane(points: Array, values: Array, tolerance: float) -> tuple[Array, Array]:
    """Fit `values` = a·x + b·y + c by RANSAC, and return (a, b, c) and the inlier mask. Needs three points."""
    design = np.column_stack([points, np.ones(len(points))])
    triples = np.random.default_rng(0).integers(len(points), size=(_RANSAC_ITERATIONS, 3))
    sampled_planes = (np.linalg.pinv(design[triples]) @ values[triples, None])[..., 0]
    planes = np.vstack([(0, 0, np.median(values)), sampled_planes])
    errors = np.abs(planes @ design.T - values)
    inliers = errors[np.minimum(errors, tolerance).sum(axis=1).argmin()] <= tolerance
    plane = np.linalg.lstsq(design[inliers], values[inliers])[0]
    return plane, np.abs(design @ plane - values) <= tolerance


@dataclass(frozen=True)
class Warp:
    """A backward warp: left pixel (x, y) corresponds to right pixel (x − dx, y − dy)."""

    dx: Array
    dy: Array | float = 0.0

    def _compute_source_coordinates(self) -> tuple[Array, Array]:
        rows, columns = (np.arange(side, dtype=np.float32) for side in self.dx.shape)
        x, y = np.broadcast_arrays(columns - self.dx, rows[:, None] - self.dy)
        return np.ascontiguousarray(x, np.float32), np.ascontiguousarray(y, np.float32)

    def warp_image(self, right: Array) -> Array:
        return cv2.remap(right, *self._compute_source_coordinates(), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def compute_in_bounds_mask(self) -> Array:
        (x, y), (height, width) = self._compute_source_coordinates(), self.dx.shape
        return (x >= 0) & (x <= width - 1) & (y >= 0) & (y <= height - 1)

    def compute_occlusion_mask(self) -> Array:
        """Return the left pixels that are occluded in the right view. Swapped views occlude the opposite side."""
        x, _ = self._compute_source_coordinates()
        if np.median(self.dx) < 0:
            return x < np.maximum.accumulate(x, axis=1) - 0.5
        return x > np.minimum.accumulate(x[:, ::-1], axis=1)[:, ::-1] + 0.5


def apply_high_pass(image: Array) -> Array:
    """Remove low-frequency shading, which would correlate at any shift."""
    return image - cv2.GaussianBlur(image, (0, 0), 2)


def compute_local_ncc(left: Array, right: Array, warp: Warp) -> Array:
    """Return the (h, w) local NCC of two high-pass filtered views, and 0 where `warp` leaves the right view.

    NCC is invariant to gain and offset, by which I∥ and I⊥ differ.
    """
    warped = warp.warp_image(right)
    left_mean, left_std = _compute_local_moments(left, _NCC_WINDOW)
    warped_mean, warped_std = _compute_local_moments(warped, _NCC_WINDOW)
    covariance = cv2.blur(left * warped, (_NCC_WINDOW, _NCC_WINDOW)) - left_mean * warped_mean
    return covariance / (left_std * warped_std) * warp.compute_in_bounds_mask()


def project_to_left_view(right_disparity: Array) -> tuple[Array, Array]:
    """Forward-warp a right-view disparity with a z-buffer. Returns the left-view disparity and its valid mask."""
    height, width = right_disparity.shape
    targets = np.rint(np.arange(width) + right_disparity.clip(0, width)).astype(np.intp)
    in_bounds = targets < width
    projected = np.zeros(height * width, np.float32)
    np.maximum.at(projected, (targets + width * np.arange(height)[:, None])[in_bounds], right_disparity[in_bounds])
    return projected.reshape(height, width), projected.reshape(height, width) > 0
