"""Blocks of simulated or dataset scenes. A block is identified by its content and can be sent to any worker."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from raystereo.data.dataset import Dataset, DatasetEntry
from raystereo.data.reader import roles, views
from raystereo.data.rig_config import COLOUR_SENSOR
from raystereo.errors import DataError
from raystereo.scene import DUAL, Array, Scene
from raystereo.simulator import REVISION as SIMULATOR_REVISION
from raystereo.simulator.settings import RigSettings, parse_size
from raystereo.storage.checksums import hash_files, stat_files

# Increment whenever the same files are read differently: it is part of the job keys.
REVISION = 3

_MAX_FLOAT16_MAGNITUDE = 60000
_LABEL_BYTES_PER_PIXEL = dict.fromkeys(roles.LABELS, 1) | {
    "disparity": 4,
    "depth": 4,
    "see_through": 4,
    "visibility": 2,
}


class Block(Protocol):
    """The scenes of one shard."""

    def build_spec(self) -> dict[str, Any]:
        """Return what determines the scenes. It is hashed into job keys, so its keys must not change."""

    def iterate_scenes(self) -> Iterator[Scene]: ...

    def estimate_bytes(self) -> int:
        """Estimate the size of the shard, for the disk space check."""


@dataclass(frozen=True)
class SimulatedBlock:
    rig: RigSettings | None  # None for opaque scenes
    size: str
    stream: str
    indices: range

    def build_spec(self) -> dict[str, Any]:
        return {
            "simulator": SIMULATOR_REVISION,
            "rig": asdict(self.rig) if self.rig else None,
            "size": self.size,
            "stream": self.stream,
            "numbers": [self.indices.start, self.indices.stop],
        }

    def iterate_scenes(self) -> Iterator[Scene]:
        # Imported here, because Numba is slow to import and a trial never renders.
        from raystereo.simulator.scenes import render_glass_scene, render_opaque_scene

        for index in self.indices:
            yield (
                render_glass_scene(self.rig, self.stream, index)
                if self.rig
                else render_opaque_scene(self.size, self.stream, index)
            )

    def estimate_bytes(self) -> int:
        width, height = parse_size("size", self.size)
        view_count = 2 if self.rig is None else 8 if self.rig.kind == DUAL else 4
        channels = 3 if self.rig is None or self.rig.colour else 1
        return len(self.indices) * width * height * (2 * view_count * channels + (12 if self.rig else 7))


@dataclass(frozen=True)
class DatasetBlock:
    entries: tuple[DatasetEntry, ...]
    digests: tuple[dict[str, str], ...]  # the hashes of each entry's files, by role
    left_file_sizes: tuple[int, ...]  # the file size of each entry's left view

    def build_spec(self) -> dict[str, Any]:
        return {
            "readers": REVISION,
            "names": [entry.name for entry in self.entries],
            "files": self.digests,
            "settings": [entry.settings for entry in self.entries],
        }

    def iterate_scenes(self) -> Iterator[Scene]:
        return map(_normalize_brightness, map(DatasetEntry.read, self.entries, self.digests))

    def estimate_bytes(self) -> int:
        return self._estimated_bytes

    def select_range(self, indices: range) -> "DatasetBlock":
        span = slice(indices.start, indices.stop)
        return DatasetBlock(self.entries[span], self.digests[span], self.left_file_sizes[span])

    @cached_property
    def _estimated_bytes(self) -> int:
        """Measure the scenes with the smallest and the largest left view file, and interpolate the others.

        File size alone is a poor predictor, because compression ratios vary a hundredfold. The result is exact if
        all scenes have the same resolution.
        """
        file_sizes = self.left_file_sizes
        extremes = sorted({int(np.argmin(file_sizes)), int(np.argmax(file_sizes))}, key=file_sizes.__getitem__)
        stored_sizes = [_compute_stored_bytes(self.entries[index]) for index in extremes]
        return int(np.interp(file_sizes, [file_sizes[index] for index in extremes], stored_sizes).sum())


def _compute_stored_bytes(entry: DatasetEntry) -> int:
    scene_files = entry.open_files()
    view = scene_files.read_pixels(roles.get_left_role(entry.files))
    height, width, channels = view.shape
    if views.is_mosaic(entry.files, scene_files.rig_config):
        channels = 3 if scene_files.rig_config.sensor == COLOUR_SENSOR else 1
        if "calibration" not in entry.files:
            height, width, _ = scene_files.read_pixels(roles.get_surface_role(entry.files)).shape
    is_dual = views.get_rig_kind(entry.files, scene_files.rig_config) == DUAL
    view_count = len(views.get_lights(entry.files, scene_files.rig_config)) * (4 if is_dual else 2)
    label_bytes = sum(size for role, size in _LABEL_BYTES_PER_PIXEL.items() if role in entry.files)
    return height * width * (2 * channels * view_count + label_bytes)


def build_dataset_block(dataset: Dataset) -> DatasetBlock:
    """Hash the files of `dataset`, and return it as one block. `select_range` gives the block of each shard."""
    paths = {path for entry in dataset.entries for path in entry.files.values()}
    file_stats = stat_files(paths)
    if missing := paths - file_stats.keys():
        raise DataError(f"{min(map(str, missing))} is listed in its directory but is not a file; is it a broken link?")
    digests = hash_files(dataset.source, file_stats)
    return DatasetBlock(
        dataset.entries,
        tuple({role: digests[path] for role, path in entry.files.items()} for entry in dataset.entries),
        tuple(file_stats[entry.files[roles.get_left_role(entry.files)]].size for entry in dataset.entries),
    )


def _normalize_brightness(scene: Scene) -> Scene:
    """Scale all views by the same power of two, so that radiance in any unit fits in float16."""
    _, exponent = np.frexp(np.mean(scene.views[scene.main_light].left, dtype=np.float64))

    def scale_view(view: Array) -> Array:
        return np.ldexp(view, -exponent).clip(-_MAX_FLOAT16_MAGNITUDE, _MAX_FLOAT16_MAGNITUDE)

    return replace(scene, views={light: light_views.map(scale_view) for light, light_views in scene.views.items()})
