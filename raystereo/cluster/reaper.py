"""Run after `ray start` on a worker: in the background, ends the node's Ray processes once its raylet has exited.

`ray down` cannot terminate your own machines, and stops Ray only on the head. A worker's raylet then exits, but its
log monitor would run forever.
"""

import os
import signal
import time
from contextlib import suppress

import psutil


def _find_node_processes() -> tuple[psutil.Process, set[psutil.Process]]:
    """Return the newest raylet, and the processes that were started for its session."""
    arguments = {process: process.info["cmdline"] or [] for process in psutil.process_iter(["name", "cmdline"])}
    raylets = [process for process in arguments if process.info["name"] == "raylet" and arguments[process]]
    raylet = max(raylets, key=psutil.Process.create_time)
    option = next(text for text in arguments[raylet] if text.startswith("--session_dir="))
    return raylet, {process for process in arguments if option.replace("_", "-", 1) in arguments[process]}


def _reap_processes(raylet: psutil.Process, processes: set[psutil.Process]) -> None:
    with suppress(psutil.NoSuchProcess):
        while raylet.status() != psutil.STATUS_ZOMBIE:
            processes = set(filter(psutil.Process.is_running, processes)) | set(raylet.children())
            time.sleep(2)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    node_processes = _find_node_processes()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # sent when the SSH session ends
    if os.fork() == 0:
        os.setsid()
        os.closerange(0, 3)
        _reap_processes(*node_processes)
