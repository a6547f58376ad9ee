"""The training loop of both stages, for a single process or for one of several data-parallel workers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from raystereo.data.sampler import BatchSampler
from raystereo.errors import TrainingError
from raystereo.evaluation.evaluator import score_model, summarize_scores
from raystereo.evaluation.examples import decode_images, render_example
from raystereo.evaluation.metrics import Row
from raystereo.model import hardware
from raystereo.model.checkpoint import Checkpoint, get_validated_tensors
from raystereo.model.model import Model
from raystereo.scene import UNPOLARIZED, Scene
from raystereo.storage.paths import StoragePath
from raystereo.training.checkpoint_manager import CheckpointManager
from raystereo.training.dataloader import StepDataset, iterate_batches
from raystereo.training.optimizer import Optimizer
from raystereo.training.settings import ALL_EPE, CHECKPOINT_SECONDS, TrainingSettings
from raystereo.training.tensorboard import EVENTS_FILE, EventWriter
from raystereo.training.train_step import build_train_step

# Part of every training job's hash. Increment it whenever the same settings train different weights.
REVISION = 3

_PROGRESS_INTERVAL_S = 10.0
_REPORT_INTERVAL_STEPS = 50
_WARMUP_FRACTION, _DECAY_FRACTION = 0.03, 0.7  # of the steps of a phase


@dataclass(frozen=True)
class TrainingTask:
    settings: TrainingSettings
    sampler: BatchSampler
    validation_scenes: Sequence[Scene]
    light: str
    matcher_rate: float = 1.0  # the matcher's learning rate, relative to that of the other modules
    twin_steps: int = 0  # initial steps on the unpolarized twins: a phase with a separate learning rate schedule
    validate_by: str = ALL_EPE
    validate_initial: bool = False  # the initial weights are kept unless training lowers their validation error

    def get_light(self, step: int) -> str:
        return UNPOLARIZED if step < self.twin_steps else self.light

    def get_learning_rate(self, step: int) -> float:
        """Return the rate at the 0-based `step`. Each phase has a linear warmup, a plateau and a linear decay."""
        start, stop = (0, self.twin_steps) if step < self.twin_steps else (self.twin_steps, self.settings.steps)
        elapsed, remaining, length = step - start + 1, stop - step, stop - start
        factor = min(1.0, elapsed / (_WARMUP_FRACTION * length), remaining / (_DECAY_FRACTION * length))
        return self.settings.learning_rate * factor

    def should_validate(self, completed_steps: int) -> bool:
        count, total_steps = self.settings.validations, self.settings.steps
        is_scheduled = completed_steps * count // total_steps > (completed_steps - 1) * count // total_steps
        return completed_steps > self.twin_steps and is_scheduled


@dataclass
class TrainState:
    step: int = 0
    seconds: float = 0.0  # elapsed training time, including that before a resume
    best_step: int = 0
    best_error: float | None = None
    losses: list[list[float]] = field(default_factory=list)  # [step, mean loss since the previous entry]
    validations: list[list[float]] = field(default_factory=list)  # [step, validation error]

    def to_dict(self) -> dict[str, Any]:
        """Serialize for a checkpoint header. The keys are part of the file format."""
        return {
            "step": self.step,
            "seconds": self.seconds,
            "best_step": self.best_step,
            "best_error": self.best_error,
            "losses": self.losses,
            "validations": self.validations,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "TrainState":
        return cls(
            step=stored["step"],
            seconds=stored["seconds"],
            best_step=stored["best_step"],
            best_error=stored["best_error"],
            losses=stored["losses"],
            validations=stored["validations"],
        )

    def compute_late_gain(self) -> float | None:
        """Return the relative error reduction in the second half of training.

        Doubling the steps again is unlikely to gain more.
        """
        first_half_errors = [error for step, error in self.validations if 2 * step <= self.step + 1]
        return 1 - self.best_error / min(first_half_errors) if first_half_errors and self.best_error else None


@dataclass(frozen=True)
class WorkerContext:
    """One data-parallel process. Rank 0 also validates and saves checkpoints."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    cpu_count: int = 1  # with a GPU, all CPUs but one prefetch batches
    compile: bool = False
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    report: Callable[[dict[str, Any]], None] = lambda metrics: None  # called by every rank at the same steps
    on_progress: Callable[[TrainState], None] = lambda state: None  # called by rank 0 every few seconds


def compute_validation_scores(model: Model, task: TrainingTask) -> tuple[float, Row]:
    """Return the validation error, and the mean of every metric.

    The error is the metric `task.validate_by`, or the all-pixel EPE if the validation scenes have no glass labels.
    """
    scores = summarize_scores(score_model(model, task.validation_scenes, task.light, detailed=False))
    return float(scores[ALL_EPE if scores[task.validate_by] is None else task.validate_by]), scores


def _validate_model(model: Model, task: TrainingTask, events: EventWriter, step: int) -> float:
    """Return the validation error, and log all metrics and the images of the first validation scene."""
    error, scores = compute_validation_scores(model, task)
    events.add_scalars(step, {"validation_epe": error} | {f"validation/{name}": scores[name] for name in scores})
    scene = task.validation_scenes[0]
    disparity = model.predict(scene.views[task.light], model.card.search_fraction).disparity
    images = decode_images(render_example(scene, disparity, {"all_epe": None}))
    events.add_images(
        step, {f"validation_example/{name}": images[name] for name in ("left", "ground_truth", "prediction")}
    )
    return error


def _open_event_writer(path: StoragePath, model: Model, task: TrainingTask, completed_steps: int) -> EventWriter:
    card, sampler, events = model.card, task.sampler, EventWriter(path, completed_steps)
    hyperparameters = asdict(task.settings) | {f"model.{name}": value for name, value in asdict(card.settings).items()}
    hyperparameters |= {"injection": card.injection, "light": task.light, "matcher_rate": task.matcher_rate}
    hyperparameters |= {"scenes": len(sampler.glass or sampler.opaque), "seed": sampler.seed}
    events.add_hyperparameters(hyperparameters, "validation_epe")
    return events


def _require_finite(step_outputs: list[Tensor], step: int) -> None:
    """Check the outputs of the steps up to `step`. This waits for the device, so it is not done in every step."""
    is_finite = torch.stack(step_outputs).isfinite().all(dim=1).tolist() if step_outputs else []
    if not all(is_finite):
        first_step = step - len(is_finite) + 1 + is_finite.index(False)
        raise TrainingError(f"training diverged at step {first_step}; lower the learning rate")


def _reduce_mean(step_outputs: list[Tensor], world_size: int) -> list[float]:
    """Return the loss and the gradient norm, averaged over the steps and the workers."""
    total = torch.stack(step_outputs).mean(dim=0)
    if world_size > 1:
        torch.distributed.all_reduce(total)
    return (total / world_size).tolist()


def _restore_state(
    checkpoints: CheckpointManager, model: Model, optimizer: Optimizer, total_steps: int
) -> tuple[TrainState, dict[str, Tensor]]:
    """Load the latest checkpoint, if any, into `model` and `optimizer`. Return its state and its best weights."""
    checkpoint = checkpoints.load_latest()
    if checkpoint is None:
        return TrainState(), {}
    state, path = TrainState.from_dict(checkpoint.progress), checkpoints.latest_path
    weights = get_validated_tensors(checkpoint, "model", model.net.state_dict(), path)
    model.net.load_state_dict(weights)
    if state.step >= total_steps and checkpoint.tensors.keys() == {"model"}:
        return state, weights  # the final checkpoint holds only the best weights
    optimizer.load_state(get_validated_tensors(checkpoint, "optimizer", optimizer.state, path))
    return state, get_validated_tensors(checkpoint, "best", {} if state.best_error is None else weights, path)


def fit(model: Model, task: TrainingTask, worker: WorkerContext, resume_path: StoragePath) -> TrainState:
    """Train `model`, resuming from `resume_path` if it exists. On rank 0, `model` ends with the best weights.

    The TensorBoard event file is written beside `resume_path`.
    """
    hardware.disable_malloc_trim()
    if task.matcher_rate == 0:
        model.net.matcher.requires_grad_(False)  # skips most of the backward pass
    optimizer = Optimizer(model.net, task.settings, task.matcher_rate)
    checkpoints = CheckpointManager(resume_path)
    state, best_weights = _restore_state(checkpoints, model, optimizer, task.settings.steps)
    events = None
    if worker.rank == 0:
        worker.on_progress(state)
        events = _open_event_writer(resume_path.with_name(EVENTS_FILE), model, task, state.step)

    def update_best_weights(events: EventWriter) -> None:
        error = _validate_model(model, task, events, state.step)
        state.validations.append([state.step, error])
        if state.best_error is None or error < state.best_error:
            state.best_step, state.best_error = state.step, error
            best_weights.update((name, tensor.clone()) for name, tensor in model.net.state_dict().items())

    if events and task.validate_initial and state.step == 0:
        update_best_weights(events)
    train_step = build_train_step(model, optimizer, task.sampler.max_disparity, worker.world_size, worker.compile)
    dataset = StepDataset(task.sampler, task.get_light, worker.rank, worker.world_size)
    batches = iterate_batches(dataset, range(state.step, task.settings.steps), model.device, worker.cpu_count)

    last_save_time = last_progress_time = last_report_time = time.monotonic()
    start_time = last_save_time - state.seconds
    step_outputs: list[Tensor] = []  # since the last report
    for batch in batches:
        if model.card.plugins:
            # A plugin may draw random numbers. Seeding every step makes a resumed run draw the same ones.
            model.net.train().matcher.train(task.matcher_rate > 0)
            torch.manual_seed(hash((task.sampler.seed, state.step, worker.rank)))
        learning_rate = task.get_learning_rate(state.step)
        schedule = torch.tensor([learning_rate, state.step + 1])
        inputs = (tensor.to(model.device, non_blocking=True) for tensor in (schedule, *batch))
        step_outputs.append(train_step(*inputs).clone())
        state.step += 1

        is_validation_step, validation_metrics = task.should_validate(state.step), {}
        is_report_step = is_validation_step or state.step % _REPORT_INTERVAL_STEPS == 0
        is_save_step = worker.rank == 0 and time.monotonic() - last_save_time >= worker.checkpoint_seconds
        if is_report_step or is_save_step:
            _require_finite(step_outputs, state.step)
        state.seconds = time.monotonic() - start_time
        if is_report_step:
            loss, grad_norm = _reduce_mean(step_outputs, worker.world_size)
            state.losses.append([state.step, loss])
            throughput = len(step_outputs) * task.sampler.batch_size / (time.monotonic() - last_report_time)
            step_outputs.clear()
            if events:
                scalars = {"loss": loss, "learning_rate": learning_rate, "grad_norm": grad_norm}
                events.add_scalars(state.step, scalars | {"pairs_per_second": throughput})
        if events and is_validation_step:
            update_best_weights(events)
            percent = 100 * state.step // task.settings.steps
            validation_metrics = {"validation_epe": state.best_error, "percent": percent}
        if events and (is_validation_step or time.monotonic() - last_progress_time >= _PROGRESS_INTERVAL_S):
            events.flush()
            worker.on_progress(state)
            last_progress_time = time.monotonic()
        if is_report_step:
            worker.report({"step": state.step, "loss": state.losses[-1][1], **validation_metrics})
            last_report_time = time.monotonic()
        if events and is_save_step:
            events.flush()
            tensors = {"model": model.net.state_dict(), "optimizer": optimizer.state, "best": best_weights}
            checkpoints.save(Checkpoint(model.card, tensors, state.to_dict()))
            last_save_time = time.monotonic()
    if worker.rank == 0:
        model.net.load_state_dict(best_weights)
        checkpoints.save_final(Checkpoint(model.card, {"model": best_weights}, state.to_dict()))
    return state
