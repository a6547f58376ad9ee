"""False positive rate, power and interval coverage of the analysis, over many tables with a planted effect."""

import math
from statistics import fmean

import numpy as np
import pytest

from raystereo.analysis.learning_curves import fit_learning_curve
from raystereo.analysis.polarization import answer_polarization
from raystereo.analysis.ranking import answer_injection
from raystereo.analysis.trial_results import collect_trial_results, get_trial_key
from raystereo.trial_key import Arm
from tests.support.planted import (
    compute_paired_error,
    generate_tables,
    generate_two_sided_answers,
    make_planted_rows,
    make_power_law,
    measure_advice_success_rate,
    measure_reference_noise,
    measure_too_few_scenes_rate,
    scale_errors,
)

parametrize_shared_fraction = pytest.mark.parametrize("shared_fraction", [0.2, 0.5, 0.8])
parametrize_correlation = pytest.mark.parametrize("is_correlated", [True, False])
ALIGNED = Arm("curriculum", "aligned", "polarized")


def generate_answers(table_count, seed_count, **row_options):
    return [answer_polarization(trials, 0.1) for trials in generate_tables(table_count, seed_count, **row_options)]


def compute_verdict_rate(answers, verdict):
    return fmean(answer["verdict"] == verdict for answer in answers)


def assert_coverage_and_width(answers, gain, oracle_standard_error):
    intervals = [answer["interval"] for answer in answers]
    assert fmean(lower <= gain <= upper for lower, upper in intervals) >= 0.9
    assert fmean(math.log((1 - lower) / (1 - upper)) for lower, upper in intervals) <= 2 * (
        2 * 1.96 * oracle_standard_error
    )


@parametrize_shared_fraction
@pytest.mark.parametrize("seed_count", [2, 3, 5])
def test_polarization_controls_error_rates_without_effect(seed_count, shared_fraction):
    answers = generate_answers(200, seed_count, shared_fraction=shared_fraction)
    assert compute_verdict_rate(answers, "helps") <= 0.05
    if seed_count == 5:
        assert compute_verdict_rate(answers, "no_gain") >= 0.7
    if seed_count > 2:
        assert_coverage_and_width(answers, 0, compute_paired_error(seed_count, shared_fraction))


@parametrize_shared_fraction
def test_polarization_detects_30_percent_gain_with_three_seeds(shared_fraction):
    answers = generate_answers(200, 3, gains={"aligned": 0.3}, shared_fraction=shared_fraction)
    assert fmean((answer["verdict"], answer["mode"]) == ("helps", "aligned") for answer in answers) >= 0.9
    assert_coverage_and_width(answers, 0.3, compute_paired_error(3, shared_fraction))


def test_polarization_rarely_rules_out_true_min_gain():
    assert compute_verdict_rate(generate_answers(200, 5, gains={"aligned": 0.1}), "no_gain") <= 0.05


def test_polarization_is_undecided_with_one_seed():
    answers = generate_answers(20, 1, gains={"aligned": 0.3})
    assert all(
        (answer["verdict"], answer["interval"], answer["more_seeds"]) == ("undecided", None, 2) for answer in answers
    )


@pytest.mark.parametrize("gain", [0, 0.05, 0.1])
def test_seed_advice_resolves_majority_of_undecided_verdicts(gain):
    assert measure_advice_success_rate(100, 3, gains={"aligned": gain}) >= 0.6


def test_polarization_is_unbiased_by_missing_trials():
    """Errors halve from the smallest count to the largest, and only control trials at large counts are dropped."""
    rng, answers = np.random.default_rng(2), []
    for _ in range(200):
        rows = make_planted_rows(rng, 4, curve=make_power_law(0.2, 8, 0.5))
        remaining_rows = [
            row for row in rows if not (row["light"] == "unpolarized" and row["scenes"] > 1000 and rng.random() < 0.4)
        ]
        answers.append(answer_polarization(collect_trial_results(remaining_rows, []), 0.1))
    assert compute_verdict_rate(answers, "helps") <= 0.05
    assert abs(fmean(mode["gain"] for answer in answers for mode in answer["modes"])) < 0.005


def test_polarization_interval_covers_test_scene_variance():
    """The effect of polarization varies by test scene, is the same for every seed, and is zero on average."""
    rng, covered = np.random.default_rng(3), []
    for _ in range(200):
        scene_factors, scene_errors = {"polarized": 1 + rng.uniform(-0.8, 0.8, 20), "unpolarized": np.ones(20)}, {}
        rows = make_planted_rows(rng, 5, scene_counts=[1000], noise_std=0.01, modes=["aligned"])
        for row in rows:
            errors = scene_errors[get_trial_key(row)] = row["glass_epe"] * scene_factors[row["light"]]
            row["glass_epe"] = errors.mean()
        trials = collect_trial_results(rows, [])
        trials.scene_errors["glass_epe"] = scene_errors
        lower, upper = answer_polarization(trials, 0.1)["interval"]
        covered.append(lower <= 0 <= upper)
    assert fmean(covered) >= 0.9


def test_ranking_ties_equal_modes_and_separates_better_modes():
    assert fmean(len(answer_injection(trials, True)["best"]) == 4 for trials in generate_tables(200, 3)) >= 0.95
    best_modes = [
        answer_injection(trials, True)["best"]
        for trials in generate_tables(100, 3, gains={"aligned": 0.3, "input": 0.3})
    ]
    assert fmean(set(modes) == {"aligned", "input"} for modes in best_modes) >= 0.9


@parametrize_shared_fraction
@pytest.mark.parametrize("curve_parameters", [(1, 2, 0.5), (0.2, 4, 0.3), (2, 3, 1.0), (0, 5, 0.25), (2, 0, 0.5)])
def test_learning_curve_band_covers_extrapolated_error(curve_parameters, shared_fraction):
    curve = make_power_law(*curve_parameters)
    tables = generate_tables(
        100, 3, scene_counts=(100, 300, 1000, 3000), curve=curve, shared_fraction=shared_fraction, modes=["aligned"]
    )
    bands = [fit_learning_curve(trials, ALIGNED).predict_errors([6000])[:, 0] for trials in tables]
    assert fmean(lower <= curve(6000) <= upper for lower, _, upper in bands) >= 0.9
    assert np.median([upper / lower for lower, _, upper in bands]) < 1.4


def compute_coverage(answers, gain, key="all_pixels"):
    return fmean(answer[key]["interval"][0] <= gain <= answer[key]["interval"][1] for answer in answers)


def test_reference_noise_is_larger_on_glass():
    assert np.sqrt(np.diag(measure_reference_noise())) == pytest.approx([0.099, 0.052], abs=0.001)


@parametrize_correlation
def test_two_sided_verdict_rarely_helps_without_effect(is_correlated):
    answers = generate_two_sided_answers(200, is_correlated=is_correlated)
    assert compute_verdict_rate(answers, "helps") <= 0.05
    assert all(compute_coverage(answers, 0, key) >= 0.9 for key in ("all_pixels", "glass_pixels", "other_pixels"))


@parametrize_correlation
def test_two_sided_verdict_rejects_gain_on_glass_with_loss_overall(is_correlated):
    answers = generate_two_sided_answers(
        100, glass_gain=0.3, all_gain=-0.05, is_correlated=is_correlated, modes=["aligned"]
    )
    assert compute_verdict_rate(answers, "undecided") == 1


def test_two_sided_verdict_detects_gain_off_glass():
    answers = generate_two_sided_answers(200, all_gain=0.15)
    assert fmean((answer["verdict"], answer["mode"]) == ("helps", "aligned") for answer in answers) >= 0.9
    assert compute_coverage(answers, 0.15) >= 0.9


@parametrize_correlation
def test_two_sided_verdict_never_rules_out_gain_on_rare_glass(is_correlated):
    answers = generate_two_sided_answers(100, glass_gain=0.5, glass_fraction=0.01, is_correlated=is_correlated)
    assert compute_verdict_rate(answers, "no_gain") == 0


@pytest.mark.parametrize("outlier_runs", [{"seed": 0}, {"seed": 0, "scenes": 3000}])
@pytest.mark.parametrize("light", ["polarized", "unpolarized"])
def test_two_sided_verdict_detects_gain_beside_outlier_of_other_mode(light, outlier_runs):
    outlier = {"injection": "input", "light": light} | outlier_runs
    answers = generate_two_sided_answers(100, outlier, glass_gain=0.3, all_gain=0.15)
    assert fmean((answer["verdict"], answer["mode"]) == ("helps", "aligned") for answer in answers) >= 0.9
    assert compute_coverage(answers, 0.15) >= 0.9


@pytest.mark.parametrize("noise_std", [0.05, 0.1, 0.15])
def test_recommended_count_is_rarely_too_small(noise_std):
    """The last step gains 11%, just above `min_gain`, which is the hardest case."""
    assert measure_too_few_scenes_rate(100, noise_std, make_power_law(0, 2, 0.106)) <= 0.1


@pytest.mark.parametrize("noise_std", [0.05, 0.15, 0.3])
def test_divergence_rule_rarely_fires_on_clean_noise(noise_std):
    assert fmean(bool(trials.diverged) for trials in generate_tables(300, 3, noise_std=noise_std)) <= 0.02


@pytest.mark.parametrize(("light", "gain"), [("polarized", 0.3), ("polarized", 0), ("unpolarized", 0)])
def test_mode_that_diverges_often_gets_no_verdict(light, gain):
    rng = np.random.default_rng(5)
    for _ in range(30):
        rows = make_planted_rows(rng, 5, {"aligned": gain}, noise_std=0.02, modes=["aligned"])
        for scene_count in (1000, 3000, 6000):
            rows = scale_errors(rows, 5, light=light, scenes=scene_count, seed=rng.integers(5))
        answer = answer_polarization(collect_trial_results(rows, []), 0.1)
        assert (answer["verdict"], answer["reason"]) == ("undecided", "unstable")
