"""Submits a study as a Ray job, and follows it. Its code, settings, plugins and checkpoints travel with it."""

import asyncio
import logging
import re
import shlex
import shutil
import tempfile
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import raystereo_presets
from ray.job_submission import JobStatus, JobSubmissionClient

from raystereo.cluster.estimate import estimate_study
from raystereo.cluster.jobs_client import connect_to_jobs_api, is_address, read_cluster_config
from raystereo.errors import TrainingError, require
from raystereo.model.plugins import find_plugin
from raystereo.storage.checksums import hash_file
from raystereo.storage.paths import RemotePath, resolve_path
from raystereo.study.config import format_settings, load_settings
from raystereo.study.model_resolver import find_checkpoint
from raystereo.study.settings import StudySettings
from raystereo.study.store import MODEL_FILE, Store

logger = logging.getLogger(__name__)

# On the head. Ray deletes a job's working directory, so the job runs here, and keeps its checkpoints here.
_PERSISTENT_DIRECTORY = "~/raystereo-src"
_CHECKPOINT_DIRECTORY = "checkpoints"
_STOP_TIMEOUT_S = 60  # after `ray job stop`; Ray's default of 3 s would kill the job before it has written its tables
_EXIT_STOPPED = 130


@dataclass(frozen=True)
class ClusterJob:
    cluster: str  # a cluster file or a Ray Jobs address
    name: str

    def format_command(self, action: str) -> str:
        """Return the shell command that runs `ray job ACTION` for this job."""
        if is_address(self.cluster):
            return f"ray job {action} --address {shlex.quote(self.cluster)} {self.name}"
        return shlex.join(["ray", "exec", self.cluster, f"ray job {action} {self.name}"])

    async def _print_logs(self, client: JobSubmissionClient) -> None:
        async for lines in client.tail_job_logs(self.name):
            print(lines, end="", flush=True)

    def follow(self) -> int:
        """Stream the job's output until it ends, and return its exit code."""
        try:
            with connect_to_jobs_api(self.cluster) as client:
                asyncio.run(self._print_logs(client))
                info = client.get_job_info(self.name)
        except ConnectionError as error:
            raise TrainingError(f"{error}\nThe job may still be running: {self.format_command('status')}") from error
        if info.status == JobStatus.STOPPED:
            return _EXIT_STOPPED
        if info.driver_exit_code is None:
            raise TrainingError(f"job {self.name} is {info.status}: {info.message}")
        return abs(info.driver_exit_code)


def _convert_path(directory: Path, config_key: str, value: str) -> str:
    """Return a path setting as the cluster reads it. A local checkpoint is copied to the job's `directory`."""
    path = resolve_path(value)
    is_shared = isinstance(path, RemotePath) or value.startswith(("/", "~"))
    if config_key.endswith(".data"):
        require(
            is_shared,
            f"the cluster cannot read '{value}'; use a bucket, or an absolute path that all nodes have mounted",
        )
        return value
    if isinstance(path, RemotePath) or (is_shared and not path.exists()):
        return value
    source = find_checkpoint(value)
    # The last two names can be a variant's label.
    name = Path(_CHECKPOINT_DIRECTORY, hash_file(source)[:16], path.resolve().parent.name, path.name)
    destination = directory / name / (MODEL_FILE if path.is_dir() else "")
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(source.read_bytes())
    return f"{_PERSISTENT_DIRECTORY}/{name}"


def _write_job_files(directory: Path, settings: StudySettings, config_name: str) -> dict[str, Any]:
    """Return the job's runtime environment. The code is packaged apart, so that nodes reuse its compiled kernels."""
    working_directory = directory / "job"
    working_directory.mkdir()
    for module in settings.list_plugin_modules():
        find_plugin(module).write_to(working_directory)
    config_text = format_settings(settings, partial(_convert_path, working_directory))
    (working_directory / config_name).write_text(config_text, encoding="utf-8")
    packages = {"raystereo": Path(__file__).parents[1], "raystereo_presets": Path(raystereo_presets.__path__[0])}
    for name, source in packages.items():
        # By pattern, so that no other file in the checkout is uploaded.
        for pattern in ("**/*.py", "report/*.j2", "weights/*.safetensors", "*.yaml"):
            for path in source.glob(pattern):
                (destination := directory / name / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, destination)
    return {
        "working_dir": str(working_directory),
        "py_modules": [str(directory / name) for name in packages],
        "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_TIMEOUT_S)},
    }


def _build_entrypoint(config_name: str, out: str | None) -> str:
    """With -P, Python imports the uploaded code, not the copy that `ray up` left in the current directory."""
    directory, options = _PERSISTENT_DIRECTORY, shlex.join(["--out", out] if out else [])
    return (
        f"mkdir -p {directory} && {{ [ ! -d {_CHECKPOINT_DIRECTORY} ] || cp -R {_CHECKPOINT_DIRECTORY} {directory}; }} "
        f"&& cd {directory} && exec python -P -m raystereo.cli.main "
        f'ablate "$OLDPWD"/{shlex.quote(config_name)} {options}'
    )


def _has_gpus(cluster: str, client: JobSubmissionClient) -> bool:
    """Return whether a live node has a GPU, or the cluster file allows one that has."""
    response = client._do_request("GET", "/api/v0/nodes")  # `list_nodes` would resolve the address again
    response.raise_for_status()
    nodes = response.json()["data"]["result"]["result"]
    resources = [node["resources_total"] for node in nodes if node["state"] == "ALIVE"]
    if not is_address(cluster):
        node_types = read_cluster_config(Path(cluster)).get("available_node_types", {}).values()
        resources += [node_type.get("resources", {}) for node_type in node_types if node_type.get("max_workers", 1)]
    return any(entry.get("GPU") for entry in resources)


def submit_job(cluster: str | Path, config: str | None, overrides: Sequence[str], out: str | None) -> ClusterJob:
    cluster = str(cluster)
    if config is None:
        load_settings(None, overrides)  # rejects a misspelt setting without a connection
        with connect_to_jobs_api(cluster) as client:
            config = "gpu" if _has_gpus(cluster, client) else "quick"
        logger.info("No config was given. The cluster has %s, so: %s", "GPUs" if config == "gpu" else "no GPU", config)
    settings, path = load_settings(config, overrides), resolve_path(config)
    if not out and isinstance(path, RemotePath) and Store(path.parent).is_study():
        out = str(path.parent)
    stem = re.sub(r"[^\w-]", "", path.stem, flags=re.ASCII).lstrip("-") or "study"
    job = ClusterJob(cluster, f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}")
    config_name = f"{path.stem}.yaml"  # the default study directory is named after it
    with tempfile.TemporaryDirectory() as directory:
        runtime_env = _write_job_files(Path(directory), settings, config_name)
        for label, text in estimate_study(settings).items():
            logger.info("%-12s %s", label, text)
        with connect_to_jobs_api(cluster) as client:
            entrypoint = _build_entrypoint(config_name, out)
            client.submit_job(entrypoint=entrypoint, submission_id=job.name, runtime_env=runtime_env)
    return job
