"""The importance of each searched parameter, from an analysis of variance of the trials' ranks.

Optuna's PED-ANOVA compares the best trials with all trials. TPE concentrates both on a parameter's best value, so
that method does not find the parameter that matters. A regression does not depend on where the samples are dense.
"""

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState
from scipy import stats

from raystereo.scene import Array

_MIN_DEGREES_OF_FREEDOM = 8  # trials beyond the regression's coefficients
_SIGNIFICANCE_LEVEL = 0.05


def _encode_parameter(trials: list[FrozenTrial], name: str) -> Array:
    """Return a row per trial: an indicator per choice, or a parabola over a range, whose optimum may be inside."""
    distribution, values = trials[0].distributions[name], [trial.params[name] for trial in trials]
    if isinstance(distribution, CategoricalDistribution):
        return np.array([[value == choice for choice in distribution.choices] for value in values], float)
    scaled = np.log(values) if getattr(distribution, "log", False) else np.array(values, float)
    scaled = (scaled - scaled.mean()) / (scaled.std() or 1)
    return np.column_stack([scaled, scaled**2])


def _fit_least_squares(features: list[Array], target: Array) -> tuple[float, int]:
    """Return the residual sum of squares and its degrees of freedom."""
    design = np.column_stack([np.ones(len(target)), *features])
    coefficients, _, rank, _ = np.linalg.lstsq(design, target, rcond=1e-9)
    return float(np.sum((target - design @ coefficients) ** 2)), len(target) - int(rank)


def compute_importances(study: optuna.Study) -> dict[str, float]:
    """Return each parameter's fraction of the variance that is attributable to one parameter, largest first.

    The result is empty until the trials show that some parameter has an effect. A pruned trial ranks below those that
    ran for longer.
    """
    trials = [t for t in study.get_trials(deepcopy=False, states=[TrialState.COMPLETE, TrialState.PRUNED]) if t.values]
    trials.sort(key=lambda t: (0 if t.state == TrialState.COMPLETE else 101 - (t.last_step or 0), t.values[0]))
    if not trials:
        return {}
    names = [name for name, distribution in trials[0].distributions.items() if not distribution.single()]
    features, ranks = {name: _encode_parameter(trials, name) for name in names}, np.arange(len(trials), dtype=float)
    residual, residual_dof = _fit_least_squares(list(features.values()), ranks)
    if residual_dof < _MIN_DEGREES_OF_FREEDOM:
        return {}
    noise_variance, effects, p_values = max(residual / residual_dof, 1e-9), {}, [1.0]
    for name in names:
        reduced, reduced_dof = _fit_least_squares([features[other] for other in names if other != name], ranks)
        explained, dof = reduced - residual, reduced_dof - residual_dof
        effects[name] = max(explained - dof * noise_variance, 0.0)  # less what as many random features would explain
        p_values.append(stats.f.sf(explained / dof / noise_variance, dof, residual_dof) if dof else 1.0)
    if min(p_values) * max(len(names), 1) >= _SIGNIFICANCE_LEVEL:  # with Bonferroni's correction
        return {}
    return {name: effects[name] / sum(effects.values()) for name in sorted(names, key=lambda name: -effects[name])}
