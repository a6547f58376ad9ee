"""Plugins: user-supplied Python modules, referenced as `module:attribute`.

The source is read once and sent with each job, so every worker runs exactly the code that was hashed, whether or not
it is installed there. Only modules that the user names explicitly are imported; loading a checkpoint imports nothing.
"""

import ast
import importlib
import logging
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from raystereo.errors import DataError, SettingsError, format_error, require
from raystereo.storage.cache import get_cache_directory
from raystereo.storage.files import atomic_write, hash_json
from raystereo.storage.paths import StoragePath

logger = logging.getLogger(__name__)

MAX_SOURCE_BYTES = 5_000_000

_MODULE_PATTERN = re.compile(r"(?!\d)\w+(?:\.\w+)*")
_NAME_PATTERN = re.compile(rf"{_MODULE_PATTERN.pattern}:\w+")


def is_plugin_name(name: str) -> bool:
    return _NAME_PATTERN.fullmatch(name) is not None


def get_module_name(name: str) -> str:
    return name.partition(":")[0]


@dataclass(frozen=True)
class Plugin:
    module: str
    files: dict[str, bytes]  # the source of the module's package and of its local imports, by relative path

    @cached_property
    def source_hash(self) -> str:
        """The hash of the source files, independent of their line endings."""
        return hash_json({name: repr(source.splitlines()) for name, source in self.files.items()})

    def write_to(self, directory: StoragePath) -> None:
        for name, source in self.files.items():
            with atomic_write(directory / name) as temporary_path:
                temporary_path.write_bytes(source)

    def import_module(self) -> None:
        """Import the module from a snapshot in the cache, so that later edits to the original have no effect."""
        if self.module in _IMPORTED:
            plugin, _ = _IMPORTED[self.module]
            if plugin.source_hash == self.source_hash:
                return
        directory = get_cache_directory() / "code" / self.source_hash
        self.write_to(directory)
        packages = {Path(name).parts[0].removesuffix(".py") for name in self.files}
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]
        sys.path.insert(0, str(directory))
        importlib.invalidate_caches()
        try:
            _IMPORTED[self.module] = self, importlib.import_module(self.module)
        except Exception as error:
            raise SettingsError(f"importing {self.module} failed: {format_error(error)}") from error


_IMPORTED: dict[str, tuple[Plugin, ModuleType]] = {}  # by module name
_NAMED_SOURCE_HASHES: set[str] = set()  # of the sources that the user gave as MODULE=PATH


def _list_source_files(root: Path, package: str) -> list[Path]:
    module_path = root / f"{package}.py"
    return [module_path] if module_path.is_file() else sorted((root / package).rglob("*.py"))


def _iterate_absolute_imports(path: Path, source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise SettingsError(f"{path} is not valid Python: {error}") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def find_plugin(module: str, roots: list[Path] | None = None) -> Plugin:
    """Read the source of `module`: a .py file, or a name in `roots`, by default the working directory and sys.path."""
    location = roots[-1] if roots else f"{Path.cwd()}, or elsewhere on Python's path"
    roots = roots or [
        Path(entry).absolute() for entry in ("", *sys.path) if get_cache_directory() not in Path(entry).parents
    ]
    if module.endswith(".py"):
        roots, module = [Path(module).expanduser().absolute().parent], Path(module).stem
        location = roots[0]
    package = module.partition(".")[0]
    require(package != "raystereo", f"{module} is part of raystereo, so it cannot be used as a plugin")
    root = next((root for root in roots if package and _list_source_files(root, package)), None)
    if root is None:
        raise SettingsError(f"there is no module '{module}' in {location}")
    files: dict[str, bytes] = {}
    pending, visited = [package], {package, "raystereo"}
    while pending:
        for path in _list_source_files(root, pending.pop()):
            files[path.relative_to(root).as_posix()] = source = path.read_bytes()
            total_bytes = sum(map(len, files.values()))
            require(total_bytes <= MAX_SOURCE_BYTES, f"{module} has over {MAX_SOURCE_BYTES // 10**6} MB of source")
            # In site-packages, the sibling packages are libraries, which must be installed on every node.
            if not root.name.endswith("-packages"):
                new_packages = {name.partition(".")[0] for name in _iterate_absolute_imports(path, source)} - visited
                pending, visited = [*pending, *new_packages], visited | new_packages
    return Plugin(module, files)


def _find_named_source(module: str, path: Path) -> Plugin:
    """`path` is the file of `module`, the directory of its top-level package, or the directory that contains either."""
    package = module.partition(".")[0]
    require(path.exists(), f"the source of '{module}', {path}, does not exist")
    roots = [path, path.parent] if path.name in (package, f"{package}.py") else [path]
    return find_plugin(module, roots)


def import_plugins(*modules: str) -> None:
    """Import `modules`, so that the checkpoints that were trained with them can be loaded.

    `MODULE=PATH` names the source of MODULE explicitly. A checkpoint then accepts it in place of its own version.
    """
    for argument in modules:
        module, _, source = argument.partition("=")
        if source and _MODULE_PATTERN.fullmatch(module):
            plugin = _find_named_source(module, Path(source).expanduser().absolute())
            _NAMED_SOURCE_HASHES.add(plugin.source_hash)
        else:
            plugin = find_plugin(get_module_name(argument) if is_plugin_name(argument) else argument)
        plugin.import_module()


def require_imported(checkpoint_path: object, source_hashes: dict[str, str]) -> None:
    """Raise DataError unless each module in `source_hashes` was imported with that hash, or from a named source."""
    for module, source_hash in source_hashes.items():
        if module not in _IMPORTED:
            raise DataError(f"{checkpoint_path} needs the module '{module}'. If you trust it, pass --code {module}")
        plugin, _ = _IMPORTED[module]
        if plugin.source_hash == source_hash:
            continue
        message = f"{checkpoint_path} was trained with another version of '{module}'"
        if plugin.source_hash not in _NAMED_SOURCE_HASHES:
            raise DataError(
                f"{message}, which its study stores in code/{source_hash}. "
                f"To use an edited version, name its file or directory: --code {module}=PATH"
            )
        logger.warning("%s; using the source that you named", message)


def get_plugin_attribute(name: str) -> Any:
    """Resolve `module:attribute` to a class or function that the plugin's files define, not merely import."""
    module_name, _, attribute_name = name.partition(":")
    require(module_name in _IMPORTED, f"the module of '{name}' has not been imported as a plugin")
    plugin, module = _IMPORTED[module_name]
    attribute = getattr(module, attribute_name, None)
    path = getattr(attribute, "__module__", "").replace(".", "/")
    is_defined = callable(attribute) and plugin.files.keys() & {f"{path}.py", f"{path}/__init__.py"}
    require(is_defined, f"{module_name} defines no class or function '{attribute_name}'")
    return attribute
