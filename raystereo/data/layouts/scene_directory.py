"""The native layout: files named NAME_ROLE.SUFFIX, with an optional rig.json in their directory or an ancestor."""

import re
from collections.abc import Iterator
from pathlib import Path

from raystereo.data.layouts.base import DirectoryListing, DiscoveredScene, Layout
from raystereo.data.reader import images, roles
from raystereo.scene import ANALYZER_ANGLES, POLARIZED, Scene
from raystereo.storage.paths import StoragePath

_NAME_PATTERN = r"(?P<name>(?:.*/)?[^/]+?)"
_SUFFIX_PATTERN = f"(?:{'|'.join(map(re.escape, images.SUFFIXES))})"
_ROLES = (*roles.VIEWS[POLARIZED], *roles.SIDES, *roles.SURFACE, *roles.LABELS)


def _claim_scene_files(listing: DirectoryListing) -> Iterator[tuple[str, str, StoragePath]]:
    """Yield (scene name, role, path) for each file."""
    for match, path in listing.claim_files(f"{_NAME_PATTERN}_(?P<role>{'|'.join(_ROLES)}){_SUFFIX_PATTERN}"):
        yield match["name"], match["role"].lower(), path
    angle_pattern = rf"{_NAME_PATTERN}_(?P<side>left|right)_(?P<number>\d+)(?:deg|°)?{_SUFFIX_PATTERN}"
    numbered_files = list(listing.claim_files(angle_pattern))
    # If any number is not an analyzer angle (left_44), all numbers of that name (left_45 too) are frame indices.
    video_names = {match["name"] for match, _ in numbered_files if int(match["number"]) not in ANALYZER_ANGLES}
    angle_set_names = {match["name"] for match, _ in numbered_files if int(match["number"])} - video_names
    for match, path in numbered_files:
        if match["name"] in angle_set_names:
            yield match["name"], f"{match['side'].lower()}_{int(match['number'])}", path


def find_scenes(listing: DirectoryListing) -> list[DiscoveredScene]:
    scenes: dict[str, DiscoveredScene] = {}
    for name, role, path in _claim_scene_files(listing):
        scenes.setdefault(name, DiscoveredScene(name)).add_file(role, path)
    for name, scene in scenes.items():
        if "depth" in scene.files and "disparity" not in scene.files:
            scene.fallback_calibration = listing.find_nearest("calib.txt", name)
    return list(scenes.values())


def _describe_missing_file(scene_name: str, role: str) -> str:
    return f"{scene_name}_disparity.* or {scene_name}_depth.*" if role == "disparity" else f"{scene_name}_{role}.*"


def write_scene(directory: Path, scene: Scene) -> None:
    arrays = {"disparity": scene.disparity} | {role: getattr(scene, field) for role, field in roles.LABELS.items()}
    for light, views in scene.views.items():
        arrays.update(zip(roles.VIEWS[light], views, strict=False))
    for role, array in arrays.items():
        if array is not None:
            images.write_image(directory / f"{scene.name}_{role}.exr", array)


LAYOUT = Layout("a scene directory (NAME_left_parallel.* or NAME_left.*)", find_scenes, _describe_missing_file)
