"""Upsamples the matched disparity from 1/4 to full resolution, with iterative refinement at 1/2 resolution."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raystereo.model.layers import (
    Pyramid,
    Residual,
    apply_softsign,
    build_conv2d,
    convex_upsample,
    project_to_planes,
    split_views,
    zeroed,
)
from raystereo.model.matching import Peak
from raystereo.model.planes import PlaneFit
from raystereo.model.resampling import unfold_neighbours, upsample_bilinear, upsample_nearest, warp

_SEARCH_RADIUS = 2  # of the local correlation, in half-resolution pixels


def _correlate_pixels(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=1, keepdim=True)


def _downsample_by_confidence(disparity: Tensor, probability: Tensor) -> Tensor:
    """Halve the resolution, with a weighted mean that favours matches of high `probability`."""
    weight = probability**8 + 1e-12
    return F.avg_pool2d(disparity * weight, 2) / F.avg_pool2d(weight, 2)


def _concatenate_channels(dtype: torch.dtype, *tensors: Tensor) -> Tensor:
    return torch.cat([tensor.to(dtype) for tensor in tensors], dim=1).contiguous(memory_format=torch.channels_last)


class _RefinementStep(nn.Module):
    """One iteration at 1/2 resolution.

    It compares the left features with the warped right features, takes a softmax-weighted mean of each pixel's 3×3
    neighbours and alternative hypotheses, and adds a residual.
    """

    def __init__(self, width: int, dilation: int, hypothesis_count: int) -> None:
        super().__init__()
        self.residual_encoder = build_conv2d(width, width, 1)
        self.matching_encoder = build_conv2d(2 * _SEARCH_RADIUS + 3 + 9 + 2 * hypothesis_count, width, 1)
        self.update_block = Residual(width, dilation)
        self.output_head = zeroed(build_conv2d(width, 10 + hypothesis_count, 1))

    def forward(
        self,
        hidden: Tensor,
        descriptors: tuple[Tensor, ...],
        disparity: Tensor,
        hypotheses: Tensor,
        hypothesis_correlations: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the updated hidden state and disparity. `descriptors` holds the left and right unit features."""
        left, right = descriptors
        warped, valid = warp(right, disparity.detach() / 2)
        padded, width = F.pad(warped, (_SEARCH_RADIUS, _SEARCH_RADIUS)), left.shape[-1]
        correlations = [_correlate_pixels(left, padded[..., x : x + width]) for x in range(2 * _SEARCH_RADIUS + 1)]
        candidates = torch.cat([unfold_neighbours(disparity), hypotheses], dim=1)
        slope = correlations[_SEARCH_RADIUS - 1] - correlations[_SEARCH_RADIUS + 1]
        margins = hypothesis_correlations - correlations[_SEARCH_RADIUS]
        matching_features = _concatenate_channels(
            left.dtype, *correlations, 4 * slope, 2 * margins, valid, apply_softsign(candidates - disparity).detach()
        )
        hidden = self.update_block(
            hidden + self.residual_encoder(left - warped) + self.matching_encoder(matching_features)
        )
        outputs = project_to_planes(self.output_head, F.relu(hidden)).transpose(0, 1)
        delta, neighbour_logits, hypothesis_logits = outputs.split([1, 9, hypotheses.shape[1]], dim=1)
        weights = torch.cat([neighbour_logits, 3 * hypothesis_logits - 2], dim=1).softmax(dim=1)
        return hidden, (weights * candidates).sum(dim=1, keepdim=True) + delta


class Upsampler(nn.Module):
    def __init__(self, width: int, iteration_count: int, cascade: bool) -> None:
        super().__init__()
        # The alternative disparities of each pixel: the second peak, the fitted plane and, in a cascade, the prior.
        hypothesis_count = 2 + cascade
        self.quarter = nn.Sequential(
            build_conv2d(2 * width + 12 + 2 * cascade, 2 * width, 1), Residual(2 * width), nn.ReLU()
        )
        self.eighth = nn.Sequential(build_conv2d(2 * width, 3 * width, 2, 2), nn.ReLU())
        self.sixteenth = nn.Sequential(build_conv2d(3 * width, 4 * width, 2, 2), nn.ReLU())
        self.plane_fit = PlaneFit(4 * width, 3 * width, stride=8)
        self.half_mask_head = zeroed(build_conv2d(2 * width, 36, 1))
        self.context_projection = build_conv2d(2 * width, width, 1)
        self.refinement_steps = nn.ModuleList(
            _RefinementStep(width, 1 + index % 2, hypothesis_count) for index in range(iteration_count)
        )
        self.full_mask_head = zeroed(build_conv2d(width, 36, 1))
        self.confidence_head = zeroed(build_conv2d(width, 1, 1))
        # The next level relies on this level's confidence, which needs more context than a few pixels.
        self.context_pyramid = Pyramid([2 * width, 3 * width, 4 * width, 6 * width], 1) if cascade else None

    def forward(
        self, half: Tensor, guides: list[Tensor], best_peak: Peak, second_peak: Peak, prior: Peak | None
    ) -> tuple[list[Tensor], Tensor]:
        """Return the disparity in pixels after each step, the last at full resolution, and its confidence logit.

        Args:
            half: (2B, C, H/2, W/2), the features of both views.
            guides: The left view's features at 1/4, 1/8 and 1/16 resolution.
            best_peak: The highest peak of the left view, at 1/4 resolution.
            second_peak: Its second-highest peak.
            prior: In a cascade, the result of the coarser level, at 1/2 resolution.
        """
        matched_disparity, match_probability = best_peak.disparity.detach(), best_peak.probability.detach()
        candidates = torch.cat([unfold_neighbours(matched_disparity), second_peak.disparity], dim=1)
        offsets = apply_softsign(candidates - matched_disparity)
        inputs = [guides[0], offsets, match_probability, second_peak.probability]
        if prior is not None:
            prior_disparity, prior_confidence = (prior_map[..., ::2, ::2] for prior_map in prior)
            inputs += [apply_softsign(prior_disparity - matched_disparity) * prior_confidence, prior_confidence]
        context = self.quarter(_concatenate_channels(guides[0].dtype, *inputs))
        if self.context_pyramid is not None:
            levels = self.context_pyramid(context)
            context, guides = levels[0], [guide + level for guide, level in zip(guides, levels, strict=False)]
        eighth = guides[1] + self.eighth(context)
        plane = self.plane_fit(
            guides[2] + self.sixteenth(eighth), eighth, _downsample_by_confidence(matched_disparity, match_probability)
        )
        plane = upsample_bilinear(plane, 4)

        disparity = convex_upsample(best_peak.disparity, self.half_mask_head, context)
        hidden = split_views(half)[0] + upsample_nearest(self.context_projection(context))
        descriptors = split_views(half * (_correlate_pixels(half, half) + 1e-3).rsqrt())
        hypotheses = torch.cat([upsample_nearest(second_peak.disparity), plane], dim=1)
        if prior is not None:
            hypotheses = torch.cat([hypotheses, prior.disparity], dim=1)
        with torch.no_grad():
            left, right = descriptors
            hypothesis_correlations = torch.cat(
                [_correlate_pixels(left, warp(right, hypothesis / 2)[0]) for hypothesis in hypotheses.split(1, dim=1)],
                dim=1,
            )
        disparities = [plane, disparity]
        for refinement_step in self.refinement_steps:
            hidden, disparity = refinement_step(hidden, descriptors, disparity, hypotheses, hypothesis_correlations)
            disparities.append(disparity)
        hidden = F.relu(hidden)
        disparities.append(convex_upsample(disparity, self.full_mask_head, hidden))
        return disparities, upsample_bilinear(self.confidence_head(hidden).float(), 2)
