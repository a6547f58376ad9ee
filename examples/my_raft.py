"""An example that wraps a RAFT-style network without editing it. Run from this directory:

raystereo ablate quick model.factory=my_raft:build model.factory_args.iters=6 stage1.optimizer=adamw
"""

import torch.nn.functional as F
from tiny_raft import TinyRaft
from torch import Tensor, nn

from raystereo.extend import Injection, ModelSettings, Pair


class RaftAdapter(nn.Module):
    """A state dict of `TinyRaft`, given as `stage1.checkpoint`, is loaded into `self.raft`."""

    def __init__(self, width: int, iters: int) -> None:
        super().__init__()
        self.raft, self.iters = TinyRaft(width), iters

    def forward(self, pair: Pair, max_disparity: int, injection: Injection) -> list[Tensor]:
        def inject_at_input(module: nn.Module, inputs: tuple[Tensor], features: Tensor) -> Tensor:
            """`features` are (2B, width, H/2, W/2): those of the left views, then those of the right views."""
            residual = injection.at_input(pair)
            return features if residual is None else features + residual

        def inject_in_update(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            """`context` is (B, 2·width, H/4, W/4). Every iteration aligns the cue by its own disparity."""
            hidden, context, correlation, disparity = inputs
            residual = injection.at_refinement(pair, 4 * F.interpolate(disparity, scale_factor=4.0, mode="bilinear"))
            return hidden, context if residual is None else context + residual, correlation, disparity

        # The views are linear with a mean of 1. Pretrained weights expect gamma-encoded images, with a mid-grey mean.
        left, right = (2 * (0.18 * view).clamp(max=1) ** (1 / 2.2) - 1 for view in (pair.left, pair.right))
        with (
            self.raft.stem.register_forward_hook(inject_at_input),
            self.raft.update.register_forward_pre_hook(inject_in_update),
        ):
            return self.raft(left, right, self.iters)


def build(settings: ModelSettings, iters: int = 4) -> nn.Module:
    return RaftAdapter(settings.width, iters)
