"""The feature extractor, with weights shared between the left and right views."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raystereo.model.hardware import disable_autocast
from raystereo.model.layers import Pyramid, Residual, build_conv2d
from raystereo.model.resampling import apply_box_filter, downsample_mean, upsample_bilinear


class Features(NamedTuple):
    """Each tensor holds the left views followed by the right views along the batch dimension."""

    half: Tensor  # at 1/2 resolution
    pyramid: list[Tensor]  # at 1/4, 1/8 and 1/16 resolution


def _compute_local_mean(image: Tensor) -> Tensor:
    return upsample_bilinear(apply_box_filter(downsample_mean(image)), 2)


def _compute_input_channels(views: Tensor) -> Tensor:
    """Return three colour channels and the normalized local contrast, robust to weak texture and unequal lighting."""
    colour = (views + 1e-3).sqrt()
    grey = (colour[:, :1] + colour[:, 1:2] + colour[:, 2:]) / 3
    high_pass = grey - _compute_local_mean(grey)
    contrast = high_pass * (_compute_local_mean(high_pass * high_pass) + 1e-4).rsqrt()
    return torch.cat([2 * (colour - 1), contrast], dim=1).contiguous(memory_format=torch.channels_last)


class FeatureNet(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.stem = build_conv2d(4, width, 4, 2)
        self.half_conv = build_conv2d(width, width)
        self.quarter = nn.Sequential(build_conv2d(width, 2 * width, 4, 2), *(Residual(2 * width) for _ in range(depth)))
        self.pyramid = Pyramid([2 * width, 3 * width, 4 * width], depth)

    def forward(self, views: Tensor, injected: Tensor | None) -> Features:
        """`views` is (2B, 3, H, W), normalized. `injected` is added to the output of the stem."""
        with disable_autocast(views):
            inputs = _compute_input_channels(views)
        stem = self.stem(inputs)
        half = self.half_conv(F.relu(stem if injected is None else stem + injected))
        return Features(half, self.pyramid(self.quarter(F.relu(half))))
