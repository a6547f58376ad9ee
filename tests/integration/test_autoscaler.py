"""A study under Ray's real autoscaler, whose nodes are additional raylets on this machine."""

import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests

from raystereo.storage.paths import get_file_size, resolve_path
from tests.support.breakpoints import Breakpoints
from tests.support.faults import INTERRUPTIBLE
from tests.support.processes import kill_tree, start_cli, start_process
from tests.support.studies import ROOT, TINY, copy_study, read_comparable_tables, read_study_table, run_cli, wait_until

pytestmark = pytest.mark.slow

HEAD_ID = "f" * 51 + "00000"
TOKEN = "a" * 64
# Concurrent tests use the default ports: 6379, and 8265 and above.
GCS_PORT, DASHBOARD_PORT = 6279, 8165
GCS_ADDRESS = f"127.0.0.1:{GCS_PORT}"
JOBS_ADDRESS = f"http://127.0.0.1:{DASHBOARD_PORT}"
DASHBOARD_API = f"{JOBS_ADDRESS}/api"
TRIAL_NAMES = ["aligned-3-seed0", "aligned-unpolarized-3-seed0"]
CONFIG = {
    "cluster_name": "fake",
    "max_workers": 2,
    "idle_timeout_minutes": 0.25,
    "upscaling_speed": 10,
    "provider": {
        "type": "external",
        "module": "tests.support.node_provider.RefusingProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD_ID,
        "gcs_address": GCS_ADDRESS,
    },
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": {"CPU": 1, "object_store_memory": 10**8}, "node_config": {}, "max_workers": 2},
    },
    **{key: [] for key in ("initialization_commands", "setup_commands", "head_setup_commands")},
    **{key: [] for key in ("worker_setup_commands", "head_start_ray_commands", "worker_start_ray_commands")},
    "file_mounts": {},
    "cluster_synced_files": [],
    "file_mounts_sync_continuously": False,
    "auth": {},
}


def query_dashboard(path):
    response = requests.get(f"{DASHBOARD_API}/{path}", headers={"Authorization": f"Bearer {TOKEN}"}, timeout=120)
    response.raise_for_status()
    return response.json()


def query_state_api(resource):
    return query_dashboard(f"v0/{resource}")["data"]["result"]["result"]


def count_worker_nodes():
    return sum(node["state"] == "ALIVE" and not node["is_head_node"] for node in query_state_api("nodes"))


def count_task_states(name):
    tasks = query_state_api(f"tasks?filter_keys=name&filter_predicates=%3D&filter_values={name}")
    return Counter(task["state"] for task in tasks)


@pytest.fixture(scope="module")
def breakpoints(tmp_path_factory):
    return Breakpoints(tmp_path_factory.mktemp("autoscaler"))


@pytest.fixture(scope="module")
def head_home(tmp_path_factory):
    return tmp_path_factory.mktemp("head")


@pytest.fixture(scope="module")
def client_environment(breakpoints, head_home, aws):
    """Starts the head, and yields the environment of its clients."""
    config_path, log_path = head_home / "ray_bootstrap_config.yaml", head_home / "head.log"
    provider = CONFIG["provider"] | {"refusal_file": str(head_home / "refuse")}
    config_path.write_text(json.dumps(CONFIG | {"provider": provider}))
    env = (
        breakpoints.environment
        | aws.environment
        | {
            "HOME": str(head_home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": f"{breakpoints.environment['PYTHONPATH']}:{ROOT}",
            "RAY_AUTH_TOKEN": TOKEN,
            "RAY_AUTH_MODE": "token",
            "RAY_ADDRESS": GCS_ADDRESS,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
    )
    head_env = env | {
        "RAY_FAKE_CLUSTER": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
        "RAY_TMPDIR": os.environ.get("RAY_TMPDIR", "/tmp"),
    }
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--disable-usage-stats"]
    command += ["--num-cpus=0", "--object-store-memory=100000000", f"--dashboard-port={DASHBOARD_PORT}"]
    command += [f"--port={GCS_PORT}", f"--autoscaling-config={config_path}"]
    with log_path.open("w") as log, start_process(command, env=head_env, stdout=log, stderr=subprocess.STDOUT) as head:
        wait_until(lambda: "Ray runtime started" in log_path.read_text(), while_running=head)
        yield env


@pytest.fixture(scope="module")
def refusal(client_environment, head_home):
    """Two studies whose nodes the provider refuses: a submitted one times out, and one gets SIGTERM while it waits."""
    (head_home / "refuse").touch()
    log_path = resolve_path("s3://studies/refused/ray.log")
    with start_cli("ablate", "smoke", "--out", log_path.parent, env=client_environment) as process:
        settings = ["resources.worker_timeout_minutes=0.1", "resources.node_types=[{cpus: 1, count: 3}]"]
        arguments = ["ablate", *settings, "--out", "refused", "--cluster", JOBS_ADDRESS]
        submitted = run_cli(*arguments, env=client_environment | {"RAY_ADDRESS": "local"})
        log_size = wait_until(lambda: get_file_size(log_path), while_running=process)
        process.send_signal(signal.SIGTERM)
        terminated = process.wait(300), process.stderr.read()
    (head_home / "refuse").unlink()
    return SimpleNamespace(submitted=submitted, log_size=log_size, terminated=terminated)


@pytest.fixture(scope="module")
def node_loss(refusal, client_environment, breakpoints, study, tmp_path_factory):
    """A complete study of two concurrent trials, one of which lost its node."""
    study = copy_study(study, tmp_path_factory.mktemp("node-loss"), "trials")
    node_counts = [count_worker_nodes()]
    with start_cli("ablate", "smoke", *INTERRUPTIBLE, "--out", study, env=client_environment) as process:
        killed_job, _ = (breakpoints.wait_for_pause(process) for _ in TRIAL_NAMES)
        node_counts.append(count_worker_nodes())
        kill_tree(next(parent for parent in killed_job.process.parents() if parent.name() == "raylet"))
        # The other trial is still paused on its node, so the autoscaler has to launch a replacement.
        resumed_job = breakpoints.wait_for_pause(process)
        breakpoints.disable_all()
        assert process.wait(900) == 0, process.stderr.read()
    return SimpleNamespace(study=study, node_counts=node_counts, killed_job=killed_job, resumed_job=resumed_job)


@pytest.fixture(scope="module")
def submission(node_loss, client_environment, study, tmp_path_factory):
    """A study from an edited checkout, whose preset, plugin, checkpoint and new module the cluster does not have."""
    checkout = tmp_path_factory.mktemp("checkout")
    for source, name in (("raystereo", "raystereo"), ("tune_configs", "raystereo_presets")):
        shutil.copytree(ROOT / source, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    preset = checkout / "raystereo_presets" / "smoke.yaml"
    preset.write_text(preset.read_text().replace("injection: [aligned]", "injection: ['my_modes:Gate']"))
    (checkout / "raystereo" / "added.py").touch()
    (checkout / "my_modes.py").write_text((ROOT / "examples" / "my_modes.py").read_text() + "import raystereo.added\n")
    shutil.copy(next(study.glob("stage1/*/model.safetensors")), checkout / "my stage1.safetensors")
    out = copy_study(study, tmp_path_factory.mktemp("submitted"), "stage1", "trials")
    settings = [*TINY, "space.scenes=3", "space.light=polarized", "stage1.checkpoint=my stage1.safetensors"]
    arguments = ["ablate", "smoke", *settings, "--out", out, "--cluster", JOBS_ADDRESS]
    result = run_cli(*arguments, cwd=checkout, env=client_environment | {"PYTHONPATH": str(checkout)})
    assert result.returncode == 0, result.stdout + result.stderr
    return out


def test_submission_announces_the_default_study_before_it_starts(refusal):
    announcement = refusal.submitted.stdout.partition("runs on the cluster")[0]
    assert all(text in announcement for text in ("no GPU, so: quick", "Trials", "GPU-hours", "GB of simulated scenes"))


def test_refused_launch_is_reported_with_its_cause_while_the_study_waits(refusal):
    progress = refusal.submitted.stdout.partition("error:")[0]
    assert progress.count("Max spot instance count exceeded") == 1


def test_study_without_workers_fails_with_the_cause_and_how_to_stop_the_head(refusal):
    error = refusal.submitted.stdout.partition("error: no worker was available")[2]
    assert refusal.submitted.returncode == 1 and "Max spot instance count exceeded" in error and "ray down" in error


def test_node_types_setting_replaces_the_limits_of_the_cluster(refusal):
    assert "3 at a time" in refusal.submitted.stdout


def test_relative_output_directory_outlives_the_job(refusal, head_home):
    assert (head_home / "raystereo-src" / "refused" / "study.json").is_file()


def test_log_is_in_the_bucket_while_the_study_runs(refusal):
    assert refusal.log_size > 0


def test_sigterm_ends_a_study_as_ctrl_c_does(refusal):
    assert refusal.terminated == (130, "Interrupted. Run the same command to resume.\n")


def test_study_scales_the_cluster_up_from_zero_workers(node_loss):
    assert node_loss.node_counts == [0, 2]


def test_trial_resumes_from_its_checkpoint_after_losing_its_node(node_loss):
    killed_job, resumed_job = node_loss.killed_job, node_loss.resumed_job
    assert (resumed_job.directory, resumed_job.start_step) == (killed_job.directory, killed_job.step)


def test_node_loss_does_not_change_the_tables(node_loss, uninterrupted_tables):
    assert read_comparable_tables(node_loss.study) == uninterrupted_tables


def test_dashboard_lists_the_train_runs_by_trial_name(node_loss):
    assert sorted({run["name"] for run in query_dashboard("train/v2/runs/v1")["train_runs"]}) == TRIAL_NAMES


@pytest.mark.parametrize("name", TRIAL_NAMES)
def test_dashboard_shows_a_complete_progress_bar(node_loss, name):
    assert count_task_states(name) == {"FINISHED": 10}


def test_dashboard_requires_the_token(client_environment):
    assert requests.get(f"{DASHBOARD_API}/v0/nodes", timeout=120).status_code == 401


def test_submitted_study_runs_the_edited_code_preset_and_plugin(submission):
    assert [(row["injection"], row["status"]) for row in read_study_table(submission)] == [("my_modes:Gate", "done")]


def test_cluster_scales_down_after_the_study(submission):
    wait_until(lambda: count_worker_nodes() == 0, 300)
