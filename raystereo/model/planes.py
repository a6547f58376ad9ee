"""Attention-weighted plane fitting, for regions that cannot be matched, such as glass and textureless walls.

Each query pixel attends to the pixels that it predicts to be coplanar with it, such as a window's frame, and fits a
plane to their disparities by weighted least squares. The attention weights do not depend on the magnitude of the
disparities, so the fit works at any disparity range.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raystereo.model.hardware import disable_autocast
from raystereo.model.layers import build_conv2d, normalize_channels
from raystereo.model.resampling import upsample_bilinear

_KEY_CHANNELS = 13  # three positional channels bring the total to 16
_MAX_HEAD_COUNT = 16
_POSITION_SCALE_PX = 128.0  # pixels per unit of the position coordinates
_RIDGE = 3e-4  # regularizes the slopes toward zero where the attended pixels form a point or a line


def _build_coordinates(maps: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return the x and y of each pixel centre of `maps` relative to the image centre, each (B, H·W, 1)."""
    batch_size, _, height, width = maps.shape
    x, y = (
        (torch.arange(size, device=maps.device) + 0.5 - size / 2) * (stride / _POSITION_SCALE_PX)
        for size in (width, height)
    )
    return (
        x.expand(batch_size, height, width).reshape(batch_size, -1, 1),
        y[:, None].expand(batch_size, height, width).reshape(batch_size, -1, 1),
    )


def _flatten_to_tokens(maps: Tensor) -> Tensor:
    """(B, C, H, W) to (B, H·W, C), float32."""
    return maps.float().flatten(2).transpose(1, 2)


def _apply_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Unscaled attention on (B, tokens, C).

    A GPU's deterministic backward pass is parallel only over samples and heads, so the queries are split into heads.
    """
    if not torch.are_deterministic_algorithms_enabled():
        return F.scaled_dot_product_attention(queries[:, None], keys[:, None], values[:, None], scale=1.0)[:, 0]
    head_count = math.gcd(queries.shape[1], _MAX_HEAD_COUNT)
    keys, values = (tokens[:, None].repeat(1, head_count, 1, 1) for tokens in (keys, values))
    return F.scaled_dot_product_attention(queries.unflatten(1, (head_count, -1)), keys, values, scale=1.0).flatten(1, 2)


def _fit_planes(queries: Tensor, keys: Tensor, disparity: Tensor, stride: int) -> Tensor:
    query_x, query_y = _build_coordinates(queries, 2 * stride)
    x, y = _build_coordinates(keys, stride)
    d = _flatten_to_tokens(disparity)
    content, locality = _flatten_to_tokens(queries).split([_KEY_CHANNELS, 1], dim=-1)
    locality = 12 * F.softplus(locality)
    # The distance penalty −locality·|q − k|² is also a dot product, up to a term that is constant over the keys.
    query = torch.cat(
        [content * _KEY_CHANNELS**-0.5, 2 * locality * query_x, 2 * locality * query_y, -locality], dim=-1
    )
    key = torch.cat([_flatten_to_tokens(keys), x, y, x * x + y * y], dim=-1)
    # The memory-efficient attention kernels require values with as many channels as the keys.
    moments = F.pad(torch.cat([x, y, d, x * x, x * y, y * y, x * d, y * d], dim=-1), (0, _KEY_CHANNELS + 3 - 8))
    means = _apply_attention(query, key, moments)
    mean_x, mean_y, mean_d, xx, xy, yy, xd, yd = means[..., :8].split(1, dim=-1)
    # Convert the second moments to covariances, and solve the 2×2 normal equations by Cramer's rule.
    xx, xy, yy = xx - mean_x * mean_x + _RIDGE, xy - mean_x * mean_y, yy - mean_y * mean_y + _RIDGE
    xd, yd = xd - mean_x * mean_d, yd - mean_y * mean_d
    numerator = (yy * xd - xy * yd) * (query_x - mean_x) + (xx * yd - xy * xd) * (query_y - mean_y)
    return (mean_d + numerator / (xx * yy - xy * xy)).view_as(queries[:, :1])


class PlaneFit(nn.Module):
    """Keys and disparities are `stride` image pixels apart, and queries `2 * stride`."""

    def __init__(self, query_channels: int, key_channels: int, stride: int) -> None:
        super().__init__()
        self.query_projection = build_conv2d(query_channels, _KEY_CHANNELS + 1, 1)  # the last channel is the locality
        self.key_projection = build_conv2d(key_channels, _KEY_CHANNELS, 1)
        self.stride = stride

    def forward(self, query_features: Tensor, key_features: Tensor, disparity: Tensor) -> Tensor:
        """Evaluate each pixel's plane at that pixel: (B, 1, H, W), the size of `disparity` and `key_features`."""
        queries = self.query_projection(normalize_channels(query_features))
        keys = self.key_projection(normalize_channels(key_features))
        with disable_autocast(disparity):
            return upsample_bilinear(_fit_planes(queries, keys, disparity, self.stride), 2)
