"""The `finetuning` section of answer.json: a model's scores before and after fine-tuning, and what it forgot."""

from typing import Any

from raystereo.analysis import effect_text
from raystereo.analysis.error_metrics import ALL_EPE, ERROR_METRICS
from raystereo.analysis.pairwise import select_best_arm
from raystereo.analysis.trial_results import TrialResults
from raystereo.formatting import format_count


def _compare_errors(before: float | None, after: float | None) -> dict[str, Any] | None:
    if before is None or after is None:
        return None
    return {"before": before, "after": after, "gain": 1 - after / before if before else None}


def _format_comparison(metric_name: str, errors: dict[str, Any]) -> str:
    metric = ERROR_METRICS[metric_name]
    text = f"{metric.label} went from {metric.format_value(errors['before'])} to {metric.format_value(errors['after'])}"
    return f"{text} ({effect_text.format_change(errors)})" if errors["gain"] else text


def answer_finetuning(trials: TrialResults) -> dict[str, Any] | None:
    """Compare one variant's best arm, at its largest scene count, with the checkpoint that it started from.

    Return None unless the variant fine-tunes a Stage 2 model and both have been scored under the same light.
    """
    if not (trials.finetunes and trials.runs):
        return None
    arm = select_best_arm(trials, trials.main_arms)
    trial_key = trials.get_largest_trial(arm)
    before = next((row for row in trials.stage1_scores if row["light"] == arm.light), {})
    metrics = {
        metric: errors
        for metric in trials.available_metrics
        if (errors := _compare_errors(before.get(metric), trials.compute_mean(arm, metric, trial_key.scenes)))
    }
    if trials.metric not in metrics:
        return None
    opaque_errors = _compare_errors(
        next((row.get(ALL_EPE) for row in trials.opaque_stage1_scores), None),
        trials.compute_mean(arm, "ordinary_epe", trial_key.scenes),
    )
    scope = f" in variant {arm.variant}" if arm.variant else ""
    sentence = f"With fine-tuning{scope}, {_format_comparison(trials.metric, metrics[trials.metric])}."
    if trials.compute_mean(arm, "best_step", trial_key.scenes) == 0:
        sentence = f"Fine-tuning{scope} did not lower the validation error, so the starting model is kept."
    elif opaque_errors:
        sentence += f" On Stage 1's scenes, which have no glass, {_format_comparison(ALL_EPE, opaque_errors)}."
    seed_count = sum(scene_count == trial_key.scenes for scene_count, _ in trials.arms[arm])
    _, test_scene_count = trials.get_test_set(trial_key, trials.metric)
    extent = (
        f"Means of {format_count(seed_count, 'seed')}, trained on {format_count(trial_key.scenes, 'scene')} and "
        f"tested on {test_scene_count}. They have no interval, so a small change may be noise."
    )
    return {
        "sentence": sentence,
        "variant": arm.variant,
        "scenes": trial_key.scenes,
        "metrics": metrics,
        "opaque_scenes": opaque_errors,
        "figures": [
            f"{text[0].upper()}{text[1:]}."
            for metric, errors in metrics.items()
            if metric != trials.metric and metric.endswith(("_epe", "_rate"))
            if (text := _format_comparison(metric, errors))
        ],
        "notes": [extent],
    }
