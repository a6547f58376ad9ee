"""Near-duplicate detection that is robust to changes of resolution, exposure and file format."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

from raystereo.data.encoding import estimate_white_level
from raystereo.data_check.downsampling import DownsampledScene, resize_image
from raystereo.scene import Array

_THUMBNAIL_SIZE = (32, 24)
_DCT_BLOCK_SIDE = 4
_SEARCH_RADIUS, _NEIGHBOUR_COUNT = 0.3, 4  # of the k-d tree query
# Thresholds on the correlation of two high-pass filtered thumbnails.
_DUPLICATE_CORRELATION, _SIMILAR_CORRELATION = 0.97, 0.85
# A fixed camera sees the same background in every scene, so duplicates must also have the same label: at most
# this many thumbnail pixels may differ by more than this relative tolerance.
_MAX_DIFFERING_PIXELS, _LABEL_TOLERANCE = 3, 0.1


class Fingerprint(NamedTuple):
    descriptor: Array  # the k-d tree key: the thumbnail's lowest DCT coefficients without the DC term, unit norm
    texture: Array  # the high-pass filtered thumbnail, unit norm
    label: Array  # disparity as a fraction of the image width


class SimilarPair(NamedTuple):
    first: int
    second: int
    is_duplicate: bool  # False if the scenes are only similar


def _normalize_to_unit_vector(values: Array) -> Array:
    return values.ravel() / np.linalg.norm(values)


def compute_fingerprint(scene: DownsampledScene) -> Fingerprint | None:
    """Return the fingerprint of the left view, or None for a blank view, which would match any other blank one."""
    left = scene.main_pair[0]
    # Clip highlights, because an 8-bit copy has lost them.
    white_level = estimate_white_level(left[::4, ::4], 90)
    thumbnail = np.sqrt(resize_image(np.minimum(left / white_level, 1), _THUMBNAIL_SIZE))
    descriptor = cv2.dct(thumbnail)[:_DCT_BLOCK_SIDE, :_DCT_BLOCK_SIDE].ravel()[1:]
    texture = thumbnail - cv2.blur(thumbnail, (5, 5))
    if texture.std() < 1e-4 or not descriptor.any():
        return None
    label = resize_image(scene.disparity, _THUMBNAIL_SIZE) / left.shape[1]
    return Fingerprint(
        _normalize_to_unit_vector(descriptor),
        _normalize_to_unit_vector(texture).astype(np.float16),
        label.clip(0, 1e4).astype(np.float16),
    )


def _count_nearer_pixels(label: Array, other: Array) -> int:
    """Count the pixels where `label` exceeds the 3x3 maximum of `other`, which tolerates edges moved by resampling."""
    return int((label > (1 + _LABEL_TOLERANCE) * cv2.dilate(other, np.ones((3, 3), np.uint8))).sum())


def have_same_label(first: Array, second: Array) -> bool:
    """Return whether two float32 label thumbnails agree."""
    return _count_nearer_pixels(first, second) + _count_nearer_pixels(second, first) <= _MAX_DIFFERING_PIXELS


def _compare_fingerprints(first: Fingerprint, second: Fingerprint) -> bool | None:
    """Return True for duplicates, False for similar scenes and None for unrelated ones."""
    correlation = float(first.texture.astype(np.float32) @ second.texture.astype(np.float32))
    if correlation < _SIMILAR_CORRELATION:
        return None
    if correlation < _DUPLICATE_CORRELATION:
        return False
    return have_same_label(first.label.astype(np.float32), second.label.astype(np.float32))


def _find_candidate_pairs(descriptors: dict[int, Array], groups: Sequence[Sequence[int]]) -> Iterator[tuple[int, int]]:
    """Pair each scene with its nearest neighbours in every group.

    Groups are queried separately, so that many duplicates in one group cannot displace a duplicate in another.
    """
    indices, points = list(descriptors), np.array(list(descriptors.values()))
    for group in groups:
        if members := [index for index in group if index in descriptors]:
            tree = KDTree([descriptors[index] for index in members])
            distances, neighbours = tree.query(points, _NEIGHBOUR_COUNT, eps=1.0, distance_upper_bound=_SEARCH_RADIUS)
            for row, column in np.argwhere(np.isfinite(distances)).tolist():
                first, second = sorted((indices[row], members[neighbours[row, column]]))
                if first != second:
                    yield first, second


def find_similar_pairs(
    fingerprints: Sequence[Fingerprint | None], groups: Sequence[Sequence[int]]
) -> list[SimilarPair]:
    """Find duplicate and similar scenes within and across `groups`, each a list of indices into `fingerprints`."""
    by_index = {index: fingerprint for group in groups for index in group if (fingerprint := fingerprints[index])}
    descriptors = {index: fingerprint.descriptor for index, fingerprint in by_index.items()}
    return [
        SimilarPair(first, second, is_duplicate)
        for first, second in sorted(set(_find_candidate_pairs(descriptors, groups)))
        if (is_duplicate := _compare_fingerprints(by_index[first], by_index[second])) is not None
    ]
