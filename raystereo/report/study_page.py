"""Writes answer.json and report.html, a self-contained page that needs no network access and no JavaScript."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

from raystereo.analysis.contrasts import compute_paired_contrast, estimate_effects
from raystereo.analysis.error_metrics import ALL_EPE, ERROR_METRICS, GLASS_EPE, OTHER_EPE
from raystereo.analysis.mode_effects import get_control_arm
from raystereo.analysis.pairwise import select_best_arm
from raystereo.analysis.questions import answer_questions, list_questions
from raystereo.analysis.trial_results import TrialResults
from raystereo.evaluation.metrics import Row
from raystereo.formatting import format_count
from raystereo.report import charts, tables
from raystereo.report.examples import build_examples
from raystereo.report.glossary import Glossary
from raystereo.report.templates import PAGE_PATTERN, write_page
from raystereo.scene import POLARIZED
from raystereo.storage.files import write_json
from raystereo.storage.outputs import OutputDirectory, list_recognized_files
from raystereo.storage.paths import StoragePath, resolve_path
from raystereo.study.results import StudyResults, read_results
from raystereo.study.store import CONFIG_FILE
from raystereo.trial_key import CURRICULUM, Arm

ANSWER_FILE, PAGE_FILE = "answer.json", "report.html"

_FILE_PATTERNS = {
    ANSWER_FILE: rb'\{\s*"version": \d+,.*"polarization": \{.*"injection": .*"curriculum": ',
    PAGE_FILE: PAGE_PATTERN,
}
_SLICE_TITLES = {"kind": "Kind of object", "incidence": "Angle of incidence", "cue": "Strength of the cue"}
_MAX_PLOTTED_ARMS = 12
_MAX_CURVE_CHARTS = 6
_TASK_METRICS = ("glass_miss_rate", "false_obstacle_rate", "object_miss_rate")
_EPE_METRICS = (ALL_EPE, GLASS_EPE, OTHER_EPE)


def draw_curve_charts(
    curves: list[dict[str, Any]], metric: str, first_mode: str | None, target: float | None = None
) -> dict[str, charts.ResponsiveChart]:
    """Draw one learning-curve chart per path and injection mode, starting with `first_mode`, with a common y range."""
    curves_by_mode = defaultdict(list)
    for curve in sorted(curves, key=lambda curve: (curve["injection"] != first_mode, curve["path"] != CURRICULUM)):
        curves_by_mode[Arm(curve["path"], curve["injection"], POLARIZED).name].append(curve)
    plotted = dict(list(curves_by_mode.items())[:_MAX_CURVE_CHARTS])
    errors = [error for group in plotted.values() for curve in group for error in curve["measured"]["error"]]
    y_max = 1.25 * max([*errors, target or 0.0])
    return {
        mode: charts.draw_responsive_chart(charts.plot_learning_curves, group, ERROR_METRICS[metric], y_max, target)
        for mode, group in plotted.items()
    }


def estimate_slice_gains(trials: TrialResults, arm: Arm) -> dict[str, dict[str, dict[str, Any]]]:
    """Estimate the gain of `arm` over its control on each slice of the glass pixels, by attribute title and group."""
    columns = {column for row in trials.arms[arm].values() for column in row}
    gains_by_title = {}
    for attribute, title in _SLICE_TITLES.items():
        groups = [column.partition("/")[2] for column in columns if column.startswith(f"{attribute}/")]
        groups.sort(key=lambda group: ([int(digits) for digits in re.findall(r"\d+", group)], group))
        if effects := estimate_effects(
            {
                group: compute_paired_contrast(trials, get_control_arm(arm), arm, metric=f"{attribute}/{group}")
                for group in groups
            }
        ):
            gains_by_title[title] = {group: effect.to_dict() for group, effect in effects.items()}
    return gains_by_title


def _draw_training_charts(
    results: StudyResults, trials: TrialResults, stage1_manifest: dict[str, Any] | None
) -> dict[str, charts.ResponsiveChart]:
    """Draw the validation error of each arm's largest trial, and the Stage 1 loss."""
    store = results.store
    assert store
    manifests = {}
    for arm in list(trials.arms)[:_MAX_PLOTTED_ARMS]:
        row = trials.runs[trials.get_largest_trial(arm)]
        if manifest := store.read_manifest(row["checkpoint"].rpartition("/")[0]):
            manifests[arm._replace(variant="").name] = manifest
    charts_by_title = {}
    if manifests:
        curves = {name: manifest["validations"] for name, manifest in manifests.items()}
        charts_by_title["Stage 2, at the largest count"] = charts.draw_responsive_chart(
            charts.plot_training_curves, curves, "validation EPE, px"
        )
    if stage1_manifest:
        charts_by_title["Stage 1"] = charts.draw_responsive_chart(
            charts.plot_training_curves, {"Stage 1": stage1_manifest["losses"]}, "loss"
        )
    return charts_by_title


def _build_study_context(
    results: StudyResults, trials: TrialResults, variant: dict[str, Any], arm: Arm | None
) -> dict[str, Any]:
    """Build the template variables that need a study directory and are unavailable for a standalone table."""
    store, search = results.store, results.plan["search"]
    assert store
    stage1_manifest = store.read_manifest(variant["stage1"]["address"]) if variant["origin"]["trained_here"] else None
    examples = []
    if arm:
        examples = build_examples(results, arm)
    completed_trials = [trial for trial in search["trials"] if trial["state"] == "complete"] if search else []
    points = {trial["number"]: (trial["settings"]["scenes"], trial["error"]) for trial in completed_trials}
    return {
        "examples": examples,
        "training_charts": _draw_training_charts(results, trials, stage1_manifest),
        "search_chart": points
        and charts.draw_responsive_chart(
            charts.plot_search_front,
            list(points.values()),
            [points[trial_number] for trial_number in search["front"]],
            "validation EPE, px",
        ),
        "config": (store.root / CONFIG_FILE).read_text(encoding="utf-8"),
        "environment": stage1_manifest and stage1_manifest["ran_on"],
        "stage1_seconds": stage1_manifest["summary"]["train_seconds"] if stage1_manifest else 0,
    }


def _describe_subject(results: StudyResults, variant: dict[str, Any]) -> dict[str, str]:
    """Describe what was studied: the data and rig, where the plan records them, and the extent of the trials."""
    runs = results.trials.runs
    subject = dict(variant.get("subject") or {})
    if not subject:
        subject["Data and rig"] = "see Settings below" if results.store else "not recorded in the table"
    if runs and len(variants := results.trials.variants) > 1:
        subject = {"Variant shown": f"{variant['name']}, one of {len(variants)}"} | subject
    if runs:
        scene_counts = sorted({trial_key.scenes for trial_key in runs})
        subject["Runs"] = (
            f"{len(runs)}: {format_count(len({key.injection for key in runs}), 'mode')}, "
            f"{format_count(len({key.seed for key in runs}), 'seed')}, "
            f"{' to '.join(map(str, sorted({scene_counts[0], scene_counts[-1]})))} training scenes"
        )
    return subject


def _sum_training_seconds(rows: Iterable[Row]) -> float:
    """Count a model that several variants share once."""
    seconds = {row.get("checkpoint") or index: row.get("train_seconds") or 0 for index, row in enumerate(rows)}
    return sum(seconds.values())


def write_report_page(results: StudyResults, answer: dict[str, Any], path: StoragePath) -> None:
    """Below the ranking of the variants, the page describes the lead variant alone."""
    planned_variants = {variant["name"]: variant for variant in results.plan.get("variants", [])}
    lead = answer["lead_variant"] or ""
    trials, variant = results.trials.by_variant[lead], planned_variants.get(lead, {"name": lead})
    questions, scenes = list_questions(answer), answer["scenes"]
    comparison = answer["polarization"]["comparison"] if "polarization" in questions else None
    mode = comparison["mode"] if comparison else answer["polarization"]["mode"]
    arms = [arm for arm in trials.main_arms if arm.injection == mode] or trials.main_arms
    best_arm = select_best_arm(trials, arms) if arms else None
    task_metrics = [metric for metric in _TASK_METRICS if metric in trials.available_metrics]
    main_metrics = [metric for metric in (*task_metrics, *_EPE_METRICS) if metric in trials.available_metrics]
    write_page(
        path,
        "report.html.j2",
        results=results,
        trials=trials,
        answer=answer,
        questions=questions,
        list_questions=list_questions,
        comparison=comparison,
        variants=tables.describe_variants(results.trials, planned_variants, trials.metric),
        metrics=ERROR_METRICS,
        glossary=Glossary(),
        build_interval_plot=tables.build_interval_plot,
        label_effects=tables.label_effects,
        subject=_describe_subject(results, variant),
        best_arm=best_arm,
        summary_metrics=list(dict.fromkeys([*task_metrics, trials.metric, *([] if task_metrics else main_metrics)])),
        has_task_metrics=bool(task_metrics),
        count_tables={
            metric: tables.build_count_table(trials, metric) for metric in dict.fromkeys([trials.metric, *main_metrics])
        },
        curve_charts=draw_curve_charts(scenes["curves"], trials.metric, mode),
        target_charts=draw_curve_charts(scenes["target_curves"], GLASS_EPE, mode, results.settings.target_epe),
        slice_gains=estimate_slice_gains(trials, best_arm) if best_arm and best_arm.light == POLARIZED else {},
        search=results.plan.get("search"),
        search_errors={row["search_trial"]: row["validation_epe"] for row in results.rows},
        study=_build_study_context(results, trials, variant, best_arm) if results.store else None,
        trial_seconds=_sum_training_seconds(results.rows or results.trials.runs.values()),
    )


def get_report_directory(source: str | StoragePath, out: str | StoragePath | None) -> StoragePath:
    """Return `out` if given, otherwise the study directory, or `TABLE-report` beside a table."""
    source = resolve_path(source)
    if out:
        return resolve_path(out)
    return source if source.is_dir() else source.with_name(f"{source.stem}-report")


def write_report(
    source: str | StoragePath, out: str | StoragePath | None = None, **settings: float | str | None
) -> dict[str, Any]:
    """Analyze a study or a CSV or Parquet table, write both report files, and return the content of answer.json.

    `settings` override the study's `min_gain`, `cost_per_scene`, `target_epe` and `metric` unless they are None.
    """
    results = read_results(resolve_path(source), **settings)
    output = OutputDirectory(
        get_report_directory(source, out), "report", partial(list_recognized_files, patterns=_FILE_PATTERNS)
    )
    output.require_replaceable(_FILE_PATTERNS)
    answer = answer_questions(results.trials, results.settings) | {"search": results.plan.get("search")}
    with output.replace_files() as staging_directory:
        write_report_page(results, answer, staging_directory / PAGE_FILE)
        write_json(staging_directory / ANSWER_FILE, answer)
    return answer
