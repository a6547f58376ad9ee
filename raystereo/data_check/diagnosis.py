"""Tests whether a stereo pair is consistent with its disparity label, and identifies the fault if it is not.

A poor photometric match after warping is weak evidence, because glass, glare, noise and occlusion all cause one.
A scene is therefore flagged only if correcting a specific fault improves the match substantially. Sparse corner
matches propose the corrections, and dense warping verifies them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum

import cv2
import numpy as np

from raystereo.data_check.alignment import MIN_FIT_MATCHES, Alignment, are_textures_unrelated, measure_alignment
from raystereo.data_check.downsampling import DownsampledScene, dilate_mask, fill_nearest, stabilize_variance
from raystereo.data_check.matching import (
    NCC_THRESHOLD,
    Matches,
    Warp,
    apply_high_pass,
    compute_local_ncc,
    fit_plane,
    project_to_left_view,
)
from raystereo.scene import Array

# Tolerances in full-resolution pixels. They grow in proportion to the image width above _REFERENCE_WIDTH, because
# wide images are matched after downsampling.
_MAX_VERTICAL_ERROR_PX, _MAX_LABEL_ERROR_PX, _REFERENCE_WIDTH = 1.0, 1.5, 480

_MIN_NCC_CHANGE = 0.25  # for a pixel to count as improved or degraded
# A correction is accepted if it improves this many pixels, this fraction of them, and this many per degraded pixel.
_MIN_IMPROVED_PIXELS, _MIN_IMPROVED_FRACTION, _MIN_IMPROVED_PER_DEGRADED = 150, 0.03, 5.0
# Sparse matches alone reject a label if there are this many, and at most this fraction is consistent with it.
_MIN_MATCHES_TO_REJECT, _MAX_CONSISTENT_FRACTION = 25, 0.2
# Agreement levels: reached by chance, required to confirm a label, and the upper limit of a poor match.
_CHANCE_AGREEMENT, _MIN_AGREEMENT, _POOR_AGREEMENT = 0.05, 0.12, 0.25
# Thresholds for reporting two views as unrelated.
_MIN_COVISIBLE_PIXELS, _MAX_SHADING_CORRELATION = 4000, 0.3
_MIN_TEXTURED_FRACTION, _MAX_MATCHED_PATCH_FRACTION = 0.25, 0.08


class Verdict(StrEnum):
    """The outcome for one scene. The values are stored in check.json."""

    CONSISTENT = "fits"
    UNCERTAIN = "uncertain"
    SAME_VIEW = "same_view"
    UNRELATED = "unrelated_views"
    SWAPPED = "swapped"
    NOT_RECTIFIED = "not_rectified"
    SCALE = "label_scale"
    OFFSET = "label_offset"
    INVERSE = "label_inverse"
    RAY_LENGTH = "label_ray_length"
    UPSIDE_DOWN = "label_upside_down"
    MIRRORED = "label_mirrored"
    RIGHT_VIEW = "label_of_right_view"
    OTHER_SCENE = "label_foreign"
    MASK_INVERTED = "mask_inverted"


# Verdicts that correctly labelled glass can also cause, if it has no mask.
_GLASS_LIKE_VERDICTS = (Verdict.SCALE, Verdict.OFFSET, Verdict.INVERSE, Verdict.OTHER_SCENE)


@dataclass(frozen=True)
class Correction:
    """A candidate fault, and the warp that corrects it."""

    verdict: Verdict
    warp: Warp
    magnitude: float | None = None  # a scale factor, or an offset in full-resolution pixels


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    roles: tuple[str, str]
    matches: Matches
    ncc: Array  # (h, w): after warping by the uncorrected label
    evaluation_mask: Array  # (h, w): labelled pixels that are not glass
    vertical_error_px: float | None  # full-resolution pixels
    correction: Correction | None = None
    label_is_nearer: bool = False  # nearer than most sparse matches, as the label of a glass pane is

    @property
    def agreement(self) -> float:
        return compute_agreement(self.ncc, self.evaluation_mask)


def compute_agreement(ncc: Array, mask: Array) -> float:
    """Return the fraction of the pixels in `mask` whose `ncc` exceeds `NCC_THRESHOLD`."""
    return float((ncc[mask] > NCC_THRESHOLD).sum() / max(mask.sum(), 1))


def _sample_nearest(image: Array, points: Array) -> Array:
    columns, rows = np.rint(points).astype(int).T
    return image[rows.clip(0, len(image) - 1), columns.clip(0, image.shape[1] - 1)]


def _scale_tolerance(scene: DownsampledScene, tolerance_px: float) -> float:
    """Convert a tolerance at `_REFERENCE_WIDTH` to downsampled pixels."""
    return tolerance_px * max(1 / scene.scale, scene.disparity.shape[1] / _REFERENCE_WIDTH)


def _evaluate_plane(plane: Array, shape: tuple[int, ...]) -> Array:
    rows, columns = np.indices(shape, np.float32, sparse=True)
    return (plane[0] * columns + plane[1] * rows + plane[2]).astype(np.float32)


def _propose_label_corrections(scene: DownsampledScene, matches: Matches) -> Iterator[Correction]:
    label = scene.disparity
    yield Correction(Verdict.UPSIDE_DOWN, Warp(label[::-1]))
    yield Correction(Verdict.MIRRORED, Warp(label[:, ::-1]))
    yield Correction(Verdict.RIGHT_VIEW, Warp(fill_nearest(*project_to_left_view(label))))
    if scene.focal is not None:
        y, x = (np.arange(side, dtype=np.float32) - (side - 1) / 2 for side in label.shape)
        radius = np.hypot(x, y[:, None])
        ray_length_per_depth = np.hypot(1, radius / scene.focal)
        yield Correction(Verdict.RAY_LENGTH, Warp((label + scene.doffs) * ray_length_per_depth - scene.doffs))
    if len(matches.left) >= MIN_FIT_MATCHES:
        labelled, measured = np.maximum(_sample_nearest(label, matches.left), 1e-9), matches.dx
        factor, offset = float(np.median(measured / labelled)), float(np.median(measured - labelled))
        if factor > 0:
            yield Correction(Verdict.SCALE, Warp(label * factor), 1 / factor)
            yield Correction(Verdict.OFFSET, Warp(label + offset), -offset * scene.scale)
            yield Correction(Verdict.INVERSE, Warp(float(np.median(measured * labelled)) / np.maximum(label, 1e-9)))


def _propose_corrections(scene: DownsampledScene, alignment: Alignment) -> Iterator[Correction]:
    label, matches = scene.disparity, alignment.matches
    if len(matches.left) >= MIN_FIT_MATCHES and np.median(matches.dx) < 0:
        # With swapped views, the label may belong to either one.
        yield Correction(Verdict.SWAPPED, Warp(-label))
        yield Correction(Verdict.SWAPPED, Warp(-fill_nearest(*project_to_left_view(label[:, ::-1]))[:, ::-1]))
    max_vertical_error = _MAX_VERTICAL_ERROR_PX, _MAX_VERTICAL_ERROR_PX / _REFERENCE_WIDTH
    if alignment.plane is not None and alignment.exceeds_limit(max_vertical_error):
        dy = _evaluate_plane(alignment.plane, label.shape)
        # A rotated camera also shifts pixels horizontally.
        dx_plane, _ = fit_plane(matches.left, matches.dx - _sample_nearest(label, matches.left), 1.0)
        for dx in (label, label + _evaluate_plane(dx_plane, label.shape)):
            yield Correction(Verdict.NOT_RECTIFIED, Warp(dx, dy), alignment.vertical_error_px)
    yield from _propose_label_corrections(scene, matches)


def _compute_non_edge_mask(label: Array) -> Array:
    """Return the pixels away from depth edges.

    A window across an edge can match at either side's disparity, so a thin bar appears to lie on its background.
    """
    kernel = np.ones((5, 5), np.uint8)
    local_max = cv2.dilate(label, kernel)
    return local_max - cv2.erode(label, kernel) < np.maximum(1.5, 0.15 * local_max)


def _select_correction(
    scene: DownsampledScene, filtered_views: tuple[Array, Array], diagnosis: Diagnosis, candidates: Iterator[Correction]
) -> Correction | None:
    """Return the candidate with the highest mean NCC among those that pass the acceptance thresholds."""
    mask = diagnosis.evaluation_mask
    ncc_before, non_edge = diagnosis.ncc[mask], _compute_non_edge_mask(scene.disparity)[mask]
    min_improved = max(_MIN_IMPROVED_PIXELS, _MIN_IMPROVED_FRACTION * len(ncc_before))
    best, best_score = None, 0.0
    for candidate in candidates:
        eligible = non_edge
        if candidate.verdict != Verdict.NOT_RECTIFIED:
            label_change = np.abs(candidate.warp.dx - scene.disparity)[mask]
            eligible = non_edge & (label_change > _scale_tolerance(scene, _MAX_LABEL_ERROR_PX))
        if eligible.sum() < min_improved:
            continue
        ncc_after = compute_local_ncc(*filtered_views, candidate.warp)[mask]
        improved_count = (eligible & (ncc_after > NCC_THRESHOLD) & (ncc_after > ncc_before + _MIN_NCC_CHANGE)).sum()
        degraded_count = ((ncc_before > NCC_THRESHOLD) & (ncc_before > ncc_after + _MIN_NCC_CHANGE)).sum()
        is_accepted = improved_count >= max(min_improved, _MIN_IMPROVED_PER_DEGRADED * degraded_count)
        if is_accepted and (score := float(np.maximum(ncc_after, 0).mean())) > best_score:
            best, best_score = candidate, score
    return best


def _classify_from_matches(scene: DownsampledScene, diagnosis: Diagnosis) -> Verdict | None:
    """Detect a fault that no single correction fixes, such as two combined faults or another scene's label."""
    matches = diagnosis.matches
    if len(matches.left) < _MIN_MATCHES_TO_REJECT or diagnosis.agreement > _POOR_AGREEMENT:
        return None
    same_row = np.abs(matches.dy) < 1
    # Corners often lie on depth edges, so any disparity within the label's local range is consistent.
    kernel = np.ones((7, 7), np.uint8)
    local_min = _sample_nearest(cv2.erode(scene.disparity, kernel), matches.left)
    local_max = _sample_nearest(cv2.dilate(scene.disparity, kernel), matches.left)
    error = np.abs(matches.dx - matches.dx.clip(local_min, local_max))
    if (same_row & (error < 1 + _scale_tolerance(scene, _MAX_LABEL_ERROR_PX))).mean() > _MAX_CONSISTENT_FRACTION:
        return None
    if same_row.mean() < 0.5:
        return None if diagnosis.vertical_error_px is None else Verdict.NOT_RECTIFIED
    return Verdict.SWAPPED if np.median(matches.dx) < 0 else Verdict.OTHER_SCENE


def _compute_shading_correlation(left: Array, warped: Array, mask: Array) -> float:
    first, second = (cv2.blur(view, (5, 5))[mask] for view in (left, warped))
    return float(np.mean((first - first.mean()) * (second - second.mean())) / (first.std() * second.std() + 1e-9))


def _are_views_unrelated(scene: DownsampledScene, views: tuple[Array, Array], diagnosis: Diagnosis) -> bool:
    """Return whether textured views match in neither texture nor shading. Shading is robust to blur and noise."""
    warp = Warp(scene.disparity)
    covisible = diagnosis.evaluation_mask & warp.compute_in_bounds_mask()
    covisible &= ~dilate_mask(warp.compute_occlusion_mask(), 2)
    return bool(
        covisible.sum() > _MIN_COVISIBLE_PIXELS
        and compute_agreement(diagnosis.ncc, covisible) < _CHANCE_AGREEMENT
        and (np.abs(diagnosis.matches.dy) < 1).sum() < MIN_FIT_MATCHES
        and _compute_shading_correlation(views[0], warp.warp_image(views[1]), covisible) < _MAX_SHADING_CORRELATION
        and are_textures_unrelated(*views, _MIN_TEXTURED_FRACTION, _MAX_MATCHED_PATCH_FRACTION, covisible)
    )


def _diagnose_pair(scene: DownsampledScene, roles: tuple[str, str]) -> Diagnosis:
    left, right = map(stabilize_variance, scene.pairs[roles])
    filtered_views = apply_high_pass(left), apply_high_pass(right)
    mask = scene.label_mask if scene.glass is None else scene.label_mask & ~dilate_mask(scene.glass, 2)
    alignment = measure_alignment(left, right, scene.scale, mask)
    matches = alignment.matches
    ncc = compute_local_ncc(*filtered_views, Warp(scene.disparity))
    diagnosis = Diagnosis(Verdict.CONSISTENT, roles, matches, ncc, mask, alignment.vertical_error_px)
    if np.array_equal(left, right) and len(matches.left):
        return replace(diagnosis, verdict=Verdict.SAME_VIEW)
    candidates = _propose_corrections(scene, alignment)
    correction = _select_correction(scene, filtered_views, diagnosis, candidates)
    if verdict := correction.verdict if correction else _classify_from_matches(scene, diagnosis):
        glass = np.zeros_like(mask) if scene.glass is None else scene.label_mask & scene.glass
        if glass.mean() > 0.5 and compute_agreement(ncc, glass) > max(_POOR_AGREEMENT, 3 * diagnosis.agreement):
            return replace(diagnosis, verdict=Verdict.MASK_INVERTED)
        is_nearer = (
            verdict in _GLASS_LIKE_VERDICTS
            and np.median(_sample_nearest(scene.disparity, matches.left) - matches.dx) > 0
        )
        return replace(diagnosis, verdict=verdict, correction=correction, label_is_nearer=bool(is_nearer))
    if diagnosis.agreement > _MIN_AGREEMENT:
        return diagnosis
    is_unrelated = _are_views_unrelated(scene, (left, right), diagnosis)
    return replace(diagnosis, verdict=Verdict.UNRELATED if is_unrelated else Verdict.UNCERTAIN)


def diagnose_scene(scene: DownsampledScene) -> Diagnosis:
    """Return the main pair's diagnosis, unless that pair is consistent and another, such as the twin, is not."""
    main_roles, *other_roles = scene.pairs
    main = _diagnose_pair(scene, main_roles)
    for roles in other_roles if main.verdict == Verdict.CONSISTENT else ():
        left, right = (apply_high_pass(stabilize_variance(view)) for view in scene.pairs[roles])
        ncc = compute_local_ncc(left, right, Warp(scene.disparity))
        if compute_agreement(ncc, main.evaluation_mask) < 0.6 * main.agreement:
            other = _diagnose_pair(scene, roles)
            if other.verdict != Verdict.CONSISTENT:
                return other
    return main
