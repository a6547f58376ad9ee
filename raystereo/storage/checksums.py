"""Batched file metadata and SHA-256 digests. The digests of a large or remote dataset are cached between runs."""

import hashlib
import io
import os
import stat
import time
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from raystereo.errors import DataError
from raystereo.storage.cache import get_cache_directory
from raystereo.storage.files import read_json, write_json
from raystereo.storage.paths import RemotePath, StoragePath

# Digests of more recent files are not cached: a second write within the file system's timestamp resolution leaves
# the metadata unchanged, and clocks are skewed.
MIN_CACHED_FILE_AGE_S = 60.0
MIN_CACHED_DATASET_BYTES = 100_000_000

_READ_BUFFER_BYTES = 2**23


class FileStat(NamedTuple):
    size: int
    changed_ns: int  # local ctime or remote mtime: unlike a local mtime, copy tools cannot preserve it
    modified_ns: int = 0
    inode: int = 0


def _stat_remote_directory(directory: RemotePath) -> dict[RemotePath, FileStat]:
    listing = directory.list_file_info(recursive=False)
    return {path: FileStat(info.size, info.mtime_ns) for path, info in listing.items() if info.is_file}


def stat_files(paths: Collection[StoragePath]) -> dict[StoragePath, FileStat]:
    """Return the metadata of those `paths` that are regular files. Each remote directory is listed once."""
    file_stats: dict[StoragePath, FileStat] = {}
    for path in paths:
        if isinstance(path, Path):
            with suppress(OSError, ValueError):
                stat_result = path.stat()
                if stat.S_ISREG(stat_result.st_mode):
                    file_stats[path] = FileStat(
                        stat_result.st_size, stat_result.st_ctime_ns, stat_result.st_mtime_ns, stat_result.st_ino
                    )
    with ThreadPoolExecutor() as pool:
        for listing in pool.map(
            _stat_remote_directory, {path.parent for path in paths if isinstance(path, RemotePath)}
        ):
            file_stats.update(listing.items())
    return {path: file_stats[path] for path in paths if path in file_stats}


def hash_file(path: StoragePath) -> str:
    try:
        # `file_digest` reads 256 KiB at a time, and every unbuffered read of a remote file is one request.
        with io.BufferedReader(cast(io.RawIOBase, path.open("rb")), _READ_BUFFER_BYTES) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error}") from error


def _get_digest_cache_path(source: StoragePath, file_stats: Mapping[StoragePath, FileStat]) -> Path | None:
    is_expensive = any(isinstance(path, RemotePath) for path in file_stats) or (
        sum(file_stat.size for file_stat in file_stats.values()) >= MIN_CACHED_DATASET_BYTES
    )
    # On Windows, ctime is the creation time, so no timestamp reliably detects a change.
    if not is_expensive or os.name == "nt":
        return None
    name = hashlib.sha256(os.fsencode(str(source))).hexdigest()[:16]
    return get_cache_directory() / "digests" / f"{name}.json"


def hash_files(source: StoragePath, file_stats: Mapping[StoragePath, FileStat]) -> dict[StoragePath, str]:
    """Return the digests of the dataset at `source`. A cached digest is used only if path and `FileStat` match."""
    cutoff_ns = time.time_ns() - MIN_CACHED_FILE_AGE_S * 1e9
    cache_path = _get_digest_cache_path(source, file_stats)
    keys = {path: f"{tuple(file_stat)} {path}" for path, file_stat in file_stats.items()}
    cached_digests: dict[str, Any] = {}
    # The cache is an optimization, so a missing, corrupt or read-only cache file is not an error.
    with suppress(OSError, DataError):
        cached_digests = read_json(cache_path) if cache_path else {}
    digests = {path: cached_digests[key] for path, key in keys.items() if key in cached_digests}
    uncached_paths = [path for path in file_stats if path not in digests]
    with ThreadPoolExecutor() as pool:
        digests.update(zip(uncached_paths, pool.map(hash_file, uncached_paths), strict=True))
    if cache_path and uncached_paths:
        with suppress(OSError):
            write_json(
                cache_path,
                {key: digests[path] for path, key in keys.items() if file_stats[path].changed_ns < cutoff_ns},
            )
    return digests
