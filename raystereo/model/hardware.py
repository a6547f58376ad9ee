"""Device selection, precision, determinism, thread counts and allocator settings."""

import ctypes
import platform
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import cv2
import torch

from raystereo.cpu import count_available_cpus

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # mallopt parameters, from glibc's malloc.h
_MIN_MULTITHREADED_PIXELS = 2**15

_Result = TypeVar("_Result")


def disable_malloc_trim() -> None:
    """Stop glibc from returning large freed blocks to the OS, which would cause page faults in every step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**28)


def set_thread_count(count: int) -> None:
    """Use at most one PyTorch thread per available CPU: oversubscription makes training several times slower."""
    torch.set_num_threads(min(count, count_available_cpus()))
    cv2.setNumThreads(1)


@contextmanager
def limit_threads(pixel_count: int) -> Iterator[None]:
    """Use one thread for a small image, where waking a second thread can take longer than the operation itself."""
    thread_count = torch.get_num_threads()
    if thread_count == 1 or pixel_count >= _MIN_MULTITHREADED_PIXELS:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def use_deterministic_algorithms() -> Iterator[None]:
    """Make GPU runs reproducible. By default, gradients are accumulated in a nondeterministic order."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    options: Any = torch.utils.deterministic
    previous_fill = options.fill_uninitialized_memory
    options.fill_uninitialized_memory = False  # no operation here reads uninitialized memory
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        options.fill_uninitialized_memory = previous_fill
        torch.use_deterministic_algorithms(was_enabled, warn_only=was_warn_only)


def select_device(allow_gpu: bool = True) -> torch.device:
    return torch.device("cuda" if allow_gpu and torch.cuda.is_available() else "cpu")


def get_gpu_memory() -> int:
    """Return the bytes of this machine's smallest GPU, or 0 without one."""
    indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return min((torch.cuda.get_device_properties(index).total_memory for index in indices), default=0)


def map_in_threads(function: Callable[..., _Result], *arguments: Sequence[Any]) -> list[_Result]:
    """`map` on as many threads as PyTorch uses, for NumPy and OpenCV code, which releases the GIL."""
    thread_count = min(torch.get_num_threads(), len(arguments[0]))
    if thread_count <= 1:
        return list(map(function, *arguments))
    with ThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(function, *arguments))


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16; emulation is many times slower than float32.

    Float16 is never used, because it overflows.
    """
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def is_supported_by_onednn(tensor: torch.Tensor) -> bool:
    if not (tensor.is_cpu and torch.backends.mkldnn.is_available()):
        return False
    return tensor.dtype == torch.float32 or (tensor.dtype == torch.bfloat16 and has_fast_bfloat16(tensor.device))


def use_mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device))


def disable_autocast(tensor: torch.Tensor) -> torch.autocast:
    """Use float32 on the device of `tensor`. Disparities need it: bfloat16 has no sub-pixel resolution above 128."""
    return torch.autocast(tensor.device.type, enabled=False)
