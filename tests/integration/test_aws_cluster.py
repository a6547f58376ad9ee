"""The unmodified cluster.yaml against a mock of AWS. The mock has no real instances, so the tests stop at SSH."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest

from tests.support.aws import start_mock_account
from tests.support.processes import start_process
from tests.support.studies import ROOT, wait_until

pytestmark = pytest.mark.slow

REGION, BUCKET = "us-west-2", "raystereo-123456789012-us-west-2"


@pytest.fixture(scope="module")
def account():
    with start_mock_account() as server:
        yield server


@pytest.fixture(scope="module")
def environment(aws, account, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # The mock's IP addresses are fictitious, so a stub replaces ssh and connects to nothing.
    (home / "ssh").write_text(f"#!/bin/sh\ntouch {home}/ssh-called\nexit 255\n")
    (home / "ssh").chmod(0o755)
    path = f"{home}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    return os.environ | account.environment | {"HOME": str(home), "TMPDIR": str(home), "PATH": path}


@pytest.fixture(scope="module")
def new_account(environment):
    """The results of commands on an account without quotas, and what they left in it. Ray caches its config."""
    submission, down, up = (
        subprocess.run([*line.split(), "cluster.yaml"], cwd=ROOT, env=environment, capture_output=True, text=True)
        for line in ("raystereo ablate smoke --cluster", "ray down --yes", "ray up --yes --log-style=pretty")
    )
    buckets = [bucket["Name"] for bucket in boto3.client("s3").list_buckets()["Buckets"] if bucket["Name"] == BUCKET]
    resources = [*buckets, *boto3.client("iam").list_roles()["Roles"], *list_instances("head")]
    return SimpleNamespace(submission=submission, down=down, up=up, resources=resources)


@pytest.fixture(scope="module")
def config(new_account, account, environment):
    """The config as `ray up` resolved it, after the quotas were raised and the head was launched."""
    account.allows_ssm, account.quotas = True, {code: (name, 16.0) for code, (name, _) in account.quotas.items()}
    home, command = Path(environment["HOME"]), ["ray", "up", "--yes", "cluster.yaml"]
    (cache_file,) = home.glob("ray-config-*")
    with start_process(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL) as process:
        wait_until((home / "ssh-called").exists, while_running=process)
    return json.loads(cache_file.read_text())["config"]


def list_instances(node_type):
    filters = [{"Name": "tag:ray-user-node-type", "Values": [node_type]}]
    return list(boto3.resource("ec2", REGION).instances.filter(Filters=filters))


def get_role_permissions(instance):
    """Return the ARN of the instance's role, and its allowed (action, resource) pairs."""
    iam = boto3.client("iam")
    profile = iam.get_instance_profile(InstanceProfileName=instance.iam_instance_profile["Arn"].rpartition("/")[2])
    (role,) = profile["InstanceProfile"]["Roles"]
    statements = iam.get_role_policy(RoleName=role["RoleName"], PolicyName="raystereo")["PolicyDocument"]["Statement"]
    return role["Arn"], {(action, resource) for s in statements for action in s["Action"] for resource in s["Resource"]}


@pytest.mark.parametrize("command_line", ["ray up --yes --log-style=pretty", "raystereo ablate --cluster"])
def test_missing_credentials_are_reported_without_a_traceback(aws, command_line, tmp_path):
    """`pretty` is Ray's log style on a terminal. With the style for files, Ray logs its own tracebacks."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_ACCESS", "AWS_SECRET"))}
    env |= {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true"}
    program, *options = command_line.split()
    command = [Path(sys.executable).with_name(program), *options, "cluster.yaml"]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode and "Traceback" not in result.stdout + result.stderr
    assert "AWS cannot be used: Unable to locate credentials" in result.stderr


def test_ray_up_names_each_missing_permission_and_quota(new_account):
    error = new_account.up.stderr
    assert new_account.up.returncode and "Traceback" not in error and "ssm:GetParameters" in error
    assert "L-3819A6DF --desired-value 64" in error and "L-34B43A08 --desired-value 32" in error


def test_submission_without_a_cluster_says_how_to_start_it(new_account):
    assert new_account.submission.returncode == 2 and "ray up cluster.yaml" in new_account.submission.stderr


def test_submission_ray_down_and_a_rejected_ray_up_create_no_bucket_role_or_instance(new_account):
    assert (new_account.down.returncode, new_account.resources) == (0, [])


def test_bucket_expires_unfinished_uploads(config):
    (rule,) = boto3.client("s3").get_bucket_lifecycle_configuration(Bucket=BUCKET)["Rules"]
    assert rule["AbortIncompleteMultipartUpload"] == {"DaysAfterInitiation": 1} and "Expiration" not in rule


def test_ray_up_on_a_running_head_restores_the_roles(config):
    from raystereo.cluster.aws import Provider

    iam, policy = boto3.client("iam"), {"RoleName": f"raystereo-{REGION}-worker", "PolicyName": "raystereo"}
    expected = iam.get_role_policy(**policy)["PolicyDocument"]
    iam.delete_role_policy(**policy)
    Provider(config["provider"], config["cluster_name"]).prepare_for_head_node(config)
    assert iam.get_role_policy(**policy)["PolicyDocument"] == expected


def test_head_offers_no_cpu_and_opens_only_the_ssh_port(config):
    (head,) = list_instances("head")
    assert (head.instance_type, config["available_node_types"]["head"]["resources"]["CPU"]) == ("m6i.xlarge", 0)
    (group,) = (boto3.resource("ec2", REGION).SecurityGroup(group["GroupId"]) for group in head.security_groups)
    assert [(rule["FromPort"], rule["ToPort"]) for rule in group.ip_permissions if rule["IpRanges"]] == [(22, 22)]


def test_provider_creates_the_bucket_for_all_nodes(config):
    assert boto3.client("s3").head_bucket(Bucket=BUCKET)
    assert f"STUDIES=s3://{BUCKET}/studies" in config["head_setup_commands"][-1]
    assert f"STUDIES=s3://{BUCKET}/studies" in config["worker_setup_commands"][-1]


@pytest.mark.parametrize("node_type", ["gpu", "cpu"])
def test_workers_are_spot_instances_that_can_access_only_the_bucket(config, node_type, tmp_path):
    from ray.autoscaler.v2.instance_manager.config import FileConfigReader
    from ray.autoscaler.v2.instance_manager.node_provider import NodeProviderAdapter

    from raystereo.cluster.aws import Provider

    # Launch a worker as the head's autoscaler does, from its copy of the config.
    (tmp_path / "head.json").write_text(json.dumps({key: value for key, value in config.items() if key != "head_node"}))
    reader = FileConfigReader(str(tmp_path / "head.json"), skip_content_hash=True)
    provider = NodeProviderAdapter(Provider(config["provider"], config["cluster_name"]), reader)
    provider.launch({node_type: 1}, "request")
    wait_until(lambda: node_type in [instance.node_type for instance in provider.get_non_terminated().values()], 120)
    (worker,), (head,) = list_instances(node_type), list_instances("head")
    role_arn, permissions = get_role_permissions(worker)
    assert worker.instance_lifecycle == "spot"
    assert ("s3:PutObject", f"arn:aws:s3:::{BUCKET}/*") in permissions
    assert all(resource.startswith(f"arn:aws:s3:::{BUCKET}") for _, resource in permissions)
    assert get_role_permissions(head)[1] >= permissions | {("iam:PassRole", role_arn), ("ec2:RunInstances", "*")}
