"""Paired contrasts of log errors and their confidence intervals. The seed is the unit of replication."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from scipy.special import fdtrc, stdtrit

from raystereo.analysis.trial_results import BlockKey, TrialResults, build_trial_key
from raystereo.scene import Array
from raystereo.trial_key import Arm, TrialKey

ALPHA = 0.05
_POOLING_ALPHA = 0.001  # a variance that exceeds the rest of its family at this level is not pooled
_Key = TypeVar("_Key")
BlockWeights = dict[BlockKey, dict[TrialKey, float]]  # the contrast weight of each trial in each block


@dataclass(frozen=True)
class Contrast:
    """A weighted sum of log errors. Positive if the treatment has a lower error than the baseline."""

    seed_means: Array  # (seeds,): the contrast of each seed, averaged over scene counts
    scene_counts: list[int]
    run_count: int
    scene_variance: float = 0.0  # variance of the mean due to the sampling of test scenes
    test_scene_count: int = 0
    is_stable: bool = True  # False if it involves an arm that diverges often

    @property
    def gain(self) -> float:
        """The relative error reduction: 1 − treatment error / baseline error."""
        return _convert_to_gain(self.seed_means.mean())


@lru_cache(maxsize=256)
def compute_mean_weights(block_keys: tuple[BlockKey, ...]) -> tuple[list[int], Array, Array]:
    """Compute the linear maps of the least-squares fit `value = scene count effect + seed effect`.

    Returns:
        The sorted scene counts, and the matrices that map the values of `block_keys` to the mean of each scene count
        (counts, blocks) and to the mean of each seed (seeds, blocks).
    """
    scene_counts, seeds = (sorted({key[axis] for key in block_keys}) for axis in (0, 1))
    keys = np.array(block_keys, object)
    design = np.hstack([keys[:, :1] == np.array(scene_counts, object), keys[:, 1:] == np.array(seeds, object)])
    effects = np.linalg.pinv(design.astype(float), 1e-10)
    effects -= effects.mean(1, keepdims=True)
    count_effects, seed_effects = np.split(effects, [len(scene_counts)])
    grand_mean = 1 / len(block_keys)
    return (
        scene_counts,
        count_effects + seed_effects.mean(0) + grand_mean,
        seed_effects + count_effects.mean(0) + grand_mean,
    )


def fit_count_and_seed_effects(values: dict[BlockKey, float]) -> tuple[list[int], Array, Array, Array]:
    """Fit `value = scene count effect + seed effect` by least squares.

    Fitting both effects jointly keeps a missing scene count from biasing the mean of a seed.

    Returns:
        The sorted scene counts, the fitted mean of each scene count, the fitted mean of each seed, and the residuals.
    """
    scene_counts, count_weights, seed_weights = compute_mean_weights(tuple(values))
    observed = np.array(list(values.values()))
    count_means, seed_means = count_weights @ observed, seed_weights @ observed
    count_indices, seed_indices = (np.unique([key[axis] for key in values], return_inverse=True)[1] for axis in (0, 1))
    residuals = observed - count_means[count_indices] - seed_means[seed_indices] + seed_means.mean()
    return scene_counts, count_means, seed_means, residuals


def select_replicated_keys(keys: Sequence[BlockKey]) -> list[BlockKey]:
    """Drop the scene counts that have only one seed, since their count effect would absorb that seed's noise.

    If no scene count is replicated, return the keys of the last key's seed.
    """
    scene_counts = Counter(scene_count for scene_count, _ in keys)
    return [key for key in keys if scene_counts[key[0]] > 1] or [key for key in keys if key[1] == keys[-1][1]]


def _compute_contrast(trials: TrialResults, blocks: BlockWeights, metric: str) -> Contrast | None:
    """Use only the blocks in which every trial has `metric`. Return None if there is no such block."""
    values = {}
    for block_key, weights in blocks.items():
        terms = [(weight, trials.get_log_error(trial_key, metric)) for trial_key, weight in weights.items()]
        if all(log_error is not None for _, log_error in terms):
            values[block_key] = sum(weight * (log_error or 0.0) for weight, log_error in terms)
    if not values:
        return None
    block_keys = tuple(select_replicated_keys(list(values)))
    scene_counts, _, seed_weights = compute_mean_weights(block_keys)
    trial_weights = [term for block_key in block_keys for term in blocks[block_key].items()]
    contrast = Contrast(
        seed_weights @ np.array([values[block_key] for block_key in block_keys]),
        scene_counts,
        len(trial_weights),
        is_stable=not any(trial_key.arm in trials.unstable_arms for trial_key, _ in trial_weights),
    )
    # Scenes are paired within a test set. Different test sets are independent samples, so their variances add.
    weights_by_test_set = defaultdict(list)
    for trial_key, weight in trial_weights:
        weights_by_test_set[trials.get_test_set(trial_key, metric)].append((trial_key, weight / len(block_keys)))
    influences = [
        influence
        for terms in weights_by_test_set.values()
        if (influence := sum_scene_influences(trials, terms, metric)) is not None
    ]
    scene_variance = sum(float(influence.var(ddof=1)) / len(influence) for influence in influences)
    return replace(contrast, scene_variance=scene_variance, test_scene_count=min(map(len, influences), default=0))


def sum_scene_influences(
    trials: TrialResults, trial_weights: Sequence[tuple[TrialKey, float]], metric: str
) -> Array | None:
    """Return the influence of each test scene on a weighted sum of log errors, or None if a trial lacks it."""
    terms = []
    for trial_key, weight in trial_weights:
        influence = trials.compute_scene_influence(trial_key, metric)
        if influence is None:
            return None
        terms.append(weight * influence)
    return np.sum(terms, axis=0) if len(set(map(len, terms))) == 1 else None


def compute_weighted_contrast(
    trials: TrialResults, weights: dict[Arm, float], scene_count: int | None = None, metric: str | None = None
) -> Contrast | None:
    """Contrast the arms of `weights` over the blocks that all of them have. Return None if they share no block.

    `scene_count` restricts the contrast to that count. `metric` defaults to `trials.metric`.
    """
    block_keys = [key for key in trials.arms.get(next(iter(weights)), ()) if scene_count in (None, key[0])]
    blocks = {key: {build_trial_key(arm, *key): weight for arm, weight in weights.items()} for key in block_keys}
    return _compute_contrast(trials, blocks, metric or trials.metric)


def compute_paired_contrast(
    trials: TrialResults, baseline: Arm, treatment: Arm, scene_count: int | None = None, metric: str | None = None
) -> Contrast | None:
    """Compute log(`baseline` error / `treatment` error), paired by scene count and seed."""
    return compute_weighted_contrast(trials, {baseline: 1, treatment: -1}, scene_count, metric)


def compute_count_contrast(
    trials: TrialResults, arm: Arm, smaller_count: int, larger_count: int, metric: str | None = None
) -> Contrast | None:
    """Compute log(error at `smaller_count` scenes / error at `larger_count` scenes) of `arm`, paired by seed."""
    seeds = [seed for scene_count, seed in trials.arms[arm] if scene_count == larger_count]
    blocks = {
        (larger_count, seed): {
            build_trial_key(arm, smaller_count, seed): 1.0,
            build_trial_key(arm, larger_count, seed): -1.0,
        }
        for seed in seeds
    }
    return _compute_contrast(trials, blocks, metric or trials.metric)


def _convert_to_gain(log_ratio: float) -> float:
    return -math.expm1(-max(log_ratio, -50.0))


def combine_variances(seed_term: Any, seed_dof: Any, scene_term: Any, test_scene_count: Any) -> tuple[Any, Any]:
    """Return the standard error and the Welch-Satterthwaite degrees of freedom, for numbers or arrays."""
    seed_term = seed_term + 1e-24
    variance, scene_dof = seed_term + scene_term, np.maximum(test_scene_count - 1, 1)
    return np.sqrt(variance), variance**2 / (seed_term**2 / seed_dof + scene_term**2 / scene_dof)


@dataclass(frozen=True)
class Effect:
    """A contrast with its variance estimate. With one seed there is a point estimate but no confidence interval."""

    contrast: Contrast
    seed_variance: float
    degrees_of_freedom_per_seed: float  # contributed by each seed after the first
    family_size: int  # the number of comparisons that the Bonferroni correction covers

    @property
    def seed_count(self) -> int:
        return len(self.contrast.seed_means)

    @property
    def gain(self) -> float:
        return self.contrast.gain

    @property
    def sign(self) -> int:
        """1 or −1 if the Bonferroni interval lies above or below zero, otherwise 0."""
        lower, upper = self.compute_bonferroni_interval()
        return (lower > 0) - (upper < 0)

    @property
    def is_harmful(self) -> bool:
        """Whether the uncorrected 95% interval lies below zero."""
        return self.compute_interval(ALPHA / 2)[1] < 0

    def compute_interval(self, tail_probability: float, seed_count: int | None = None) -> tuple[float, float]:
        """Compute the Student-t interval of the gain, with `tail_probability` beyond each bound.

        With `seed_count`, project the interval to that many seeds at the same mean and variance.
        """
        seed_count, contrast = seed_count or self.seed_count, self.contrast
        if seed_count < 2:
            return -math.inf, 1.0
        standard_error, degrees_of_freedom = combine_variances(
            self.seed_variance / seed_count,
            self.degrees_of_freedom_per_seed * (seed_count - 1),
            contrast.scene_variance,
            contrast.test_scene_count,
        )
        half_width = float(stdtrit(degrees_of_freedom, 1 - tail_probability) * standard_error)
        mean = contrast.seed_means.mean()
        return _convert_to_gain(mean - half_width), _convert_to_gain(mean + half_width)

    def compute_bonferroni_interval(self, seed_count: int | None = None) -> tuple[float, float]:
        """Compute a 95% interval that holds simultaneously for all `family_size` comparisons."""
        return self.compute_interval(ALPHA / 2 / self.family_size, seed_count)

    def swap_arms(self) -> "Effect":
        """Return the effect with the baseline and the treatment exchanged."""
        return replace(self, contrast=replace(self.contrast, seed_means=-self.contrast.seed_means))

    def to_dict(self, bonferroni: bool = False) -> dict[str, Any]:
        """Serialize for answer.json, with the Bonferroni interval or the uncorrected 95% interval."""
        interval = self.compute_bonferroni_interval() if bonferroni else self.compute_interval(ALPHA / 2)
        return {
            "gain": self.gain,
            "interval": list(interval) if self.seed_count > 1 else None,
            "seeds": self.seed_count,
            "runs": self.contrast.run_count,
        }


def pool_variances(
    variances: Array, degrees_of_freedom: Array, is_stable: Array, independent_count: int | None
) -> tuple[Array, Array]:
    """Pool the seed variances of a family of contrasts. The arguments and results have one entry per contrast.

    A few seeds estimate the variance poorly, so each contrast uses the larger of its own and the pooled variance. A
    contrast that is not stable, or whose variance fails an F-test against the rest, stays out of the pool and uses only
    its own variance. `independent_count` is the number of linearly independent contrasts (None: all of them).

    Returns:
        The variance to use, and the degrees of freedom that each seed after the first contributes.
    """
    independent_fraction = min((independent_count or len(variances)) / max(len(variances), 1), 1.0)
    sums_of_squares = variances * degrees_of_freedom
    rest_dof = np.maximum(degrees_of_freedom[is_stable].sum() - degrees_of_freedom, 0)
    rest_variances = np.maximum(sums_of_squares[is_stable].sum() - sums_of_squares, 0) / np.maximum(rest_dof, 1)
    p_values = fdtrc(
        np.maximum(degrees_of_freedom, 1),
        np.maximum(independent_fraction * rest_dof, 1),
        variances / (rest_variances + 1e-24),
    )
    is_pooled = is_stable & ((p_values >= _POOLING_ALPHA) | (rest_dof == 0))
    pooled_dof = degrees_of_freedom[is_pooled].sum()
    pooled_variance = sums_of_squares[is_pooled].sum() / max(pooled_dof, 1)
    dof_per_seed = np.maximum(independent_fraction * pooled_dof / np.maximum(degrees_of_freedom, 1), 1)
    return np.maximum(variances, pooled_variance), np.where(is_pooled, dof_per_seed, 1)


def estimate_effects(
    contrasts: dict[_Key, Contrast | None], independent_count: int | None = None
) -> dict[_Key, Effect]:
    """Estimate the effects of a family of comparisons with `pool_variances`, skipping the contrasts that are None."""
    family = {key: contrast for key, contrast in contrasts.items() if contrast is not None}
    seed_means = [contrast.seed_means for contrast in family.values()]
    variances, dof_per_seed = pool_variances(
        np.array([means.var(ddof=1) if len(means) > 1 else 0.0 for means in seed_means]),
        np.array([len(means) - 1 for means in seed_means]),
        np.array([contrast.is_stable for contrast in family.values()], bool),
        independent_count,
    )
    return {
        key: Effect(contrast, float(variances[index]), float(dof_per_seed[index]), len(family))
        for index, (key, contrast) in enumerate(family.items())
    }


def estimate_effect(contrast: Contrast | None) -> Effect | None:
    """Estimate a single effect, without variance pooling or Bonferroni correction."""
    return estimate_effects({0: contrast}).get(0)
