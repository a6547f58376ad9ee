"""The `curriculum` section of answer.json: the curriculum compared with the other training paths."""

from typing import Any

from raystereo.analysis import effect_text
from raystereo.analysis.contrasts import (
    compute_paired_contrast,
    compute_weighted_contrast,
    estimate_effect,
    estimate_effects,
)
from raystereo.analysis.error_metrics import ERROR_METRICS
from raystereo.analysis.mode_effects import get_control_arm
from raystereo.analysis.pairwise import select_best_arm
from raystereo.analysis.training_check import check_training
from raystereo.analysis.trial_results import StartingModel, TrialResults
from raystereo.formatting import format_list
from raystereo.scene import POLARIZED
from raystereo.trial_key import CURRICULUM, PATHS, Arm


def _compute_mean_steps(trials: TrialResults, arm: Arm) -> int | None:
    steps = trials.compute_mean(arm, "total_steps") or trials.compute_mean(arm, "steps")
    return round(steps) if steps else None


def _list_alternative_arms(trials: TrialResults, arm: Arm) -> list[Arm]:
    """List the arms of the same mode and light on another path that share at least one block with `arm`."""
    variants = dict.fromkeys((arm.variant, *trials.variants))
    others = (arm._replace(path=path, variant=variant) for variant in variants for path in PATHS if path != arm.path)
    return [other for other in others if compute_paired_contrast(trials, other, arm)]


def answer_curriculum(trials: TrialResults) -> dict[str, Any]:
    """Compare the paths on final error and on polarization gain, for the best mode that ran on the most paths.

    Only one variant of `trials` may have the curriculum path. The paths of the others are named with their variant.
    """
    alternatives = {
        arm: _list_alternative_arms(trials, arm)
        for arm in trials.arms
        if (arm.path, arm.light) == (CURRICULUM, POLARIZED)
    }
    max_alternatives = max(map(len, alternatives.values()), default=0)
    if not max_alternatives:
        sentence = "Not tested: add space.path=[curriculum,adapted,scratch]."
        return {
            "verdict": "not_tested",
            "sentence": sentence,
            "mode": None,
            "metric": trials.metric,
            "best_path": None,
            "paths": [],
            "figures": [],
            "notes": [],
        }
    curriculum_arm = select_best_arm(
        trials, [arm for arm, others in alternatives.items() if len(others) == max_alternatives]
    )
    path_effects = estimate_effects(
        {other: compute_paired_contrast(trials, other, curriculum_arm) for other in alternatives[curriculum_arm]}
    )
    # Difference in differences: the polarization gain on the curriculum minus that on the other path.
    interactions = estimate_effects(
        {
            other: compute_weighted_contrast(
                trials, {get_control_arm(curriculum_arm): 1, curriculum_arm: -1, get_control_arm(other): -1, other: 1}
            )
            for other in path_effects
        }
    )
    common_counts = set.intersection(*(set(effect.contrast.scene_counts) for effect in path_effects.values()))
    scene_count = max(common_counts, default=None)

    metric = ERROR_METRICS[trials.metric]
    names = {
        arm: arm.path + ("" if arm.variant == curriculum_arm.variant else f" (variant {arm.variant})")
        for arm in (curriculum_arm, *path_effects)
    }
    paths, figures = [], []
    for arm in (curriculum_arm, *path_effects):
        polarization_effect = estimate_effect(compute_paired_contrast(trials, get_control_arm(arm), arm, scene_count))
        steps = _compute_mean_steps(trials, arm)
        error = trials.compute_mean(arm, trials.metric, scene_count)
        paths.append(
            {
                "path": arm.path,
                "variant": arm.variant,
                "name": names[arm],
                "steps": steps,
                "scenes": scene_count,
                "error": error,
                "polarization": polarization_effect.to_dict() if polarization_effect else None,
                "curriculum_lead": path_effects[arm].to_dict() if arm in path_effects else None,
                "curriculum_extra_gain": interactions[arm].to_dict() if arm in interactions else None,
            }
        )
        text = f"{names[arm][0].upper()}{names[arm][1:]} ({f'{steps} steps' if steps else 'steps not stated'}) ends at "
        text += metric.format_value(error)
        if arm in path_effects:
            text += f"; {effect_text.format_comparison('the curriculum', 'it', path_effects[arm])}"
        if polarization_effect:
            text += f"; polarization gains {effect_text.format_gain(polarization_effect.to_dict())} on it"
        figures.append(f"{text}.")

    # A path wins only if its models have learnt glass, and paths that diverge often get no verdict.
    undertrained_arms = {arm for part in trials.by_variant.values() for arm in check_training(part).undertrained_arms}
    if curriculum_arm not in undertrained_arms:  # another variant's Stage 1 may have left little to learn
        undertrained_arms = {arm for arm in undertrained_arms if arm.variant == curriculum_arm.variant}
    stable_effects = {arm: effect for arm, effect in path_effects.items() if effect.contrast.is_stable}
    better_arms = [arm for arm, effect in stable_effects.items() if effect.sign < 0 and arm not in undertrained_arms]
    worse_paths = [names[arm] for arm, effect in stable_effects.items() if effect.sign > 0]
    is_undertrained = {curriculum_arm, *path_effects} <= undertrained_arms
    best_path, notes = None, []
    if is_undertrained:
        verdict, sentence = "undecided", "No path can be recommended until the models have learnt glass."
    elif better_arms:
        best_arm = min(better_arms, key=lambda arm: path_effects[arm].gain)
        change = effect_text.format_change(path_effects[best_arm].swap_arms().to_dict())
        verdict, best_path = "worse", best_arm.path
        sentence = f"It does harm: on the {best_path} path, {metric.label} ends {change}."
        if best_arm.variant != curriculum_arm.variant:
            sentence = f"It is beaten: with {names[best_arm]}, {metric.label} ends {change}."
    elif worse_paths and curriculum_arm not in undertrained_arms:
        verdict, best_path = "better", CURRICULUM
        sentence = f"Yes: it ends with a lower error than {format_list(worse_paths)}."
    else:
        verdict, sentence = "undecided", "No difference in the final error is shown."
    lower_gain_paths = [names[arm] for arm, effect in interactions.items() if effect.sign > 0]
    if lower_gain_paths and not is_undertrained:
        notes.append(f"Polarization gains more with it than with {format_list(lower_gain_paths)}.")
    if trials.variants.get(curriculum_arm.variant, StartingModel()).may_have_seen_glass:
        verdict, best_path = "undecided", None
        sentence = "Undecided: Stage 1 may have seen glass, so no path tests the curriculum."
    if any(arm.variant != curriculum_arm.variant for arm in path_effects):
        notes.append("The variants differ in more than the path, so this compares whole recipes.")
    if len({path["steps"] for path in paths}) > 1:
        notes.append("The paths trained for unequal steps, which may be the whole cause.")
    scope = f"For {curriculum_arm.injection}" + (f" at {scene_count} scenes" if scene_count else "")
    return {
        "verdict": verdict,
        "sentence": sentence,
        "mode": curriculum_arm.injection,
        "metric": trials.metric,
        "best_path": best_path,
        "paths": paths,
        "figures": [f"{scope}: {figures[0]}", *figures[1:]],
        "notes": notes,
    }
