"""Atomic writes, JSON input and output, and checks of format version and disk space."""

import hashlib
import json
import math
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raystereo.errors import DataError, require
from raystereo.storage.paths import RemotePath, StoragePath, check_write_guards

_TEMPORARY_FILE_PATTERN = re.compile(r"\.[0-9a-f]{8}\..+")


@contextmanager
def atomic_write(path: StoragePath) -> Iterator[Path]:
    """Yield a temporary local path that atomically replaces `path` if the block exits without an exception."""
    if isinstance(path, RemotePath):
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory, path.name)
            path.upload_file(Path(directory, path.name))
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        check_write_guards(path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_temporary_files(directory: Path) -> None:
    """Delete files left under `directory` by killed `atomic_write` calls. No writer may be active there."""
    for path in directory.rglob(".*"):
        if _TEMPORARY_FILE_PATTERN.fullmatch(path.name) and path.is_file():
            path.unlink(missing_ok=True)


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def get_free_bytes(directory: StoragePath) -> float:
    if isinstance(directory, RemotePath):
        return math.inf
    return shutil.disk_usage(next(path for path in (directory, *directory.absolute().parents) if path.exists())).free


def check_disk_space(directory: StoragePath, required_bytes: int) -> None:
    free_bytes = get_free_bytes(directory)
    require(
        required_bytes < free_bytes,
        f"the scenes need about {required_bytes / 1e9:.1f} GB, and {directory} has {free_bytes / 1e9:.1f} GB free",
    )


def read_file_bytes(path: StoragePath) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise DataError(f"{path} does not exist") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error}") from error


def write_json(path: StoragePath, content: dict[str, Any]) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=1), encoding="utf-8")


def _parse_json(path: StoragePath, text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        # A remote read requests the object's size, then that many bytes. If the object is rewritten between the two
        # requests, the content is corrupt, so retry until two reads agree.
        if (reread := path.read_bytes()) != text:
            return _parse_json(path, reread)
        raise DataError(f"{path} is not valid JSON: {error}") from error


def read_json(path: StoragePath) -> dict[str, Any]:
    content = _parse_json(path, path.read_bytes())
    if not isinstance(content, dict):
        raise DataError(f"{path} must hold one JSON object")
    return content


def require_version(path: StoragePath, version: object, supported_version: int) -> None:
    """Raise `DataError` unless `version` is from 1 to `supported_version`."""
    if version not in range(1, supported_version + 1):
        raise DataError(
            f"{path} has format version {version}, and this raystereo reads up to version {supported_version}. "
            "Upgrade raystereo."
        )
