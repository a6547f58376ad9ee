"""The search algorithm (Optuna's TPE) and the trial scheduler (ASHA). Nothing here trains a model."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

from raystereo.cluster.reporting import ERROR_KEY, FINISHED_KEY, PERCENT_KEY
from raystereo.study.settings import SearchSettings

_INTERRUPTED_ATTRIBUTE = "interrupted"
_STARTUP_TRIALS = 5  # sampled at random before TPE is used
_MAX_TPE_ATTEMPTS = 8  # after this many duplicates, the trial is sampled at random

Distributions = dict[str, BaseDistribution]


def build_distributions(domains: dict[str, Any]) -> Distributions:
    """Convert the result of `StudySettings.get_search_domains`."""
    distributions: Distributions = {}
    for name, domain in domains.items():
        if isinstance(domain, list):
            distributions[name] = CategoricalDistribution(domain)
        else:
            range_type = IntDistribution if isinstance(domain["low"], int) else FloatDistribution
            distributions[name] = range_type(domain["low"], domain["high"], log=domain["log"])
    return distributions


def _count_values(distribution: BaseDistribution) -> float:
    if isinstance(distribution, CategoricalDistribution):
        return len(distribution.choices)
    return distribution.high - distribution.low + 1 if isinstance(distribution, IntDistribution) else math.inf


def list_budgeted_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Return the trials that count towards `search.trials`: all but the queued and the interrupted ones."""
    return [
        trial
        for trial in study.get_trials(deepcopy=False)
        if trial.state != TrialState.WAITING and _INTERRUPTED_ATTRIBUTE not in trial.user_attrs
    ]


class _DeduplicatingSampler(BaseSampler):
    """TPE without duplicates: training is deterministic, so the same parameters would give the same result."""

    def __init__(self, space: Distributions, seed: int) -> None:
        self._space, self._random_sampler = space, RandomSampler(seed)
        self._tpe_sampler = TPESampler(n_startup_trials=_STARTUP_TRIALS, multivariate=False, seed=seed)

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> Distributions:
        return self._space

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        previous_parameters, attempt_count = [other.params for other in list_budgeted_trials(study)], 0
        while True:
            sampler = self._tpe_sampler if attempt_count < _MAX_TPE_ATTEMPTS else self._random_sampler
            parameters = {
                name: sampler.sample_independent(study, trial, name, distribution)
                for name, distribution in search_space.items()
            }
            if parameters not in previous_parameters:
                return parameters
            attempt_count += 1

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._random_sampler.sample_independent(study, trial, param_name, param_distribution)


class ResumableOptunaSearch(OptunaSearch):
    """Resumes from `database`, enforces the trial and time budgets, and records stopped trials as pruned.

    `build_config` turns a sample of `space` into the config of a Tune trial.
    """

    def __init__(
        self,
        space: Distributions,
        search: SearchSettings,
        database: Path | None,
        study_name: str,
        seed: int,
        build_config: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        storage = optuna.storages.get_storage(f"sqlite:///{database}" if database else None)
        metrics = [ERROR_KEY, "scenes"][: len(search.objectives)]
        self.study = optuna.create_study(
            storage=storage, study_name=study_name, directions=["minimize"] * len(metrics), load_if_exists=True
        )
        for trial in self.study.get_trials(states=[TrialState.RUNNING]):
            storage.set_trial_user_attr(trial._trial_id, _INTERRUPTED_ATTRIBUTE, True)
            self.study.tell(trial.number, state=TrialState.FAIL)
            self.study.enqueue_trial(trial.params)
        sampler = _DeduplicatingSampler(space, (seed + len(self.study.trials)) % 2**32)
        metric, mode = (ERROR_KEY, "min") if len(metrics) == 1 else (metrics, ["min", "min"])
        super().__init__(space, metric, mode, sampler=sampler, study_name=study_name, storage=storage)
        self._build_config = build_config
        self._max_trials = min(search.trials or math.inf, math.prod(map(_count_values, space.values())))
        self._deadline = time.time() + 60 * (search.minutes or math.inf)

    def has_budget(self) -> bool:
        return len(list_budgeted_trials(self.study)) < self._max_trials and time.time() < self._deadline

    def summarize_budget(self) -> dict[str, Any]:
        """A space with fewer points than `search.trials` lowers `max_trials`. `deadline` is a Unix time."""
        limits = {"max_trials": self._max_trials, "deadline": self._deadline}
        is_finished = not (self.has_budget() or self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]))
        return {name: limit for name, limit in limits.items() if limit < math.inf} | {"is_finished": is_finished}

    def suggest(self, trial_id: str) -> Any:
        return self._build_config(super().suggest(trial_id) or {}) if self.has_budget() else Searcher.FINISHED

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if PERCENT_KEY in result:
            super().on_trial_result(trial_id, result | {"training_iteration": result[PERCENT_KEY]})

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        # Tune passes a pruned trial's last intermediate result as its final result.
        super().on_trial_complete(trial_id, result if result and FINISHED_KEY in result else None, error)

    def save(self, checkpoint_path: str) -> None:
        """Write an empty file instead of Tune's pickle, since the database holds all the state."""
        Path(checkpoint_path).touch()


def build_scheduler(search: SearchSettings) -> TrialScheduler:
    """Return a scheduler that prunes the worse half of the trials at 25% and at 50% of their steps.

    With two objectives nothing is pruned: a trial with few scenes has a high error, but may be on the Pareto front.
    """
    if len(search.objectives) > 1:
        return FIFOScheduler()
    return ASHAScheduler(
        PERCENT_KEY, ERROR_KEY, "min", max_t=99, grace_period=25, reduction_factor=2, stop_last_trials=False
    )
