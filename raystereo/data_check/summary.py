"""The text summary of a check, shared by check.html and the terminal output."""

from statistics import fmean, median

from raystereo.data_check.check import CheckResult
from raystereo.data_check.diagnosis import Verdict
from raystereo.data_check.scene_stats import CUE_THRESHOLD, collect_stat
from raystereo.formatting import format_count


def format_headline(result: CheckResult) -> str:
    fault_count, note_count = len(result.faults), len(result.notes)
    if fault_count:
        return f"Check failed: {format_count(fault_count, 'fault')} would give a wrong result."
    return "Check passed: no faults" + (f", {format_count(note_count, 'note')}." if note_count else ".")


def format_statistics(result: CheckResult) -> dict[str, str]:
    """Return one line of text per heading, omitting the statistics that no scene has."""

    def get_values(field: str) -> list[float]:
        return list(collect_stat(result.scenes, field).values())

    consistent_count = sum(stats.verdict == Verdict.CONSISTENT for stats in result.scenes)
    splits = ", ".join(f"{count} {name}" for name, count in result.splits.items())
    lines = {"Scenes": f"{len(result.scenes)}, {result.rig} rig" + (f" ({splits})" if splits else "")}
    if labelled := get_values("labelled_fraction"):
        lines["Labels"] = (
            f"on {fmean(labelled):.0%} of the pixels; confirmed by warping in {format_count(consistent_count, 'scene')}"
        )
    if vertical_errors := get_values("vertical_error_px"):
        lines["Rows"] = f"median vertical error {median(vertical_errors):.2f} px"
    if saturated := get_values("saturated_fraction"):
        glass_saturated = get_values("glass_saturated_fraction")
        on_glass = f", {fmean(glass_saturated):.1%} of the glass" if glass_saturated else ""
        lines["Saturated"] = f"{fmean(saturated):.1%} of the pixels{on_glass}"
    if gains := get_values("right_gain"):
        lines["Gain"] = f"median right / left ratio {median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})"
    if glass := get_values("glass_fraction"):
        lines["Glass"] = f"{fmean(glass):.1%} of the pixels, in {sum(map(bool, glass))} of {len(glass)} masks"
    cue_by_region = {
        "the glass": get_values("glass_cue_fraction"),
        "the other pixels" if glass else "the pixels": get_values("other_cue_fraction"),
    }
    if phrases := [f"{fmean(values):.0%} of {region}" for region, values in cue_by_region.items() if values]:
        lines["Cue"] = f"|I∥ − I⊥| / (I∥ + I⊥) is above {CUE_THRESHOLD:.0%} on {' and '.join(phrases)}"
    return lines
