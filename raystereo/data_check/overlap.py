"""Detection of scenes whose left views overlap, as the frames of a video do, in about linear time."""

import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

from raystereo.cpu import count_scene_threads
from raystereo.data.dataset import DatasetEntry
from raystereo.data.reader import labels, roles
from raystereo.data_check.duplicates import have_same_label
from raystereo.errors import DataError
from raystereo.scene import Array
from raystereo.storage.cache import get_cache_directory
from raystereo.storage.files import hash_json, read_json, write_json

# Increment whenever the same files can yield different pairs: it is part of the cache key.
REVISION = 1

_WIDTH, _HEIGHT = 64, 48  # of a thumbnail
_MAX_SHIFT_X, _MAX_SHIFT_Y = 24, 16
# Independent scenes correlate below 0.3.
_MIN_CORRELATION, _MIN_CERTAIN_CORRELATION = 0.45, 0.6
_MIN_TEXTURED_PIXELS = 100  # in the overlap; a few edges on a blank background align by chance
_LABEL_SIZE = (32, 24)
_QUANTILES = np.linspace(0.05, 0.95, 8)
_NEIGHBOUR_COUNT = 4
_MIN_CACHED_SCENE_COUNT = 200


class Thumbnail(NamedTuple):
    intensity: Array  # (_HEIGHT, _WIDTH), float16, with mean 1
    label: Array  # proportional to disparity or depth; 0 where unknown


def _downsample_image(image: Array, size: tuple[int, int]) -> Array:
    return cv2.resize(np.ascontiguousarray(image, np.float32), size, interpolation=cv2.INTER_AREA)


def _read_thumbnail(entry: DatasetEntry) -> Thumbnail | None:
    """Decode only the left view and its label. Return None if they are blank or unreadable, which `check` reports."""
    try:
        scene_files = entry.open_files()
        view = scene_files.read_image(roles.get_left_role(entry.files))
        label = labels.read_label(scene_files, roles.get_surface_role(entry.files), view.header)
    except DataError:
        return None
    intensity = _downsample_image(view.pixels[..., view.pixels.shape[2] // 2], (_WIDTH, _HEIGHT)).clip(0)
    if not np.isfinite(intensity).all() or not np.ptp(intensity):
        return None
    intensity = intensity if view.pixels.dtype == np.uint8 else np.sqrt(intensity)
    is_valid = np.isfinite(label) & (label > 0)
    label = _downsample_image(np.where(is_valid, label, 0), _LABEL_SIZE) / _downsample_image(
        is_valid, _LABEL_SIZE
    ).clip(1e-6)
    return Thumbnail((intensity / intensity.mean()).astype(np.float16), label)


def _compute_gradients(thumbnail: Thumbnail) -> Array:
    """Return (2, H, W): the x and y gradients, each normalized locally so that a few strong edges do not dominate."""
    intensity = thumbnail.intensity.astype(np.float32)
    gradients = [cv2.Sobel(intensity, -1, *order) for order in ((1, 0), (0, 1))]
    gradients = [gradient - cv2.blur(gradient, (7, 7)) for gradient in gradients]
    return np.stack([gradient / np.sqrt(cv2.blur(gradient**2, (7, 7)).clip(0) + 2e-4) for gradient in gradients])


def _do_views_overlap(first: Thumbnail, second: Thumbnail, min_correlation: float) -> bool:
    """Return whether the views are one image, shifted. Without a shift, the labels must agree as well.

    A fixed camera sees the same background in scenes that are otherwise independent.
    """
    first_gradients, second_gradients = _compute_gradients(first), _compute_gradients(second)
    padded = np.pad(second_gradients, ((0, 0), (_MAX_SHIFT_Y, _MAX_SHIFT_Y), (_MAX_SHIFT_X, _MAX_SHIFT_X)))
    products = sum(map(cv2.matchTemplate, padded, first_gradients, [cv2.TM_CCORR] * 2))
    top, left = map(int, np.unravel_index(np.argmax(products), np.shape(products)))
    shifted = padded[:, top : top + _HEIGHT, left : left + _WIDTH]
    overlapping = first_gradients * (shifted != 0)
    norms = np.linalg.norm(shifted, axis=(1, 2)) * np.linalg.norm(overlapping, axis=(1, 2))
    # Both gradients must correlate: horizons and door frames align in unrelated scenes too.
    if norms.min() < _MIN_TEXTURED_PIXELS or ((shifted * overlapping).sum(axis=(1, 2)) < min_correlation * norms).any():
        return False
    return (top, left) != (_MAX_SHIFT_Y, _MAX_SHIFT_X) or have_same_label(first.label, second.label)


def _list_in_frame_order(entries: Sequence[DatasetEntry]) -> list[int]:
    """Return indices by scene name, with frame 9 before frame 10, except for scenes declared independent."""
    indices = (index for index, entry in enumerate(entries) if not entry.is_independent)
    return sorted(indices, key=lambda index: re.sub(r"\d+", lambda match: match[0].zfill(20), entries[index].name))


def _find_candidate_pairs(thumbnails: Mapping[int, Thumbnail]) -> Iterator[tuple[int, int]]:
    """Pair each scene with its successor and, because names can be shuffled, with those of the nearest histograms."""
    yield from pairwise(thumbnails)
    if len(indices := list(thumbnails)) > _NEIGHBOUR_COUNT:
        points = [np.quantile(thumbnail.intensity.astype(np.float32), _QUANTILES) for thumbnail in thumbnails.values()]
        _, neighbours = KDTree(points).query(points, _NEIGHBOUR_COUNT + 1, eps=1.0)
        yield from ((index, indices[other]) for index, row in zip(indices, neighbours, strict=True) for other in row)


def _find_overlaps(
    entries: Sequence[DatasetEntry], group_by_index: Mapping[int, str], min_correlation: float
) -> list[tuple[int, int]]:
    """Return the overlapping pairs of scenes in different groups. `group_by_index` must be in frame order."""
    with ThreadPoolExecutor(count_scene_threads()) as executor:
        results = executor.map(_read_thumbnail, (entries[index] for index in group_by_index))
        thumbnails = {index: thumbnail for index, thumbnail in zip(group_by_index, results, strict=True) if thumbnail}
    return [
        (first, second)
        for first, second in sorted({(min(pair), max(pair)) for pair in _find_candidate_pairs(thumbnails)})
        if group_by_index[first] != group_by_index[second]
        and _do_views_overlap(thumbnails[first], thumbnails[second], min_correlation)
    ]


def find_overlaps_across_splits(
    entries: Sequence[DatasetEntry], split_by_index: Mapping[int, str]
) -> list[tuple[int, int]]:
    """Return the pairs of indices into `entries` that are in different splits although their views overlap."""
    ordered = {index: split_by_index[index] for index in _list_in_frame_order(entries) if index in split_by_index}
    return _find_overlaps(entries, ordered, _MIN_CERTAIN_CORRELATION)


def find_overlaps_across_captures(entries: Sequence[DatasetEntry], content_hash: str) -> list[tuple[int, int]]:
    """Return the pairs of indices into `entries` that join two captures, from the first and last scene of each.

    The result for a large dataset is cached by `content_hash`, which identifies its names and files.
    """
    capture_by_index = {index: entries[index].capture for index in _list_in_frame_order(entries)}
    key = hash_json([REVISION, content_hash, list(capture_by_index.items())])
    cache_path = get_cache_directory() / "overlaps" / f"{key}.json"
    with suppress(OSError, DataError, KeyError):
        return [(first, second) for first, second in read_json(cache_path)["pairs"]]
    last_indices = {capture: index for index, capture in capture_by_index.items()}
    first_indices = {capture: index for index, capture in reversed(capture_by_index.items())}
    endpoints = {
        index: capture
        for index, capture in capture_by_index.items()
        if index in (first_indices[capture], last_indices[capture])
    }
    pairs = _find_overlaps(entries, endpoints, _MIN_CORRELATION)
    if len(endpoints) >= _MIN_CACHED_SCENE_COUNT:
        with suppress(OSError):
            write_json(cache_path, {"pairs": pairs})
    return pairs
