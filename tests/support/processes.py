"""Starts and kills the processes of a study."""

import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil

from tests.support.studies import build_cli_command, wait_until


def kill_tree(process):
    """Kill `process` and its descendants, and return them. All are stopped first, so that none spawns another."""
    tree = []
    with suppress(psutil.NoSuchProcess):
        tree = [process, *process.children(recursive=True)]
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for member in tree:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal_number)
    return tree


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def get_live_processes(processes, timeout_s=30):
    """Return those of `processes` that have not exited within `timeout_s`. A zombie counts as exited."""
    with suppress(AssertionError):
        wait_until(lambda: not any(map(_is_alive, processes)), timeout_s)
    return list(filter(_is_alive, processes))


@contextmanager
def start_process(command, **options):
    """Yield a process, and kill it and its descendants at the end. `options` are those of `subprocess.Popen`."""
    # A shell that runs the tests in the background makes its children ignore SIGINT.
    process = psutil.Popen(
        command, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options
    )
    try:
        yield process
    finally:
        kill_tree(process)
        process.wait()


def start_cli(*arguments, env=None):
    return start_process(build_cli_command(*arguments), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=env)
