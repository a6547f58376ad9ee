"""An executor that runs jobs in the current process, without Ray. It trains one model at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext

from raystereo.cpu import count_scene_threads
from raystereo.model.hardware import select_device
from raystereo.study.jobs import ModelJobs
from raystereo.study.plan import Plan
from raystereo.study.runner import Task
from raystereo.training.loop import WorkerContext


class LocalExecutor:
    concurrency = 1

    def __init__(self, plan: Plan) -> None:
        resources, self._store = plan.settings.resources, plan.store
        device = select_device(allow_gpu=resources.gpus_per_worker != 0)
        self._worker = WorkerContext(
            device, 0, 1, resources.cpus_per_worker, resources.compile, resources.checkpoint_seconds
        )

    def run_tasks(self, tasks: Sequence[Task]) -> None:
        # Rendering and decoding release the GIL. On an exception, `map` cancels the tasks that have not started.
        with ThreadPoolExecutor(count_scene_threads()) as pool:
            list(pool.map(lambda task: task.run(self._store), tasks))

    def run_model_jobs(self, jobs: ModelJobs) -> None:
        try:
            jobs.run(self._store, self._worker)
        except Exception:
            if jobs.read_error(self._store) is None:  # the failure could not be recorded, as on a full disk
                raise

    def run_trials(self, plan: Plan, on_trial_end: Callable[[Plan], None]) -> Plan:
        for jobs in plan.list_unfinished(plan.trials):
            self.run_model_jobs(jobs)
            on_trial_end(plan)
        return plan


def start_local_executor(plan: Plan) -> AbstractContextManager[LocalExecutor]:
    return nullcontext(LocalExecutor(plan))
