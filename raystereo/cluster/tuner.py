"""Runs trials with Ray Tune. Each Tune trial is a lightweight driver that starts one Ray Train run."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.logger import JsonLoggerCallback
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import BasicVariantGenerator, Searcher

from raystereo.cluster import HEAD_NODE_RESOURCE
from raystereo.cluster.reporting import FINISHED_KEY, Metrics, TrialChannel, is_prunable, start_report_actor
from raystereo.cluster.trainer import Trainer, build_storage_arguments, start_shared_train_actors
from raystereo.errors import TrainingError, format_error
from raystereo.storage.files import hash_json
from raystereo.study.jobs import ModelJobs, TrainingJob
from raystereo.study.plan import Plan
from raystereo.study.store import MODEL_FILE

# Drivers reserve no CPU, or they could take all CPUs and deadlock waiting for their workers.
_DRIVER_RESOURCES = {"CPU": 0} | HEAD_NODE_RESOURCE

JobFactory = Callable[[dict[str, Any]], ModelJobs]  # from a Tune trial's config


def _report_metrics(metrics: Metrics, checkpoint: Any = None) -> None:
    # Loggers plot against `training_iteration`, which by default counts reports instead of training steps.
    tune.report(metrics | {"training_iteration": metrics["step"]}, checkpoint=checkpoint)


def _run_trial(config: dict[str, Any], build_jobs: JobFactory, trainer: Trainer, report_actor: Any) -> None:
    jobs, store = build_jobs(config), trainer.store
    store.clear_failures(jobs.keys)
    channel = TrialChannel(report_actor, tune.get_context().get_trial_id())
    with channel.forward_metrics(_report_metrics):
        trainer.run_model_jobs(jobs, trainer.allocation.cpus, channel)
    if channel.is_pruned():
        return
    if (summary := jobs.read_summary(store)) is None:
        raise TrainingError(jobs.read_error(store) or "the trial ended without a result")
    metrics = {name: value for name, value in summary.items() if value is not None}
    metrics |= {"step": summary["steps"], "scenes": config["scenes"], FINISHED_KEY: True}
    # Tune copies a checkpoint's whole directory, and the job's also holds its curves and evaluations.
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, MODEL_FILE).write_bytes(store.get_path(jobs.training.key, MODEL_FILE).read_bytes())
        _report_metrics(metrics, tune.Checkpoint.from_directory(directory))


class _TrialEndCallback(tune.Callback):
    def __init__(self, on_trial_end: Callable[[], None]) -> None:
        self._on_trial_end = on_trial_end

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._on_trial_end()

    on_trial_error = on_trial_complete


class _PruningCallback(tune.Callback):
    """Asks the trials that `scheduler` stops to return. Tune would kill them, which fails their tasks and Train run."""

    def __init__(self, scheduler: TrialScheduler, report_actor: Any) -> None:
        self._scheduler: Any = scheduler  # ASHA ignores the argument `tune_controller`, which callbacks do not get
        self._report_actor = report_actor

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self._scheduler.on_trial_add(None, trial)

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: Metrics, **info: Any) -> None:
        if is_prunable(result) and self._scheduler.on_trial_result(None, trial, result) == TrialScheduler.STOP:
            TrialChannel(self._report_actor, trial.trial_id).mark_pruned()


def run_tuner(
    build_jobs: JobFactory,
    param_space: dict[str, Any],
    tune_config: tune.TuneConfig,
    trainer: Trainer,
    on_trial_end: Callable[[], None],
    callbacks: Sequence[tune.Callback],
) -> dict[str, Exception]:
    """Run a Tune experiment, and return the error of each failed trial by the key of its training job."""

    def get_directory_name(trial: Trial) -> str:
        return build_jobs(trial.config).training.key.removeprefix("trials/")

    def get_trial_name(trial: Trial) -> str:
        # The trials of a search can differ in sampled settings alone, which only the directory's hash covers.
        return get_directory_name(trial) if is_search else build_jobs(trial.config).training.name

    is_search = isinstance(tune_config.search_alg, Searcher)
    report_actor, run_callbacks = start_report_actor(), list[tune.Callback]([JsonLoggerCallback()])
    trainable = tune.with_parameters(_run_trial, build_jobs=build_jobs, trainer=trainer, report_actor=report_actor)
    tuner = tune.Tuner(
        tune.with_resources(trainable, _DRIVER_RESOURCES),
        param_space=param_space,
        tune_config=replace(
            tune_config,
            scheduler=None,
            reuse_actors=True,
            trial_name_creator=get_trial_name,
            trial_dirname_creator=get_directory_name,
        ),
        run_config=tune.RunConfig(
            name=time.strftime("tune-%Y%m%d-%H%M%S"),
            verbose=0,
            callbacks=run_callbacks,
            **build_storage_arguments(trainer.store.root / "ray"),
        ),
    )
    # The constructor pickles its arguments into the study, and a user's callback may hold an API key.
    pruning_callback = _PruningCallback(tune_config.scheduler or FIFOScheduler(), report_actor)
    run_callbacks += [pruning_callback, *callbacks, _TrialEndCallback(on_trial_end)]
    start_shared_train_actors()
    result_grid = tuner.fit()
    ray.kill(report_actor)
    results = (result_grid[index] for index in range(len(result_grid)))
    return {
        build_jobs(result.config).training.key: result.error for result in results if result.config and result.error
    }


def run_grid(
    plan: Plan,
    trials: Sequence[ModelJobs],
    trainer: Trainer,
    on_trial_end: Callable[[], None],
    callbacks: Sequence[tune.Callback],
) -> None:
    """Run each of `trials` once, and record the failures in the store."""
    configs = [plan.get_trial_settings(cast(TrainingJob, jobs.training)) for jobs in trials]
    jobs_by_config = dict(zip(map(hash_json, configs), trials, strict=True))
    # A list of points instead of `grid_search`, because the pending trials are rarely a Cartesian product.
    generator = BasicVariantGenerator(points_to_evaluate=configs, max_concurrent=trainer.allocation.concurrent_trials)
    errors = run_tuner(
        lambda config: jobs_by_config[hash_json(config)],
        dict.fromkeys(configs[0]),
        tune.TuneConfig(search_alg=generator, num_samples=len(configs)),
        trainer,
        on_trial_end,
        callbacks,
    )
    manifests = trainer.store.read_model_manifests([jobs.keys for jobs in trials])
    for jobs in trials:
        if not all(job_key in manifests for job_key in jobs.keys):
            error = errors.get(jobs.training.key) or TrainingError("Ray Tune did not run the trial")
            jobs.record_failure(trainer.store, format_error(error))
