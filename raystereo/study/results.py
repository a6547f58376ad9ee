"""Reads the results of a study from its Parquet tables, without importing PyTorch."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raystereo.analysis.settings import AnswerSettings
from raystereo.analysis.table_reader import open_parquet, read_table
from raystereo.analysis.trial_results import StartingModel, TrialResults, collect_trial_results, get_trial_key
from raystereo.errors import DataError, suggest_choices
from raystereo.evaluation.metrics import Row
from raystereo.scene import Array
from raystereo.storage.files import require_version
from raystereo.storage.paths import StoragePath
from raystereo.study.store import FORMAT_VERSION, Store
from raystereo.trial_key import VARIANT, TrialKey


@dataclass(frozen=True)
class StudyResults:
    """For a standalone table of trials, only `name`, `trials` and `settings` are set."""

    name: str
    trials: TrialResults
    settings: AnswerSettings = field(default_factory=AnswerSettings)
    store: Store | None = None
    plan: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    stage1_rows: list[Row] = field(default_factory=list)
    scene_errors: dict[TrialKey, Array] = field(default_factory=dict)  # the primary endpoint, for every test scene


def read_study_table(study_directory: StoragePath, table_name: str, columns: list[str] | None = None) -> Any:
    path = study_directory / f"{table_name}.parquet"
    if not path.is_file():
        raise DataError(f"{study_directory} has no {path.name} yet; run the study first")
    advice = "run the study again to rewrite it"
    with open_parquet(path, advice) as file:
        version = (file.schema_arrow.metadata or {}).get(b"raystereo.table", b"")
        if not version.isdigit():
            raise DataError(f"{path} has no format version, so another program has saved it; {advice}")
        require_version(path, int(version), FORMAT_VERSION)
        table = file.read(columns and [column for column in columns if column in file.schema_arrow.names])
    if VARIANT not in table.column_names:  # before format version 3
        table = table.append_column(VARIANT, pa.repeat("", table.num_rows))
    return table


def read_rows(study_directory: StoragePath, table_name: str) -> list[Row]:
    return read_study_table(study_directory, table_name).to_pylist()


def _read_scene_errors(study_directory: StoragePath, metrics: list[str]) -> dict[str, dict[TrialKey, Array]]:
    """Read each of `metrics` by trial and test scene, in test set order. NaN where a scene has no pixels for it."""
    key_columns = list(TrialKey._fields)
    scores = read_study_table(study_directory, "scores", [*key_columns, *metrics])
    metrics = [metric for metric in metrics if metric in scores.column_names]
    # Multithreaded grouping does not preserve the row order.
    grouped = scores.group_by(key_columns, use_threads=False).aggregate([(metric, "list") for metric in metrics])
    trial_keys = [get_trial_key(row) for row in grouped.select(key_columns).to_pylist()]
    return {
        metric: {
            trial_key: errors.values.to_numpy(False)
            for trial_key, errors in zip(trial_keys, grouped[f"{metric}_list"], strict=True)
        }
        for metric in metrics
    }


def _read_starting_model(variant: dict[str, Any]) -> StartingModel:
    origin, limitations = variant["origin"], tuple(variant.get("limitations", ()))
    return StartingModel(origin["sentence"], origin["may_have_seen_glass"], origin["finetunes"], limitations)


def _read_study_results(store: Store, overrides: dict[str, Any]) -> StudyResults:
    rows, stage1_rows = read_rows(store.root, "results"), read_rows(store.root, "stage1")
    plan = store.read_plan()
    settings = AnswerSettings(**plan["answer"] | overrides)
    trials = collect_trial_results(rows, [] if plan["search"] else map(get_trial_key, plan["trials"]), settings.metric)
    scene_errors = _read_scene_errors(store.root, list({trials.metric, *trials.available_metrics}))
    for row in read_rows(store.root, "slices"):
        if run := trials.runs.get(get_trial_key(row)):
            run[f"{row['by']}/{row['group']}"] = row["glass_epe"]
    valid_errors = {
        metric: {key: errors[~np.isnan(errors)] for key, errors in errors_by_trial.items() if key in trials.runs}
        for metric, errors_by_trial in scene_errors.items()
    }
    trials = replace(
        trials,
        scene_errors=valid_errors,
        stage1_scores=[row for row in stage1_rows if row["test_set"] == "stage2"],
        opaque_stage1_scores=[row for row in stage1_rows if row["test_set"] == "stage1"],
        variants=trials.variants | {variant["name"]: _read_starting_model(variant) for variant in plan["variants"]},
    )
    primary_errors = scene_errors.get(trials.metric, {})
    return StudyResults(store.root.name, trials, settings, store, plan, rows, stage1_rows, primary_errors)


def read_results(source: StoragePath, **overrides: Any) -> StudyResults:
    """Read a study directory, or a CSV or Parquet table of trials.

    `overrides` replace the study's `answer` settings unless they are None. A `metric` among them must be a column of
    the results, whereas the study's own setting falls back to a column that is.
    """
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if source.is_file():
        settings = AnswerSettings(**overrides)
        results = StudyResults(source.name, read_table(source, settings.metric), settings)
    elif (store := Store(source)).is_study():
        results = _read_study_results(store, overrides)
    else:
        raise DataError(f"{source} is neither a study nor a table")
    if (metric := overrides.get("metric")) not in (None, results.trials.metric):
        raise DataError(f"{source} has no values of {metric}. {suggest_choices('', results.trials.available_metrics)}")
    return results
