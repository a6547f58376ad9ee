"""A tolerant CSV reader: detects the delimiter, and skips title rows, blank rows and repeated headers."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import NamedTuple

from raystereo.errors import DataError
from raystereo.storage.files import read_file_bytes
from raystereo.storage.paths import StoragePath

MISSING_VALUES = ("", "-", "–", "—", "na", "n/a", "#n/a", "nan", "none", "null")

_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 100


class CsvTable(NamedTuple):
    columns: list[str]
    rows: dict[int, list[str]]  # data rows, keyed by 1-based row number in the file


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def _iterate_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    stripped = ([cell.strip() for cell in row] for row in reader)
    return ((row_number, row) for row_number, row in enumerate(stripped, 1) if any(row))


def _parse_table(text: str, known_columns: Collection[str], min_matches: int) -> CsvTable | None:
    header_candidates = [
        (delimiter, row_number, list(map(normalize_column_name, row)))
        for delimiter in _DELIMITERS
        for row_number, row in islice(_iterate_rows(text, delimiter), _MAX_HEADER_ROW)
    ]
    if not header_candidates:
        return None
    delimiter, header_row_number, columns = max(
        header_candidates, key=lambda header: min(len(set(header[2]) & set(known_columns)), min_matches)
    )
    data_rows = (
        (row_number, row) for row_number, row in _iterate_rows(text, delimiter) if row_number > header_row_number
    )
    return CsvTable(
        columns, {row_number: row for row_number, row in data_rows if [*map(normalize_column_name, row)] != columns}
    )


def read_csv_table(
    path: StoragePath,
    known_columns: Collection[str],
    min_matches: int,
    comment: str,
    is_data: Callable[[dict[str, str]], bool] = lambda row: False,
) -> CsvTable:
    """Read a UTF-8 CSV file, skipping rows that start with `comment` unless `is_data` accepts their cells by column.

    The header is the first row that contains at least `min_matches` of `known_columns` or, if there is none, the
    row that contains the most.
    """
    try:
        table = _parse_table(read_file_bytes(path).decode("utf-8-sig"), known_columns, min_matches)
    except UnicodeDecodeError as error:
        cause = f"{error.reason} at byte {error.start}"
        raise DataError(f"{path} is not in UTF-8 ({cause}); save it as 'CSV UTF-8'") from None
    except csv.Error as error:
        raise DataError(f"{path} is not valid CSV: {error}") from None
    if table is None:
        raise DataError(f"{path} is empty")
    data_rows = {
        row_number: row
        for row_number, row in table.rows.items()
        if not row[0].startswith(comment) or is_data(dict(zip(table.columns, row, strict=False)))
    }
    return CsvTable(table.columns, data_rows)
