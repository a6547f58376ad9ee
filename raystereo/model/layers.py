"""Shared layers and tensor operations. None uses batch statistics, so the samples of a batch are independent."""

from itertools import pairwise
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raystereo.model.resampling import unfold_neighbours, upsample_nearest

_Layer = TypeVar("_Layer", nn.Conv2d, nn.Conv3d)


def zeroed(layer: _Layer) -> _Layer:
    """Set all parameters of `layer` to zero in place, and return it."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def build_conv2d(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Conv2d:
    """Return a Kaiming-initialized convolution, padded so that its output size is the input size over `stride`."""
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, dilation * (kernel_size - stride) // 2, dilation)
    nn.init.kaiming_normal_(layer.weight, a=0.5)
    return layer


def normalize_channels(features: Tensor) -> Tensor:
    """Apply layer normalization over each pixel's channels. Without it, activations grow with depth and diverge."""
    return F.layer_norm(features.permute(0, 2, 3, 1), features.shape[1:2]).permute(0, 3, 1, 2)


class Residual(nn.Module):
    """A pre-normalized residual block that is the identity at initialization."""

    def __init__(self, channels: int, dilation: int = 1) -> None:
        super().__init__()
        self.conv1 = build_conv2d(channels, channels, dilation=dilation)
        self.conv2 = zeroed(build_conv2d(channels, channels))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.conv2(F.relu_(self.conv1(normalize_channels(features))))


class Pyramid(nn.Module):
    """A U-Net with one level per entry of `channels`, each at half the resolution of the previous level."""

    def __init__(self, channels: list[int], depth: int) -> None:
        super().__init__()
        channel_pairs = list(pairwise(channels))
        self.down_blocks = nn.ModuleList(
            nn.Sequential(build_conv2d(fine, coarse, 2, 2), *(Residual(coarse) for _ in range(depth)))
            for fine, coarse in channel_pairs
        )
        self.up_projections = nn.ModuleList(build_conv2d(coarse, fine, 1) for fine, coarse in channel_pairs)
        self.up_blocks = nn.ModuleList(Residual(fine) for fine, _ in channel_pairs)

    def forward(self, features: Tensor) -> list[Tensor]:
        """Return the features of every level, finest first."""
        levels = [features]
        for down_block in self.down_blocks:
            levels.append(down_block(levels[-1]))
        for index in reversed(range(len(self.down_blocks))):
            upsampled = upsample_nearest(self.up_projections[index](levels[index + 1]))
            levels[index] = self.up_blocks[index]((levels[index] + upsampled) * 0.7)
        return [normalize_channels(level) for level in levels]


def split_views(stacked: Tensor) -> tuple[Tensor, Tensor]:
    """Split (2B, ...) into the left and right views. `Tensor.chunk` does not export with a dynamic batch size."""
    batch_size = stacked.shape[0] // 2
    return stacked[:batch_size], stacked[batch_size:]


def mirror_maps(maps: Tensor, flags: Tensor | None) -> Tensor:
    """Reverse the rows of each sample of (B, C, H, W) whose first flag is set, and the columns for the second.

    `flags` is (B, 2), or (B, 0) for no change. It is a tensor, so that a CUDA graph can capture the choice.
    """
    if flags is None:
        return maps
    for index in range(flags.shape[1]):
        # With weights of 0 and 1 this is exact, and on a CPU several times faster than `torch.where`.
        maps = torch.lerp(maps, maps.flip(2 + index), flags[:, index, None, None, None].to(maps.dtype))
    return maps


def apply_softsign(offsets: Tensor) -> Tensor:
    """Map disparity differences to (−2, 2), so that a network input stays bounded at any disparity range."""
    return offsets / (1 + 0.5 * offsets.abs())


def project_to_planes(head: nn.Conv2d, features: Tensor) -> Tensor:
    """Apply the 1×1 convolution `head` to channels-last `features`, and return contiguous float32 (C, B, H, W).

    The matrix product transposes at no cost, whereas copying a convolution's output to this layout is slow.
    """
    batch_size, channels, height, width = features.shape
    pixels = features.permute(0, 2, 3, 1).reshape(-1, channels)
    planes = torch.addmm(cast(Tensor, head.bias)[:, None], head.weight.flatten(1), pixels.T)
    return planes.float().view(head.out_channels, batch_size, height, width)


def convex_upsample(disparity: Tensor, mask_head: nn.Conv2d, features: Tensor) -> Tensor:
    """Upsample by 2. Each output pixel is a convex combination of 3×3 input pixels, with the 36 logits of the head."""
    weights = project_to_planes(mask_head, features).unflatten(0, (9, 4)).softmax(dim=0)
    neighbours = unfold_neighbours(disparity).transpose(0, 1)[:, None]
    return F.pixel_shuffle((weights * neighbours).sum(dim=0).transpose(0, 1), 2)
