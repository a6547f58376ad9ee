"""The rule for every command's output: write only below it, and replace only unchanged files that raystereo wrote.

An output directory has a hidden record of the SHA-256 digests of the files that a command wrote there. An ONNX model
holds its own digest, because its directory is not part of the output.
"""

import hashlib
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from raystereo.errors import OutputError
from raystereo.storage.checksums import hash_file
from raystereo.storage.files import atomic_write, hash_json, read_json, require_version, write_json
from raystereo.storage.paths import RemotePath, StoragePath

FORMAT_VERSION = 1

_STAGING_PREFIX = ".raystereo-staging-"
# The protobuf encoding of a ModelProto.metadata_props entry, up to its 64-byte value. Appending it adds the entry.
_ONNX_DIGEST_FIELD = b"\x72\x54\x0a\x10raystereo.sha256\x12\x40"


def resolve_symlinks(path: StoragePath) -> StoragePath:
    return Path(os.path.realpath(path)) if isinstance(path, Path) else path


def _is_symlink(path: StoragePath) -> bool:
    return isinstance(path, Path) and path.is_symlink()


def _is_present(path: StoragePath) -> bool:
    return _is_symlink(path) or path.exists()


def _is_regular_file(path: StoragePath) -> bool:
    return not _is_symlink(path) and path.is_file()


def _create_foreign_file_error(path: StoragePath) -> OutputError:
    return OutputError(f"{path} was not written by raystereo, or has changed since; move it, or choose another output")


def assign_subdirectories(root: StoragePath, names: Collection[str]) -> dict[str, StoragePath]:
    """Return a distinct directory below `root` for each of `names`, which may be absolute or contain `..`.

    Such components are dropped. Names that are then equal, ignoring case, get a hash of the original name as a suffix.
    """
    relative_names = {
        name: "/".join(part for part in re.split(r"[/\\]", re.sub(r"^[A-Za-z]:(?=[/\\])", "", name)) if part.strip("."))
        for name in names
    }
    counts = Counter(relative_name.casefold() for relative_name in relative_names.values())
    directories = {}
    for name, relative_name in relative_names.items():
        suffix = f"-{hash_json(name)}" if counts[relative_name.casefold()] > 1 else ""
        directory = root
        for part in filter(None, (relative_name + suffix).split("/")):
            directory /= part
            if isinstance(directory, Path) and (directory.is_symlink() or directory.is_file()):
                raise OutputError(f"{directory} is a symlink or a file, not a directory; choose another output")
        directories[name] = directory
    return directories


@dataclass(frozen=True)
class OutputDirectory:
    """The files that `command` keeps in the directory `path`."""

    path: StoragePath
    command: str
    # Names the files that their content identifies as the command's. Releases up to 0.3.2 wrote no record.
    list_unrecorded_files: Callable[[StoragePath], Iterable[str]] = lambda _: ()
    inputs: Collection[StoragePath] = ()  # with symlinks resolved; never replaced or deleted

    @property
    def _record_path(self) -> StoragePath:
        return self.path / f".raystereo-{self.command}.json"

    def _write_record(self, digests: dict[str, list[str]]) -> None:
        write_json(self._record_path, {"version": FORMAT_VERSION, "sha256": digests})

    def _hash_owned_files(self) -> dict[str, str]:
        """Return the digest of each file that the command wrote and that is unchanged, by name."""
        if not _is_present(self._record_path):
            names = self.list_unrecorded_files(self.path) if self.path.is_dir() else ()
            return {name: hash_file(self.path / name) for name in names if _is_regular_file(self.path / name)}
        record = read_json(self._record_path) if _is_regular_file(self._record_path) else {}
        require_version(self._record_path, record.get("version", FORMAT_VERSION), FORMAT_VERSION)
        if not isinstance(digests := record.get("sha256"), dict):
            raise _create_foreign_file_error(self._record_path)
        return {
            name: digest
            for name, recorded in digests.items()
            if (path := self.path / name).name == name and isinstance(recorded, list) and _is_regular_file(path)
            if (digest := hash_file(path)) in recorded
        }

    def _is_input(self, name: str) -> bool:
        return resolve_symlinks(self.path / name) in self.inputs

    def require_replaceable(self, names: Iterable[str]) -> dict[str, str]:
        """Raise `OutputError` unless all of `names` may be written. Return the digests of the command's files."""
        if isinstance(self.path, Path) and _is_present(self.path) and not self.path.is_dir():
            raise OutputError(f"{self.path} is not a directory; choose another output")
        owned = self._hash_owned_files()
        for name in names:
            if name not in owned and _is_present(self.path / name):
                raise _create_foreign_file_error(self.path / name)
            if name in owned and self._is_input(name):
                raise OutputError(f"{self.path / name} is an input of this command; choose another output")
        return owned

    def require_exclusive(self) -> None:
        """Raise `OutputError` if the local directory has a visible file that is not the command's.

        Delete the staging directories of killed runs. No other run may be writing to the directory.
        """
        assert isinstance(self.path, Path)
        self.require_replaceable(path.name for path in self.path.glob("[!.]*"))
        for staging_directory in self.path.glob(f"{_STAGING_PREFIX}*"):
            shutil.rmtree(staging_directory, ignore_errors=True)

    @contextmanager
    def replace_files(self) -> Iterator[Path]:
        """Yield an empty local directory. If the block succeeds, its files replace the command's earlier ones."""
        parent = self.path if isinstance(self.path, Path) else None
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent) as staging_name:
            yield (staging_directory := Path(staging_name))
            new = {path.name: hash_file(path) for path in sorted(staging_directory.iterdir())}
            old = self.require_replaceable(new)
            kept = {name: digest for name, digest in old.items() if self._is_input(name)}
            # Both versions are recorded until all files are replaced, so an interrupted run can be repeated.
            self._write_record({name: [each[name] for each in (old, new) if name in each] for name in old | new})
            for name in old.keys() - new.keys() - kept.keys():
                (self.path / name).unlink(missing_ok=True)
            for name in new:
                if isinstance(destination := self.path / name, RemotePath):
                    destination.upload_file(staging_directory / name)
                else:
                    (staging_directory / name).replace(destination)
            self._write_record({name: [digest] for name, digest in (kept | new).items()})


def list_recognized_files(directory: StoragePath, patterns: dict[str, bytes]) -> list[str]:
    """Return those file names in `patterns` whose content matches their regular expression from its start."""
    return [
        name
        for name, pattern in patterns.items()
        if _is_regular_file(directory / name) and re.match(pattern, (directory / name).read_bytes(), re.DOTALL)
    ]


def _encode_onnx_digest(model: bytes) -> bytes:
    return _ONNX_DIGEST_FIELD + hashlib.sha256(model).hexdigest().encode()


def _require_replaceable_onnx(path: StoragePath) -> None:
    if _is_present(path):
        content = path.read_bytes() if _is_regular_file(path) else b""
        if not content.endswith(_encode_onnx_digest(content[: -len(_encode_onnx_digest(b""))])):
            raise _create_foreign_file_error(path)


@contextmanager
def replace_onnx_file(path: StoragePath) -> Iterator[Path]:
    """Like `atomic_write`, but raise `OutputError` on entry if `path` exists and is not an unchanged export."""
    _require_replaceable_onnx(path)
    with atomic_write(path) as temporary_path:
        yield temporary_path
        digest_field = _encode_onnx_digest(temporary_path.read_bytes())
        with temporary_path.open("ab") as file:
            file.write(digest_field)
        _require_replaceable_onnx(path)
