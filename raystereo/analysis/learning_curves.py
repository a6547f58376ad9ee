"""Power-law learning curves, error = floor + excess · scenes^−exponent, with a 95% posterior credible band."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from raystereo.analysis.contrasts import fit_count_and_seed_effects, select_replicated_keys, sum_scene_influences
from raystereo.analysis.trial_results import TrialResults, build_trial_key
from raystereo.scene import Array
from raystereo.trial_key import Arm, TrialKey

MIN_COUNTS_TO_EXTRAPOLATE = 4  # one more than the number of curve parameters
MAX_EXTRAPOLATION_FACTOR = 4  # relative to the largest measured scene count

_POSTERIOR_SAMPLE_COUNT = 2000
_MAX_LOG_ERROR = 250.0  # with two seeds, the tails of the posterior would overflow
_QUANTILES = (0.025, 0.5, 0.975)
# A uniform prior over this grid. The floor is a fraction of the error at the smallest scene count.
# It may exceed 1; otherwise the posterior of a flat curve would contain only decreasing curves.
_PRIOR_FLOORS, _PRIOR_EXPONENTS = (
    grid.ravel() for grid in np.meshgrid(np.linspace(0, 1.3, 261), np.geomspace(0.1, 1.5, 48))
)


def _convert_to_errors(log_errors: Array) -> Array:
    return np.exp(np.minimum(log_errors, _MAX_LOG_ERROR))


def _compute_log_curves(floors: Array, exponents: Array, relative_counts: Array) -> Array:
    """Return (curves, counts) log errors, normalized to 0 at a relative scene count of 1."""
    errors = floors[:, None] + (1 - floors[:, None]) * relative_counts ** -exponents[:, None]
    return np.log(np.maximum(errors, 1e-12))


@dataclass(frozen=True)
class LearningCurve:
    """Posterior samples of the curve parameters. With one seed, the only sample is the least-squares fit."""

    scene_counts: list[int]
    errors: list[float]  # measured at each of `scene_counts`
    log_scales: Array  # (samples,): the log error at the smallest scene count
    floors: Array  # (samples,): relative to the error at the smallest scene count
    exponents: Array  # (samples,)

    @property
    def has_band(self) -> bool:
        return len(self.floors) > 1

    @property
    def can_extrapolate(self) -> bool:
        return len(self.scene_counts) >= MIN_COUNTS_TO_EXTRAPOLATE and self.has_band

    @property
    def max_scene_count(self) -> int:
        """The largest scene count at which the curve is considered valid."""
        return self.scene_counts[-1] * (MAX_EXTRAPOLATION_FACTOR if self.can_extrapolate else 1)

    def predict_errors(self, scene_counts: Any) -> Array:
        """Return (3, len(scene_counts)) errors: the 2.5%, 50% and 97.5% posterior quantiles."""
        relative_counts = np.asarray(scene_counts, float) / self.scene_counts[0]
        log_curves = _compute_log_curves(self.floors, self.exponents, relative_counts)
        return _convert_to_errors(np.quantile(self.log_scales[:, None] + log_curves, _QUANTILES, axis=0))

    def estimate_floor(self) -> list[float] | None:
        """Return the same three quantiles of the asymptotic error, or None if the curve cannot extrapolate."""
        floor_errors = _convert_to_errors(self.log_scales) * self.floors.clip(max=1)
        return np.quantile(floor_errors, _QUANTILES).tolist() if self.can_extrapolate else None

    def estimate_required_scenes(self, target_error: float) -> list[int | None]:
        """Return the smallest scene count at which each quantile of `predict_errors` is at most `target_error`.

        Counts are rounded up to two significant digits. An entry is None if it would exceed `max_scene_count`.
        """
        min_count, max_count = self.scene_counts[0], self.max_scene_count
        rounded_counts = {
            math.ceil(count / 10 ** (digits := max(int(math.log10(count)) - 1, 0))) * 10**digits
            for count in np.geomspace(min_count, max_count, 200)
        }
        candidates = sorted(
            {count for count in rounded_counts if min_count <= count <= max_count} | {*self.scene_counts, max_count}
        )
        return [
            candidates[int(np.argmax(errors <= target_error))] if (errors <= target_error).any() else None
            for errors in self.predict_errors(candidates)
        ]

    def to_dict(self) -> dict[str, Any]:
        """Serialize for answer.json."""
        grid_counts = np.geomspace(self.scene_counts[0], self.max_scene_count, 24).round().astype(int).tolist()
        scene_counts = sorted({*grid_counts, *self.scene_counts})
        lower, median, upper = self.predict_errors(scene_counts).tolist()
        floor = self.estimate_floor()
        return {
            "measured": {"scenes": self.scene_counts, "error": self.errors},
            "fitted": {
                "scenes": scene_counts,
                "error": median,
                "low": lower if self.has_band else None,
                "high": upper if self.has_band else None,
            },
            "floor": floor and {"error": floor[1], "interval": [floor[0], floor[2]]},
        }


def select_curve_trials(trials: TrialResults) -> TrialResults:
    """Drop the trials that trained for less than one epoch, since they did not use all of their scenes."""
    return trials.select_trials(trial_key for trial_key, row in trials.runs.items() if (row.get("epochs") or 1) >= 1)


def _compute_scene_standard_error(trials: TrialResults, trial_keys: list[TrialKey], metric: str) -> float:
    """Compute the standard error of the curve's log scale that is due to the sampling of test scenes."""
    influence = sum_scene_influences(trials, [(key, 1 / len(trial_keys)) for key in trial_keys], metric)
    return 0.0 if influence is None else float(influence.std(ddof=1)) / math.sqrt(len(influence))


def fit_learning_curve(trials: TrialResults, arm: Arm, metric: str | None = None) -> LearningCurve | None:
    """Fit the curve of `arm` to its log errors. Return None if it has fewer than two usable scene counts.

    The noise that the runs of one seed share affects only the scale. Only the residual noise affects the shape.
    """
    metric = metric or trials.metric
    log_errors = {
        block_key: log_error
        for block_key in trials.arms.get(arm, {})
        if (log_error := trials.get_log_error(build_trial_key(arm, *block_key), metric)) is not None
    }
    block_keys = select_replicated_keys(list(log_errors)) if log_errors else []
    if len({scene_count for scene_count, _ in block_keys}) < 2:
        return None
    scene_counts, count_means, seed_means, residuals = fit_count_and_seed_effects(
        {key: log_errors[key] for key in block_keys}
    )
    replicates = np.array([sum(key[0] == scene_count for key in block_keys) for scene_count in scene_counts])
    log_curves = _compute_log_curves(_PRIOR_FLOORS, _PRIOR_EXPONENTS, np.array(scene_counts) / scene_counts[0])
    log_scales = np.average(count_means - log_curves, axis=1, weights=replicates)
    sums_of_squares = (count_means - log_curves - log_scales[:, None]) ** 2 @ replicates + residuals @ residuals + 1e-12
    seed_count, errors = len(seed_means), _convert_to_errors(count_means).tolist()
    if seed_count < 2:
        indices = [int(sums_of_squares.argmin())]
        return LearningCurve(
            scene_counts, errors, log_scales[indices], _PRIOR_FLOORS[indices], _PRIOR_EXPONENTS[indices]
        )

    # With the unknown noise variance marginalized out, the likelihood is a power of the sum of squares.
    likelihoods = (sums_of_squares / sums_of_squares.min()) ** (-(len(block_keys) - seed_count) / 2)
    rng = np.random.default_rng(0)
    samples = rng.choice(len(likelihoods), _POSTERIOR_SAMPLE_COUNT, p=likelihoods / likelihoods.sum())
    seed_standard_error = seed_means.std(ddof=1) / math.sqrt(seed_count)
    scene_standard_error = _compute_scene_standard_error(
        trials, [build_trial_key(arm, *key) for key in block_keys], metric
    )
    scale_noise = seed_standard_error * rng.standard_t(seed_count - 1, _POSTERIOR_SAMPLE_COUNT)
    scale_noise += scene_standard_error * rng.standard_normal(_POSTERIOR_SAMPLE_COUNT)
    return LearningCurve(
        scene_counts, errors, log_scales[samples] + scale_noise, _PRIOR_FLOORS[samples], _PRIOR_EXPONENTS[samples]
    )
