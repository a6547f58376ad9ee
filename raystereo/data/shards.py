"""Shards: uncompressed Arrow IPC files with one record batch per scene, read by memory mapping."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raystereo.errors import DataError
from raystereo.scene import LIGHTS, Array, Scene, Views
from raystereo.storage.files import atomic_write, require_version
from raystereo.storage.paths import StoragePath

FORMAT_VERSION = 1
SCENES_PER_SHARD = 50
_READ_AHEAD_BYTES = 2**17  # Linux truncates a request to the device's read-ahead size; this is its default

# The keys are both stored column names and `Scene` field names.
_LABEL_DTYPES = {
    "disparity": np.float32,
    "glass": np.bool_,
    "see_through": np.float32,
    "occluded": np.bool_,
    "kind": np.uint8,
    "incidence": np.uint8,
    "scored": np.bool_,
}
_VIEW_NAMES = ("left", "right", "left_cross", "right_parallel")  # stored column names, in the order of Views
_VIEW_COLUMNS = {light: [f"{light}.{view}" for view in _VIEW_NAMES] for light in LIGHTS}
_SCHEMA = pa.schema(
    [
        ("name", pa.string()),
        ("height", pa.int32()),
        ("width", pa.int32()),
        *((name, pa.large_binary()) for name in (*_LABEL_DTYPES, *_VIEW_COLUMNS[LIGHTS[0]], *_VIEW_COLUMNS[LIGHTS[1]])),
        ("doffs", pa.float64()),  # absent in shards of release 0.3
    ],
    metadata={"raystereo.shard": str(FORMAT_VERSION)},
)


def write_shard(path: StoragePath, scenes: Iterable[Scene]) -> None:
    """Write `scenes` with only one in memory at a time. Views are stored as float16."""
    with atomic_write(path) as temporary_path, pa.ipc.new_file(str(temporary_path), _SCHEMA) as writer:
        for scene in scenes:
            height, width = scene.disparity.shape
            row: dict[str, Any] = {"name": scene.name, "height": height, "width": width, "doffs": scene.doffs}
            for name, dtype in _LABEL_DTYPES.items():
                row[name] = _to_bytes(getattr(scene, name), dtype)
            for light, views in scene.views.items():
                row.update(zip(_VIEW_COLUMNS[light], (_to_bytes(view, np.float16) for view in views), strict=True))
            writer.write_batch(pa.RecordBatch.from_pylist([row], _SCHEMA))


def _to_bytes(array: Array | None, dtype: type) -> bytes | None:
    return None if array is None else array.astype(dtype, copy=False).tobytes()


@contextmanager
def _map_shard(path: Path) -> Iterator[tuple[Any, int]]:
    """Yield a reader of record batches and the base address of the mapping.

    The file is mapped again for each scene: in a long-lived mapping, every page read would count as resident memory.
    """
    try:
        with pa.memory_map(str(path)) as file:
            buffer = file.read_buffer()
            reader = pa.ipc.open_file(buffer)
            require_version(path, int(reader.schema.metadata[b"raystereo.shard"]), FORMAT_VERSION)
            yield reader, buffer.address
    except (pa.ArrowInvalid, OSError) as error:
        raise DataError(f"{path} is damaged ({error}). Delete its directory to regenerate it.") from error


def _map_record_batch(path: Path, row: int) -> tuple[Any, int]:
    with _map_shard(path) as (reader, base_address):
        return reader.get_batch(row), base_address


def count_scenes(path: Path) -> int:
    with _map_shard(path) as (reader, _):
        return reader.num_record_batches


def read_scene(path: Path, row: int) -> Scene:
    """Return scene `row`. Its arrays are read-only views of the memory-mapped file."""
    batch, _ = _map_record_batch(path, row)
    size = batch["height"][0].as_py(), batch["width"][0].as_py()

    def read_array(column: str, dtype: type, *channels: int) -> Any:
        if batch[column].null_count:
            return None
        # The column's buffers point into the mapped file, whereas extracting a scalar would copy.
        _, offsets, content = batch[column].buffers()
        length = np.frombuffer(offsets, np.int64, 2)[1]
        return np.frombuffer(memoryview(content)[:length], dtype).reshape(*size, *channels)

    views = {
        light: Views(*(read_array(column, np.float16, -1) for column in columns))
        for light, columns in _VIEW_COLUMNS.items()
    }
    return Scene(
        name=batch["name"][0].as_py(),
        views={light: light_views for light, light_views in views.items() if light_views.left is not None},
        doffs=batch["doffs"][0].as_py() if "doffs" in batch.schema.names else 0.0,
        **{name: read_array(name, dtype) for name, dtype in _LABEL_DTYPES.items()},
    )


def _prefetch_row(path: Path, row: int, light: str) -> None:
    """Ask the kernel to asynchronously load the columns that training reads into the page cache."""
    if not hasattr(os, "posix_fadvise"):
        return
    batch, base_address = _map_record_batch(path, row)
    with path.open("rb") as file:
        for column in ("disparity", "glass", *_VIEW_COLUMNS[light]):
            if not batch[column].null_count:
                content = batch[column].buffers()[2]
                start = content.address - base_address
                for offset in range(start, start + content.size, _READ_AHEAD_BYTES):
                    os.posix_fadvise(file.fileno(), offset, _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)


class ShardedScenes(Sequence[Scene]):
    """The scenes `indices` of a data source. Scene i is stored in `shards[i // SCENES_PER_SHARD]`."""

    def __init__(self, shards: dict[int, Path], indices: Sequence[int]) -> None:
        self.shards = shards
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return ShardedScenes(self.shards, self.indices[index]) if isinstance(index, slice) else self.read_scene(index)

    def read_scene(self, index: int) -> Scene:
        shard_index, row = divmod(self.indices[index], SCENES_PER_SHARD)
        return read_scene(self.shards[shard_index], row)

    def prefetch_scene(self, index: int, light: str) -> None:
        shard_index, row = divmod(self.indices[index], SCENES_PER_SHARD)
        _prefetch_row(self.shards[shard_index], row, light)
