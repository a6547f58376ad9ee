"""Converts scene statistics and similar pairs into issues that name the affected files.

An issue is either a fault, which would make a study's result wrong, or a note, which would only weaken it.
Issue kinds and texts are stored in check.json, and the messages of notes in job manifests.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple

from raystereo.data.dataset import Dataset
from raystereo.data.reader.roles import SIDES, SURFACE, get_left_role
from raystereo.data_check.diagnosis import Verdict
from raystereo.data_check.duplicates import SimilarPair
from raystereo.data_check.scene_stats import CUE_THRESHOLD, SceneStats, collect_stat
from raystereo.formatting import format_count
from raystereo.scene import POLARIZED
from raystereo.storage.paths import get_relative_name

UNREADABLE, DUPLICATES, REPEATS, SIMILAR = "unreadable", "duplicates", "repeats", "similar"
OVERLAP = "overlap"

_MAX_LISTED_FILES = 5

# Thresholds for notes.
_MAX_SATURATED_FRACTION, _MAX_GLASS_SATURATED_FRACTION = 0.1, 0.3
_MIN_LABELLED_FRACTION = 0.01
_MAX_POLARIZED_GAIN_RATIO, _MAX_UNPOLARIZED_GAIN_RATIO = 1.1, 1.25
_MAX_VERTICAL_ERROR_PX, _REFERENCE_WIDTH = 0.6, 640
_MIN_GLASS_FRACTION, _MIN_CUE_FRACTION = 0.01, 0.1
_MAX_GLASS_AGREEMENT_RATIO = 0.8  # agreement on glass / agreement off glass

# By verdict: the description, and the roles of the files to list (None for the views of the diagnosed pair).
_FAULT_DESCRIPTIONS: dict[str, tuple[str, tuple[str, ...] | None]] = {
    Verdict.SAME_VIEW: ("the left and the right view are the same image.", None),
    Verdict.UNRELATED: ("the two views do not match. They are of different scenes, or far from rectified.", None),
    Verdict.SWAPPED: ("the views are swapped: disparities are negative. Exchange them.", None),
    Verdict.NOT_RECTIFIED: ("the views are not rectified: a point lies in different rows. Rectify them.", None),
    Verdict.SCALE: (
        "the label has the wrong scale. Check its unit, the focal length and baseline, and any resizing.",
        SURFACE,
    ),
    Verdict.OFFSET: ("the label is off by a constant. Check the two cameras' principal points.", SURFACE),
    Verdict.INVERSE: ("the label is inverted: it holds depth in place of disparity, or the reverse.", SURFACE),
    Verdict.RAY_LENGTH: (
        "the depth label is the length of each ray. It must be Z, the distance along the optical axis.",
        SURFACE,
    ),
    Verdict.UPSIDE_DOWN: ("the label is upside down. PFM alone stores its bottom row first.", SURFACE),
    Verdict.MIRRORED: ("the label is mirrored from left to right.", SURFACE),
    Verdict.RIGHT_VIEW: ("the label belongs to the right view. It must be the left view's.", SURFACE),
    Verdict.OTHER_SCENE: ("the views match each other, but not as the label says. Is it another scene's?", SURFACE),
    Verdict.MASK_INVERTED: ("the glass mask is inverted. It must be white on glass.", ("glass_mask",)),
}
_MAGNITUDE_FORMATS: dict[str, str] = {
    Verdict.NOT_RECTIFIED: "{:.1f} px",
    Verdict.SCALE: "{:.3g} times what the views show",
    Verdict.OFFSET: "{:+.1f} px",
}
_DUPLICATE_DESCRIPTIONS = {
    DUPLICATES: "have a copy in another split, which would inflate the scores. Remove the duplicates.",
    SIMILAR: "resemble a scene in another split. If they are frames of one capture, the scores are inflated.",
    REPEATS: "have a copy in their own split, so there is less data than the count says.",
}


@dataclass(frozen=True)
class Issue:
    kind: str
    is_fault: bool  # False for a note
    text: str  # the problem and its remedy
    scenes: tuple[int, ...] = ()  # indices into `Dataset.entries`; for duplicates, flattened pairs
    files: tuple[str, ...] = ()  # one line per scene, or per pair of scenes

    @property
    def message(self) -> str:
        omitted_count = len(self.files) - _MAX_LISTED_FILES
        omitted = [f"and {omitted_count} more"] if omitted_count > 0 else []
        return "\n  ".join([self.text, *self.files[:_MAX_LISTED_FILES], *omitted])


class _ThresholdRule(NamedTuple):
    kind: str
    field: str  # of SceneStats
    is_violated: Callable[[float], bool]
    value_format: str
    description: str


def _format_files(dataset: Dataset, index: int, roles: Sequence[str]) -> str:
    """List a scene's files for `roles`, relative to the dataset directory.

    Derived views, such as those demosaiced from a polarization sensor, are named by their source images.
    """
    files = dataset.entries[index].files
    paths = [files[role] for role in roles if role in files] or [files[role] for role in SIDES if role in files]
    names = (
        get_relative_name(path, dataset.directory) if dataset.directory in path.parents else str(path) for path in paths
    )
    return ", ".join(dict.fromkeys(names))


def _format_left_file(dataset: Dataset, index: int) -> str:
    return _format_files(dataset, index, [get_left_role(dataset.entries[index].files)])


def _format_scene_count(count: int, total: int) -> str:
    return f"{count} of {format_count(total, 'scene')}"


def _build_verdict_issue(dataset: Dataset, scenes: list[SceneStats], verdict: str, indices: list[int]) -> Issue:
    description, roles = _FAULT_DESCRIPTIONS[verdict]
    lines = []
    for index in indices:
        magnitude = scenes[index].fault_magnitude
        suffix = "" if magnitude is None else f" ({_MAGNITUDE_FORMATS[verdict].format(magnitude)})"
        lines.append(_format_files(dataset, index, roles or scenes[index].roles or ()) + suffix)
    # An unmasked pane that fills the view gives the same verdict as a wrong unit, but a wrong unit affects most scenes.
    is_likely_glass = all(scenes[index].could_be_glass for index in indices) and 2 * len(indices) < len(scenes)
    if is_likely_glass:
        description = (
            "the label lies in front of nearly all that the views show. "
            "That is right if glass fills the view; a glass mask would resolve this."
        )
    text = f"In {_format_scene_count(len(indices), len(scenes))}, {description}"
    return Issue(verdict, not is_likely_glass, text, tuple(indices), tuple(lines))


def find_scene_faults(dataset: Dataset, scenes: list[SceneStats]) -> Iterator[Issue]:
    """Yield one issue for the unreadable scenes, then one per failing verdict, most frequent first."""
    if errors := {index: stats.error for index, stats in enumerate(scenes) if stats.error}:
        text = f"{_format_scene_count(len(errors), len(scenes))} cannot be used. Repair or remove the files."
        yield Issue(UNREADABLE, True, text, tuple(errors), tuple(errors.values()))
    indices_by_verdict = defaultdict(list)
    for index, stats in enumerate(scenes):
        if stats.verdict in _FAULT_DESCRIPTIONS:
            indices_by_verdict[stats.verdict].append(index)
    for verdict, indices in sorted(indices_by_verdict.items(), key=lambda item: -len(item[1])):
        yield _build_verdict_issue(dataset, scenes, verdict, indices)


def find_duplicate_issues(
    dataset: Dataset, similar_pairs: list[SimilarPair], split_by_index: dict[int, str]
) -> Iterator[Issue]:
    """Yield a fault for duplicates across splits, and notes for similar scenes across and duplicates within splits."""
    pairs_by_kind = defaultdict(list)
    for first, second, is_duplicate in similar_pairs:
        if split_by_index[first] != split_by_index[second]:
            pairs_by_kind[DUPLICATES if is_duplicate else SIMILAR].append((first, second))
        elif is_duplicate:
            pairs_by_kind[REPEATS].append((first, second))

    def format_scene(index: int) -> str:
        return _format_left_file(dataset, index) + (f" ({split_by_index[index]})" if split_by_index[index] else "")

    for kind, description in _DUPLICATE_DESCRIPTIONS.items():
        if pairs := pairs_by_kind[kind]:
            indices = tuple(index for pair in pairs for index in pair)
            lines = tuple(f"{format_scene(first)} and {format_scene(second)}" for first, second in pairs)
            text = f"{_format_scene_count(len(set(indices)), len(dataset.entries))} {description}"
            yield Issue(kind, kind == DUPLICATES, text, indices, lines)


def _build_threshold_rules(is_polarized: bool) -> list[_ThresholdRule]:
    max_gain_ratio = _MAX_POLARIZED_GAIN_RATIO if is_polarized else _MAX_UNPOLARIZED_GAIN_RATIO
    return [
        _ThresholdRule(
            "labelled",
            "labelled_fraction",
            lambda fraction: fraction < _MIN_LABELLED_FRACTION,
            "{:.2%}",
            "very few pixels have a label.",
        ),
        _ThresholdRule(
            "saturated",
            "saturated_fraction",
            lambda fraction: fraction > _MAX_SATURATED_FRACTION,
            "{:.0%}",
            "many pixels are saturated. They can be neither matched nor compared.",
        ),
        _ThresholdRule(
            "glass_saturated",
            "glass_saturated_fraction",
            lambda fraction: fraction > _MAX_GLASS_SATURATED_FRACTION and is_polarized,
            "{:.0%}",
            "much of the glass is saturated, which clips I∥ − I⊥. Reduce the exposure.",
        ),
        _ThresholdRule(
            "right_gain",
            "right_gain",
            lambda gain: max(gain, 1 / gain) > max_gain_ratio,
            "right is {:.2f} times left",
            "the views differ in brightness off glass."
            + (" This resembles polarization: use the same exposure for both cameras." if is_polarized else ""),
        ),
    ]


def _find_scene_notes(dataset: Dataset, scenes: list[SceneStats]) -> Iterator[Issue]:
    for rule in _build_threshold_rules(POLARIZED in dataset.lights):
        values = collect_stat(scenes, rule.field)
        if indices := tuple(index for index, value in values.items() if rule.is_violated(value)):
            lines = tuple(
                f"{_format_left_file(dataset, index)} ({rule.value_format.format(values[index])})" for index in indices
            )
            text = f"In {_format_scene_count(len(indices), len(scenes))}, {rule.description}"
            yield Issue(rule.kind, False, text, indices, lines)
    if indices := tuple(index for index, stats in enumerate(scenes) if stats.verdict == Verdict.UNCERTAIN):
        text = (
            f"In {_format_scene_count(len(indices), len(scenes))}, warping neither confirms the label nor shows an "
            "error. There may be too little texture off glass; inspect them."
        )
        lines = tuple(_format_left_file(dataset, index) for index in indices)
        yield Issue(Verdict.UNCERTAIN.value, False, text, indices, lines)


def _find_geometry_notes(scenes: list[SceneStats]) -> Iterator[Issue]:
    consistent = [stats for stats in scenes if stats.verdict == Verdict.CONSISTENT]
    if vertical_errors := collect_stat(consistent, "vertical_error_px"):
        median_error, width = median(vertical_errors.values()), median(collect_stat(consistent, "width").values())
        if median_error > _MAX_VERTICAL_ERROR_PX * max(width / _REFERENCE_WIDTH, 1):
            text = f"Rectification is imprecise: rows are typically {median_error:.1f} px apart."
            yield Issue("rows_off_px", False, text)
    if on_glass := collect_stat(consistent, "glass_agreement"):
        off_glass = collect_stat(consistent, "agreement")
        if median(on_glass[index] / off_glass[index] for index in on_glass) > _MAX_GLASS_AGREEMENT_RATIO:
            text = (
                "The views match on glass as well as off it. If the glass is clear, its labels are of what lies "
                "behind it, as a depth sensor's are, and not of the glass."
            )
            yield Issue("glass_agreement", False, text)


def _find_glass_notes(dataset: Dataset, scenes: list[SceneStats]) -> Iterator[Issue]:
    if POLARIZED not in dataset.lights:
        return
    glass_fractions = collect_stat(scenes, "glass_fraction")
    unmasked_count = len(collect_stat(scenes, "labelled_fraction")) - len(glass_fractions)
    if unmasked_count > 0:
        text = f"In {_format_scene_count(unmasked_count, len(scenes))}, there is no glass mask, so no glass error."
        yield Issue("no_mask", False, text)
    if glass_fractions and (fraction := fmean(glass_fractions.values())) < _MIN_GLASS_FRACTION:
        yield Issue("glass", False, f"Only {fraction:.2%} of the pixels are glass, which is little to learn from.")
    if cue_fractions := collect_stat(scenes, "glass_cue_fraction"):
        on_glass = fmean(cue_fractions.values())
        off_glass = fmean(collect_stat(scenes, "other_cue_fraction").values() or [0])
        if on_glass < max(_MIN_CUE_FRACTION, 1.2 * off_glass):
            text = (
                f"The polarization cue is weak: it is above {CUE_THRESHOLD:.0%} on {on_glass:.0%} of the glass, and on "
                f"{off_glass:.0%} of the other pixels. Check the analyzers, and that the glass mirrors the lamp."
            )
            yield Issue("glass_cue", False, text)
        elif fmean(collect_stat(scenes, "glass_cue_mean").values()) < -CUE_THRESHOLD / 2:
            text = "Glass is brighter in I⊥ than in I∥. Unless the panes are steeply tilted, the analyzers are swapped."
            yield Issue("glass_cue_mean", False, text)


def find_quality_issues(dataset: Dataset, scenes: list[SceneStats]) -> list[Issue]:
    """Return the notes on label density, exposure, rectification and the polarization cue."""
    return [*_find_scene_notes(dataset, scenes), *_find_geometry_notes(scenes), *_find_glass_notes(dataset, scenes)]
