"""The error columns that an answer can rest on, with their labels and units. Lower is better for all of them."""

from typing import NamedTuple

ALL_EPE, GLASS_EPE, OTHER_EPE = "all_epe", "glass_epe", "other_epe"
PIXELS, PERCENT, FRACTION, RATIO = "pixels", "percent", "fraction", "ratio"


class ErrorMetric(NamedTuple):
    label: str  # fits into "lowers LABEL by 10%"
    region: str  # the pixels that it scores: "all", "glass" or "other"
    unit: str

    @property
    def axis_label(self) -> str:
        return f"{self.label}, {'px' if self.unit == PIXELS else '%'}"

    @property
    def is_scale_free(self) -> bool:
        """Whether it means the same for any baseline and image size. The percentages have thresholds in pixels."""
        return self.unit in (FRACTION, RATIO)

    @property
    def display_scale(self) -> float:
        """The factor from a stored value to the unit of `axis_label`."""
        return 100.0 if self.unit in (FRACTION, RATIO) else 1.0

    def format_value(self, value: float | None) -> str:
        if value is None:
            return "–"
        if value >= 1e5:
            return f"{value * self.display_scale:.1e}" + (" px" if self.unit == PIXELS else "%")
        return f"{value:.2f} px" if self.unit == PIXELS else f"{value * self.display_scale:.1f}%"


_REGION_NAMES = {"all": "all-pixel", "glass": "glass", "other": "non-glass"}


def _define_by_region(suffix: str, noun: str, unit: str) -> dict[str, ErrorMetric]:
    return {f"{region}_{suffix}": ErrorMetric(f"{name} {noun}", region, unit) for region, name in _REGION_NAMES.items()}


# In order of preference for a table that lacks the configured metric.
ERROR_METRICS = {
    **_define_by_region("epe", "error", PIXELS),
    "glass_miss_rate": ErrorMetric("missed glass", "glass", FRACTION),
    "false_obstacle_rate": ErrorMetric("false obstacles", "other", FRACTION),
    "object_miss_rate": ErrorMetric("missed objects", "glass", FRACTION),
    **_define_by_region("abs_rel", "relative depth error", RATIO),
    **_define_by_region("d1", "D1", PERCENT),
    **_define_by_region("bad1", "bad-1", PERCENT),
    **_define_by_region("bad2", "bad-2", PERCENT),
}
