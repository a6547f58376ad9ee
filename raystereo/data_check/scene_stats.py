"""The statistics that the check keeps for each scene."""

from dataclasses import dataclass

import numpy as np

from raystereo.data_check import photometry
from raystereo.data_check.diagnosis import Verdict, compute_agreement, diagnose_scene
from raystereo.data_check.downsampling import DownsampledScene, dilate_mask
from raystereo.scene import Array, Scene

CUE_THRESHOLD = 0.05


@dataclass(frozen=True)
class SceneStats:
    """Fractions are in [0, 1]. A statistic is None if it cannot be computed for the scene."""

    name: str
    error: str | None = None  # why the scene is unreadable
    verdict: str | None = None  # a Verdict value
    roles: tuple[str, str] | None = None  # of the pair that the verdict refers to
    fault_magnitude: float | None = None  # a scale factor, or an offset in pixels
    could_be_glass: bool = False  # the label is nearer than the matched surface, and there is no glass mask
    width: int | None = None
    labelled_fraction: float | None = None
    agreement: float | None = None  # the fraction of labelled non-glass pixels at which the warped views match
    glass_agreement: float | None = None  # the same on glass, where it should be low
    vertical_error_px: float | None = None
    saturated_fraction: float | None = None
    glass_saturated_fraction: float | None = None
    right_gain: float | None = None
    glass_fraction: float | None = None
    glass_cue_fraction: float | None = None  # glass pixels whose |I∥ − I⊥| / (I∥ + I⊥) exceeds CUE_THRESHOLD
    other_cue_fraction: float | None = None  # the same for non-glass pixels
    glass_cue_mean: float | None = None  # signed


def _compute_mean(values: Array) -> float | None:
    return float(values.mean()) if values.size >= photometry.MIN_PIXEL_COUNT else None


def compute_scene_stats(scene: Scene, downsampled: DownsampledScene) -> SceneStats:
    diagnosis = diagnose_scene(downsampled)
    glass = np.zeros_like(downsampled.label_mask) if downsampled.glass is None else downsampled.glass
    # Exclude pixels near the pane's frame, which is opaque and matches at the labelled disparity.
    glass_interior = downsampled.label_mask & ~dilate_mask(~glass, 4)
    has_glass_interior = glass_interior.sum() >= photometry.MIN_PIXEL_COUNT
    gain = photometry.estimate_right_gain(downsampled, diagnosis)
    cue = photometry.compute_cue(downsampled, gain)
    glass_cue, other_cue = (np.empty(0) if cue is None else cue[mask & np.isfinite(cue)] for mask in (glass, ~glass))
    saturated_fraction, glass_saturated_fraction = photometry.compute_saturated_fractions(scene)
    return SceneStats(
        name=scene.name,
        verdict=diagnosis.verdict.value,
        roles=diagnosis.roles,
        fault_magnitude=diagnosis.correction.magnitude if diagnosis.correction else None,
        could_be_glass=downsampled.may_have_unmasked_glass and diagnosis.label_is_nearer,
        width=scene.disparity.shape[1],
        labelled_fraction=float(np.isfinite(scene.disparity).mean()),
        agreement=diagnosis.agreement if diagnosis.evaluation_mask.any() else None,
        glass_agreement=compute_agreement(diagnosis.ncc, glass_interior) if has_glass_interior else None,
        vertical_error_px=diagnosis.vertical_error_px,
        saturated_fraction=saturated_fraction,
        glass_saturated_fraction=glass_saturated_fraction,
        right_gain=gain if diagnosis.verdict == Verdict.CONSISTENT else None,
        glass_fraction=None if scene.glass is None else float(scene.glass.mean()),
        glass_cue_fraction=_compute_mean(np.abs(glass_cue) > CUE_THRESHOLD),
        other_cue_fraction=_compute_mean(np.abs(other_cue) > CUE_THRESHOLD),
        glass_cue_mean=_compute_mean(glass_cue),
    )


def collect_stat(scenes: list[SceneStats], field: str) -> dict[int, float]:
    """Return the values of `field` by scene index, omitting None."""
    return {index: value for index, stats in enumerate(scenes) if (value := getattr(stats, field)) is not None}
