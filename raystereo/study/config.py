"""Load study settings from a preset or YAML file with `key=value` overrides, and save them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from importlib import resources
from pathlib import Path
from typing import Any, cast, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from raystereo.errors import SettingsError, require, suggest_choices
from raystereo.model.settings import list_shipped_models
from raystereo.storage.files import atomic_write, hash_json
from raystereo.storage.paths import StoragePath, open_local_copy, resolve_path
from raystereo.study.overrides import PATH_KEYS, VARIABLE_SECTIONS, flatten_keys
from raystereo.study.settings import SIMULATOR, StudySettings, normalize_searched_name
from raystereo.training.settings import GLASS_EPE

_TEXT_TYPES = (str, str | None)
_VARIANTS_KEY, _GRID_KEY, _SEARCH_KEY = "space.variants", "space.grid", "search.settings"
_VARIED_PREFIX_PATTERN = re.compile(r"space\.variants\.[^.]+\.|space\.grid\.|search\.settings\.")


def list_presets() -> dict[str, Path]:
    directory = Path(str(resources.files("raystereo_presets")))
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def _resolve_config_path(config: str | StoragePath) -> StoragePath:
    path = resolve_path(config)
    if str(config) in list_presets():
        return list_presets()[str(config)]
    require(path.is_file(), f"'{config}' is neither a file nor a preset. {suggest_choices(path.stem, list_presets())}")
    return path


def _normalize_varied_settings(config_key: str, content: Any, source: str) -> dict[str, Any]:
    """Give the settings in `space.variants`, `space.grid` or `search.settings` dotted keys, so that they merge."""
    content = {} if content is None else content
    require(isinstance(content, dict), f"{source}: {config_key} must hold `key: value` lines, not {content!r}")
    if config_key == _VARIANTS_KEY:
        return {
            str(name): _normalize_varied_settings(f"{config_key}.{name}", overrides, source)
            for name, overrides in content.items()
        }
    if config_key == _SEARCH_KEY:
        flat = flatten_keys(content, leaf_keys=("low", "high", "log"))
        return {normalize_searched_name(name): domain for name, domain in flat.items()}
    return flatten_keys(content)


def _require_single_value(config_key: str, value: Any, source: str) -> None:
    if isinstance(value, list):
        form = f"space.grid.{config_key}=[{','.join(map(str, value))}]"
        advice = f". To compare several, write '{form}'" if config_key.partition(".")[0] in VARIABLE_SECTIONS else ""
        raise SettingsError(f"{source}: {config_key} takes one value, not a list{advice}")


def _normalize_config(content: Any, schema: type, prefix: str, source: str) -> dict[str, Any]:
    """Reject keys that are not in `schema`, and wrap a scalar in a list where the field is a list."""
    section = prefix.rstrip(".") or "the top level"
    require(isinstance(content, dict), f"{source}: {section} must hold `key: value` lines, not {content!r}")
    field_types = {field.name: field.type for field in fields(schema)}
    normalized = {}
    for key, value in content.items():
        require(
            key in field_types,
            f"{source}: there is no setting '{prefix}{key}'. {suggest_choices(str(key), field_types)}",
        )
        if is_dataclass(field_types[key]):
            value = _normalize_config(
                {} if value is None else value, cast(type, field_types[key]), f"{prefix}{key}.", source
            )
        elif prefix + key in (_VARIANTS_KEY, _GRID_KEY, _SEARCH_KEY):
            value = _normalize_varied_settings(prefix + key, value, source)
        elif get_origin(field_types[key]) is not list:
            _require_single_value(prefix + key, value, source)
        elif not isinstance(value, list):
            value = [] if value is None else [value]
        normalized[key] = value
    return normalized


def _get_value_type(config_key: str) -> Any:
    """Return the type of a dotted key's setting, which may be named within a variant, the grid or a search."""
    schema: Any = StudySettings
    for name in _VARIED_PREFIX_PATTERN.sub("", config_key).split("."):
        schema = {field.name: field.type for field in fields(schema)}.get(name) if is_dataclass(schema) else None
    return schema


def _restore_text(value: Any, node: yaml.Node | None, config_key: str) -> Any:
    """Undo YAML's conversion to numbers and booleans where a setting is text: 2024_01_15 is not 20240115."""
    if isinstance(value, dict) and isinstance(node, yaml.MappingNode):
        nodes = {key.value: child for key, child in node.value if isinstance(key, yaml.ScalarNode)}
        prefix = f"{config_key}." if config_key else ""
        return {key: _restore_text(child, nodes.get(key), f"{prefix}{key}") for key, child in value.items()}
    if isinstance(value, list) and isinstance(node, yaml.SequenceNode):
        return [_restore_text(item, child, config_key) for item, child in zip(value, node.value, strict=True)]
    is_text = isinstance(value, int | float) and _get_value_type(config_key) in (*_TEXT_TYPES, list[str])
    return node.value if is_text and isinstance(node, yaml.ScalarNode) else value


def _parse_file(path: Path) -> Any:
    content = OmegaConf.to_container(OmegaConf.load(path))  # first, because it limits the expansion of aliases
    return _restore_text(content, yaml.compose(path.read_text(encoding="utf-8"), yaml.SafeLoader), "")


def _parse_override(override: str) -> Any:
    """Take a text setting's value literally, unless it is quoted, a list or an optional setting's null."""
    key, _, text = override.partition("=")
    schema, text = _get_value_type(key), text.strip()
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    is_null = type(None) in get_args(schema) and text.lower() in ("", "null", "~")
    is_list = key.startswith((_GRID_KEY, _SEARCH_KEY)) or re.fullmatch(r"\[.*,.*\]", text)
    if schema in _TEXT_TYPES and not (is_quoted or is_null or is_list):
        value = text
    else:
        value = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"])))["value"]
        value = _restore_text(value, yaml.compose(text, yaml.SafeLoader), key)
    config = OmegaConf.create()
    OmegaConf.update(config, key, value)
    return OmegaConf.to_container(config)


def _migrate_config(content: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a version 1 config. That version always validated by glass EPE, so it stays the default for them."""
    if content.get("version") != 1:
        return content
    return content | {"version": 2, "stage2": {"validate_by": GLASS_EPE} | content.get("stage2", {})}


def _merge_config(settings: Any, source: str, parse: Callable[[Any], Any], parser_input: Any) -> Any:
    try:
        content = parse(parser_input)
        require(content, f"{source} holds no settings")
        return OmegaConf.merge(settings, _migrate_config(_normalize_config(content, StudySettings, "", source)))
    except OmegaConfBaseException as error:
        raise SettingsError(f"{source}: {error.full_key}: {str(error).splitlines()[0]}") from error
    except (yaml.YAMLError, UnicodeDecodeError, OSError) as error:
        raise SettingsError(f"{source} is not valid UTF-8 YAML: {error}") from error


def load_settings(config: str | StoragePath | None, overrides: Sequence[str] = ()) -> StudySettings:
    """Merge the defaults, `config` (a preset name or a YAML file, if not None) and `overrides`, in that order."""
    settings = OmegaConf.structured(StudySettings)
    if config is not None:
        with open_local_copy(_resolve_config_path(config)) as path:
            settings = _merge_config(settings, str(config), _parse_file, path)
    for override in overrides:
        require("=" in override, f"'{override}' must be written key=value, with no space, as in 'space.seed=[0,1]'")
        settings = _merge_config(settings, f"'{override}'", _parse_override, override)
    try:
        return cast(StudySettings, OmegaConf.to_object(settings))
    except OmegaConfBaseException as error:
        raise SettingsError(f"{error.full_key}: {str(error).splitlines()[0]}") from error


def _convert_paths(value: Any, config_key: str, convert_path: Callable[[str, str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _convert_paths(child, f"{config_key}.{key}", convert_path) for key, child in value.items()}
    if isinstance(value, list):
        return [_convert_paths(item, config_key, convert_path) for item in value]
    if not (isinstance(value, str) and config_key.endswith(PATH_KEYS)):
        return value
    reserved_names = [SIMULATOR] if config_key.endswith(".data") else list_shipped_models()
    return value if value in reserved_names else convert_path(config_key, value)


def format_settings(
    settings: StudySettings, convert_path: Callable[[str, str], str] = lambda _, path: str(resolve_path(path))
) -> str:
    """Return `settings` as YAML, with each path replaced by `convert_path(config_key, path)`.

    By default paths are made absolute, so the text loads from any working directory.
    """
    return OmegaConf.to_yaml(_convert_paths(OmegaConf.to_container(OmegaConf.structured(settings)), "", convert_path))


def save_settings(path: StoragePath, settings: StudySettings) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(format_settings(settings), encoding="utf-8", newline="\n")


def hash_settings(settings: StudySettings) -> dict[str, str]:
    """Hash the text of config.yaml, and the `experiment`: the settings except those that extend or speed up a study."""
    text = format_settings(settings)
    experiment = yaml.safe_load(text) | {"resources": None}
    del experiment["tracking"]
    if settings.search.is_enabled:
        experiment["search"] |= {"trials": None, "minutes": None}
    else:
        experiment["space"] = None
    return {"text": hash_json(text), "experiment": hash_json(experiment)}
