"""Preserves a study's tables, config and report before a run with other settings, data or code replaces them."""

from dataclasses import dataclass
from typing import Any

from raystereo.errors import DataError
from raystereo.storage.checksums import hash_file
from raystereo.storage.files import atomic_write, hash_json, require_version
from raystereo.storage.paths import StoragePath
from raystereo.study.config import hash_settings
from raystereo.study.plan import Plan
from raystereo.study.results import read_rows
from raystereo.study.store import ARCHIVE_DIRECTORY, BEST_CONFIG_FILE, CONFIG_FILE, FORMAT_VERSION, PLAN_FILE, Store
from raystereo.trial_key import DONE

_ARCHIVED_FILES = (
    *(f"{table}.parquet" for table in ("results", "scores", "slices", "stage1")),
    PLAN_FILE,
    CONFIG_FILE,
    BEST_CONFIG_FILE,
    "answer.json",
    "report.html",
)


@dataclass(frozen=True)
class OutdatedResults:
    study_directory: StoragePath
    archive: Store
    message: str  # tells the user what the run repeats, and where the earlier results are

    def write_archive(self) -> None:
        """Copy the results, unless the archive is complete. The marker file, which is written last, completes it.

        A run replaces plan.json after the other files. If it is interrupted in between, the next run derives the same
        archive name from plan.json, finds that archive complete, and does not copy the mixed files over it.
        """
        if self.archive.is_study():
            return
        for name in _ARCHIVED_FILES:
            if (source := self.study_directory / name).is_file():
                with atomic_write(self.archive.root / name) as temporary_path:
                    temporary_path.write_bytes(source.read_bytes())
        self.archive.write_marker()


def _list_finished_jobs(study_directory: StoragePath) -> set[str]:
    """Return the keys of the finished Stage 1 and of the trials' evaluations in the tables."""

    def read_existing_rows(table_name: str) -> list[dict[str, Any]]:
        return read_rows(study_directory, table_name) if (study_directory / f"{table_name}.parquet").is_file() else []

    rows = [*read_existing_rows("stage1"), *(row for row in read_existing_rows("results") if row["status"] == DONE)]
    return {row.get("evaluation") or row["checkpoint"].rpartition("/")[0] for row in rows}


def _describe_revision_change(plan: Plan, stored_plan: dict[str, Any]) -> str | None:
    # The plan of release 0.3 has no revisions, and none of its job keys is still valid.
    stored_revisions = stored_plan.get("revisions", dict.fromkeys(plan.revisions))
    changed = [name for name, revision in plan.revisions.items() if stored_revisions.get(name, revision) != revision]
    if not changed:
        return None
    origin = f"other code revisions ({', '.join(changed)})" if "revisions" in stored_plan else "release 0.3 or earlier"
    is_retrained = changed != ["metrics"] and plan.filter_pending([*plan.models, *plan.candidates])
    consequence = "this run trains the models again" if is_retrained else "this run evaluates the stored models again"
    return f"The study's results come from {origin}, so {consequence}"


def _describe_loss(plan: Plan, stored_plan: dict[str, Any]) -> str | None:
    """Return why running `plan` would lose a result or a setting, or None if it only extends or resumes the study."""
    root, hashes = plan.store.root, hash_settings(plan.settings)
    stored_hashes = stored_plan.get("config_hashes", {})
    try:
        finished_keys = _list_finished_jobs(root)
    except DataError:
        return "A table of the study cannot be read, so this run writes it again"
    if finished_keys:
        if stored_plan and (revision_change := _describe_revision_change(plan, stored_plan)):
            return revision_change
        planned_keys = {key for job in plan.models for key in plan.build_model_jobs(job).keys}
        if plan.candidates and stored_plan.get("is_search"):  # a resumed search reads its trials from optuna.db
            planned_keys |= {key for trial in stored_plan["trials"] for key in trial["evaluations"]}
        if finished_keys - planned_keys or stored_hashes.get("experiment") not in (None, hashes["experiment"]):
            return "The study's results come from other settings or data"
    if stored_hashes and (root / CONFIG_FILE).is_file():
        text = (root / CONFIG_FILE).read_text(encoding="utf-8", errors="replace")
        if hash_json(text) not in (stored_hashes["text"], hashes["text"]):
            return f"The study's {CONFIG_FILE} was edited, and this run replaces it"
    return None


def find_outdated_results(plan: Plan) -> OutdatedResults | None:
    """Return None unless running `plan` would lose results or settings that the study directory holds."""
    root, stored_plan = plan.store.root, plan.store.read_optional_json("", PLAN_FILE) or {}
    require_version(root / PLAN_FILE, stored_plan.get("version", FORMAT_VERSION), FORMAT_VERSION)
    if not (reason := _describe_loss(plan, stored_plan)):
        return None
    # Without a readable plan.json, the tables identify the results.
    identity = stored_plan or [hash_file(root / name) for name in _ARCHIVED_FILES if (root / name).is_file()]
    archive = Store(root / ARCHIVE_DIRECTORY / hash_json(identity))
    return OutdatedResults(root, archive, f"{reason}. The earlier tables and report are kept in {archive.root}")
