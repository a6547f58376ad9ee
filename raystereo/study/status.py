"""The progress of a study, read from its store only."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import yaml

from raystereo.study.lock import get_active_run_id
from raystereo.study.store import CONFIG_FILE, Store
from raystereo.trial_key import DONE, FAILED, PRUNED

RUNNING, WAITING = "running", "waiting"

_SEARCH_TRIAL_FAILED = "fail"  # Optuna's name of the state
_TRIAL_STARTUP_GRACE_S = 30.0  # a trial that ended this recently counts as active while its successor starts


@dataclass(frozen=True)
class JobStatus:
    """The progress of Stage 1 or a trial. `status` is RUNNING or WAITING until it is evaluated or fails."""

    name: str
    status: str
    step: int
    steps: int
    pixels_per_step: int
    seconds: float  # elapsed training time
    error: str | None = None
    ended_at: float = 0.0

    @property
    def remaining_pixels(self) -> int:
        return (self.steps - self.step) * self.pixels_per_step if self.status in (RUNNING, WAITING) else 0


@dataclass(frozen=True)
class SearchBudget:
    max_trials: int | None  # over all runs
    minutes: float | None  # of each run
    deadline: float | None = None  # the Unix time at which the latest run starts no more trials
    is_finished: bool = False  # the budget is spent, and no trial was interrupted


@dataclass(frozen=True)
class StudyStatus:
    is_live: bool  # a run holds an unexpired lease
    is_current: bool  # plan.json was written by that run, not by an earlier one
    stored_shard_count: int
    shard_count: int
    stage1_jobs: list[JobStatus]  # they run one after another
    trials: list[JobStatus]
    budget: SearchBudget | None  # of a search, whose `trials` omit those that are not sampled yet
    max_concurrency: int

    @property
    def stage1(self) -> JobStatus:
        """The first Stage 1 that is not done, or else the last one."""
        return next((job for job in self.stage1_jobs if job.status != DONE), self.stage1_jobs[-1])

    @property
    def is_finished(self) -> bool:
        """Whether the same command would do no more work. It retries the failed trials of a grid only."""
        if self.budget:
            return self.stage1.status == DONE and self.budget.is_finished and not self.filter_trials(WAITING)
        return all(job.status == DONE for job in (*self.stage1_jobs, *self.trials))

    def filter_trials(self, status: str) -> list[JobStatus]:
        return [trial for trial in self.trials if trial.status == status]

    def estimate_remaining_seconds(self) -> float | None:
        """Extrapolate the training time from the throughput so far. None while nothing indicates it."""
        stage1_s_per_pixel = _compute_seconds_per_pixel(self.stage1_jobs)
        stage1_seconds = stage1_s_per_pixel * sum(job.remaining_pixels for job in self.stage1_jobs)
        if self.budget:
            search_seconds = self._estimate_search_seconds(self.budget)
            return None if search_seconds is None else stage1_seconds + search_seconds
        if not (trial_s_per_pixel := _compute_seconds_per_pixel(self.trials) or stage1_s_per_pixel):
            return None
        return stage1_seconds + trial_s_per_pixel * self._estimate_makespan(
            [trial.remaining_pixels for trial in self.trials]
        )

    def _estimate_makespan(self, durations: Sequence[float]) -> float:
        """Return how long trials of `durations` take together, in the same unit."""
        active_count = sum(
            trial.status == RUNNING or time.time() - trial.ended_at < _TRIAL_STARTUP_GRACE_S for trial in self.trials
        )
        # Use the observed concurrency, because a cluster may get fewer nodes than it requests.
        concurrency = min(active_count or self.max_concurrency, self.max_concurrency)
        return max([sum(durations) / concurrency, *durations])

    def _estimate_search_seconds(self, budget: SearchBudget) -> float | None:
        """Return the time until the first limit. Later trials are assumed to last as long as the ended ones did."""
        if budget.is_finished:
            return 0.0
        running = self.filter_trials(RUNNING)
        running_seconds = [trial.seconds * (trial.steps / trial.step - 1) for trial in running if trial.step]
        durations = [trial.seconds for trial in self.trials if trial.status in (DONE, PRUNED) and trial.seconds]
        durations = durations or [trial.seconds * trial.steps / trial.step for trial in running if trial.step]
        estimates = []
        if budget.max_trials and durations:
            unstarted_count = budget.max_trials - len(self.trials) + len(running) - len(running_seconds)
            estimates.append(self._estimate_makespan(running_seconds + [fmean(durations)] * unstarted_count))
        if budget.deadline and self.is_live and self.is_current:
            estimates.append(max([budget.deadline - time.time(), 0.0, *running_seconds]))
        elif budget.minutes:
            estimates.append(60 * budget.minutes)
        return min(estimates, default=None)


def _compute_seconds_per_pixel(jobs: list[JobStatus]) -> float:
    """Return the mean training time per pixel of `jobs`, or 0 if none has started."""
    timed_jobs = [job for job in jobs if job.seconds]
    return sum(job.seconds for job in timed_jobs) / max(sum(job.step * job.pixels_per_step for job in timed_jobs), 1)


def _list_job_keys(planned: dict[str, Any]) -> list[str]:
    """Return the keys of a plan entry's training job and evaluations. In release 0.3, training included evaluation."""
    return [planned["address"], *planned.get("evaluations", ())]


def _build_job_status(
    planned: dict[str, Any], manifests: dict[str, dict[str, Any]], states: dict[str, dict[str, Any]], run_id: str | None
) -> JobStatus:
    job_keys = _list_job_keys(planned)
    pending_key = next((job_key for job_key in job_keys if job_key not in manifests), None)
    state = states[pending_key] if pending_key else {}
    name = planned.get("name") or planned["address"].removeprefix("trials/").rpartition("-")[0]
    steps, pixels_per_step = planned.get("steps", state.get("steps", 0)), planned.get("pixels_per_step", 0)
    step, seconds = state.get("step", 0), state.get("seconds", 0.0)
    if planned.get("state") == PRUNED:
        return JobStatus(name, PRUNED, step, steps, pixels_per_step, seconds)
    if planned.get("state") == _SEARCH_TRIAL_FAILED:
        return JobStatus(name, FAILED, step, steps, pixels_per_step, seconds, state.get("error"))
    if training_manifest := manifests.get(job_keys[0]):
        step = steps = training_manifest["summary"]["steps"]
        seconds = training_manifest["summary"]["train_seconds"]
    if pending_key is None:
        ended_at = manifests[job_keys[-1]].get("ended_at", 0.0)
        return JobStatus(name, DONE, step, steps, pixels_per_step, seconds, None, ended_at)
    status = FAILED if "error" in state else RUNNING if run_id and state.get("launch") == run_id else WAITING
    return JobStatus(name, status, step, steps, pixels_per_step, seconds, state.get("error"))


def _list_search_trials(store: Store, plan: dict[str, Any], run_id: str | None) -> list[dict[str, Any]]:
    """Return plan entries for the search trials that have ended and for those that run `run_id` has started."""
    ended = {
        trial["address"]: trial | outcome
        for trial, outcome in zip(plan["trials"], plan["search"]["trials"], strict=True)
    }
    directory = store.root / "trials"
    unlisted_keys = (
        {f"trials/{path.name}" for path in directory.iterdir()} - ended.keys() if run_id and directory.is_dir() else ()
    )
    started = [
        {"address": job_key}
        for job_key, state in store.read_states(unlisted_keys).items()
        if state.get("launch") == run_id
    ]
    # Trial keys repeat in a search, so a trial is named by its directory, as in Tune and TensorBoard.
    return [entry | {"name": entry["address"].removeprefix("trials/")} for entry in (*ended.values(), *started)]


def _read_search_budget(store: Store, plan: dict[str, Any]) -> SearchBudget:
    """The limits are read from config.yaml until the search has started, and in studies of release 0.3."""
    try:
        settings = yaml.safe_load((store.root / CONFIG_FILE).read_bytes())["search"]
        max_trials, minutes = settings["trials"], settings["minutes"]
    except (FileNotFoundError, yaml.YAMLError, KeyError, TypeError):
        max_trials = minutes = None
    if not plan["search"]:
        return SearchBudget(max_trials, minutes)
    budget = plan["search"].get("budget", {"is_finished": len(plan["trials"]) >= (max_trials or 0)})
    return SearchBudget(budget.get("max_trials", max_trials), minutes, budget.get("deadline"), budget["is_finished"])


def _list_stage1_entries(plan: dict[str, Any]) -> list[dict[str, Any]]:
    """Return one entry per Stage 1 model, with the evaluations of all the variants that share it."""
    variants_by_key = defaultdict(list)
    for variant in plan["variants"]:
        variants_by_key[variant["stage1"]["address"]].append(variant)
    return [
        variants[0]["stage1"]
        | {"evaluations": [key for variant in variants for key in variant["stage1"].get("evaluations", ())]}
        | {"name": f"stage1-{variants[0]['name']}" if len(variants_by_key) > 1 else "stage1"}
        for variants in variants_by_key.values()
    ]


def read_status(store: Store) -> StudyStatus:
    """Job sizes, shard keys and the run id have defaults, because the first release's plan.json lacks them."""
    plan = store.read_plan()
    run_id, stage1_entries = get_active_run_id(store), _list_stage1_entries(plan)
    planned = [*stage1_entries, *(_list_search_trials(store, plan, run_id) if plan["search"] else plan["trials"])]
    model_keys = [_list_job_keys(entry) for entry in planned]
    manifests = store.read_model_manifests(model_keys)
    states = store.read_states(job_key for job_keys in model_keys for job_key in job_keys if job_key not in manifests)
    jobs, counted_keys = [], set()
    for entry in planned:
        job = _build_job_status(entry, manifests, states, run_id)
        # A model that several variants share is trained once, so only its first trial counts towards the time.
        jobs.append(replace(job, pixels_per_step=0, seconds=0.0) if entry["address"] in counted_keys else job)
        counted_keys.add(entry["address"])
    is_search = plan.get("is_search") or plan["search"]
    shard_keys = plan.get("shards", []) if states or is_search else []
    return StudyStatus(
        run_id is not None,
        plan.get("launch") == run_id,
        len(store.read_manifests(shard_keys)),
        len(shard_keys),
        jobs[: len(stage1_entries)],
        jobs[len(stage1_entries) :],
        _read_search_budget(store, plan) if is_search else None,
        plan.get("at_once", 1),
    )
