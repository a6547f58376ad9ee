"""Builds Ray's MLflow and Weights & Biases callbacks from a study's `tracking` settings."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.logger import LoggerCallback
from ray.tune.result import AUTO_RESULT_KEYS, SHOULD_CHECKPOINT

from raystereo.cluster.reporting import FINISHED_KEY, PERCENT_KEY, Metrics
from raystereo.errors import SettingsError, format_error, require
from raystereo.study.tracking_settings import MlflowSettings, TrackingSettings, WandbSettings

logger = logging.getLogger(__name__)

TuneCallback = tune.Callback  # for the annotations of `api`, which must not import Ray

# A tracker would chart each of these beside the scores.
_OMITTED_KEYS = {
    *AUTO_RESULT_KEYS,
    *(SHOULD_CHECKPOINT, "done", "trial_id", "experiment_tag"),
    *(FINISHED_KEY, PERCENT_KEY, "step", "scenes"),
} - {"training_iteration"}
_WANDB_UPLOAD_TIMEOUT_S = 300  # after the last trial; by default, an outage keeps the cluster for 30 minutes
_MLFLOW_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # by default, an unreachable server blocks Tune for minutes
}


class _TrackerCallback(LoggerCallback):
    """Passes the trials to one of Ray's loggers. An error disables that logger, and the trials continue."""

    def __init__(self, name: str, tracker: LoggerCallback) -> None:
        self._name, self._tracker = name, tracker
        self._is_enabled, self._running_trials = True, set[Trial]()

    def _call_tracker(self, method: str, *arguments: Any) -> None:
        try:
            if self._is_enabled:
                getattr(self._tracker, method)(*arguments)
        except Exception as error:
            self._is_enabled = False
            logger.warning("Warning: %s failed, and gets no more results: %s", self._name, format_error(error))

    def log_trial_start(self, trial: Trial) -> None:
        self._running_trials.add(trial)
        self._call_tracker("log_trial_start", trial)

    def log_trial_result(self, iteration: int, trial: Trial, result: Metrics) -> None:
        metrics = {name: value for name, value in result.items() if name not in _OMITTED_KEYS}
        self._call_tracker("log_trial_result", iteration, trial, metrics)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        self._running_trials.discard(trial)
        self._call_tracker("log_trial_end", trial, failed)

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        self._call_tracker("on_experiment_end", trials)

    def end_interrupted_trials(self) -> None:
        """Tune calls no callback after Ctrl-C, which would leave these trials running in the tracker for ever."""
        for trial in list(self._running_trials):
            self.log_trial_end(trial, failed=True)


def _create_mlflow_logger(settings: MlflowSettings, study_name: str) -> LoggerCallback:
    for name, value in _MLFLOW_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import mlflow
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    # Given None, the logger would discard a URI that the caller has set with `mlflow.set_tracking_uri`.
    uri, experiment_name = settings.tracking_uri or mlflow.get_tracking_uri(), settings.experiment_name or study_name
    tracker = MLflowLoggerCallback(uri, experiment_name=experiment_name, tags=settings.tags)
    tracker.setup()
    return tracker


def _create_wandb_logger(settings: WandbSettings, study_name: str) -> LoggerCallback:
    from ray.air.integrations.wandb import WandbLoggerCallback

    # The logger's actors change their working directory, and on a cluster lack this process's environment.
    mode, directory = settings.mode or os.environ.get("WANDB_MODE"), Path(os.environ.get("WANDB_DIR", "")).absolute()
    tracker = WandbLoggerCallback(
        settings.project,
        settings.group or study_name,
        upload_timeout=_WANDB_UPLOAD_TIMEOUT_S,
        entity=settings.entity,
        tags=settings.tags,
        mode=mode,
        dir=str(directory),
    )
    if mode != "offline":
        tracker.setup()  # finds the API key
    return tracker


@contextmanager
def open_trackers(
    settings: TrackingSettings, study_name: str, user_callbacks: Sequence[TuneCallback] = ()
) -> Iterator[list[TuneCallback]]:
    """Yield a callback for each enabled tracker, then `user_callbacks`. An unusable tracker raises `SettingsError`."""
    for callback in user_callbacks:
        require(isinstance(callback, tune.Callback), f"callbacks has {callback!r}; expected a ray.tune.Callback")
    factories: dict[str, Any] = {"mlflow": _create_mlflow_logger, "wandb": _create_wandb_logger}
    with ExitStack() as stack:
        callbacks = []
        for name, create_logger in factories.items():
            if (tracker_settings := getattr(settings, name)).is_enabled:
                require(find_spec(name), f"tracking.{name} needs an extra: pip install 'raystereo[{name}]'")
                try:
                    callbacks.append(_TrackerCallback(f"tracking.{name}", create_logger(tracker_settings, study_name)))
                except Exception as error:
                    raise SettingsError(f"tracking.{name} cannot start: {format_error(error)}") from error
                stack.callback(callbacks[-1].end_interrupted_trials)
        yield [*callbacks, *user_callbacks]
