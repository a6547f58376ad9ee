"""Finds the runs that are not valid replicates: copies of another seed, and runs that diverged."""

import math
from collections import Counter, defaultdict
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

import numpy as np

from raystereo.analysis.error_metrics import ALL_EPE, ERROR_METRICS, GLASS_EPE
from raystereo.evaluation.metrics import Row
from raystereo.trial_key import Arm, TrialKey

MIN_DIVERGENCE_RATIO = 2.0  # of a run's error to that of its replicates
MIN_DIVERGENCE_SIGMAS = 6.0  # in robust standard deviations of the log error between replicates
MAX_DIVERGED_FRACTION = 0.15  # of an arm's runs; an arm with more is unstable

_MEDIAN_DIFFERENCE_SIGMAS = 0.6745 * math.sqrt(2)  # the median absolute difference of two normal samples
_MAX_PAIRED_REPLICATES = 30


class Divergence(NamedTuple):
    metric: str
    error: float
    typical_error: float  # the lower median of the other seeds


def find_duplicate_runs(runs: dict[TrialKey, Row]) -> dict[TrialKey, int]:
    """Map each run of a seed that repeats a lower seed of its arm to that seed.

    A seed repeats another if all of its errors are equal at every scene count. Zeros and saturated rates are ignored,
    and one equal value counts only if all seeds of the arm have it, since rounding makes such ties by chance.
    """
    errors: dict[Arm, dict[int, list[tuple[int, str, float]]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(runs):
        errors[key.arm][key.seed] += [
            (key.scenes, column, value)
            for column, metric in ERROR_METRICS.items()
            if (value := runs[key].get(column)) and (column.endswith("_epe") or value * metric.display_scale != 100)
        ]
    original_seeds = {}
    for arm, errors_by_seed in errors.items():
        first_seeds: dict[tuple[tuple[int, str, float], ...], int] = {}
        is_constant = len(set(map(tuple, errors_by_seed.values()))) == 1
        for seed, values in sorted(errors_by_seed.items()):
            first_seed = first_seeds.setdefault(tuple(values), seed)
            if first_seed != seed and len(values) >= (1 if is_constant else 2):
                original_seeds[arm, seed] = first_seed
    return {key: original_seeds[key.arm, key.seed] for key in runs if (key.arm, key.seed) in original_seeds}


def _find_outliers(runs: dict[TrialKey, Row], metric: str) -> dict[TrialKey, Divergence]:
    groups: dict[tuple[Arm, int], list[tuple[float, TrialKey]]] = defaultdict(list)
    for key, row in runs.items():
        if row.get(metric):
            groups[key.arm, key.scenes].append((row[metric], key))
    differences: list[float] = []
    for group in groups.values():
        log_errors = np.log([error for error, _ in group])
        if len(group) > _MAX_PAIRED_REPLICATES:
            differences += [abs(first - second) for first, second in pairwise(log_errors)]
        else:
            differences += np.abs(log_errors[:, None] - log_errors)[np.triu_indices(len(group), 1)].tolist()
    if not differences:
        return {}
    sigma = median_low(differences) / _MEDIAN_DIFFERENCE_SIGMAS
    threshold = max(math.log(MIN_DIVERGENCE_RATIO), MIN_DIVERGENCE_SIGMAS * sigma)
    outliers = {}
    for group in groups.values():
        group.sort()
        median_index = max(len(group) - 2, 0) // 2  # of the other seeds, for each run above it
        typical_error = group[median_index][0]
        for error, key in group[median_index + 1 :]:
            if math.log(error) - math.log(typical_error) > threshold:
                outliers[key] = Divergence(metric, error, typical_error)
    return outliers


def find_diverged_runs(runs: dict[TrialKey, Row], metric: str) -> dict[TrialKey, Divergence]:
    """Find the runs whose all-pixel or glass EPE is grossly above that of the other seeds of their arm and count.

    The rule is the same for both lights. `metric` is screened only if the runs have neither EPE, because a rate near
    zero varies severalfold by chance.
    """
    columns = [column for column in (GLASS_EPE, ALL_EPE) if any(row.get(column) for row in runs.values())]
    return {key: outlier for column in columns or [metric] for key, outlier in _find_outliers(runs, column).items()}


def find_unstable_arms(runs: dict[TrialKey, Row], diverged: dict[TrialKey, Divergence]) -> frozenset[Arm]:
    """Find the arms that diverge so often that excluding those runs would misrepresent them."""
    run_counts = Counter(key.arm for key in runs)
    diverged_counts = Counter(key.arm for key in diverged)
    return frozenset(arm for arm, count in diverged_counts.items() if count > MAX_DIVERGED_FRACTION * run_counts[arm])
