"""Terminal output of a study's status: one updating line during a run, and the details for `raystereo status`."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from raystereo.cli.output import MAX_LISTED_TRIALS, print_fields
from raystereo.errors import DataError
from raystereo.formatting import format_count, format_duration
from raystereo.storage.paths import StoragePath
from raystereo.study.status import RUNNING, WAITING, SearchBudget, StudyStatus, read_status
from raystereo.study.store import Store
from raystereo.trial_key import DONE, FAILED, PRUNED

_POLL_INTERVAL_S = 2.0
_LOG_INTERVAL_S = 30.0  # used if stdout is not a terminal
_MAX_POLLING_TIME_FRACTION = 0.02


def _format_trial_counts(status: StudyStatus) -> str:
    counts = {state: len(status.filter_trials(state)) for state in (DONE, RUNNING, FAILED, PRUNED, WAITING)}
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count or state not in (PRUNED, WAITING))


def _format_budget(budget: SearchBudget, trial_count: int) -> str:
    trials = f"{trial_count} of {budget.max_trials} trials" if budget.max_trials else format_count(trial_count, "trial")
    return f"{trials} started" + (f"; each run starts trials for {budget.minutes:g} min" if budget.minutes else "")


def _format_progress(status: StudyStatus) -> str:
    if status.stored_shard_count < status.shard_count:
        return f"Scenes: {status.stored_shard_count} of {status.shard_count} shards stored"
    stage1, remaining_s = status.stage1, status.estimate_remaining_seconds()
    if stage1.status != DONE:
        model_count = len(status.stage1_jobs)
        position = f" ({status.stage1_jobs.index(stage1) + 1} of {model_count})" if model_count > 1 else ""
        text = f"Stage 1{position}: " + (f"step {stage1.step} of {stage1.steps}" if stage1.steps else "scoring")
    else:
        max_trials = status.budget and status.budget.max_trials
        text = f"Stage 2: {_format_trial_counts(status)}" + (f", of {max_trials}" if max_trials else "")
    return text + (f"; about {format_duration(remaining_s)} left" if remaining_s else "")


def print_status(console: Console, study: StoragePath, status: StudyStatus) -> None:
    stage1_jobs, remaining_s = status.stage1_jobs, status.estimate_remaining_seconds()
    state = (
        "running" if status.is_live else "finished" if status.is_finished else "stopped; run the same command to resume"
    )
    fields = [("Study", f"{study}: {state}")]
    if status.stored_shard_count < status.shard_count:
        fields.append(("Scenes", f"{status.stored_shard_count} of {status.shard_count} shards stored"))
    for job in stage1_jobs:
        prefix = f"{job.name}: " if len(stage1_jobs) > 1 else ""
        fields.append(("Stage 1", prefix + job.status + (f", step {job.step} of {job.steps}" if job.steps else "")))
    if status.budget:
        fields.append(("Search", _format_budget(status.budget, len(status.trials))))
    fields.append(("Trials", _format_trial_counts(status)))
    running, failed = (status.filter_trials(state)[:MAX_LISTED_TRIALS] for state in (RUNNING, FAILED))
    fields += [("  running", f"{trial.name}: step {trial.step} of {trial.steps}") for trial in running]
    fields += [("  failed", f"{job.name}: {job.error}") for job in (*stage1_jobs, *failed) if job.error]
    if remaining_s:
        fields.append(("Time left", f"about {format_duration(remaining_s)} of training"))
    print_fields(console, fields)


@contextmanager
def show_study_progress(console: Console, store: Store) -> Iterator[None]:
    stopped = threading.Event()

    def poll_status(live: Live) -> None:
        interval_s = _POLL_INTERVAL_S
        while not stopped.wait(interval_s):
            start = time.monotonic()
            with suppress(DataError, OSError):  # the study has not started, or the run itself will report the error
                if (status := read_status(store)).is_live and status.is_current:
                    (live.update if console.is_terminal else console.print)(Text(_format_progress(status)))
                    live.refresh()
            min_interval_s = _POLL_INTERVAL_S if console.is_terminal else _LOG_INTERVAL_S
            throttled_s = (time.monotonic() - start) / _MAX_POLLING_TIME_FRACTION
            interval_s = min(max(min_interval_s, throttled_s), _LOG_INTERVAL_S)

    with Live(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as live:
        thread = threading.Thread(target=poll_status, args=(live,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
