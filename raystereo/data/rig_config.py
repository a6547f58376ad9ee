"""Parsing and validation of rig.json, which describes a dataset's cameras and the units of its files."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from raystereo.data.encoding import ENCODINGS
from raystereo.errors import DataError, suggest_choices
from raystereo.scene import ANALYZER_ANGLES, POLARIZED_RIGS, UNPOLARIZED_RIG
from raystereo.storage.files import read_json, require_version
from raystereo.storage.paths import StoragePath

FORMAT_VERSION = 1
FILE_NAME = "rig.json"
MONO_SENSOR, COLOUR_SENSOR, NO_SENSOR = "imx250mzr", "imx250myr", "none"

CHOICES = {
    "rig": (*POLARIZED_RIGS, UNPOLARIZED_RIG),
    "encoding": ENCODINGS,
    "sensor": (MONO_SENSOR, COLOUR_SENSOR, NO_SENSOR),
    "bayer": ("rggb", "grbg", "gbrg", "bggr"),
    "capture": ("auto", "scene", "folder", "prefix"),
}


@dataclass(frozen=True)
class RigConfig:
    """The contents of rig.json. Field names are its keys, and those in `DatasetEntry.settings` enter job hashes."""

    version: int = FORMAT_VERSION
    rig: str | None = None
    focal_px: float | None = None
    baseline_m: float | None = None
    calibration: tuple[str, ...] = ()  # file paths, relative to the directory of rig.json
    calibration_unit_m: float | None = None
    rectified: bool = True
    encoding: str | None = None
    black_level: float = 0  # the stored value of a view pixel that receives no light
    disparity_unit_px: float | None = None
    depth_unit_m: float | None = None
    glass_values: tuple[int, ...] | None = None  # class IDs of glass, if the glass mask is a class map
    sensor: str | None = None  # `left` and `right` are its raw mosaics. NO_SENSOR disables their detection
    angles: tuple[int, ...] = (90, 45, 135, 0)  # analyzer angles of a 2×2 superpixel in degrees, row-major
    bayer: str = "rggb"  # colour filters of a 2×2 block of superpixels, row-major
    parallel_deg: int = 0  # angle of the analyzer that measures I∥
    capture: str = "auto"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _flatten_integers(value: object) -> tuple[int, ...]:
    """Flatten a scalar, list or list of rows to integers. Return () if any element is not an integer."""
    rows = value if isinstance(value, list) else [value]
    numbers: list[Any] = [number for row in rows for number in (row if isinstance(row, list) else [row])]
    return tuple(map(int, numbers)) if all(_is_number(number) and number == int(number) for number in numbers) else ()


def parse_setting(origin: object, key: str, value: Any) -> Any:
    """Validate `value` and convert it to the type of the `RigConfig` field `key`. `origin` is used in errors."""
    if key in CHOICES:
        if (choice := str(value).strip().lower()) not in CHOICES[key]:
            raise DataError(f"{origin}: {key} is '{value}'. {suggest_choices(str(value), CHOICES[key])}")
        return choice
    parsed: Any = value
    if key == "calibration":
        parsed = tuple(value) if isinstance(value, list) else (value,)
        is_valid = all(isinstance(name, str) and name.strip() for name in parsed)
        expected = "a file name or a list of file names"
    elif key == "rectified":
        is_valid, expected = isinstance(value, bool), "true or false, without quotes"
    elif key == "angles":
        parsed = _flatten_integers(value)
        is_valid, expected = (
            tuple(sorted(parsed)) == ANALYZER_ANGLES,
            "0, 45, 90 and 135 row by row, as in [[90, 45], [135, 0]]",
        )
    elif key == "glass_values":
        parsed = _flatten_integers(value)
        is_valid, expected = bool(parsed), "a list of integers"
    elif key == "black_level":
        is_valid, expected = _is_number(value) and value >= 0, "zero or a positive number, without quotes"
    elif key == "parallel_deg":
        is_valid, expected = _is_number(value) and value in ANALYZER_ANGLES, "0, 45, 90 or 135"
        parsed = int(value) if is_valid else value
    else:
        is_valid = _is_number(value) and (value > 0 or (key == "disparity_unit_px" and value < 0))
        expected = "a positive number, without quotes"
    if not is_valid:
        raise DataError(f"{origin}: {key} is {value!r}; it must be {expected}")
    return parsed


def find_rig_config(directory: StoragePath) -> StoragePath | None:
    """Return the rig.json in `directory`, or else in its nearest ancestor that has one."""
    directory = Path(os.path.normpath(directory)) if isinstance(directory, Path) else directory
    for ancestor in (directory, *directory.parents):
        with suppress(OSError):  # the user may lack access to an ancestor
            if (ancestor / FILE_NAME).is_file():
                return ancestor / FILE_NAME
    return None


def read_rig_config(path: StoragePath | None) -> RigConfig:
    if path is None:
        return RigConfig()
    content = {key: value for key, value in read_json(path).items() if value is not None}
    require_version(path, content.get("version", FORMAT_VERSION), FORMAT_VERSION)
    keys = [field.name for field in fields(RigConfig)]
    for key in content:
        if key not in keys:
            raise DataError(f"{path} has the unknown key '{key}'. {suggest_choices(key, keys)}")
    if "calibration" in content and content.keys() & {"focal_px", "baseline_m"}:
        raise DataError(f"{path} names a calibration and also sets focal_px or baseline_m; keep one of the two")
    if "sensor" not in content and (unused := sorted(content.keys() & {"angles", "bayer"})):
        raise DataError(f'{path} sets {unused[0]}, which describes a mosaic, but no "sensor"')
    return RigConfig(**{key: parse_setting(path, key, value) for key, value in content.items()})
