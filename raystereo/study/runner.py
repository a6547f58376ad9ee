"""Run the pending jobs of a plan in dependency order on an executor, and keep its tables and report current."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Protocol

from raystereo.errors import OutputError, TrainingError
from raystereo.evaluation.metrics import Row
from raystereo.storage.paths import StoragePath, resolve_path
from raystereo.study.archive import find_outdated_results
from raystereo.study.config import save_settings
from raystereo.study.jobs import CheckJob, ModelJobs, ShardJob
from raystereo.study.lock import lock_study
from raystereo.study.plan import Plan
from raystereo.study.pretrained import ImportJob
from raystereo.study.store import CONFIG_FILE, Store
from raystereo.study.tables import build_trial_rows, write_tables

logger = logging.getLogger(__name__)

Task = CheckJob | ShardJob

_MAX_PUBLISH_TIME_FRACTION = 0.1  # of wall-clock time; throttles publishing between trials


class Executor(Protocol):
    @property
    def concurrency(self) -> int: ...

    def run_tasks(self, tasks: Sequence[Task]) -> None:
        """Run `tasks` and raise the first exception."""

    def run_model_jobs(self, jobs: ModelJobs) -> None:
        """Run those of `jobs` that are incomplete. A failure is recorded in the store, not raised."""

    def run_trials(self, plan: Plan, on_trial_end: Callable[[Plan], None]) -> Plan:
        """Train and evaluate the unfinished trials, recording failures in the store without stopping.

        Returns `plan` or, for a search, a copy of it with the sampled trials.
        """


def select_store(config: str | StoragePath, out: str | StoragePath | None) -> Store:
    """`out` defaults to the study that contains `config`, if any, and otherwise to studies/CONFIG."""
    path = resolve_path(config)
    if not out and path.is_file() and Store(path.parent).is_study():
        return Store(path.parent)
    return Store(out or resolve_path(os.environ.get("RAYSTEREO_STUDIES") or "studies") / path.stem)


class _ResultPublisher:
    """Writes the config, the tables and the report to the study directory."""

    def __init__(self, plan: Plan, write_report: Callable[[StoragePath], object]) -> None:
        self.plan, self._write_report, self._next_publish_time = plan, write_report, 0.0

    def publish_results(self) -> None:
        start_time = time.monotonic()
        save_settings(self.plan.store.root / CONFIG_FILE, self.plan.settings)
        write_tables(self.plan)
        self._write_report(self.plan.store.root)
        self._next_publish_time = start_time + (time.monotonic() - start_time) / _MAX_PUBLISH_TIME_FRACTION

    def on_trial_end(self, plan: Plan) -> None:
        self.plan = plan
        if time.monotonic() >= self._next_publish_time:
            with suppress(OutputError):  # an edited report must not stop the trials; the last publication reports it
                self.publish_results()


def _run_stage1_jobs(plan: Plan, executor: Executor) -> None:
    """If the training of only some variants' Stage 1 fails, the study continues, and their trials fail."""
    failure_count = 0
    for jobs in plan.list_unfinished(plan.stage1_jobs):
        executor.run_model_jobs(jobs)
        if jobs.read_summary(plan.store) is None:
            failure_count += 1
            if jobs.is_trained(plan.store) or failure_count == len(plan.stage1_jobs):
                raise TrainingError(f"Stage 1 failed: {jobs.read_error(plan.store)}")


def _run_pending_jobs(plan: Plan, executor: Executor, publisher: _ResultPublisher) -> None:
    # A checkpoint is copied to the store by this process, because the workers may be unable to read its path.
    for job in plan.filter_pending(plan.stage1_jobs):
        if isinstance(job, ImportJob):
            job.run(plan.store)
    executor.run_tasks(plan.filter_pending(plan.list_required_shards()))
    _run_stage1_jobs(plan, executor)
    publisher.plan = executor.run_trials(plan, publisher.on_trial_end)


def run_study(
    plan: Plan,
    start_executor: Callable[[Plan], AbstractContextManager[Executor]],
    write_report: Callable[[StoragePath], object],
) -> list[Row]:
    """Return a row for each trial, including failed ones. A failure in a job that all trials depend on is raised."""
    publisher = _ResultPublisher(plan, write_report)
    with lock_study(plan.store):
        if outdated_results := find_outdated_results(plan):
            logger.warning(outdated_results.message, extra={"is_in_printed_plan": True})
            outdated_results.write_archive()
        if plan.is_done():
            publisher.publish_results()
            return build_trial_rows(plan)
        with start_executor(plan) as executor:
            # Check the data before publishing, so that a rejected run preserves the previous run's tables.
            executor.run_tasks(plan.filter_pending(plan.checks))
            plan = publisher.plan = replace(plan, concurrency=executor.concurrency)
            unfinished = plan.list_unfinished(plan.models)
            plan.store.clear_failures(job_key for jobs in unfinished for job_key in jobs.keys)
            publisher.publish_results()
            try:
                _run_pending_jobs(plan, executor, publisher)
            finally:
                publisher.publish_results()
    return build_trial_rows(publisher.plan)
