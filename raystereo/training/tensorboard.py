"""Writes a run's curves, example images and hyperparameters as a TensorBoard event file."""

import struct
import time
from collections.abc import Mapping
from typing import Any

from raystereo.storage.paths import StoragePath

EVENTS_FILE = "events.out.tfevents.0"

_RECORD_OVERHEAD_BYTES = 16  # a TFRecord has an 8-byte length and two 4-byte checksums


def _drop_partial_record(content: bytes) -> bytes:
    """A killed run can leave a truncated record, which would hide all records after it."""
    end = 0
    while (next_end := end + _RECORD_OVERHEAD_BYTES + int.from_bytes(content[end : end + 8], "little")) <= len(content):
        end = next_end
    return content[:end]


class EventWriter:
    """Buffers events in memory, because object storage does not support appending."""

    def __init__(self, path: StoragePath, completed_steps: int) -> None:
        self._path = path
        self._content = bytearray(_drop_partial_record(path.read_bytes()) if path.is_file() else b"")
        self._flushed_size = len(self._content)
        if not self._content:
            self._add_event(file_version="brain.Event:2")
        # On this event, TensorBoard discards the later steps of an interrupted run, which are now repeated.
        self._add_event(step=completed_steps + 1, session_log={"status": "START"})

    def _add_event(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event  # slow to import, and only rank 0 needs it
        from tensorboardX.record_writer import masked_crc32c

        event = Event(wall_time=time.time(), **fields).SerializeToString()
        for part in (struct.pack("<Q", len(event)), event):
            self._content += part + struct.pack("<I", masked_crc32c(part))

    def add_hyperparameters(self, values: Mapping[str, Any], metric: str) -> None:
        from tensorboardX.summary import hparams

        scalars = {name: value for name, value in values.items() if isinstance(value, str | int | float)}
        for summary in hparams(scalars, {metric: None}):
            self._add_event(summary=summary)

    def add_scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        entries = [{"tag": tag, "simple_value": value} for tag, value in values.items() if value is not None]
        self._add_event(step=step, summary={"value": entries})

    def add_images(self, step: int, png_images: Mapping[str, bytes]) -> None:
        entries = [{"tag": tag, "image": {"encoded_image_string": png}} for tag, png in png_images.items()]
        self._add_event(step=step, summary={"value": entries})

    def flush(self) -> None:
        """TensorBoard keeps the file open and continues from its last offset, so it is overwritten in place."""
        if len(self._content) > self._flushed_size:
            self._path.write_bytes(bytes(self._content))
            self._flushed_size = len(self._content)
