"""CPU and thread counts for parallel work, and the garbage collector's threshold."""

import os
import sys

GC_THRESHOLD = 20_000  # Python's 700 triggers several full collections while PyTorch is imported

_MAX_SCENE_THREADS = 8  # bounds memory use: each thread holds one full-resolution scene


def count_available_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def count_scene_threads() -> int:
    return min(count_available_cpus(), _MAX_SCENE_THREADS)
