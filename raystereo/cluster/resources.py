"""The nodes that a cluster has or can scale up to, and the allocation of a study's workers to them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ray
import yaml
from ray.autoscaler.v2.sdk import get_cluster_status

from raystereo.cluster import HEAD_NODE_RESOURCE
from raystereo.errors import require
from raystereo.study.resource_settings import NodeType
from raystereo.study.settings import StudySettings

_AUTOSCALING_CONFIG_FILE = "~/ray_bootstrap_config.yaml"  # `ray up` writes it to the head
_RENDER_LABEL = "raystereo/render"  # "false" on a node type that the autoscaler must not launch for rendering
_MAX_STAGE1_CPUS = 8  # a small batch gains nothing from more threads
_HEAD_BYTES_PER_TRIAL = 0.8e9  # a trial's Tune driver, Train controller and their auxiliary processes

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class ResourceAllocation:
    workers: int  # per training job
    cpus: int  # per worker
    gpus: float  # per worker
    stage1_cpus: int  # per worker; Stage 1 runs alone, so it gets the CPUs that concurrent trials would divide
    concurrent_trials: int
    task_label_selector: dict[str, str]  # of rendering and dataset checks


def _get_live_nodes() -> dict[str, dict[str, Any]]:
    """Return the resources of each live node, by node id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def _get_head_id() -> str:
    nodes = _get_live_nodes()
    return next(node_id for node_id, resources in nodes.items() if resources.keys() >= HEAD_NODE_RESOURCE.keys())


def list_cpu_nodes() -> list[str]:
    return [node_id for node_id, resources in _get_live_nodes().items() if resources.get("CPU")]


def get_head_memory() -> float:
    return _get_live_nodes()[_get_head_id()].get("memory", math.inf)


def call_on_head(function: Callable[..., _Result], *arguments: Any) -> _Result:
    if ray.get_runtime_context().get_node_id() == _get_head_id():
        return function(*arguments)
    return ray.get(ray.remote(num_cpus=0, resources=HEAD_NODE_RESOURCE)(function).remote(*arguments))


def _read_autoscaling_config() -> dict[str, Any]:
    """No Ray API has the autoscaler's limits. Runs on the head."""
    path = Path(_AUTOSCALING_CONFIG_FILE).expanduser()
    return yaml.safe_load(path.read_bytes()) if path.is_file() else {}


def _build_node_type(resources: dict[str, Any], count: int) -> NodeType:
    return NodeType(resources.get("CPU", 0), resources.get("GPU", 0), count)


def compute_max_node_types(
    config: dict[str, Any], head: dict[str, Any], workers: list[dict[str, Any]]
) -> list[NodeType]:
    """Return the nodes of the cluster at its maximum size.

    Args:
        config: The autoscaler's config, or an empty dictionary.
        head: The resources of the head.
        workers: The resources of each live worker node.
    """
    max_workers = config.get("max_workers", math.inf)
    type_configs = list(config.get("available_node_types", {}).values())
    if not any(type_config.get("resources") for type_config in type_configs):
        # Nodes listed by IP address join minutes after `ray up` returns. Assume that they have the head's resources.
        pending_count = max(max_workers - len(workers), 0) if type_configs else 0
        return [_build_node_type(head, 1 + pending_count), *(_build_node_type(worker, 1) for worker in workers)]
    node_types, head_config = [_build_node_type(head, 1)], config["available_node_types"][config["head_node_type"]]
    remaining = max_workers
    for type_config in sorted(type_configs, key=lambda type_config: -type_config["resources"].get("GPU", 0)):
        count = min(type_config.get("max_workers", 0 if type_config is head_config else remaining), remaining)
        node_types.append(_build_node_type(type_config["resources"], count))
        remaining -= count
    return node_types


def get_node_types() -> list[NodeType]:
    """Return the nodes that `ray up` allows, or the live nodes of a cluster that was started in another way."""
    nodes, head_id = _get_live_nodes(), _get_head_id()
    status = get_cluster_status(ray.get_runtime_context().gcs_address, timeout=60)
    # Only a cluster launcher gives nodes an instance id. Without one, the file is left from an earlier cluster.
    is_launched = any(node.instance_id for node in (*status.active_nodes, *status.idle_nodes))
    config = call_on_head(_read_autoscaling_config) if is_launched else {}
    return compute_max_node_types(config, nodes.pop(head_id), list(nodes.values()))


def has_gpus(nodes: list[NodeType]) -> bool:
    return any(node.gpus and node.count for node in nodes)


def _count_workers_per_node(node: NodeType, cpus: int, gpus: float) -> int:
    gpu_limit = int(node.gpus) * int(1 / gpus) if gpus else node.cpus
    return int(min(node.cpus // cpus, gpu_limit))


def allocate_resources(
    settings: StudySettings, nodes: list[NodeType], head_bytes: float = math.inf, trials_per_gpu: int = 1
) -> ResourceAllocation:
    """Fit `settings.resources` to `nodes`. `head_bytes`, the head's memory, limits the default trial concurrency.

    `trials_per_gpu` fit in a GPU of this machine. Other nodes' GPUs may be smaller, so it applies only without any.
    """
    requested = settings.resources
    gpus = float(has_gpus(nodes)) if requested.gpus_per_worker is None else requested.gpus_per_worker
    if requested.gpus_per_worker is None and gpus and len(nodes) == nodes[0].count == requested.workers == 1:
        trial_count = max(min(trials_per_gpu, nodes[0].cpus // nodes[0].gpus // requested.cpus_per_worker), 1)
        gpus = 0.5 ** int(math.log2(trial_count))  # Ray represents these fractions exactly

    def count_worker_slots(cpus: int) -> int:
        return sum(node.count * _count_workers_per_node(node, cpus, gpus) for node in nodes)

    cpus, workers = requested.cpus_per_worker, requested.workers
    if 0 < gpus < 1:
        # Otherwise the CPUs, not the requested fraction, would limit the number of trials on a GPU.
        cpus_per_fraction = [node.cpus / node.gpus // int(1 / gpus) for node in nodes if node.gpus and node.count]
        cpus = max(int(min([cpus, *cpus_per_fraction])), 1)
    slot_count = count_worker_slots(cpus)
    total_cpus, total_gpus = sum(n.count * n.cpus for n in nodes), sum(n.count * n.gpus for n in nodes)
    require(
        slot_count >= workers,
        f"resources.workers={workers} with {cpus} CPU and {gpus:g} GPU each cannot be scheduled: "
        f"Ray has at most {total_cpus:g} CPU and {total_gpus:g} GPU, which is enough for {slot_count} such workers"
        + ("" if requested.node_types else ". If the cluster can add nodes, list them in resources.node_types"),
    )
    variants = [variant.settings for variant in settings.list_variants()]
    batch_sizes = [variant.stage2.batch for variant in variants]
    batch_sizes += [each.stage1.batch for each in variants if not (each.stage1.checkpoint or each.stage2.checkpoint)]
    if "batch" in settings.search.settings:
        domain = settings.search.settings["batch"]
        batch_sizes += domain if isinstance(domain, list) else range(domain["low"], domain["high"] + 1)
    for batch_size in batch_sizes:
        require(batch_size % workers == 0, f"batch={batch_size} is not divisible by resources.workers={workers}")
    stage1_cpus = max(
        (count for count in range(cpus, _MAX_STAGE1_CPUS + 1) if count_worker_slots(count) >= workers), default=cpus
    )
    concurrency = min(requested.concurrent_trials or max(head_bytes / _HEAD_BYTES_PER_TRIAL, 1), slot_count // workers)
    # Ray only prefers other nodes: for a long queue of CPU tasks, it launches every GPU node too.
    has_cpu_nodes = any(node.count and node.cpus and not node.gpus for node in nodes)
    label_selector = {_RENDER_LABEL: "!false"} if has_cpu_nodes else {}
    return ResourceAllocation(workers, cpus, gpus, stage1_cpus, int(concurrency), label_selector)
