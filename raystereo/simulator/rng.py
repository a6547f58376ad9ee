"""The random number generator for scene generation."""

import math
import random
from typing import TypeVar

from raystereo.simulator.settings import Range
from raystereo.simulator.vectors import Vector

_Item = TypeVar("_Item")


class SceneRng(random.Random):
    """Extends Python's generator, which samples scalars several times faster than NumPy's."""

    def sample_bernoulli(self, probability: float) -> bool:
        return self.random() < probability

    def sample_range(self, bounds: Range) -> float:
        return self.uniform(bounds[0], bounds[-1])

    def sample_log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.random()

    def sample_weighted(self, weights: dict[_Item, float]) -> _Item:
        return self.choices(list(weights), list(weights.values()))[0]

    def sample_angle(self, max_degrees: float) -> float:
        """Return an angle in radians, uniform within ±`max_degrees`."""
        return math.radians(self.uniform(-max_degrees, max_degrees))

    def sample_colour(self, brightness: float, saturation: float) -> Vector:
        """Return an RGB colour with each channel between `brightness * (1 - saturation)` and `brightness`."""
        red, green, blue = (brightness * (1 - saturation * self.random()) for _ in range(3))
        return red, green, blue
