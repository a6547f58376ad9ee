"""Loads weights that another program trained, from a safetensors or PyTorch file, into a plugin network."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from raystereo.errors import DataError, format_error
from raystereo.model.checkpoint import describe_mismatches

_CONTAINER_KEYS = ("state_dict", "model", "model_state", "model_state_dict")  # of common training checkpoints
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # added by DataParallel and by torch.compile


def _read_content(path: Path) -> Any:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        with warnings.catch_warnings(action="ignore"):
            return load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DataError(
            f"{path.name} is not a file of tensors alone. raystereo loads no other Python object, because that could "
            "run code. Save the weights with torch.save(model.state_dict(), path)."
        ) from error
    except Exception as error:  # PyTorch raises many types for a damaged file
        reason = format_error(error).splitlines()[0]
        raise DataError(f"{path.name} is not a safetensors or PyTorch file, or is truncated ({reason})") from error


def read_state_dict(path: Path) -> dict[str, Tensor]:
    content = _read_content(path)
    if isinstance(content, dict):
        content = next((content[key] for key in _CONTAINER_KEYS if isinstance(content.get(key), dict)), content)
    is_valid = isinstance(content, dict) and all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in content.items()
    )
    if not (is_valid and content):
        raise DataError(f"{path.name} holds no state dict, at the top level or under {', '.join(_CONTAINER_KEYS)}")
    while prefix := next((p for p in _WRAPPER_PREFIXES if all(name.startswith(p) for name in content)), None):
        content = {name.removeprefix(prefix): tensor for name, tensor in content.items()}
    if name := next((name for name, tensor in content.items() if tensor.isnan().any()), None):
        raise DataError(f"{path.name} has NaN weights, in {name}")
    return content


def load_state_dict(network: nn.Module, tensors: dict[str, Tensor], file_name: str) -> None:
    """Load `tensors` into `network`, or into its one submodule that has exactly these names and shapes.

    A plugin usually wraps the published network, so the names in the file lack the wrapper's prefix.
    """
    states = {name: module.state_dict() for name, module in network.named_modules()}
    matches = [name for name, state in states.items() if not describe_mismatches(tensors, state)]
    if len(matches) > 1:
        raise DataError(f"the tensors in {file_name} fit several modules ({', '.join(matches)}); prefix their names")
    if not matches:
        closest = max(states, key=lambda name: len(states[name].keys() & tensors.keys()))
        target = f"its module '{closest}'" if closest else "any of its modules"
        raise DataError(
            f"the tensors in {file_name} do not match the network or {target} "
            f"({describe_mismatches(tensors, states[closest])}). Check model.factory and model.factory_args."
        )
    network.get_submodule(matches[0]).load_state_dict(tensors)
