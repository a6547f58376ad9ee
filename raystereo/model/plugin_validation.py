"""Validates a plugin network or injection mode on a small input, to catch errors that would invalidate an ablation."""

import torch

from raystereo.errors import RaystereoError, SettingsError, format_error, require
from raystereo.model.model import build_network
from raystereo.model.pair import Pair
from raystereo.model.settings import ModelSettings

_VIEW_SHAPE = (2, 3, 64, 96)
_MAX_DISPARITY = 32
_WEIGHT_NOISE = 0.05


def _compare_with_implicit(settings: ModelSettings, injection: str, view_count: int) -> None:
    """Require that `injection` matches `implicit` at initialization, and that its parameters receive a gradient."""
    pair = Pair(*torch.rand(view_count, *_VIEW_SHAPE))
    implicit_net, net = (build_network(settings, mode).eval() for mode in ("implicit", injection))
    with torch.no_grad():
        # Without noise, zero-initialized layers would mask whatever is injected upstream of them.
        for parameter in implicit_net.parameters():
            parameter.add_(_WEIGHT_NOISE * torch.randn(parameter.shape))
    net.load_state_dict(implicit_net.state_dict(), strict=False)
    outputs = implicit_net(pair, _MAX_DISPARITY), net(pair, _MAX_DISPARITY)
    expected, actual = (torch.cat([output.see_through, *output.surface]) for output in outputs)
    require(
        torch.allclose(expected, actual, atol=1e-4, equal_nan=True),
        f"{injection} changes the network's output before training; the tensors that it adds must start at zero",
    )
    if parameters := [parameter for parameter in net.injection.parameters() if parameter.requires_grad]:
        gradients = torch.autograd.grad(actual.sum(), parameters, allow_unused=True)
        require(
            any(gradient is not None and gradient.any() for gradient in gradients),
            f"{injection} has no effect on {settings.factory or 'the network'} and receives no gradient, so it would "
            "duplicate `implicit`. Check that its hook is called and that only its last layer is zeroed.",
        )


def validate_plugin(settings: ModelSettings, injection: str, dual: bool) -> None:
    """Raise SettingsError if this combination of network and injection mode fails or cannot be compared fairly."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        try:
            _compare_with_implicit(settings, injection, 4 if dual else 2)
        except RaystereoError:
            raise
        except Exception as error:
            description = " with ".join(filter(None, (settings.factory, injection)))
            raise SettingsError(
                f"{description} fails on views of shape {_VIEW_SHAPE}: {format_error(error)}"
            ) from error
