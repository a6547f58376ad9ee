import pytest
import yaml
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.common_pb2 import LABEL_OPERATOR_NOT_IN

from raystereo.cluster.gpu_sharing import count_trials_per_gpu
from raystereo.cluster.resources import NodeType, allocate_resources, compute_max_node_types
from raystereo.errors import SettingsError
from raystereo.study.config import list_presets, load_settings
from tests.support.studies import ROOT, plan_without_disk_check

LAPTOP = [NodeType(cpus=2, gpus=0, count=1)]
AUTOSCALING = [NodeType(0, 0, 1), NodeType(cpus=8, gpus=1, count=4), NodeType(cpus=32, gpus=0, count=2)]
AWS_CONFIG = yaml.safe_load((ROOT / "cluster.yaml").read_text())
AWS = compute_max_node_types(AWS_CONFIG, {}, [])


def summarize_allocation(nodes, *overrides):
    allocation = allocate_resources(load_settings(None, [f"resources.{override}" for override in overrides]), nodes)
    return allocation.concurrent_trials, allocation.gpus, allocation.stage1_cpus


def test_allocation_fills_the_maximum_cluster_size():
    assert summarize_allocation(LAPTOP) == (2, 0, 2)
    assert summarize_allocation(LAPTOP, "workers=2") == (1, 0, 1)
    assert summarize_allocation(AUTOSCALING) == (4, 1, 8)
    assert summarize_allocation(AUTOSCALING, "gpus_per_worker=0.3") == (12, 0.3, 8)
    assert summarize_allocation(AUTOSCALING, "gpus_per_worker=0", "concurrent_trials=50") == (50, 0, 8)


@pytest.mark.parametrize(
    ("nodes", "override", "message"),
    [
        (LAPTOP, "workers=4", "cannot be scheduled"),
        (LAPTOP, "gpus_per_worker=1", "at most 2 CPU and 0 GPU"),
        (AUTOSCALING, "cpus_per_worker=16", "enough for 0"),
        (AUTOSCALING, "workers=3", "batch=4 is not divisible"),
    ],
)
def test_allocation_rejects_infeasible_resources(nodes, override, message):
    with pytest.raises(SettingsError, match=message):
        summarize_allocation(nodes, override)


def test_aws_config_allocates_one_trial_per_gpu():
    assert summarize_allocation(AWS) == (8, 1, 8)
    three_workers = compute_max_node_types(AWS_CONFIG | {"max_workers": 3}, {}, [])
    assert summarize_allocation(three_workers, "gpus_per_worker=0.5") == (6, 0.5, 8)


def test_gpu_preset_puts_four_trials_on_a_gpu_with_a_quarter_each():
    assert allocate_resources(load_settings("gpu"), AWS).cpus == 4
    allocation = allocate_resources(load_settings("gpu", ["resources.gpus_per_worker=0.25"]), AWS)
    assert (allocation.concurrent_trials, allocation.cpus) == (32, 2)


@pytest.mark.parametrize(
    ("preset", "overrides", "gpu_gb", "expected"),
    [
        ("laptop", [], 80, 8),
        ("cpu", [], 8, 2),
        ("cpu", [], 2, 1),
        ("gpu", [], 80, 1),
        ("quick", ["space.grid.model.width=[16,256]"], 80, 1),
        ("quick", ["rig.size=1280x960"], 80, 1),
        ("search", ["search.settings.batch=[4,512]"], 80, 1),
    ],
)
def test_only_small_trials_share_a_gpu_by_default(preset, overrides, gpu_gb, expected):
    assert count_trials_per_gpu(plan_without_disk_check(preset, *overrides), gpu_gb * 1e9) == expected


@pytest.mark.parametrize(
    ("nodes", "overrides", "expected"),
    [
        ([NodeType(16, 1)], [], (8, 0.125)),
        ([NodeType(12, 2)], [], (8, 0.25)),
        ([NodeType(16, 1)], ["resources.cpus_per_worker=8"], (2, 0.5)),
        ([NodeType(16, 1)], ["resources.gpus_per_worker=1"], (1, 1)),
        ([NodeType(16, 2)], ["resources.workers=2"], (1, 1)),
        ([NodeType(16, 1, 2)], [], (2, 1)),
        (LAPTOP, [], (2, 0)),
    ],
)
def test_allocation_shares_a_gpu_by_default_only_on_a_single_node(nodes, overrides, expected):
    allocation = allocate_resources(load_settings(None, overrides), nodes, trials_per_gpu=8)
    assert (allocation.concurrent_trials, allocation.gpus) == expected


def list_launched_node_types(task_count, label_selector):
    """Ask the scheduler of Ray's autoscaler what it launches for one-CPU tasks on the empty AWS cluster."""
    config = AutoscalingConfig(AWS_CONFIG, skip_content_hash=True)
    assert all(value.startswith("!") for value in label_selector.values())
    constraints = [(key, LABEL_OPERATOR_NOT_IN, [value[1:]]) for key, value in label_selector.items()]
    task = ResourceRequestUtil.make({"CPU": 1}, label_selectors=[constraints] if constraints else None)
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=config.get_node_type_configs(),
        max_num_nodes=config.get_max_num_nodes(),
        resource_requests=ResourceRequestUtil.group_by_count([task] * task_count),
    )
    return {launch.instance_type for launch in ResourceDemandScheduler().schedule(request).to_launch}


@pytest.mark.parametrize("preset", list_presets())
def test_rendering_launches_no_gpu_node(preset):
    plan = plan_without_disk_check(preset)
    selector = allocate_resources(plan.settings, AWS).task_label_selector
    assert list_launched_node_types(len(plan.shards), selector) == {"cpu"}


def test_rendering_may_use_gpu_nodes_if_the_cluster_has_no_others():
    gpu_nodes = [node for node in AWS if node.gpus]
    selector = allocate_resources(load_settings("gpu"), gpu_nodes).task_label_selector
    assert "gpu" in list_launched_node_types(100, selector)


def test_node_types_include_listed_nodes_before_they_join():
    config = {"max_workers": 2, "available_node_types": {"local": {"resources": {}}}}
    assert summarize_allocation(compute_max_node_types(config, {"CPU": 4}, [])) == (12, 0, 4)
    assert summarize_allocation(compute_max_node_types(config, {"CPU": 4}, [{"CPU": 16}])) == (24, 0, 8)
    assert summarize_allocation(compute_max_node_types({}, {"CPU": 4}, [{"CPU": 16}])) == (20, 0, 8)


def test_head_memory_limits_only_the_default_concurrency():
    nodes, explicit = [NodeType(64, 0, 10)], load_settings(None, ["resources.concurrent_trials=30"])
    assert allocate_resources(load_settings(None), nodes, 8e9).concurrent_trials == 10
    assert allocate_resources(explicit, nodes, 8e9).concurrent_trials == 30
