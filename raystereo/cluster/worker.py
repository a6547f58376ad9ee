"""The entry points of Ray Train workers and evaluation tasks. They run in new processes, so imports are minimal."""

import logging
import os
import socket
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import ray
import ray.train
import torch
import torch.distributed
from ray.train.collective import broadcast_from_rank_zero

from raystereo.cluster.progress_bars import update_progress_bar
from raystereo.errors import DataError
from raystereo.model.hardware import select_device, set_thread_count
from raystereo.study.jobs import ModelJobs, TrainingJob
from raystereo.study.lock import require_study_visible
from raystereo.study.resource_settings import ResourceSettings
from raystereo.study.store import MODEL_FILE, Store
from raystereo.training.loop import TrainState, WorkerContext

logger = logging.getLogger(__name__)  # Ray Train forwards a worker's INFO records to the driver

_LOOPBACK_ADDRESS = "127.0.0.1"


def _get_device() -> torch.device:
    if not ray.get_gpu_ids():
        return torch.device("cpu")
    from ray.train.torch import get_device  # takes half a second, which CPU workers avoid

    return get_device()


def _create_init_method(ip_address: str) -> str:
    """Return the rendezvous URL of a process group: a file on loopback, and otherwise a free TCP port."""
    if ip_address == _LOOPBACK_ADDRESS:
        return Path(tempfile.gettempdir(), f"raystereo-{uuid.uuid4().hex}").as_uri()
    with socket.create_server((ip_address, 0)) as server:
        return f"tcp://{ip_address}:{server.getsockname()[1]}"


def _init_process_group(rank: int, world_size: int, device: torch.device) -> None:
    """Replaces Ray Train's setup, which starts PyTorch's TCP store even for a single worker.

    That store listens on every interface without authentication, so it is used only if the node is on a network.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world_size == 1:
        return
    # By default Gloo resolves the hostname, which maps to loopback on Debian and Ubuntu.
    ip_address = ray.util.get_node_ip_address()
    for interface, interface_addresses in psutil.net_if_addrs().items():
        if any(entry.address == ip_address for entry in interface_addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    init_method = broadcast_from_rank_zero(_create_init_method(ip_address))
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, init_method=init_method, rank=rank, world_size=world_size)


def evaluate_stored_model(jobs: ModelJobs, store: Store, cpu_count: int) -> None:
    """Run the evaluations of a trained model as a Ray task, on the task's GPU if it has one."""
    require_study_visible(store)
    if not jobs.is_trained(store):
        raise DataError(f"{store.get_path(jobs.training.key, MODEL_FILE)} is missing or truncated")
    set_thread_count(cpu_count)
    jobs.run(store, WorkerContext(select_device(allow_gpu=bool(ray.get_gpu_ids()))))


def train_loop_per_worker(
    jobs: ModelJobs,
    store: Store,
    cpu_count: int,
    resources: ResourceSettings,
    progress_actor: Any,
    report: Callable[[dict[str, Any]], None] = ray.train.report,
) -> None:
    """Train the model, then evaluate it in the same process."""
    job = jobs.training
    assert isinstance(job, TrainingJob)  # the driver has completed an import
    require_study_visible(store)
    set_thread_count(cpu_count)
    context = ray.train.get_context()
    rank, world_size, device = context.get_world_rank(), context.get_world_size(), _get_device()
    # On a cold cache, one worker's download could outlast the timeout of another's first collective operation.
    subsets = (job.glass, job.opaque, job.validation) if world_size > 1 else ()
    _cached_scenes = [subset.open(store) for subset in subsets if subset]  # not evicted while referenced
    _init_process_group(rank, world_size, device)

    def on_progress(state: TrainState) -> None:
        logger.info("%s: step %d of %d", job.name, state.step, job.training.steps)
        update_progress_bar(progress_actor, job.key, state.step, job.training.steps)

    worker = WorkerContext(
        device, rank, world_size, cpu_count, resources.compile, resources.checkpoint_seconds, report, on_progress
    )
    jobs.run(store, worker)
