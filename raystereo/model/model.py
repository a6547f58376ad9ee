"""A network together with its metadata, and inference on images of any size."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raystereo.model.hardware import limit_threads, use_mixed_precision
from raystereo.model.network import Match, StereoNet, stack_matches
from raystereo.model.pair import Pair
from raystereo.model.plugin_network import PluginNet
from raystereo.model.settings import ModelSettings
from raystereo.scene import Array, Rig, Views

DEFAULT_SEARCH_FRACTION = 0.35  # maximum disparity over image width, unless the training scenes need more
# Larger images are downscaled to these limits before matching, which bounds memory use.
MAX_MATCHING_WIDTH, MAX_MATCHING_PIXELS = 1536, 1536 * 1024
_MAX_UPSCALE = 1.5  # of an image that is narrower than the training width

# Disparity range estimation runs on a thumbnail of half the image's width, clamped to these limits.
_MIN_THUMBNAIL_WIDTH, _MAX_THUMBNAIL_WIDTH = 96, 192
MAX_SEARCH_FRACTION = 0.6  # the largest disparity that range estimation detects, over the image width
_RANGE_MARGIN = 1.2  # allows for near objects that are too thin to appear in the thumbnail


@dataclass
class ModelCard:
    settings: ModelSettings
    injection: str | None  # None for a Stage 1 model
    light: str
    rig: Rig
    width: int  # of the training images, pixels
    search_fraction: float = DEFAULT_SEARCH_FRACTION
    lineage: list[dict[str, Any]] = field(default_factory=list)  # one entry per training stage
    plugins: dict[str, str] = field(default_factory=dict)  # the source hash of each plugin, by module name

    @property
    def max_disparity(self) -> int:
        """The search range of training, in pixels at `width`."""
        return int(self.search_fraction * self.width)


class Estimate(NamedTuple):
    """The prediction for the left view. Each field is (H, W), float32."""

    disparity: Array  # of the first surface, pixels
    see_through: Array  # disparity of the surface behind glass; equal to `disparity` elsewhere
    glass: Array  # probability
    confidence: Array  # probability that the error of `disparity` is at most 2 pixels


def _resize_maps(maps: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(maps, (height, width), mode="bilinear", antialias=True)


def _resize_to_width(pair: Pair, width: int) -> Pair:
    old_height, old_width = pair.left.shape[-2:]
    return pair.map(lambda view: _resize_maps(view, (old_height * width + old_width - 1) // old_width, width))


def build_network(settings: ModelSettings, injection: str | None) -> StereoNet | PluginNet:
    return (PluginNet if settings.factory else StereoNet)(settings, injection)


class Model:
    def __init__(self, card: ModelCard, device: torch.device | str = "cpu") -> None:
        self.card = card
        self.device = torch.device(device)
        self.net = build_network(card.settings, card.injection).to(device)

    @classmethod
    def from_seed(cls, card: ModelCard, seed: int, device: torch.device | str = "cpu") -> "Model":
        """Initialize the weights from `seed`, and leave the global CPU random state unchanged."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            return cls(card, device)

    def predict(self, views: Views, search_fraction: float | None = None) -> Estimate:
        """Search disparities up to `search_fraction` of the width. By default, the range is estimated from `views`."""
        return self.predict_batch([views], search_fraction)[0]

    @torch.no_grad()
    def predict_batch(
        self, batch: Sequence[Views], search_fraction: float | None, matches: Sequence[Sequence[Array]] = ()
    ) -> list[Estimate]:
        """Predict for views of equal size. Without `search_fraction`, one range is estimated for the whole `batch`.

        `matches` are the `Scene.matches` of `batch`, which must then have the training width.
        """
        if self.card.plugins:
            self.net.eval()  # a plugin may use batch normalization or dropout
        if self.card.rig.is_dual:  # an opaque scene has only two views, which are repeated
            batch = [Views(*views[:2], *views[:2]) if views.left_cross is None else views for views in batch]
        else:
            batch = [Views(views.left, views.right) for views in batch]
        pair = Pair.stack(batch, self.device)
        height, width = pair.left.shape[-2:]
        scale = min(1.0, MAX_MATCHING_WIDTH / width, (MAX_MATCHING_PIXELS / (width * height)) ** 0.5)
        matching_width = int(width * scale)
        if self.card.injection and not search_fraction and width < self.card.width <= _MAX_UPSCALE * width:
            matching_width = self.card.width  # glass is detected at this width, so one pass then does both
        if matching_width != width:
            pair = _resize_to_width(pair, matching_width)
        is_training_width = matching_width == self.card.width
        with limit_threads(len(batch) * height * width), use_mixed_precision(self.device):
            fraction = search_fraction or self._estimate_search_fraction(pair)
            # Glass detection is most accurate with the disparity range of training, even if the scene needs less.
            min_glass_range = 0 if search_fraction else self.card.max_disparity
            max_disparity = max(int(fraction * matching_width), min_glass_range if is_training_width else 0)
            match = Match.from_stored([tensor.to(self.device) for tensor in stack_matches(matches) if scale == 1])
            outputs = torch.cat(
                self.compute_outputs(pair, max_disparity, is_training_width, min_glass_range, match=match), dim=1
            )
        if matching_width != width:
            # Nearest-neighbour sampling, because interpolating across a depth edge creates flying pixels.
            outputs[:, :2] *= width / matching_width
            outputs = F.interpolate(outputs, (height, width), mode="nearest-exact")
        return [Estimate(*maps) for maps in outputs.cpu().numpy()]

    def _estimate_search_fraction(self, pair: Pair) -> float:
        """Estimate the scene's maximum disparity over its width, by searching a wide range on a thumbnail.

        Searching that range at full resolution would save one forward pass, but gives more false matches.
        """
        width = min(max(pair.left.shape[-1] // 2, _MIN_THUMBNAIL_WIDTH), _MAX_THUMBNAIL_WIDTH, pair.left.shape[-1])
        output = self.net(_resize_to_width(pair, width), int(MAX_SEARCH_FRACTION * width), predict_glass=False)
        confident_disparity = torch.where(output.confidence_logit > 1, output.see_through, 0.0)
        if (confident_disparity > 0).float().mean() < 0.25:
            return MAX_SEARCH_FRACTION
        # A 3×3 minimum filter removes isolated false matches.
        max_disparity = float((-F.max_pool2d(-confident_disparity, 3, stride=1, padding=1)).max())
        # A very small thumbnail loses thin objects, and its image is cheap to search at the training range.
        min_fraction = self.card.search_fraction if width < _MAX_THUMBNAIL_WIDTH else 0.0
        return min(max(_RANGE_MARGIN * (max_disparity + 4) / width, min_fraction), 1.0)

    def compute_outputs(
        self,
        pair: Pair,
        max_disparity: int,
        is_training_width: bool = False,
        min_glass_range: int = 0,
        level_count: int | None = None,
        match: Match | None = None,
    ) -> tuple[Tensor, ...]:
        """Return the fields of `Estimate`, each (B, 1, H, W).

        Matching is local and works at any scale. Glass detection depends on global context, so it runs at the
        training width: in the same pass if `is_training_width`, otherwise in a second pass on resized views that
        searches at least `min_glass_range` pixels. `level_count` fixes the depth of a cascade in the first pass.
        """
        height, width = pair.left.shape[-2:]
        output = self.net(pair, max_disparity, is_training_width, level_count, match)
        see_through, confidence_logit = output.see_through.clamp(min=0), output.confidence_logit
        if self.card.injection is None:
            return see_through, see_through, torch.zeros_like(see_through), confidence_logit.sigmoid()
        surface = output.surface
        if surface is None:
            resized_output = self.net(
                _resize_to_width(pair, self.card.width),
                torch.sym_max(max_disparity * self.card.width // width, min_glass_range),
            )
            surface = _resize_maps(torch.cat(resized_output.surface, dim=1), height, width).split(1, dim=1)
        surface_disparity, glass_logit, surface_confidence_logit = surface
        # Selecting one layer per pixel has a lower expected error than blending, which would match neither surface.
        is_glass = glass_logit > 0
        disparity = torch.where(is_glass, surface_disparity.clamp(min=0) * width / self.card.width, see_through)
        confidence_logit = torch.where(is_glass, surface_confidence_logit, confidence_logit)
        confidence = confidence_logit.sigmoid() * glass_logit.abs().sigmoid()
        return disparity, see_through, glass_logit.sigmoid(), confidence
