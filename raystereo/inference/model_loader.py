"""Loading the model that a MODEL argument names onto a device."""

import re

import torch

from raystereo.errors import SettingsError
from raystereo.formatting import format_count
from raystereo.model.checkpoint import load_model
from raystereo.model.hardware import disable_malloc_trim, select_device
from raystereo.model.model import Model
from raystereo.storage.paths import StoragePath
from raystereo.study.model_resolver import find_checkpoint


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Return the available device that `device` names. None selects a GPU if there is one."""
    if device is None:
        return select_device()
    match = re.fullmatch(r"cpu|cuda(?::(0|[1-9][0-9]*))?", str(device))
    if not match:
        raise SettingsError(f"the device is '{device}'; expected cpu, cuda or cuda:INDEX")
    if match[0] != "cpu" and int(match[1] or 0) >= (gpu_count := torch.cuda.device_count()):
        raise SettingsError(f"the device {device} is not available: PyTorch finds {format_count(gpu_count, 'GPU')}")
    return torch.device(device)


def open_model(model: str | StoragePath, device: str | torch.device | None = None) -> Model:
    disable_malloc_trim()
    return load_model(find_checkpoint(model), resolve_device(device))
