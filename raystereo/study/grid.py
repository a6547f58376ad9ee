"""The trial grid: the Cartesian product of the axes in `space`, minus `exclude`, plus `include`.

The axes are the five of `AXES`, the names in `variants` and the settings in `grid`. One name together with one value
of each `grid` setting is a variant.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from raystereo.errors import require, require_choice, suggest_choices
from raystereo.model.plugins import is_plugin_name
from raystereo.model.settings import INJECTIONS
from raystereo.scene import LIGHTS
from raystereo.study.overrides import summarize_value
from raystereo.trial_key import AXES, CURRICULUM, PATHS, VARIANT, TrialKey

MAX_TRIALS = 10_000
MAX_VARIANTS = 200
MAX_SCENES = 1_000_000

Axes = dict[str, list[Any]]

_VARIANT_NAME_PATTERN = re.compile(r"\w[\w.+-]{0,59}")
_AXES_BY_KEY = {f"space.{axis}": axis for axis in AXES}


@dataclass
class SpaceSettings:
    scenes: list[int] = field(default_factory=lambda: [1000, 3000, 6000])
    injection: list[str] = field(default_factory=lambda: ["implicit", "input", "refinement", "aligned"])
    light: list[str] = field(default_factory=lambda: list(LIGHTS))
    path: list[str] = field(default_factory=lambda: [CURRICULUM])
    seed: list[int] = field(default_factory=lambda: [0])
    # Each entry maps some axes to values. An `exclude` entry removes every matching trial. An `include` entry
    # adds trials, using the values above for the axes that it omits.
    exclude: list[dict[str, Any]] = field(default_factory=list)
    include: list[dict[str, Any]] = field(default_factory=list)
    # Maps a name to overrides by dotted key. An override such as `space.path` replaces that axis for this name.
    variants: dict[str, Any] = field(default_factory=dict)
    grid: dict[str, Any] = field(default_factory=dict)  # maps a dotted key to a list of values

    def __post_init__(self) -> None:
        self.grid = {
            key: self._validate_axis("space.grid", key, values)
            for key, values in self.grid.items()
            if values is not None
        }
        for key in self.grid:
            axis = key.removeprefix("space.")
            require(axis not in (*AXES, VARIANT), f"space.grid has '{key}', which is an axis already: space.{axis}")
        for name, overrides in self.variants.items():
            require(
                _VARIANT_NAME_PATTERN.fullmatch(name),
                f"space.variants has the name '{name}'; use up to 60 letters, digits and the characters _ . + -",
            )
            for key in overrides:
                require(key not in self.grid, f"{key} is set by both space.variants.{name} and space.grid")
        require(self.list_trial_keys(), "space.exclude leaves no trial")

    def _validate_axis(self, config_key: str, axis: str, values: Any) -> list[Any]:
        axes = [*AXES, *([VARIANT] if self.variants else []), *self.grid]
        require(axis in axes, f"{config_key} has the unknown axis '{axis}'. {suggest_choices(str(axis), axes)}")
        values = values if isinstance(values, list) else [values]
        require(values, f"{config_key}.{axis} is empty")
        if axis in self.grid:
            return values
        choices = {"path": PATHS, "injection": tuple(INJECTIONS), "light": LIGHTS, VARIANT: tuple(self.variants)}
        if axis in choices:
            for value in map(str, values):
                if not (axis == "injection" and is_plugin_name(value)):
                    require_choice(f"{config_key}.{axis}", value, choices[axis])
            return list(map(str, values))
        minimum, maximum = (1, MAX_SCENES) if axis == "scenes" else (0, 2**31)
        for value in values:
            is_in_range = type(value) is int and minimum <= value <= maximum
            require(
                is_in_range, f"{config_key}.{axis} has {value!r}; it must be an integer from {minimum} to {maximum}"
            )
        return values

    def _validate_entries(self, name: str) -> list[Axes]:
        return [
            {axis: self._validate_axis(f"space.{name}", axis, values) for axis, values in entry.items()}
            for entry in getattr(self, name)
        ]

    def _iterate_products(self) -> Iterator[tuple[Axes, list[Axes]]]:
        """Yield the axes of each Cartesian product, with the `exclude` entries that apply to it."""
        excluded, included = self._validate_entries("exclude"), self._validate_entries("include")
        common_axes = self.grid | {axis: self._validate_axis("space", axis, getattr(self, axis)) for axis in AXES}
        for name, overrides in (self.variants or {"": {}}).items():
            axes = common_axes | {
                axis: self._validate_axis(f"space.variants.{name}.space", axis, overrides[key])
                for key, axis in _AXES_BY_KEY.items()
                if key in overrides
            }
            yield axes | {VARIANT: [name]}, excluded
            for entry in included:
                if name in entry.get(VARIANT, [name]):
                    yield axes | entry | {VARIANT: [name]}, []

    def format_variant(self, point: dict[str, Any]) -> str:
        """Return the label of the variant at `point`, which has a value for each axis: `dual,model.width=16`."""
        values = {key: summarize_value(key, point[key]) for key in self.grid}
        pairs = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items()]
        return ",".join(filter(None, [point.get(VARIANT), *pairs]))

    def resolve_trials(self) -> tuple[list[TrialKey], dict[str, dict[str, Any]]]:
        """Return the unique trial keys, and the overrides of each variant that has one, by its label.

        The keys are sorted by seed, so that an interrupted study has complete comparisons.
        """
        products = list(self._iterate_products())
        trial_count = sum(math.prod(map(len, axes.values())) for axes, _ in products)
        require(trial_count <= MAX_TRIALS, f"the space has {trial_count} trials; a study takes at most {MAX_TRIALS}")
        trial_keys, overrides_by_variant = [], dict[str, dict[str, Any]]()
        for axes, excluded in products:
            for values in product(*axes.values()):
                point = dict(zip(axes, values, strict=True))
                if any(all(point[axis] in entry[axis] for axis in entry) for entry in excluded):
                    continue
                variant, named_overrides = self.format_variant(point), self.variants.get(point[VARIANT], {})
                overrides = {key: value for key, value in named_overrides.items() if key not in _AXES_BY_KEY}
                overrides |= {key: point[key] for key in self.grid}
                require(
                    overrides_by_variant.setdefault(variant, overrides) == overrides,
                    f"two values in space.grid have the label '{variant}'; name them in space.variants instead",
                )
                trial_keys.append(TrialKey(**{axis: point[axis] for axis in AXES}, variant=variant))
        variant_count = len(overrides_by_variant)
        require(
            variant_count <= MAX_VARIANTS,
            f"the space has {variant_count} variants; a study takes at most {MAX_VARIANTS}",
        )
        return sorted(dict.fromkeys(trial_keys), key=lambda key: key.seed), overrides_by_variant

    def list_trial_keys(self) -> list[TrialKey]:
        return self.resolve_trials()[0]
