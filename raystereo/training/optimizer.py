"""Muon for weight matrices and Adam for all other parameters, or AdamW for all.

`torch.optim.Muon` does not accept convolution kernels. The state is kept in flat buffers, so a step takes a few
operations per matrix shape instead of several per parameter.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

from raystereo.model.hardware import has_fast_bfloat16
from raystereo.training.muon import Orthogonalizer
from raystereo.training.settings import MUON, TrainingSettings

_BETA1 = 0.9
_BETA2 = 0.99
_MAX_GRAD_NORM = 5.0
_MIN_MATRIX_DIMENSION = 8


def _get_matrix_shape(parameter: Tensor) -> tuple[int, int] | None:
    """Return None for a bias or a narrow matrix, which gets neither Muon nor weight decay."""
    shape = (len(parameter), parameter[0].numel()) if parameter.ndim else (1, 1)
    return shape if min(shape) >= _MIN_MATRIX_DIMENSION else None


def _split_buffer(buffer: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """Return a view of `buffer` for each parameter. Kernels are channels-last, so that they are copied in one batch."""
    chunks = buffer.split([parameter.numel() for parameter in parameters])
    return [
        chunk.view(parameter.movedim(1, -1).shape).movedim(-1, 1) if parameter.ndim == 4 else chunk.view_as(parameter)
        for chunk, parameter in zip(chunks, parameters, strict=True)
    ]


class Optimizer:
    """Updates the parameters that require gradients. The matcher's learning rate is multiplied by `matcher_rate`."""

    def __init__(self, model: nn.Module, settings: TrainingSettings, matcher_rate: float = 1.0) -> None:
        parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        muon_names_by_shape: dict[tuple[int, int], list[str]] = defaultdict(list)
        adam_names: list[str] = []
        for name, parameter in parameters.items():
            shape = _get_matrix_shape(parameter)
            (muon_names_by_shape[shape] if shape and settings.optimizer == MUON else adam_names).append(name)
        names = [*(name for group in muon_names_by_shape.values() for name in group), *adam_names]
        self._parameters: list[Tensor] = [parameters[name] for name in names]
        muon_shapes = [(len(group), *shape) for shape, group in muon_names_by_shape.items()]
        self._group_sizes = [count * rows * columns for count, rows, columns in muon_shapes]
        self._group_sizes.append(sum(parameters[name].numel() for name in adam_names))

        self._weights, self._gradient, self._momentum, self._rates, self._decays = (
            torch.zeros(sum(self._group_sizes), device=self._parameters[0].device) for _ in range(5)
        )
        device, is_gpu = self._weights.device, self._weights.is_cuda
        muon_dtype = torch.bfloat16 if is_gpu and has_fast_bfloat16(device) else torch.float32
        self._orthogonalizer = Orthogonalizer(muon_shapes, device, use_padding=is_gpu, dtype=muon_dtype)
        self._squares = self._weights.new_zeros(self._group_sizes[-1])
        self._weight_views, self._gradient_views, momenta, rates, decays = (
            _split_buffer(buffer, self._parameters)
            for buffer in (self._weights, self._gradient, self._momentum, self._rates, self._decays)
        )
        for name, rate, decay in zip(names, rates, decays, strict=True):
            rate.fill_(matcher_rate if name.startswith("matcher.") else 1.0)
            decay.fill_(settings.weight_decay if _get_matrix_shape(decay) else 0.0)
        squares = _split_buffer(self._squares, [parameters[name] for name in adam_names])
        # Checkpoints store these keys: "momentum.NAME" is the first moment, and "squares.NAME" Adam's second moment.
        self.state = {f"momentum.{name}": view for name, view in zip(names, momenta, strict=True)}
        self.state |= {f"squares.{name}": view for name, view in zip(adam_names, squares, strict=True)}

    def load_state(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            tensor.copy_(state[name])

    @torch.no_grad()
    def step(self, learning_rate: Tensor, step_count: Tensor) -> Tensor:
        """Clip, apply and clear the gradients, and return their norm before clipping.

        `step_count` is 1 for the first step. The arguments are tensors, so that a CUDA graph can capture the step.
        """
        gradients = [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in self._parameters]
        torch._foreach_copy_(self._gradient_views, gradients)
        torch._foreach_copy_(self._weight_views, self._parameters)
        grad_norm = self._gradient.norm()
        self._gradient *= (_MAX_GRAD_NORM / (grad_norm + 1e-6)).clamp(max=1)
        self._momentum.lerp_(self._gradient, 1 - _BETA1)

        direction = self._gradient.lerp(self._momentum, _BETA1)
        *muon_groups, adam_group = direction.split(self._group_sizes)
        self._orthogonalizer.transform_groups(muon_groups)
        adam_start = len(direction) - len(adam_group)
        self._squares.lerp_(self._gradient[adam_start:].square(), 1 - _BETA2)
        bias_correction = (1 - _BETA2**step_count).sqrt() / (1 - _BETA1**step_count)
        torch.div(self._momentum[adam_start:] * bias_correction, self._squares.sqrt() + 1e-8, out=adam_group)

        self._weights.addcmul_(direction.addcmul_(self._decays, self._weights), learning_rate * self._rates, value=-1)
        torch._foreach_copy_(self._parameters, self._weight_views)
        for parameter in self._parameters:
            parameter.grad = None
        return grad_norm
