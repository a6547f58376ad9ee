"""The `injection` section of answer.json: a ranking of the injection modes."""

from itertools import combinations
from typing import Any

import numpy as np

from raystereo.analysis import effect_text
from raystereo.analysis.pairwise import compare_all_pairs, rank_arms
from raystereo.analysis.training_check import check_training
from raystereo.analysis.trial_results import TrialResults
from raystereo.scene import POLARIZED


def answer_injection(trials: TrialResults, has_polarization_gain: bool) -> dict[str, Any]:
    """Rank the polarized modes. A mode's rank is 1 plus the number of modes with a significantly lower error."""
    arms = rank_arms(trials, trials.list_arms(POLARIZED))
    is_better, estimate_gain = compare_all_pairs(trials, arms)
    modes = np.array([arm.injection for arm in arms], object)
    is_tied = ~(is_better | is_better.T | np.eye(len(arms), dtype=bool))
    ranking: list[dict[str, Any]] = [
        {
            "injection": arm.injection,
            "rank": 1 + int(is_better[:, index].sum()),
            "tied_with": modes[is_tied[index]].tolist(),
            "lead_of_first": (lead := estimate_gain(0, index)) and lead.to_dict(),
        }
        for index, arm in enumerate(arms)
    ]
    answer: dict[str, Any] = {"best": [], "ranking": ranking, "figures": [], "notes": []}
    effects = ((pair, effect) for pair in combinations(range(len(arms)), 2) if (effect := estimate_gain(*pair)))
    if not (top_pair := next(effects, None)):
        return answer | {"sentence": "Not tested: it takes two modes at the same scenes and seed."}

    (first, second), top_effect = top_pair
    answer["figures"].append(f"{effect_text.format_comparison(modes[first], modes[second], top_effect)}.")
    training = check_training(trials)
    if training.has_failed:
        return answer | {"sentence": "No mode can be recommended until the models have learnt glass."}
    unstable_modes = [arm.injection for arm in arms if arm in trials.unstable_arms]
    best_modes = [
        arm.injection
        for arm, row in zip(arms, ranking, strict=True)
        if row["rank"] == 1 and arm not in trials.unstable_arms and arm not in training.undertrained_arms
    ]
    if not best_modes:
        sentence = "No mode can be recommended, because the leading ones diverge often or have not learnt glass."
    elif top_effect.seed_count < 2:
        sentence = "One seed cannot rank the modes."
    elif len(best_modes) == 1:
        sentence = f"Use {best_modes[0]}."
    else:
        sentence = f"It is a tie between {effect_text.format_names(best_modes)}."
    if worse_modes := [row["injection"] for row in ranking if row["rank"] > 1]:
        answer["figures"].append(f"Clearly behind: {effect_text.format_names(worse_modes)}.")
        if not has_polarization_gain:
            answer["notes"].append("Polarization is not shown to help, so this may only rank the modes' extra layers.")
    if unstable_modes:
        answer["notes"].append(f"Not recommended, for diverging often: {effect_text.format_names(unstable_modes)}.")
    return answer | {"sentence": sentence, "best": best_modes}
