"""The `training` section of answer.json: whether the trials have learnt glass, measured against Stage 1."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from raystereo.analysis.contrasts import ALPHA, Contrast, estimate_effects
from raystereo.analysis.error_metrics import GLASS_EPE
from raystereo.analysis.trial_results import TrialResults
from raystereo.formatting import format_percent
from raystereo.trial_key import Arm

MIN_GAIN_OVER_STAGE1 = 0.2


@dataclass(frozen=True)
class TrainingCheck:
    """Without Stage 1's glass EPE nothing is checked, and no arm counts as undertrained."""

    stage1_error: float | None = None
    best_error: float | None = None  # the lowest mean glass EPE of an arm of the main path at one scene count
    undertrained_arms: frozenset[Arm] = frozenset()
    has_failed: bool = False  # True if every arm of the main path is undertrained

    def format_figures(self) -> str:
        return (
            f"Glass error is {self.stage1_error:.2f} px before training on glass (Stage 1) and at best "
            f"{self.best_error:.2f} px after it; a verdict needs it clearly "
            f"{format_percent(MIN_GAIN_OVER_STAGE1)} lower."
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "learnt_glass": None if self.stage1_error is None else not self.has_failed,
            "stage1_glass_epe": self.stage1_error,
            "best_glass_epe": self.best_error,
            "undertrained": [arm.name for arm in sorted(self.undertrained_arms)],
        }


def check_training(trials: TrialResults) -> TrainingCheck:
    """Find the arms whose glass EPE, at their best scene count, is not clearly well below Stage 1's.

    The one-sided 95% bound of the gain (with one seed, the estimate) must reach `MIN_GAIN_OVER_STAGE1`. Significance
    alone would pass a negligible gain, given enough seeds. Stage 1 counts with its better light.
    """
    stage1_error = min((row[GLASS_EPE] for row in trials.stage1_scores if row.get(GLASS_EPE)), default=None)
    if stage1_error is None or trials.finetunes:  # a Stage 2 model has learnt glass already
        return TrainingCheck()
    contrasts: dict[Arm, Contrast | None] = {}
    best_errors = {}
    for arm, runs in trials.arms.items():
        errors: dict[int, list[float]] = {}
        for (scene_count, _), row in runs.items():
            if row.get(GLASS_EPE):
                errors.setdefault(scene_count, []).append(row[GLASS_EPE])
        replicated_errors = {count: values for count, values in errors.items() if len(values) > 1} or errors
        if replicated_errors:
            best_count, values = min(replicated_errors.items(), key=lambda item: sum(item[1]) / len(item[1]))
            best_errors[arm] = sum(values) / len(values)
            log_ratios = math.log(stage1_error) - np.log(values)
            contrasts[arm] = Contrast(log_ratios, [best_count], len(values), is_stable=arm not in trials.unstable_arms)
    undertrained_arms = frozenset(
        arm
        for arm, effect in estimate_effects(contrasts).items()
        if (effect.compute_interval(ALPHA)[0] if effect.seed_count > 1 else effect.gain) < MIN_GAIN_OVER_STAGE1
    )
    main_errors = {arm: error for arm, error in best_errors.items() if arm.path == trials.main_path}
    if not main_errors:
        return TrainingCheck()
    return TrainingCheck(
        stage1_error, min(main_errors.values()), undertrained_arms, main_errors.keys() <= undertrained_arms
    )
