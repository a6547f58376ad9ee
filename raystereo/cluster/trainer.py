"""Runs the jobs of a model: training and evaluation as one Ray Train run, or evaluation alone as a Ray task."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer

from raystereo.cluster.backend import NoSetupBackendConfig
from raystereo.cluster.fail_fast import FailFastCallback
from raystereo.cluster.progress_bars import show_progress_bar
from raystereo.cluster.reporting import TrialChannel
from raystereo.cluster.resources import ResourceAllocation
from raystereo.cluster.worker import evaluate_stored_model, train_loop_per_worker
from raystereo.errors import RaystereoError, format_error
from raystereo.storage.paths import RemotePath, StoragePath
from raystereo.study.jobs import ModelJobs
from raystereo.study.resource_settings import ResourceSettings
from raystereo.study.store import Store

MAX_TASK_RETRIES = 10  # after a lost worker or node

_MAX_RESTARTS = 2  # per Train run; the job fails if a run uses them all without advancing its step


def build_storage_arguments(directory: StoragePath) -> dict[str, Any]:
    """Return the keyword arguments that make a `RunConfig` write to `directory`."""
    if isinstance(directory, RemotePath):
        return {"storage_path": directory.arrow_path, "storage_filesystem": directory.file_system}
    return {"storage_path": str(directory)}


def start_shared_train_actors() -> None:
    """Create the named actors that Train runs share. If two runs race to create one, the dashboard lists a failure."""
    with suppress(ImportError):  # these functions are private, and a Train run calls them anyway
        from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import (
            get_or_create_autoscaling_coordinator,
        )
        from ray.train.v2._internal.state.state_actor import get_or_create_state_actor

        get_or_create_state_actor()
        get_or_create_autoscaling_coordinator()


@dataclass(frozen=True)
class Trainer:
    store: Store
    resources: ResourceSettings
    allocation: ResourceAllocation
    progress_actor: Any

    def run_model_jobs(self, jobs: ModelJobs, cpus_per_worker: int, channel: TrialChannel | None = None) -> None:
        """Run those of `jobs` that are incomplete, and record a failure in the store. Only a trial has a `channel`."""
        if not jobs.is_trained(self.store):
            self._train(jobs, cpus_per_worker, channel)
        # The Train worker has also evaluated the model, unless it was lost or the model was trained earlier.
        if jobs.is_trained(self.store) and not (jobs.read_summary(self.store) or jobs.read_error(self.store)):
            self.evaluate_models([jobs], cpus_per_worker)

    def evaluate_models(
        self, models: Sequence[ModelJobs], cpu_count: int, on_model_end: Callable[[], None] = lambda: None
    ) -> None:
        """Evaluate trained `models` as tasks with the resources of a training worker. Record failures in the store."""
        # The default strategy keeps a task out of the placement group of a Tune trial's driver, which has no CPU.
        evaluate = ray.remote(evaluate_stored_model).options(
            name="evaluation",
            num_cpus=cpu_count,
            num_gpus=self.allocation.gpus,
            max_retries=MAX_TASK_RETRIES,
            scheduling_strategy="DEFAULT",
        )
        queued, running = list(reversed(models)), dict[Any, ModelJobs]()
        while queued or running:
            while queued and len(running) < self.allocation.concurrent_trials:
                jobs = queued.pop()
                running[evaluate.remote(jobs, self.store, cpu_count)] = jobs
            (object_ref,), _ = ray.wait(list(running))
            jobs = running.pop(object_ref)
            try:
                ray.get(object_ref)
            except RayError as error:
                jobs.record_failure(self.store, format_error(error.cause if isinstance(error, RayTaskError) else error))
            on_model_end()

    def _train(self, jobs: ModelJobs, cpus_per_worker: int, channel: TrialChannel | None) -> None:
        """Preempted runs are retried as long as the step advances."""
        job = jobs.training
        with show_progress_bar(self.progress_actor, job.name, job.key) as cancel_progress_bar:
            step = self.store.read_state(job.key).get("step", 0)
            while (error := self._fit(jobs, cpus_per_worker, channel)) and not jobs.is_trained(self.store):
                previous_step, step = step, self.store.read_state(job.key).get("step", 0)
                if isinstance(error, RaystereoError) or step <= previous_step:
                    self.store.record_failure(job.key, str(error).strip().splitlines()[-1])
                    cancel_progress_bar()
                    return

    def _fit(self, jobs: ModelJobs, cpus_per_worker: int, channel: TrialChannel | None) -> Exception | None:
        """Start one Train run, and return its error, or None.

        The job saves its checkpoints in the store and reports none to Ray Train, which would otherwise resume any
        earlier run with the same name, regardless of its settings.
        """
        allocation, job = self.allocation, jobs.training
        # As `train_loop_config`, the job would also be unpickled by the controller, which would import PyTorch.
        loop = partial(train_loop_per_worker, jobs, self.store, cpus_per_worker, self.resources, self.progress_actor)
        trainer = TorchTrainer(
            (lambda: channel.run_train_loop(loop)) if channel else (lambda: loop()),
            torch_config=cast(TorchConfig, NoSetupBackendConfig()),
            scaling_config=ScalingConfig(
                num_workers=allocation.workers,
                use_gpu=allocation.gpus > 0,
                resources_per_worker={"CPU": cpus_per_worker} | ({"GPU": allocation.gpus} if allocation.gpus else {}),
            ),
            run_config=RunConfig(
                name=job.name,
                failure_config=FailureConfig(max_failures=_MAX_RESTARTS),
                callbacks=[cast(Any, FailFastCallback())],
                **build_storage_arguments(self.store.root / "ray" / job.key),
            ),
        )
        try:
            trainer.fit()
        except TrainingFailedError as error:
            return getattr(error, "controller_failure", error)
        return None
