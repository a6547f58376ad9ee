"""The layout interface. A layout assigns a directory's files to scenes and roles by path, and decodes no image."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from raystereo.errors import DataError
from raystereo.storage.paths import StoragePath, get_relative_name, resolve_path

_TEST_SPLIT = re.compile(r"(^|[/_])(test(ing|[QHF])?|nogt)/", re.IGNORECASE)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def list_visible_files(directory: StoragePath) -> list[str]:
    """List all files recursively, relative to `directory`, except hidden ones such as `.DS_Store` and `._*`."""
    if not isinstance(directory, Path):
        remote_names = (
            get_relative_name(path, directory)
            for path, info in directory.list_file_info(recursive=True).items()
            if info.is_file
        )
        return sorted(name for name in remote_names if not any(map(_is_hidden, name.split("/"))))
    names = []
    # By directory: the real paths of the directories traversed to reach it, and their ancestors. A link to one of
    # them is a cycle.
    ancestors_by_directory: dict[Path, set[Path]] = {}
    for parent, subdirectories, files in os.walk(directory, followlinks=True):
        real_parent = Path(os.path.realpath(parent))
        ancestors = ancestors_by_directory.pop(Path(parent), set()) | {real_parent, *real_parent.parents}
        subdirectories[:] = [
            name
            for name in subdirectories
            if not _is_hidden(name) and Path(os.path.realpath(real_parent / name)) not in ancestors
        ]
        ancestors_by_directory |= {Path(parent, name): ancestors for name in subdirectories}
        prefix = get_relative_name(Path(parent), directory)
        names += [f"{prefix}/{name}" if prefix else name for name in files if not _is_hidden(name)]
    return sorted(names)


class DirectoryListing:
    """A case-insensitive index of the files in `directory` by relative path. The directory is traversed once."""

    def __init__(self, directory: StoragePath) -> None:
        self.directory, self.names = directory, list_visible_files(directory)
        self._unclaimed_names = self.names
        self._name_by_lowercase = {name.lower(): name for name in self.names}

    def match_files(self, pattern: str) -> list[re.Match[str]]:
        """Match `pattern` against the full relative path of each unclaimed file, without claiming any."""
        return list(filter(None, map(re.compile(pattern, re.IGNORECASE).fullmatch, self._unclaimed_names)))

    def claim_files(self, pattern: str) -> Iterator[tuple[re.Match[str], StoragePath]]:
        """Return the files that match `pattern` and hide them from later layouts.

        Layouts share file names: both Booster and Middlebury have an `im0.png`.
        """
        matches = self.match_files(pattern)
        claimed_names = {match.string for match in matches}
        self._unclaimed_names = [name for name in self._unclaimed_names if name not in claimed_names]
        return ((match, self.directory / match.string) for match in matches)

    def find_first(self, *names: str) -> StoragePath | None:
        """Return the first of the relative paths `names` that exists."""
        existing_name = next(filter(None, (self._name_by_lowercase.get(name.lower()) for name in names)), None)
        return None if existing_name is None else self.directory / existing_name

    def find_nearest(self, file_name: str, start_path: str) -> StoragePath | None:
        """Search for `file_name` in the parent directory of `start_path`, then in each of its ancestors."""
        parents = start_path.split("/")[:-1]
        return self.find_first(*("/".join([*parents[:depth], file_name]) for depth in range(len(parents), -1, -1)))


@dataclass
class DiscoveredScene:
    """A scene found by a layout, before validation. Required files may be missing."""

    name: str
    capture: str | None = None  # None: derived from the `capture` key of rig.json
    files: dict[str, StoragePath] = field(default_factory=dict)  # by role
    settings: dict[str, Any] = field(default_factory=dict)  # RigConfig fields that the layout overrides
    fallback_calibration: StoragePath | None = None  # used for depth labels if rig.json gives no geometry
    extra_required_roles: tuple[str, ...] = ()  # in addition to two views and a label
    labels_withheld: bool = False  # ground truth is not published, so a missing label is not an error
    has_known_unit: bool = False  # the layout defines the disparity unit
    origin: str | None = None  # named in error messages instead of the dataset directory

    def add_file(self, role: str, path: StoragePath | None) -> None:
        if path is not None and (existing_path := self.files.setdefault(role, path)) != path:
            raise DataError(f"{existing_path} and {path.name} are both the {role} file of one scene; remove one")


def drop_linked_copies(scenes: list[DiscoveredScene]) -> list[DiscoveredScene]:
    """Keep one of the scenes that are the same files reached through directory links: the one with fewest links."""
    resolve = cache(lambda directory: directory.resolve() if isinstance(directory, Path) else directory)

    def count_linked_files(scene: DiscoveredScene) -> int:
        return sum(resolve(path.parent) != path.parent for path in scene.files.values())

    scene_by_files: dict[frozenset[Any], DiscoveredScene] = {}
    for scene in sorted(scenes, key=lambda scene: (count_linked_files(scene), scene.name.count("/"))):
        real_files = frozenset((role, resolve(path.parent), path.name) for role, path in scene.files.items())
        scene_by_files.setdefault(real_files, scene)
    return list(scene_by_files.values())


class Layout(NamedTuple):
    description: str
    find_scenes: Callable[[DirectoryListing], list[DiscoveredScene]]
    describe_missing_file: Callable[[str, str], str]  # (scene_name, role) -> expected file name, for error messages


def is_in_test_split(relative_path: str) -> bool:
    return bool(_TEST_SPLIT.search(relative_path))


def resolve_user_path(directory: StoragePath, path_text: str) -> StoragePath:
    """Resolve a path read from a file in `directory`. Accepts URIs, `~/` and Windows separators."""
    name = path_text.strip().replace("\\", "/")
    return resolve_path(name) if "://" in name or name.startswith("~/") else directory / name
