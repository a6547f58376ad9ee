"""Ray's AWS node provider, extended to check and prepare the account before `ray up` launches the head.

Ray calls `bootstrap_config` for `ray down` and `ray exec` too, and not at all if it has cached the result. So that
method only chooses names, and the methods that `ray up` alone calls do the work.
"""

from typing import Any

import boto3
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler.tags import NODE_KIND_HEAD, TAG_RAY_NODE_KIND

from raystereo.cluster.aws_account import Account, translate_aws_errors
from raystereo.cluster.aws_checks import check_account, list_launches


def _open_account(provider_config: dict[str, Any], cluster_name: str) -> Account:
    session = boto3.Session(region_name=provider_config["region"], **provider_config.get("aws_credentials", {}))
    return Account(session, cluster_name, provider_config.get("bucket"), provider_config.get("data_buckets", []))


class Provider(AWSNodeProvider):
    _is_prepared = False

    @staticmethod
    def bootstrap_config(cluster_config: dict[str, Any]) -> dict[str, Any]:
        config = cluster_config
        with translate_aws_errors():
            account = _open_account(config["provider"], config["cluster_name"])
            for name, node_type in config["available_node_types"].items():
                role = account.head_role if name == config["head_node_type"] else account.worker_role
                node_type["node_config"].setdefault("IamInstanceProfile", {"Name": role})
            for key in ("setup_commands", "head_setup_commands", "worker_setup_commands"):
                config[key] = [command.replace("{bucket}", account.bucket) for command in config[key]]
            config["provider"]["launches"] = list_launches(config)  # a provider is given only its own section
            return AWSNodeProvider.bootstrap_config(config)

    def _prepare_account(self) -> None:
        if not self._is_prepared:
            with translate_aws_errors():
                _open_account(self.provider_config, self.cluster_name).ensure_resources()
            self._is_prepared = True

    def create_node(self, node_config: dict[str, Any], tags: dict[str, str], count: int) -> dict[str, Any]:
        if tags.get(TAG_RAY_NODE_KIND) != NODE_KIND_HEAD:
            return super().create_node(node_config, tags, count)
        with translate_aws_errors():
            if self.provider_config.get("check_account", True):
                session = _open_account(self.provider_config, self.cluster_name).session
                check_account(session, self.provider_config.get("launches", []))
            self._prepare_account()
            return super().create_node(node_config, tags, count)

    def prepare_for_head_node(self, cluster_config: dict[str, Any]) -> dict[str, Any]:
        self._prepare_account()  # `create_node` has not run if the head exists
        return super().prepare_for_head_node(cluster_config)
