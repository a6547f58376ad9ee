"""3-vectors as tuples, which Numba keeps in registers, and the decorators that compile kernels."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Vector = tuple[float, float, float]
Record = Any  # an element of a structured array; Numba exposes its fields as attributes
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Kernels allocate nothing, so reference counting (`_nrt`), which would double their run time, is disabled.
_JIT_OPTIONS = {"fastmath": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def jit_kernel(function: _Function) -> _Function:
    """Compile a function that only other kernels call, and inline it into them."""
    return cast(_Function, numba.njit(forceinline=True, **_JIT_OPTIONS)(function))


def jit_entry_kernel(function: _Function) -> _Function:
    """Compile a function that Python calls, and cache its machine code on disk.

    Numba keys the cache by the function's name, and invalidates it only when the function's own file changes. The name
    therefore includes a hash of every file in this package; otherwise an upgrade would keep rendering with stale
    kernels.
    """
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    function.__qualname__ += f"_{hashlib.sha256(sources).hexdigest()[:12]}"
    return cast(_Function, numba.njit(cache=True, nogil=True, **_JIT_OPTIONS)(function))


@jit_kernel
def load_vector(field: Any) -> Vector:
    return field[0], field[1], field[2]


@jit_kernel
def store_vector(field: Any, a: Vector) -> None:
    field[0], field[1], field[2] = a


@jit_kernel
def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@jit_kernel
def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@jit_kernel
def scale_vector(a: Vector, factor: float) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


@jit_kernel
def multiply_elementwise(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@jit_kernel
def subtract_vectors(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@jit_kernel
def add_scaled(start: Vector, step: Vector, factor: float) -> Vector:
    return start[0] + step[0] * factor, start[1] + step[1] * factor, start[2] + step[2] * factor


@jit_kernel
def normalize_vector(a: Vector) -> Vector:
    return scale_vector(a, 1.0 / math.sqrt(dot(a, a)))


@jit_kernel
def apply_matrix(matrix: Any, a: Vector) -> Vector:
    return (
        matrix[0, 0] * a[0] + matrix[0, 1] * a[1] + matrix[0, 2] * a[2],
        matrix[1, 0] * a[0] + matrix[1, 1] * a[1] + matrix[1, 2] * a[2],
        matrix[2, 0] * a[0] + matrix[2, 1] * a[1] + matrix[2, 2] * a[2],
    )


@jit_kernel
def apply_transpose(matrix: Any, a: Vector) -> Vector:
    return (
        matrix[0, 0] * a[0] + matrix[1, 0] * a[1] + matrix[2, 0] * a[2],
        matrix[0, 1] * a[0] + matrix[1, 1] * a[1] + matrix[2, 1] * a[2],
        matrix[0, 2] * a[0] + matrix[1, 2] * a[1] + matrix[2, 2] * a[2],
    )
