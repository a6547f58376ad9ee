import torch

from raystereo.model.model import Model, ModelCard
from raystereo.model.settings import ModelSettings
from raystereo.scene import Rig


def build_small_model(injection=None, rig="asymmetric", width=64, seed=0, weight_noise=0.0, cascade=False):
    """`weight_noise` is the standard deviation of noise on all weights, which activates zero-initialized layers."""
    torch.manual_seed(seed)
    model = Model(ModelCard(ModelSettings(width=8, cascade=cascade), injection, "polarized", Rig(rig), width))
    with torch.no_grad():
        for parameter in model.net.parameters():
            parameter.add_(weight_noise * torch.randn(parameter.shape))
    return model
