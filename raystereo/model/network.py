"""The two-layer stereo network: a matcher predicts the see-through disparity, and a refiner the glass surface."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raystereo.model.features import FeatureNet
from raystereo.model.injection import get_injection_class
from raystereo.model.layers import build_conv2d, mirror_maps, split_views
from raystereo.model.matching import STRIDE, Aggregator, Peak, PriorEncoder, build_cost_volume, regress_top2_disparities
from raystereo.model.pair import Pair
from raystereo.model.refinement import Refiner, Surface
from raystereo.model.settings import ModelSettings
from raystereo.model.upsampling import Upsampler
from raystereo.scene import SIZE_MULTIPLE, Array

# Part of every training job's hash. Increment it whenever the same weights produce a different output.
REVISION = 1

MATCH_STRIDES = (1, 1, 4, 2, 4)  # of the fields of `Match` that prediction needs, pixels
_RANGE_MULTIPLE = 4 * STRIDE
# On a volume of depth 2, oneDNN's bfloat16 convolution reads uninitialized memory into the weight gradient.
_MIN_RANGE = 3 * _RANGE_MULTIPLE
_MIN_LEVEL_WIDTH = 64  # of the coarsest level of a cascade, pixels


class NetworkOutput(NamedTuple):
    """The result of a forward pass. Maps are (B, 1, H, W) unless noted, and disparities are in pixels."""

    logits: Tensor | None  # (B, D, H/4, W/4), over the candidate disparities; None for a plugin network
    intermediate_disparities: Sequence[Tensor]  # successive see-through estimates, at 1/2 resolution
    see_through: Tensor
    confidence_logit: Tensor
    surface: Surface | None
    coarse: "NetworkOutput | None" = None  # of the next level of a cascade, for the padded views at half size


class Match(NamedTuple):
    """The matcher's result for the padded left view. The last two fields are needed only by the loss."""

    see_through: Tensor
    confidence_logit: Tensor
    probability: Tensor  # of the best peak, at 1/4 resolution
    half: Tensor  # features at 1/2 resolution
    quarter: Tensor  # features at 1/4 resolution
    logits: Tensor | None = None
    intermediate_disparities: Sequence[Tensor] = ()

    @classmethod
    def from_stored(cls, tensors: Sequence[Tensor]) -> "Match | None":
        """Convert the result of `stack_matches` to float32. Return None if it is empty."""
        return cls._make([*(tensor.float() for tensor in tensors), None, ()]) if tensors else None


def stack_matches(matches: Sequence[Sequence[Array]]) -> list[Tensor]:
    """Convert `Scene.matches` of equal size to the first fields of a `Match`, in their stored precision."""
    return [torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2) for arrays in zip(*matches, strict=True)]


def _ceil_divide(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def normalize_and_pad(pair: Pair) -> Pair:
    """Normalize the brightness, and pad the right and bottom edges to a multiple of 32."""
    pad_y, pad_x = (_ceil_divide(size, SIZE_MULTIPLE) * SIZE_MULTIPLE - size for size in pair.left.shape[-2:])
    return pair.normalize_brightness().map(lambda view: F.pad(view, (0, pad_x, 0, pad_y), mode="replicate"))


def count_levels(width: int) -> int:
    """Return the number of cascade levels for views of this width."""
    return 1 if width < 2 * _MIN_LEVEL_WIDTH else 1 + count_levels(width // 2)


class Matcher(nn.Module):
    """The modules that predict the see-through disparity. Stage 1 trains only these."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.features = FeatureNet(settings.width, settings.depth)
        self.descriptor = build_conv2d(2 * settings.width, 4 * settings.width, 1)
        self.aggregator = Aggregator(settings.width)
        self.upsampler = Upsampler(settings.width, settings.rounds, settings.cascade)
        self.prior_encoder = PriorEncoder(settings.width) if settings.cascade else None


class StereoNet(nn.Module):
    """With `injection=None` this is a Stage 1 network, which has no refiner and predicts no glass."""

    def __init__(self, settings: ModelSettings, injection: str | None = None) -> None:
        super().__init__()
        # This construction order gives the shared layers the same initial weights in every injection mode.
        self.matcher = Matcher(settings)
        refiner_width = settings.refiner_width or settings.width
        self.refiner = Refiner(settings.width, refiner_width, settings.depth) if injection else None
        self.injection = get_injection_class(injection or "implicit")(settings.width)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)

    def _compute_prior(self, pair: Pair, max_disparity: int, level_count: int) -> tuple[NetworkOutput | None, Peak]:
        """Match the padded `pair` at half size. Return that output, and its disparity and confidence as a prior.

        Each level doubles the receptive field, which resolves textureless regions and repeating patterns of any
        size. The coarsest level gets a prior with zero confidence.
        """
        height, width = (size // 2 for size in pair.left.shape[-2:])
        if level_count <= 1:
            return None, Peak(*pair.left.new_zeros(2, pair.left.shape[0], 1, height, width))
        half_pair = pair.map(lambda view: F.interpolate(view, (height, width), mode="bilinear", antialias=True))
        coarse = self(half_pair, max_disparity // 2, False, level_count - 1)
        return coarse, Peak(2 * coarse.see_through.detach(), coarse.confidence_logit.detach().sigmoid())

    def match_level(self, pair: Pair, candidate_count: int, prior: Peak | None) -> Match:
        """Run the matcher once on the padded `pair`. `candidate_count` is a multiple of 4."""
        matcher = self.matcher
        features = matcher.features(torch.cat([pair.left, pair.right]), self.injection.at_input(pair))
        guides = [split_views(level)[0] for level in features.pyramid]
        volume = build_cost_volume(matcher.descriptor(features.pyramid[0]), candidate_count)
        if matcher.prior_encoder is not None:
            volume = matcher.prior_encoder(volume, guides[0], prior)
        injected = self.injection.at_volume(pair, candidate_count)
        logits = matcher.aggregator(volume if injected is None else volume + injected, guides)
        best_peak, second_peak = regress_top2_disparities(logits)
        disparities, confidence_logit = matcher.upsampler(features.half, guides, best_peak, second_peak, prior)
        half = split_views(features.half)[0]
        return Match(
            disparities[-1], confidence_logit, best_peak.probability, half, guides[0], logits, disparities[:-1]
        )

    def match_views(self, pair: Pair, max_disparity: int, level_count: int) -> tuple[Match, NetworkOutput | None]:
        """Match the padded `pair`. For a cascade, also return the output of its next level."""
        search_range = torch.sym_max(max_disparity + STRIDE, _MIN_RANGE)
        candidate_count = _ceil_divide(search_range, _RANGE_MULTIPLE) * (_RANGE_MULTIPLE // STRIDE)
        coarse, prior = None, None
        if self.matcher.prior_encoder is not None:
            coarse, prior = self._compute_prior(pair, max_disparity, level_count)
        return self.match_level(pair, candidate_count, prior), coarse

    def forward(
        self,
        pair: Pair,
        max_disparity: int,
        predict_glass: bool = True,
        level_count: int | None = None,
        match: Match | None = None,
        mirror: Tensor | None = None,
    ) -> NetworkOutput:
        """Search disparities from 0 to at least `max_disparity` pixels.

        A cascade has `level_count` levels: by default, as many as the width of the views allows. A stored `match`
        replaces the matcher's forward pass. `mirror` augments training: see `mirror_maps`.
        """
        height, width = pair.left.shape[-2:]
        pair, coarse = normalize_and_pad(pair), None
        if match is None:
            match, coarse = self.match_views(pair, max_disparity, level_count or count_levels(width))

        surface = None
        if self.refiner is not None and predict_glass:
            # The glass losses must not backpropagate through the matched disparity.
            disparity = match.see_through.detach()
            injected = self.injection.at_refinement(pair, disparity)
            inputs = match.half, match.quarter, disparity, match.probability.detach(), injected
            padded_surface = self.refiner(*(maps if maps is None else mirror_maps(maps, mirror) for maps in inputs))
            surface = Surface(*(mirror_maps(maps, mirror)[..., :height, :width] for maps in padded_surface))
        return NetworkOutput(
            match.logits,
            match.intermediate_disparities,
            match.see_through[..., :height, :width],
            match.confidence_logit[..., :height, :width],
            surface,
            coarse,
        )
