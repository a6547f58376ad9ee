"""The dataset check and its result. Each scene is read once, and only its statistics are kept in memory."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from raystereo.cpu import count_scene_threads
from raystereo.data.dataset import Dataset, DatasetEntry
from raystereo.data_check import REVISION
from raystereo.data_check.downsampling import downsample_scene
from raystereo.data_check.duplicates import Fingerprint, compute_fingerprint, find_similar_pairs
from raystereo.data_check.issues import OVERLAP, Issue, find_duplicate_issues, find_quality_issues, find_scene_faults
from raystereo.data_check.overlap import find_overlaps_across_splits
from raystereo.data_check.scene_stats import SceneStats, compute_scene_stats
from raystereo.errors import DataError


@dataclass(frozen=True)
class CheckResult:
    source: str
    rig: str
    splits: dict[str, int]  # the scene count of each split
    issues: list[Issue]
    scenes: list[SceneStats]  # in the order of `Dataset.entries`

    @property
    def faults(self) -> list[Issue]:
        return [issue for issue in self.issues if issue.is_fault]

    @property
    def notes(self) -> list[Issue]:
        return [issue for issue in self.issues if not issue.is_fault]

    def as_dict(self) -> dict[str, Any]:
        """Return the content of check.json. Users depend on its keys, so they are independent of the field names."""
        return {
            "revision": REVISION,
            "fit": not self.faults,
            "source": self.source,
            "rig": self.rig,
            "splits": dict(self.splits),
            "findings": [
                {
                    "kind": issue.kind,
                    "is_fault": issue.is_fault,
                    "text": issue.text,
                    "scenes": issue.scenes,
                    "files": issue.files,
                }
                for issue in self.issues
            ],
            "scenes": [
                {
                    "name": stats.name,
                    "error": stats.error,
                    "verdict": stats.verdict,
                    "roles": stats.roles,
                    "amount": stats.fault_magnitude,
                    "could_be_glass": stats.could_be_glass,
                    "width": stats.width,
                    "labelled": stats.labelled_fraction,
                    "agreement": stats.agreement,
                    "glass_agreement": stats.glass_agreement,
                    "rows_off_px": stats.vertical_error_px,
                    "saturated": stats.saturated_fraction,
                    "glass_saturated": stats.glass_saturated_fraction,
                    "right_gain": stats.right_gain,
                    "glass": stats.glass_fraction,
                    "glass_cue": stats.glass_cue_fraction,
                    "other_cue": stats.other_cue_fraction,
                    "glass_cue_mean": stats.glass_cue_mean,
                }
                for stats in self.scenes
            ],
        }

    def raise_on_faults(self, hint: str = "") -> None:
        """Raise a `DataError` that lists the faults and ends with `hint`, if there are any faults."""
        if self.faults:
            lines = [f"{self.source} failed the data check.", *(fault.message for fault in self.faults), hint]
            raise DataError("\n".join(filter(None, lines)))


def _check_entry(entry: DatasetEntry, focal_px: float | None) -> tuple[SceneStats, Fingerprint | None]:
    try:
        scene = entry.read()
    except DataError as error:
        return SceneStats(entry.name, str(error)), None
    if not scene.valid_mask.any():
        files = ", ".join(str(path) for path in entry.files.values())
        return SceneStats(entry.name, f"{entry.name} has no valid pixel to score ({files})"), None
    downsampled = downsample_scene(scene, focal_px)
    return compute_scene_stats(scene, downsampled), compute_fingerprint(downsampled)


def _build_overlap_issue(
    entries: Sequence[DatasetEntry], pairs: list[tuple[int, int]], split_by_index: Mapping[int, str]
) -> Issue:
    indices = tuple(index for pair in pairs for index in pair)
    text = (
        f"{len(set(indices))} of {len(entries)} scenes overlap a scene in another split, which would inflate the "
        'scores. Put them in one capture or, if they are independent, set "capture": "scene" in rig.json.'
    )
    lines = tuple(" and ".join(f"{entries[index].name} ({split_by_index[index]})" for index in pair) for pair in pairs)
    return Issue(OVERLAP, True, text, indices, lines)


def check_dataset(
    dataset: Dataset,
    splits: Mapping[str, Sequence[int]] | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> CheckResult:
    """Check every scene of `dataset`, and search for duplicates within and across its splits.

    Args:
        dataset: The dataset to check.
        splits: Indices into `dataset.entries`, by split name. Default: one unnamed split of all scenes.
        progress: Called with the number of scenes checked and the total.
    """
    entries = dataset.entries
    results: list[tuple[SceneStats, Fingerprint | None]] = []
    with ThreadPoolExecutor(count_scene_threads()) as executor:
        for result in executor.map(partial(_check_entry, focal_px=dataset.rig.focal_px), entries):
            results.append(result)
            if progress:
                progress(len(results), len(entries))
    scenes = [stats for stats, _ in results]
    groups = splits or {"": range(len(entries))}
    similar_pairs = find_similar_pairs([fingerprint for _, fingerprint in results], list(groups.values()))
    split_by_index = {index: name for name, indices in groups.items() for index in indices}
    duplicate_pairs = {pair[:2] for pair in similar_pairs if pair.is_duplicate}
    overlaps = sorted(set(find_overlaps_across_splits(entries, split_by_index) if splits else ()) - duplicate_pairs)
    return CheckResult(
        str(dataset.source),
        dataset.rig.kind,
        {name: len(indices) for name, indices in (splits or {}).items()},
        [
            *find_scene_faults(dataset, scenes),
            *find_duplicate_issues(dataset, similar_pairs, split_by_index),
            *([_build_overlap_issue(entries, overlaps, split_by_index)] if overlaps else []),
            *find_quality_issues(dataset, scenes),
        ],
        scenes,
    )
