"""CUDA graph capture. A GPU runs a step's thousands of small kernels faster than Python can launch them."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

_Result = TypeVar("_Result")


class CudaGraphRunner(Generic[_Result]):
    """Runs a function of tensors as a CUDA graph. Each call overwrites the tensors that the previous call returned.

    The function must launch the same kernels on the same shapes in every call, and must not synchronize with the host.
    """

    def __init__(self, function: Callable[..., _Result]) -> None:
        self._function = function
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._static_inputs: list[Tensor] = []
        self._static_output: _Result | None = None

    def __call__(self, *inputs: Tensor) -> _Result:
        if not self._static_inputs:
            self._static_inputs = [tensor.clone() for tensor in inputs]
            return self._run_warmup()
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        if self._static_output is None:
            # In the default mode, the DataLoader's pin-memory thread would invalidate the capture.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._static_output = self._function(*self._static_inputs)
        self._graph.replay()
        return self._static_output

    def _run_warmup(self) -> _Result:
        """Run the first call eagerly: kernel selection and per-stream initialization cannot be captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._function(*self._static_inputs)
        self._stream.synchronize()
        return result
