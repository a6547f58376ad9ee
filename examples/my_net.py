"""An example of a custom stereo network. Run from this directory:

raystereo ablate quick model.factory=my_net:build 'space.injection=[implicit,input,aligned]'
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raystereo.extend import Injection, ModelSettings, Pair


def block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation), nn.BatchNorm2d(outputs), nn.ReLU())


class SmallNet(nn.Module):
    """Correlation and soft-argmax at 1/4 resolution, followed by a residual from dilated convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = block(3, width, stride=2)
        self.features = nn.Sequential(block(width, 2 * width, stride=2), nn.Conv2d(2 * width, 2 * width, 3, padding=1))
        self.read = block(2 * width + 1, 2 * width)
        self.correct = nn.Sequential(
            *(block(2 * width, 2 * width, 1, d) for d in (2, 4, 8)), nn.Conv2d(2 * width, 1, 1)
        )

    def forward(self, pair: Pair, max_disparity: int, injection: Injection) -> list[Tensor]:
        """Views are (B, 3, H, W), H and W multiples of 32. Returns successively refined disparities, (B, 1, H, W)."""
        stem = self.stem(torch.cat([pair.left, pair.right]))
        if (added := injection.at_input(pair)) is not None:
            stem = stem + added
        left, right = self.features(stem).float().chunk(2)
        shifts, width = range(max_disparity // 4 + 1), left.shape[-1]
        scores = torch.stack([(left * F.pad(right, (d, 0))[..., :width]).mean(1) for d in shifts], dim=1)
        pixels = 4.0 * torch.arange(len(shifts), device=left.device).view(1, -1, 1, 1)
        matched = (scores.softmax(1) * pixels).sum(1, keepdim=True)
        first = F.interpolate(matched, scale_factor=4.0, mode="bilinear")

        hidden = self.read(torch.cat([left, matched.detach().log1p()], dim=1))
        if (added := injection.at_refinement(pair, first.detach())) is not None:
            hidden = hidden + added
        return [first, first + 4 * F.interpolate(self.correct(hidden).float(), scale_factor=4.0, mode="bilinear")]


def build(settings: ModelSettings) -> nn.Module:
    return SmallNet(settings.width)
