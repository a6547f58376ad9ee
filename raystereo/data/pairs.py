"""Listing and decoding of stereo pairs for prediction, which requires no labels."""

from typing import NamedTuple

from raystereo.data.dataset import DatasetEntry
from raystereo.data.layouts import detect_layouts, scene_directory
from raystereo.data.layouts.assembly import add_rig_configs, build_entries
from raystereo.data.layouts.base import DiscoveredScene, list_visible_files
from raystereo.data.layouts.file_list import SUFFIXES as LIST_SUFFIXES
from raystereo.data.reader import images, roles, views
from raystereo.errors import DataError
from raystereo.scene import POLARIZED, UNPOLARIZED, Views
from raystereo.storage.paths import StoragePath


class DecodedPair(NamedTuple):
    views: Views  # linear intensity; four views if the files provide both analyzers
    from_srgb: bool


def _list_pairs_in_dataset(source: StoragePath) -> dict[str, DatasetEntry]:
    directory, detected = detect_layouts(source)
    return {
        entry.name: entry
        for layout, scenes in detected
        for entry, _ in build_entries(directory, layout, scenes, require_labels=False)
    }


def _index_images_by_name(directory: StoragePath) -> dict[str, StoragePath]:
    path_by_name: dict[str, StoragePath] = {}
    for file_name in list_visible_files(directory):
        name, path = file_name.rsplit(".", 1)[0], directory / file_name
        if path.suffix.lower() in images.SUFFIXES and path_by_name.setdefault(name, path) != path:
            raise DataError(f"{path_by_name[name]} and {path.name} have the same name; remove one")
    return path_by_name


def _list_pairs_in_directories(left: StoragePath, right: StoragePath) -> dict[str, DatasetEntry]:
    left_paths, right_paths = _index_images_by_name(left), _index_images_by_name(right)
    for name in sorted(left_paths.keys() ^ right_paths.keys()):
        path, other_directory = (left_paths[name], right) if name in left_paths else (right_paths[name], left)
        raise DataError(f"{path} has no partner of the same name in {other_directory}")
    if not left_paths:
        raise DataError(f"{left} holds no pairs: it has no images")
    return _build_entries_by_name(
        left, [_create_pair(name, left_paths[name], right_paths[name]) for name in left_paths]
    )


def _create_pair(name: str, left: StoragePath, right: StoragePath) -> DiscoveredScene:
    """Include the other two views of a dual rig if they exist under their scene directory names."""
    prefix = left.stem.removesuffix("left_parallel")
    extra_paths = [left.with_name(prefix + role + left.suffix) for role in roles.CROSS_PARALLEL]
    is_dual = prefix != left.stem and all(path.is_file() for path in extra_paths)
    view_roles = roles.VIEWS[POLARIZED if prefix != left.stem else UNPOLARIZED]
    return DiscoveredScene(
        name, files=dict(zip(view_roles, (left, right, *(extra_paths if is_dual else ())), strict=False))
    )


def _build_entries_by_name(directory: StoragePath, pairs: list[DiscoveredScene]) -> dict[str, DatasetEntry]:
    add_rig_configs(pairs)
    return {
        entry.name: entry for entry, _ in build_entries(directory, scene_directory.LAYOUT, pairs, require_labels=False)
    }


def list_pairs(left: StoragePath, right: StoragePath | None) -> dict[str, DatasetEntry]:
    """List pairs by name from two image files, two image directories, or one directory or CSV list in any layout.

    The name of a pair given as two files is the empty string.
    """
    for path in filter(None, (left, right)):
        if not path.exists():
            raise DataError(f"{path} does not exist")
    if right is None and (left.is_dir() or left.suffix.lower() in LIST_SUFFIXES):
        return _list_pairs_in_dataset(left)
    if right is not None and left.is_file() and right.is_file():
        return _build_entries_by_name(left.parent, [_create_pair("", left, right)])
    if right is not None and left.is_dir() and right.is_dir():
        return _list_pairs_in_directories(left, right)
    if right is None:
        raise DataError(
            f"{left} is one file, but a pair needs two. If it holds both views side by side, split the frame into "
            "its left and right halves and give both files"
        )
    raise DataError("give two image files, two directories of images, or one directory or CSV list of pairs")


def read_pair(pair: DatasetEntry) -> DecodedPair:
    """Decode a pair at full resolution. Mosaics and angle images are converted to I∥ and I⊥."""
    by_role, from_srgb, *_ = views.decode_views(pair.open_files(), may_be_polarized=True)
    view_roles = roles.VIEWS[POLARIZED if "left_parallel" in by_role else UNPOLARIZED]
    return DecodedPair(Views(*(by_role[role] for role in view_roles if role in by_role)), from_srgb)
