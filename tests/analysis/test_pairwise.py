import numpy as np
from pytest import approx

from raystereo.analysis.contrasts import compute_paired_contrast
from raystereo.analysis.pairwise import compute_pairwise_contrasts
from raystereo.analysis.trial_results import collect_trial_results
from tests.support.planted import make_planted_rows


def test_pairwise_contrasts_match_single_contrasts_with_missing_trials():
    rng = np.random.default_rng(0)
    rows = [row for row in make_planted_rows(rng, 3, modes=list("abcdefgh")) if rng.random() < 0.75]
    trials = collect_trial_results(rows, [])
    trials.scene_errors["glass_epe"] = {trial_key: rng.uniform(1, 2, 10) for trial_key in trials.runs}
    arms = list(trials.arms)
    contrasts = compute_pairwise_contrasts(trials, arms, "glass_epe")
    for pair in np.ndindex(len(arms), len(arms)):
        expected = compute_paired_contrast(trials, arms[pair[1]], arms[pair[0]]) if pair[0] != pair[1] else None
        assert contrasts.seed_counts[pair] == (len(expected.seed_means) if expected else 0)
        if expected:
            sum_of_squares = contrasts.seed_variances[pair] * (contrasts.seed_counts[pair] - 1)
            assert (contrasts.means[pair], sum_of_squares, contrasts.scene_variances[pair]) == approx(
                (
                    expected.seed_means.mean(),
                    expected.seed_means.var() * len(expected.seed_means),
                    expected.scene_variance,
                )
            )
