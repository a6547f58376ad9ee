"""Settings by dotted key, such as `rig.lamp_width_m`: how a variant names, reads and overrides them."""

from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any, get_origin

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from raystereo.errors import SettingsError, require, suggest_choices
from raystereo.storage.paths import resolve_path

VARIABLE_SECTIONS = ("rig", "model", "stage1", "stage2")
PATH_KEYS = tuple(f"{stage}.{name}" for stage in ("stage1", "stage2") for name in ("data", "checkpoint"))

_GENERIC_FILE_NAMES = ("stage1", "model.safetensors")  # these identify a model only together with their directory


def flatten_keys(content: dict[Any, Any], leaf_keys: Iterable[str] = ()) -> dict[str, Any]:
    """Turn `{rig: {kind: dual}}` into `{rig.kind: dual}`. A mapping that has one of `leaf_keys` is a value."""
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict) and value and value.keys().isdisjoint(leaf_keys):
            flat |= {f"{key}.{name}": child for name, child in flatten_keys(value, leaf_keys).items()}
        else:
            flat[str(key)] = value
    return flat


def _set_nested(content: dict[str, Any], names: list[str], value: Any) -> dict[str, Any]:
    name, *rest = names
    child = content.get(name)
    return content | {name: _set_nested(child if isinstance(child, dict) else {}, rest, value) if rest else value}


def _override_section(section: Any, section_name: str, overrides: dict[str, Any]) -> Any:
    field_types = {field.name: field.type for field in fields(section)}
    content: dict[str, Any] = {}
    for key, value in overrides.items():
        name, *rest = key.split(".")
        container_type = get_origin(field_types.get(name))
        require(
            name in field_types and (container_type is dict or not rest),
            f"there is no setting '{section_name}.{key}'. {suggest_choices(key, field_types)}",
        )
        require(
            container_type or not isinstance(value, list),
            f"{section_name}.{key} takes one value, not {value}. To compare several, list them in space.grid",
        )
        is_scalar_for_list = container_type is list and not isinstance(value, list)
        content = _set_nested(content, [name, *rest], [value] if is_scalar_for_list else value)
    try:
        return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(section), content))
    except OmegaConfBaseException as error:
        config_key = f"{section_name}.{error.full_key}" if error.full_key else section_name
        raise SettingsError(f"{config_key}: {str(error).splitlines()[0]}") from error


def apply_overrides(settings: Any, overrides: dict[str, Any]) -> Any:
    """Return a copy of the study `settings` with `overrides`, converted and validated as in a config file."""
    overrides_by_section: dict[str, dict[str, Any]] = {}
    for key, value in overrides.items():
        section_name, _, name = key.partition(".")
        if section_name not in VARIABLE_SECTIONS or not name:
            keys = [
                f"{section}.{field.name}"
                for section in VARIABLE_SECTIONS
                for field in fields(getattr(settings, section))
            ]
            matches = [candidate for candidate in keys if candidate.endswith(f".{name or section_name}")]
            raise SettingsError(
                f"'{key}' cannot be varied. Give SECTION.NAME for a setting of {', '.join(VARIABLE_SECTIONS)}"
                + (f", such as {' or '.join(matches)}" if matches else "")
            )
        overrides_by_section.setdefault(section_name, {})[name] = value
    return replace(
        settings,
        **{
            name: _override_section(getattr(settings, name), name, section_overrides)
            for name, section_overrides in overrides_by_section.items()
        },
    )


def get_setting(settings: Any, key: str) -> Any:
    """Return the value of the dotted `key`, or None for an absent entry of a mapping such as `model.factory_args`."""
    section_name, name, *rest = key.split(".")
    value = getattr(getattr(settings, section_name), name)
    for entry_name in rest:
        value = value.get(entry_name) if isinstance(value, dict) else None
    return value


def summarize_value(key: str, value: Any) -> Any:
    """Return the scalar that represents a setting's `value` in a label, a table or a search space.

    A path is represented by its file name, which is the same whether it was given as relative or as absolute.
    """
    if isinstance(value, list):
        return summarize_value(key, value[0]) if len(value) == 1 else f"[{','.join(map(str, value))}]"
    if key in PATH_KEYS and isinstance(value, str):
        path = resolve_path(value)
        return f"{path.parent.name}/{path.name}" if path.name in _GENERIC_FILE_NAMES else path.name
    return str(value) if isinstance(value, dict) else value
