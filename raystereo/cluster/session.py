"""Connects to the running cluster or starts Ray on loopback, and redirects Ray's output to a log file."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]
import psutil
import ray
import torch
from ray._private import worker as ray_worker
from ray._private.grpc_utils import init_grpc_channel

from raystereo.cluster import RAY_ENVIRONMENT
from raystereo.cluster.discovery import find_address_file, find_cluster_address, override_environment
from raystereo.cluster.resources import get_node_types, has_gpus
from raystereo.errors import SettingsError, TrainingError, require

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 20.0  # Ray would retry for over seven minutes

_MAX_START_ATTEMPTS = 2
_START_FAILURE_PATTERN = re.compile("timed out|failed to (start|connect)", re.IGNORECASE)  # Ray has no type for these
_OBJECT_STORE_BYTES = 100 * 2**20  # scenes are passed as files; Ray's default reserves 30% of the memory


@contextmanager
def redirect_process_output(log_path: Path) -> Iterator[None]:
    """Append file descriptors 1 and 2 to `log_path`, which also captures Ray's C++ code and child processes."""
    streams = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream]
    original_descriptors = [os.dup(stream.fileno()) for stream in streams]

    def redirect_streams(descriptors: list[int]) -> None:
        for stream, descriptor in zip(streams, descriptors, strict=True):
            stream.flush()
            os.dup2(descriptor, stream.fileno())

    with log_path.open("ab") as log_file:
        redirect_streams([log_file.fileno()] * len(streams))
        try:
            yield
        finally:
            redirect_streams(original_descriptors)
            for descriptor in original_descriptors:
                os.close(descriptor)


@contextmanager
def redirect_ray_output(log_path: Path) -> Iterator[None]:
    """Append Ray's log records and the workers' output to `log_path`, without touching stdout and stderr."""
    ray_logger = logging.getLogger("ray")
    with log_path.open("a", buffering=1, encoding="utf-8", errors="replace") as log_file:

        def write_lines(data: dict[str, Any], ignore_prefix: bool) -> None:
            if not log_file.closed:  # Ray calls this from background threads
                ray_worker.print_worker_logs(data, log_file, ignore_prefix)

        # Ray prints raylet errors, such as a dead worker, with this function even if log_to_driver=False.
        original_print, ray_worker.print_to_stdstream = ray_worker.print_to_stdstream, write_lines
        original_handlers, ray_logger.handlers = ray_logger.handlers, [logging.StreamHandler(log_file)]
        try:
            yield
        finally:
            ray_worker.print_to_stdstream, ray_logger.handlers = original_print, original_handlers


def _create_auth_token() -> None:
    """Create Ray's token file in a subprocess. `ray.init` would create it too, but reports that on stderr from C++."""
    is_configured = any(name.startswith("RAY_AUTH_") for name in os.environ)
    if not is_configured and not Path("~/.ray/auth_token").expanduser().exists():
        command = [sys.executable, "-m", "ray.scripts.scripts", "get-auth-token", "--generate"]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False)


def _init_local_ray(log_to_driver: bool) -> Any:
    """Start Ray on a GCS port that is chosen in advance, so that its processes inherit their cluster's address.

    Without it, Ray Train looks for the only Ray instance on the machine. If there are several, it never releases
    the placement groups of pruned trials, and a search hangs.
    """
    _create_auth_token()
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = os.environ.get("RAY_GCS_SERVER_PORT") or str(server.getsockname()[1])
    with override_environment(RAY_GCS_SERVER_PORT=port, RAY_API_SERVER_ADDRESS=f"127.0.0.1:{port}"):
        return ray.init(
            "local", dashboard_host="127.0.0.1", object_store_memory=_OBJECT_STORE_BYTES, log_to_driver=log_to_driver
        )


def _start_local_ray(log_to_driver: bool) -> Any:
    """Start Ray, and retry if that times out, as it does on a busy machine."""
    existing_processes = set(psutil.Process().children(recursive=True))
    for attempt in range(1, _MAX_START_ATTEMPTS + 1):
        try:
            return _init_local_ray(log_to_driver)
        except Exception as error:
            _shut_down_ray(set(psutil.Process().children()) - existing_processes)
            if not _START_FAILURE_PATTERN.search(str(error)):
                raise
            cause = str(error).strip().splitlines()[0].partition(". ")[0]
            logger.warning("Ray did not start (attempt %d of %d)", attempt, _MAX_START_ATTEMPTS)
    raise TrainingError(f"Ray did not start: {cause}. If the machine is busy, try later, or use `raystereo train`.")


def _join_cluster(address: str, log_to_driver: bool) -> Any:
    require(
        not address.startswith(("http://", "https://")),
        f"RAY_ADDRESS={address} is a Ray Jobs address; give it as --cluster {address}",
    )
    try:
        if address != "auto":
            with init_grpc_channel(address.removeprefix("ray://")) as channel:
                grpc.channel_ready_future(channel).result(CONNECT_TIMEOUT_S)
        runtime_env = {"env_vars": RAY_ENVIRONMENT}
        return ray.init(address, runtime_env=runtime_env, logging_level=logging.WARNING, log_to_driver=log_to_driver)
    except (ConnectionError, grpc.FutureTimeoutError) as error:
        source = "RAY_ADDRESS" if address == os.environ.get("RAY_ADDRESS") else find_address_file()
        raise SettingsError(
            f"cannot connect to the Ray cluster at {address}, which {source} names. "
            "Start that cluster, or set RAY_ADDRESS=local to run on this machine only."
        ) from error


@contextmanager
def _keep_sigterm_handler() -> Iterator[None]:
    """Keep SIGTERM equivalent to Ctrl-C, if it is. `ray.init` installs its own handler, which raises SystemExit."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not signal.default_int_handler or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGTERM, handler)


def _list_child_raylets() -> set[psutil.Process]:
    raylets = set()
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.name() == "raylet":
                raylets.add(child)
    return raylets


def _shut_down_ray(processes: set[psutil.Process]) -> None:
    """Shut down Ray, and kill `processes` and their descendants.

    Ray kills a raylet that takes over a second to exit, as on a busy machine. Its agents would then run for a minute.
    """
    descendants = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            descendants += process.children(recursive=True)
    ray.shutdown()
    for process in (*processes, *descendants):
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def connect_to_ray(log_to_driver: bool = True) -> Iterator[str | None]:
    """Yield the dashboard's address. If the caller is already connected, yield None and keep that connection."""
    if ray.is_initialized():
        yield None
        return
    address, existing_raylets = find_cluster_address(), _list_child_raylets()
    try:
        with _keep_sigterm_handler():
            context = _join_cluster(address, log_to_driver) if address else _start_local_ray(log_to_driver)
        yield context.dashboard_url or None
    finally:
        _shut_down_ray(_list_child_raylets() - existing_raylets)


def can_use_gpus() -> bool:
    if find_cluster_address() is None and not ray.is_initialized():
        return torch.cuda.is_available()
    with connect_to_ray(log_to_driver=False):
        return has_gpus(get_node_types())
