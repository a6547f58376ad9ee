"""A Tune `ResultGrid` of a study, built from its tables and manifests.

Ray restores a grid by unpickling the files of one experiment. A study has an experiment for each time that it was
resumed or extended, and none if it ran without Ray.
"""

from typing import Any

import pandas as pd
from pyarrow.fs import LocalFileSystem
from ray import tune
from ray.tune.experiment import Trial

from raystereo.analysis.trial_results import get_trial_key
from raystereo.cluster.reporting import ERROR_KEY
from raystereo.errors import DataError, TrainingError
from raystereo.evaluation.metrics import Row
from raystereo.storage.paths import RemotePath, StoragePath
from raystereo.study.results import read_rows
from raystereo.study.store import PLAN_FILE, Store
from raystereo.trial_key import AXES, FAILED, VARIANT


def _split_path(path: StoragePath) -> tuple[str, Any]:
    return (path.arrow_path, path.file_system) if isinstance(path, RemotePath) else (str(path), LocalFileSystem())


class _StoredTrial(Trial):
    def __init__(self, store: Store, row: Row, config: dict[str, Any], job_key: str, manifest: dict[str, Any]) -> None:
        name = get_trial_key(row).name + ("" if row["search_trial"] is None else f"-{row['search_trial']}")
        super().__init__("raystereo", config=config, trial_id=name, stub=True)
        self.status = Trial.ERROR if row["status"] == FAILED else Trial.TERMINATED
        metrics = {column: value for column, value in row.items() if value is not None and column not in config}
        metrics |= {"trial_id": name, "training_iteration": row["steps"] or 0}
        errors = dict(manifest.get("validations", ()))
        history = [
            {"training_iteration": step, "loss": loss, ERROR_KEY: errors.get(step)}
            for step, loss in manifest.get("losses", ())
        ]
        for result in (*history, metrics | {"config": config}):
            reported = {key: value for key, value in result.items() if value is not None}
            self.update_last_result(reported)  # type: ignore[no-untyped-call]
        path, file_system = _split_path(store.job_root / job_key)
        checkpoint = tune.Checkpoint(path, file_system) if row["checkpoint"] else None
        self.result = tune.Result(
            metrics=self.last_result,
            checkpoint=checkpoint,
            error=TrainingError(row["error"]) if row["status"] == FAILED else None,
            path=path,
            metrics_dataframe=pd.DataFrame([*history, metrics]),
            best_checkpoints=[(checkpoint, self.last_result)] if checkpoint else [],
            _storage_filesystem=file_system,
        )


class _StoredAnalysis(tune.ExperimentAnalysis):
    def _fetch_trial_dataframe(self, trial: Any) -> Any:
        return trial.result.metrics_dataframe


class StudyResultGrid(tune.ResultGrid):
    def _trial_to_result(self, trial: Any) -> Any:
        return trial.result


def read_result_grid(store: Store) -> StudyResultGrid:
    plan, rows = store.read_plan(), read_rows(store.root, "results")
    # The trials of a search can have equal trial keys, and are identified by their numbers.
    numbers = (
        [trial["number"] for trial in plan["search"]["trials"]] if plan["search"] else [None] * len(plan["trials"])
    )
    entries = {(get_trial_key(entry), number): entry for entry, number in zip(plan["trials"], numbers, strict=True)}
    manifests, trials = store.read_manifests(entry["address"] for entry in plan["trials"]), list[Trial]()
    for row in rows:
        # During a run, results.parquet is replaced just before plan.json.
        if entry := entries.get((get_trial_key(row), row["search_trial"])):
            columns = (*AXES, *([VARIANT] if row[VARIANT] else []), *plan["varied"])
            config = entry.get("settings", {}) | {column: row[column] for column in columns}
            trials.append(_StoredTrial(store, row, config, entry["address"], manifests.get(entry["address"], {})))
    if not trials:
        raise DataError(f"no trial of {store.root} has ended yet")
    path, file_system = _split_path(store.root / PLAN_FILE)
    return StudyResultGrid(
        _StoredAnalysis(
            path, storage_filesystem=file_system, trials=trials, default_metric=ERROR_KEY, default_mode="min"
        )
    )
