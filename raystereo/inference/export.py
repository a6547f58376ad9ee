"""Exporting a model to ONNX, with dynamic image height and width."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from raystereo.errors import RaystereoError, TrainingError, format_error, require
from raystereo.inference.model_loader import open_model
from raystereo.inference.onnx_graph import INPUT_NAMES, ExportWrapper, trace_to_onnx
from raystereo.model.model import MAX_SEARCH_FRACTION, Model
from raystereo.model.pair import Pair
from raystereo.scene import ASYMMETRIC, DUAL
from raystereo.simulator.scenes import render_glass_scene
from raystereo.simulator.settings import RigSettings
from raystereo.storage.outputs import replace_onnx_file
from raystereo.storage.paths import StoragePath, resolve_path
from raystereo.version import __version__

_TRACE_SIZE = "330x202"
_VALIDATION_BATCHES = (("32x32", 1), ("171x95", 3), ("400x301", 1))  # image size and batch size
_TOLERANCE_PX = 0.02


def _build_example_inputs(model: Model, size: str, batch_size: int) -> tuple[Tensor, ...]:
    if model.card.plugins:  # common operations, such as `Tensor.chunk`, do not export with a dynamic batch size
        batch_size = 1
    rig = RigSettings(kind=DUAL if model.card.rig.is_dual else ASYMMETRIC, size=size)
    pair = Pair.stack([render_glass_scene(rig, "export", index).views[model.card.light] for index in range(batch_size)])
    return tuple(view.contiguous() for view in pair if view is not None)


def _measure_onnx_difference(path: Path, module: ExportWrapper) -> float:
    """Return the 99th percentile of |ONNX - PyTorch|, for the worst output and validation size.

    The maximum is not used, because rounding can switch an ambiguous pixel from one surface to another.
    """
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    differences = []
    for size, batch_size in _VALIDATION_BATCHES:
        views = _build_example_inputs(module.model, size, batch_size)
        inputs = {name: view.numpy() for name, view in zip(INPUT_NAMES, views, strict=False)}
        for actual, expected in zip(session.run(None, inputs), module(*views), strict=True):
            differences.append(np.percentile(np.abs(actual - expected.numpy()), 99))
    return float(np.max(differences))


def _build_metadata(module: ExportWrapper) -> dict[str, str]:
    card = module.model.card
    return {
        "raystereo.version": __version__,
        "inputs": "float32 (B, 3, H, W), rectified, RGB in linear light (not sRGB), one exposure for all views",
        "outputs": "float32 (B, 1, H, W), left view; disparities in pixels, glass and confidence as probabilities",
        "light": card.light,
        "rig": card.rig.kind,
        "max_disparity_fraction": json.dumps(module.search_percent / 100),
    }


@torch.no_grad()
def export_onnx(model: str | StoragePath, out: str | StoragePath, max_disparity_fraction: float | None) -> float:
    """Write `out` only if it matches PyTorch at sizes other than the traced one, and return the difference."""
    require(resolve_path(out).suffix.lower() == ".onnx", f"{out} must end in .onnx")
    for package in ("onnxscript", "onnxruntime"):
        require(find_spec(package), f"exporting needs {package}: run pip install '.[export]' in the source directory")
    loaded_model, fraction = open_model(model, "cpu"), max_disparity_fraction
    if fraction is None:
        fraction = max(MAX_SEARCH_FRACTION, loaded_model.card.search_fraction)
    require(0.01 <= fraction <= 1, f"the maximum disparity fraction is {fraction}; it must be from 0.01 to 1")
    module = ExportWrapper(loaded_model, round(100 * fraction)).eval()
    with replace_onnx_file(resolve_path(out)) as temporary_path:
        try:
            # A traced batch size of 1 would become a constant.
            onnx_model = trace_to_onnx(module, _build_example_inputs(loaded_model, _TRACE_SIZE, 2))
            for key, value in _build_metadata(module).items():
                onnx_model.metadata_props.add(key=key, value=value)
            temporary_path.write_bytes(onnx_model.SerializeToString())
            difference = _measure_onnx_difference(temporary_path, module)
        except (RaystereoError, OSError):
            raise
        except Exception as error:  # a plugin network, the exporter and ONNX Runtime each have their own types
            cause = format_error(error.__cause__ or error).splitlines()[0]
            raise TrainingError(f"{model} cannot be exported, so {out} was not written: {cause}") from error
        if not difference <= _TOLERANCE_PX:
            raise TrainingError(f"the ONNX model differs from PyTorch by {difference:.3g} px, so {out} was not written")
    return difference
