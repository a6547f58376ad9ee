"""The trackers' settings and failures. `test_ablate.py` reads real trials back from both."""

from unittest.mock import Mock

import pytest

from raystereo.cluster import tracking
from raystereo.errors import SettingsError
from raystereo.study.config import load_settings


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tracking.mlflow.tracking_uri=postgresql://user:hunter2@host/mlflow", "must hold no credentials"),
        ("tracking.mlflow.tracking_uri=postgresql://host/mlflow?password=hunter2", "must hold no credentials"),
        ("tracking.wandb.group=rigs", "needs a project"),
        ("tracking.wandb={project: glass, mode: ofline}", "Did you mean 'offline'"),
    ],
)
def test_settings_reject_an_invalid_tracker(override, message):
    with pytest.raises(SettingsError, match=message) as error:
        load_settings("smoke", [override])
    assert "hunter2" not in str(error.value)


def open_mlflow_tracker(*user_callbacks):
    settings = load_settings("smoke", ["tracking.mlflow.experiment_name=glass"])
    return tracking.open_trackers(settings.tracking, "study", user_callbacks)


def test_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setattr(tracking, "find_spec", lambda name: None)
    with pytest.raises(SettingsError, match=r"raystereo\[mlflow\]"), open_mlflow_tracker():
        pass


def test_callback_must_be_a_tune_callback():
    with pytest.raises(SettingsError, match=r"expected a ray\.tune\.Callback"), open_mlflow_tracker(print):
        pass


def test_failing_tracker_is_disabled_with_one_warning(monkeypatch, caplog):
    tracker = Mock(**{"log_trial_start.side_effect": ConnectionError("refused")})
    monkeypatch.setattr(tracking, "_create_mlflow_logger", lambda *_: tracker)
    with open_mlflow_tracker() as (callback,):
        for trial in ("first", "second"):
            callback.on_trial_start(0, [], trial)
    assert len(tracker.method_calls) == 1 and caplog.text.count("ConnectionError: refused") == 1


def test_interrupt_ends_the_running_trials(monkeypatch):
    tracker = Mock()
    monkeypatch.setattr(tracking, "_create_mlflow_logger", lambda *_: tracker)
    with pytest.raises(KeyboardInterrupt), open_mlflow_tracker() as (callback,):
        callback.on_trial_start(0, [], "trial")
        raise KeyboardInterrupt
    tracker.log_trial_end.assert_called_once_with("trial", True)
