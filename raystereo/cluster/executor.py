"""Runs a study's jobs on Ray: rendering and checks as tasks, training with Ray Train, and trials with Ray Tune."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raystereo.cluster import HEAD_NODE_RESOURCE
from raystereo.cluster.autoscaler import monitor_autoscaler
from raystereo.cluster.gpu_sharing import count_trials_per_gpu
from raystereo.cluster.progress_bars import start_progress_actor
from raystereo.cluster.resources import (
    ResourceAllocation,
    allocate_resources,
    get_head_memory,
    get_node_types,
    list_cpu_nodes,
)
from raystereo.cluster.search import run_search
from raystereo.cluster.session import connect_to_ray, redirect_process_output, redirect_ray_output
from raystereo.cluster.tracking import open_trackers
from raystereo.cluster.trainer import MAX_TASK_RETRIES, Trainer
from raystereo.cluster.tuner import run_grid
from raystereo.errors import TrainingError, format_error
from raystereo.model.hardware import get_gpu_memory, set_thread_count
from raystereo.storage.cache import sync_local_copy
from raystereo.study.interrupts import run_watchdog
from raystereo.study.jobs import ModelJobs
from raystereo.study.lock import require_study_visible
from raystereo.study.plan import Plan
from raystereo.study.runner import Task
from raystereo.study.store import Store

logger = logging.getLogger(__name__)

LOG_FILE = "ray.log"

_LOG_UPLOAD_INTERVAL_S = 10.0


def _run_task(task: Task, store: Store) -> None:
    require_study_visible(store)
    set_thread_count(1)
    task.run(store)


def _run_model_jobs(jobs: ModelJobs, trainer: Trainer) -> None:
    require_study_visible(trainer.store)
    trainer.run_model_jobs(jobs, trainer.allocation.stage1_cpus)


def _wait_for_tasks(object_refs: list[Any]) -> None:
    try:
        ray.get(object_refs)
    except RayTaskError as error:
        raise error.cause from None
    except RayError as error:
        raise TrainingError(format_error(error)) from error


@dataclass(frozen=True)
class RayExecutor:
    trainer: Trainer
    callbacks: Sequence[Any] = ()  # for Ray Tune

    @property
    def allocation(self) -> ResourceAllocation:
        return self.trainer.allocation

    @property
    def concurrency(self) -> int:
        return self.allocation.concurrent_trials

    def run_tasks(self, tasks: Sequence[Task]) -> None:
        selector, store = self.allocation.task_label_selector, self.trainer.store
        run_task = ray.remote(num_cpus=1, max_retries=MAX_TASK_RETRIES, label_selector=selector)(_run_task)
        _wait_for_tasks([run_task.options(name=task.key.partition("/")[0]).remote(task, store) for task in tasks])

    def run_model_jobs(self, jobs: ModelJobs) -> None:
        """Start the Train run from a task, as Tune does for a trial, so that Ctrl-C interrupts this process cleanly.

        In the main thread, Ray Train installs a permanent SIGINT handler that exits with 0. In another thread it
        would still be using Ray during `ray.shutdown()`, which can terminate the process with exit code 1.
        """
        driver = ray.remote(num_cpus=0, resources=HEAD_NODE_RESOURCE, max_calls=1, max_retries=0)(_run_model_jobs)
        _wait_for_tasks([driver.options(name="driver").remote(jobs, self.trainer)])

    def run_trials(self, plan: Plan, on_trial_end: Callable[[Plan], None]) -> Plan:
        if plan.candidates:
            return run_search(plan, self.trainer, on_trial_end, self.callbacks)
        unfinished = plan.list_unfinished(plan.trials)
        untrained_keys = {job.key for job in plan.filter_pending(plan.trials)}
        trained = [jobs for jobs in unfinished if jobs.training.key not in untrained_keys]
        self.trainer.evaluate_models(trained, self.allocation.cpus, lambda: on_trial_end(plan))
        if untrained := [jobs for jobs in unfinished if jobs.training.key in untrained_keys]:
            run_grid(plan, untrained, self.trainer, lambda: on_trial_end(plan), self.callbacks)
        return plan


def _require_shared_storage(store: Store) -> None:
    """Check that the other live nodes can read `store`. Nodes that join later check it before each job."""
    check_node, current_id = ray.remote(num_cpus=0)(require_study_visible), ray.get_runtime_context().get_node_id()
    strategies = [
        NodeAffinitySchedulingStrategy(node_id, soft=True) for node_id in list_cpu_nodes() if node_id != current_id
    ]
    _wait_for_tasks([check_node.options(scheduling_strategy=strategy).remote(store) for strategy in strategies])


@contextmanager
def start_ray_executor(
    plan: Plan, capture_output: bool = False, callbacks: Sequence[Any] = ()
) -> Iterator[RayExecutor]:
    """Connect to Ray and yield an executor. Ray's output is appended to the study's `LOG_FILE`.

    With `capture_output`, so is everything else that this process writes to stdout and stderr.
    """
    with (
        sync_local_copy(plan.store.root / LOG_FILE) as (log_path, upload_log),
        run_watchdog(upload_log, _LOG_UPLOAD_INTERVAL_S),  # so that a killed run leaves its log
        (redirect_process_output if capture_output else redirect_ray_output)(log_path),
        connect_to_ray() as dashboard_address,
        open_trackers(plan.settings.tracking, plan.store.root.name, callbacks) as tune_callbacks,
        monitor_autoscaler(plan.settings.resources.worker_timeout_minutes),
    ):
        node_types = plan.settings.resources.node_types or get_node_types()
        trials_per_gpu = count_trials_per_gpu(plan, get_gpu_memory())
        allocation = allocate_resources(plan.settings, node_types, get_head_memory(), trials_per_gpu)
        _require_shared_storage(plan.store)
        gpu_text = f" and {allocation.gpus:g} GPU" if allocation.gpus else ""
        logger.info(
            "Ray runs %d at a time, each trial on %d × %d CPU%s; its log is %s",
            allocation.concurrent_trials,
            allocation.workers,
            allocation.cpus,
            gpu_text,
            LOG_FILE,
        )
        if dashboard_address:
            logger.info("Dashboard: http://%s (its token: ray get-auth-token)", dashboard_address)
        yield RayExecutor(
            Trainer(plan.store, plan.settings.resources, allocation, start_progress_actor()), tune_callbacks
        )
