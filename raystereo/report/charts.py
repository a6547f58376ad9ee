"""The SVG charts of a study report. Series differ in line style and marker as well as in colour."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle
from typing import Any, Literal, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from raystereo.analysis.error_metrics import ErrorMetric
from raystereo.scene import POLARIZED

# The Okabe-Ito palette, which is distinguishable under the common types of colour blindness.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "os^Dv<>"
_FLOOR_STYLE = (0, (6, 2, 1, 2))
_GREY = "#555555"
WIDE, NARROW = 9.6, 3.9  # figure widths in inches
_STYLE = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "text.parse_math": False,  # dollar signs in user-supplied names must not start math text
    "svg.hashsalt": "raystereo",
}


class ResponsiveChart(NamedTuple):
    """One chart as two SVG images, so that its text is legible on a desktop and on a phone."""

    wide: bytes
    narrow: bytes


def draw_responsive_chart(plot: Callable[..., bytes], *arguments: Any) -> ResponsiveChart:
    return ResponsiveChart(plot(*arguments, width=WIDE), plot(*arguments, width=NARROW))


def _add_legend(axes: Axes, width: float, handles: list[Any]) -> None:
    if width == WIDE:
        axes.figure.legend(handles=handles, loc="outside right upper")
    else:
        axes.figure.legend(handles=handles, loc="outside lower center", ncols=2, fontsize=8)


@contextmanager
def _create_chart(buffer: io.BytesIO, width: float, height: float = 3.4) -> Iterator[Axes]:
    """Yield the axes of a new figure, and write the figure to `buffer` as SVG on exit. Sizes are in inches."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure.add_subplot()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def _set_scene_count_axis(axes: Axes, scene_counts: list[int]) -> None:
    axes.set_xscale("log")
    ticks = sorted(set(scene_counts))
    ticks = ticks[:: len(ticks) // 7 + 1]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("training scenes")


def plot_learning_curves(
    curves: list[dict[str, Any]], metric: ErrorMetric, y_max: float, target: float | None, width: float
) -> bytes:
    """Plot one mode under each light: the measured errors, the fit (dotted where extrapolated), its band and floor."""
    with _create_chart(svg := io.BytesIO(), width, 3.4 if width == WIDE else 3.8) as axes:
        handles: list[Any] = []
        for curve in curves:
            style_index = int(curve["light"] != POLARIZED)
            colour, measured, fitted = _COLOURS[style_index], curve["measured"], curve["fitted"]
            marker = _MARKERS[style_index]
            line_style: Literal["-", "--"] = "--" if style_index else "-"
            label = ("with polarization", "without (control)")[style_index]
            handles.append(Line2D([], [], linestyle=line_style, marker=marker, color=colour, label=label))
            last_index = fitted["scenes"].index(measured["scenes"][-1])
            axes.plot(measured["scenes"], measured["error"], marker, color=colour)
            axes.plot(fitted["scenes"][: last_index + 1], fitted["error"][: last_index + 1], line_style, color=colour)
            axes.plot(fitted["scenes"][last_index:], fitted["error"][last_index:], ":", color=colour)
            if fitted["low"]:
                upper = [min(error, 2 * y_max) for error in fitted["high"]]
                axes.fill_between(fitted["scenes"], fitted["low"], upper, color=colour, alpha=0.15, linewidth=0)
            if curve["floor"]:
                axes.axhline(curve["floor"]["error"], color=colour, linewidth=0.7, linestyle=_FLOOR_STYLE)
        handles.append(Line2D([], [], linestyle="", marker="o", color=_GREY, label="measured mean"))
        handles.append(Line2D([], [], color=_GREY, label="fitted curve"))
        if any(curve["fitted"]["low"] for curve in curves):
            handles.append(Patch(color=_GREY, alpha=0.2, linewidth=0, label="95% band"))
        if any(curve["floor"] for curve in curves):
            handles.append(Line2D([], [], linestyle=":", color=_GREY, label="extrapolation"))
            handles.append(Line2D([], [], linestyle=_FLOOR_STYLE, linewidth=0.7, color=_GREY, label="estimated floor"))
        if target:
            handles.append(axes.axhline(target, color=_COLOURS[2], label="target"))
        _set_scene_count_axis(
            axes, [count for curve in curves for count in (*curve["measured"]["scenes"], curve["fitted"]["scenes"][-1])]
        )
        axes.set(ylabel=metric.axis_label, ylim=(0, y_max))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value * metric.display_scale:g}"))
        _add_legend(axes, width, handles)
    return svg.getvalue()


def plot_gains(effects: dict[str, dict[str, Any]]) -> bytes:
    """Plot each gain with its 95% interval. The x axis is clipped at −100% unless a point estimate is lower."""
    with _create_chart(svg := io.BytesIO(), NARROW, 0.9 + 0.28 * len(effects)) as axes:
        axes.axvline(0, color=_GREY, linewidth=0.8)
        for index, effect in enumerate(effects.values()):
            axes.plot(effect["interval"] or [], [index] * len(effect["interval"] or []), color=_COLOURS[0])
            axes.plot(effect["gain"], index, "o", color=_COLOURS[0])
        x_min = min(-1.0, *(1.1 * effect["gain"] for effect in effects.values()))
        axes.set_xlim(left=max(axes.get_xlim()[0], x_min))
        axes.set_yticks(range(len(effects)), list(effects))
        axes.set(ylim=(len(effects) - 0.5, -0.5), xlabel="gain over the control")
        axes.xaxis.set_major_formatter(PercentFormatter(1.0))
        axes.locator_params(axis="x", nbins=4)
    return svg.getvalue()


def plot_training_curves(curves: dict[str, list[list[float]]], y_label: str, width: float) -> bytes:
    """Plot `curves`, which maps each series name to its [step, value] points."""
    with _create_chart(svg := io.BytesIO(), width, 3.0 + 0.1 * len(curves)) as axes:
        for (name, points), colour, marker in zip(curves.items(), cycle(_COLOURS), cycle(_MARKERS), strict=False):
            line_style = "--" if name.endswith("unpolarized") else "-"
            axes.plot(
                *zip(*points, strict=True),
                line_style + marker,
                color=colour,
                label=name,
                markersize=4,
                markevery=len(points) // 8 + 1,
            )
        axes.set(xlabel="step", ylabel=y_label, ylim=(0, None))
        _add_legend(axes, width, list(axes.lines))
    return svg.getvalue()


def plot_search_front(
    trials: list[tuple[int, float]], front: list[tuple[int, float]], y_label: str, width: float
) -> bytes:
    """Plot the completed search `trials` and their Pareto `front`, both as (scene count, error) points."""
    with _create_chart(svg := io.BytesIO(), width) as axes:
        axes.plot(*zip(*trials, strict=True), "o", color=_COLOURS[0], fillstyle="none", label="finished trial")
        axes.plot(*zip(*sorted(front), strict=True), "s-", color=_COLOURS[1], label="best at its cost")
        _set_scene_count_axis(axes, [count for count, _ in trials])
        axes.set(ylabel=y_label, ylim=(0, None))
        _add_legend(axes, width, list(axes.lines))
    return svg.getvalue()
