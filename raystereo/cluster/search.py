"""A hyperparameter search on Ray Tune, and its summary: the best trial, the parameter importances and `best.yaml`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState
from ray import tune

from raystereo.cluster.importance import compute_importances
from raystereo.cluster.searcher import ResumableOptunaSearch, build_distributions, build_scheduler, list_budgeted_trials
from raystereo.cluster.trainer import Trainer
from raystereo.cluster.tuner import JobFactory, run_tuner
from raystereo.formatting import format_count, format_percent
from raystereo.storage.cache import sync_local_copy
from raystereo.storage.files import hash_json
from raystereo.study.config import save_settings
from raystereo.study.grid import SpaceSettings
from raystereo.study.jobs import ModelJobs
from raystereo.study.plan import Plan
from raystereo.study.settings import SEARCHABLE_SETTINGS, StudySettings, get_searched_key
from raystereo.study.store import BEST_CONFIG_FILE
from raystereo.study.tables import SEARCH_TRIAL_COMPLETE
from raystereo.trial_key import VARIANT

DATABASE_FILE = "optuna.db"


def _evaluate_completed_trials(plan: Plan, trainer: Trainer, on_trial_end: Callable[[Plan], None]) -> None:
    """Evaluate the completed trials of earlier runs again, if the test scenes or the metrics have changed."""
    assert plan.search
    outcomes = zip(plan.trials, plan.search["trials"], strict=True)
    completed = [job for job, outcome in outcomes if outcome["state"] == SEARCH_TRIAL_COMPLETE]
    models = [jobs for jobs in plan.list_unfinished(completed) if jobs.is_trained(plan.store)]
    plan.store.clear_failures(job_key for jobs in models for job_key in jobs.keys)
    on_trial_end(plan)
    trainer.evaluate_models(models, trainer.allocation.cpus, lambda: on_trial_end(plan))


def _build_trial_config(plan: Plan, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of the sample `parameters`, under the names of the columns of results.parquet."""
    stage2_values = {get_searched_key(name): parameters[name] for name in parameters if name in SEARCHABLE_SETTINGS}
    return plan.get_trial_settings(plan.build_search_job(parameters)) | stage2_values


def _create_job_factory(plan: Plan, domains: dict[str, Any]) -> JobFactory:
    """Invert `_build_trial_config`. A config has resolved values, so its variant identifies the sampled ones."""
    trial_names = [name for name in domains if name in ("scenes", "injection", *SEARCHABLE_SETTINGS)]
    variant_domains = {name: domain for name, domain in domains.items() if name not in trial_names}
    points = (dict(zip(variant_domains, values, strict=True)) for values in product(*variant_domains.values()))
    space = plan.settings.get_space()
    points_by_variant = {space.format_variant(point): point for point in points}

    def build_jobs(config: dict[str, Any]) -> ModelJobs:
        values = {name: config[get_searched_key(name) if name in SEARCHABLE_SETTINGS else name] for name in trial_names}
        return plan.build_model_jobs(plan.build_search_job(points_by_variant[config.get(VARIANT, "")] | values))

    return build_jobs


def run_search(
    plan: Plan, trainer: Trainer, on_trial_end: Callable[[Plan], None], callbacks: Sequence[tune.Callback]
) -> Plan:
    """Run or resume the search, and return `plan` with the trials that have ended and their summary."""
    settings, root, domains = plan.settings, plan.store.root, plan.settings.get_search_domains()
    # The Optuna study's name depends on the settings and the data, but not on the budget, which can be extended.
    study_name = f"search-{hash_json([settings.search.objectives, domains, [job.key for job in plan.candidates]])}"
    space, build_config = build_distributions(domains), partial(_build_trial_config, plan)
    with sync_local_copy(root / DATABASE_FILE) as (database, upload_database):
        seed = settings.space.seed[0]
        searcher = ResumableOptunaSearch(space, settings.search, database, study_name, seed, build_config)

        def save_progress() -> Plan:
            upload_database()
            if grid := _build_confirmation_grid(searcher.study, settings):
                save_settings(root / BEST_CONFIG_FILE, grid)
            summary = summarize_search(searcher.study)
            summary["budget"] = searcher.summarize_budget()
            trials = [plan.build_search_job(trial["settings"]) for trial in summary["trials"]]
            return replace(plan, trials=trials, search=summary)

        _evaluate_completed_trials(save_progress(), trainer, on_trial_end)
        if searcher.has_budget():
            config = tune.TuneConfig(
                search_alg=searcher,
                scheduler=build_scheduler(settings.search),
                num_samples=-1,
                max_concurrent_trials=trainer.allocation.concurrent_trials,
            )
            build_jobs = _create_job_factory(plan, domains)
            run_tuner(build_jobs, {}, config, trainer, lambda: on_trial_end(save_progress()), callbacks)
        return save_progress()


def _get_best_trial(study: optuna.Study) -> FrozenTrial | None:
    return min(study.get_trials(states=[TrialState.COMPLETE]), key=lambda trial: trial.values[0], default=None)


def _format_parameters(parameters: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={value:.3g}" if isinstance(value, float) else f"{name}={value}" for name, value in parameters.items()
    )


def summarize_search(study: optuna.Study) -> dict[str, Any]:
    """Return the `search` object of `plan.json` and `answer.json`."""
    trials = [trial for trial in list_budgeted_trials(study) if trial.state.is_finished()]
    best, importances = _get_best_trial(study), compute_importances(study)
    pareto_front = sorted(study.best_trials, key=lambda trial: trial.values[::-1]) if best else []
    states = [trial.state for trial in trials]
    sentence = (
        f"Of {format_count(len(trials), 'trial')}, {states.count(TrialState.COMPLETE)} finished, "
        f"{states.count(TrialState.PRUNED)} pruned and {states.count(TrialState.FAIL)} failed."
    )
    if best:
        parameters = _format_parameters(best.params)
        sentence += f" The best has a validation error of {best.values[0]:.2f} px, with {parameters}."
        if len(study.directions) > 1:
            points = [f"{trial.values[0]:.2f} px at {trial.params['scenes']} scenes" for trial in pareto_front]
            sentence += f" The Pareto front: {', '.join(points)}."
        if importances:
            percentages = [f"{name} {format_percent(importance)}" for name, importance in importances.items()]
            sentence += f" What mattered: {', '.join(percentages)}."
        else:
            sentence += " These trials are too few to tell which settings matter."
        sentence += f" The best of many is partly luck, so this is no verdict: run {BEST_CONFIG_FILE} to confirm it."
    return {
        "sentence": sentence,
        "study": study.study_name,
        "varied": list(trials[0].params) if trials else [],
        "trials": [
            {"number": t.number, "state": t.state.name.lower(), "error": t.values and t.values[0], "settings": t.params}
            for t in trials
        ],
        "best": best and best.number,
        "front": [trial.number for trial in pareto_front],
        "importance": importances,
    }


def _build_confirmation_grid(study: optuna.Study, settings: StudySettings) -> StudySettings | None:
    """Return a grid of the best injection mode and its control at every scene count, with three unused seeds."""
    best = _get_best_trial(study)
    if best is None:
        return None
    seeds = [settings.space.seed[0] + offset for offset in (1, 2, 3)]
    space = SpaceSettings(settings.space.scenes, [best.params["injection"]], path=settings.space.path, seed=seeds)
    return replace(settings.apply_search_parameters(best.params), space=space)
