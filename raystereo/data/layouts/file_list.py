"""A CSV list of files, with one row per scene and one column per role. Paths are relative to the list's directory."""

import unicodedata
from collections import Counter
from difflib import get_close_matches
from typing import Any

from raystereo.data import rig_config
from raystereo.data.layouts.assembly import add_rig_configs
from raystereo.data.layouts.base import DirectoryListing, DiscoveredScene, Layout, resolve_user_path
from raystereo.data.reader import images, roles
from raystereo.errors import DataError, suggest_choices
from raystereo.storage.checksums import stat_files
from raystereo.storage.csv_reader import MISSING_VALUES, CsvTable, read_csv_table
from raystereo.storage.paths import StoragePath, resolve_path

SUFFIXES = (".csv", ".tsv")

_FILE_COLUMNS = (*roles.ALL_VIEWS, *roles.SURFACE, *roles.LABELS, "valid", "calibration")
_NUMERIC_COLUMNS = (
    "focal_px",
    "baseline_m",
    "disparity_unit_px",
    "depth_unit_m",
    "calibration_unit_m",
    "parallel_deg",
    "black_level",
)
_SETTING_COLUMNS = (*_NUMERIC_COLUMNS, "rig", "encoding", "sensor")
_COLUMNS = ("name", "capture", *_FILE_COLUMNS, *_SETTING_COLUMNS)


def _read_table(path: StoragePath) -> CsvTable:
    # The comment prefix includes a space because a file name may start with "#".
    table = read_csv_table(path, _FILE_COLUMNS, 2, comment="# ")
    if sum(column in _FILE_COLUMNS for column in table.columns) < 2:
        raise DataError(f"{path} has no header, such as left,right,disparity; it must be a UTF-8 CSV file")
    return table


def _validate_columns(path: StoragePath, columns: list[str], rows: dict[int, list[str]]) -> None:
    """Reject duplicate columns, and unknown columns that resemble a known name or list images. Others are ignored."""
    for index, column in enumerate(columns):
        if column in _COLUMNS and columns.count(column) > 1:
            raise DataError(f"{path} has two columns named '{column}'")
        if column in _COLUMNS or column.startswith("#"):
            continue
        values = (row[index].lower() for row in rows.values() if index < len(row))
        is_probable_typo = get_close_matches(column, _COLUMNS, cutoff=0.8)
        if is_probable_typo or any(value.endswith(images.SUFFIXES) for value in values):
            raise DataError(
                f"{path} has the unknown column '{column}'. {suggest_choices(column, _COLUMNS)} "
                "To ignore the column, prefix its name with #."
            )


def _parse_setting_value(origin: str, column: str, text: str) -> Any:
    try:
        return rig_config.parse_setting(origin, column, float(text) if column in _NUMERIC_COLUMNS else text)
    except ValueError:
        raise DataError(
            f"{origin}: {column} is '{text}'; it must be a number with a decimal point and no unit"
        ) from None


def _parse_row(path: StoragePath, line_number: int, columns: list[str], row: list[str]) -> DiscoveredScene:
    origin = f"{path}, line {line_number}"
    if any(row[len(columns) :]):
        raise DataError(f"{origin} has more fields than the header; quote any field that contains the delimiter")
    raw_values = dict(zip(columns, row, strict=False))
    values = {column: text for column, text in raw_values.items() if text.lower() not in MISSING_VALUES}
    first_view = next((values[role] for role in roles.ALL_VIEWS if role in values), None)
    if first_view is None:
        raise DataError(f"{origin} has no file in any view column")
    if "calibration" in values and values.keys() & {"focal_px", "baseline_m"}:
        raise DataError(f"{origin} names a calibration and also sets focal_px or baseline_m; keep one of the two")
    if "capture" in columns and "capture" not in values:
        raise DataError(f"{origin} has no capture; fill that column in every row")
    return DiscoveredScene(
        unicodedata.normalize("NFC", raw_values.get("name") or first_view.replace("\\", "/").rsplit(".", 1)[0]),
        values["capture"].casefold() if "capture" in values else None,
        {role: resolve_user_path(path.parent, values[role]) for role in _FILE_COLUMNS if role in values},
        {key: _parse_setting_value(origin, key, values[key]) for key in _SETTING_COLUMNS if key in values},
        origin=origin,
    )


def _find_unicode_variant(path: StoragePath, error_message: str) -> StoragePath:
    """Return the NFC or NFD form of `path` that exists. macOS may use NFD, which other systems treat as distinct."""
    for form in ("NFC", "NFD"):
        if (normalized_path := resolve_path(unicodedata.normalize(form, str(path)))).is_file():
            return normalized_path
    raise DataError(error_message)


def _validate_files(scenes: list[DiscoveredScene]) -> None:
    """Reject missing files and duplicate rows, and correct the Unicode normalization of paths in place."""
    existing_paths = stat_files({path for scene in scenes for path in scene.files.values()})
    scene_by_files: dict[frozenset[Any], DiscoveredScene] = {}
    for scene in scenes:
        for role, path in scene.files.items():
            if path not in existing_paths:
                scene.files[role] = _find_unicode_variant(
                    path, f"{scene.origin}: the {role} file {path} does not exist"
                )
        if (first_scene := scene_by_files.setdefault(frozenset(scene.files.items()), scene)) is not scene:
            raise DataError(f"{scene.origin} repeats the files of {first_scene.origin}; remove one")


def read_file_list(path: StoragePath) -> list[DiscoveredScene]:
    columns, rows = _read_table(path)
    _validate_columns(path, columns, rows)
    scenes = [_parse_row(path, line_number, columns, row) for line_number, row in rows.items()]
    if not scenes:
        raise DataError(f"{path} has no rows below its header")
    _validate_files(scenes)
    sibling_path = path.with_name(rig_config.FILE_NAME)
    rig_path = sibling_path if sibling_path.is_file() else None
    name_counts = Counter[str]()
    for scene in scenes:
        scene.add_file("rig", rig_path)
        name_counts[scene.name] += 1
        if name_counts[scene.name] > 1:
            scene.name += f" ({name_counts[scene.name]})"
    add_rig_configs(scenes)
    return scenes


def _is_file_list(path: StoragePath) -> bool:
    try:
        columns = set(_read_table(path).columns)
    except DataError:
        return False
    return len(columns & set(roles.ALL_VIEWS)) >= 2 and bool(columns & set(roles.SURFACE))


def list_top_level_tables(listing: DirectoryListing) -> list[str]:
    return [name for name in listing.names if "/" not in name and name.lower().endswith(SUFFIXES)]


def find_scenes(listing: DirectoryListing) -> list[DiscoveredScene]:
    """Read the file list in the root directory, if any. It claims all files, so no other layout is detected."""
    list_paths = list(filter(_is_file_list, (listing.directory / name for name in list_top_level_tables(listing))))
    if len(list_paths) > 1:
        raise DataError(
            f"{listing.directory} contains the lists {list_paths[0].name} and {list_paths[1].name}. Pass one of them."
        )
    if not list_paths:
        return []
    listing.claim_files(".*")
    return read_file_list(list_paths[0])


def _describe_missing_file(scene_name: str, role: str) -> str:
    return "disparity or depth file" if role == "disparity" else f"{role} file"


LAYOUT = Layout("a CSV list (columns left, right, disparity)", find_scenes, _describe_missing_file)
