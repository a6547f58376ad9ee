"""The training loss.

Every term is a sum over the valid pixels divided by the total pixel count. The loss of a batch is therefore the mean
of the workers' losses however the batch is split, and is 0 without labels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from raystereo.model.matching import STRIDE
from raystereo.model.network import NetworkOutput
from raystereo.model.resampling import gather_channels

CONFIDENCE_THRESHOLD_PX = 2.0

_INTERMEDIATE_WEIGHT = 0.4
_COARSE_WEIGHT = 0.5
_SURFACE_WEIGHT = 4.0  # glass covers about a sixth of a scene
_MASK_WEIGHT = 3.0


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average over all pixels, counting those outside `mask` as 0."""
    return torch.where(mask, values, 0.0).mean()


def _compute_disparity_loss(disparity: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """A mainly logarithmic penalty, so that pixels that cannot be matched do not dominate the loss."""
    error = (disparity - target).abs()
    return _compute_masked_mean(error.log1p() + 0.05 * error, mask)


def _compute_confidence_loss(logit: Tensor, disparity: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    is_correct = ((disparity - target).abs() <= CONFIDENCE_THRESHOLD_PX).float()
    return 0.2 * _compute_masked_mean(F.binary_cross_entropy_with_logits(logit, is_correct, reduction="none"), mask)


def _unshuffle_label(label: Tensor, prediction: Tensor, stride: int) -> Tensor:
    """Move the stride × stride labels under each pixel of `prediction` into channels. Padding is 0 or False."""
    height, width = label.shape[-2:]
    padding = (0, prediction.shape[-1] * stride - width, 0, prediction.shape[-2] * stride - height)
    return F.pixel_unshuffle(F.pad(label, padding), stride)


def _compute_volume_loss(logits: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Cross-entropy against a two-hot target: each label is split linearly between its two nearest candidates."""
    position = _unshuffle_label(target, logits, STRIDE) / STRIDE
    in_range = _unshuffle_label(mask, logits, STRIDE) & (position <= logits.shape[1] - 1)
    lower = position.floor().clamp(max=logits.shape[1] - 2)
    nll = -logits.log_softmax(dim=1)
    lower_nll, upper_nll = (gather_channels(nll, lower.long() + offset) for offset in range(2))
    cross_entropy = torch.lerp(lower_nll, upper_nll, position - lower)
    return _compute_masked_mean(cross_entropy, in_range)


def _compute_matching_loss(output: NetworkOutput, target: Tensor, mask: Tensor, intermediate_mask: Tensor) -> Tensor:
    """The loss of the see-through disparity, summed over the levels of a cascade. A stored match has none."""
    if not output.intermediate_disparities:
        return target.new_zeros(())
    loss = (
        (0.0 if output.logits is None else _compute_volume_loss(output.logits, target, mask))
        + _compute_disparity_loss(output.see_through, target, mask)
        + _compute_confidence_loss(output.confidence_logit, output.see_through, target, mask)
    )
    intermediates = output.intermediate_disparities
    half_target = _unshuffle_label(target, intermediates[0], 2)
    half_mask = _unshuffle_label(intermediate_mask, intermediates[0], 2)
    for intermediate in intermediates:
        loss = loss + _INTERMEDIATE_WEIGHT * _compute_disparity_loss(intermediate, half_target, half_mask)
    if output.coarse is None:
        return loss
    # One of each 2×2 block's labels, because their mean at a depth edge is no surface.
    coarse_target, coarse_mask = half_target[:, 1:2] / 2, half_mask[:, 1:2]
    return loss + _COARSE_WEIGHT * _compute_matching_loss(output.coarse, coarse_target, coarse_mask, coarse_mask)


def compute_stereo_loss(output: NetworkOutput, disparity: Tensor, glass: Tensor) -> Tensor:
    """`disparity` and `glass` are the ground truth of the first surface: (B, 1, H, W), NaN where unlabelled."""
    if not disparity.shape == glass.shape == output.see_through.shape:
        raise ValueError(f"labels of shape {disparity.shape} would broadcast against {output.see_through.shape}")
    valid, target = disparity.isfinite(), disparity.nan_to_num(0.0, 0.0, 0.0)
    is_glass = glass == 1
    # The surface behind glass has no ground truth, so the see-through disparity is unsupervised there.
    opaque = valid & ~is_glass
    # A plugin network predicts only the first surface, so its intermediate outputs are supervised on glass too.
    loss = _compute_matching_loss(output, target, opaque, valid if output.logits is None else opaque)
    if output.surface is None:
        return loss

    surface, has_mask = output.surface, glass.isfinite()
    mask_loss = F.binary_cross_entropy_with_logits(surface.glass_logit, is_glass.float(), reduction="none")
    # Without a glass mask, the glass logit is supervised only through the disparity of this blend.
    blend = torch.lerp(output.see_through.detach(), surface.disparity, surface.glass_logit.sigmoid())
    return (
        loss
        + _MASK_WEIGHT * _compute_masked_mean(mask_loss, has_mask)
        + _SURFACE_WEIGHT * _compute_disparity_loss(surface.disparity, target, valid & is_glass)
        + _SURFACE_WEIGHT * _compute_disparity_loss(blend, target, valid & ~has_mask)
        + _compute_confidence_loss(surface.confidence_logit, surface.disparity, target, valid & is_glass)
    )
