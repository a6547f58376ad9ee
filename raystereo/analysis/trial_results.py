"""The input of the analysis: the usable trials, grouped by arm, and the excluded trials."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from raystereo.analysis.error_metrics import ALL_EPE, ERROR_METRICS
from raystereo.analysis.screening import Divergence, find_diverged_runs, find_duplicate_runs, find_unstable_arms
from raystereo.evaluation.metrics import Row
from raystereo.scene import POLARIZED, UNPOLARIZED, Array
from raystereo.trial_key import CURRICULUM, DONE, FAILED, Arm, TrialKey

BlockKey = tuple[int, int]  # (scene count, seed); trials of different arms are paired within a block

_ZERO_FLOOR_FRACTION = 0.05  # of the mean of a column that contains 0


def get_trial_key(row: Row) -> TrialKey:
    return TrialKey(**{column: row[column] for column in TrialKey._fields if row.get(column) is not None})


def build_trial_key(arm: Arm, scene_count: int, seed: int) -> TrialKey:
    return TrialKey(arm.path, arm.injection, arm.light, scene_count, seed, arm.variant)


class StartingModel(NamedTuple):
    """The model that a variant's trials start from."""

    note: str | None = None  # a sentence on a model that the study did not train
    may_have_seen_glass: bool = False
    finetunes: bool = False  # it is a Stage 2 model
    limitations: tuple[str, ...] = ()  # sentences on how the trials trained it


@dataclass(frozen=True)
class TrialResults:
    """`main_path`, `main_arms`, `list_arms` and `get_stage1_error` assume one variant: see `by_variant`."""

    runs: dict[TrialKey, Row]  # the finished trials that have `metric`
    excluded: dict[TrialKey, str] = field(default_factory=dict)  # the reason for each exclusion
    metric: str = ALL_EPE  # the primary endpoint
    diverged: dict[TrialKey, Divergence] = field(default_factory=dict)  # in `runs` only if their arm is unstable
    unstable_arms: frozenset[Arm] = frozenset()
    # By metric: each trial's error per test scene, in a common order.
    scene_errors: dict[str, dict[TrialKey, Array]] = field(default_factory=dict)
    stage1_scores: list[Row] = field(default_factory=list)  # on the trials' test scenes, one row per light
    opaque_stage1_scores: list[Row] = field(default_factory=list)  # on Stage 1's own test scenes
    variants: dict[str, StartingModel] = field(default_factory=dict)  # by name; "" in a study without variants

    @cached_property
    def by_variant(self) -> dict[str, "TrialResults"]:
        """The results of each variant alone, including a variant that has no finished run."""
        parts = {
            name: replace(
                self,
                runs={},
                excluded={},
                diverged={},
                stage1_scores=[row for row in self.stage1_scores if row.get("variant", "") == name],
                opaque_stage1_scores=[row for row in self.opaque_stage1_scores if row.get("variant", "") == name],
                variants={name: start},
            )
            for name, start in (self.variants or {"": StartingModel()}).items()
        }
        for attribute in ("runs", "excluded", "diverged"):
            for trial_key, value in getattr(self, attribute).items():
                getattr(parts[trial_key.variant], attribute)[trial_key] = value
        return parts

    @property
    def finetunes(self) -> bool:
        return any(start.finetunes for start in self.variants.values())

    @cached_property
    def available_metrics(self) -> list[str]:
        return list_available_metrics(list(self.runs.values()))

    @cached_property
    def glass_metric(self) -> str | None:
        """The column that scores glass alone: `glass_epe` if the runs have it."""
        return next((name for name in self.available_metrics if ERROR_METRICS[name].region == "glass"), None)

    @cached_property
    def _log_floors(self) -> dict[str, float]:
        floors = {}
        for metric in self.available_metrics:
            values = [row[metric] for row in self.runs.values() if row.get(metric) is not None]
            floors[metric] = 0.0 if all(values) else _ZERO_FLOOR_FRACTION * fmean(values)
        return floors

    def get_log_error(self, trial_key: TrialKey, metric: str) -> float | None:
        """Return the log of a run's `metric`, or None if it has none.

        In a column that contains 0, values are raised to a twentieth of the column's mean.
        """
        value = self.runs.get(trial_key, {}).get(metric)
        return None if value is None else math.log(max(value, self._log_floors.get(metric, 0.0), 1e-12))

    def compute_scene_influence(self, trial_key: TrialKey, metric: str) -> Array | None:
        """Return the influence (delta method) of each test scene on a run's log error, or None if it is unknown."""
        errors = self.scene_errors.get(metric, {}).get(trial_key)
        if errors is None or len(errors) < 2:
            return None
        return errors / max(float(errors.mean()), self._log_floors.get(metric, 0.0), 1e-12)

    def get_test_set(self, trial_key: TrialKey, metric: str) -> tuple[str | None, int]:
        """Return a key that is equal for two runs only if their values of `metric` can be paired by test scene."""
        return self.runs[trial_key].get("test_set"), len(self.scene_errors.get(metric, {}).get(trial_key, ()))

    def get_stage1_error(self, metric: str) -> float | None:
        """Return Stage 1's `metric` on the trials' test scenes, under their main light."""
        return self.stage1_scores[0].get(metric) if self.stage1_scores else None

    @cached_property
    def arms(self) -> dict[Arm, dict[BlockKey, Row]]:
        """The runs of each arm, keyed by scene count and seed."""
        grouped: dict[Arm, dict[BlockKey, Row]] = defaultdict(dict)
        for trial_key in sorted(self.runs):
            grouped[trial_key.arm][trial_key.scenes, trial_key.seed] = self.runs[trial_key]
        return dict(grouped)

    @cached_property
    def main_path(self) -> str:
        """The training path on which injection modes are compared: `curriculum` if present, otherwise the first."""
        paths = [arm.path for arm in self.arms]
        return CURRICULUM if CURRICULUM in paths or not paths else paths[0]

    @property
    def main_arms(self) -> list[Arm]:
        """The polarized arms of `main_path`, or its unpolarized arms if it has no polarized ones."""
        return self.list_arms(POLARIZED) or self.list_arms(UNPOLARIZED)

    def list_arms(self, light: str) -> list[Arm]:
        """List the arms of `main_path` under `light`, one per injection mode."""
        return [arm for arm in self.arms if (arm.path, arm.light) == (self.main_path, light)]

    def list_scene_counts(self, arm: Arm) -> list[int]:
        return sorted({scene_count for scene_count, _ in self.arms.get(arm, ())})

    def get_largest_trial(self, arm: Arm) -> TrialKey:
        """Return the trial of `arm` with the largest scene count and, among those, the lowest seed."""
        return build_trial_key(arm, *max(self.arms[arm], key=lambda block_key: (block_key[0], -block_key[1])))

    def compute_mean(self, arm: Arm, column: str, scene_count: int | None = None) -> float | None:
        """Average `column` over the runs of `arm`, optionally at one `scene_count`. None if no run has a value."""
        rows = (row for (scenes, _), row in self.arms.get(arm, {}).items() if scene_count in (None, scenes))
        values = [row[column] for row in rows if row.get(column) is not None]
        return fmean(values) if values else None

    def select_trials(self, trial_keys: Iterable[TrialKey]) -> "TrialResults":
        return replace(self, runs={trial_key: self.runs[trial_key] for trial_key in trial_keys})


def list_available_metrics(rows: list[Row]) -> list[str]:
    return [metric for metric in ERROR_METRICS if any(row.get(metric) is not None for row in rows)]


def collect_trial_results(rows: list[Row], planned_keys: Iterable[TrialKey], metric: str = ALL_EPE) -> TrialResults:
    """Partition `rows` into usable runs, diverged runs and excluded trials.

    A key of `planned_keys` without a row is excluded as missing. Hyperparameter search trials are ignored unless they
    failed. If no finished trial has `metric`, the first of `ERROR_METRICS` that one has replaces it.
    """
    available_metrics = list_available_metrics([row for row in rows if row["status"] == DONE])
    if available_metrics and metric not in available_metrics:
        metric = available_metrics[0]
    runs, excluded = {}, dict.fromkeys(planned_keys, "missing")
    variants = dict.fromkeys((key.variant for key in (*excluded, *map(get_trial_key, rows))), StartingModel())
    for row in rows:
        trial_key = get_trial_key(row)
        excluded.pop(trial_key, None)
        if row.get("search_trial") is not None and row["status"] != FAILED:
            continue
        if row["status"] != DONE:
            excluded[trial_key] = row["status"] + (f": {row['error']}" if row.get("error") else "")
        elif row.get(metric) is None:
            excluded[trial_key] = f"has no {metric}"
        else:
            runs[trial_key] = row
    for trial_key, seed in find_duplicate_runs(runs).items():
        excluded[trial_key] = f"identical to seed {seed}, so not a repeat"
        del runs[trial_key]
    diverged = find_diverged_runs(runs, metric)
    unstable_arms = find_unstable_arms(runs, diverged)
    runs = {key: row for key, row in runs.items() if key not in diverged or key.arm in unstable_arms}
    return TrialResults(runs, excluded, metric, diverged, unstable_arms, variants=variants)
