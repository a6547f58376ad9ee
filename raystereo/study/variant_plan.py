"""Build the jobs of one variant of a study. Invalid combinations are rejected here, before any job runs."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from typing import Any, TypeVar

from raystereo.data.dataset import Dataset
from raystereo.errors import require
from raystereo.model.model import ModelCard
from raystereo.model.plugin_validation import validate_plugin
from raystereo.model.plugins import Plugin, find_plugin, get_module_name, is_plugin_name
from raystereo.model.settings import ModelSettings
from raystereo.scene import POLARIZED, UNPOLARIZED, Rig
from raystereo.storage.files import hash_json
from raystereo.study.data_source import DatasetSource, DataSource, SimulatedSource
from raystereo.study.jobs import CheckJob, EvaluationJob, ShardJob, TrainingJob
from raystereo.study.origin import Origin
from raystereo.study.overrides import get_setting
from raystereo.study.pretrained import ImportJob, build_import_job
from raystereo.study.scene_subset import SceneSubset
from raystereo.study.settings import SIMULATOR, StageSettings, StudySettings, Variant
from raystereo.training.settings import TrainingSettings
from raystereo.trial_key import ADAPTED, SCRATCH, TrialKey

_Source = TypeVar("_Source", bound=DataSource)


@dataclass(frozen=True)
class VariantPlan:
    name: str
    overrides: dict[str, Any]  # by dotted key
    settings: StudySettings  # with the overrides, and with the architecture of a checkpoint
    stage1: TrainingJob | ImportJob  # produces the model that the trials start from
    test: SceneSubset
    opaque_test: SceneSubset  # Stage 1's test scenes
    lights: tuple[str, ...]  # of `test`
    rig: Rig  # of `test`
    sources: tuple[str, str]  # description of each stage's data source
    scale: str  # equal for variants whose errors in pixels are comparable
    test_set: str  # equal for variants whose test scenes have the same geometry
    notes: list[str]  # deviations from the settings that the data or a checkpoint required

    @property
    def origin(self) -> Origin:
        return self.stage1.origin if isinstance(self.stage1, ImportJob) else Origin()

    def list_stage1_evaluations(self) -> list[EvaluationJob]:
        """Stage 1 is scored on `opaque_test`, then on `test` under each light."""
        test_sets = [(self.opaque_test, UNPOLARIZED), *((self.test, light) for light in self.lights)]
        return [EvaluationJob(self.stage1.key, *test_set, plugins=self.stage1.plugins) for test_set in test_sets]


def _require_opaque_dataset(dataset: Dataset) -> None:
    rule = "Stage 1 must see neither polarization nor glass; give such data as stage2.data"
    require(POLARIZED not in dataset.lights, f"stage1.data ({dataset.source}) is polarized. {rule}")
    for entry in dataset.entries:
        require(not entry.has_glass(), f"stage1.data has glass labelled in {entry.files.get('glass_mask')}. {rule}")


def _adapt_trials_to_lights(trial_keys: list[TrialKey], lights: tuple[str, ...]) -> tuple[list[TrialKey], list[str]]:
    """Adapt `trial_keys` to data with only one of the two lights. Return the trial keys and notes on the changes."""
    if len(lights) == 2 or (
        all(key.light in lights for key in trial_keys) and all(key.path != ADAPTED for key in trial_keys)
    ):
        return trial_keys, []
    require(
        all(trial_key.path != ADAPTED for trial_key in trial_keys),
        "the adapted path needs stage2.data with both lights",
    )
    if lights == (UNPOLARIZED,):
        note = "stage2.data is not polarized, so all trials are unpolarized and say nothing about polarization."
        return list(dict.fromkeys(trial_key._replace(light=UNPOLARIZED) for trial_key in trial_keys)), [note]
    note = (
        "stage2.data has no unpolarized twins, so `implicit` stands in for the controls. It sees polarized "
        "light too: the study can show whether injection helps, but not whether polarization does."
    )
    substituted = (
        key if key.light == POLARIZED else key._replace(injection="implicit", light=POLARIZED) for key in trial_keys
    )
    return list(dict.fromkeys(substituted)), [note]


def _extract_training_settings(stage: StageSettings) -> TrainingSettings:
    return TrainingSettings(**{setting.name: getattr(stage, setting.name) for setting in fields(TrainingSettings)})


def apply_stage2_settings(job: TrainingJob, settings: StudySettings, stage1_key: str) -> TrainingJob:
    """Return the trial `job` with the hyperparameters of `settings`. Every path totals the steps of both stages."""
    assert job.trial_key
    stage, path = settings.stage2, job.trial_key.path
    job = replace(job, training=_extract_training_settings(stage), validate_by=stage.validate_by)
    if path == SCRATCH:
        extended_training = replace(job.training, steps=settings.stage1.steps + stage.steps)
        return replace(job, training=extended_training, opaque=None, opaque_fraction=0.0)
    return replace(
        job,
        initial_model_key=stage1_key,
        opaque_fraction=stage.replay,
        matcher_rate=stage.matcher_rate,
        twin_steps=stage.steps // 2 if path == ADAPTED else 0,
        validate_initial=bool(stage.checkpoint),
    )


def _adapt_trials_to_finetuning(
    trial_keys: list[TrialKey], injection: str, source: DataSource
) -> tuple[list[TrialKey], list[str]]:
    """Give every trial the checkpoint's `injection`, a light of the data, and at most all its training scenes."""
    notes, max_count = [], max(key.scenes for key in trial_keys)
    if any(key.light not in source.lights for key in trial_keys):
        trial_keys = [key._replace(light=source.lights[0]) for key in trial_keys]
        notes.append(f"stage2.data has only {source.lights[0]} views, so fine-tuning uses those and has no control.")
    if any(key.injection != injection for key in trial_keys):
        notes.append(f"The injection mode is that of stage2.checkpoint, `{injection}`.")
    if isinstance(source, DatasetSource) and len(source.training_indices) < max_count:
        max_count = len(source.training_indices)
        notes.append(f"Fine-tuning uses all {max_count} scenes that are left after validation and test.")
    adapted_keys = (key._replace(injection=injection, scenes=min(key.scenes, max_count)) for key in trial_keys)
    return list(dict.fromkeys(adapted_keys)), notes


def _adopt_architecture(variant: Variant, card: ModelCard) -> tuple[StudySettings, list[str]]:
    """Return the settings of `variant` with the architecture of its checkpoint, and notes on the change."""
    requested, model = variant.settings.model, card.settings
    if not (card.injection or model.factory):  # the refiner is new in Stage 2
        model = replace(model, refiner_width=requested.refiner_width)
    settings = replace(variant.settings, model=model)
    for key in variant.overrides:
        value = get_setting(settings, key)
        require(value == get_setting(variant.settings, key), f"{key} cannot vary: the checkpoint has {value}")
    changes = [f"model.{name}={value}" for name, value in asdict(model).items() if getattr(requested, name) != value]
    return settings, [f"The architecture is that of the checkpoint: {', '.join(changes)}."] if changes else []


class VariantPlanner:
    """Plans the variants of one study. Each dataset is hashed once, and each plugin is validated once."""

    def __init__(self, datasets: dict[str, Dataset]) -> None:
        self._datasets = datasets
        self._sources: dict[str, Any] = {}
        self._checks: dict[str, CheckJob] = {}
        self._validated_plugins: set[str] = set()
        self._find_plugin = cache(find_plugin)

    def list_checks(self) -> list[CheckJob]:
        return list(self._checks.values())

    def list_shards(self) -> list[ShardJob]:
        return list({job.key: job for source in self._sources.values() for job in source.jobs.values()}.values())

    def _get_source(self, stage: StageSettings, identity: list[Any], create: Callable[[], _Source]) -> _Source:
        key = hash_json([stage.data, stage.validation_scenes, stage.test_scenes, *identity])
        if key not in self._sources:
            self._sources[key] = create()
        return self._sources[key]

    def _get_dataset_source(self, name: str, stage: StageSettings, min_count: int) -> DatasetSource:
        def create_source() -> DatasetSource:
            dataset = self._datasets[stage.data]
            if name == "stage1":
                _require_opaque_dataset(dataset)
            return DatasetSource(stage, f"{name}.data", dataset, min_count)

        source = self._get_source(stage, [name, min_count], create_source)
        if stage.check_data:
            check = source.build_check_job(name)
            self._checks.setdefault(check.key, check)
        return source

    def _get_glass_source(self, variant: Variant) -> DataSource:
        stage, rig = variant.settings.stage2, variant.settings.rig
        if stage.data == SIMULATOR:
            pool_size = stage.scene_pool
            return self._get_source(
                stage, [asdict(rig), pool_size], lambda: SimulatedSource(stage, rig.size, rig, pool_size)
            )
        for key in variant.overrides:
            require(not key.startswith("rig."), f"{key} applies only to the simulator, and stage2.data is {stage.data}")
        min_count = 1 if stage.checkpoint else max(key.scenes for key in variant.trial_keys)
        return self._get_dataset_source("stage2", stage, min_count)

    def _select_opaque_scenes(self, settings: StudySettings, glass: DataSource) -> tuple[DataSource, SceneSubset]:
        stage, size = settings.stage1, settings.stage1.simulated_size
        if stage.data == SIMULATOR:
            simulator = self._get_source(stage, [size], lambda: SimulatedSource(stage, size, None))
            return simulator, simulator.select_training(stage.simulated_scenes, stage.seed)
        source = self._get_dataset_source("stage1", stage, 1)
        held_out_captures = glass.held_out_captures if isinstance(glass, DatasetSource) else set()
        return source, source.select_training_excluding(held_out_captures)

    def _import_plugins(self, model: ModelSettings, injection: str | None) -> tuple[Plugin, ...]:
        names = (name for name in (model.factory, injection) if name and is_plugin_name(name))
        plugins = tuple(map(self._find_plugin, dict.fromkeys(map(get_module_name, names))))
        for plugin in plugins:
            plugin.import_module()
        return plugins

    def _validate_plugins(self, model: ModelSettings, injection: str, is_dual: bool) -> tuple[Plugin, ...]:
        plugins, key = self._import_plugins(model, injection), hash_json([asdict(model), injection, is_dual])
        if plugins and key not in self._validated_plugins:
            validate_plugin(model, injection, is_dual)
            self._validated_plugins.add(key)
        return plugins

    def plan_variant(self, variant: Variant) -> tuple[VariantPlan, list[TrainingJob]]:
        """Return the plan of `variant` and its trials."""
        settings, glass_source = variant.settings, self._get_glass_source(variant)
        opaque_source, opaque = self._select_opaque_scenes(settings, glass_source)
        (opaque_validation, opaque_test), (validation, test) = opaque_source.get_held_out(), glass_source.get_held_out()
        trial_keys, notes = _adapt_trials_to_lights(variant.trial_keys, glass_source.lights)

        stage1: TrainingJob | ImportJob
        if settings.stage1.checkpoint or settings.stage2.checkpoint:
            stage1, import_notes = build_import_job(variant, self._import_plugins)
            settings, architecture_notes = _adopt_architecture(variant, stage1.card)
            if stage1.card.injection:
                trial_keys, notes = _adapt_trials_to_finetuning(variant.trial_keys, stage1.card.injection, glass_source)
            notes += [*architecture_notes, *import_notes]
        else:
            stage1 = TrainingJob(
                # The built-in network has no refiner in Stage 1, so variants of it share this job.
                settings.model if settings.model.factory else replace(settings.model, refiner_width=None),
                _extract_training_settings(settings.stage1),
                opaque_source.rig,
                settings.stage1.seed,
                opaque_validation,
                opaque,
                plugins=self._import_plugins(settings.model, None),
            )

        get_glass_subset = cache(glass_source.select_training)
        plugins = {
            injection: self._validate_plugins(settings.model, injection, glass_source.rig.is_dual)
            for injection in sorted({key.injection for key in trial_keys})
        }
        training = _extract_training_settings(settings.stage2)
        template = TrainingJob(settings.model, training, glass_source.rig, 0, validation, opaque)
        trials = [
            replace(
                template,
                trial_key=key,
                seed=key.seed,
                glass=get_glass_subset(key.scenes, key.seed),
                plugins=plugins[key.injection],
            )
            for key in trial_keys
        ]
        variant_plan = VariantPlan(
            variant.name,
            variant.overrides,
            settings,
            stage1,
            test,
            opaque_test,
            glass_source.lights,
            glass_source.get_label_rig(),
            (opaque_source.description, glass_source.description),
            glass_source.hash_scale(),
            glass_source.hash_test_geometry(),
            notes,
        )
        return variant_plan, [apply_stage2_settings(job, settings, stage1.key) for job in trials]
