"""One training step: forward pass, backward pass and optimizer update. It never synchronizes with the host."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from raystereo.model import hardware
from raystereo.model.model import Model
from raystereo.model.network import Match
from raystereo.model.pair import Pair
from raystereo.training.cuda_graph import CudaGraphRunner
from raystereo.training.losses import compute_stereo_loss
from raystereo.training.optimizer import Optimizer


class _NetworkWithLoss(nn.Module):
    """The network and its loss as one module, so that they are compiled into one graph."""

    def __init__(self, model: Model, max_disparity: int) -> None:
        super().__init__()
        self.net = model.net
        self.max_disparity = max_disparity
        # Storing an autocast object would recompile every trial, and fall back to eager mode from the ninth on.
        self.use_bfloat16 = hardware.has_fast_bfloat16(model.device)

    def forward(self, pair: Pair, match: Match | None, mirror: Tensor, disparity: Tensor, glass: Tensor) -> Tensor:
        with torch.autocast(disparity.device.type, torch.bfloat16, self.use_bfloat16):
            output = self.net(pair, self.max_disparity, match=match, mirror=mirror)
        return compute_stereo_loss(output, disparity, glass)


def build_train_step(
    model: Model, optimizer: Optimizer, max_disparity: int, world_size: int, use_compile: bool
) -> Callable[..., Tensor]:
    """Return a function of the arguments of `Optimizer.step`, stacked, and the tensors of a `Batch`.

    All are on the model's device. The function returns the loss and the gradient norm, valid until its next call.
    """
    network_with_loss: nn.Module = _NetworkWithLoss(model, max_disparity)
    if use_compile:
        network_with_loss.compile(dynamic=False)
    if world_size > 1:
        network_with_loss = nn.parallel.DistributedDataParallel(network_with_loss)
    view_count = 4 if model.card.rig.is_dual else 2

    def run_step(schedule: Tensor, disparity: Tensor, glass: Tensor, mirror: Tensor, *inputs: Tensor) -> Tensor:
        pair = Pair(*(view.float() for view in inputs[:view_count]))
        loss = network_with_loss(pair, Match.from_stored(inputs[view_count:]), mirror, disparity, glass)
        loss.backward()
        return torch.stack([loss.detach(), optimizer.step(*schedule)])

    # A plugin may have data-dependent control flow, or use a kernel with no deterministic implementation.
    if model.device.type != "cuda" or model.card.plugins:
        return run_step
    deterministic_step = hardware.use_deterministic_algorithms()(run_step)
    # DDP rebuilds its gradient buckets during training, which a CUDA graph cannot capture.
    return CudaGraphRunner(deterministic_step) if world_size == 1 else deterministic_step
