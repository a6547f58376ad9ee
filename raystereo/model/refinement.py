"""The refiner: segments glass, and infers the disparity of its surface from the frame or support around it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raystereo.model.layers import Pyramid, Residual, apply_softsign, build_conv2d, normalize_channels, zeroed
from raystereo.model.planes import PlaneFit
from raystereo.model.resampling import unfold_neighbours, upsample_bilinear, upsample_nearest


class Surface(NamedTuple):
    """The predicted glass surface. Each field is (B, 1, H, W)."""

    disparity: Tensor  # pixels; valid only on glass
    glass_logit: Tensor
    confidence_logit: Tensor


class Refiner(nn.Module):
    def __init__(self, width: int, coarse_width: int, depth: int) -> None:
        super().__init__()
        self.input_encoder = build_conv2d(2 * width + 11, 2 * width, 1)
        self.input_block = Residual(2 * width)
        self.pyramid = Pyramid([2 * width, 3 * coarse_width, 4 * coarse_width, 4 * coarse_width], depth)
        self.plane_fit = PlaneFit(3 * coarse_width, 2 * width, stride=4)
        self.plane_encoder = build_conv2d(1, 2 * width, 1)
        self.output_block = Residual(2 * width)
        self.surface_head = zeroed(build_conv2d(2 * width, 3, 1))
        self.context_projection = build_conv2d(2 * width, width, 1)
        self.boundary_head = zeroed(build_conv2d(width, 4))

    def forward(
        self, half: Tensor, quarter: Tensor, see_through: Tensor, match_probability: Tensor, injected: Tensor | None
    ) -> Surface:
        """Predict the glass surface at full resolution.

        Args:
            half: The left view's features at 1/2 resolution.
            quarter: The left view's features at 1/4 resolution.
            see_through: (B, 1, H, W), pixels.
            match_probability: (B, 1, H/4, W/4), the probability of the best peak.
            injected: Added to the output of `input_encoder`.
        """
        matched_disparity = see_through[..., 1::4, 1::4].clamp(min=0)
        log_disparity = (matched_disparity + 1).log()
        geometry_features = [
            2 * (log_disparity - log_disparity.mean((2, 3), keepdim=True)),
            apply_softsign(4 * (unfold_neighbours(log_disparity) - log_disparity)),
            match_probability,
        ]
        inputs = torch.cat([quarter, *(feature.to(quarter.dtype) for feature in geometry_features)], dim=1)
        hidden = self.input_encoder(inputs.contiguous(memory_format=torch.channels_last))
        levels = self.pyramid(self.input_block(hidden if injected is None else hidden + injected))

        plane = self.plane_fit(levels[1], levels[0], matched_disparity)
        plane_log_ratio = (plane.detach().clamp(min=0) + 1).log() - log_disparity
        hidden = self.output_block(levels[0] + self.plane_encoder(plane_log_ratio.to(quarter.dtype)))
        hidden = normalize_channels(hidden)
        offset, glass_logit, confidence_logit = self.surface_head(hidden).float().contiguous().split(1, dim=1)
        # The offset is unbounded and relative to the plane's disparity, because curved glass protrudes from any plane.
        coarse = torch.cat(
            [plane + 0.1 * offset * (plane.detach().abs() + 1), glass_logit - 2, confidence_logit], dim=1
        )
        disparity, glass_logit, confidence_logit = upsample_bilinear(coarse, 4).split(1, dim=1)
        boundary = self.boundary_head(F.relu(half + upsample_nearest(self.context_projection(hidden))))
        return Surface(disparity, glass_logit + F.pixel_shuffle(boundary.float().contiguous(), 2), confidence_logit)
