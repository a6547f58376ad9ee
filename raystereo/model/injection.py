"""Injection modes: the ways in which the polarization cue, `pol_diff` = I∥ − I⊥, enters the network.

To add a built-in mode, subclass `Injection` and list it in `settings.INJECTIONS`. Checkpoints store the attribute
names of these classes without remapping, so renaming one changes the file format.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raystereo.errors import require
from raystereo.model import plugins
from raystereo.model.layers import build_conv2d, zeroed
from raystereo.model.matching import GROUP_COUNT, STRIDE
from raystereo.model.pair import Pair
from raystereo.model.resampling import apply_box_filter, downsample_mean, warp
from raystereo.model.settings import INJECTIONS


class Injection(nn.Module):
    """The base class of injection modes. Used directly it is `implicit`: the polarized pair with no extra input.

    Each hook returns a tensor to add at one point of the network, or None. The tensor must be zero at
    initialization. The views in `pair` are jointly normalized and padded to (B, 3, H, W).
    """

    def __init__(self, width: int) -> None:
        super().__init__()

    def at_input(self, pair: Pair) -> Tensor | None:
        """Return (2B, width, H/2, W/2), added to the first convolution's output: left views, then right views."""
        return None

    def at_volume(self, pair: Pair, candidates: int) -> Tensor | None:
        """Return (B, 8, candidates, H/4, W/4), added to the 8 correlation groups of the cost volume."""
        return None

    def at_refinement(self, pair: Pair, see_through: Tensor) -> Tensor | None:
        """Return (B, 2·width, H/4, W/4), added to the refiner's input. `see_through` is predicted, in pixels."""
        return None

    @classmethod
    def enters_matcher(cls) -> bool:
        return cls.at_input is not Injection.at_input or cls.at_volume is not Injection.at_volume


def contrast(parallel: Tensor, cross: Tensor) -> Tensor:
    """Return `pol_diff` relative to the local brightness, scaled so that a weak cue is comparable to the features."""
    return 4 * (parallel - cross) / (parallel + cross + 0.05)


class Input(Injection):
    """`input`: each view's colour channels are extended with `pol_diff` at the same pixel.

    A convolution over concatenated channels equals the sum of one convolution per part. `stem` is the `pol_diff` part.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.stem = zeroed(build_conv2d(3, width, 4, 2))

    def at_input(self, pair: Pair) -> Tensor:
        parallel, cross = pair.get_analyzer_views()
        left_pol_diff = parallel - cross
        right_pol_diff = left_pol_diff if pair.right_parallel is None else pair.right_parallel - pair.right
        return self.stem(torch.cat([left_pol_diff, right_pol_diff]))


class Refinement(Injection):
    """`refinement`: encoded `pol_diff` is added to the refiner's input."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.encoder = nn.Sequential(
            build_conv2d(6, 2 * width, 4, 4), nn.ReLU(), zeroed(build_conv2d(2 * width, 2 * width))
        )

    def get_analyzer_views(self, pair: Pair, see_through: Tensor) -> tuple[Tensor, Tensor]:
        return pair.get_analyzer_views()

    def at_refinement(self, pair: Pair, see_through: Tensor) -> Tensor:
        parallel, cross = self.get_analyzer_views(pair, see_through)
        return self.encoder(torch.cat([parallel - cross, contrast(parallel, cross)], dim=1))


class Aligned(Refinement):
    """`aligned`: like `refinement`, after I⊥ is warped onto I∥ by the predicted see-through disparity."""

    def get_analyzer_views(self, pair: Pair, see_through: Tensor) -> tuple[Tensor, Tensor]:
        if pair.left_cross is not None:
            return pair.left, pair.left_cross
        cross, valid = warp(pair.right, see_through)
        return pair.left, torch.where(valid, cross, pair.left)


class Volume(Injection):
    """`volume`: `pol_diff` at each candidate disparity is added to the cost volume."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.encoder = nn.Sequential(
            nn.Conv3d(6, GROUP_COUNT, 1), nn.ReLU(), zeroed(nn.Conv3d(GROUP_COUNT, GROUP_COUNT, 1))
        )

    def at_volume(self, pair: Pair, candidates: int) -> Tensor:
        coarse = pair.map(lambda view: F.avg_pool2d(view, STRIDE))
        columns = torch.arange(coarse.left.shape[-1], device=pair.left.device)
        source_columns = columns - torch.arange(candidates, device=pair.left.device)[:, None]

        def shift_by_candidates(right_view: Tensor) -> Tensor:
            return right_view[..., source_columns.clamp(min=0)].transpose(2, 3)

        parallel, cross = coarse.left[:, :, None], shift_by_candidates(coarse.right)
        if coarse.left_cross is not None and coarse.right_parallel is not None:
            parallel = (parallel + shift_by_candidates(coarse.right_parallel)) / 2
            cross = (cross + coarse.left_cross[:, :, None]) / 2
        cue = torch.cat([parallel - cross, contrast(parallel, cross)], dim=1) * (source_columns >= 0)[:, None]
        return self.encoder(cue.contiguous(memory_format=torch.channels_last_3d))


def _estimate_centre(values: Tensor, weights: Tensor) -> Tensor:
    """Approximate each image's weighted median, (B, 1, 1, 1), by iteratively reweighted least squares.

    Unlike `torch.median`, this is deterministic on a GPU and exports to ONNX.
    """
    centre, robust_weights = values[..., :1, :1], weights
    for _ in range(6):
        centre = (robust_weights * values).mean((2, 3), True) / robust_weights.mean((2, 3), True).clamp(min=1e-9)
        robust_weights = weights / ((values - centre).abs() + 0.01)
    return centre


class LogRatio(Injection):
    """`log_ratio`: log(I∥ / I⊥) after alignment, relative to two estimates of the cameras' gain ratio.

    The first estimate is the image's median ratio, which is precise but erases the cue of a pane that fills the view.
    The second is the ratio of the views' texture amplitudes, which a smooth reflection added to I∥ does not change.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.encoder = nn.Sequential(
            build_conv2d(8, 2 * width, 4, 2), nn.ReLU(), zeroed(build_conv2d(2 * width, 2 * width))
        )

    def compute_cue(self, pair: Pair, see_through: Tensor) -> Tensor:
        """Return (B, 8, H/2, W/2). Scaling either view by a constant does not change it."""
        # Dividing each view by its own mean removes the gain; both estimates below restore the reference level.
        parallel, cross = (view.mean(1, True) for view in pair.get_analyzer_views())
        parallel, cross = (view / view.mean((2, 3), True).clamp(min=1e-12) for view in (parallel, cross))
        valid = torch.ones_like(parallel)
        if pair.left_cross is None:
            cross, valid = warp(cross, see_through)
        parallel, cross, valid = (downsample_mean(image) for image in (parallel, cross, valid.float()))
        ratio = (parallel + 0.02).log() - (cross + 0.02).log()
        parallel_texture, cross_texture = (
            apply_box_filter((view - apply_box_filter(view)).abs()) for view in (parallel, cross)
        )
        # Misalignment corrupts the ratio at texture edges.
        reliability = valid / (1 + 10 * (parallel_texture + cross_texture) / (parallel + cross + 0.04))
        centred = (ratio - _estimate_centre(ratio, reliability)) * valid
        texture_ratio = (parallel_texture + 1e-3).log() - (cross_texture + 1e-3).log()
        texture_weights = valid * torch.minimum(parallel_texture, cross_texture).clamp(max=0.05)
        absolute = (ratio - _estimate_centre(texture_ratio, texture_weights)) * valid
        smoothed = apply_box_filter(centred * reliability) / (apply_box_filter(reliability) + 1e-3)
        cues = (
            2 * centred,
            15 * centred * reliability,
            30 * smoothed,
            3 * absolute,
            2 * (texture_ratio - ratio) * valid,
        )
        return torch.cat([*(cue.tanh() for cue in cues), (parallel - cross).tanh() * valid, reliability, valid], dim=1)

    def at_refinement(self, pair: Pair, see_through: Tensor) -> Tensor:
        return self.encoder(self.compute_cue(pair, see_through))


def get_injection_class(name: str) -> type[Injection]:
    """Resolve the name of a built-in mode, or a plugin's `module:Class`."""
    injection_class = globals()[INJECTIONS[name]] if name in INJECTIONS else plugins.get_plugin_attribute(name)
    require(
        isinstance(injection_class, type) and issubclass(injection_class, Injection),
        f"{name} must be a subclass of Injection",
    )
    return injection_class
