"""The keys that identify a trial and an arm within a study."""

from typing import NamedTuple

from raystereo.scene import POLARIZED

CURRICULUM, ADAPTED, SCRATCH = PATHS = ("curriculum", "adapted", "scratch")
# The axes that every study has. With VARIANT, they are the fields of `TrialKey`.
AXES = ("path", "injection", "light", "scenes", "seed")
VARIANT = "variant"
DONE, FAILED, PRUNED = STATUSES = ("done", "failed", "pruned")


class Arm(NamedTuple):
    """A group of trials that differ only in scene count and seed."""

    path: str
    injection: str
    light: str
    variant: str = ""

    @property
    def name(self) -> str:
        """For example `scratch-aligned-unpolarized`. The `curriculum` path and `polarized` light are omitted."""
        path = "" if self.path == CURRICULUM else f"{self.path}-"
        light = "" if self.light == POLARIZED else f"-{self.light}"
        return f"{path}{self.injection}{light}" + (f"-{self.variant}" if self.variant else "")


class TrialKey(NamedTuple):
    """An arm, a scene count, a seed and a variant. The field names are also table columns."""

    path: str
    injection: str
    light: str
    scenes: int
    seed: int
    variant: str = ""  # the label of a point of `space.variants` and `space.grid`; not hashed into job keys

    @property
    def arm(self) -> Arm:
        return Arm(self.path, self.injection, self.light, self.variant)

    @property
    def name(self) -> str:
        """For example `aligned-3000-seed1`, or `aligned-3000-seed1-dual` in the variant `dual`."""
        arm = Arm(self.path, self.injection, self.light)
        return f"{arm.name}-{self.scenes}-seed{self.seed}" + (f"-{self.variant}" if self.variant else "")
