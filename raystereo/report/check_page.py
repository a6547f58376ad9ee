"""Writes check.json and check.html, a self-contained page that needs no network access or JavaScript."""

from functools import partial

from raystereo.data.dataset import Dataset
from raystereo.data_check import issues
from raystereo.data_check.check import CheckResult
from raystereo.data_check.diagnosis import Verdict
from raystereo.data_check.issues import Issue
from raystereo.data_check.scene_stats import collect_stat
from raystereo.data_check.summary import format_headline, format_statistics
from raystereo.report.check_images import draw_left_views, draw_scene_tiles
from raystereo.report.templates import PAGE_PATTERN, write_page
from raystereo.storage.files import write_json
from raystereo.storage.outputs import OutputDirectory, list_recognized_files
from raystereo.storage.paths import StoragePath

RESULT_FILE, PAGE_FILE = "check.json", "check.html"
_FILE_PATTERNS = {RESULT_FILE: rb'\{\s*"revision": \d+,\s*"fit": (true|false),\s*"source": ', PAGE_FILE: PAGE_PATTERN}
_EXAMPLES_PER_ISSUE = 2  # scenes, or pairs of scenes
_MAX_LISTED_FILES = 200
_PAIRWISE_KINDS = (issues.DUPLICATES, issues.SIMILAR, issues.REPEATS, issues.OVERLAP)
# By SceneStats field: the title and the quantile of each consistent scene to show.
_EXAMPLE_QUANTILES = {
    "agreement": {"Median agreement": 0.5, "Lowest agreement": 0.0},
    "glass_cue_fraction": {"Strongest cue": 1.0, "Weakest cue": 0.0},
}

Examples = list[tuple[str, dict[str, bytes]]]  # (title, JPEG images by caption)


def _build_issue_examples(issue: Issue, dataset: Dataset) -> Examples:
    if issue.kind == issues.UNREADABLE:
        return []
    if issue.kind in _PAIRWISE_KINDS:
        scenes = [dataset.entries[index].read() for index in issue.scenes[: 2 * _EXAMPLES_PER_ISSUE]]
        return [("", draw_left_views(scenes))]
    include_photometry = not issue.is_fault or issue.kind == Verdict.MASK_INVERTED
    entries = [dataset.entries[index] for index in issue.scenes[:_EXAMPLES_PER_ISSUE]]
    return [(entry.name, draw_scene_tiles(entry.read(), dataset.rig.focal_px, include_photometry)) for entry in entries]


def _build_consistent_examples(result: CheckResult, dataset: Dataset) -> Examples:
    titles: dict[int, str] = {}
    for field, quantiles in _EXAMPLE_QUANTILES.items():
        values = collect_stat(result.scenes, field)
        consistent = (index for index in values if result.scenes[index].verdict == Verdict.CONSISTENT)
        ranked = sorted(consistent, key=values.__getitem__)
        for title, quantile in quantiles.items() if ranked else ():
            titles.setdefault(ranked[round(quantile * (len(ranked) - 1))], title)
    entries = dataset.entries
    return [
        (
            f"{title}: {entries[index].name}",
            draw_scene_tiles(entries[index].read(), dataset.rig.focal_px, include_photometry=True),
        )
        for index, title in titles.items()
    ]


def open_check_output(directory: StoragePath) -> OutputDirectory:
    """Raise `OutputError` unless both files may be written to `directory`."""
    output = OutputDirectory(directory, "check", partial(list_recognized_files, patterns=_FILE_PATTERNS))
    output.require_replaceable(_FILE_PATTERNS)
    return output


def write_check_report(result: CheckResult, dataset: Dataset, directory: StoragePath) -> None:
    """Write both files to `directory`. The scenes that the page shows are read again from `dataset`."""
    write_json(directory / RESULT_FILE, result.as_dict())
    write_page(
        directory / PAGE_FILE,
        "check.html.j2",
        source=result.source,
        headline=format_headline(result),
        statistics=format_statistics(result),
        issues=[(issue, _build_issue_examples(issue, dataset)) for issue in (*result.faults, *result.notes)],
        consistent_examples=_build_consistent_examples(result, dataset),
        max_listed_files=_MAX_LISTED_FILES,
    )
