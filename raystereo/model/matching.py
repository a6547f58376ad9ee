"""Stereo matching at 1/4 resolution: cost volume, cost aggregation and disparity regression."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raystereo.model.hardware import is_supported_by_onednn
from raystereo.model.layers import build_conv2d, split_views
from raystereo.model.resampling import gather_channels

STRIDE = 4  # pixels between consecutive candidate disparities
GROUP_COUNT = 8  # channel groups of the group-wise correlation
_BLOCK_ELEMENTS = 2**18  # fits in a CPU's cache


def correlate_rows(left: Tensor, right: Tensor, candidate_count: int) -> Tensor:
    """Return the dot products of left[x] and right[x − d]: two (..., W, C) inputs to (..., W, candidate_count)."""
    width = left.shape[-2]
    products = left @ F.pad(right.flip(-2), (0, 0, 0, candidate_count)).transpose(-1, -2)
    # Rows that are one element shorter turn the antidiagonals of the matrix into columns.
    sheared = products.flatten(-2)[..., width - 1 : -1].unflatten(-1, (width, width + candidate_count - 1))
    return sheared[..., :candidate_count]


def build_cost_volume(descriptors: Tensor, candidate_count: int) -> Tensor:
    """Return the group-wise cosine similarity: (2B, C, H, W) to (B, GROUP_COUNT, candidate_count, H, W)."""
    grouped = descriptors.permute(0, 2, 3, 1).unflatten(-1, (GROUP_COUNT, -1))
    grouped = grouped * ((grouped * grouped).sum(-1, keepdim=True) + 1e-3).rsqrt()
    left, right = split_views(grouped.transpose(2, 3))

    def correlate_block(left: Tensor, right: Tensor) -> Tensor:
        volume = correlate_rows(left, right, candidate_count).permute(0, 2, 4, 1, 3)
        return volume.contiguous(memory_format=torch.channels_last_3d)

    if torch.compiler.is_compiling() or not left.is_cpu:
        return correlate_block(left, right)
    # The products of all column pairs are several times the size of the volume, so a CPU computes them in blocks.
    batch_size, _, _, width, _ = left.shape
    row_count = max(_BLOCK_ELEMENTS // (batch_size * GROUP_COUNT * width * (width + candidate_count)), 1)
    return torch.cat(list(map(correlate_block, left.split(row_count, 1), right.split(row_count, 1))), dim=3)


class _Conv3d(nn.Conv3d):
    def forward(self, volume: Tensor) -> Tensor:
        # For a batch of one, PyTorch often selects a generic CPU kernel that is several times slower than oneDNN's.
        if torch.compiler.is_compiling() or not is_supported_by_onednn(volume):
            return super().forward(volume)
        weight, bias = (parameter.to(volume.dtype) for parameter in self.parameters())
        return torch.ops.aten.mkldnn_convolution(volume, weight, bias, self.padding, self.stride, self.dilation, 1)


def _build_conv3d(
    in_channels: int, out_channels: int, kernel_size: tuple[int, int, int], downsample: bool = False
) -> nn.Conv3d:
    padding = (0, 0, 0) if downsample else (kernel_size[0] // 2, kernel_size[1] // 2, kernel_size[2] // 2)
    layer = _Conv3d(in_channels, out_channels, kernel_size, kernel_size if downsample else 1, padding)
    nn.init.kaiming_normal_(layer.weight, a=0.5)
    return layer


class _GatedConv3d(nn.Module):
    """A residual 3-D convolution whose input is gated, per pixel and channel, by the left view's features."""

    def __init__(self, channels: int, guide_channels: int, kernel_size: tuple[int, int, int] = (3, 3, 3)) -> None:
        super().__init__()
        self.gate = build_conv2d(guide_channels, channels, 1)
        self.conv = _build_conv3d(channels, channels, kernel_size)

    def forward(self, volume: Tensor, guide: Tensor) -> Tensor:
        return volume + F.relu_(self.conv(volume * self.gate(guide).sigmoid()[:, :, None]))


class Aggregator(nn.Module):
    """A 3-D hourglass. It is convolutional along the disparity axis too, so it accepts any disparity range."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down_eighth = _build_conv3d(GROUP_COUNT, width, (2, 2, 2), downsample=True)
        self.eighth_in = _GatedConv3d(width, 3 * width)
        self.down_sixteenth = _build_conv3d(width, 2 * width, (2, 2, 2), downsample=True)
        self.sixteenth_in = _GatedConv3d(2 * width, 4 * width)
        self.bottleneck = nn.Sequential(
            _build_conv3d(2 * width, 2 * width, (1, 2, 2), downsample=True),
            *(layer for _ in range(2) for layer in (_build_conv3d(2 * width, 2 * width, (3, 3, 3)), nn.ReLU())),
            nn.ConvTranspose3d(2 * width, 2 * width, (1, 2, 2), (1, 2, 2)),
        )
        self.sixteenth_out = _GatedConv3d(2 * width, 4 * width)
        self.up_eighth = nn.ConvTranspose3d(2 * width, width, 2, 2)
        self.eighth_out = _GatedConv3d(width, 3 * width)
        self.up_quarter = nn.ConvTranspose3d(width, GROUP_COUNT, 2, 2)
        self.quarter = _GatedConv3d(GROUP_COUNT, 2 * width)
        self.group_weights = build_conv2d(2 * width, GROUP_COUNT, 1)

    def forward(self, volume: Tensor, guides: list[Tensor]) -> Tensor:
        """Map `volume`, (B, GROUP_COUNT, D, H, W), to logits, (B, D, H, W). `guides` is the left feature pyramid."""
        eighth = self.eighth_in(F.relu_(self.down_eighth(volume)), guides[1])
        sixteenth = self.sixteenth_in(F.relu_(self.down_sixteenth(eighth)), guides[2])
        sixteenth = self.sixteenth_out(sixteenth + self.bottleneck(sixteenth), guides[2])
        eighth = self.eighth_out(eighth + self.up_eighth(sixteenth), guides[1])
        volume = self.quarter(volume + self.up_quarter(eighth), guides[0])
        # With the groups in the last dimension, the gradient is channels-last like `volume`.
        weights = (1 + 0.25 * self.group_weights(guides[0])).permute(0, 2, 3, 1)[:, None]
        return (volume.permute(0, 2, 3, 4, 1) * weights).sum(dim=-1).float().contiguous()


class Peak(NamedTuple):
    """One mode of the distribution over candidate disparities. Each field is (B, 1, H, W)."""

    disparity: Tensor  # pixels
    probability: Tensor


class PriorEncoder(nn.Module):
    """Raises the cost volume near the disparity of the coarser cascade level, by a learnt weight per pixel."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.group_gains = build_conv2d(2 * width, GROUP_COUNT, 1)

    def forward(self, volume: Tensor, guide: Tensor, prior: Peak) -> Tensor:
        """`volume` is (B, GROUP_COUNT, D, H/4, W/4) and `guide` (B, C, H/4, W/4). `prior` is at 1/2 resolution."""
        disparity, confidence = (prior_map[..., ::2, ::2] for prior_map in prior)
        candidates = STRIDE * torch.arange(volume.shape[2], device=volume.device).view(1, -1, 1, 1)
        # A Cauchy kernel: sharp enough to select a candidate, with tails that tolerate an inexact prior.
        proximity = confidence.sqrt() / (1 + ((candidates - disparity) / STRIDE).square())
        gains = (0.3 + 0.2 * self.group_gains(guide)).permute(0, 2, 3, 1)[:, None]
        return volume + (proximity[..., None].to(volume.dtype) * gains).permute(0, 4, 1, 2, 3)


def _regress_peak(probabilities: Tensor) -> Peak:
    """Average over the argmax and its two neighbours only, so that the two sides of a depth edge are never mixed."""
    argmax = probabilities.max(dim=1, keepdim=True).indices
    window = argmax + torch.arange(-1, 2, device=argmax.device).view(1, 3, 1, 1)
    weights = gather_channels(F.pad(probabilities, (0, 0, 0, 0, 1, 1)), window + 1)
    probability = weights.sum(dim=1, keepdim=True)
    return Peak(STRIDE * (weights * window).sum(dim=1, keepdim=True) / (probability + 1e-12), probability)


def regress_top2_disparities(logits: Tensor) -> tuple[Peak, Peak]:
    """Return the two highest peaks. A 4×4 block that contains a depth edge or a thin structure has two."""
    probabilities = logits.softmax(dim=1)
    best_peak = _regress_peak(probabilities)
    candidates = STRIDE * torch.arange(logits.shape[1], device=logits.device).view(1, -1, 1, 1)
    outside_best_peak = (candidates - best_peak.disparity.detach()).abs() > STRIDE
    return best_peak, _regress_peak(probabilities.detach() * outside_best_peak)
