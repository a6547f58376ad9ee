"""Resolving a MODEL argument or a `checkpoint` setting to a file."""

import logging
from typing import NamedTuple

from raystereo.analysis.trial_results import get_trial_key
from raystereo.errors import DataError
from raystereo.evaluation.metrics import Row
from raystereo.model.settings import list_shipped_models
from raystereo.scene import POLARIZED
from raystereo.storage.paths import StoragePath, resolve_path
from raystereo.study.store import MODEL_FILE, Store

logger = logging.getLogger(__name__)


class ResolvedModel(NamedTuple):
    checkpoint_path: StoragePath
    trial_name: str | None = None  # set if the trial was selected from a study


def _read_rows(study_directory: StoragePath, table: str) -> list[Row]:
    # Imported here, because SciPy is slow to import and most models are not given as a study.
    from raystereo.study.results import read_rows

    return read_rows(study_directory, table)


def _require_one_variant(root: StoragePath, rows: list[Row], column: str, problem: str) -> None:
    """Raise DataError, listing a checkpoint for each variant, if `rows` differ in `column`."""
    if len({row.get(column) for row in rows}) > 1:
        paths = {row["variant"]: Store(root).job_root / row["checkpoint"] for row in reversed(rows)}
        choices = "".join(f"\n  {variant}: {path}" for variant, path in sorted(paths.items()))
        raise DataError(f"{root} has {problem}. Give the checkpoint of one variant:{choices}")


def _select_best_trial(store: Store) -> ResolvedModel:
    """Select the polarized trial with the lowest validation error, or any such trial if the data is unpolarized."""
    finished_rows = [row for row in _read_rows(store.root, "results") if row["checkpoint"]]
    if not finished_rows:
        raise DataError(f"{store.root} has no finished trial")
    polarized_rows = [row for row in finished_rows if row["light"] == POLARIZED]
    ranked_rows = sorted(polarized_rows or finished_rows, key=lambda row: row["validation_epe"])
    _require_one_variant(store.root, ranked_rows, "scale", "variants whose errors in pixels are not comparable")
    best_row = ranked_rows[0]
    checkpoint_path, trial_name = store.job_root / best_row["checkpoint"], get_trial_key(best_row).name
    # Stage 1 is evaluated under every light that the data has.
    if not polarized_rows and any(row["light"] == POLARIZED for row in _read_rows(store.root, "stage1")):
        raise DataError(
            f"{store.root} has no finished polarized trial, only controls. "
            f"To use the best control, give its checkpoint: {checkpoint_path}"
        )
    logger.info("Using trial %s, the best by validation error: %s", trial_name, checkpoint_path)
    return ResolvedModel(checkpoint_path, trial_name)


def _find_stage1_checkpoint(study_directory: StoragePath) -> StoragePath:
    rows = _read_rows(study_directory, "stage1")
    if not rows:
        raise DataError(f"{study_directory} has no finished Stage 1")
    _require_one_variant(study_directory, rows, "checkpoint", "more than one Stage 1")
    return Store(study_directory).job_root / rows[0]["checkpoint"]


def resolve_model(model: str | StoragePath) -> ResolvedModel:
    """Resolve a shipped model's name, a checkpoint or its directory, a study (its best trial) or STUDY/stage1."""
    shipped_models = list_shipped_models()
    if isinstance(model, str) and model in shipped_models:
        return ResolvedModel(shipped_models[model])
    path = resolve_path(model)
    if path.is_file():
        return ResolvedModel(path)
    if (path / MODEL_FILE).is_file():
        return ResolvedModel(path / MODEL_FILE)
    if Store(path).is_study():
        return _select_best_trial(Store(path))
    if path.name == "stage1" and Store(path.parent).is_study():
        return ResolvedModel(_find_stage1_checkpoint(path.parent))
    raise DataError(f"'{model}' is not a checkpoint, a study or a shipped model ({', '.join(shipped_models)})")


def find_checkpoint(model: str | StoragePath) -> StoragePath:
    return resolve_model(model).checkpoint_path
