"""Tests each safeguard against a wrong verdict on one low-noise table."""

import json
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from raystereo import answer_from
from raystereo.analysis.questions import answer_questions
from raystereo.analysis.settings import AnswerSettings
from raystereo.analysis.trial_results import collect_trial_results
from raystereo.errors import DataError, SettingsError
from tests.support.planted import make_planted_rows, make_power_law, scale_errors, write_csv_table

pytestmark = pytest.mark.filterwarnings("error")


def make_rows(glass_gain=0.0, other_gain=0.0, glass_fraction=0.25, seed_count=4, **row_options):
    rng, row_options = np.random.default_rng(0), {"noise_std": 0.005, "modes": ["aligned"]} | row_options
    glass_rows, other_rows = (
        make_planted_rows(rng, seed_count, {"aligned": gain}, **row_options) for gain in (glass_gain, other_gain)
    )
    return [
        row
        | {"other_epe": other["glass_epe"]}
        | {"all_epe": glass_fraction * row["glass_epe"] + (1 - glass_fraction) * other["glass_epe"]}
        for row, other in zip(glass_rows, other_rows, strict=True)
    ]


def drop_columns(rows, *columns):
    return [{column: value for column, value in row.items() if column not in columns} for row in rows]


def compute_answer(rows, stage1_error=None, **settings):
    settings = AnswerSettings(**settings)
    trials = replace(collect_trial_results(rows, [], settings.metric), stage1_scores=[{"glass_epe": stage1_error}])
    return json.loads(json.dumps(answer_questions(trials, settings), allow_nan=False))


def get_outcome(answer):
    return answer["polarization"]["verdict"], answer["polarization"]["reason"]


def test_verdict_helps_if_control_invents_glass():
    answer = compute_answer(make_rows(-0.08, 0.2))
    assert get_outcome(answer) == ("helps", None) and "Note that glass error is" in answer["recommendation"]
    gains = [answer["polarization"][key]["gain"] for key in ("all_pixels", "glass_pixels", "other_pixels")]
    assert gains == approx([0.13, -0.08, 0.2], abs=0.01)


@pytest.mark.parametrize(("dropped_columns", "metric"), [((), "all_epe"), ((), "glass_epe"), (("all_epe",), "all_epe")])
def test_verdict_states_trade_off_between_glass_and_other_pixels(dropped_columns, metric):
    answer = compute_answer(drop_columns(make_rows(0.3, -0.3), *dropped_columns), metric=metric)
    assert get_outcome(answer) == ("undecided", "trade_off") and "trade-off" in answer["recommendation"]
    assert answer["scenes"]["recommended"] is None


@pytest.mark.parametrize(("noise_std", "verdict"), [(0.0005, "helps"), (0.02, "undecided")])
def test_verdict_reports_gain_on_rare_glass(noise_std, verdict):
    polarization = compute_answer(make_rows(0.5, glass_fraction=0.01, noise_std=noise_std))["polarization"]
    assert polarization["verdict"] == verdict and "glass error by " in polarization["sentence"]


def test_verdict_is_no_gain_only_if_glass_was_scored():
    assert get_outcome(compute_answer(make_rows())) == ("no_gain", None)
    answer = compute_answer(drop_columns(make_rows(), "glass_epe", "other_epe"))
    assert get_outcome(answer) == ("undecided", "no_glass_metric")


def test_verdict_is_undecided_if_other_path_gains():
    answer = compute_answer(make_rows() + make_rows(0.3, 0.3, path="scratch"))
    assert get_outcome(answer) == ("undecided", "gain_on_other_path")
    assert "scratch training path beats the curriculum" in answer["recommendation"]


def test_answer_falls_back_to_glass_epe_and_states_limitation():
    answer = compute_answer(drop_columns(make_rows(0.3), "all_epe", "other_epe"))
    assert (answer["metric"], get_outcome(answer)) == ("glass_epe", ("helps", None))
    assert "cannot see invented glass" in " ".join(answer["limitations"])


def test_answer_from_validates_requested_metric(tmp_path):
    table = write_csv_table(tmp_path / "trials.csv", make_rows(0, 0.3, scene_counts=[100]))
    assert get_outcome(answer_from(table, metric="glass_epe")) == ("no_gain", None)
    with pytest.raises(DataError, match="no values of all_d1"):
        answer_from(table, metric="all_d1")
    with pytest.raises(SettingsError, match="unknown value 'glass_iou'"):
        answer_from(table, metric="glass_iou")


@pytest.mark.parametrize(("control_rate", "verdict"), [(0.3, "helps"), (0.0, "no_gain")])
def test_verdict_accepts_rates_of_zero(control_rate, verdict):
    rows = [
        row | {"object_miss_rate": control_rate * row["glass_epe"] / 2 * (row["light"] == "unpolarized")}
        for row in make_rows()
    ]
    assert get_outcome(compute_answer(rows, metric="object_miss_rate")) == (verdict, None)


@pytest.mark.parametrize(("scene_count", "verdict"), [(6000, "undecided"), (1000, "helps")])
def test_recommendation_states_reversal(scene_count, verdict):
    answer = compute_answer(scale_errors(make_rows(0.4, 0.4), 2, light="polarized", scenes=scene_count))
    assert answer["polarization"]["verdict"] == verdict
    assert f"reverses at {scene_count} scenes" in answer["recommendation"]


@pytest.mark.parametrize("seed_count", [1, 3, 30])
@pytest.mark.parametrize("gain", [0, 0.05])
def test_answer_recommends_nothing_if_models_barely_beat_stage1(gain, seed_count):
    options = {"seed_count": seed_count, "curve": make_power_law(4.5, 0), "modes": ["aligned", "input"]}
    rows = make_rows(gain, gain, **options) + scale_errors(make_rows(path="scratch", **options), 0.94)
    answer = compute_answer(rows, stage1_error=5.0, min_gain=0.03)
    assert get_outcome(answer) == ("undecided", "undertrained") and "Train longer" in answer["recommendation"]
    assert (answer["polarization"]["mode"], answer["injection"]["best"]) == (None, [])
    assert (answer["curriculum"]["verdict"], answer["scenes"]["recommended"]) == ("undecided", None)


def test_verdict_helps_if_only_polarized_models_learn_glass():
    answer = compute_answer(make_rows(0.6, curve=make_power_law(5, 0)), stage1_error=5.0)
    assert get_outcome(answer) == ("helps", None) and answer["training"]["undertrained"] == ["aligned-unpolarized"]


@pytest.mark.parametrize("light", ["polarized", "unpolarized"])
def test_answer_names_and_excludes_diverged_run(light):
    answer = compute_answer(scale_errors(make_rows(0.3, 0.3), 10, light=light, scenes=1000, seed=0))
    (diverged,) = answer["diverged"]
    assert diverged["trial"].endswith("-1000-seed0") and diverged["excluded"]
    assert get_outcome(answer) == ("helps", None) and answer["polarization"]["gain"] == approx(0.3, abs=0.01)


@pytest.mark.parametrize("factor", [1.8, 5])
def test_outlier_does_not_widen_interval_of_other_mode(factor):
    rows = make_rows(0.15, 0.15, modes=["aligned", "input"])
    answer = compute_answer(scale_errors(rows, factor, injection="input", light="polarized", seed=0))
    assert answer["polarization"]["interval"] == approx([0.15, 0.15], abs=0.02)
    assert answer["injection"]["best"][0] == "aligned"


def test_identical_seeds_count_once():
    rows = [row | {"seed": seed} for row in make_rows(0.3, 0.3, seed_count=1) for seed in range(3)]
    answer = compute_answer(rows)
    assert (answer["polarization"]["verdict"], answer["polarization"]["interval"]) == ("undecided", None)
    assert {trial["reason"] for trial in answer["left_out"]} == {"identical to seed 0, so not a repeat"}


def test_scenes_recommends_upper_end_of_undecided_range():
    scenes = compute_answer(make_rows(0.6, 0.6, seed_count=3, noise_std=0.15, curve=make_power_law(2, 0)))["scenes"]
    assert 1000 == scenes["range"][0] < scenes["range"][1] == scenes["recommended"] and scenes["more_seeds"] > 0


def test_scenes_is_not_shrunk_by_outlier_at_larger_count():
    rows = make_rows(0.6, 0.6, noise_std=0.05, scene_counts=(100, 1000))
    answer = compute_answer(scale_errors(rows, 1.9, light="polarized", scenes=1000, seed=0))
    assert answer["scenes"]["recommended"] == 1000


def test_scenes_counts_gain_on_rare_glass():
    rows = [
        row | {"glass_epe": row["glass_epe"] * 1000 / row["scenes"]}
        for row in make_rows(0.3, 0.3, curve=make_power_law(2, 0))
    ]
    assert compute_answer(rows)["scenes"]["recommended"] == 6000


def test_target_epe_applies_to_glass_curve():
    rows = make_rows(0.5, 0.1, scene_counts=(100, 300, 1000, 3000))
    assert compute_answer(rows, target_epe=0.5 * make_power_law()(700))["scenes"]["recommended"] == approx(
        700, rel=0.06
    )


@pytest.mark.parametrize(("noise_std", "factor"), [(0.3, 1), (3, 1), (0.05, 1e90), (0.05, 1e-300)])
def test_report_emits_no_numpy_warning_on_extreme_two_seed_table(tmp_path, noise_std, factor):
    rows = scale_errors(make_rows(0.3, seed_count=2, noise_std=noise_std), factor, light="polarized", seed=0)
    json.dumps(answer_from(write_csv_table(tmp_path / "trials.csv", rows)), allow_nan=False)
