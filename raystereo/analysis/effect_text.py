"""Formatting of effects for the sentences in answer.json. An `effect` dict is the result of `Effect.to_dict`."""

from typing import Any

from raystereo.analysis.contrasts import Effect
from raystereo.formatting import format_count, format_list, format_percent

MAX_LISTED_NAMES = 4


def format_interval(effect: dict[str, Any]) -> str:
    """Format the confidence interval and the sample size, e.g. `95% interval 12% to 31%; 18 runs, 3 seeds`."""
    interval = (
        "95% interval {} to {}".format(*map(format_percent, effect["interval"]))
        if effect["interval"]
        else "no interval"
    )
    return f"{interval}; {format_count(effect['runs'], 'run')}, {format_count(effect['seeds'], 'seed')}"


def format_gain(effect: dict[str, Any]) -> str:
    return f"{format_percent(effect['gain'])} ({format_interval(effect)})"


def format_comparison(treatment_name: str, baseline_name: str, effect: Effect) -> str:
    """Format `A is ahead of B by ...`, where A is whichever of the two has the lower error."""
    if effect.gain < 0:
        return format_comparison(baseline_name, treatment_name, effect.swap_arms())
    return f"{treatment_name} is ahead of {baseline_name} by {format_gain(effect.to_dict())}"


def format_change(effect: dict[str, Any]) -> str:
    """Format a gain as the direction and size of the change in error, e.g. `13% lower`."""
    return f"{format_percent(abs(effect['gain']))} {'lower' if effect['gain'] >= 0 else 'higher'}"


def format_names(names: list[str]) -> str:
    """Join `names`, abbreviating a long list, e.g. `a, b, c, d and 7 more`."""
    if len(names) > MAX_LISTED_NAMES + 1:
        names = [*names[:MAX_LISTED_NAMES], f"{len(names) - MAX_LISTED_NAMES} more"]
    return format_list(names)
