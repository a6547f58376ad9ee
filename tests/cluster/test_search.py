from statistics import median

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState
from ray.tune.search import Searcher

from raystereo.cluster.importance import compute_importances
from raystereo.cluster.search import summarize_search
from raystereo.cluster.searcher import build_distributions
from raystereo.errors import SettingsError
from raystereo.study.config import load_settings
from tests.support.replay import (
    RECORDED_TRIALS,
    build_searcher_and_scheduler,
    count_steps_to_near_optimum,
    replay_trial,
)


def test_search_needs_at_most_half_the_steps_of_the_recorded_grid():
    assert median(count_steps_to_near_optimum(seed) for seed in range(20)) <= 0.5


def test_searcher_exhausts_a_finite_space_without_duplicates():
    searcher, scheduler = build_searcher_and_scheduler(trials=1000)
    results = [replay_trial(searcher, scheduler, str(index)) for index in range(len(RECORDED_TRIALS))]
    assert sorted(parameters for parameters, _, _ in results) == sorted(RECORDED_TRIALS)
    assert searcher.suggest("one more") == Searcher.FINISHED
    states = [trial.state for trial in searcher.study.trials]
    assert states == [TrialState.PRUNED if error is None else TrialState.COMPLETE for _, _, error in results]
    assert TrialState.PRUNED in states
    assert sum(summarize_search(searcher.study)["importance"].values()) == pytest.approx(1)


def test_searcher_resumes_the_interrupted_trial_within_the_same_budget(tmp_path):
    searcher, scheduler = build_searcher_and_scheduler(tmp_path / "optuna.db", trials=3)
    replay_trial(searcher, scheduler, "first")
    interrupted = searcher.suggest("second")
    searcher, scheduler = build_searcher_and_scheduler(tmp_path / "optuna.db", trials=3)
    assert searcher.suggest("again") == interrupted
    replay_trial(searcher, scheduler, "third")
    assert searcher.suggest("fourth") == Searcher.FINISHED
    assert searcher.summarize_budget() == {"max_trials": 3, "is_finished": False}  # one trial is still running


def run_planted_search(seed, trial_count, effect):
    """Return a TPE study in which only `rate` affects the error, by up to `effect` times the noise."""
    domains = {"rate": {"low": 1e-3, "high": 1e-1, "log": True}, "mode": list("abc"), "scenes": [1, 2], "fixed": [0]}
    sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=seed)
    study, rng = optuna.create_study(sampler=sampler), np.random.default_rng(seed)
    for _ in range(trial_count):
        trial = study.ask(build_distributions(domains))
        study.tell(trial, effect * (np.log10(trial.params["rate"]) + 2) ** 2 + rng.normal())
    return study


def test_importances_find_the_planted_setting():
    importances = [compute_importances(run_planted_search(seed, 24, effect=30)) for seed in range(10)]
    assert sum(importance.get("rate", 0) > 0.6 for importance in importances) >= 9
    assert not any("fixed" in importance for importance in importances)


def test_importances_are_withheld_without_evidence():
    assert compute_importances(run_planted_search(0, 10, effect=30)) == {}
    assert sum(bool(compute_importances(run_planted_search(seed, 24, effect=0))) for seed in range(20)) <= 2


def test_searcher_stops_at_the_time_budget():
    assert build_searcher_and_scheduler(minutes=1e-9)[0].suggest("late") == Searcher.FINISHED


def test_summary_lists_the_pareto_front_of_two_objectives():
    searcher, scheduler = build_searcher_and_scheduler(objectives=["error", "scenes"])
    points = [
        (parameters[0], error)
        for parameters, _, error in (replay_trial(searcher, scheduler, str(n)) for n in range(15))
    ]
    non_dominated = {p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points)}
    assert {points[number] for number in summarize_search(searcher.study)["front"]} == non_dominated


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.settings.learning_rat=[0.1]", "Did you mean 'learning_rate'"),
        ("search.settings.replay={low: 0, high: 2}", "stage2.replay is 2"),
        ("search.settings.steps=[1.5]", "not of type int"),
        ("search.settings.weight_decay={low: 0, high: 1, log: true}", "above 0 if log"),
        ("search.objectives=[scenes]", "search.objectives"),
        ("space.seed=[0,1]", "a search takes one"),
    ],
)
def test_settings_reject_an_invalid_search(override, message):
    with pytest.raises(SettingsError, match=message):
        load_settings("search", [override])
