"""The config schema of a study. The sections other than the stages and `search` are defined with their code."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any

from raystereo.analysis.settings import AnswerSettings
from raystereo.errors import DataError, SettingsError, require, require_choice, suggest_choices
from raystereo.model.plugins import get_module_name, is_plugin_name
from raystereo.model.settings import ModelSettings
from raystereo.simulator.settings import RigSettings, parse_size
from raystereo.study.grid import MAX_SCENES, Axes, SpaceSettings
from raystereo.study.overrides import apply_overrides, summarize_value
from raystereo.study.resource_settings import ResourceSettings
from raystereo.study.tracking_settings import TrackingSettings
from raystereo.training.settings import ALL_EPE, VALIDATION_ERRORS, TrainingSettings
from raystereo.trial_key import VARIANT, TrialKey

FORMAT_VERSION = 2
SIMULATOR = "simulator"

# The Stage 2 settings that a search can sample from a range, with their types. Any other setting takes a list, because
# each of its values may need its own scenes or Stage 1, which are built before the search starts.
SEARCHABLE_SETTINGS = {
    "learning_rate": float,
    "weight_decay": float,
    "replay": float,
    "matcher_rate": float,
    "steps": int,
    "batch": int,
    "crop": str,
}


@dataclass
class SearchSettings:
    """Setting a budget (`trials` or `minutes`) runs a hyperparameter search in place of the full grid."""

    trials: int | None = None  # total over all runs
    minutes: float | None = None  # per run; trials that are running at the timeout still finish
    objectives: list[str] = field(default_factory=lambda: ["error"])  # or [error, scenes]
    # Maps a setting to a list of values or to a range, {low: ..., high: ..., log: true or false}. The keys of
    # SEARCHABLE_SETTINGS have no section; all others are dotted.
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def is_enabled(self) -> bool:
        return self.trials is not None or self.minutes is not None

    def __post_init__(self) -> None:
        require(self.trials is None or 1 <= self.trials <= 10_000, "search.trials must be from 1 to 10000")
        require(self.minutes is None or 0 < self.minutes < math.inf, "search.minutes must be above 0")
        require(
            self.objectives in (["error"], ["error", "scenes"]), "search.objectives must be [error] or [error, scenes]"
        )
        require(self.is_enabled or not self.settings, "search.settings needs a budget: search.trials or search.minutes")
        self.settings = {
            name: _normalize_search_space(name, search_space)
            for name, search_space in self.settings.items()
            if search_space is not None
        }

    def get_boundary_values(self, name: str) -> list[Any]:
        """Return all listed values of setting `name`, or the two bounds of its range."""
        search_space = self.settings[name]
        return search_space if isinstance(search_space, list) else [search_space["low"], search_space["high"]]


def get_searched_key(name: str) -> str:
    """Return the dotted key of an entry of `search.settings`, where the section `stage2` is optional."""
    return name if "." in name else f"stage2.{name}"


def normalize_searched_name(name: str) -> str:
    """Return the one spelling of `name` that `search.settings` stores."""
    short_name = name.removeprefix("stage2.")
    is_stage2_setting = short_name in (setting.name for setting in fields(Stage2Settings))
    return short_name if short_name in SEARCHABLE_SETTINGS else get_searched_key(name) if is_stage2_setting else name


def _normalize_search_space(name: str, search_space: Any) -> Any:
    config_key = f"search.settings.{name}"
    if "." in name:
        require(
            search_space and isinstance(search_space, list),
            f"{config_key} must be a list of values. Only these take a range: {', '.join(SEARCHABLE_SETTINGS)}",
        )
        return search_space
    require(
        name in SEARCHABLE_SETTINGS,
        f"{config_key} cannot be searched. {suggest_choices(name, SEARCHABLE_SETTINGS)} "
        "Any other setting needs its section, as in model.width.",
    )
    value_type = SEARCHABLE_SETTINGS[name]

    def convert_value(value: Any) -> Any:
        require(
            type(value) is value_type or (type(value), value_type) == (int, float),
            f"{config_key} has {value!r}, which is not of type {value_type.__name__}",
        )
        return value_type(value)

    if not isinstance(search_space, dict):
        require(search_space != [], f"{config_key} is empty")
        return list(
            dict.fromkeys(map(convert_value, search_space if isinstance(search_space, list) else [search_space]))
        )
    require(
        value_type is not str
        and {"low", "high"} <= search_space.keys() <= {"low", "high", "log"}
        and type(search_space.get("log", False)) is bool,
        f"{config_key} must be a list of values, or a range of numbers such as {{low: 0.001, high: 0.01, log: true}}",
    )
    low, high, log = (
        convert_value(search_space["low"]),
        convert_value(search_space["high"]),
        search_space.get("log", False),
    )
    require(low < high and (low > 0 or not log), f"{config_key} needs low below high, and above 0 if log is true")
    return {"low": low, "high": high, "log": log}


@dataclass
class StageSettings(TrainingSettings):
    data: str = SIMULATOR  # or a dataset directory, file list or URI
    check_data: bool = True
    # A shipped model, a file, a study or STUDY/stage1. Stage 1 is loaded from it, or Stage 2 fine-tunes it.
    checkpoint: str | None = None
    # For a dataset, each of these is capped at 20% of its scenes.
    validation_scenes: int = 50
    test_scenes: int = 200

    def check(self, stage: str) -> None:
        super().check(stage)
        require(self.data.strip(), f"{stage}.data is empty; give a directory or '{SIMULATOR}'")
        require(
            self.checkpoint is None or self.checkpoint.strip(), f"{stage}.checkpoint is empty; give a model or null"
        )
        for name in ("validation_scenes", "test_scenes"):
            require(1 <= getattr(self, name) <= MAX_SCENES, f"{stage}.{name} must be from 1 to {MAX_SCENES}")


@dataclass
class Stage1Settings(StageSettings):
    test_scenes: int = 50
    simulated_scenes: int = 3000  # simulator only; a dataset is used in full
    simulated_size: str = "160x96"
    seed: int = 0

    def __post_init__(self) -> None:
        self.check("stage1")
        require(1 <= self.simulated_scenes <= MAX_SCENES, f"stage1.simulated_scenes must be from 1 to {MAX_SCENES}")
        require(0 <= self.seed <= 2**31, f"stage1.seed must be from 0 to {2**31}")
        self.simulated_size = "{}x{}".format(*parse_size("stage1.simulated_size", self.simulated_size))


@dataclass
class Stage2Settings(StageSettings):
    replay: float = 0.125  # fraction of samples drawn from Stage 1's opaque scenes, to limit forgetting
    matcher_rate: float = 0.25  # learning rate of the layers that Stage 1 trained, relative to the new ones
    validate_by: str = ALL_EPE
    scene_pool: int | None = None  # simulator only: all seeds draw their scenes from one pool of this size

    def __post_init__(self) -> None:
        self.check("stage2")
        require_choice("stage2.validate_by", self.validate_by, VALIDATION_ERRORS)
        require(0 <= self.replay <= 0.9, f"stage2.replay is {self.replay}; it must be from 0 to 0.9")
        require(0 <= self.matcher_rate <= 1, f"stage2.matcher_rate is {self.matcher_rate}; it must be from 0 to 1")
        require(
            self.scene_pool is None or 1 <= self.scene_pool <= MAX_SCENES,
            f"stage2.scene_pool must be null, or from 1 to {MAX_SCENES}",
        )

    def apply_search_parameters(self, parameters: dict[str, Any]) -> "Stage2Settings":
        return replace(self, **{name: value for name, value in parameters.items() if name in SEARCHABLE_SETTINGS})


@dataclass
class StudySettings:
    version: int = FORMAT_VERSION
    space: SpaceSettings = field(default_factory=SpaceSettings)
    stage1: Stage1Settings = field(default_factory=Stage1Settings)
    stage2: Stage2Settings = field(default_factory=Stage2Settings)
    model: ModelSettings = field(default_factory=ModelSettings)
    rig: RigSettings = field(default_factory=RigSettings)
    answer: AnswerSettings = field(default_factory=AnswerSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    resources: ResourceSettings = field(default_factory=ResourceSettings)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)

    def __post_init__(self) -> None:
        require(
            self.version == FORMAT_VERSION,
            f"the settings have format version {self.version}; this raystereo reads up to version {FORMAT_VERSION}",
        )
        require(
            not (self.stage1.checkpoint and self.stage2.checkpoint),
            "stage1.checkpoint and stage2.checkpoint are both set; a model to fine-tune already contains its Stage 1",
        )
        if self.search.is_enabled:
            self._validate_search()
        if self.space.variants or self.get_space().grid:
            self.list_variants()  # raises if an override is invalid

    def _validate_search(self) -> None:
        space = self.space
        require(
            len(space.seed) == len(space.light) == len(space.path) == 1 and not space.exclude + space.include,
            "a search takes one space.seed, space.light and space.path, and no exclude or include",
        )
        searched_keys = set(map(get_searched_key, self.search.settings))
        for key in (*space.grid, *(key for overrides in space.variants.values() for key in overrides)):
            require(key not in searched_keys, f"{key} is set by both search.settings and space.variants or space.grid")
            require(not key.startswith("space."), f"in a search, a variant cannot set {key}")
        for name in self.search.settings.keys() & SEARCHABLE_SETTINGS:
            for value in self.search.get_boundary_values(name):
                replace(self.stage2, **{name: value})  # raises if the value is out of range

    def get_space(self) -> SpaceSettings:
        """Return `space`, with the searched settings whose values each need their own variant added to its grid."""
        searched = {key: values for key, values in self.search.settings.items() if key not in SEARCHABLE_SETTINGS}
        return replace(self.space, grid=self.space.grid | searched) if searched else self.space

    def list_variants(self) -> list["Variant"]:
        """Resolve `space.variants` and `space.grid`. A study without them has one variant, whose name is empty."""
        trial_keys, overrides_by_variant = self.get_space().resolve_trials()
        plain_space = replace(self.space, exclude=[], include=[], variants={}, grid={})
        base_settings, variants = replace(self, space=plain_space, search=SearchSettings()), []
        for name, overrides in overrides_by_variant.items():
            with name_variant_in_errors(name):
                settings = apply_overrides(base_settings, overrides)
            variants.append(Variant(name, overrides, settings, [key for key in trial_keys if key.variant == name]))
        return variants

    def list_datasets(self) -> list[str]:
        stages = (
            stage for variant in self.list_variants() for stage in (variant.settings.stage1, variant.settings.stage2)
        )
        return sorted({stage.data for stage in stages} - {SIMULATOR})

    def list_plugin_modules(self) -> list[str]:
        return sorted({module for variant in self.list_variants() for module in variant.list_plugin_modules()})

    def get_search_domains(self) -> dict[str, Any]:
        """Return the search space: for each parameter, a list of scalars or a range, `{low, high, log}`."""
        space = self.get_space()
        choices: Axes = {"scenes": space.scenes, "injection": space.injection, VARIANT: list(space.variants)}
        choices |= {key: [summarize_value(key, value) for value in values] for key, values in space.grid.items()}
        domains = {name: list(dict.fromkeys(values)) for name, values in choices.items() if values}
        return domains | {name: domain for name, domain in self.search.settings.items() if name in SEARCHABLE_SETTINGS}

    def apply_search_parameters(self, parameters: dict[str, Any]) -> "StudySettings":
        """Return the settings of one sample of `get_search_domains()`, without the search and the variants."""
        name = self.get_space().format_variant(parameters)
        settings = next(variant.settings for variant in self.list_variants() if variant.name == name)
        return replace(settings, stage2=settings.stage2.apply_search_parameters(parameters))


@dataclass(frozen=True)
class Variant:
    name: str
    overrides: dict[str, Any]  # by dotted key
    settings: StudySettings  # with the overrides applied, and without variants or a search
    trial_keys: list[TrialKey]

    def list_plugin_modules(self) -> list[str]:
        names = {self.settings.model.factory or "", *(trial_key.injection for trial_key in self.trial_keys)}
        return sorted({get_module_name(name) for name in names if is_plugin_name(name)})


@contextmanager
def name_variant_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (SettingsError, DataError) as error:
        if not name:
            raise
        raise type(error)(f"variant '{name}': {error}") from error
