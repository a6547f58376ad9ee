"""cluster-ssh.yaml, with only its marked lines filled in, on machines in network namespaces."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.aws import start_mock_aws
from tests.support.machines import IP_ADDRESSES, start_machines, start_ssh_server
from tests.support.processes import get_live_processes, start_process
from tests.support.studies import ROOT, TINY, wait_until

pytestmark = pytest.mark.slow

COPY_SCENES_SCRIPT = """
import boto3
bucket = boto3.resource("s3").Bucket("studies")
for key in [entry.key for entry in bucket.objects.all() if entry.key.startswith(("smoke/scenes/", "smoke/study.json"))]:
    bucket.Object(key.replace("smoke", "my study", 1)).copy_from(CopySource=f"studies/{key}")
"""


class Laptop:
    def __init__(self, machine, aws):
        self.machine, self.aws, self.cluster_file = machine, aws, machine.home / "cluster-ssh.yaml"
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = aws.environment | {"PATH": path, "HOME": str(machine.home), "RAY_TMPDIR": "/run/t"}
        self.env |= {"TMPDIR": "/run/t", "LANG": "C.UTF-8", "PYTHONPATH": str(ROOT)}

    def start_command(self, *arguments, output=subprocess.PIPE):
        command = [*self.machine.command_prefix, "env", f"--chdir={ROOT}", *map(str, arguments)]
        return start_process(command, env=self.env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    def run(self, *arguments, exit_code=0):
        with self.start_command(*arguments) as process:
            output = "".join(process.communicate(timeout=900))
        assert process.returncode == exit_code, output
        return output

    def run_on_head(self, command_line):
        return self.run("ray", "exec", self.cluster_file, f"cd ~/raystereo-src && {command_line}")

    def read_object(self, uri):
        script = f"from raystereo.storage.paths import resolve_path; print(resolve_path({uri!r}).read_text('utf-8'))"
        return self.run("python", "-c", script)


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    with start_machines(tmp_path_factory.mktemp("ssh")) as machines:
        yield machines


@pytest.fixture(scope="module")
def laptop(machines):
    with start_mock_aws(machines["laptop"].home, IP_ADDRESSES["laptop"], machines["laptop"].command_prefix) as aws:
        laptop = Laptop(machines["laptop"], aws)
        key = laptop.machine.home / ".ssh" / "raystereo"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        environment = aws.environment | {"RAY_OVERRIDE_RESOURCES": '{\\"CPU\\":1}'}
        environment["RAY_gcs_rpc_server_reconnect_timeout_s"] = "20"  # shortens the wait after `ray down`
        for name in ("head", "worker"):
            start_ssh_server(machines[name], key, environment)
        placeholders = {
            "HEAD_ADDRESS": IP_ADDRESSES["head"],
            "WORKER_ADDRESS": IP_ADDRESSES["worker"],
            "USER": "root",
            "SHARED_STORAGE": "s3://studies",
        }
        template = (ROOT / "cluster-ssh.yaml").read_text()
        laptop.cluster_file.write_text(re.sub("|".join(placeholders), lambda match: placeholders[match[0]], template))
        laptop.run("ray", "up", "--yes", laptop.cluster_file)
        wait_until(lambda: "/2.0 CPU" in laptop.run_on_head("sleep 5; ray status"))
        yield laptop


@pytest.fixture(scope="module")
def head_output(laptop):
    """The output of a study that was started in a shell on the head."""
    return laptop.run_on_head(shlex.join(["python", "tune_ablation.py", "smoke", *TINY]))


@pytest.fixture(scope="module")
def job_command(laptop, head_output):
    laptop.run("python", "-c", COPY_SCENES_SCRIPT)  # to render, both nodes would compile the uploaded simulator
    config = laptop.machine.home / "my study.yaml"
    config.write_text((ROOT / "tune_configs" / "smoke.yaml").read_text() + "resources: {workers: 2}\n")
    overrides = [*TINY, "space.scenes=[3]", "space.light=polarized"]
    return ["python", "tune_ablation.py", config, *overrides, "--cluster", laptop.cluster_file]


@pytest.fixture(scope="module")
def job_output(laptop, job_command):
    """The output of a job whose submitting process was killed, read with the command that the process had printed."""
    log_path = laptop.machine.home / "log"
    with log_path.open("w") as log, laptop.start_command(*job_command, output=log) as process:
        wait_until(lambda: "1 to run" in log_path.read_text(), while_running=process)
    return laptop.run(*shlex.split(re.search("Follow it: (.*)", log_path.read_text())[1]))


def test_study_on_the_head_is_stored_in_the_bucket(laptop, head_output):
    assert "s3://studies/smoke" in head_output
    assert "4 done, 0 running, 0 failed" in laptop.run("raystereo", "status", "s3://studies/smoke")


def test_study_on_the_head_uses_both_nodes(laptop, head_output):
    assert "2 at a time" in head_output
    assert f"ip={IP_ADDRESSES['worker']}" in laptop.read_object("s3://studies/smoke/ray.log")


def test_each_node_downloads_a_shard_once(laptop, head_output):
    download_counts = Counter(
        match.groups()
        for line in laptop.aws.read_requests()
        if (match := re.match(r"(\S+) .*GET (/studies/smoke/scenes/\w+/scenes.arrow)", line))
    )
    assert {node for node, _ in download_counts} == {IP_ADDRESSES["head"], IP_ADDRESSES["worker"]}
    assert set(download_counts.values()) == {1}


def test_unshared_directory_is_rejected_before_any_job(laptop):
    output = laptop.run_on_head("python tune_ablation.py smoke --out /run/study; echo code $?; ls /run/study")
    assert "a worker cannot see /run/study" in output and "code 2" in output
    assert "scenes" not in output.partition("code 2")[2]


def test_dashboard_is_closed_to_the_network(laptop):
    script = f"import socket; print(socket.socket().connect_ex(({IP_ADDRESSES['head']!r}, 8265)))"
    assert laptop.run("python", "-c", script).strip() != "0"


def test_dashboard_requires_the_token_on_the_head(laptop):
    script = "import requests; print(requests.get('http://127.0.0.1:8265/api/jobs/'))"
    assert "401" in laptop.run_on_head(f'python -c "{script}"')


def test_job_completes_after_the_submitting_process_is_killed(job_output):
    assert "Report: s3://studies/my study/report.html" in job_output


def test_job_trains_one_trial_across_both_nodes(laptop, job_output):
    job_key = json.loads(laptop.read_object("s3://studies/my study/plan.json"))["trials"][0]["address"]
    assert json.loads(laptop.read_object(f"s3://studies/my study/{job_key}/manifest.json"))["ran_on"]["workers"] == 2


def test_resubmitted_job_trains_nothing(laptop, job_command, job_output):
    assert "1 done, 0 to run" in laptop.run(*job_command)


def test_submission_exits_with_the_exit_code_of_the_job(laptop, job_command, job_output):
    assert "cannot be scheduled" in laptop.run(*job_command, "resources.workers=4", "space.seed=1", exit_code=2)


def test_ray_down_leaves_no_process(laptop, machines):
    """Keep this test last: it stops the cluster."""
    servers = [psutil.Process(machines[name].init_pid) for name in ("head", "worker")]
    names = {}
    for process in (process for server in servers for process in server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            names[process] = process.name()
    processes = [process for process, name in names.items() if name not in ("sshd", "sleep")]
    assert list(names.values()).count("raylet") == 2
    laptop.run("ray", "down", "--yes", laptop.cluster_file)
    assert get_live_processes(processes, timeout_s=300) == []
