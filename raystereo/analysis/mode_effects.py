"""Each polarized arm's gain over its control: on the primary endpoint, on glass, overall, and at each scene count."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from raystereo.analysis.contrasts import ALPHA, Effect, compute_paired_contrast, estimate_effects
from raystereo.analysis.error_metrics import ALL_EPE, GLASS_EPE, OTHER_EPE
from raystereo.analysis.trial_results import TrialResults
from raystereo.scene import UNPOLARIZED
from raystereo.trial_key import Arm

_ASSUMED_VARIANCE = 2 * 0.05**2  # of the log ratio of two runs with 5% noise each; used when there is only one seed


def get_control_arm(arm: Arm) -> Arm:
    return arm._replace(light=UNPOLARIZED)


def estimate_gains(trials: TrialResults, arms: Iterable[Arm], metric: str | None) -> dict[Arm, Effect]:
    """Estimate the gain of each of `arms` over its control on `metric`, as one family. Empty if `metric` is None."""
    if metric is None:
        return {}
    return estimate_effects(
        {arm: compute_paired_contrast(trials, get_control_arm(arm), arm, metric=metric) for arm in arms}
    )


def estimate_gains_by_count(trials: TrialResults, arms: Iterable[Arm], metric: str) -> dict[Arm, dict[int, Effect]]:
    """Estimate the gain of each of `arms` at each of its scene counts, in ascending order, as one family."""
    effects = estimate_effects(
        {
            (arm, scene_count): compute_paired_contrast(trials, get_control_arm(arm), arm, scene_count, metric)
            for arm in arms
            for scene_count in trials.list_scene_counts(arm)
        }
    )
    effects_by_arm: dict[Arm, dict[int, Effect]] = {}
    for (arm, scene_count), effect in effects.items():
        effects_by_arm.setdefault(arm, {})[scene_count] = effect
    return effects_by_arm


def get_guard_metric(trials: TrialResults) -> str | None:
    """Return the column that reveals harm which the primary endpoint cannot see, if one is needed and available."""
    guard_metric = next((metric for metric in (ALL_EPE, OTHER_EPE) if metric in trials.available_metrics), None)
    return None if guard_metric == trials.metric else guard_metric


def compute_upper_bound(effect: Effect, seed_count: int | None = None) -> float:
    """Compute the one-sided 95% upper bound of the gain.

    It needs no multiple-comparison correction, because a gain is ruled out only if it is ruled out for every mode.
    """
    return effect.compute_interval(ALPHA, seed_count)[1]


def is_clear_gain(effect: Effect | None, min_gain: float) -> bool:
    """Whether the gain is significant within its family, and its estimate reaches `min_gain`."""
    return effect is not None and effect.gain >= min_gain and effect.sign > 0


@dataclass(frozen=True)
class ModeEffects:
    """The evidence on one mode. A `seed_count` argument projects the intervals to that many seeds."""

    primary: Effect
    glass: Effect | None  # on `TrialResults.glass_metric`
    guard: Effect | None  # on `get_guard_metric`
    by_count: dict[int, Effect]  # on the primary endpoint
    by_metric: dict[str, Effect]  # on the three above, and on each EPE

    def is_improved(self, min_gain: float, seed_count: int | None = None) -> bool:
        """Whether the primary endpoint is clearly better, by an amount that may matter there or that does on glass."""
        if self.primary.compute_bonferroni_interval(seed_count)[0] <= 0:
            return False
        return compute_upper_bound(self.primary, seed_count) >= min_gain or (
            self.glass is not None
            and self.glass.gain >= min_gain
            and self.glass.compute_bonferroni_interval(seed_count)[0] > 0
        )

    def is_ruled_out(self, min_gain: float, seed_count: int | None = None) -> bool:
        effects = (effect for effect in (self.primary, self.glass) if effect)
        return all(compute_upper_bound(effect, seed_count) < min_gain for effect in effects)

    @property
    def harms_other_pixels(self) -> bool:
        return self.guard is not None and compute_upper_bound(self.guard) < 0

    @property
    def is_worse_at_largest_count(self) -> bool:
        return self.by_count[max(self.by_count)].is_harmful

    def list_reversed_counts(self) -> list[int]:
        """List the scene counts at which the mode is clearly worse, if it is clearly better overall or at another."""
        if not any(effect.sign > 0 for effect in (self.primary, *self.by_count.values())):
            return []
        return [
            scene_count
            for scene_count, effect in self.by_count.items()
            if effect.sign < 0 or (scene_count == max(self.by_count) and effect.is_harmful)
        ]

    def assume_variance(self) -> "ModeEffects":
        """Give the effects that have one seed an assumed variance, so that they can be projected to more seeds."""

        def complete_effect(effect: Effect) -> Effect:
            if effect.seed_count > 1:
                return effect
            return replace(effect, seed_variance=_ASSUMED_VARIANCE, degrees_of_freedom_per_seed=effect.family_size)

        return replace(self, primary=complete_effect(self.primary), glass=self.glass and complete_effect(self.glass))


def estimate_mode_effects(trials: TrialResults, arms: list[Arm]) -> dict[Arm, ModeEffects]:
    """Estimate the effects of those of `arms` that share a block with their control, as one family."""
    primary = estimate_gains(trials, arms, trials.metric)
    glass_metric, guard_metric = trials.glass_metric or "", get_guard_metric(trials) or ""
    families = {
        metric: primary if metric == trials.metric else estimate_gains(trials, primary, metric)
        for metric in trials.available_metrics
        if metric in (trials.metric, glass_metric, ALL_EPE, GLASS_EPE, OTHER_EPE)
    }
    by_count = estimate_gains_by_count(trials, primary, trials.metric)
    modes = {}
    for arm, effect in primary.items():
        by_metric = {metric: family[arm] for metric, family in families.items() if arm in family}
        modes[arm] = ModeEffects(
            effect, by_metric.get(glass_metric), by_metric.get(guard_metric), by_count[arm], by_metric
        )
    return modes
