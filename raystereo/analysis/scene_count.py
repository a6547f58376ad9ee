"""The `scenes` section of answer.json: the recommended number of training scenes."""

from itertools import combinations, pairwise
from typing import Any, NamedTuple

from raystereo.analysis import effect_text
from raystereo.analysis.contrasts import ALPHA, Effect, compute_count_contrast, estimate_effects
from raystereo.analysis.error_metrics import GLASS_EPE
from raystereo.analysis.learning_curves import LearningCurve, fit_learning_curve, select_curve_trials
from raystereo.analysis.mode_effects import compute_upper_bound, get_control_arm, is_clear_gain
from raystereo.analysis.pairwise import select_best_arm
from raystereo.analysis.polarization import HELPS, MAX_SEED_COUNT, NO_GAIN, UNDECIDED, UNDERTRAINED
from raystereo.analysis.settings import AnswerSettings
from raystereo.analysis.trial_results import TrialResults
from raystereo.formatting import format_count, format_percent
from raystereo.scene import POLARIZED
from raystereo.trial_key import Arm

CONVERGENCE_THRESHOLD = 0.05  # a `late_gain` at or above this means that training has not converged
_MIN_EPOCHS_FOR_PLATEAU = 2.0  # at the largest count; shorter trials have a flat curve whatever the scenes are worth


def _compute_marginal_gains(
    trials: TrialResults, arm: Arm, curve: LearningCurve, cost_per_scene: float | None
) -> list[dict[str, Any]]:
    """Compute the gain and the price of going from each measured scene count to the next."""
    effects = estimate_effects(
        {pair: compute_count_contrast(trials, arm, *pair) for pair in pairwise(curve.scene_counts)}
    )
    errors = dict(zip(curve.scene_counts, curve.errors, strict=True))
    return [
        {
            "from": smaller_count,
            "to": larger_count,
            **effect.to_dict(),
            "gain_per_1000": effect.gain * 1000 / (larger_count - smaller_count),
            "pixels_per_1000": errors[smaller_count] * effect.gain * 1000 / (larger_count - smaller_count),
            "price": cost_per_scene and cost_per_scene * (larger_count - smaller_count),
        }
        for (smaller_count, larger_count), effect in effects.items()
    ]


class _Estimate(NamedTuple):
    scene_count: int | None
    text: str  # a clause
    scene_range: list[int | None] | None = None  # the counts between which the trials cannot decide
    note: str | None = None
    more_seeds: int | None = None


def _estimate_count_effects(trials: TrialResults, arm: Arm, metric: str) -> dict[tuple[int, int], Effect]:
    scene_counts = trials.list_scene_counts(arm)
    return estimate_effects(
        {pair: compute_count_contrast(trials, arm, *pair, metric) for pair in combinations(scene_counts, 2)},
        independent_count=len(scene_counts) - 1,
    )


def _estimate_sufficient_count(
    trials: TrialResults, arm: Arm, min_gain: float, limited_by_training: bool | None
) -> _Estimate:
    """Find the smallest scene count over which a gain of `min_gain` is ruled out for every larger count.

    The range starts at the smallest count that no larger one is shown to beat by `min_gain`. A clear gain on glass
    also counts as beating it, since the primary endpoint dilutes rare glass.
    """
    scene_counts = trials.list_scene_counts(arm)
    effects = _estimate_count_effects(trials, arm, trials.metric)
    beaten_counts = {
        smaller_count
        for (smaller_count, _), effect in effects.items()
        if effect.gain >= min_gain and effect.compute_interval(ALPHA / 2)[0] > 0
    }
    if trials.glass_metric and trials.glass_metric != trials.metric:
        glass_effects = _estimate_count_effects(trials, arm, trials.glass_metric)
        beaten_counts |= {pair[0] for pair, effect in glass_effects.items() if is_clear_gain(effect, min_gain)}
    candidates = [count for count in scene_counts if count not in beaten_counts]

    def is_sufficient(count: int, seed_count: int | None = None) -> bool:
        pairs = ((count, larger_count) for larger_count in scene_counts if larger_count > count)
        return all(pair in effects and compute_upper_bound(effects[pair], seed_count) < min_gain for pair in pairs)

    lower_count, count = candidates[0], next(filter(is_sufficient, candidates))
    gain_text = format_percent(min_gain)
    if lower_count < count:
        open_effects = [effect for pair, effect in effects.items() if pair[0] == lower_count]
        current_count = min((effect.seed_count for effect in open_effects), default=1)
        settling_counts = (
            seed_count
            for seed_count in range(current_count + 1, MAX_SEED_COUNT + 1)
            if is_sufficient(lower_count, seed_count)
            or any(e.gain >= min_gain and e.compute_interval(ALPHA / 2, seed_count)[0] > 0 for e in open_effects)
        )
        more_seeds = next((total - current_count for total in settling_counts), None) if current_count > 1 else None
        remedy = f"about {format_count(more_seeds, 'more seed')}" if more_seeds else "more seeds and test scenes"
        note = (
            f"A gain of {gain_text} beyond {lower_count} scenes is neither shown nor ruled out; "
            f"{remedy} would settle it."
        )
        text = f"{count} scenes, the upper end of a range from {lower_count}"
        return _Estimate(count, text, [lower_count, count], note, more_seeds)
    if count == scene_counts[-1]:
        text = f"{count} scenes, the most that were tried, and the error was still falling"
    elif limited_by_training is False:
        text = f"{count} scenes; more do not help"
    else:
        text = f"{count} scenes; more gained under {gain_text} with this much training"
    return _Estimate(count, text, [count, count])


def _estimate_count_for_target(curve: LearningCurve | None, target_epe: float) -> _Estimate:
    """Find the scene count at which `curve`, fitted to glass EPE, reaches `target_epe`."""
    target_text = f"the target of {target_epe:g} px on glass"
    if curve is None:
        return _Estimate(None, f"{target_text} cannot be assessed without {GLASS_EPE}")
    lower_count, scene_count, upper_count = curve.estimate_required_scenes(target_epe)
    floor = curve.estimate_floor()
    if scene_count is None and floor and floor[0] > target_epe:
        note = f"The curve's floor is {floor[1]:.2f} px (95% interval {floor[0]:.2f} to {floor[2]:.2f})."
        return _Estimate(None, f"{target_text} is out of reach", note=note)
    if scene_count is None:
        reason = (
            "the curve is not trusted" if curve.can_extrapolate else "it takes four counts and two seeds to extrapolate"
        )
        text = f"{target_text} is out of reach up to {curve.max_scene_count} scenes"
        return _Estimate(None, text, note=f"Beyond that, {reason}.")
    text = f"{scene_count} scenes reach {target_text}"
    if scene_count > curve.scene_counts[-1]:
        text += f"; this extrapolates beyond the {curve.scene_counts[-1]} measured"
    if not curve.has_band:
        return _Estimate(scene_count, text)
    note = f"The 95% interval is {lower_count} to {upper_count or f'over {curve.max_scene_count}'} scenes."
    return _Estimate(scene_count, text, [lower_count, upper_count], note)


def _format_convergence_note(limited_by_training: bool | None, late_gain: float | None) -> str:
    if limited_by_training is None or late_gain is None:
        return "Whether the curve is limited by training is unknown."
    if not limited_by_training:
        return ""
    return (
        f"The curve is limited by training: its second half still gained {format_percent(late_gain)} at the largest"
        " count, so with more steps more scenes may pay."
    )


def _estimate_unpolarized_equivalent(
    control_curve: LearningCurve | None, target_error: float
) -> tuple[int | None, str]:
    """Return the scene count at which `control_curve` reaches `target_error`, if any, and a sentence on it."""
    if control_curve is None:
        return None, ""
    lower_count, scene_count, _ = control_curve.estimate_required_scenes(target_error)
    if scene_count is None and lower_count:
        return None, f"Without polarization, as few as {lower_count} scenes may do as well."
    if scene_count is None:
        noun = "extrapolated curve" if control_curve.can_extrapolate else "curve"
        return None, f"By the control's {noun}, even {control_curve.max_scene_count} unpolarized scenes fall short."
    if scene_count == control_curve.scene_counts[0]:
        qualifier = "at most"
    else:
        qualifier = "by extrapolation" if scene_count > control_curve.scene_counts[-1] else "about"
    return scene_count, f"To do as well without polarization takes {qualifier} {scene_count} scenes."


def answer_scenes(trials: TrialResults, polarization: dict[str, Any], settings: AnswerSettings) -> dict[str, Any]:
    """Recommend a scene count. `polarization` is the result of `answer_polarization`.

    `recommended` is 0 if no scenes are worth collecting, and None if the trials support no recommendation.
    """
    trials, target_epe, cost_per_scene = select_curve_trials(trials), settings.target_epe, settings.cost_per_scene
    curves = {arm: curve for arm in trials.arms if (curve := fit_learning_curve(trials, arm))}
    answer: dict[str, Any] = {
        **dict.fromkeys(("mode", "recommended", "range", "more_seeds", "price")),
        **dict.fromkeys(("limited_by_training", "unpolarized_equivalent")),
        **{key: [] for key in ("figures", "notes", "steps", "target_curves")},
        "extrapolated": False,
        "curves": [arm._asdict() | arm_curve.to_dict() for arm, arm_curve in curves.items()],
    }
    verdict, stage1_error = polarization["verdict"], trials.get_stage1_error(GLASS_EPE)
    no_scenes = {"recommended": 0, "price": cost_per_scene and 0.0}
    # These conclusions take precedence over the curve.
    conclusion: dict[str, Any] = {}
    if target_epe and stage1_error and stage1_error <= target_epe:
        conclusion = no_scenes | {"sentence": f"None: Stage 1 already reaches {stage1_error:.2f} px on glass."}
    elif polarization["reason"] == UNDERTRAINED:
        return answer | {"sentence": "No count can be recommended until the models have learnt glass."}
    elif verdict == NO_GAIN:
        conclusion = no_scenes | {"sentence": "None: polarization gains too little to collect polarized scenes for."}
    candidate_arms = [arm for arm in trials.main_arms if arm in curves]
    preferred_arms = [arm for arm in candidate_arms if arm.injection == polarization["mode"]]
    if not (preferred_arms if verdict == HELPS else candidate_arms):
        sentence = "Not tested: it takes two scene counts, each trained for at least one epoch."
        return answer | {"sentence": sentence} | conclusion

    arm = select_best_arm(trials, preferred_arms or candidate_arms)
    curve, control_arm = curves[arm], get_control_arm(arm)
    late_gain = trials.compute_mean(arm, "late_gain", curve.scene_counts[-1])
    epochs, largest_count = trials.compute_mean(arm, "epochs", curve.scene_counts[-1]), curve.scene_counts[-1]
    has_few_epochs = epochs is not None and epochs < _MIN_EPOCHS_FOR_PLATEAU
    limited_by_training = None if late_gain is None else late_gain >= CONVERGENCE_THRESHOLD
    if has_few_epochs and not limited_by_training:
        limited_by_training = None
    if target_epe:
        curves = {other: fit for other in (arm, control_arm) if (fit := fit_learning_curve(trials, other, GLASS_EPE))}
        answer["target_curves"] = [other._asdict() | glass_curve.to_dict() for other, glass_curve in curves.items()]
        estimate = _estimate_count_for_target(curves.get(arm), target_epe)
    else:
        estimate = _estimate_sufficient_count(trials, arm, settings.min_gain, limited_by_training)
    equivalent_count, equivalent_text = _estimate_unpolarized_equivalent(
        curves.get(control_arm) if arm.light == POLARIZED else None,
        target_epe or float(curve.predict_errors([estimate.scene_count])[1, 0]),
    )
    if verdict != HELPS:
        equivalent_text = ""  # without a true effect, the control's curve is higher half of the time

    is_too_short = has_few_epochs and not target_epe and (estimate.scene_count or largest_count) < largest_count
    obstacles = {
        "one seed is too few": not curve.has_band,
        "polarization is not shown to help": verdict == UNDECIDED and polarization["baseline"] == "control",
        "too many runs diverged": arm in trials.unstable_arms,
        f"the trials were too short to show what {largest_count} scenes gain (stage2.steps)": is_too_short,
    }
    if not conclusion and any(obstacles.values()):
        conclusion = {"sentence": f"No count can be recommended, since {next(filter(obstacles.get, obstacles))}."}
    marginal_gains = _compute_marginal_gains(trials, arm, curve, cost_per_scene)
    figures = [
        f"The step from {step['from']} to {step['to']} scenes gains {effect_text.format_gain(step)}."
        for step in marginal_gains
    ]
    notes = [estimate.note, equivalent_text, _format_convergence_note(limited_by_training, late_gain)]
    if conclusion:
        notes.insert(0, f"The estimate for {arm.injection} alone: {estimate.text}.")
    else:
        price = cost_per_scene and estimate.scene_count and cost_per_scene * estimate.scene_count
        conclusion = {
            "sentence": f"For {arm.injection}: {estimate.text}.",
            "recommended": estimate.scene_count,
            "range": estimate.scene_range,
            "more_seeds": estimate.more_seeds,
            "price": price,
            "extrapolated": (estimate.scene_count or 0) > trials.list_scene_counts(arm)[-1],
        }
        notes.insert(0, f"They cost {price:,.2f}." if price else None)
    return answer | {
        **conclusion,
        "mode": arm.injection,
        "limited_by_training": limited_by_training,
        "unpolarized_equivalent": equivalent_count,
        "steps": marginal_gains,
        "figures": figures,
        "notes": list(filter(None, notes)),
    }
