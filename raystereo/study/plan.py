"""The plan of a study: the jobs of all its variants, and which of them are still to run."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar

from raystereo.data.dataset import Dataset
from raystereo.errors import SettingsError, require
from raystereo.storage.files import check_disk_space
from raystereo.storage.paths import StoragePath, resolve_path
from raystereo.study.job_spec import get_code_revisions
from raystereo.study.jobs import CheckJob, EvaluationJob, ModelJobs, ShardJob, TrainingJob
from raystereo.study.model_resolver import find_checkpoint
from raystereo.study.overrides import get_setting, summarize_value
from raystereo.study.pretrained import ImportJob
from raystereo.study.scene_subset import SceneSubset
from raystereo.study.settings import SIMULATOR, StudySettings, name_variant_in_errors
from raystereo.study.store import Store
from raystereo.study.variant_plan import VariantPlan, VariantPlanner, apply_stage2_settings
from raystereo.trial_key import AXES, VARIANT


class _KeyedJob(Protocol):
    @property
    def key(self) -> str: ...


_Job = TypeVar("_Job", bound=_KeyedJob)


def _deduplicate_jobs(jobs: Iterable[_Job]) -> list[_Job]:
    jobs_by_key: dict[str, _Job] = {}
    for job in jobs:
        jobs_by_key.setdefault(job.key, job)
    return list(jobs_by_key.values())


@dataclass(frozen=True)
class Plan:
    settings: StudySettings
    store: Store
    checks: list[CheckJob]
    shards: list[ShardJob]
    variants: dict[str, VariantPlan]  # by name; a study without variants has one, whose name is empty
    trials: list[TrainingJob]  # trials of different variants have the same job key if their inputs are equal
    # A search starts with empty `trials`. It derives them from `candidates`, and summarizes its results in `search`.
    candidates: list[TrainingJob] = field(default_factory=list)
    search: dict[str, Any] | None = None
    concurrency: int = 1

    @cached_property
    def stage1_jobs(self) -> list[TrainingJob | ImportJob]:
        return _deduplicate_jobs(variant.stage1 for variant in self.variants.values())

    @property
    def models(self) -> list[TrainingJob | ImportJob]:
        return [*self.stage1_jobs, *self.trials]

    @property
    def revisions(self) -> dict[str, int]:
        stages = (stage for plan in self.variants.values() for stage in (plan.settings.stage1, plan.settings.stage2))
        is_simulated = [stage.data == SIMULATOR for stage in stages]
        return get_code_revisions(uses_simulator=any(is_simulated), uses_dataset=not all(is_simulated))

    @property
    def notes(self) -> list[str]:
        """The deviations from the settings. A note that applies to only some variants names them."""
        notes = []
        for note in dict.fromkeys(note for variant in self.variants.values() for note in variant.notes):
            names = [name for name, variant in self.variants.items() if note in variant.notes]
            notes.append(note if len(names) == len(self.variants) else f"In {'; '.join(names)}: {note}")
        return notes

    def get_trial_settings(self, job: TrainingJob) -> dict[str, Any]:
        """Return the axes of a trial and, as scalars by dotted key, its value of each setting that any variant sets."""
        assert job.trial_key
        variant = self.variants[job.trial_key.variant]
        keys = dict.fromkeys(key for other in self.variants.values() for key in other.overrides)
        axes = {axis: getattr(job.trial_key, axis) for axis in (*AXES, *([VARIANT] if variant.name else []))}
        return axes | {key: summarize_value(key, get_setting(variant.settings, key)) for key in keys}

    def build_model_jobs(self, job: TrainingJob | ImportJob) -> ModelJobs:
        """Add its evaluations to `job`: for a trial that of its variant, for a Stage 1 those of all its variants."""
        if isinstance(job, TrainingJob) and job.trial_key:
            variant = self.variants[job.trial_key.variant]
            evaluation = EvaluationJob(
                job.key, variant.test, job.trial_key.light, variant.opaque_test, job.plugins, job.has_frozen_matcher
            )
            return ModelJobs(job, (evaluation,))
        variants = (variant for variant in self.variants.values() if variant.stage1.key == job.key)
        evaluations = (evaluation for variant in variants for evaluation in variant.list_stage1_evaluations())
        return ModelJobs(job, tuple(_deduplicate_jobs(evaluations)))

    def list_unfinished(self, jobs: Iterable[TrainingJob | ImportJob]) -> list[ModelJobs]:
        """Return the jobs of the models among `jobs` that still need training or evaluation.

        A model that several variants share is listed once, with the evaluations of all of them.
        """
        models: dict[str, ModelJobs] = {}
        for job in jobs:
            model = self.build_model_jobs(job)
            first = models.get(job.key, model)
            evaluations = _deduplicate_jobs([*first.evaluations, *model.evaluations])
            models[job.key] = ModelJobs(first.training, tuple(evaluations))
        manifests = self.store.read_model_manifests([model.keys for model in models.values()])
        return [model for model in models.values() if not all(key in manifests for key in model.keys)]

    def list_required_shards(self) -> list[ShardJob]:
        """Return the shards that the incomplete jobs read. Evaluating stored models needs only the test scenes."""
        if self.candidates:
            return self.shards
        subsets: list[SceneSubset | None] = []
        for model in self.list_unfinished(self.models):
            subsets += [subset for job in model.evaluations for subset in (job.test, job.opaque_test)]
        for job in self.filter_pending(self.models):
            subsets += [job.validation, job.opaque, job.glass] if isinstance(job, TrainingJob) else []
        unique_subsets = {subset.content_hash: subset for subset in subsets if subset}
        required_keys = {job_key for subset in unique_subsets.values() for job_key in subset.shards.values()}
        return [job for job in self.shards if job.key in required_keys]

    def build_search_job(self, parameters: dict[str, Any]) -> TrainingJob:
        """Build the job for `parameters`, a sample of `settings.get_search_domains()`."""
        variant = self.variants[self.settings.get_space().format_variant(parameters)]
        expected = parameters["injection"], parameters["scenes"], variant.name
        job = next(
            job
            for job in self.candidates
            if (key := job.trial_key) and (key.injection, key.scenes, key.variant) == expected
        )
        settings = replace(variant.settings, stage2=variant.settings.stage2.apply_search_parameters(parameters))
        return apply_stage2_settings(job, settings, variant.stage1.key)

    def filter_pending(self, jobs: list[_Job]) -> list[_Job]:
        manifests = self.store.read_manifests(job.key for job in jobs)
        return [job for job in jobs if job.key not in manifests]

    def read_data_notes(self) -> list[str]:
        """Return the notes of the dataset checks that have passed."""
        return [note for check in self.checks for note in check.read_notes(self.store)]

    def is_done(self) -> bool:
        return not self.candidates and not self.list_unfinished(self.models)

    def estimate_shard_bytes(self) -> int:
        return sum(job.block.estimate_bytes() for job in self.filter_pending(self.list_required_shards()))


def _validate_search(settings: StudySettings, variants: dict[str, VariantPlan], jobs: list[TrainingJob]) -> None:
    require(
        len({(variant.scale, variant.settings.stage2.validate_by) for variant in variants.values()}) == 1,
        "a search ranks trials by validation error in pixels, which is not comparable between these variants. "
        "Compare image sizes, baselines, distances, datasets and stage2.validate_by in a grid, without a search.",
    )
    keys = [job.trial_key for job in jobs if job.trial_key]
    variants_by_job_key: dict[str, str] = {}
    for job, key in zip(jobs, keys, strict=True):
        first_name = variants_by_job_key.setdefault(job.key, key.variant)
        require(first_name == key.variant, f"the search would train one model for '{first_name}' and '{key.variant}'")
    for name in variants:
        for axis in ("injection", "scenes"):
            planned = sorted({getattr(key, axis) for key in keys if key.variant == name})
            require(
                set(planned) == set(getattr(settings.space, axis)),
                f"the data or the checkpoint limits this search; set 'space.{axis}=[{','.join(map(str, planned))}]'",
            )


def _require_stable_checkpoint(settings: StudySettings, root: StoragePath) -> None:
    """A run changes which model `root` stands for, so resuming would start from another one each time."""
    if source := settings.stage1.checkpoint or settings.stage2.checkpoint:
        path, root = (item.resolve() if isinstance(item, Path) else item for item in (resolve_path(source), root))
        if path in (root, root / "stage1"):
            raise SettingsError(
                f"the checkpoint {source} is the study that this run writes. "
                f"Give another --out, or the file itself: {find_checkpoint(source)}"
            )


def make_plan(settings: StudySettings, store: Store, datasets: dict[str, Dataset]) -> Plan:
    """`datasets` holds the dataset of each path in `settings.list_datasets()`."""
    store.require_usable_root()
    planner, variants, jobs = VariantPlanner(datasets), dict[str, VariantPlan](), list[TrainingJob]()
    for variant in settings.list_variants():
        with name_variant_in_errors(variant.name):
            _require_stable_checkpoint(variant.settings, store.root)
            variants[variant.name], trials = planner.plan_variant(variant)
        jobs += trials
    jobs.sort(key=lambda job: job.seed)  # so that an interrupted study has complete comparisons
    if settings.search.is_enabled:
        _validate_search(settings, variants, jobs)
    trials, candidates = ([], jobs) if settings.search.is_enabled else (jobs, [])
    plan = Plan(settings, store, planner.list_checks(), planner.list_shards(), variants, trials, candidates)
    check_disk_space(store.root, plan.estimate_shard_bytes())
    return plan
