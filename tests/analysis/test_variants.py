"""Studies with variants, and fine-tuning studies, on planted tables."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from raystereo.analysis.contrasts import compute_paired_contrast
from raystereo.analysis.pairwise import compute_pairwise_contrasts
from raystereo.analysis.questions import answer_questions, list_questions
from raystereo.analysis.settings import AnswerSettings
from raystereo.analysis.table_reader import read_table
from raystereo.analysis.trial_results import StartingModel, collect_trial_results
from raystereo.errors import DataError
from tests.support.planted import (
    make_planted_rows,
    make_two_sided_rows,
    measure_variant_rates,
    scale_errors,
    write_csv_table,
)


def make_rows(variant, factor=1.0, gain=0.0, seed_count=5, **columns):
    """One mode with 1% noise. `factor` scales all errors, and polarization lowers them by `gain`."""
    rng = np.random.default_rng(list(variant.encode()))
    rows = make_planted_rows(rng, seed_count, {"aligned": gain}, (100, 300), noise_std=0.01, modes=["aligned"])
    return [row | {"variant": variant} | columns for row in scale_errors(rows, factor)]


def answer_rows(rows, **fields):
    return answer_questions(replace(collect_trial_results(rows, []), **fields), AnswerSettings())


def test_equal_variants_are_rarely_called_best_or_said_to_gain():
    best_rate, _, helps_rate = measure_variant_rates(60, modes=["aligned"], scene_counts=[1000])
    assert best_rate <= 0.05 and helps_rate <= 0.05


def test_better_variant_is_called_best():
    assert measure_variant_rates(10, 0.2, modes=["aligned"], scene_counts=[1000])[1] >= 0.9


def test_variant_ranking_calls_a_tie_and_ranks_the_rest():
    answer = answer_rows(make_rows("a") + make_rows("b") + make_rows("c", 1.5))["variant"]
    assert (answer["verdict"], sorted(answer["best"])) == ("tie", ["a", "b"])
    assert {row["variant"]: row["rank"] for row in answer["ranking"]} == {"a": 1, "b": 1, "c": 3}
    assert answer["ranking"][2]["lead_of_first"]["gain"] == approx(1 / 3, abs=0.02)


def test_polarization_gain_uses_control_of_same_variant():
    answer = answer_rows(make_rows("a", 1, 0.3) + make_rows("b", 2))
    sections = {name: entry["polarization"] for name, entry in answer["by_variant"].items()}
    assert (sections["a"]["gain"], sections["b"]["gain"]) == approx((0.3, 0), abs=0.02)
    assert sections["a"]["runs"] == 20 and (answer["lead_variant"], answer["variant"]["best"]) == ("a", ["a"])
    assert answer["recommendation"].startswith(
        "Use polarization (variant a, mode aligned) and collect 300 scenes: it l"
    )
    assert answer["recommendation"].endswith("a gain is ruled out in variant b. Variant a is best.")


def test_control_of_another_variant_is_not_a_control():
    polarized = [row for row in make_rows("a") if row["light"] == "polarized"]
    answer = answer_rows(polarized + [row for row in make_rows("b", 2) if row["light"] == "unpolarized"])
    assert answer["polarization"]["reason"] == "no_control"
    assert answer["recommendation"].startswith("Variant a is best.")


def test_polarization_interval_widens_with_the_number_of_variants():
    rows = make_two_sided_rows(np.random.default_rng(0), seed_count=30, scene_counts=[1000], modes=["aligned"])
    widths = []
    for names in ("a", "abcd"):
        interval = answer_rows([row | {"variant": name} for name in names for row in rows])["polarization"]["interval"]
        widths.append(interval[1] - interval[0])
    assert widths[1] / widths[0] == approx(2.54 / 2.05, abs=0.02)  # t(116) at 0.025 / 4, over t(29) at 0.025


@pytest.mark.parametrize(("seed_count", "verdict"), [(5, "no_gain"), (1, "undecided")])
def test_no_gain_needs_every_variant(seed_count, verdict):
    answer = answer_rows(make_rows("a") + make_rows("b", 2, seed_count=seed_count))
    assert answer["polarization"]["verdict"] == verdict
    assert answer["scenes"]["recommended"] == (0 if verdict == "no_gain" else None)


def test_failed_variant_prevents_no_gain_and_is_not_ranked():
    answer = answer_rows(make_rows("a") + make_rows("b", 2) + make_rows("c", status="failed"))
    assert answer["polarization"]["verdict"] == "undecided"
    assert answer["variant"]["sentence"] == "Variant a is best of those that have finished."


def test_polarization_is_not_recommended_if_another_variant_does_better_without_it():
    answer = answer_rows(make_rows("narrow", 2, 0.3) + make_rows("wide"))
    assert answer["by_variant"]["narrow"]["polarization"]["verdict"] == "helps"
    assert (answer["polarization"]["reason"], answer["scenes"]["recommended"]) == ("better_variant", None)
    assert "variant wide does better without it" in answer["recommendation"]


def test_headline_names_variant_that_does_as_well_without_polarization():
    answer = answer_rows(make_rows("narrow", 1 / 0.7, 0.3) + make_rows("wide"))
    assert "variant wide may do as well without it" in answer["recommendation"]


def test_variants_of_different_scale_are_ranked_by_relative_depth_error():
    rows = make_rows("short", 0.5, scale="5 cm") + make_rows("long", scale="20 cm")
    assert "cannot be ranked without glass_abs_rel" in answer_rows(rows)["variant"]["sentence"]
    baselines = {"short": 5, "long": 20}
    answer = answer_rows([row | {"glass_abs_rel": row["glass_epe"] / baselines[row["variant"]]} for row in rows])
    assert (answer["variant"]["best"], answer["variant"]["metric"]) == (["long"], "glass_abs_rel")


def test_variant_that_loses_at_the_largest_count_is_not_called_best():
    rows = scale_errors(scale_errors(make_rows("a"), 0.5, scenes=100), 1.2, scenes=300) + make_rows("b")
    answer = answer_rows(rows)["variant"]
    assert (answer["verdict"], answer["best"]) == ("tie", ["a", "b"])


@pytest.mark.parametrize(
    ("rows", "sentence"),
    [
        (make_rows("a", seed_count=1) + make_rows("b", 2, seed_count=1), "One seed"),
        (make_rows("a") + [row | {"seed": row["seed"] + 5} for row in make_rows("b", 2)], "shares no seed"),
    ],
)
def test_variants_without_paired_seeds_are_not_ranked(rows, sentence):
    answer = answer_rows(rows)["variant"]
    assert sentence in answer["sentence"] and not answer["best"]


def test_training_check_uses_stage1_of_same_variant(tmp_path):
    rows = make_rows("a", gain=0.3, stage1_glass_epe=9) + make_rows("b", gain=0.3, stage1_glass_epe=1.6)
    answer = answer_questions(read_table(write_csv_table(tmp_path / "trials.csv", rows)), AnswerSettings())
    assert {name: entry["training"]["learnt_glass"] for name, entry in answer["by_variant"].items()} == {
        "a": True,
        "b": False,
    }


@pytest.mark.parametrize(("test_set", "expected_variance"), [("first", 0), ("second", 2 * 0.25 / 99)])
def test_test_scenes_are_paired_only_within_a_test_set(test_set, expected_variance):
    trials = collect_trial_results(make_rows("a", test_set="first") + make_rows("b", test_set=test_set), [])
    difficulties = np.tile([0.5, 1.5], 50)
    scene_errors = {key: row["glass_epe"] * difficulties for key, row in trials.runs.items()}
    trials, arms = replace(trials, scene_errors={"glass_epe": scene_errors}), list(trials.arms)[:2]
    assert [arm.variant for arm in arms] == ["a", "b"]
    assert compute_paired_contrast(trials, *arms).scene_variance == approx(expected_variance)
    assert compute_pairwise_contrasts(trials, arms, "glass_epe").scene_variances[0, 1] == approx(expected_variance)


@pytest.mark.parametrize(("factor", "verdict"), [(1.5, "better"), (0.7, "worse")])
@pytest.mark.parametrize("paths", [["adapted"], ["adapted", "curriculum"]])
def test_curriculum_is_compared_with_adapted_path_of_pretrained_variant(factor, verdict, paths):
    rows = make_rows("ours", gain=0.3) + [row for path in paths for row in make_rows("pretrained", factor, path=path)]
    note = "Stage 1 was not trained here."
    variants = {"pretrained": StartingModel(note, may_have_seen_glass=True), "ours": StartingModel()}
    answer = answer_rows(scale_errors(rows, 0.7, variant="pretrained", light="polarized"), variants=variants)
    assert answer["curriculum"]["verdict"] == verdict
    assert [path["name"] for path in answer["curriculum"]["paths"]] == ["curriculum", "adapted (variant pretrained)"]
    assert f"In variant pretrained: {note}" in answer["limitations"]


def test_finetuning_reports_scores_before_and_after_and_gives_no_verdict_on_polarization():
    answer = answer_rows(
        make_rows("", gain=0.5, ordinary_epe=0.6),
        variants={"": StartingModel(finetunes=True)},
        stage1_scores=[{"light": "unpolarized", "glass_epe": 9.0}, {"light": "polarized", "glass_epe": 4.0}],
        opaque_stage1_scores=[{"all_epe": 0.5}],
    )
    expected_error = 0.5 * (1 + 2 / 3**0.5)
    assert answer["finetuning"]["metrics"]["glass_epe"] == approx(
        {"before": 4, "after": expected_error, "gain": 1 - expected_error / 4}, rel=0.02
    )
    assert "from 0.50 px to 0.60 px (20% higher)" in answer["recommendation"]
    assert answer["polarization"]["reason"] == "finetuned" and "polarization" not in list_questions(answer)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (make_rows("a") + make_rows(""), "row 22: variant is empty"),
        (make_rows("small lamp") + make_rows("Small_lamp"), "one spelling"),
        (make_rows("a", scale=1)[:1] + make_rows("a", scale=2)[1:], "row 3: scale is '2'"),
    ],
)
def test_read_table_rejects_ambiguous_variants(tmp_path, rows, message):
    with pytest.raises(DataError, match=message):
        read_table(write_csv_table(tmp_path / "trials.csv", rows))
