"""Builds a `Dataset` from discovered scenes, and checks that no file is missing and all scenes have one rig kind."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from raystereo.data.dataset import Dataset, DatasetEntry
from raystereo.data.layouts.base import DirectoryListing, DiscoveredScene, Layout, resolve_user_path
from raystereo.data.reader import images, roles, views
from raystereo.data.rig_config import FILE_NAME, RigConfig, find_rig_config, read_rig_config
from raystereo.errors import DataError
from raystereo.scene import DUAL, LIGHTS, POLARIZED, Rig
from raystereo.storage.paths import StoragePath, get_relative_name

# Bounds the time to list a large dataset. The other scenes' headers are checked when they are decoded.
_MAX_SIZE_CHECKED_SCENES = 500


def _get_angle_roles(parallel_deg: int) -> dict[str, str]:
    """Map each polarized view role to the angle role that provides it, e.g. `left_cross` to `left_90`."""
    angles = {"parallel": parallel_deg, "cross": (parallel_deg + 90) % 180}
    return {f"{side}_{analyzer}": f"{side}_{angle}" for side in roles.SIDES for analyzer, angle in angles.items()}


def _get_required_roles(scene: DiscoveredScene, present_roles: set[str], require_labels: bool) -> set[str]:
    polarized_roles = present_roles.intersection((*roles.VIEWS[POLARIZED], *roles.ANGLE_VIEWS))
    required = {*(roles.PARALLEL_CROSS if polarized_roles else roles.SIDES), *scene.extra_required_roles}
    for role_pair in (roles.SIDES, roles.CROSS_PARALLEL) if require_labels else ():
        required.update(role_pair if present_roles.intersection(role_pair) else ())
    return required | ({"disparity"} if require_labels and "depth" not in present_roles else set())


def _resolve_files(
    directory: StoragePath, layout: Layout, scene: DiscoveredScene, rig_config: RigConfig, require_labels: bool
) -> dict[str, StoragePath]:
    """Return the files to read, by role, with angle images mapped to polarized views. Raise if one is missing."""
    is_angle_set = scene.files.keys() & roles.ANGLE_VIEWS and not scene.files.keys() & roles.VIEWS[POLARIZED]
    angle_roles = _get_angle_roles(rig_config.parallel_deg) if is_angle_set else {}
    files = scene.files | {role: scene.files[angle] for role, angle in angle_roles.items() if angle in scene.files}
    if missing_roles := _get_required_roles(scene, set(files), require_labels) - files.keys():
        missing_files = [
            layout.describe_missing_file(scene.name, angle_roles.get(role, role))
            for role in sorted(missing_roles, key=lambda role: (role == "disparity", role))
        ]
        existing_file = next(iter(scene.files.values()))
        existing_name = existing_file.name if scene.origin else get_relative_name(existing_file, directory)
        raise DataError(f"{scene.origin or directory} has {existing_name} but no {' and no '.join(missing_files)}")
    unused_roles = {*roles.ANGLE_VIEWS, *(["depth"] if "disparity" in files else [])}
    for role_pair in (roles.SIDES, roles.CROSS_PARALLEL):
        unused_roles.update(() if files.keys() >= set(role_pair) else role_pair)
    return {role: path for role, path in files.items() if role not in unused_roles}


def _get_calibration_files(scene: DiscoveredScene, rig_config: RigConfig) -> dict[str, StoragePath]:
    """Return the calibration files, by role, for a scene that has depth labels and no `calibration` file."""
    if rig_config.focal_px or rig_config.baseline_m:
        return {}
    paths = [resolve_user_path(scene.files["rig"].parent, name) for name in rig_config.calibration]
    if not paths and scene.fallback_calibration:
        paths = [scene.fallback_calibration]
    return {f"calibration_{index + 1}" if index else "calibration": path for index, path in enumerate(paths)}


def _get_capture(scene: DiscoveredScene, rig_config: RigConfig) -> str:
    if scene.capture is not None:
        return scene.capture
    if rig_config.capture == "folder":
        return scene.name.rpartition("/")[0] + "/"
    return re.sub(r"\d+(?=[^\d/]*$)", "#", scene.name) if rig_config.capture == "prefix" else scene.name


def add_rig_configs(scenes: list[DiscoveredScene], listing: DirectoryListing | None = None) -> None:
    """Give each scene that has no rig.json the nearest one beside or above its left view.

    `listing` contains the scenes' files, and saves one request per directory.
    """
    find_cached_config = cache(find_rig_config)
    for scene in scenes:
        if "rig" not in scene.files:
            view = next(scene.files[role] for role in (*roles.ALL_VIEWS, *scene.files) if role in scene.files)
            listed = listing and listing.find_nearest(FILE_NAME, get_relative_name(view, listing.directory))
            scene.add_file("rig", listed or find_cached_config(listing.directory if listing else view.parent))


def build_entries(
    directory: StoragePath, layout: Layout, scenes: list[DiscoveredScene], require_labels: bool
) -> Iterator[tuple[DatasetEntry, RigConfig]]:
    """Yield each scene's entry and effective rig config, sorted by scene name.

    An oversized image is rejected here, so that a caller can fail before it imports PyTorch.
    """
    size_check_stride = math.ceil(len(scenes) / _MAX_SIZE_CHECKED_SCENES)
    read_cached_config, is_file = cache(read_rig_config), cache(lambda path: path.is_file())
    for index, scene in enumerate(sorted(scenes, key=lambda scene: scene.name)):
        settings = dict(scene.settings)
        rig_config = replace(read_cached_config(scene.files.get("rig")), **settings)
        files = _resolve_files(directory, layout, scene, rig_config, require_labels)
        for role, path in files.items() if index % size_check_stride == 0 else ():
            if role != "rig" and not roles.is_calibration(role):
                images.require_size_limit(path)
        if rig_config.rig is None and "left_cross" in files and "left_cross" not in scene.files:
            settings["rig"] = DUAL  # angle images come from cameras that record both analyzers
        if "depth" in files and "calibration" not in files:
            for role, path in _get_calibration_files(scene, rig_config).items():
                if not is_file(path):
                    raise DataError(f"{scene.files['rig']} names the calibration {path}, which is not a file")
                files[role] = path
        capture, is_independent = _get_capture(scene, rig_config), rig_config.capture == "scene"
        entry = DatasetEntry(scene.name, files, capture, settings, scene.has_known_unit, is_independent)
        yield entry, replace(rig_config, **settings)


def _validate_rig_kind(entry: DatasetEntry, rig_config: RigConfig) -> str:
    """Return the entry's rig kind. Raise if the configured kind does not match its files."""
    kind = views.get_rig_kind(entry.files, rig_config)
    if kind not in views.get_compatible_rig_kinds(entry.files, rig_config):
        origin = "The CSV list" if "rig" in entry.settings else entry.files["rig"]
        file_type = "mosaics" if views.is_mosaic(entry.files, rig_config) else "views"
        role_names = ", ".join(role for role in (*roles.ALL_VIEWS, *roles.POLARIZATION_MAPS) if role in entry.files)
        raise DataError(f"{origin} says that the rig is {kind}, but {entry.name} has the {file_type} {role_names}")
    return kind


def build_dataset(
    source: StoragePath, directory: StoragePath, layout: Layout, scenes: list[DiscoveredScene]
) -> Dataset:
    kept_scenes = [scene for scene in scenes if not scene.labels_withheld or scene.files.keys() & roles.SURFACE]
    if not kept_scenes:
        raise DataError(
            f"{source} contains only a test split, whose ground truth is not published. "
            "Pass the training split, or use `raystereo predict`, which needs no labels."
        )
    entries, rig_configs = zip(*build_entries(directory, layout, kept_scenes, require_labels=True), strict=True)
    name_by_kind = {
        _validate_rig_kind(entry, config): entry.name for entry, config in zip(entries, rig_configs, strict=True)
    }
    if len(name_by_kind) > 1:
        examples = ", ".join(f"{name} is {kind}" for kind, name in name_by_kind.items())
        raise DataError(f"{source} mixes rigs: {examples}")
    geometries = {(config.focal_px, config.baseline_m) for config in rig_configs}
    rig = Rig(next(iter(name_by_kind)), *(geometries.pop() if len(geometries) == 1 else ()))
    light_sets = {views.get_lights(entry.files, config) for entry, config in zip(entries, rig_configs, strict=True)}
    common_lights = tuple(light for light in LIGHTS if all(light in lights for lights in light_sets))
    return Dataset(source, directory, rig, common_lights, entries, len(scenes) - len(kept_scenes))
