"""Failures to join or to start Ray. No test here starts it."""

import socket

import pytest

from raystereo.cluster import session
from raystereo.errors import SettingsError, TrainingError

START_TIMEOUT = Exception("The current node timed out during startup. This could happen because some of the raylet…")


@pytest.mark.parametrize("source", ["RAY_ADDRESS", "ray_current_cluster"])
def test_connect_to_ray_names_the_source_of_an_unresponsive_address(source, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "CONNECT_TIMEOUT_S", 0.5)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as server:  # accepts connections, like a stale port forwarding
        address = f"127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("RAY_ADDRESS", address if source == "RAY_ADDRESS" else "")
        (tmp_path / "ray").mkdir()
        (tmp_path / "ray" / "ray_current_cluster").write_text(address)
        with pytest.raises(SettingsError, match=f"{address}, which .*{source} names"), session.connect_to_ray():
            pass


def test_connect_to_ray_retries_a_start_that_times_out_and_reports_one_line(monkeypatch):
    attempts = []

    def time_out(log_to_driver):
        attempts.append(log_to_driver)
        raise START_TIMEOUT

    monkeypatch.setattr(session, "_init_local_ray", time_out)
    with pytest.raises(TrainingError, match="timed out during startup") as caught, session.connect_to_ray():
        pass
    assert len(attempts) == 2 and "\n" not in str(caught.value)
