"""Replays a search on the validation curves of a recorded grid: the real searcher and scheduler, with no training."""

import json
from pathlib import Path
from types import SimpleNamespace

from ray.tune.schedulers import TrialScheduler

from raystereo.cluster.searcher import ResumableOptunaSearch, build_distributions, build_scheduler
from raystereo.study.settings import SearchSettings

_GRID = json.loads((Path(__file__).parents[1] / "cluster" / "recorded_grid.json").read_text())
_AXES = ("scenes", "injection", "learning_rate")
RECORDED_TRIALS = {tuple(trial[axis] for axis in _AXES): trial["validation_epe"] for trial in _GRID["cells"]}


def build_searcher_and_scheduler(database=None, seed=0, **overrides):
    scenes, modes, rates = (list(dict.fromkeys(values)) for values in zip(*RECORDED_TRIALS, strict=True))
    settings = SearchSettings(**{"trials": len(RECORDED_TRIALS), "settings": {"learning_rate": rates}} | overrides)
    space = build_distributions({"scenes": scenes, "injection": modes} | settings.settings)
    return ResumableOptunaSearch(space, settings, database, "replay", seed), build_scheduler(settings)


def replay_trial(searcher, scheduler, trial_id):
    """Run the next trial. Return its parameters, the fraction of its steps that ran, and its error (None if pruned)."""
    config, trial = searcher.suggest(trial_id), SimpleNamespace(trial_id=trial_id)
    parameters = tuple(config[axis] for axis in _AXES)
    errors = RECORDED_TRIALS[parameters]
    scheduler.on_trial_add(None, trial)
    for count in range(1, len(errors) + 1):
        result = {"validation_epe": min(errors[:count]), "percent": 100 * count // len(errors)}
        searcher.on_trial_result(trial_id, result)
        if scheduler.on_trial_result(None, trial, result) == TrialScheduler.STOP:
            searcher.on_trial_complete(trial_id, result)
            return parameters, result["percent"] / 100, None
    searcher.on_trial_complete(trial_id, {"validation_epe": min(errors), "scenes": parameters[0], "finished": True})
    return parameters, 1.0, min(errors)


def count_steps_to_near_optimum(seed):
    """Return the fraction of the grid's steps that the search needs to complete a trial within 5% of the best."""
    searcher, scheduler = build_searcher_and_scheduler(seed=seed)
    target_error, total_fraction = 1.05 * min(map(min, RECORDED_TRIALS.values())), 0.0
    for index in range(len(RECORDED_TRIALS)):
        _, step_fraction, error = replay_trial(searcher, scheduler, str(index))
        total_fraction += step_fraction / len(RECORDED_TRIALS)
        if error is not None and error <= target_error:
            return total_fraction
    return float("inf")
