"""The `answer` section of a config. These settings affect only the analysis, not the trials."""

import math
from dataclasses import dataclass

from raystereo.analysis.error_metrics import ALL_EPE, ERROR_METRICS
from raystereo.errors import require, require_choice


@dataclass
class AnswerSettings:
    min_gain: float = 0.1  # the smallest relative error reduction that matters
    cost_per_scene: float | None = None  # in any currency
    target_epe: float | None = None  # the glass EPE to reach, in pixels
    metric: str = ALL_EPE  # the primary endpoint: any error column

    def __post_init__(self) -> None:
        require_choice("metric", self.metric, ERROR_METRICS)
        require(
            0 < self.min_gain < 1,
            f"min_gain is {self.min_gain}; it must be a fraction between 0 and 1, such as 0.1 for 10%",
        )
        for name in ("cost_per_scene", "target_epe"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"{name} is {value}; it must be above 0")
