"""The rows of the report's tables and interval plots, which the template lays out in HTML to fit any width."""

from typing import Any, NamedTuple

from raystereo.analysis.contrasts import compute_paired_contrast
from raystereo.analysis.mode_effects import get_control_arm
from raystereo.analysis.trial_results import TrialResults
from raystereo.scene import POLARIZED
from raystereo.trial_key import CURRICULUM

_MIN_PLOTTED_GAIN = -1.0


class IntervalRow(NamedTuple):
    """The positions are percentages of the plot's width."""

    label: str
    effect: dict[str, Any]
    point: float
    lower: float
    upper: float


class IntervalPlot(NamedTuple):
    rows: list[IntervalRow]
    zero: float
    threshold: float | None


def label_effects(
    rows: list[dict[str, Any]], label_format: str, effect_key: str | None = None
) -> list[tuple[str, dict[str, Any] | None]]:
    """Pair a label, formatted from each row's fields, with the row's `effect_key` field or else the row itself."""
    return [(label_format.format_map(row), row[effect_key] if effect_key else row) for row in rows]


def build_interval_plot(
    effects: list[tuple[str, dict[str, Any] | None]], threshold: float | None = None
) -> IntervalPlot:
    """Lay out labelled results of `Effect.to_dict` on one axis, skipping None. Gains below −100% are clipped."""
    bounds = [
        (label, effect, [effect["gain"], *(effect["interval"] or [effect["gain"]] * 2)])
        for label, effect in effects
        if effect
    ]
    values = [0.0, threshold or 0.0, *(max(value, _MIN_PLOTTED_GAIN) for row in bounds for value in row[2])]
    axis_min, axis_span = min(values), max(max(values) - min(values), 0.01)

    def compute_position(gain: float) -> float:
        return round(3 + 94 * (max(gain, _MIN_PLOTTED_GAIN) - axis_min) / axis_span, 1)

    rows = [IntervalRow(label, effect, *map(compute_position, gains)) for label, effect, gains in bounds]
    return IntervalPlot(rows, compute_position(0), threshold and compute_position(threshold))


def build_count_table(trials: TrialResults, column: str) -> list[tuple[str, list[dict[str, Any]]]]:
    """Return, for each mode and path, one row per scene count: the mean of `column` under each light, and the gain."""
    table = []
    polarized_arms = dict.fromkeys(arm._replace(light=POLARIZED) for arm in trials.arms)
    for arm in sorted(polarized_arms, key=lambda arm: arm.path != trials.main_path):
        control_arm, rows = get_control_arm(arm), []
        for scene_count in sorted({*trials.list_scene_counts(arm), *trials.list_scene_counts(control_arm)}):
            contrast = compute_paired_contrast(trials, control_arm, arm, scene_count, column)
            row: dict[str, Any] = {"scenes": scene_count, "gain": contrast and contrast.gain}
            for light_arm in (control_arm, arm):
                seed_count = sum(count == scene_count for count, _ in trials.arms.get(light_arm, ()))
                row[light_arm.light] = (trials.compute_mean(light_arm, column, scene_count), seed_count)
            rows.append(row)
        table.append((arm.injection + ("" if arm.path == CURRICULUM else f" ({arm.path} path)"), rows))
    return table


def describe_variants(
    study: TrialResults, planned_variants: dict[str, dict[str, Any]], column: str
) -> dict[str, dict[str, Any]]:
    """Return each variant's `overrides`, the entries of its `subject` that not all share, and its `count_table`."""
    subjects = [variant["subject"] for variant in planned_variants.values()]
    descriptions = {}
    for name, trials in study.by_variant.items() if len(study.variants) > 1 else ():
        variant = planned_variants.get(name, {"overrides": {}, "subject": {}})
        descriptions[name] = {
            "overrides": variant["overrides"],
            "subject": {
                label: text
                for label, text in variant["subject"].items()
                if any(subject.get(label) != text for subject in subjects)
            },
            "count_table": build_count_table(trials, column),
        }
    return descriptions
