"""Reads a table of trials that external training code wrote as CSV or Parquet."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO
from itertools import product
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raystereo.analysis.error_metrics import ALL_EPE, ERROR_METRICS, FRACTION, GLASS_EPE, OTHER_EPE, PERCENT
from raystereo.analysis.mode_effects import get_control_arm
from raystereo.analysis.trial_results import TrialResults, build_trial_key, collect_trial_results, get_trial_key
from raystereo.errors import DataError, suggest_choices
from raystereo.evaluation.metrics import Row
from raystereo.scene import LIGHTS
from raystereo.storage.csv_reader import MISSING_VALUES, normalize_column_name, read_csv_table
from raystereo.storage.paths import StoragePath, get_file_size
from raystereo.trial_key import CURRICULUM, DONE, FAILED, PATHS, STATUSES, Arm, TrialKey

MAX_ROWS = 10_000
_MAX_BYTES = 20_000_000
_MAX_VALUE = 1e100  # larger values count as infinite, since their sums would overflow
_UNIT_MAXIMA = {FRACTION: 1, PERCENT: 100}
_STAGE1_COLUMN = "stage1_glass_epe"
_REQUIRED_COLUMNS = ("injection", "light", "scenes", "seed")
_INTEGER_COLUMNS = ("scenes", "seed", "steps", "total_steps", "search_trial")
_EPE_COLUMNS = (GLASS_EPE, OTHER_EPE, ALL_EPE, "validation_epe", _STAGE1_COLUMN)
_FLOAT_COLUMNS = (*dict.fromkeys((*_EPE_COLUMNS, *ERROR_METRICS)), "reliance", "epochs", "late_gain", "train_seconds")
_COLUMN_CHOICES = {"light": LIGHTS, "path": PATHS, "status": STATUSES}
_COLUMN_DEFAULTS = {"path": CURRICULUM, "status": DONE}

RawRows = list[tuple[int, dict[str, str]]]  # each row's 1-based number in the file, and its text by column


def _require_columns(path: StoragePath, columns: list[str]) -> None:
    missing = [column for column in _REQUIRED_COLUMNS if column not in columns]
    if ERROR_METRICS.keys().isdisjoint(columns):
        missing.append(f"{ALL_EPE}, {GLASS_EPE} or other error column")
    if missing:
        raise DataError(
            f"{path} has no column {', '.join(missing)}; its columns are {', '.join(filter(None, columns))}"
        )
    for column in (*_INTEGER_COLUMNS, *_FLOAT_COLUMNS, *_COLUMN_CHOICES, "injection", "variant", "scale"):
        if columns.count(column) > 1:
            raise DataError(f"{path} has the column {column} twice")


@contextmanager
def open_parquet(path: StoragePath, advice: str) -> Iterator[Any]:
    """Yield a `ParquetFile`. A decoding error, also in the block, becomes a `DataError` that ends with `advice`."""
    content = path.read_bytes()
    try:
        yield pq.ParquetFile(BytesIO(content))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"{path} cannot be read: it is truncated, damaged or not Parquet; {advice}") from error


def _read_parquet_rows(path: StoragePath) -> RawRows:
    with open_parquet(path, "save or copy it again") as file:
        if file.metadata.num_rows > MAX_ROWS:
            raise DataError(f"{path} has {file.metadata.num_rows} rows; a table must have at most {MAX_ROWS} trials")
        _require_columns(path, [normalize_column_name(column) for column in file.schema_arrow.names])
        rows = file.read().to_pylist()
    return [
        (row_number, {normalize_column_name(name): "" if value is None else str(value) for name, value in row.items()})
        for row_number, row in enumerate(rows, 1)
    ]


def _is_trial_row(row: dict[str, str]) -> bool:
    """Tell a trial whose first cell starts with `#`, such as the mode `#1 fused`, from a comment.

    A row is a comment unless it has a light. `# aligned,polarized,...` is a trial that was commented out.
    """
    light = unicodedata.normalize("NFKC", row.get("light", "")).lower().replace("polarised", "polarized")
    first_column, first_cell = next(iter(row.items()))
    is_parsed = first_column in (*_INTEGER_COLUMNS, *_FLOAT_COLUMNS, *_COLUMN_CHOICES)
    return light in LIGHTS and not is_parsed and not first_cell.startswith("# ")


def _read_csv_rows(path: StoragePath) -> RawRows:
    columns, rows = read_csv_table(
        path, (*_REQUIRED_COLUMNS, *ERROR_METRICS), len(_REQUIRED_COLUMNS) + 1, "#", is_data=_is_trial_row
    )
    _require_columns(path, columns)
    column_count = max(index for index, column in enumerate(columns, 1) if column)
    for row_number, values in rows.items():
        if any(values[column_count:]):
            raise DataError(f"{path}, row {row_number}: more cells than the header has; is a decimal comma unquoted?")
    return [(row_number, dict(zip(columns, values, strict=False))) for row_number, values in rows.items()]


def _detect_decimal_mark(path: StoragePath, raw_rows: RawRows) -> str:
    """Detect `.` or `,` from the float columns, except `train_seconds`, which alone may have thousands separators."""
    texts = [
        (row_number, raw_row.get(column, ""))
        for row_number, raw_row in raw_rows
        for column in _FLOAT_COLUMNS
        if column != "train_seconds"
    ]
    first_uses = {mark: (text, row_number) for row_number, text in reversed(texts) for mark in ".," if mark in text}
    if len(first_uses) > 1:
        raise DataError(
            "{} mixes decimal marks: '{}' in row {} and '{}' in row {}".format(path, *first_uses["."], *first_uses[","])
        )
    return next(iter(first_uses), ".")


def _parse_number(text: str, decimal_mark: str) -> float:
    thousands_separator = "[" + ("," if decimal_mark == "." else ".") + r"\s'\u2019]"
    if re.fullmatch(rf"[1-9]\d{{0,2}}({thousands_separator}\d{{3}})+({re.escape(decimal_mark)}\d*)?", text):
        text = re.sub(thousands_separator, "", text)
    return float(text.replace(decimal_mark, ".").replace("−", "-"))


def _parse_row(raw_row: dict[str, str], decimal_mark: str) -> Row:
    """Convert the text of one row to typed values. Raise ValueError, naming the column, if a value is invalid."""
    normalized = {column: unicodedata.normalize("NFKC", text).strip().lower() for column, text in raw_row.items()}
    row: dict[str, Any] = {"injection": normalized.get("injection"), "error": raw_row.get("error")}
    row |= {column: unicodedata.normalize("NFC", raw_row.get(column, "")).strip() for column in ("variant", "scale")}
    for column, choices in _COLUMN_CHOICES.items():
        choice = normalized.get(column, "").replace("polarised", "polarized") or _COLUMN_DEFAULTS.get(column, "")
        if choice not in choices:
            raise ValueError(f"{column} is '{raw_row.get(column, '')}'. {suggest_choices(choice, choices)}")
        row[column] = choice
    for column in (*_INTEGER_COLUMNS, *_FLOAT_COLUMNS):
        text = normalized.get(column, "")
        try:
            value = None if text in MISSING_VALUES else _parse_number(text, decimal_mark)
        except ValueError:
            raise ValueError(f"{column} is '{raw_row[column]}', which is not a number") from None
        if column == "scenes" and re.fullmatch(rf"\d{{1,3}}{re.escape(decimal_mark)}\d{{3}}", text):
            raise ValueError(
                f"scenes is '{text}', in which '{decimal_mark}' could be a decimal mark or a thousands separator; "
                "write the integer without it"
            )
        if value is not None and not abs(value) < _MAX_VALUE:
            value = None
        if value is not None and column in _INTEGER_COLUMNS and not value.is_integer():
            raise ValueError(f"{column} is '{text}', which is not an integer")
        if value is not None and column in (*_EPE_COLUMNS, "scenes") and value <= 0:
            raise ValueError(f"{column} is '{text}'; it must be above 0, or empty for a trial that failed")
        if value is not None and column in ERROR_METRICS:
            unit = ERROR_METRICS[column].unit
            if value < 0:
                raise ValueError(f"{column} is '{text}'; it must not be negative")
            if value > _UNIT_MAXIMA.get(unit, math.inf):
                raise ValueError(
                    f"{column} is '{text}'; its unit is {unit}, so it must be at most {_UNIT_MAXIMA[unit]}"
                )
        row[column] = int(value) if value is not None and column in _INTEGER_COLUMNS else value
    if empty_columns := [column for column in ("injection", "scenes", "seed") if row[column] in (None, "")]:
        raise ValueError(f"{empty_columns[0]} is empty")
    for column in ("injection", "variant"):
        if any(unicodedata.category(character) == "Cc" for character in row[column]):
            raise ValueError(f"{column} is {row[column]!r}, which contains a control character")
    if row["status"] == DONE and all(row[metric] is None for metric in ERROR_METRICS):
        row["status"] = FAILED
    return row


def _infer_planned_keys(trial_keys: list[TrialKey]) -> list[TrialKey]:
    """Infer the intended grid: every arm with every seed, at every scene count of its path, mode and variant."""
    seeds = {trial_key.seed for trial_key in trial_keys}
    scene_counts: dict[Arm, set[int]] = defaultdict(set)
    for trial_key in trial_keys:
        scene_counts[get_control_arm(trial_key.arm)].add(trial_key.scenes)
    arms = {trial_key.arm: scene_counts[get_control_arm(trial_key.arm)] for trial_key in trial_keys}
    if sum(map(len, arms.values())) * len(seeds) > 2 * len(trial_keys) + 100:
        return []  # too sparse to be a grid
    return [build_trial_key(arm, *block_key) for arm, counts in arms.items() for block_key in product(counts, seeds)]


def _require_one_spelling(path: StoragePath, noun: str, names: Iterable[str], ignored_pattern: str) -> None:
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        if (similar_name := spellings.setdefault(re.sub(ignored_pattern, "", name.lower()), name)) != name:
            raise DataError(
                f"{path} has the {noun} '{similar_name}' and '{name}', which differ only in spaces or punctuation, "
                "or in case; use one spelling, or clearly distinct names"
            )


def _validate_variants(path: StoragePath, rows: dict[int, Row]) -> None:
    """Require that all of `rows`, keyed by row number, have a variant or none has, and one scale per variant."""
    if not any(row["variant"] for row in rows.values()):
        return
    scales: dict[str, str] = {}
    for row_number, row in rows.items():
        variant, scale = row["variant"], row["scale"]
        if not variant:
            raise DataError(
                f"{path}, row {row_number}: variant is empty, but other rows have one; "
                "name it, and repeat a shared control for each variant"
            )
        if scale and scales.setdefault(variant, scale) != scale:
            raise DataError(
                f"{path}, row {row_number}: scale is '{scale}', but variant {variant} also has '{scales[variant]}'"
            )
    _require_one_spelling(path, "variants", (row["variant"] for row in rows.values()), r"[\s_]")


def read_table(path: StoragePath, metric: str = ALL_EPE) -> TrialResults:
    """Read and validate a table with one row per trial. Raise DataError if it is invalid or ambiguous."""
    if (get_file_size(path) or 0) > _MAX_BYTES:
        raise DataError(f"{path} is over {_MAX_BYTES // 10**6} MB; a table must have only one row per trial")
    raw_rows = _read_parquet_rows(path) if path.suffix.lower() in (".parquet", ".pq") else _read_csv_rows(path)
    if not 0 < len(raw_rows) <= MAX_ROWS:
        raise DataError(f"{path} has {len(raw_rows)} rows; a table must have 1 to {MAX_ROWS} trials")
    decimal_mark, rows = _detect_decimal_mark(path, raw_rows), {}
    first_row_numbers: dict[TrialKey, int] = {}
    for row_number, raw_row in raw_rows:
        try:
            row = _parse_row(raw_row, decimal_mark)
        except ValueError as error:
            raise DataError(f"{path}, row {row_number}: {error}") from None
        trial_key = get_trial_key(row)
        if row["search_trial"] is None and first_row_numbers.setdefault(trial_key, row_number) != row_number:
            raise DataError(
                f"{path}: rows {first_row_numbers[trial_key]} and {row_number} are both {trial_key.name}; "
                "give each repeated trial a different seed"
            )
        rows[row_number] = row
    _require_one_spelling(path, "modes", (row["injection"] for row in rows.values()), r"[\s_*-]|[.,;]$")
    _validate_variants(path, rows)
    trials = collect_trial_results(list(rows.values()), _infer_planned_keys(list(first_row_numbers)), metric)
    stage1_errors = {(row[_STAGE1_COLUMN], row["variant"]) for row in rows.values() if row[_STAGE1_COLUMN]}
    stage1_scores = [{GLASS_EPE: error, "variant": variant} for error, variant in sorted(stage1_errors)]
    return replace(trials, stage1_scores=stage1_scores)
