"""A progress bar for each training run in the Ray dashboard.

The dashboard has no page for Train runs or Tune trials, but a job's page draws one bar per task name. So each run
submits ten tasks under its name, and one of them finishes after each tenth of the run's steps.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray

from raystereo.cluster import HEAD_NODE_RESOURCE

_SEGMENT_COUNT = 10


class _ProgressActor:
    def __init__(self) -> None:
        self._segments: dict[str, list[asyncio.Event]] = defaultdict(
            lambda: [asyncio.Event() for _ in range(_SEGMENT_COUNT)]
        )

    async def wait_for_segment(self, job_key: str, index: int) -> None:
        await self._segments[job_key][index].wait()

    async def set_step(self, job_key: str, step: int, total_steps: int) -> None:
        for segment in self._segments[job_key][: _SEGMENT_COUNT * step // total_steps]:
            segment.set()


def start_progress_actor() -> Any:
    options = {"num_cpus": 0, "resources": HEAD_NODE_RESOURCE, "max_concurrency": 100_000}
    return ray.remote(_ProgressActor).options(**options).remote()


@contextmanager
def show_progress_bar(progress_actor: Any, name: str, job_key: str) -> Iterator[Callable[[], None]]:
    """Yield a function that fails the incomplete segments. Otherwise they finish on exit, also for a pruned run."""
    wait_for_segment = progress_actor.wait_for_segment.options(name=name)
    segments = [wait_for_segment.remote(job_key, index) for index in range(_SEGMENT_COUNT)]

    def cancel_segments() -> None:
        for segment in segments:
            ray.cancel(segment)
        ray.wait(segments, num_returns=_SEGMENT_COUNT)

    yield cancel_segments
    update_progress_bar(progress_actor, job_key, 1, 1)
    ray.wait(segments, num_returns=_SEGMENT_COUNT)


def update_progress_bar(progress_actor: Any, job_key: str, step: int, total_steps: int) -> None:
    progress_actor.set_step.options(enable_task_events=False).remote(job_key, step, total_steps)
