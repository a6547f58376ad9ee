"""Checks an AWS account's permissions and vCPU quotas before anything is launched. No request here changes it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from botocore.exceptions import ClientError
from ray.autoscaler._private.cli_logger import cli_logger

from raystereo.cluster.aws_account import AccountError, is_access_denied

_IMAGE_PARAMETER_PREFIX = "resolve:ssm:"
# The codes of the spot and the on-demand quota, by a pattern of instance types.
_QUOTA_CODES = {
    r"(g|gr|vt)\d": ("L-3819A6DF", "L-DB2E81BA"),
    r"p\d": ("L-7212CCBC", "L-417A185B"),
    r"[acdhimrtz]\d": ("L-34B43A08", "L-1216C47A"),
}

Launch = dict[str, Any]


def list_launches(config: dict[str, Any]) -> list[Launch]:
    """Summarize the node types of a cluster config. The `count` of the head's type is that of its workers."""
    return [
        {
            "instance_type": node_type["node_config"].get("InstanceType", ""),
            "image": node_type["node_config"].get("ImageId", ""),
            "is_spot": node_type["node_config"].get("InstanceMarketOptions", {}).get("MarketType") == "spot",
            "vcpus": node_type.get("resources", {}).get("CPU", 0),
            "count": node_type.get("max_workers", 0),
        }
        for node_type in config["available_node_types"].values()
    ]


def _check_images(ssm: Any, launches: list[Launch]) -> Iterator[str]:
    images = {launch["image"] for launch in launches if launch["image"].startswith(_IMAGE_PARAMETER_PREFIX)}
    for name in sorted(image.removeprefix(_IMAGE_PARAMETER_PREFIX) for image in images):
        try:
            if ssm.get_parameters(Names=[name])["InvalidParameters"]:
                yield f"The image {name} does not exist in {ssm.meta.region_name}. Change its ImageId."
        except ClientError as error:
            if not is_access_denied(error):
                raise
            yield "Ask for the permission ssm:GetParameters, which looks up the machine images."


def _check_termination(ec2: Any) -> Iterator[str]:
    """Any other missing permission fails before the head exists. This one would fail only in `ray down`."""
    try:
        ec2.terminate_instances(InstanceIds=["i-0123456789abcdef0"], DryRun=True)
    except ClientError as error:
        if is_access_denied(error):
            yield "Ask for the permission ec2:TerminateInstances, without which `ray down` stops nothing."


def _check_quotas(client: Any, launches: list[Launch]) -> Iterator[str]:
    """A quota that allows no node of a type is a problem. One that allows fewer than `max_workers` is a warning."""
    launches_by_code = defaultdict(list)
    for launch in launches:
        for pattern, (spot_code, on_demand_code) in _QUOTA_CODES.items():
            if launch["count"] and re.match(pattern, launch["instance_type"]):
                launches_by_code[spot_code if launch["is_spot"] else on_demand_code].append(launch)
    for code, group in launches_by_code.items():
        try:
            quota = client.get_service_quota(ServiceCode="ec2", QuotaCode=code)["Quota"]
        except ClientError as error:
            cli_logger.warning("The quota {} was not checked (servicequotas:GetServiceQuota): {}", code, str(error))
            continue
        largest = max(group, key=lambda launch: launch["vcpus"])
        total_vcpus = sum(launch["vcpus"] * launch["count"] for launch in group)
        message = (
            f'The quota "{quota["QuotaName"]}" is {quota["Value"]:g} vCPUs. One {largest["instance_type"]} needs '
            f"{largest['vcpus']}, and the whole cluster {total_vcpus}. Ask for more with:\n    "
            f"aws service-quotas request-service-quota-increase --region {client.meta.region_name} "
            f"--service-code ec2 --quota-code {code} --desired-value {total_vcpus}"
        )
        if quota["Value"] < largest["vcpus"]:
            yield message
        elif quota["Value"] < total_vcpus:
            cli_logger.warning("{}", message)


def check_account(session: Any, launches: list[Launch]) -> None:
    """Raise `AccountError` with every problem that would leave a running head without workers, or unstoppable."""
    problems = [
        *_check_images(session.client("ssm"), launches),
        *_check_termination(session.client("ec2")),
        *_check_quotas(session.client("service-quotas"), launches),
    ]
    if problems:
        lines = "".join(f"\n- {problem}" for problem in dict.fromkeys(problems))
        raise AccountError(
            f"This AWS account cannot run the cluster, so nothing was launched.{lines}\n"
            "To skip these checks, set provider.check_account to false in the cluster file."
        )
