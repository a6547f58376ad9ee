"""Local and remote paths. `RemotePath` implements a subset of `pathlib.Path` on PyArrow's S3 and GCS clients."""

import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, Self

from raystereo.errors import require

_SCHEMES = ("s3", "gs")
_MALFORMED_URI_PATTERN = re.compile(r"(s3a?|gc?s|https?|az|abfss?|hdfs):(/|$)", re.IGNORECASE)
_CREDENTIALS_IN_URI_MESSAGE = (
    "a URI is stored and printed, so it must hold no credentials; put them in the environment or in ~/.aws"
)


@cache
def _get_file_system(scheme: str, bucket: str, options: str) -> Any:
    from pyarrow import fs

    return fs.FileSystem.from_uri(f"{scheme}://{bucket}{options}")[0]


@dataclass(frozen=True, order=True)
class RemotePath:
    scheme: str
    key: PurePosixPath  # /bucket/prefix/name
    options: str = ""  # PyArrow's URI query, such as ?endpoint_override=HOST:PORT

    def __str__(self) -> str:
        return f"{self.scheme}:/{self.key}{self.options}"

    def __truediv__(self, name: str | PurePosixPath) -> Self:
        return replace(self, key=PurePosixPath(os.path.normpath(self.key / name)))

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parts(self) -> tuple[str, ...]:
        return self.key.parts

    @property
    def parent(self) -> Self:
        return self / ".." if len(self.parts) > 2 else self

    @property
    def parents(self) -> list[Self]:
        return [replace(self, key=key) for key in self.key.parents[:-1]]

    def with_name(self, name: str) -> Self:
        return self.parent / name

    @property
    def file_system(self) -> Any:
        return _get_file_system(self.scheme, self.parts[1], self.options)

    @property
    def arrow_path(self) -> str:
        return str(self.key)[1:]

    def get_file_info(self) -> Any:
        return self.file_system.get_file_info(self.arrow_path)

    def is_file(self) -> bool:
        return self.get_file_info().is_file

    def is_dir(self) -> bool:
        return self.get_file_info().type.name == "Directory"

    def exists(self) -> bool:
        return self.get_file_info().type.name != "NotFound"

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return self.file_system.open_input_file(self.arrow_path)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def read_text(self, encoding: str, errors: str = "strict") -> str:
        return self.read_bytes().decode(encoding, errors)

    def unlink(self, missing_ok: Literal[True]) -> None:
        check_write_guards(self)
        if self.is_file():
            self.file_system.delete_file(self.arrow_path)

    def list_file_info(self, recursive: bool) -> dict[Self, Any]:
        """List this directory with each entry's PyArrow `FileInfo` (type, size, mtime), without per-file requests."""
        from pyarrow.fs import FileSelector

        file_infos = self.file_system.get_file_info(FileSelector(self.arrow_path, True, recursive))
        return {replace(self, key=PurePosixPath("/", info.path)): info for info in file_infos}

    def iterdir(self) -> Iterator[Self]:
        return iter(self.list_file_info(recursive=False))

    def download_file(self, destination: Path) -> None:
        from pyarrow.fs import LocalFileSystem, copy_files

        copy_files(
            self.arrow_path,
            str(destination),
            source_filesystem=self.file_system,
            destination_filesystem=LocalFileSystem(),
            chunk_size=2**26,
        )

    def write_bytes(self, content: bytes) -> None:
        """Write the object atomically.

        PyArrow cannot abort a stream: an exception while it is open commits a truncated object. Signal handlers raise
        only in the main thread, so that thread delegates the write, and waits for it even if it is interrupted.
        """

        def write_object() -> None:
            with self.file_system.open_output_stream(self.arrow_path, compression=None) as stream:
                stream.write(content)

        check_write_guards(self)
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                pool.submit(write_object).result()
        else:
            write_object()

    def upload_file(self, source: Path) -> None:
        self.write_bytes(source.read_bytes())


StoragePath = Path | RemotePath

_WRITE_GUARDS: dict[Callable[[StoragePath], None], StoragePath] = {}  # with the directory that each one guards


@contextmanager
def guard_writes(directory: StoragePath, guard: Callable[[StoragePath], None]) -> Iterator[None]:
    """Call `guard(path)`, which may raise, before this process replaces a file under `directory`."""
    _WRITE_GUARDS[guard] = directory
    try:
        yield
    finally:
        del _WRITE_GUARDS[guard]


def check_write_guards(path: StoragePath) -> None:
    for guard, directory in _WRITE_GUARDS.copy().items():
        if directory in path.parents:
            guard(path)


def resolve_path(path: str | StoragePath) -> StoragePath:
    """Return an absolute local path, or a `RemotePath` for a URI such as s3://bucket/prefix."""
    if isinstance(path, RemotePath):
        return path
    scheme, is_uri, remainder = str(path).partition("://")
    if not is_uri or scheme == "file":
        # Path("s3://bucket") drops a slash, and would silently refer to a local directory named `s3:`.
        require(not _MALFORMED_URI_PATTERN.match(str(path)), f"{path} lacks a slash, as in s3://name")
        return Path(remainder or path).expanduser().absolute()
    require(scheme.lower() in _SCHEMES, f"{scheme}:// is not a supported URI scheme; use a local path, s3:// or gs://")
    key, query_separator, options = remainder.partition("?")
    require("@" not in key.partition("/")[0] and ":" not in key.partition("/")[0], _CREDENTIALS_IN_URI_MESSAGE)
    require(key.strip("/"), f"{path} names no bucket")
    return RemotePath(scheme.lower(), PurePosixPath("/", key.strip("/")), query_separator + options)


def get_relative_name(path: StoragePath, directory: StoragePath) -> str:
    """Return `path` relative to `directory`, with forward slashes. Empty if they are equal."""
    return "/".join(path.parts[len(directory.parts) :])


def get_file_size(path: StoragePath) -> int | None:
    """Return the size in bytes, or None if `path` is not a file."""
    if isinstance(path, RemotePath):
        return path.get_file_info().size
    return path.stat().st_size if path.is_file() else None


@contextmanager
def open_local_copy(path: StoragePath) -> Iterator[Path]:
    """Yield `path`, or a temporary download of it if it is remote, for libraries that require a local file name."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        path.download_file(Path(directory, path.name))
        yield Path(directory, path.name)
