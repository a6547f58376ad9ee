"""Ray's provider of fake nodes, which refuses launches as AWS does while the file `provider.refusal_file` exists."""

from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.node_launch_exception import NodeLaunchException


class RefusingProvider(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, *arguments):
        if Path(self.provider_config["refusal_file"]).exists():
            raise NodeLaunchException("MaxSpotInstanceCountExceeded", "Max spot instance count exceeded", None)
        return super().create_node_with_resources_and_labels(*arguments)
