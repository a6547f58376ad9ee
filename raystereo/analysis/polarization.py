"""The `polarization` section of answer.json: each polarized arm compared with its unpolarized control."""

from typing import Any, NamedTuple

from raystereo.analysis import effect_text
from raystereo.analysis.contrasts import compute_paired_contrast, estimate_effect, estimate_effects
from raystereo.analysis.error_metrics import ALL_EPE, ERROR_METRICS, GLASS_EPE, OTHER_EPE
from raystereo.analysis.mode_effects import (
    ModeEffects,
    compute_upper_bound,
    estimate_gains,
    estimate_gains_by_count,
    estimate_mode_effects,
    get_control_arm,
    get_guard_metric,
    is_clear_gain,
)
from raystereo.analysis.pairwise import rank_arms, select_best_arm
from raystereo.analysis.training_check import TrainingCheck, check_training
from raystereo.analysis.trial_results import TrialResults
from raystereo.formatting import format_count, format_percent
from raystereo.scene import POLARIZED, UNPOLARIZED
from raystereo.trial_key import Arm

HELPS, NO_GAIN, UNDECIDED = "helps", "no_gain", "undecided"
UNDERTRAINED = "undertrained"  # a value of `reason`
MAX_SEED_COUNT = 100

_PART_KEYS = {ALL_EPE: "all_pixels", GLASS_EPE: "glass_pixels", OTHER_EPE: "other_pixels"}
_TRAIN_LONGER = "Train longer (stage2.steps)"
_TEST_COUNT = "Test that count alone, with new seeds"


class _Decision(NamedTuple):
    verdict: str
    arm: Arm  # the arm whose figures are reported
    finding: str  # a clause
    reason: str | None = None  # why the verdict is undecided
    advice: str | None = None  # an imperative clause: what would settle it
    more_seeds: int | None = None


def _get_label(metric: str | None) -> str:
    assert metric
    return ERROR_METRICS[metric].label


def _is_stable(trials: TrialResults, arm: Arm) -> bool:
    return trials.unstable_arms.isdisjoint((arm, get_control_arm(arm)))


def _estimate_additional_seeds(modes: dict[Arm, ModeEffects], min_gain: float) -> int | None:
    """Estimate how many more seeds would give a verdict if the means and variances stayed the same.

    Return None if `MAX_SEED_COUNT` seeds would not.
    """
    current_count = min(mode.primary.seed_count for mode in modes.values())
    assumed_modes = [mode.assume_variance() for mode in modes.values()]
    promising_modes = [mode for mode in assumed_modes if mode.primary.gain > 0]
    sufficient_counts = (
        seed_count
        for seed_count in range(max(current_count + 1, 3), MAX_SEED_COUNT + 1)
        if any(mode.is_improved(min_gain, seed_count) for mode in promising_modes)
        or all(mode.is_ruled_out(min_gain, seed_count) for mode in assumed_modes)
    )
    return next((seed_count - current_count for seed_count in sufficient_counts), None)


def _find_conflict(trials: TrialResults, modes: dict[Arm, ModeEffects], min_gain: float) -> _Decision | None:
    """Find a mode with a clear gain that a clear loss contradicts. More seeds would not settle such a result."""
    label = _get_label(trials.metric)
    for arm, mode in sorted(modes.items(), key=lambda item: -item[1].primary.gain):
        change = effect_text.format_change(mode.primary.to_dict())
        largest_count = max(mode.by_count)
        has_gain = mode.is_improved(min_gain) or any(is_clear_gain(gain, min_gain) for gain in mode.by_count.values())
        if has_gain and mode.is_worse_at_largest_count:
            finding = (
                f"the gain of {arm.injection} reverses at {largest_count} scenes, where polarization makes {label} "
                f"{effect_text.format_change(mode.by_count[largest_count].to_dict())}"
            )
            return _Decision(UNDECIDED, arm, finding, "reversal", "Repeat the study at the count that you can collect")
        if mode.guard and mode.harms_other_pixels and mode.is_improved(min_gain):
            gain_text, loss_metric, loss = f"{label} {change}", get_guard_metric(trials), mode.guard
        elif mode.glass and is_clear_gain(mode.glass, min_gain) and compute_upper_bound(mode.primary) < 0:
            gain_text = f"{_get_label(trials.glass_metric)} {effect_text.format_change(mode.glass.to_dict())}"
            loss_metric, loss = trials.metric, mode.primary
        else:
            continue
        finding = (
            f"polarization is a trade-off in {arm.injection}, with {gain_text} but {_get_label(loss_metric)} "
            f"{effect_text.format_change(loss.to_dict())}"
        )
        return _Decision(UNDECIDED, arm, finding, "trade_off", "Weigh the two errors for your task")
    return None


def _find_objection_to_no_gain(
    trials: TrialResults, modes: dict[Arm, ModeEffects], arm: Arm, training: TrainingCheck, min_gain: float
) -> _Decision | None:
    """Find a reason to withhold `no_gain` although `min_gain` is ruled out for each mode's average."""
    # Averaging over scene counts, or reading one path, must not hide a gain that is clear elsewhere.
    other_path_arms = [other for other in trials.arms if other.light == POLARIZED and other.path != trials.main_path]
    for metric in dict.fromkeys(filter(None, (trials.metric, trials.glass_metric))):
        gains = [
            (other, effect, f"at {scene_count} scenes", "gain_at_one_count", _TEST_COUNT)
            for other, effects in estimate_gains_by_count(trials, modes, metric).items()
            for scene_count, effect in reversed(effects.items())
        ] + [
            (arm, effect, f"on the {other.path} path", "gain_on_other_path", "Test that path alone, with new seeds")
            for other, effect in estimate_gains(trials, other_path_arms, metric).items()
        ]
        for other, effect, scope, reason, advice in gains:
            if is_clear_gain(effect, min_gain):
                change = effect_text.format_change(effect.to_dict())
                finding = f"polarization makes {_get_label(metric)} {change}, but only {scope}"
                return _Decision(UNDECIDED, other, finding, reason, advice)
    # A gain that grows with the count can pass the test for `helps` at the largest, which is where a user would train.
    for other, mode in modes.items():
        scene_count = max(mode.by_count)
        if (effect := mode.by_count[scene_count]).sign > 0 and compute_upper_bound(effect) >= min_gain:
            finding = (
                f"polarization makes {_get_label(trials.metric)} {effect_text.format_change(effect.to_dict())} at "
                f"{scene_count} scenes, where a gain of {format_percent(min_gain)} is not ruled out"
            )
            return _Decision(UNDECIDED, other, finding, "gain_at_one_count", _TEST_COUNT)
    best_arm = select_best_arm(trials, list(modes))
    if better_modes := [
        other.injection
        for other in trials.list_arms(POLARIZED)
        if other not in modes
        and (lead := estimate_effect(compute_paired_contrast(trials, best_arm, other)))
        and lead.sign > 0
    ]:
        finding = f"{effect_text.format_names(better_modes)} did better and has no control"
        return _Decision(UNDECIDED, arm, finding, "no_control", "Run that mode with unpolarized light too")
    if undertrained_modes := [
        other.injection for other in modes if {other, get_control_arm(other)} <= training.undertrained_arms
    ]:
        finding = f"{effect_text.format_names(undertrained_modes)} has not learnt glass, and no other mode gains"
        return _Decision(UNDECIDED, arm, finding, "undertrained_mode", _TRAIN_LONGER)
    if any(mode.glass is None for mode in modes.values()):
        finding = f"{_get_label(trials.metric)} shows no gain, but it can hide one on glass, which was not scored"
        return _Decision(UNDECIDED, arm, finding, "no_glass_metric", "Score the glass pixels too (glass_epe)")
    return None


def _decide_verdict(
    trials: TrialResults, modes: dict[Arm, ModeEffects], training: TrainingCheck, min_gain: float
) -> _Decision:
    label = _get_label(trials.metric)
    stable_modes = {arm: mode for arm, mode in modes.items() if _is_stable(trials, arm)}
    arm = max(stable_modes or modes, key=lambda arm: modes[arm].primary.gain)
    if trials.finetunes:
        finding = "both lights start from a model that was trained under one of them, so the control is not fair"
        return _Decision(UNDECIDED, arm, finding, "finetuned", "Start from a Stage 1 model (stage1.checkpoint)")
    if training.has_failed:
        return _Decision(UNDECIDED, arm, "the models have not learnt glass", UNDERTRAINED, _TRAIN_LONGER)

    improved_arms = [
        arm
        for arm, mode in stable_modes.items()
        if mode.is_improved(min_gain) and not mode.harms_other_pixels and not mode.is_worse_at_largest_count
    ]
    if trained_arms := [arm for arm in improved_arms if arm not in training.undertrained_arms]:
        arm = select_best_arm(trials, trained_arms)
        mode = modes[arm]
        finding = f"with {arm.injection}, polarization lowers {label} by {format_percent(mode.primary.gain)}"
        if mode.glass and mode.primary.gain < min_gain <= mode.glass.gain and mode.glass.sign > 0:
            finding += f" and {_get_label(trials.glass_metric)} by {format_percent(mode.glass.gain)}"
        return _Decision(HELPS, arm, finding)
    if improved_arms:
        finding = f"{improved_arms[0].injection} gains, but has not learnt glass"
        return _Decision(UNDECIDED, improved_arms[0], finding, "undertrained_mode", _TRAIN_LONGER)
    if conflict := _find_conflict(trials, stable_modes, min_gain):
        return conflict

    if not all(mode.is_ruled_out(min_gain) for mode in stable_modes.values()):
        more_seeds = _estimate_additional_seeds(stable_modes, min_gain)
        advice = f"Run about {format_count(more_seeds, 'more seed')}" if more_seeds else "Add test scenes and seeds"
        for other, mode in stable_modes.items():
            if mode.glass and is_clear_gain(mode.glass, min_gain):
                finding = (
                    f"with {other.injection}, polarization lowers {_get_label(trials.glass_metric)} by "
                    f"{format_percent(mode.glass.gain)}, but no gain in {label} is shown"
                )
                advice = advice if more_seeds else f"If only glass matters, decide by --metric {trials.glass_metric}"
                return _Decision(UNDECIDED, other, finding, "gain_on_glass_only", advice, more_seeds)
        finding = f"a gain of {format_percent(min_gain)} from polarization is neither shown nor ruled out"
        if modes[arm].primary.seed_count < 2:
            finding = "one seed cannot tell a gain from noise"
        elif all(compute_upper_bound(mode.primary) < min_gain for mode in stable_modes.values()):
            finding = f"a gain of {format_percent(min_gain)} is ruled out for {label}, but not on glass"
        return _Decision(UNDECIDED, arm, finding, "too_noisy", advice, more_seeds)
    if unstable_modes := [arm.injection for arm in modes if arm not in stable_modes]:
        finding = f"too many runs of {effect_text.format_names(unstable_modes)} diverged"
        return _Decision(
            UNDECIDED, arm, finding, "unstable", "Stabilize training, for example with a lower learning rate"
        )
    scope = (
        label
        if trials.glass_metric == trials.metric
        else f"{label} and {_get_label(trials.glass_metric or trials.metric)}"
    )
    finding = f"a gain of {format_percent(min_gain)} in {scope} is ruled out"
    if modes[arm].primary.sign > 0:
        finding = f"polarization lowers {label} by only {format_percent(modes[arm].primary.gain)}, and {finding}"
    return _find_objection_to_no_gain(trials, modes, arm, training, min_gain) or _Decision(NO_GAIN, arm, finding)


def _answer_without_controls(trials: TrialResults, training: TrainingCheck) -> dict[str, Any]:
    """Return the fields of an undecided answer, with a comparison against the `implicit` mode if it ran."""
    arms = trials.list_arms(POLARIZED)
    implicit_arm = next((arm for arm in arms if arm.injection == "implicit"), None)
    effects = estimate_effects(
        {
            arm: compute_paired_contrast(trials, implicit_arm, arm)
            for arm in arms
            if implicit_arm and arm != implicit_arm
        }
    )
    answer: dict[str, Any] = {
        "sentence": "Undecided: no polarized trial has an unpolarized control of the same mode, scenes and seed.",
        "reason": "no_control",
        "advice": "Run each trial under both lights (space.light)",
    }
    if training.has_failed:
        return {
            "sentence": "Undecided: the models have not learnt glass, and they have no unpolarized control.",
            "reason": UNDERTRAINED,
            "advice": _TRAIN_LONGER,
            "notes": [training.format_figures()],
        }
    if effects:
        best_arm = select_best_arm(trials, list(effects))
        best_effect = effects[best_arm].to_dict(bonferroni=True)
        note = (
            f"Against implicit, {best_arm.injection} gains {effect_text.format_gain(best_effect)}. That is the worth"
            " of injecting the signal, extra layers included. Implicit sees polarized light too, so it cannot show"
            " what polarization is worth."
        )
        answer |= {"baseline": "implicit", "mode": best_arm.injection, "against_implicit": best_effect, "notes": [note]}
    return answer


def _list_caveats(trials: TrialResults, arm: Arm, mode: ModeEffects) -> list[str]:
    """List the clear losses of a mode that helps, as clauses for the headline."""
    caveats = [
        f"the gain reverses at {scene_count} scenes ({_get_label(trials.metric)} "
        f"{effect_text.format_change(mode.by_count[scene_count].to_dict())})"
        for scene_count in mode.list_reversed_counts()
    ]
    if mode.glass and mode.glass.is_harmful:
        caveats.append(f"{_get_label(trials.glass_metric)} is {effect_text.format_change(mode.glass.to_dict())}")
    other_paths = [other for other in trials.arms if other[1:] == arm[1:] and other != arm]
    return caveats + [
        f"the gain reverses on the {other.path} path"
        for other, effect in estimate_gains(trials, other_paths, trials.metric).items()
        if effect.sign < 0
    ]


def _list_notes(trials: TrialResults, modes: dict[Arm, ModeEffects], arm: Arm, training: TrainingCheck) -> list[str]:
    notes = [training.format_figures()] if training.has_failed else []
    best_control = rank_arms(trials, trials.list_arms(UNPOLARIZED))[0]
    if best_control != get_control_arm(arm):
        effect = estimate_effect(compute_paired_contrast(trials, best_control, arm))
        if effect and effect.sign <= 0:
            notes.append(
                f"The lead of {arm.injection} over the best unpolarized mode, {best_control.injection}, is not shown: "
                f"{effect_text.format_gain(effect.to_dict())}."
            )
    if reversed_modes := [other.injection for other in modes if other != arm and modes[other].list_reversed_counts()]:
        notes.append(f"The gain of {effect_text.format_names(reversed_modes)} reverses at some scene count.")
    if unstable_modes := [other.injection for other in modes if not _is_stable(trials, other)]:
        notes.append(f"No verdict on {effect_text.format_names(unstable_modes)}: too many runs diverged.")
    return notes


def _compare_lights(trials: TrialResults, arm: Arm, mode: ModeEffects) -> dict[str, Any]:
    """Compare `arm` with its control on every available metric, at the largest scene count that they share."""
    control_arm, scene_count = get_control_arm(arm), mode.primary.contrast.scene_counts[-1]
    effects = {
        metric: estimate_effect(compute_paired_contrast(trials, control_arm, arm, scene_count, metric))
        for metric in trials.available_metrics
    } | {trials.metric: mode.by_count[scene_count]}
    return {
        "mode": arm.injection,
        "scenes": scene_count,
        "metrics": {
            metric: {
                "polarized": trials.compute_mean(arm, metric, scene_count),
                "unpolarized": trials.compute_mean(control_arm, metric, scene_count),
                **effect.to_dict(),
            }
            for metric, effect in effects.items()
            if effect
        },
    }


def answer_polarization(
    trials: TrialResults, min_gain: float, family: dict[Arm, ModeEffects] | None = None
) -> dict[str, Any]:
    """Decide whether polarization reduces the error in one variant.

    `min_gain` is the smallest relative reduction that matters. `family` holds the modes of all variants, so that the
    intervals allow for picking among them; the default is the modes of `trials`.
    """
    answer: dict[str, Any] = {
        "verdict": UNDECIDED,
        **dict.fromkeys(("sentence", "reason", "advice", "baseline", "mode", "gain", "interval", "more_seeds")),
        **dict.fromkeys(("reliance", *_PART_KEYS.values(), "comparison")),
        **{key: [] for key in ("figures", "notes", "caveats", "modes")},
        "seeds": 0,
        "runs": 0,
    }
    arms, training = trials.list_arms(POLARIZED), check_training(trials)
    family = estimate_mode_effects(trials, arms) if family is None else family
    modes = {arm: family[arm] for arm in arms if arm in family}
    if not modes:
        return answer | _answer_without_controls(trials, training)
    decision = _decide_verdict(trials, modes, training, min_gain)
    arm = decision.arm
    effect = modes[arm].primary.to_dict(bonferroni=True)
    choices = "modes" if len(family) == len(modes) else "combinations of mode and variant"
    selection_text = f", picked from {len(family)} {choices}," if len(family) > 1 else ""
    figures = [
        f"Gain of {arm.injection}{selection_text} in {_get_label(trials.metric)}: {effect_text.format_gain(effect)}."
    ]
    for metric, key in _PART_KEYS.items():
        if part := modes[arm].by_metric.get(metric):
            answer[key] = part.to_dict(bonferroni=True)
        if part and metric != trials.metric:
            figures.append(f"Gain in {_get_label(metric)}: {effect_text.format_gain(answer[key])}.")
    if (reliance := trials.compute_mean(arm, "reliance")) is not None:
        figures.append(f"On unpolarized input, this model's glass error changes by {reliance:+.2f} px (reliance).")
    prefix = {HELPS: "Yes", NO_GAIN: "No", UNDECIDED: "Undecided"}[decision.verdict]
    return answer | {
        "verdict": decision.verdict,
        "sentence": f"{prefix}: {decision.finding}.",
        "reason": decision.reason,
        "advice": decision.advice,
        "baseline": "control",
        "mode": None if training.has_failed else arm.injection,
        **effect,
        "more_seeds": decision.more_seeds,
        "reliance": reliance,
        "comparison": _compare_lights(trials, arm, modes[arm]),
        "figures": figures,
        "notes": _list_notes(trials, modes, arm, training),
        "caveats": _list_caveats(trials, arm, modes[arm]) if decision.verdict == HELPS else [],
        "modes": [
            {
                "injection": other.injection,
                **mode.primary.to_dict(bonferroni=True),
                "by_scenes": [{"scenes": count, **gain.to_dict()} for count, gain in mode.by_count.items()],
                "reversed_at": mode.list_reversed_counts(),
            }
            for other, mode in modes.items()
        ],
    }
