"""The public API for plugin injection modes and networks. See docs/plugins.md."""

from raystereo.model.injection import Injection, contrast
from raystereo.model.layers import zeroed
from raystereo.model.pair import Pair
from raystereo.model.resampling import warp
from raystereo.model.settings import ModelSettings

__all__ = ["Injection", "ModelSettings", "Pair", "contrast", "warp", "zeroed"]
