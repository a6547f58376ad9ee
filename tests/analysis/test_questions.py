"""Tests each decision rule of the analysis on one low-noise table."""

import json

import numpy as np
import pytest
from pytest import approx

from raystereo.analysis.questions import answer_questions
from raystereo.analysis.settings import AnswerSettings
from raystereo.analysis.trial_results import collect_trial_results, get_trial_key
from tests.support.planted import make_planted_rows, make_power_law, scale_errors

pytestmark = pytest.mark.filterwarnings("error")
FOUR_COUNTS = (100, 300, 1000, 3000)


def make_rows(seed_count=4, gains=None, **row_options):
    row_options = {"noise_std": 0.005, "modes": ["implicit", "aligned"]} | row_options
    return make_planted_rows(
        np.random.default_rng(0), seed_count, {"aligned": 0.5} if gains is None else gains, **row_options
    )


def compute_answer(rows, planned_keys=(), **settings):
    answer = answer_questions(collect_trial_results(rows, planned_keys), AnswerSettings(**settings))
    return json.loads(json.dumps(answer, allow_nan=False))


def join_text(section):
    return " ".join([section["sentence"], *section["figures"], *section["notes"]])


def get_aligned_curve(scenes_answer, light):
    (curve,) = (
        curve for curve in scenes_answer["curves"] if (curve["injection"], curve["light"]) == ("aligned", light)
    )
    return curve


def test_polarization_reports_gain_interval_and_run_count():
    polarization = compute_answer(make_rows())["polarization"]
    assert (polarization["verdict"], polarization["mode"], polarization["runs"]) == ("helps", "aligned", 24)
    assert polarization["gain"] == approx(0.5, abs=0.01)
    assert all(part in join_text(polarization) for part in ("by 50%", "95% interval", "24 runs", "4 seeds"))


def test_polarization_ignores_gain_from_extra_layers():
    answer = compute_answer(scale_errors(make_rows(gains={}), 0.5, injection="aligned"), cost_per_scene=2)
    assert (answer["polarization"]["verdict"], answer["injection"]["best"]) == ("no_gain", ["aligned"])
    assert "extra layers" in join_text(answer["injection"])
    assert (answer["scenes"]["recommended"], answer["scenes"]["price"]) == (0, 0)


def test_no_gain_headline_reports_a_significant_gain_below_min_gain():
    answer = compute_answer(make_rows(gains={"aligned": 0.04}))
    assert "Do not buy polarization for this task: polarization lowers glass error by only" in answer["recommendation"]
    assert "extra layers" not in join_text(answer["injection"])


@pytest.mark.parametrize(("largest_count_gain", "expected"), [(0.05, None), (0.093, "gain_at_one_count")])
def test_no_gain_needs_min_gain_ruled_out_at_a_largest_count_that_gains(largest_count_gain, expected):
    rows = make_rows(gains={}, modes=["aligned"], noise_std=0.01)
    rows = scale_errors(rows, 1 - largest_count_gain, light="polarized", scenes=6000)
    polarization = compute_answer(rows)["polarization"]
    assert polarization["modes"][0]["by_scenes"][-1]["gain"] < 0.1
    assert (polarization["verdict"] == "no_gain", polarization["reason"]) == (expected is None, expected)


@pytest.mark.parametrize("late_gain", [0.01, 0.2])
def test_no_gain_headline_reports_unconverged_training(late_gain):
    answer = compute_answer([row | {"late_gain": late_gain} for row in make_rows(gains={})])
    assert ("had not converged" in answer["recommendation"]) == (late_gain == 0.2)


def test_polarization_verdict_on_small_gain_depends_on_min_gain():
    rows = make_rows(gains={"aligned": 0.04})
    assert [compute_answer(rows, min_gain=min_gain)["polarization"]["verdict"] for min_gain in (0.1, 0.02)] == [
        "no_gain",
        "helps",
    ]


def test_polarization_is_undecided_if_one_scene_count_gains():
    rows = scale_errors(make_rows(gains={}), 0.82, injection="aligned", light="polarized", scenes=6000)
    polarization = compute_answer(rows)["polarization"]
    assert polarization["verdict"] == "undecided" and "at 6000 scenes" in polarization["sentence"]


def test_polarization_is_undecided_if_better_mode_has_no_control():
    rows = [row for row in make_rows() if (row["injection"], row["light"]) != ("aligned", "unpolarized")]
    polarization = compute_answer(rows)["polarization"]
    assert polarization["verdict"] == "undecided" and "aligned did better" in polarization["sentence"]


def test_polarization_reports_weak_control():
    rows = scale_errors(make_rows(gains={}), 2.0, injection="aligned", light="unpolarized")
    assert "best unpolarized mode, implicit, is not shown" in join_text(compute_answer(rows)["polarization"])


def test_polarization_reports_reliance():
    assert compute_answer([row | {"reliance": 3.0} for row in make_rows()])["polarization"]["reliance"] == 3


def test_polarization_falls_back_to_implicit_baseline_without_controls():
    polarization = compute_answer([row for row in make_rows() if row["light"] == "polarized"])["polarization"]
    assert (polarization["verdict"], polarization["baseline"], polarization["gain"]) == ("undecided", "implicit", None)
    assert polarization["against_implicit"]["gain"] == approx(0.5, abs=0.01)


def test_polarization_selects_mode_by_validation_error():
    rows = make_rows(gains={"aligned": 0.5, "implicit": 0.4})
    rows = [row | {"validation_epe": 1.0 if row["injection"] == "implicit" else 2.0} for row in rows]
    assert compute_answer(rows)["polarization"]["mode"] == "implicit"


def test_ranking_compares_modes_on_common_scene_counts():
    rows = make_rows(gains={"aligned": 0.1}, scene_counts=FOUR_COUNTS)
    rows = [row for row in rows if row["injection"] == "aligned" or row["scenes"] == 3000]
    assert compute_answer(rows)["injection"]["best"] == ["aligned"]


def test_answer_lists_excluded_trials_and_ignores_search_trials():
    missing_row, failed_row, *rows = make_rows()
    search_row = rows[0] | {"glass_epe": 0.001, "search_trial": 3}
    answer = compute_answer(
        [failed_row | {"status": "failed", "error": "out of memory"}, *rows, search_row], [get_trial_key(missing_row)]
    )
    assert answer["left_out"] == [
        {"trial": "implicit-1000-seed0", "reason": "missing"},
        {"trial": "implicit-3000-seed0", "reason": "failed: out of memory"},
    ]
    assert answer["polarization"] == compute_answer(rows)["polarization"]


def test_answer_is_undecided_without_finished_trials():
    answer = compute_answer([])
    assert (answer["polarization"]["verdict"], answer["injection"]["best"], answer["scenes"]["recommended"]) == (
        "undecided",
        [],
        None,
    )


def test_curriculum_compares_paths_on_error_and_polarization_gain():
    rows = (
        make_rows()
        + make_rows(gains={}, path="adapted", scene_counts=[3000])
        + make_rows(path="scratch", scene_counts=[3000])
    )
    curriculum = compute_answer([row | {"total_steps": 900} for row in rows])["curriculum"]
    curriculum_path, adapted_path, scratch_path = curriculum["paths"]
    assert (curriculum["verdict"], curriculum["mode"]) == ("better", "aligned")
    assert [path["polarization"]["gain"] for path in (curriculum_path, adapted_path, scratch_path)] == approx(
        [0.5, 0, 0.5], abs=0.02
    )
    assert (adapted_path["curriculum_lead"]["gain"], scratch_path["curriculum_lead"]["gain"]) == approx(
        (0.5, 0), abs=0.02
    )
    assert "gains more with it than with adapted." in join_text(curriculum) and "900 steps" in join_text(curriculum)


def test_curriculum_reports_better_alternative_path():
    curriculum = compute_answer(make_rows() + scale_errors(make_rows(path="scratch", scene_counts=[3000]), 0.5))[
        "curriculum"
    ]
    path_effect = curriculum["paths"][1]["curriculum_lead"]
    assert (curriculum["verdict"], path_effect["gain"]) == ("worse", approx(-1, abs=0.02))
    upper, lower = (1 - 1 / (1 - bound) for bound in path_effect["interval"])
    assert f"it is ahead of the curriculum by 50% (95% interval {lower:.0%} to {upper:.0%};" in join_text(curriculum)


@pytest.mark.parametrize(("gain", "noise_std"), [(0.02, 0.005), (0.1, 0.1), (0.5, 0.005)])
def test_scenes_compares_with_control_only_if_gain_is_significant(gain, noise_std):
    answer = compute_answer(make_rows(gains={"aligned": gain}, noise_std=noise_std))
    sentence, is_significant = join_text(answer["scenes"]), gain == 0.5
    assert (answer["polarization"]["verdict"] == "helps") == is_significant == ("fall short" in sentence)
    assert "ithout polarization" not in sentence


def test_scenes_reports_control_whose_band_reaches_target():
    rows = make_rows(noise_std=0.05)
    control = get_aligned_curve(compute_answer(rows)["scenes"], "unpolarized")
    error_within_band = (control["fitted"]["low"][-1] + control["fitted"]["error"][-1]) / 2
    assert "may do as well" in join_text(compute_answer(rows, target_epe=error_within_band)["scenes"])


def test_scenes_reports_floor_marginal_gain_price_and_unpolarized_equivalent():
    curve = make_power_law(1, 4, 0.5)
    scenes_answer = compute_answer(
        make_rows(gains={"aligned": 0.2}, scene_counts=FOUR_COUNTS, curve=curve),
        target_epe=0.8 * curve(700),
        cost_per_scene=2.5,
    )["scenes"]
    assert scenes_answer["recommended"] == approx(700, rel=0.06) and not scenes_answer["extrapolated"]
    assert scenes_answer["price"] == 2.5 * scenes_answer["recommended"]
    assert curve(scenes_answer["unpolarized_equivalent"]) == approx(0.8 * curve(700), rel=0.02)
    assert scenes_answer["steps"][-1]["gain_per_1000"] == approx((1 - curve(3000) / curve(1000)) / 2, abs=0.005)
    fitted = get_aligned_curve(scenes_answer, "polarized")
    assert fitted["floor"]["error"] == approx(0.8, rel=0.08)


@pytest.mark.parametrize(
    ("scene_counts", "target_epe", "recommended", "expected_text"),
    [
        (FOUR_COUNTS, 0.5 * make_power_law()(6000), approx(6000, rel=0.2), "extrapolates"),
        (FOUR_COUNTS, 0.3, None, "The curve's floor"),
        (FOUR_COUNTS[1:], 0.5 * make_power_law()(6000), None, "four counts"),
    ],
)
def test_scenes_handles_target_beyond_measured_counts(scene_counts, target_epe, recommended, expected_text):
    scenes_answer = compute_answer(make_rows(scene_counts=scene_counts), target_epe=target_epe)["scenes"]
    assert scenes_answer["recommended"] == recommended and expected_text in join_text(scenes_answer)
    assert scenes_answer["extrapolated"] == (recommended is not None)
    assert all((curve["floor"] is None) == (len(scene_counts) < 4) for curve in scenes_answer["curves"])


@pytest.mark.parametrize(
    ("late_gain", "expected_text"), [(0.01, "more do not help"), (0.2, "limited by training: "), (None, "unknown")]
)
def test_scenes_trusts_flat_curve_only_if_training_converged(late_gain, expected_text):
    scenes_answer = compute_answer([row | {"late_gain": late_gain} for row in make_rows(curve=make_power_law(2, 0))])[
        "scenes"
    ]
    assert scenes_answer["recommended"] == 1000 and expected_text in join_text(scenes_answer)
    assert ("do not help" in join_text(scenes_answer)) == (late_gain == 0.01)


def test_scenes_requires_two_seeds_and_one_full_epoch():
    assert compute_answer(make_rows(seed_count=1), target_epe=1.0)["scenes"]["recommended"] is None
    answer = compute_answer([row | {"epochs": 4000 / row["scenes"]} for row in make_rows()])
    assert len(answer["off_the_curves"]) == 16
    assert all(curve["measured"]["scenes"] == [1000, 3000] for curve in answer["scenes"]["curves"])


def test_answer_handles_random_subsets_of_rows():
    rng = np.random.default_rng(4)
    rows = (
        make_rows(2, noise_std=0.05)
        + make_rows(2, noise_std=0.05, path="adapted")
        + make_rows(2, noise_std=0.05, path="scratch")
    )
    for keep_probability in np.linspace(0.03, 0.9, 40):
        answer = compute_answer(
            [row for row in rows if rng.random() < keep_probability], target_epe=rng.choice([None, 0.7])
        )
        assert all(answer[question]["sentence"] for question in ("polarization", "injection", "curriculum", "scenes"))
        assert " by −" not in join_text(answer["injection"]) + join_text(answer["curriculum"])


@pytest.mark.parametrize(("sample_count", "expected"), [(6300, None), (60000, 1000)])
def test_flat_curve_recommends_a_count_only_after_two_epochs(sample_count, expected):
    rows = make_rows()
    errors = {(row["injection"], row["light"], row["seed"]): row for row in rows if row["scenes"] == 1000}
    flat_rows = [
        errors[row["injection"], row["light"], row["seed"]]
        | {"scenes": row["scenes"], "epochs": sample_count / row["scenes"]}
        for row in rows
    ]
    answer = compute_answer(flat_rows)["scenes"]
    assert answer["recommended"] == expected and ("too short" in answer["sentence"]) == (expected is None)
