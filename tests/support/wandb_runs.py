"""Reads offline W&B runs, for which the client has no API. A `.wandb` file is a LevelDB log of protobuf records."""

import json
import struct
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record

_HEADER_BYTES, _BLOCK_BYTES = 7, 32768  # the file and each chunk have a header
_FULL_CHUNK, _LAST_CHUNK = 1, 4


def _iterate_records(content):
    offset, payload = _HEADER_BYTES, b""
    while offset + _HEADER_BYTES <= len(content):
        _, length, chunk_type = struct.unpack_from("<IHB", content, offset)
        offset += _HEADER_BYTES + length
        payload += content[offset - length : offset]
        if chunk_type in (_FULL_CHUNK, _LAST_CHUNK):
            yield Record.FromString(payload)
            payload = b""
        if (padding := -offset % _BLOCK_BYTES) < _HEADER_BYTES:
            offset += padding


def _parse_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def read_offline_run(path):
    records = list(_iterate_records(path.read_bytes()))
    run = next(record.run for record in records if record.HasField("run"))
    return SimpleNamespace(
        name=run.display_name,
        project=run.project,
        group=run.run_group,
        config=_parse_items(run.config.update),
        history=[_parse_items(record.history.item) for record in records if record.HasField("history")],
    )
