"""The `model` section of a config, and the names of the injection modes and shipped models. It needs no PyTorch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raystereo.errors import require
from raystereo.model.plugins import is_plugin_name

WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"

# The built-in modes, each with the name of its class in `injection.py`.
INJECTIONS = {
    "implicit": "Injection",
    "input": "Input",
    "refinement": "Refinement",
    "aligned": "Aligned",
    "volume": "Volume",
    "log_ratio": "LogRatio",
}


def list_shipped_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(WEIGHTS_DIRECTORY.glob("*.safetensors"))}


@dataclass
class ModelSettings:
    width: int = 16  # channels at 1/2 resolution; the other layers scale with it
    depth: int = 1  # residual blocks per resolution
    rounds: int = 1  # refinement iterations at 1/2 resolution
    cascade: bool = False  # match coarse to fine, on an image pyramid with shared weights
    refiner_width: int | None = None  # replaces `width` in the refiner's layers below 1/4 resolution
    factory: str | None = None  # `module:function` that builds a plugin network
    factory_args: dict[str, Any] = field(default_factory=dict)  # keyword arguments of that function

    def __post_init__(self) -> None:
        require(self.factory is None or is_plugin_name(self.factory), "model.factory must be written module:function")
        require(self.factory or not self.factory_args, "model.factory_args needs model.factory")
        require(self.width % 4 == 0 and 8 <= self.width <= 256, "model.width must be a multiple of 4, from 8 to 256")
        require(
            self.refiner_width is None or 8 <= self.refiner_width <= 256, "model.refiner_width must be from 8 to 256"
        )
        require(1 <= self.depth <= 16, "model.depth must be from 1 to 16")
        require(1 <= self.rounds <= 16, "model.rounds must be from 1 to 16")
        require(not (self.cascade and self.factory), "model.cascade applies to the built-in network, not model.factory")
