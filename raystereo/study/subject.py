"""A short description of what a study measured, for plan.json and the report."""

from typing import Any

from raystereo.scene import ASYMMETRIC, DUAL, UNPOLARIZED_RIG, Rig
from raystereo.simulator.settings import Range, RigSettings, parse_size
from raystereo.storage.paths import resolve_path
from raystereo.study.settings import SIMULATOR, StudySettings

_RIG_DESCRIPTIONS = {
    ASYMMETRIC: "Asymmetric (one polarizer angle per camera)",
    DUAL: "Dual (both polarizer angles per camera)",
    UNPOLARIZED_RIG: "Unpolarized stereo",
}


def _format_range(bounds: Range, scale: float = 1.0) -> str:
    return "–".join(dict.fromkeys(f"{float(f'{scale * bound:.3g}'):g}" for bound in bounds))


def _describe_simulation(rig: RigSettings) -> dict[str, str]:
    return {
        "Data": "Simulated" + ("" if rig.polarization else ", with polarization disabled"),
        "Rig": f"{_RIG_DESCRIPTIONS[rig.kind]}, {_format_range(rig.baseline_m, 100)} cm baseline, "
        f"{_format_range(rig.field_of_view_deg)}° field of view",
        "Distance to the glass": f"{_format_range(rig.working_distance_m)} m",
        "Image size": rig.size.replace("x", "×"),
    }


def _format_glass_distance(rig: Rig, parallax_range: Range | None) -> str:
    if not parallax_range:
        return "No glass is labelled in the test scenes"
    if rig.focal_px and rig.baseline_m and parallax_range[0] > 0:
        return f"{_format_range([rig.focal_px * rig.baseline_m / parallax for parallax in parallax_range[::-1]])} m"
    return f"Unknown; {_format_range(parallax_range)} px of disparity"


def describe_subject(settings: StudySettings, rig: Rig, test_set: dict[str, Any] | None) -> dict[str, str]:
    """Return short texts by label, in display order."""
    matcher = {"Matcher": "Frozen in Stage 2"} if settings.stage2.matcher_rate == 0 else {}
    return _describe_data(settings, rig, test_set) | matcher


def list_limitations(settings: StudySettings) -> list[str]:
    """Return a sentence for each setting that saves time at a cost to the answer."""
    stage, limitations = settings.stage2, []
    if stage.matcher_rate == 0:
        limitations.append("The matcher was frozen in Stage 2. Training it too can change every gain.")
    if stage.scene_pool and stage.data == SIMULATOR:
        limitations.append(
            f"The seeds drew their scenes from one pool of {stage.scene_pool}. Towards that count, the intervals "
            "leave out the variation between training sets."
        )
    return limitations


def _describe_data(settings: StudySettings, rig: Rig, test_set: dict[str, Any] | None) -> dict[str, str]:
    """Describe Stage 2's data.

    For a dataset, the distances and the image size come from `test_set`, a result of `summarize_test_set`. They are
    omitted while it is None, before Stage 1 is evaluated.
    """
    if settings.stage2.data == SIMULATOR:
        return _describe_simulation(settings.rig)
    baseline = f", {_format_range([rig.baseline_m], 100)} cm baseline" if rig.baseline_m else ""
    subject = {
        "Data": f"Captured or rendered dataset: {resolve_path(settings.stage2.data).name}",
        "Rig": _RIG_DESCRIPTIONS[rig.kind] + baseline,
    }
    if test_set:
        sizes = " to ".join(dict.fromkeys("{}×{}".format(*test_set[key]) for key in ("min_size", "max_size")))
        training_width, _ = parse_size("stage2.crop", settings.stage2.crop)
        is_rescaled = {test_set["min_size"][0], test_set["max_size"][0]} != {training_width}
        subject["Distance to the glass"] = _format_glass_distance(rig, test_set["glass_parallax_px"])
        subject["Image size"] = sizes + (f", trained at a width of {training_width}" if is_rescaled else "")
    return subject
