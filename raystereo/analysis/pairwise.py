"""All pairwise contrasts between arms, as matrices. The results equal those of `compute_paired_contrast`."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement

import numpy as np
from scipy.special import stdtr

from raystereo.analysis.contrasts import (
    ALPHA,
    Effect,
    combine_variances,
    compute_mean_weights,
    compute_paired_contrast,
    pool_variances,
    select_replicated_keys,
    sum_scene_influences,
)
from raystereo.analysis.trial_results import BlockKey, TrialResults, build_trial_key
from raystereo.scene import Array
from raystereo.trial_key import Arm


@dataclass(frozen=True)
class PairwiseContrasts:
    """Each field is (arms, arms). Entry [i, j] describes log(error of arm j / error of arm i)."""

    means: Array
    seed_variances: Array
    seed_counts: Array  # 0 on the diagonal, and where two arms share no block
    scene_variances: Array
    test_scene_counts: Array


def _compute_difference_variances(first: Array, second: Array) -> Array:
    """Return the sample variance of the difference of each row of `first` and each row of `second`."""
    first, second = first - first.mean(1, keepdims=True), second - second.mean(1, keepdims=True)
    sums_of_squares = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T
    return np.maximum(sums_of_squares, 0) / max(first.shape[1] - 1, 1)


def _compute_scene_variances(first: Array, second: Array, is_paired: bool) -> Array:
    """Return the variance of the difference between the mean of each row of `first` and of each row of `second`."""
    if is_paired:
        return _compute_difference_variances(first, second) / first.shape[1]
    return first.var(1, ddof=1)[:, None] / first.shape[1] + second.var(1, ddof=1) / second.shape[1]


def _stack_scene_influences(
    trials: TrialResults, arms: list[Arm], block_keys: tuple[BlockKey, ...], metric: str
) -> Array | None:
    """Return the (arms, test scenes) influences on each arm's mean log error, or None if a trial lacks them."""
    rows = []
    for arm in arms:
        row = sum_scene_influences(
            trials, [(build_trial_key(arm, *key), 1 / len(block_keys)) for key in block_keys], metric
        )
        if row is None:
            return None
        rows.append(row)
    return np.array(rows) if len(set(map(len, rows))) == 1 else None


def compute_pairwise_contrasts(trials: TrialResults, arms: list[Arm], metric: str) -> PairwiseContrasts:
    """Contrast every two of `arms` on the blocks that they share. Arms with the same blocks are computed together."""
    log_errors = [
        {
            key: log_error
            for key in trials.arms[arm]
            if (log_error := trials.get_log_error(build_trial_key(arm, *key), metric)) is not None
        }
        for arm in arms
    ]
    groups: dict[tuple[frozenset[BlockKey], Hashable], list[int]] = defaultdict(list)
    for index, (arm, arm_errors) in enumerate(zip(arms, log_errors, strict=True)):
        groups[frozenset(arm_errors), trials.get_test_set(trials.get_largest_trial(arm), metric)].append(index)

    @cache
    def stack_influences(indices: tuple[int, ...], block_keys: tuple[BlockKey, ...]) -> Array | None:
        return _stack_scene_influences(trials, [arms[index] for index in indices], block_keys, metric)

    means, seed_variances, seed_counts, scene_variances, test_scene_counts = np.zeros((5, len(arms), len(arms)))
    for first_group, second_group in combinations_with_replacement(groups, 2):
        (first_keys, first_test_set), (second_keys, second_test_set) = first_group, second_group
        if first_keys.isdisjoint(second_keys):
            continue
        block_keys = tuple(select_replicated_keys(sorted(first_keys & second_keys)))
        rows, columns = groups[first_group], groups[second_group]
        values = np.array([[log_errors[index][key] for key in block_keys] for index in rows + columns])
        first, second = np.split(values @ compute_mean_weights(block_keys)[2].T, [len(rows)])
        block, mirrored_block = np.ix_(rows, columns), np.ix_(columns, rows)
        means[block] = second.mean(1) - first.mean(1)[:, None]
        seed_variances[block], seed_counts[block] = _compute_difference_variances(first, second), first.shape[1]
        influences = [stack_influences(tuple(indices), block_keys) for indices in (rows, columns)]
        if influences[0] is not None and influences[1] is not None:
            test_scene_counts[block] = min(influences[0].shape[1], influences[1].shape[1])
            scene_variances[block] = _compute_scene_variances(
                influences[0], influences[1], first_test_set == second_test_set
            )
        means[mirrored_block] = -means[block].T
        for matrix in (seed_variances, seed_counts, scene_variances, test_scene_counts):
            matrix[mirrored_block] = matrix[block].T
    np.fill_diagonal(seed_counts, 0)
    return PairwiseContrasts(means, seed_variances, seed_counts, scene_variances, test_scene_counts)


def compare_all_pairs(
    trials: TrialResults, arms: list[Arm], family_size: int | None = None
) -> tuple[Array, Callable[[int, int], Effect | None]]:
    """Test every pair of `arms`, with a Bonferroni correction for `family_size` comparisons (default: all pairs).

    Returns:
        An (arms, arms) matrix that is True where the row's arm has a significantly lower error than the column's, and
        a function that returns the gain of the arm at one index over that at another, or None if they share no block.
    """
    contrasts = compute_pairwise_contrasts(trials, arms, trials.metric)
    pairs = rows, columns = np.nonzero(np.triu(contrasts.seed_counts))
    is_better = np.zeros((len(arms), len(arms)), bool)
    if not len(rows):
        return is_better, lambda *_: None
    means, seed_counts, comparison_count = (
        contrasts.means[pairs],
        contrasts.seed_counts[pairs],
        family_size or len(rows),
    )
    is_stable = np.array([arm not in trials.unstable_arms for arm in arms])
    variances, dof_per_seed = pool_variances(
        contrasts.seed_variances[pairs], seed_counts - 1, is_stable[rows] & is_stable[columns], len(arms) - 1
    )
    standard_errors, degrees_of_freedom = combine_variances(
        variances / seed_counts,
        dof_per_seed * np.maximum(seed_counts - 1, 1),
        contrasts.scene_variances[pairs],
        contrasts.test_scene_counts[pairs],
    )
    p_values = 2 * stdtr(degrees_of_freedom, -np.abs(means) / standard_errors)
    is_significant = (seed_counts > 1) & (p_values < ALPHA / comparison_count)
    is_better[rows, columns], is_better[columns, rows] = is_significant & (means > 0), is_significant & (means < 0)
    pair_indices = np.full(is_better.shape, -1)
    pair_indices[rows, columns] = pair_indices[columns, rows] = np.arange(len(rows))

    def estimate_gain(treatment: int, baseline: int) -> Effect | None:
        index = pair_indices[treatment, baseline]
        if index < 0 or not (contrast := compute_paired_contrast(trials, arms[baseline], arms[treatment])):
            return None
        return Effect(contrast, float(variances[index]), float(dof_per_seed[index]), comparison_count)

    return is_better, estimate_gain


def rank_arms(trials: TrialResults, arms: list[Arm], metric: str | None = None) -> list[Arm]:
    """Sort `arms` best first by their mean pairwise contrast."""
    if len(arms) < 2:
        return arms
    contrasts = compute_pairwise_contrasts(trials, arms, metric or trials.metric)
    mean_contrasts = contrasts.means.sum(1) / (1 + (contrasts.seed_counts > 0).sum(1))
    return [arms[index] for index in np.argsort(-mean_contrasts.round(12), kind="stable")]


def select_best_arm(trials: TrialResults, arms: list[Arm]) -> Arm:
    """Select by `validation_epe` if every arm has it, otherwise by `trials.metric`. Stable arms take precedence."""
    arms = [arm for arm in arms if arm not in trials.unstable_arms] or arms
    has_validation = all(trials.compute_mean(arm, "validation_epe") for arm in arms)
    return rank_arms(trials, arms, "validation_epe" if has_validation else None)[0]
