"""Terminal output of plans, scores, answers and dataset checks."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from raystereo.formatting import format_count

if TYPE_CHECKING:
    from raystereo.data_check.check import CheckResult
    from raystereo.evaluation.metrics import Row
    from raystereo.storage.paths import StoragePath
    from raystereo.study.plan import Plan
    from raystereo.study.variant_plan import VariantPlan

MAX_LISTED_TRIALS = 20
_RATE_HEADERS = {"glass_miss_rate": "missed\nglass", "false_obstacle_rate": "false\nobst."}
_COMPARISON_HEADERS = {"glass_epe": "glass\nEPE", "all_epe": "all\nEPE", **_RATE_HEADERS, "reliance": "reli-\nance"}
_SCENE_HEADERS = {
    "glass_epe": "glass\nEPE",
    "other_epe": "other\nEPE",
    "all_epe": "all\nEPE",
    "all_bad2": "all\nbad-2",
    **_RATE_HEADERS,
}
_REGION_HEADERS = {"epe": "EPE", "bad1": "bad-1", "bad2": "bad-2", "d1": "D1", "abs_rel": "depth error"}
_SUMMARY_LABELS = {
    "glass_miss_rate": ("Missed glass", "of glass pixels are predicted over 10% too far"),
    "false_obstacle_rate": ("False obstacles", "of other pixels are predicted over 10% too near"),
    "object_miss_rate": ("Missed objects", "of glass regions have over half of their pixels missed"),
    "glass_fraction": ("Glass", "of the labelled pixels"),
    "glass_iou": ("Glass IoU", "between the predicted and the true mask"),
    "reliance": ("Reliance", "px more glass EPE on unpolarized input"),
}


def print_fields(console: Console, fields: Iterable[tuple[str, str]]) -> None:
    for label, text in fields:
        console.print(f"{label:<12} {text}")


def _describe_stage1(plan: Plan, variant: VariantPlan) -> str:
    from raystereo.study.jobs import TrainingJob

    job = variant.stage1
    if not isinstance(job, TrainingJob):
        return f"loaded from {variant.origin.checkpoint}"
    scene_count = len(job.opaque.indices) if job.opaque else 0
    description = f"{job.training.steps} steps of {job.training.batch} on {scene_count} scenes ({variant.sources[0]})"
    return description + ("" if plan.filter_pending([job]) else "; already trained")


def _describe_stage2(plan: Plan, variant: VariantPlan) -> str:
    jobs, stage = plan.trials or plan.candidates, variant.settings.stage2
    job = next(job for job in jobs if job.trial_key and job.trial_key.variant == variant.name)
    return (
        f"{stage.steps} steps of {stage.batch} ({variant.sources[1]}); "
        f"{len(job.validation.indices)} validation and {len(variant.test.indices)} test scenes"
    )


def _group_variants(label: str, descriptions: dict[str, tuple[str, str]]) -> list[tuple[str, str]]:
    """Return a field for each distinct (identity, text) of `descriptions`, which is keyed by variant name."""
    names_by_description = defaultdict(list)
    for name, description in descriptions.items():
        names_by_description[description].append(name)
    fields = []
    for (_, text), (name, *other_names) in names_by_description.items():
        others = f" and {format_count(len(other_names), 'other variant')}" if other_names else ""
        fields.append((label, text + (f"; for {name}{others}" if len(names_by_description) > 1 else "")))
    return fields


def _describe_trials(plan: Plan) -> str:
    if (search := plan.settings.search).is_enabled:
        limits = {"trials": search.trials, "minutes": search.minutes}
        budget = " or ".join(f"{limit:g} {unit}" for unit, limit in limits.items() if limit)
        return f"a search over {', '.join(plan.settings.get_search_domains())}, for {budget}"
    model_count, unfinished_count = len({job.key for job in plan.trials}), len(plan.list_unfinished(plan.trials))
    untrained_count = len({job.key for job in plan.filter_pending(plan.trials)})
    trained_count = unfinished_count - untrained_count
    return (
        f"{len(plan.trials)}"
        + (f", which share {format_count(model_count, 'model')}" if model_count < len(plan.trials) else "")
        + f": {model_count - unfinished_count} done, {untrained_count} to run"
        + (f", {trained_count} to evaluate without training" if trained_count else "")
    )


def print_plan(console: Console, plan: Plan) -> None:
    from raystereo.study.archive import find_outdated_results

    variants = plan.variants.values()
    keys = [job.trial_key for job in plan.trials or plan.candidates if job.trial_key]
    axes = {axis: [getattr(key, axis) for key in keys] for axis in ("scenes", "injection", "light", "path", "seed")}
    axes |= {"variant": list(plan.settings.space.variants), **plan.settings.space.grid}
    stage_fields = [
        ("Study", str(plan.store.root)),
        *_group_variants("Stage 1", {v.name: (v.stage1.key, _describe_stage1(plan, v)) for v in variants}),
        *_group_variants("Stage 2", {v.name: ("", _describe_stage2(plan, v)) for v in variants}),
        *((f"  {axis}", ", ".join(dict.fromkeys(map(str, values)))) for axis, values in axes.items() if values),
    ]
    fields = {"Trials": _describe_trials(plan)}
    if pending_checks := plan.filter_pending(plan.checks):
        fields["Data"] = " and ".join(f"{check.stage}.data" for check in pending_checks) + " will be checked first"
    if shard_bytes := plan.estimate_shard_bytes():
        fields["Disk"] = f"about {shard_bytes / 1e9:.2f} GB more for scenes"
        if any(job.has_frozen_matcher for job in (*plan.trials, *plan.candidates)):
            fields["Disk"] += "; the frozen matcher's outputs are stored too, if they fit"
    if outdated_results := find_outdated_results(plan):
        fields["Archive"] = outdated_results.message
    print_fields(console, (*stage_fields, *fields.items(), *(("Note", note) for note in plan.notes)))


def _format_score(column: str, value: float | None) -> str:
    if value is None:
        return "–"
    if column.endswith(("_rate", "_fraction", "_abs_rel")):
        return f"{value:.1%}"
    return f"{value:.1f}%" if column.endswith(("_bad1", "_bad2", "_d1")) else f"{value:.2f}"


def _format_scores(row: Row, columns: list[str]) -> list[str]:
    return [_format_score(column, row.get(column)) for column in columns]


def _create_table(text_headers: list[str], number_headers: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in text_headers:
        table.add_column(header, overflow="fold")
    for header in number_headers:
        table.add_column(header, justify="right", no_wrap=True)
    return table


def _create_comparison_table(rows: list[Row], initial_rows: list[Row], initial_label: str) -> Table:
    from raystereo.evaluation.metrics import average_over_scenes
    from raystereo.trial_key import CURRICULUM, DONE

    groups: dict[tuple[str, str, int], list[Row]] = defaultdict(list)
    for row in rows:
        mode = row["injection"] if row["path"] == CURRICULUM else f"{row['injection']} ({row['path']})"
        groups[mode, row["light"], row["scenes"]].append(row)
    columns = list(_COMPARISON_HEADERS)
    table = _create_table(["mode", "light"], ["scenes", "seeds", *_COMPARISON_HEADERS.values()])
    for row in initial_rows:
        table.add_row(initial_label, row["light"], "", "", *_format_scores(row, columns))
    for (mode, light, scenes), group in groups.items():
        done = [row for row in group if row["status"] == DONE]
        seeds = "failed" if not done else str(len(done)) if done == group else f"{len(done)} of {len(group)}"
        table.add_row(mode, light, str(scenes), seeds, *_format_scores(average_over_scenes(done, columns), columns))
    return table


def print_comparison(console: Console, plan: Plan, rows: list[Row]) -> None:
    """Print a table for each variant: the model that the trials start from, then the trials."""
    from raystereo.study.tables import build_stage1_rows

    stage1_rows = [row for row in build_stage1_rows(plan) if row["test_set"] == "stage2"]
    for name, variant in plan.variants.items():
        if name:
            console.print(f"\nVariant {name}", style="bold")
        trial_rows, initial_rows = ([row for row in table if row["variant"] == name] for table in (rows, stage1_rows))
        console.print(
            _create_comparison_table(trial_rows, initial_rows, "before" if variant.origin.finetunes else "Stage 1")
        )
    console.print(
        "Means over seeds. EPE is in pixels. Missed glass is predicted over 10% too far,\n"
        "and a false obstacle over 10% too near. Reliance is the increase in glass EPE\n"
        "on unpolarized input.\n"
    )


def print_evaluation(console: Console, rows: list[Row], summary: Row) -> None:
    """Print the main metrics of each scene, then the mean of every metric. The output fits in 80 columns."""
    from raystereo.evaluation.metrics import REGIONS

    columns = [column for column in _SCENE_HEADERS if summary[column] is not None]
    scene_table = _create_table(["scene"], [_SCENE_HEADERS[column] for column in columns])
    for row in rows:
        scene_table.add_row(row["scene"], *_format_scores(row, columns))
    scene_table.add_section()
    scene_table.add_row("mean", *_format_scores(summary, columns), style="bold")
    region_table = _create_table(["mean over scenes"], list(_REGION_HEADERS.values()))
    for region in REGIONS:
        if summary[f"{region}_epe"] is not None:
            region_columns = [f"{region}_{metric}" for metric in _REGION_HEADERS]
            region_table.add_row(f"{region} pixels", *_format_scores(summary, region_columns))
    console.print(scene_table, region_table)
    for column, (label, explanation) in _SUMMARY_LABELS.items():
        if summary[column] is not None:
            console.print(f"{label:<16}{_format_score(column, summary[column]):>6} {explanation}")


def _print_paragraph(console: Console, title: str, text: str) -> None:
    console.print(title, style="bold")
    width = min(console.width, 110)
    console.print(textwrap.fill(text, width, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False))


def print_answer(console: Console, answer: dict[str, Any]) -> None:
    from raystereo.analysis.questions import list_questions

    if answer["search"]:
        _print_paragraph(console, "What did the search find?", answer["search"]["sentence"])
    else:
        _print_paragraph(console, "Recommendation", answer["recommendation"])
        for key, question in list_questions(answer).items():
            _print_paragraph(console, question, answer[key]["sentence"])
            for line in (*answer[key]["figures"], *answer[key]["notes"]):
                console.print(
                    textwrap.fill(
                        line,
                        min(console.width, 110),
                        initial_indent="    - ",
                        subsequent_indent=" " * 6,
                        break_on_hyphens=False,
                    )
                )
        for limitation in answer["limitations"]:
            console.print(f"Note: {limitation}")
    diverged = answer["diverged"]
    for trial in diverged[:MAX_LISTED_TRIALS]:
        console.print(f"Diverged: {trial['trial']} ({trial['reason']})", style="red")
    if len(diverged) > MAX_LISTED_TRIALS:
        console.print(f"The report lists {len(diverged) - MAX_LISTED_TRIALS} more.", style="red")
    excluded = answer["left_out"]
    for trial in excluded[:MAX_LISTED_TRIALS]:
        console.print(f"Excluded: {trial['trial']} ({trial['reason']})", style="red")
    if len(excluded) > MAX_LISTED_TRIALS:
        console.print(f"The report lists {len(excluded) - MAX_LISTED_TRIALS} more.", style="red")
    if undertrained := answer["off_the_curves"]:
        console.print(f"Not on the learning curves (less than one epoch): {format_count(len(undertrained), 'trial')}.")


def print_check_result(console: Console, result: CheckResult, page: StoragePath) -> None:
    from raystereo.data_check.summary import format_headline, format_statistics

    print_fields(console, format_statistics(result).items())
    for issue in (*result.notes, *result.faults):
        console.print(f"\n{'Fault' if issue.is_fault else 'Note'}: {issue.message}")
    console.print(f"\n{format_headline(result)}", style="bold")
    console.print(f"Report: {page}")
