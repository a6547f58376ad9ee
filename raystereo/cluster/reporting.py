"""Carries the metrics of a Train run to its Tune trial, and the decision to prune the trial back to the run.

Ray's `TuneReportCallback` has no return path, so Tune could only kill a pruned run. It also deadlocks if the trial
reports its final result while a slow callback delays an earlier one.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero

from raystereo.cluster import HEAD_NODE_RESOURCE

# Keys of the results that a trial reports. Only validations have PERCENT_KEY, and only the last one has FINISHED_KEY.
ERROR_KEY, PERCENT_KEY, FINISHED_KEY = "validation_epe", "percent", "finished"

Metrics = dict[str, Any]


def is_prunable(metrics: Metrics) -> bool:
    """Return whether `metrics` are of a validation before the last step."""
    return metrics.get(PERCENT_KEY, 100) < 100


class _ReportActor:
    """A queue of metrics for each trial of a Tune experiment."""

    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[Metrics | None]] = defaultdict(asyncio.Queue)
        self._pruned_ids: set[str] = set()

    async def send(self, trial_id: str, metrics: Metrics | None) -> bool:
        """Return whether the trial is pruned. If it can be, first wait until Tune has decided that."""
        self._queues[trial_id].put_nowait(metrics)
        if metrics and is_prunable(metrics):
            await self._queues[trial_id].join()
        return trial_id in self._pruned_ids

    async def receive(self, trial_id: str) -> Metrics | None:
        return await self._queues[trial_id].get()

    async def acknowledge(self, trial_id: str) -> None:
        self._queues[trial_id].task_done()

    async def mark_pruned(self, trial_id: str) -> None:
        self._pruned_ids.add(trial_id)

    async def is_pruned(self, trial_id: str) -> bool:
        return trial_id in self._pruned_ids


def start_report_actor() -> Any:
    options = {"num_cpus": 0, "resources": HEAD_NODE_RESOURCE, "max_concurrency": 100_000, "enable_task_events": False}
    return ray.remote(_ReportActor).options(**options).remote()


class _TrialPruned(BaseException):
    """Unwinds the training loop. It is no `Exception`, which the job would record as its failure."""


@dataclass(frozen=True)
class TrialChannel:
    actor: Any  # from `start_report_actor`
    trial_id: str

    def run_train_loop(self, train_loop: Callable[..., None]) -> None:
        """In each Train worker, run `train_loop(report=...)` until it returns or the trial is pruned."""
        context = ray.train.get_context()

        def report_metrics(metrics: Metrics) -> None:
            # Not `ray.train.report`: if the run ends just after that call, the dashboard can list it as a failed task.
            is_pruned = context.get_world_rank() == 0 and ray.get(self.actor.send.remote(self.trial_id, metrics))
            if broadcast_from_rank_zero(is_pruned) if context.get_world_size() > 1 else is_pruned:
                raise _TrialPruned

        with suppress(_TrialPruned):
            train_loop(report=report_metrics)

    @contextmanager
    def forward_metrics(self, report: Callable[[Metrics], None]) -> Iterator[None]:
        """In the Tune trial, call `report` from a thread for each of the run's metrics, all before the block exits."""

        def run_relay() -> None:
            while (metrics := ray.get(self.actor.receive.remote(self.trial_id))) is not None:
                report(metrics)
                self.actor.acknowledge.remote(self.trial_id)

        relay_thread = threading.Thread(target=run_relay, daemon=True)
        relay_thread.start()
        try:
            yield
        finally:
            self.actor.send.remote(self.trial_id, None)
            relay_thread.join()

    def mark_pruned(self) -> None:
        ray.get(self.actor.mark_pruned.remote(self.trial_id))

    def is_pruned(self) -> bool:
        return ray.get(self.actor.is_pruned.remote(self.trial_id))
