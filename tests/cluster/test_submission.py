"""What happens before a job reaches a cluster."""

import socket

import pytest

import raystereo
from raystereo.cluster.estimate import estimate_study
from raystereo.errors import SettingsError
from raystereo.study.config import load_settings
from tests.support.studies import plan_without_disk_check


def test_estimate_study_matches_the_plan_and_the_measured_step_time():
    plan, estimate = plan_without_disk_check("gpu"), estimate_study(load_settings("gpu"))
    assert estimate["Trials"] == str(len(plan.trials))
    assert float(estimate["Storage"].split()[1]) == pytest.approx(plan.estimate_shard_bytes() / 1e9, rel=0.02)
    trial_hours = sum(job.training.steps for job in plan.trials) * 0.041 / 3600
    assert trial_hours < float(estimate["Training"].split()[1]) < 1.1 * trial_hours


def test_estimate_study_counts_the_trials_of_all_variants_and_shared_scenes_once():
    base, grid = (estimate_study(load_settings("gpu", extra)) for extra in ([], ["space.grid={model.width: [8, 16]}"]))
    assert (int(grid["Trials"]), grid["Storage"]) == (2 * int(base["Trials"]), base["Storage"])


@pytest.mark.parametrize(
    ("cluster", "overrides", "message"),
    [
        ("http://user:secret@127.0.0.1:1", [], "^[^@]*no credentials"),
        ("ray://127.0.0.1:1", [], "must have the form http://HOST:8265"),
        ("http://127.0.0.1:port", [], "address is invalid"),
        ("127.0.0.1:8265", [], "does not exist; give a cluster file, or an address"),
        ("http://127.0.0.1:1", ["space.variants={real: {stage2.data: scenes}}"], "cannot read 'scenes'"),
    ],
)
def test_submit_study_rejects_invalid_input(cluster, overrides, message):
    with pytest.raises(SettingsError, match=message):
        raystereo.submit_study(cluster, "smoke", overrides)


def test_submit_study_names_an_unreachable_address():
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed_socket.getsockname()[1]}"
        with pytest.raises(ConnectionError, match=f"{address} cannot be used"):
            raystereo.submit_study(address, "smoke")
