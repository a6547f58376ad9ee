"""A small RAFT-style network that knows nothing of raystereo. It stands for the published code that you wrap."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RADIUS = 3  # of the correlation lookup, in pixels at 1/4 resolution


def look_up_correlation(left: Tensor, right: Tensor, disparity: Tensor) -> Tensor:
    """Correlate (B, C, H, W) features at 2·RADIUS + 1 offsets around `disparity`, which is in feature pixels."""
    width = left.shape[-1]
    volume = torch.einsum("bchi,bchj->bjhi", left, right).float() / left.shape[1] ** 0.5
    offsets = torch.arange(-RADIUS, RADIUS + 1, device=left.device).view(1, -1, 1, 1)
    columns = (torch.arange(width, device=left.device) - disparity + offsets).clamp(0, width - 1)
    lower = columns.floor().long()
    return volume.gather(1, lower).lerp(volume.gather(1, (lower + 1).clamp(max=width - 1)), columns - lower)


class UpdateBlock(nn.Module):
    """A convolutional GRU that reads the correlation and predicts a correction of the disparity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.motion = nn.Conv2d(2 * RADIUS + 2, channels, 3, padding=1)
        self.gates = nn.Conv2d(2 * channels, 2 * channels, 3, padding=1)
        self.candidate = nn.Conv2d(2 * channels, channels, 3, padding=1)
        self.head = nn.Conv2d(channels, 1, 3, padding=1)

    def forward(self, hidden: Tensor, context: Tensor, correlation: Tensor, disparity: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.motion(torch.cat([correlation, disparity], dim=1)).relu() + context
        update, reset = self.gates(torch.cat([hidden, inputs], dim=1)).sigmoid().chunk(2, dim=1)
        hidden = (1 - update) * hidden + update * self.candidate(torch.cat([reset * hidden, inputs], dim=1)).tanh()
        return hidden, disparity + self.head(hidden).float()


class TinyRaft(nn.Module):
    def __init__(self, channels: int = 16) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, channels, 5, stride=2, padding=2)
        self.encoder = nn.Sequential(
            nn.ReLU(), nn.Conv2d(channels, 2 * channels, 3, stride=2, padding=1), nn.InstanceNorm2d(2 * channels)
        )
        self.context = nn.Conv2d(2 * channels, 4 * channels, 3, padding=1)
        self.update = UpdateBlock(2 * channels)

    def forward(self, left_image: Tensor, right_image: Tensor, iters: int = 4) -> list[Tensor]:
        """Images are (B, 3, H, W), sRGB from −1 to 1. Returns the disparity of each iteration, (B, 1, H, W)."""
        left, right = self.encoder(self.stem(torch.cat([left_image, right_image]))).chunk(2)
        hidden, context = self.context(left).tanh().chunk(2, dim=1)
        disparity, predictions = torch.zeros_like(left[:, :1], dtype=torch.float32), []
        for _ in range(iters):
            disparity = disparity.detach()
            hidden, disparity = self.update(hidden, context, look_up_correlation(left, right, disparity), disparity)
            predictions.append(4 * F.interpolate(disparity, scale_factor=4.0, mode="bilinear"))
        return predictions
