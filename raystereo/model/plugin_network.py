"""An adapter that gives a plugin network the interface of `StereoNet`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raystereo.errors import SettingsError, format_error, require
from raystereo.model import plugins
from raystereo.model.injection import get_injection_class
from raystereo.model.layers import Residual, build_conv2d, zeroed
from raystereo.model.network import NetworkOutput, normalize_and_pad
from raystereo.model.pair import Pair
from raystereo.model.refinement import Surface
from raystereo.model.resampling import warp
from raystereo.model.settings import ModelSettings

_AUXILIARY_CHANNELS = 16


def _call_factory(name: str, settings: ModelSettings) -> nn.Module:
    factory = plugins.get_plugin_attribute(name)
    try:
        network = factory(settings, **settings.factory_args)
    except Exception as error:
        arguments = f" with model.factory_args={settings.factory_args}" if settings.factory_args else ""
        raise SettingsError(f"calling {name}{arguments} failed: {format_error(error)}") from error
    require(isinstance(network, nn.Module), f"{name} must return a torch.nn.Module")
    return network


class PluginNet(nn.Module):
    """Wraps a module that returns the first surface's disparity, or a list of successively refined disparities.

    An auxiliary head predicts the confidence and glass logits from the detached disparity, so it sends no gradient
    to the plugin.
    """

    def __init__(self, settings: ModelSettings, injection: str | None = None) -> None:
        super().__init__()
        assert settings.factory
        self.factory_name, self.has_glass_output = settings.factory, injection is not None
        self.matcher = _call_factory(settings.factory, settings)
        self.auxiliary_head = nn.Sequential(
            build_conv2d(7, _AUXILIARY_CHANNELS, 4, 4),
            *(Residual(_AUXILIARY_CHANNELS, dilation) for dilation in (1, 3, 9)),
            zeroed(build_conv2d(_AUXILIARY_CHANNELS, 2, 1)),
        )
        self.injection = get_injection_class(injection or "implicit")(settings.width)

    def forward(
        self,
        pair: Pair,
        max_disparity: int,
        predict_glass: bool = True,
        level_count: int | None = None,
        match: None = None,
        mirror: Tensor | None = None,
    ) -> NetworkOutput:
        height, width = pair.left.shape[-2:]
        pair = normalize_and_pad(pair)
        plugin_output = self.matcher(pair, max_disparity, self.injection)
        predictions = list(plugin_output) if isinstance(plugin_output, list | tuple) else [plugin_output]
        for prediction in predictions or [None]:
            require(
                isinstance(prediction, Tensor) and prediction.shape == pair.left[:, :1].shape,
                f"the network of {self.factory_name} must return disparities of the shape (B, 1, H, W), "
                "with the B, H and W of its input views",
            )
        predictions = [prediction.float() for prediction in predictions]
        detached_disparity = predictions[-1].detach()
        photometric_error = pair.left - warp(pair.right, detached_disparity)[0]
        head_input = torch.cat([pair.left, photometric_error, detached_disparity.clamp(min=0).log1p()], dim=1)
        head_logits = F.interpolate(self.auxiliary_head(head_input).float(), scale_factor=4.0, mode="bilinear")
        outputs = torch.cat([predictions[-1], head_logits], dim=1)[..., :height, :width]
        disparity, confidence_logit, glass_logit = outputs.split(1, dim=1)
        has_surface = self.has_glass_output and predict_glass
        surface = Surface(disparity, glass_logit - 2, confidence_logit) if has_surface else None
        intermediate_disparities = [F.avg_pool2d(prediction, 2) for prediction in predictions]
        return NetworkOutput(None, intermediate_disparities, disparity, confidence_logit, surface)
