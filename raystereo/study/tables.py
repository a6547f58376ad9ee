"""Write a study's Parquet tables and plan.json from the manifests of the current plan."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raystereo.evaluation.metrics import METRICS, SCORES, Row
from raystereo.storage.files import atomic_write, read_json, write_json
from raystereo.storage.paths import StoragePath
from raystereo.study.config import hash_settings
from raystereo.study.jobs import SCORES_FILE, EvaluationJob, TrainingJob
from raystereo.study.plan import Plan
from raystereo.study.pretrained import ImportJob
from raystereo.study.settings import SEARCHABLE_SETTINGS, get_searched_key
from raystereo.study.store import FORMAT_VERSION, MODEL_FILE, PLAN_FILE
from raystereo.study.subject import describe_subject, list_limitations
from raystereo.study.variant_plan import VariantPlan
from raystereo.trial_key import DONE, FAILED, PRUNED, VARIANT

SEARCH_TRIAL_COMPLETE = "complete"  # the `state` of a search trial that ran all of its steps

_TRIAL_KEY_COLUMNS = {
    "path": "string",
    "injection": "string",
    "light": "string",
    "scenes": "int64",
    "seed": "int64",
    VARIANT: "string",
}
_RESULT_COLUMNS = {
    **_TRIAL_KEY_COLUMNS,
    "status": "string",
    **dict.fromkeys((*SCORES, "ordinary_epe", "validation_epe", "late_gain", "epochs", "train_seconds"), "double"),
    **dict.fromkeys(("best_step", "steps", "total_steps", "search_trial"), "int64"),
    "checkpoint": "string",
    "evaluation": "string",
    "error": "string",
    "scale": "string",
    "test_set": "string",
}
_SCORE_COLUMNS = {**_TRIAL_KEY_COLUMNS, "search_trial": "int64", "scene": "string", **dict.fromkeys(SCORES, "double")}
_SLICE_COLUMNS = {
    **_TRIAL_KEY_COLUMNS,
    "search_trial": "int64",
    "by": "string",
    "group": "string",
    "glass_epe": "double",
}
_STAGE1_COLUMNS = {
    VARIANT: "string",
    "test_set": "string",
    "light": "string",
    **dict.fromkeys(METRICS, "double"),
    "checkpoint": "string",
}


def _write_parquet(path: StoragePath, columns: dict[str, str], rows: list[Row]) -> None:
    schema = pa.schema(list(columns.items()), metadata={"raystereo.table": str(FORMAT_VERSION)})
    with atomic_write(path) as temporary_path:
        pq.write_table(pa.Table.from_pylist(rows, schema), temporary_path)


def _list_varied_keys(plan: Plan) -> list[str]:
    """Return the dotted keys of the settings that are columns of the results."""
    return [*plan.settings.space.grid, *map(get_searched_key, plan.settings.search.settings)]


def _build_setting_columns(plan: Plan, job: TrainingJob, search_trial: dict[str, Any]) -> Row:
    sampled = search_trial.get("settings", {})
    values = plan.get_trial_settings(job)
    values |= {get_searched_key(name): sampled[name] for name in sampled.keys() & SEARCHABLE_SETTINGS}
    return {key: values[key] for key in _list_varied_keys(plan)}


def build_trial_rows(plan: Plan) -> list[Row]:
    """Return one row for each trial that is done, failed or pruned."""
    rows, trials = [], [plan.build_model_jobs(job) for job in plan.trials]
    manifests = plan.store.read_model_manifests([jobs.keys for jobs in trials])
    pending_keys = [next((key for key in jobs.keys if key not in manifests), None) for jobs in trials]
    states = plan.store.read_states(filter(None, pending_keys))
    for index, (jobs, pending_key) in enumerate(zip(trials, pending_keys, strict=True)):
        job, (evaluation,) = plan.trials[index], jobs.evaluations
        assert job.trial_key
        variant = plan.variants[job.trial_key.variant]
        search_trial, state = plan.search["trials"][index] if plan.search else {}, states.get(pending_key or "", {})
        awaits_evaluation = pending_key == evaluation.key and search_trial.get("state") == SEARCH_TRIAL_COMPLETE
        if search_trial.get("state") == PRUNED:
            error = search_trial["error"] or state.get("validation_epe")
            outcome = {"status": PRUNED, "steps": state.get("step"), "validation_epe": error}
        elif pending_key is None:
            outcome = manifests[job.key]["summary"] | manifests[evaluation.key]["summary"]
            outcome |= {"status": DONE, "checkpoint": f"{job.key}/{MODEL_FILE}", "evaluation": evaluation.key}
        elif "error" in state or (search_trial and not awaits_evaluation):
            outcome = {"status": FAILED, "error": state.get("error", "Ray Tune lost the trial")}
        else:
            continue
        rows.append(
            dict.fromkeys(_RESULT_COLUMNS)
            | job.trial_key._asdict()
            | _build_setting_columns(plan, job, search_trial)
            | outcome
            | {"search_trial": search_trial.get("number"), "scale": variant.scale, "test_set": variant.test_set}
        )
    return rows


def _read_stage1_evaluations(plan: Plan, variant: VariantPlan) -> list[dict[str, Any]]:
    """Return the manifests of the evaluations of the variant's Stage 1, or [] unless all are complete."""
    job_keys = [variant.stage1.key, *(job.key for job in variant.list_stage1_evaluations())]
    manifests = plan.store.read_model_manifests([job_keys])
    return [manifests[key] for key in job_keys[1:]] if all(key in manifests for key in job_keys) else []


def build_stage1_rows(plan: Plan) -> list[Row]:
    """For each variant, return Stage 1's scores on its own test scenes, then on the trials' under each light."""
    return [
        manifest["summary"]
        | {"test_set": "stage2" if index else "stage1", "light": manifest["made_from"]["light"]}
        | {VARIANT: variant.name, "checkpoint": f"{variant.stage1.key}/{MODEL_FILE}"}
        for variant in plan.variants.values()
        for index, manifest in enumerate(_read_stage1_evaluations(plan, variant))
    ]


def _build_plan_entry(job: TrainingJob | ImportJob, evaluations: Sequence[EvaluationJob]) -> dict[str, Any]:
    return {
        "address": job.key,
        "evaluations": [evaluation.key for evaluation in evaluations],
        "steps": job.training.steps,
        "pixels_per_step": job.pixels_per_step,
    }


def _build_trial_entry(plan: Plan, job: TrainingJob) -> dict[str, Any]:
    assert job.trial_key
    identity = job.trial_key._asdict() | {"name": job.trial_key.name, "settings": plan.get_trial_settings(job)}
    return identity | _build_plan_entry(job, plan.build_model_jobs(job).evaluations)


def _build_variant_entry(plan: Plan, variant: VariantPlan) -> dict[str, Any]:
    stage1_evaluations = _read_stage1_evaluations(plan, variant)
    test_set = stage1_evaluations[-1]["test_set"] if stage1_evaluations else None
    return {
        "name": variant.name,
        "overrides": variant.overrides,
        "subject": describe_subject(variant.settings, variant.rig, test_set),
        "scale": variant.scale,
        "test_set": variant.test_set,
        "stage1": _build_plan_entry(variant.stage1, variant.list_stage1_evaluations()),
        "origin": asdict(variant.origin),
        "limitations": list_limitations(variant.settings),
    }


def _write_plan(plan: Plan) -> None:
    variants = [_build_variant_entry(plan, variant) for variant in plan.variants.values()]
    content = {
        "version": FORMAT_VERSION,
        "revisions": plan.revisions,
        "config_hashes": hash_settings(plan.settings),
        "subject": variants[0]["subject"],
        "variants": variants,
        "varied": _list_varied_keys(plan),
        "shards": [job.key for job in plan.list_required_shards()],
        "trials": [_build_trial_entry(plan, job) for job in plan.trials],
        "launch": plan.store.run_id,
        "at_once": plan.concurrency,
        "is_search": bool(plan.candidates),
        "notes": plan.notes + plan.read_data_notes(),
        "answer": asdict(plan.settings.answer),
        "search": plan.search,
    }
    write_json(plan.store.root / PLAN_FILE, content)


def _infer_column_type(values: list[Any]) -> str:
    value_types = {type(value) for value in values if value is not None}
    if value_types == {bool}:
        return "bool"
    return "int64" if value_types == {int} else "double" if value_types <= {int, float} else "string"


def _write_results(plan: Plan, rows: list[Row]) -> None:
    varied_columns = {key: _infer_column_type([row[key] for row in rows]) for key in _list_varied_keys(plan)}
    text_keys = [key for key, column_type in varied_columns.items() if column_type == "string"]
    rows = [row | {key: str(row[key]) for key in text_keys if row[key] is not None} for row in rows]
    _write_parquet(plan.store.root / "results.parquet", _TRIAL_KEY_COLUMNS | varied_columns | _RESULT_COLUMNS, rows)


def write_tables(plan: Plan) -> None:
    root, results = plan.store.root, build_trial_rows(plan)
    scores, slices = [], []
    done_rows = [row for row in results if row["status"] == DONE]
    scores_by_job_key = plan.store.map_concurrently(
        lambda job_key: read_json(plan.store.get_path(job_key, SCORES_FILE)), {row["evaluation"] for row in done_rows}
    )
    for row in done_rows:
        trial_scores = scores_by_job_key[row["evaluation"]]
        trial_columns = {column: row[column] for column in (*_TRIAL_KEY_COLUMNS, "search_trial")}
        scores += [trial_columns | scene for scene in trial_scores["scenes"]]
        for name, error in trial_scores["slices"].items():
            slices.append(trial_columns | dict(zip(("by", "group"), name.split("/"), strict=True), glass_epe=error))
    _write_results(plan, results)
    _write_parquet(root / "scores.parquet", _SCORE_COLUMNS, scores)
    _write_parquet(root / "slices.parquet", _SLICE_COLUMNS, slices)
    _write_parquet(root / "stage1.parquet", _STAGE1_COLUMNS, build_stage1_rows(plan))
    _write_plan(plan)  # last: until then, `archive` identifies the earlier results by their plan.json
