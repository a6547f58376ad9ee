"""The content-addressed store of a study.

Each job writes to a directory named by the hash of its configuration, inputs and code revisions. The job is complete
when `manifest.json`, which is written last, exists and the files that it lists have the recorded sizes.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from typing import Any, TypeVar

from raystereo.errors import DataError, require
from raystereo.storage.files import read_json, require_version, write_json
from raystereo.storage.paths import RemotePath, StoragePath, get_file_size, resolve_path
from raystereo.study.origin import Origin

FORMAT_VERSION = 3
MODEL_FILE = "model.safetensors"
PLAN_FILE = "plan.json"
CONFIG_FILE = "config.yaml"
BEST_CONFIG_FILE = "best.yaml"
ARCHIVE_DIRECTORY = "archive"
EVALUATIONS_DIRECTORY = "evaluations"  # within the directory of a model

_MARKER_FILE, _MANIFEST_FILE, _STATE_FILE = "study.json", "manifest.json", "state.json"
_MAX_CONCURRENT_REQUESTS = 32
_MIN_JOBS_FOR_LISTING = 8

_Result = TypeVar("_Result")


def _upgrade_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """Before format version 3, a study had one unnamed variant and trained its own Stage 1."""
    variant = {
        "name": "",
        "overrides": {},
        "subject": plan.get("subject", {}),
        "scale": "",
        "test_set": "",
        "stage1": plan["stage1"],
        "origin": asdict(Origin()),
    }
    return plan | {"variants": [variant], "varied": [], "trials": [trial | {"variant": ""} for trial in plan["trials"]]}


class Store:
    """A job key is the job's directory relative to `root`, such as `trials/aligned-3000-seed1-<digest>`.

    An archive, `STUDY/archive/NAME`, is a store with its own tables, whose job keys are relative to STUDY.
    """

    def __init__(self, root: str | StoragePath) -> None:
        self.root = resolve_path(root)
        self.run_id: str | None = None  # set by `lock_study`; None in processes that only read the study
        self._manifest_cache: dict[str, dict[str, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_manifest_cache": {}}

    @cached_property
    def job_root(self) -> StoragePath:
        """The directory that job keys and the tables' paths are relative to."""
        parent = self.root.parent
        return parent.parent if parent.name == ARCHIVE_DIRECTORY and Store(parent.parent).is_study() else self.root

    def is_study(self) -> bool:
        marker = self.root / _MARKER_FILE
        if has_marker := marker.is_file():
            require_version(marker, read_json(marker).get("version"), FORMAT_VERSION)
        return has_marker

    def require_usable_root(self) -> None:
        require(self.job_root == self.root, f"{self.root} is an archive of earlier results; give --out {self.job_root}")
        if self.root.exists() and not self.is_study():
            is_empty = self.root.is_dir() and all(path.name.startswith(".") for path in self.root.iterdir())
            require(is_empty, f"{self.root} is not empty and is not a study; choose a new or empty directory")

    def create_root(self) -> None:
        self.require_usable_root()
        self.write_marker()

    def write_marker(self) -> None:
        write_json(self.root / _MARKER_FILE, {"version": FORMAT_VERSION})

    def read_plan(self) -> dict[str, Any]:
        if not (self.is_study() and (path := self.root / PLAN_FILE).is_file()):
            raise DataError(f"{self.root} is not a study, or has not started")
        plan = read_json(path)
        require_version(path, plan.get("version", 1), FORMAT_VERSION)
        if "variants" not in plan and "stage1" in plan and "trials" in plan:
            plan = _upgrade_plan(plan)
        if missing_keys := [key for key in ("variants", "trials", "answer", "search") if key not in plan]:
            raise DataError(f"{path} lacks {', '.join(missing_keys)}; run the study again to rewrite it")
        return plan

    def get_path(self, job_key: str, name: str) -> StoragePath:
        return self.job_root / job_key / name

    def map_concurrently(self, read_key: Callable[[str], _Result], keys: Iterable[str]) -> dict[str, _Result]:
        """Return `read_key(key)` for each key. A remote store uses a thread pool to hide the request latency."""
        keys = list(keys)
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            results = (pool.map if isinstance(self.root, RemotePath) else map)(read_key, keys)
            return dict(zip(keys, results, strict=True))

    def read_optional_json(self, directory: str, name: str) -> dict[str, Any] | None:
        """Return None if the file is missing or is not a valid JSON object."""
        try:
            return read_json(self.get_path(directory, name))
        except (FileNotFoundError, DataError):
            return None

    def _build_size_lookup(self, job_keys: list[str]) -> Callable[[StoragePath], int | None]:
        """Return a function from path to file size. For many remote jobs, it uses one listing per key prefix."""
        root = self.job_root
        if not isinstance(root, RemotePath) or len(job_keys) < _MIN_JOBS_FOR_LISTING:
            return get_file_size
        prefixes = {job_key.partition("/")[0] for job_key in job_keys}
        sizes: dict[StoragePath, int] = {
            path: info.size
            for prefix in prefixes
            for path, info in (root / prefix).list_file_info(recursive=True).items()
        }
        return sizes.get

    def read_manifests(self, job_keys: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Return the manifests of the complete jobs. A job with a missing or truncated file is omitted."""
        keys = list(job_keys)
        uncached_keys = [job_key for job_key in keys if job_key not in self._manifest_cache]
        get_size = self._build_size_lookup(uncached_keys)

        def read_complete_manifest(job_key: str) -> dict[str, Any] | None:
            manifest = (
                self.read_optional_json(job_key, _MANIFEST_FILE)
                if get_size(self.get_path(job_key, _MANIFEST_FILE))
                else None
            )
            if manifest:
                require_version(self.get_path(job_key, _MANIFEST_FILE), manifest.get("version", 1), FORMAT_VERSION)
            if not manifest or not isinstance(files := manifest.get("files"), dict):
                return None
            return manifest if all(get_size(self.get_path(job_key, name)) == files[name] for name in files) else None

        self._manifest_cache |= {
            job_key: manifest
            for job_key, manifest in self.map_concurrently(read_complete_manifest, uncached_keys).items()
            if manifest
        }
        return {job_key: self._manifest_cache[job_key] for job_key in keys if job_key in self._manifest_cache}

    def read_manifest(self, job_key: str) -> dict[str, Any] | None:
        return self.read_manifests([job_key]).get(job_key)

    def read_model_manifests(self, model_keys: Sequence[Sequence[str]]) -> dict[str, dict[str, Any]]:
        """Like `read_manifests`, for lists of a training job's key followed by the keys of its evaluations.

        An evaluation is omitted while its training job is incomplete, because it belongs to weights that are lost.
        """
        manifests = self.read_manifests(keys[0] for keys in model_keys)
        return manifests | self.read_manifests(key for keys in model_keys if keys[0] in manifests for key in keys[1:])

    def invalidate_jobs(self, directory: str) -> None:
        """Delete the manifest of every job in `directory`."""
        path = self.job_root / directory
        for job_directory in path.iterdir() if path.is_dir() else ():
            if (job_directory / _MANIFEST_FILE).is_file():
                (job_directory / _MANIFEST_FILE).unlink(missing_ok=True)
            self._manifest_cache.pop(f"{directory}/{job_directory.name}", None)

    def write_manifest(self, job_key: str, files: list[str], content: dict[str, Any]) -> None:
        sizes = {name: get_file_size(self.get_path(job_key, name)) for name in files}
        manifest = {"version": FORMAT_VERSION, "files": sizes, "ended_at": time.time(), **content}
        write_json(self.get_path(job_key, _MANIFEST_FILE), manifest)
        self.get_path(job_key, _STATE_FILE).unlink(missing_ok=True)

    def read_states(self, job_keys: Iterable[str]) -> dict[str, dict[str, Any]]:
        keys = list(job_keys)
        get_size = self._build_size_lookup(keys)
        return self.map_concurrently(
            lambda job_key: self.read_state(job_key) if get_size(self.get_path(job_key, _STATE_FILE)) else {}, keys
        )

    def read_state(self, job_key: str) -> dict[str, Any]:
        """Return an incomplete job's state: its latest `step`, its run id (`launch`) and its `error`, if any."""
        return self.read_optional_json(job_key, _STATE_FILE) or {}

    def write_state(self, job_key: str, state: dict[str, Any]) -> None:
        write_json(self.get_path(job_key, _STATE_FILE), state | {"launch": self.run_id})

    def record_failure(self, job_key: str, reason: str) -> None:
        """Record `reason` unless an error is already stored: after one worker fails, the others fail as a result."""
        self.write_state(job_key, {"error": reason} | self.read_state(job_key))

    def clear_failures(self, job_keys: Iterable[str]) -> None:
        for job_key, state in self.read_states(job_keys).items():
            if state.pop("error", None) is not None:
                write_json(self.get_path(job_key, _STATE_FILE), state | {"launch": None})
