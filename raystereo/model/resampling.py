"""Warping, resampling and gathering.

On a GPU, PyTorch makes the gradient of any indexing deterministic by sorting the indices, which takes dozens of
kernels. In deterministic mode, these functions use dense products and sums instead.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from raystereo.model.hardware import disable_autocast


def _needs_dense_gradient(values: Tensor) -> bool:
    return values.requires_grad and torch.are_deterministic_algorithms_enabled()


def warp(right: Tensor, disparity: Tensor) -> tuple[Tensor, Tensor]:
    """Sample the right view at the left view's pixels, with linear interpolation.

    Args:
        right: (B, C, H, W).
        disparity: (B, 1, H, W), pixels, float32.

    Returns:
        The warped view, (B, C, H, W), and a (B, 1, H, W) mask that is False where the source is left of the image.
    """
    batch_size, channels, height, width = right.shape
    columns = torch.arange(width, device=right.device)
    source_x = columns - disparity
    valid = source_x >= 0
    source_x = source_x.nan_to_num().clamp(0, width - 1)
    floor_x = source_x.floor().clamp(max=width - 2)
    fraction = (source_x - floor_x).reshape(-1, 1).to(right.dtype)
    # Selecting whole rows of a (B·H·W, C) table is much faster than gathering single values.
    table = right.permute(0, 2, 3, 1).reshape(-1, channels)
    if _needs_dense_gradient(right):
        floor_x = floor_x.reshape(-1, 1)
        weights = torch.where(columns == floor_x, 1 - fraction, torch.where(columns == floor_x + 1, fraction, 0))
        warped = weights.view(-1, width, width) @ table.view(-1, width, channels)
    else:
        row_offsets = torch.arange(batch_size * height, device=right.device).view(batch_size, 1, height, 1) * width
        index = (row_offsets + floor_x.long()).flatten()
        floor_values = table.index_select(0, index)
        warped = floor_values + (table.index_select(0, index + 1) - floor_values) * fraction
    return warped.view(batch_size, height, width, channels).permute(0, 3, 1, 2), valid


def gather_channels(maps: Tensor, index: Tensor) -> Tensor:
    """Select the channels `index`, (B, K, H, W), of each pixel of the finite `maps`, (B, C, H, W)."""
    if not _needs_dense_gradient(maps):
        return maps.gather(1, index)
    is_selected = index[:, :, None] == torch.arange(maps.shape[1], device=maps.device)[:, None, None]
    return (maps[:, None] * is_selected).sum(dim=2)


def upsample_nearest(maps: Tensor) -> Tensor:
    """Upsample (B, C, H, W) by 2. `torch.compile` would turn `F.interpolate` into indexing."""
    if not _needs_dense_gradient(maps):
        return F.interpolate(maps, scale_factor=2.0)
    blocks = maps.permute(0, 2, 3, 1)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
    return blocks.reshape(len(maps), 2 * maps.shape[2], 2 * maps.shape[3], -1).permute(0, 3, 1, 2)


def upsample_bilinear(maps: Tensor, factor: int) -> Tensor:
    """Upsample float32 (B, C, H, W) by `factor`."""
    if not torch.are_deterministic_algorithms_enabled():
        return F.interpolate(maps, scale_factor=float(factor), mode="bilinear")
    with disable_autocast(maps):
        row_weights, column_weights = (
            F.interpolate(torch.eye(size, device=maps.device)[None], scale_factor=float(factor), mode="linear")[0]
            for size in maps.shape[-2:]
        )
        return row_weights.T @ maps @ column_weights


def _replicate_edges(maps: Tensor) -> Tensor:
    """Pad (B, C, H, W) by one pixel. In deterministic mode on a GPU, `F.pad` would do this by indexing."""
    padded = torch.cat([maps[..., :1], maps, maps[..., -1:]], dim=3)
    return torch.cat([padded[:, :, :1], padded, padded[:, :, -1:]], dim=2)


def unfold_neighbours(disparity: Tensor) -> Tensor:
    """Stack each pixel's 3×3 neighbourhood along the channels: (B, 1, H, W) to (B, 9, H, W). Edges are replicated."""
    height, width = disparity.shape[-2:]
    padded = _replicate_edges(disparity)
    return torch.cat([padded[..., y : y + height, x : x + width] for y in range(3) for x in range(3)], dim=1)


def apply_box_filter(maps: Tensor) -> Tensor:
    """Average each pixel's 3×3 neighbourhood, with replicated edges. `F.avg_pool2d` is slow on a single channel."""
    padded = _replicate_edges(maps)
    rows = padded[:, :, :-2] + padded[:, :, 1:-1] + padded[:, :, 2:]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9


def downsample_mean(maps: Tensor) -> Tensor:
    """Average each 2×2 block of (B, C, H, W), whose sides are even."""
    rows = maps[:, :, ::2] + maps[:, :, 1::2]
    return (rows[..., ::2] + rows[..., 1::2]) / 4
