"""Checkpoints: one safetensors file with JSON metadata in its header. Loading never unpickles anything."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from raystereo.errors import DataError, SettingsError, format_error
from raystereo.model.model import Model, ModelCard
from raystereo.model.plugins import is_plugin_name, require_imported
from raystereo.model.settings import INJECTIONS, ModelSettings
from raystereo.scene import LIGHTS, Rig
from raystereo.storage.files import atomic_write, require_version
from raystereo.storage.paths import StoragePath, open_local_copy

FORMAT_VERSION = 2

_HEADER_KEY = "raystereo"
STAGE2_PREFIXES = ("refiner.", "injection.")
_MAX_TRAINING_WIDTH = 100_000  # pixels
_MAX_LISTED_TENSORS = 3  # per category, in an error message

# Maps stored module names to nn.Module attribute names, so that renaming an attribute does not change the file
# format. An entry matches whole dot-separated components anywhere in a tensor name. The table is inverted on save,
# so its values must be unique, and no attribute that it omits may be named like one of its keys or values.
_STORED_TO_ATTRIBUTE = {
    # Residual, Pyramid, PlaneFit
    "first": "conv1",
    "second": "conv2",
    "downs": "down_blocks",
    "narrows": "up_projections",
    "merges": "up_blocks",
    "queries": "query_projection",
    "keys": "key_projection",
    # Matcher, FeatureNet
    "describe": "descriptor",
    "fine": "half_conv",
    # Aggregator, _GatedConv3d
    "widest": "bottleneck",
    "weigh": "group_weights",
    "smooth": "conv",
    # Upsampler, _RefinementStep
    "corrections": "refinement_steps",
    "read_residual": "residual_encoder",
    "read_clues": "matching_encoder",
    "think": "update_block",
    "act": "output_head",
    "to_half": "half_mask_head",
    "to_full": "full_mask_head",
    "confidence": "confidence_head",
    # Upsampler and Refiner
    "plane": "plane_fit",
    "context": "context_projection",
    # Refiner
    "read": "input_encoder",
    "refiner.first": "refiner.input_block",
    "read_plane": "plane_encoder",
    "last": "output_block",
    "out": "surface_head",
    "outline": "boundary_head",
    # PluginNet
    "judge": "auxiliary_head",
}
_ATTRIBUTE_TO_STORED = {attribute: stored for stored, attribute in _STORED_TO_ATTRIBUTE.items()}


@dataclass
class Checkpoint:
    card: ModelCard
    # Tensors by group, named as in `state_dict()`. Every checkpoint has "model"; one that is saved during training
    # also has "optimizer" and, after the first validation, "best".
    tensors: dict[str, dict[str, Tensor]]
    progress: dict[str, Any] = field(default_factory=dict)  # the serialized TrainState


def _serialize_card(card: ModelCard) -> dict[str, Any]:
    return {
        "settings": asdict(card.settings),
        "injection": card.injection,
        "light": card.light,
        "rig": {"kind": card.rig.kind, "focal_px": card.rig.focal_px, "baseline_m": card.rig.baseline_m},
        "width": card.width,
        "search_share": card.search_fraction,
        "lineage": card.lineage,
        "code": card.plugins,
    }


def _is_positive_or_none(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and 0 < value < math.inf)


# A predicate for each field of the header, by dotted name. An absent field is None.
_HEADER_PREDICATES: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("card", "card.settings", "card.rig", "progress"), lambda value: isinstance(value, dict)),
    **{f"card.settings.{name}": lambda value: type(value) is int for name in ("width", "depth", "rounds")},
    **dict.fromkeys(("card.settings.factory", "card.injection"), lambda value: isinstance(value, str | None)),
    **dict.fromkeys(("card.rig.focal_px", "card.rig.baseline_m"), _is_positive_or_none),
    "card.settings.refiner_width": lambda value: value is None or type(value) is int,
    "card.settings.factory_args": lambda value: isinstance(value, dict | None),
    "card.rig.kind": lambda value: isinstance(value, str),
    "card.light": lambda value: value in LIGHTS,
    "card.width": lambda value: type(value) is int and 0 < value <= _MAX_TRAINING_WIDTH,
    "card.search_share": lambda value: type(value) in (int, float) and 0 < value <= 1,
    "card.lineage": lambda value: isinstance(value, list) and all(isinstance(stage, dict) for stage in value),
    "card.code": lambda value: (
        value is None or (isinstance(value, dict) and all(isinstance(digest, str) for digest in value.values()))
    ),
}


def _read_card(path: StoragePath, header: dict[str, Any]) -> ModelCard:
    for name, is_valid in _HEADER_PREDICATES.items():
        value: Any = header
        for key in name.split("."):
            value = value.get(key)
        if not is_valid(value):
            raise DataError(
                f"{path} has an invalid header: {name} is {'missing' if value is None else f'{value!r:.60}'}"
            )
    try:
        card = _deserialize_card(header["card"])
    except (KeyError, TypeError, SettingsError) as error:
        raise DataError(f"{path} has an invalid header ({format_error(error)})") from error
    if card.injection not in (None, *INJECTIONS) and not is_plugin_name(card.injection or ""):
        raise DataError(
            f"{path} uses the injection mode '{card.injection}', which this version of raystereo does not have"
        )
    return card


def _deserialize_card(stored: dict[str, Any]) -> ModelCard:
    rig = stored["rig"]
    return ModelCard(
        ModelSettings(**stored["settings"]),
        stored["injection"],
        stored["light"],
        Rig(rig["kind"], rig["focal_px"], rig["baseline_m"]),
        stored["width"],
        stored["search_share"],
        stored["lineage"],
        stored.get("code") or {},  # absent from checkpoints that predate plugins
    )


def _remap_name(name: str, group: str, card: ModelCard, table: dict[str, str]) -> str:
    """Apply `table` to a tensor name. Plugin networks and injection modes choose their own names, which are kept."""
    # Optimizer state is named "momentum.PARAMETER" or "squares.PARAMETER".
    parameter_name = name.partition(".")[2] if group == "optimizer" else name
    if parameter_name.startswith(("injection.", "matcher.") if card.settings.factory else "injection."):
        return name
    pattern = rf"(?<![^.])(?:{'|'.join(map(re.escape, table))})(?![^.])"
    return re.sub(pattern, lambda match: table[match[0]], name)


def _get_stored_key(name: str, group: str, card: ModelCard) -> str:
    return f"{group}/{_remap_name(name, group, card, _ATTRIBUTE_TO_STORED)}"


def save_checkpoint(path: StoragePath, checkpoint: Checkpoint) -> None:
    stored_tensors = {
        _get_stored_key(name, group, checkpoint.card): tensor.detach().to(
            "cpu", memory_format=torch.contiguous_format, copy=True
        )
        for group, tensors in checkpoint.tensors.items()
        for name, tensor in tensors.items()
    }
    header = {"version": FORMAT_VERSION, "card": _serialize_card(checkpoint.card), "progress": checkpoint.progress}
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(save(stored_tensors, {_HEADER_KEY: json.dumps(header)}))


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` is a safetensors file with raystereo's header, valid or not."""
    try:
        with safe_open(path, "pt") as file:
            return _HEADER_KEY in (file.metadata() or {})
    except SafetensorError:
        return False


def load_checkpoint(path: StoragePath) -> Checkpoint:
    try:
        with open_local_copy(path) as local_path, safe_open(local_path, "pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            stored_tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, KeyError, ValueError, RecursionError, FileNotFoundError) as error:
        raise DataError(f"{path} is not a raystereo checkpoint, or is truncated ({error})") from error
    if not isinstance(header, dict) or type(header.get("version")) is not int:
        raise DataError(f"{path} has an invalid header: version is missing or not an integer")
    require_version(path, header["version"], FORMAT_VERSION)
    card = _read_card(path, header)
    tensors: dict[str, dict[str, Tensor]] = {}
    for key, tensor in stored_tensors.items():
        group, _, name = key.partition("/")
        tensors.setdefault(group, {})[_remap_name(name, group, card, _STORED_TO_ATTRIBUTE)] = tensor
    return Checkpoint(card, tensors, header["progress"])


def _format_truncated_list(items: list[str]) -> str:
    omitted_count = len(items) - _MAX_LISTED_TENSORS
    return ", ".join(items[:_MAX_LISTED_TENSORS]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def describe_mismatches(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], get_key: Callable[[str], str] = str
) -> str:
    """List the missing, unexpected and mis-shaped tensors of `actual`, each as `get_key(name)`. Empty if none."""
    mismatches = {
        "missing": [get_key(name) for name in expected if name not in actual],
        "unexpected": [get_key(name) for name in actual if name not in expected],
        "wrong shape": [
            f"{get_key(name)} is {list(actual[name].shape)}, expected {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in actual and actual[name].shape != tensor.shape
        ],
    }
    return "; ".join(f"{category}: {_format_truncated_list(items)}" for category, items in mismatches.items() if items)


def get_validated_tensors(
    checkpoint: Checkpoint, group: str, expected: Mapping[str, Tensor], path: StoragePath
) -> dict[str, Tensor]:
    """Return the tensors of `group`, which must have exactly the names and shapes of `expected`, and finite weights.

    Raises:
        DataError: Names `path` and the missing, unexpected and mis-shaped tensors, by their keys in the file.
    """
    actual = checkpoint.tensors.get(group, {})

    def get_key(name: str) -> str:
        return _get_stored_key(name, group, checkpoint.card)

    if mismatches := describe_mismatches(actual, expected, get_key):
        raise DataError(
            f"the tensors in {path} do not match the network ({mismatches}). "
            "Restore the file from a copy, or delete it and train again."
        )
    # A plugin may keep an infinite constant, such as an attention mask, in a buffer.
    is_invalid = torch.isnan if checkpoint.card.plugins else lambda tensor: ~tensor.isfinite()
    if group == "model" and (keys := [get_key(name) for name in actual if is_invalid(actual[name].float()).any()]):
        raise DataError(
            f"{path} has NaN or infinite weights ({_format_truncated_list(keys)}): training diverged, or the file is "
            "damaged. Restore it from a copy, or train again."
        )
    return actual


def load_weights(model: Model, checkpoint: Checkpoint, path: StoragePath) -> None:
    model.net.load_state_dict(get_validated_tensors(checkpoint, "model", model.net.state_dict(), path))


def load_model(path: StoragePath, device: torch.device | str = "cpu") -> Model:
    checkpoint = load_checkpoint(path)
    require_imported(path, checkpoint.card.plugins)
    model = Model(checkpoint.card, device)
    load_weights(model, checkpoint, path)
    return model


def load_stage1_weights(model: Model, checkpoint: Checkpoint, path: StoragePath) -> None:
    """Initialize a Stage 2 `model` from the Stage 1 `checkpoint` that was read from `path`.

    The tensors under `refiner.` and `injection.` keep their initial values. The checkpoint must hold exactly the
    others; otherwise this raises DataError and leaves `model` unchanged.
    """
    state = model.net.state_dict()
    expected = {name: tensor for name, tensor in state.items() if not name.startswith(STAGE2_PREFIXES)}
    model.net.load_state_dict(state | get_validated_tensors(checkpoint, "model", expected, path))
