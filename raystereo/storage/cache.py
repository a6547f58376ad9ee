"""The node-local disk cache for remote files."""

import os
import re
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from raystereo.errors import require
from raystereo.storage.files import atomic_write, hash_json, read_json, remove_temporary_files, write_json
from raystereo.storage.paths import RemotePath, StoragePath

_MAX_CONCURRENT_DOWNLOADS = 8
_CACHE_TTL_S = 14 * 24 * 3600  # since the last use
_DEFAULT_CACHE_GB = "50"

_Key = TypeVar("_Key")


def get_cache_directory() -> Path:
    return Path(os.environ.get("RAYSTEREO_CACHE") or user_cache_path("raystereo")).expanduser()


def get_machine_id() -> str:
    """Return an id that is equal for all processes that share the cache directory, and therefore its file locks."""
    return hash_json([socket.gethostname(), str(get_cache_directory())])


def get_cache_path(path: StoragePath) -> Path:
    """Return `path` if it is local, and otherwise the cache path reserved for it. Nothing is downloaded."""
    if isinstance(path, Path):
        return path
    directory = get_cache_directory() / "studies" / hash_json(str(path.parent))
    directory.mkdir(parents=True, exist_ok=True)
    return directory / path.name


@contextmanager
def sync_local_copy(path: StoragePath) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yield a writable local copy of `path` (a log or database) and a function that uploads it. Uploads on exit."""
    local_path, uploaded_content = get_cache_path(path), None

    def upload_copy() -> None:
        nonlocal uploaded_content
        if isinstance(path, RemotePath) and local_path.is_file():
            if (content := local_path.read_bytes()) != uploaded_content:
                path.write_bytes(content)
            uploaded_content = content

    if isinstance(path, RemotePath):
        local_path.unlink(missing_ok=True)
        if path.is_file():
            path.download_file(local_path)
    try:
        yield local_path, upload_copy
    finally:
        upload_copy()


class CachedFiles(dict[_Key, Path]):
    """Local paths by key. No process evicts them while this object exists."""

    lease_lock: object = None  # a FileLock, which is released when it is garbage collected or the process exits


def get_max_cache_bytes() -> float:
    text = os.environ.get("RAYSTEREO_CACHE_GB") or _DEFAULT_CACHE_GB
    require(re.fullmatch(r"\d+(\.\d+)?", text), f"RAYSTEREO_CACHE_GB is '{text}'; it must be a number of gigabytes")
    return float(text) * 1e9


def _download_if_missing(path: RemotePath, cached_path: Path, size: int) -> None:
    with FileLock(cached_path.with_name("lock")):
        if not cached_path.is_file() or cached_path.stat().st_size != size:
            remove_temporary_files(cached_path.parent)
            with atomic_write(cached_path) as temporary_path:
                path.download_file(temporary_path)
        cached_path.touch()


def _read_leased_sizes(lease_directory: Path) -> dict[str, int]:
    """Return the size of each cache entry that a live lease lists, by directory name. Delete the other leases."""
    sizes: dict[str, int] = {}
    for lease_path in lease_directory.glob("[!.]*.json"):
        try:
            with FileLock(lease_path.with_suffix(".lock")).acquire(blocking=False):
                lease_path.unlink()
            lease_path.with_suffix(".lock").unlink(missing_ok=True)
        except Timeout:
            sizes |= read_json(lease_path)
    return sizes


def _evict_files(leased_sizes: dict[str, int]) -> None:
    """Delete expired files, and the least recently used ones until the rest fit beside the leased ones, which stay."""
    free_bytes = get_max_cache_bytes() - sum(leased_sizes.values())
    paths = [path for path in get_cache_directory().glob("fetched/*/*") if path.parent.name not in leased_sizes]
    stats = {path: path.stat() for path in paths if path.name != "lock"}
    for path in sorted(stats, key=lambda path: stats[path].st_mtime, reverse=True):
        free_bytes -= stats[path].st_size
        if free_bytes < 0 or time.time() - stats[path].st_mtime > _CACHE_TTL_S:
            shutil.rmtree(path.parent, ignore_errors=True)


def download_to_cache(paths: Mapping[_Key, StoragePath]) -> CachedFiles[_Key]:
    """Return a local path for each of `paths`. A remote file is downloaded once per node, for all its processes."""
    files = CachedFiles({key: path for key, path in paths.items() if isinstance(path, Path)})
    remote_paths = {key: path for key, path in paths.items() if isinstance(path, RemotePath)}
    if not remote_paths:
        return files
    root = get_cache_directory()
    with ThreadPoolExecutor(_MAX_CONCURRENT_DOWNLOADS) as pool:
        infos = dict(zip(remote_paths, pool.map(RemotePath.get_file_info, remote_paths.values()), strict=True))
        for key, path in remote_paths.items():
            if not infos[key].is_file:
                raise FileNotFoundError(f"{path} does not exist")
            files[key] = root / "fetched" / hash_json([str(path), infos[key].size, infos[key].mtime_ns]) / path.name
        lease_path = root / "leases" / f"{uuid.uuid4().hex}.json"
        with FileLock(root / "eviction.lock"):
            files.lease_lock = FileLock(lease_path.with_suffix(".lock"), thread_local=False).acquire().lock
            write_json(lease_path, {files[key].parent.name: info.size for key, info in infos.items()})
            _evict_files(_read_leased_sizes(lease_path.parent))
        list(pool.map(lambda key: _download_if_missing(remote_paths[key], files[key], infos[key].size), infos))
    return files
