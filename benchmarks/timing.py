"""Time and peak memory measurement for the benchmarks."""

import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median


def measure_seconds(function, repeats=5):
    """Return the median duration of `repeats` calls, after one warm-up call."""
    function()
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return median(durations)


def _measure_call(function, arguments):
    start = time.perf_counter()
    reported_seconds = function(*arguments)
    seconds = reported_seconds if isinstance(reported_seconds, float) else time.perf_counter() - start
    peak_rss = max(resource.getrusage(target).ru_maxrss for target in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return seconds, peak_rss * (1 if sys.platform == "darwin" else 1024) / 1e6


def run_in_subprocess(function, *arguments):
    """Call `function` in a new process, and return (seconds, peak RSS of the largest process in MB).

    If `function` returns a float, that value replaces the measured seconds. The process comes from a forkserver,
    because a spawned child would inherit its parent's peak RSS.
    """
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(_measure_call, function, arguments).result()


def _run_program(arguments):
    process = subprocess.run(list(map(str, arguments)), capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(process.stderr)


def measure_program(*arguments):
    return run_in_subprocess(_run_program, arguments)


def measure_command(*arguments):
    return measure_program(Path(sys.executable).with_name("raystereo"), *arguments)
