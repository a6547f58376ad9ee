"""Connects to a cluster's Ray Jobs API: directly by its address, or through SSH by its cluster file."""

import logging
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import click
import yaml
from ray.autoscaler import sdk
from ray.autoscaler._private.command_runner import SSHOptions
from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from raystereo.cluster.aws_account import AccountError, translate_aws_errors
from raystereo.cluster.discovery import override_environment
from raystereo.errors import SettingsError, require

_DASHBOARD_ADDRESS = "127.0.0.1:8265"  # on the head
_CONNECT_TIMEOUT_S = 20

# These log each uploaded package, each closed connection and each read of the cluster's state.
for _name in (
    "dashboard.modules.dashboard_sdk",
    "dashboard.modules.job.sdk",
    "_private.runtime_env.packaging",
    "autoscaler._private.local.node_provider",
):
    logging.getLogger(f"ray.{_name}").setLevel(logging.WARNING)


def is_address(cluster: str) -> bool:
    return "://" in cluster


def read_cluster_config(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"{path} does not exist; give a cluster file, or an address such as http://HOST:8265")
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise SettingsError(f"{path} is not valid YAML: {error}") from error
    is_valid = isinstance(content, dict) and content.keys() >= {"cluster_name", "provider"}
    require(is_valid, f"{path} is not a Ray cluster file: it needs cluster_name and provider")
    return content


def _build_ssh_command(path: Path) -> list[str]:
    config = read_cluster_config(path)
    try:
        with translate_aws_errors(), redirect_stdout(None):
            head_ip = sdk.get_head_node_ip(config)  # first, because bootstrapping can create a key pair
            auth = sdk.bootstrap_config(config)["auth"]
    except AccountError:
        raise
    except (RuntimeError, click.ClickException) as error:
        raise SettingsError(f"{str(error).rstrip('.!')}. Start it with: ray up {path}") from error
    options = SSHOptions(auth.get("ssh_private_key"), ProxyCommand=auth.get("ssh_proxy_command"), LogLevel="ERROR")
    return ["ssh", *options.to_ssh_options_list(timeout=_CONNECT_TIMEOUT_S), "-l", auth["ssh_user"], head_ip]


@contextmanager
def _open_tunnel(path: Path) -> Iterator[str]:
    """Yield a local address of the head's dashboard. `cat` ends the tunnel with this process, even if it is killed."""
    ssh, *arguments = _build_ssh_command(path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [ssh, "-L", f"{address}:{_DASHBOARD_ADDRESS}", *arguments, "echo connected; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            if b"connected\n" not in (process.stdout or ()):
                raise ConnectionError("SSH to its head failed")
            yield f"http://{address}"
        finally:
            process.kill()


def _check_address(address: str) -> str:
    try:
        parts = urlsplit(address)
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError as error:
        raise SettingsError(f"the cluster's address is invalid: {error}") from error
    require("@" not in address, "a cluster's address is printed, so it must hold no credentials; set RAY_AUTH_TOKEN")
    require(parts.scheme in ("http", "https") and parts.hostname, f"{address} must have the form http://HOST:8265")
    socket.create_connection((parts.hostname, port or 0), _CONNECT_TIMEOUT_S).close()  # Ray's client has no timeout
    return address


@contextmanager
def connect_to_jobs_api(cluster: str) -> Iterator[JobSubmissionClient]:
    """Raise `ConnectionError`, also from the block, if `cluster` (an address or a cluster file) fails a request."""
    try:
        with nullcontext(_check_address(cluster)) if is_address(cluster) else _open_tunnel(Path(cluster)) as address:
            # Ray prefers this variable, and then RAY_ADDRESS, to the argument.
            with override_environment(RAY_API_SERVER_ADDRESS=address):
                client = JobSubmissionClient(address)
            yield client
    except AuthenticationError as error:
        raise SettingsError(f"the cluster {cluster} cannot be used: {error}") from error
    except (OSError, RuntimeError, aiohttp.ClientError) as error:
        raise ConnectionError(f"the cluster {cluster} cannot be used: {error}") from error
