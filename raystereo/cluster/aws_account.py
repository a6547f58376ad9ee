"""Creates the bucket and the two IAM roles that cluster.yaml needs.

Ray's default role gives the head full access to EC2 and to every bucket, but not `iam:PassRole`, so the workers
would have no role and no access to any bucket.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import click
from botocore.exceptions import BotoCoreError, ClientError
from ray.autoscaler.node_launch_exception import NodeLaunchException

from raystereo.errors import SettingsError

_ROLE_PROPAGATION_DELAY_S = 15  # the delay that Ray uses for its default role
# A killed upload leaves parts that are billed, but not listed.
_LIFECYCLE_RULE = {
    "ID": "raystereo-expire-unfinished-uploads",
    "Status": "Enabled",
    "Filter": {"Prefix": ""},
    "AbortIncompleteMultipartUpload": {"DaysAfterInitiation": 1},
}

Statement = dict[str, Any]


class AccountError(click.ClickException, SettingsError):
    """Also a `ClickException`, so that `ray up` prints it without a traceback."""


def is_access_denied(error: ClientError) -> bool:
    return error.response["Error"]["Code"] in ("AccessDenied", "AccessDeniedException", "UnauthorizedOperation")


@contextmanager
def translate_aws_errors() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError, NodeLaunchException) as error:
        advice = "Check the network and the credentials (aws configure); docs/cluster.md lists the permissions."
        if isinstance(error, ClientError) and is_access_denied(error):
            advice = (
                f"Ask for the permission to call {error.operation_name}; docs/cluster.md lists all that are needed."
            )
        raise AccountError(f"AWS cannot be used: {str(error).rstrip('.')}. {advice}") from error


def _build_allow_statement(actions: list[str], resources: list[str], **conditions: str) -> Statement:
    condition = {"Condition": {"StringEquals": conditions}} if conditions else {}
    return {"Effect": "Allow", "Action": actions, "Resource": resources} | condition


def _format_policy(statements: list[Statement]) -> str:
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


def _create_if_missing(create: Any, **arguments: Any) -> bool:
    """Call `create`, and return False if the resource already exists."""
    try:
        create(**arguments)
    except ClientError as error:
        if error.response["Error"]["Code"] not in ("EntityAlreadyExists", "BucketAlreadyOwnedByYou"):
            raise
        return False
    return True


def _ensure_role(iam: Any, name: str, statements: list[Statement]) -> bool:
    """Create or update a role and an instance profile, both called `name`. Return True if either is new."""
    trust_statement = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}
    _create_if_missing(iam.create_role, RoleName=name, AssumeRolePolicyDocument=_format_policy([trust_statement]))
    iam.put_role_policy(RoleName=name, PolicyName="raystereo", PolicyDocument=_format_policy(statements))
    _create_if_missing(iam.create_instance_profile, InstanceProfileName=name)
    if is_new := not iam.get_instance_profile(InstanceProfileName=name)["InstanceProfile"]["Roles"]:
        iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)
    return is_new


def _build_storage_permissions(partition: str, bucket: str, data_buckets: list[str]) -> list[Statement]:
    def build_arns(buckets: list[str]) -> list[str]:
        return [f"arn:{partition}:s3:::{name}{suffix}" for name in buckets for suffix in ("", "/*")]

    return [
        _build_allow_statement(
            ["s3:GetObject", "s3:ListBucket", "s3:GetBucketLocation"], build_arns([bucket, *data_buckets])
        ),
        _build_allow_statement(["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"], build_arns([bucket])),
    ]


def _build_scaling_permissions(cluster: str, worker_role_arn: str) -> list[Statement]:
    return [
        _build_allow_statement(["ec2:Describe*", "ec2:RunInstances", "ssm:GetParameters"], ["*"]),
        _build_allow_statement(["ec2:CreateTags"], ["*"], **{"ec2:CreateAction": "RunInstances"}),
        _build_allow_statement(
            ["ec2:CreateTags", "ec2:TerminateInstances"], ["*"], **{"ec2:ResourceTag/ray-cluster-name": cluster}
        ),
        _build_allow_statement(["iam:PassRole"], [worker_role_arn]),
        _build_allow_statement(["iam:CreateServiceLinkedRole"], ["*"], **{"iam:AWSServiceName": "spot.amazonaws.com"}),
    ]


def _ensure_bucket(s3: Any, name: str) -> None:
    # New buckets are private. S3 rejects its default region, us-east-1, as a LocationConstraint.
    region = s3.meta.region_name
    location = {} if region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": region}}
    _create_if_missing(s3.create_bucket, Bucket=name, **location)
    try:
        rules = s3.get_bucket_lifecycle_configuration(Bucket=name)["Rules"]
    except ClientError as error:
        if error.response["Error"]["Code"] != "NoSuchLifecycleConfiguration":
            raise
        rules = []
    if all(rule.get("ID") != _LIFECYCLE_RULE["ID"] for rule in rules):
        s3.put_bucket_lifecycle_configuration(Bucket=name, LifecycleConfiguration={"Rules": [*rules, _LIFECYCLE_RULE]})


@dataclass
class Account:
    session: Any  # of boto3
    cluster_name: str
    existing_bucket: str | None  # the user's, which is left as it is
    data_buckets: list[str]

    @cached_property
    def _identity(self) -> tuple[str, str]:
        _, partition, _, _, account_id, *_ = self.session.client("sts").get_caller_identity()["Arn"].split(":")
        return partition, account_id

    @property
    def bucket(self) -> str:
        return self.existing_bucket or f"raystereo-{self._identity[1]}-{self.session.region_name}"

    @property
    def head_role(self) -> str:
        return f"{self.cluster_name}-{self.session.region_name}-head"

    @property
    def worker_role(self) -> str:
        return f"{self.cluster_name}-{self.session.region_name}-worker"

    def ensure_resources(self) -> None:
        """Create the bucket and the roles, or update them."""
        if not self.existing_bucket:
            _ensure_bucket(self.session.client("s3"), self.bucket)
        partition, account_id = self._identity
        storage = _build_storage_permissions(partition, self.bucket, self.data_buckets)
        worker_role_arn = f"arn:{partition}:iam::{account_id}:role/{self.worker_role}"
        scaling = _build_scaling_permissions(self.cluster_name, worker_role_arn)
        permissions_by_role = {self.worker_role: storage, self.head_role: storage + scaling}
        iam = self.session.client("iam")
        if sum(_ensure_role(iam, role, statements) for role, statements in permissions_by_role.items()):
            time.sleep(_ROLE_PROPAGATION_DELAY_S)
