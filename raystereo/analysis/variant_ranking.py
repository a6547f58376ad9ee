"""The `variant` section of answer.json: a ranking of the variants, each represented by its best arm."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from raystereo.analysis import effect_text
from raystereo.analysis.contrasts import compute_paired_contrast, estimate_effects
from raystereo.analysis.error_metrics import ERROR_METRICS
from raystereo.analysis.pairwise import compare_all_pairs, rank_arms, select_best_arm
from raystereo.analysis.training_check import check_training
from raystereo.analysis.trial_results import TrialResults
from raystereo.scene import POLARIZED
from raystereo.trial_key import Arm

BEST, TIE, UNDECIDED = "best", "tie", "undecided"


def _get_scale_free_metric(metric: str) -> str:
    return metric if ERROR_METRICS[metric].is_scale_free else f"{ERROR_METRICS[metric].region}_abs_rel"


def _list_values(trials: TrialResults, column: str) -> set[str]:
    return {row[column] for row in trials.runs.values() if row.get(column)}


def select_comparable_metric(trials: TrialResults) -> TrialResults | None:
    """Return `trials` with a primary endpoint on which its variants can be compared, or None if it has none.

    Half the baseline or half the image size halves every error in pixels, and improves nothing.
    """
    if len(_list_values(trials, "scale")) < 2:
        return trials
    metric = _get_scale_free_metric(trials.metric)
    is_available = all(metric in part.available_metrics for part in trials.by_variant.values() if part.runs)
    return replace(trials, metric=metric) if is_available else None


def format_variants(names: list[str]) -> str:
    """For example `variants a and b`. The label of a grid point has commas, so it is put in brackets in a list."""
    if len(names) == 1:
        return f"variant {names[0]}"
    return f"variants {effect_text.format_names([f'[{name}]' if ',' in name else name for name in names])}"


def _list_notes(trials: TrialResults, metric: str, undertrained_variants: list[str]) -> list[str]:
    """List what limits a ranking of `trials`. `metric` is the study's primary endpoint."""
    notes = []
    if trials.metric != metric:
        label = ERROR_METRICS[trials.metric].label
        notes.append(f"The variants' disparities differ in scale, so they are compared on {label}, not in pixels.")
    elif not _list_values(trials, "scale") and not ERROR_METRICS[metric].is_scale_free:
        notes.append(
            "This assumes equal baselines and image sizes. If they differ, add the columns scale and "
            f"{_get_scale_free_metric(metric)}."
        )
    if len(_list_values(trials, "test_set")) > 1:
        notes.append("The variants were tested on different scenes, so a lower error may mean easier scenes.")
    if len({row.get("checkpoint") for row in trials.stage1_scores}) > 1:
        notes.append("The variants start from different models, each trained once; the intervals omit that noise.")
    if undertrained_variants:
        notes.append(f"Not clearly better on glass than its Stage 1: {format_variants(undertrained_variants)}.")
    return notes


def _list_reversals(trials: TrialResults, best_arm: Arm, arms: list[Arm]) -> list[str]:
    """List the variants that clearly beat `best_arm` at the largest scene count that both have."""
    effects = estimate_effects(
        {
            arm.variant: compute_paired_contrast(trials, arm, best_arm, contrast.scene_counts[-1])
            for arm in arms
            if arm != best_arm and (contrast := compute_paired_contrast(trials, arm, best_arm))
        }
    )
    return [variant for variant, effect in effects.items() if effect.is_harmful]


def answer_variant(study: TrialResults) -> dict[str, Any]:
    """Rank the variants. A variant's rank is 1 plus the number of variants with a significantly lower error."""
    answer: dict[str, Any] = {"verdict": UNDECIDED, "metric": None, "scenes": None}
    answer |= {key: [] for key in ("best", "ranking", "figures", "notes")}
    candidates = {
        name: [arm for arm in part.arms if arm.light == POLARIZED] or list(part.arms)
        for name, part in study.by_variant.items()
        if part.runs
    }
    if unfinished := [name for name in study.variants if name not in candidates]:
        answer["notes"].append(f"Not ranked, for lack of a finished run: {format_variants(unfinished)}.")
    if len(candidates) < 2:
        return answer | {"sentence": "The variants cannot be ranked until two of them have a finished run."}
    if not (trials := select_comparable_metric(study)):
        metric = _get_scale_free_metric(study.metric)
        return answer | {"sentence": f"The variants differ in scale, so they cannot be ranked without {metric}."}

    arms = rank_arms(trials, [select_best_arm(study.by_variant[name], arms) for name, arms in candidates.items()])
    # The other arms add to the pooled variance. The best of several arms is partly luck, so each counts as a test.
    other_arms = [arm for variant_arms in candidates.values() for arm in variant_arms if arm not in arms]
    family_size = math.comb(len(arms), 2) * max(map(len, candidates.values()))
    is_better, estimate_gain = compare_all_pairs(trials, arms + other_arms, family_size)
    is_better, names = is_better[: len(arms), : len(arms)], np.array([arm.variant for arm in arms], object)
    is_tied = ~(is_better | is_better.T | np.eye(len(arms), dtype=bool))
    leads = {index: lead for index in range(len(arms)) if (lead := estimate_gain(0, index))}
    scene_count = max(set.intersection(*(set(trials.list_scene_counts(arm)) for arm in arms)), default=None)
    ranking: list[dict[str, Any]] = [
        {
            **arm._asdict(),
            "rank": 1 + int(is_better[:, index].sum()),
            "tied_with": names[is_tied[index]].tolist(),
            "error": trials.compute_mean(arm, trials.metric, scene_count),
            "lead_of_first": leads[index].to_dict() if index in leads else None,
        }
        for index, arm in enumerate(arms)
    ]
    undertrained = [name for name in candidates if check_training(study.by_variant[name]).has_failed]
    notes = answer["notes"] + _list_notes(trials, study.metric, undertrained)
    figures = [
        f"In {ERROR_METRICS[trials.metric].label}, {effect_text.format_comparison(names[0], names[index], lead)}."
        for index, lead in list(leads.items())[: effect_text.MAX_LISTED_NAMES]
    ]
    answer |= {"metric": trials.metric, "scenes": scene_count, "ranking": ranking, "figures": figures, "notes": notes}

    unbeaten_arms = [arm for arm, row in zip(arms, ranking, strict=True) if row["rank"] == 1]
    if len(undertrained) == len(arms):
        return answer | {"sentence": "No variant can be recommended until the models have learnt glass."}
    if unpaired := [arm.variant for index, arm in enumerate(arms) if index and index not in leads]:
        sentence = f"Variant {names[0]} shares no seed and scene count with {format_variants(unpaired)}."
        return answer | {"sentence": sentence}
    if all(lead.seed_count < 2 for lead in leads.values()):
        return answer | {"sentence": "One seed cannot rank the variants."}
    if unstable := [arm.variant for arm in arms if arm in trials.unstable_arms]:
        notes.append(f"Too many runs diverged in {format_variants(unstable)}.")
    best = [arm.variant for arm in unbeaten_arms]
    if len(best) == 1 and (reversals := _list_reversals(trials, unbeaten_arms[0], arms)):
        notes.append(f"Variant {best[0]} leads on average, but {format_variants(reversals)} at the largest count.")
        best += reversals
    if set(best) <= set(unstable):
        return answer | {"sentence": "No variant can be recommended, because the leading ones diverge often."}
    if len(best) > 1:
        notes.append("In a tie no difference is shown, but the intervals may allow one; more seeds narrow them.")
        return answer | {"verdict": TIE, "best": best, "sentence": f"It is a tie between {format_variants(best)}."}
    scope = " of those that have finished" if unfinished else ""
    return answer | {"verdict": BEST, "best": best, "sentence": f"Variant {best[0]} is best{scope}."}
