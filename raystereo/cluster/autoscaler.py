"""Reports the autoscaler's progress, and ends a study that gets no worker. Ray itself would retry forever, silently."""

import logging
import re
import time
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path

import ray
from ray._private import worker as ray_worker
from ray.autoscaler.v2.schema import ClusterStatus
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.exceptions import RayError

from raystereo.cluster.resources import call_on_head
from raystereo.errors import TrainingError
from raystereo.storage.paths import get_file_size
from raystereo.study.interrupts import run_watchdog

logger = logging.getLogger(__name__)

_POLL_INTERVAL_S = 3.0
# The status of a failed launch omits the provider's exception, and a failed setup has no status. Both are logged.
_LAUNCH_FAILURE_PATTERN = re.compile(r"-- Failed to launch \d+ nodes of type (\S+): (.*)")
_SETUP_FAILURE_TEXT = "Ray installation failed on instance"


def _read_autoscaler_log(offset: int | None) -> tuple[str, int]:
    """Return the text after the byte `offset` (None: the end), and the next offset. Runs on the head."""
    assert ray_worker.global_worker.node
    path = Path(ray_worker.global_worker.node.get_logs_dir_path(), "monitor.log")
    size = get_file_size(path) or 0
    if offset is None or offset >= size:  # the file is shorter after Ray has rotated it
        return "", size
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size - offset).decode(errors="replace"), size


def _has_cpu_demand(status: ClusterStatus) -> bool:
    demands = (*status.resource_demands.ray_task_actor_demand, *status.resource_demands.placement_group_demand)
    return any(request.bundle.get("CPU") for demand in demands for request in demand.bundles_by_count)


class _AutoscalerMonitor:
    def __init__(self, timeout_minutes: float) -> None:
        self._timeout_minutes, self._address = timeout_minutes, ray.get_runtime_context().gcs_address
        self._start_time = time.time()
        self._waiting_since: float | None = None
        _, self._log_offset = call_on_head(_read_autoscaler_log, None)
        self._failures: dict[str, str] = {}  # the latest message, by node type
        self._logged_messages: set[str] = set()
        self._pending_text = ""

    def _log_pending_nodes(self, status: ClusterStatus) -> None:
        counts = Counter(node.ray_node_type_name for node in status.pending_nodes)
        for launch in status.pending_launches:
            if launch.ray_node_type_name not in self._failures:  # otherwise each retry would be logged
                counts[launch.ray_node_type_name] += launch.count
        text = ", ".join(f"{count} × {node_type}" for node_type, count in sorted(counts.items()))
        if text and text != self._pending_text:
            logger.info("Waiting for nodes to start: %s", text)
        self._pending_text = text

    def _log_failures(self, status: ClusterStatus) -> None:
        log_text, self._log_offset = call_on_head(_read_autoscaler_log, self._log_offset)
        causes = dict(_LAUNCH_FAILURE_PATTERN.findall(log_text))
        for launch in status.failed_launches:
            if (launch.failed_ts_s or 0) > self._start_time and launch.ray_node_type_name not in self._failures:
                causes.setdefault(launch.ray_node_type_name, launch.details)
        self._failures |= {name: f"Launching a '{name}' node failed: {cause}" for name, cause in causes.items()}
        if _SETUP_FAILURE_TEXT in log_text:
            self._failures[""] = "A node's setup commands failed; `ray monitor CLUSTER_FILE` prints their output"
        for message in self._failures.values():
            # Messages of one cause differ in their ids and availability zones.
            if (signature := re.sub(r"\S*\d\S*", "", message)) not in self._logged_messages:
                self._logged_messages.add(signature)
                logger.warning(message)

    def check_nodes(self) -> None:
        try:
            status = get_cluster_status(self._address)
            self._log_failures(status)
        except RayError:  # a busy head; if it is dead, Ray ends this process
            return
        self._log_pending_nodes(status)
        # Every worker holds a CPU. Only its use ends the wait: Ray Train withdraws its demand between attempts.
        if any(usage.resource_name == "CPU" and usage.used for usage in status.cluster_resource_usage):
            self._waiting_since = None
        elif _has_cpu_demand(status):
            self._waiting_since = self._waiting_since or time.monotonic()
            if time.monotonic() - self._waiting_since > 60 * self._timeout_minutes:
                raise TrainingError(self._format_timeout())

    def _format_timeout(self) -> str:
        pending = [f"Still starting: {self._pending_text}"] if self._pending_text else []
        causes = [*self._failures.values(), *pending] or ["No node was launched; `ray status` lists the demands"]
        headline = f"no worker was available for resources.worker_timeout_minutes={self._timeout_minutes:g}."
        advice = "The head is still running, and a cloud bills it until `ray down CLUSTER_FILE`."
        return "\n".join([headline, *causes, advice])


def monitor_autoscaler(timeout_minutes: float) -> AbstractContextManager[None]:
    """Log pending and failed nodes. Raise `TrainingError` in the block if no worker runs for `timeout_minutes`."""
    return run_watchdog(_AutoscalerMonitor(timeout_minutes).check_nodes, _POLL_INTERVAL_S)
