"""Reading calibration files as text or as nested mappings, and parsing their numeric values.

Throughout this package, a `location` argument names the file and key of a value, for error messages.
"""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from raystereo.errors import DataError
from raystereo.scene import Array
from raystereo.storage.paths import StoragePath, get_file_size

_SUFFIXES = (".txt", ".ini", ".yaml", ".yml", ".xml", ".json")
_MAX_FILE_BYTES = 20_000_000
_MAX_ALIAS_CHARACTERS = 100_000


def _compute_expanded_size(value: object, sizes_by_id: dict[int, int]) -> int:
    """Return the character count of parsed YAML with its aliases expanded, without expanding them."""
    if not isinstance(value, dict | list):
        return len(str(value)) + 1
    if id(value) not in sizes_by_id:
        children = [*value, *value.values()] if isinstance(value, dict) else value
        sizes_by_id[id(value)] = 1 + sum(_compute_expanded_size(child, sizes_by_id) for child in children)
    return sizes_by_id[id(value)]


def _parse_yaml(text: str) -> object:
    # OpenCV accepts `%YAML:1.0` and `key:value` without a space, which are invalid YAML.
    text = re.sub(r"(?m)^([ \t]*[\w.]+):(?=\S)", r"\1: ", re.sub(r"(?m)^%YAML.*", "", text))
    documents = list(yaml.load_all(text, yaml.BaseLoader))  # BaseLoader ignores tags and constructs no objects
    if _compute_expanded_size(documents, {}) > len(text) + _MAX_ALIAS_CHARACTERS:
        raise ValueError(f"its aliases expand to more than {_MAX_ALIAS_CHARACTERS:,} characters")
    return {key: value for document in documents if isinstance(document, dict) for key, value in document.items()}


def _parse_xml_element(element: ElementTree.Element) -> object:
    children = {child.tag.rpartition("}")[2]: _parse_xml_element(child) for child in element}
    return children or element.text or ""


_PARSERS: dict[str, Callable[[str], object]] = {
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": json.loads,
    ".xml": lambda text: _parse_xml_element(ElementTree.fromstring(text.lstrip())),
}


@dataclass(frozen=True)
class Document:
    path: StoragePath
    text: str

    @cached_property
    def tree(self) -> dict[str, Any]:
        """The parsed content of a YAML, JSON or XML file; empty for any other file."""
        parse = _PARSERS.get(self.path.suffix.lower())
        try:
            content = parse(self.text) if parse else None
        except (yaml.YAMLError, ValueError, ElementTree.ParseError, RecursionError) as error:
            reason = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
            raise DataError(f"{self.path} is not valid {self.path.suffix[1:].upper()}: {reason}") from None
        return content if isinstance(content, dict) else {}


def _read_document(path: StoragePath) -> Document:
    byte_count = get_file_size(path)
    if byte_count is None:
        raise DataError(f"{path} does not exist")
    if byte_count > _MAX_FILE_BYTES:
        raise DataError(f"{path} is {byte_count / 1e6:.0f} MB, which is too large for a calibration file")
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise DataError(f"{path} is not UTF-8 text")
    # Text copied from a web page contains no-break spaces, which YAML does not treat as whitespace.
    return Document(path, text.replace("\xa0", " "))


def read_documents(paths: list[StoragePath]) -> list[Document]:
    """Read each file once. A directory is expanded, non-recursively, to its text files."""
    files: list[StoragePath] = []
    for path in paths:
        if path.is_dir():
            children: list[StoragePath] = sorted(path.iterdir(), key=str)
            files += [file for file in children if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".")]
        else:
            files.append(path)
    return [_read_document(path) for path in dict.fromkeys(files)]


def get_single_document(documents: list[Document]) -> Document:
    """Return the only document of a single-file format."""
    if len(documents) > 1:
        raise DataError(f"{documents[0].path} and {documents[1].path} are two calibrations. Pass only one of them.")
    return documents[0]


def format_source(documents: list[Document]) -> str:
    """Format the file names of one calibration as the subject of an error message."""
    first_path, *other_paths = (document.path for document in documents)
    return f"{first_path} (with {', '.join(path.name for path in other_paths)})" if other_paths else str(first_path)


def _split_tokens(value: object) -> list[str]:
    if isinstance(value, dict) and "data" in value:
        return _split_tokens(value["data"])
    return [token for item in value for token in _split_tokens(item)] if isinstance(value, list) else str(value).split()


def parse_numbers(location: str, value: object, allowed_counts: Collection[int]) -> Array:
    """Parse a string, nested lists or a matrix's `data` into a flat array, in row-major order."""
    if value is None:
        raise DataError(f"{location} is missing")
    values = []
    for token in _split_tokens(value):
        try:
            values.append(float(token))
        except ValueError:
            raise DataError(f"{location} contains '{token[:40]}', which is not a number with a decimal point") from None
    if not np.isfinite(values).all():
        raise DataError(f"{location} contains NaN or infinity, so the calibration failed")
    if len(values) not in allowed_counts:
        raise DataError(f"{location} has {len(values)} numbers; expected {' or '.join(map(str, allowed_counts))}")
    return np.array(values)


def parse_matrix(location: str, value: object, row_count: int, column_count: int) -> Array:
    return parse_numbers(location, value, [row_count * column_count]).reshape(row_count, column_count)


def parse_image_size(location: str, value: object) -> tuple[int, int]:
    width, height = parse_numbers(location, value, [2])
    return round(width), round(height)
