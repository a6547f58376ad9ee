"""make bench: times each command and the Python API on small and large inputs, against a baseline if one exists.

Prints the table in docs/benchmarks.md. `python -m benchmarks.table [PART ...]` runs only the named parts.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import raystereo
from benchmarks import cluster, prediction
from benchmarks.timing import measure_command, measure_seconds, run_in_subprocess


def _time_api_call(name, *arguments):
    """Time `raystereo.<name>(*arguments)`, excluding its one-time imports."""
    return measure_seconds(partial(getattr(raystereo, name), *arguments), 1)


def _time_mitsuba(size):
    from benchmarks.simulator import time_mitsuba

    return time_mitsuba(size, 0)[0]


def measure_scene_commands(directory):
    for scene_count, size in ((10, "160x96"), (50, "640x480")):
        data_directory, input_label = directory / size, f"{scene_count} of {size}"
        measurement = measure_command("render", data_directory, "--scenes", scene_count, "--glass", "--size", size)
        baseline = (
            ("Mitsuba, scaled", scene_count * run_in_subprocess(_time_mitsuba, size)[0]) if scene_count == 10 else None
        )
        yield "render", input_label, measurement, baseline
        yield "check", input_label, measure_command("check", data_directory, "--out", directory / "check"), None
        baseline = "evaluate sgbm", measure_command("evaluate", "sgbm", data_directory)[0]
        yield "evaluate polarized", input_label, measure_command("evaluate", "polarized", data_directory), baseline
        baseline = '"sgbm"', run_in_subprocess(_time_api_call, "evaluate", "sgbm", data_directory)[0]
        yield (
            'evaluate("polarized")',
            input_label,
            run_in_subprocess(_time_api_call, "evaluate", "polarized", data_directory),
            baseline,
        )


def measure_study_commands(directory):
    yield "train smoke", "4 trials", measure_command("train", "smoke", "--out", directory / "small"), None
    yield "ablate smoke", "4 trials", measure_command("ablate", "smoke", "--out", directory / "on-ray"), None
    large_study_arguments = cluster.create_large_study(directory / "large", 25)
    yield "train: plan, tables, report", "1000 trials, done", measure_command("train", *large_study_arguments), None
    for study, input_label in ((directory / "small", "4 trials"), (directory / "large", "1000 trials")):
        yield "status", input_label, measure_command("status", study), None
        yield "report", input_label, measure_command("report", study), None
        yield "answer_from", input_label, run_in_subprocess(_time_api_call, "answer_from", study), None


def measure_trial_overhead(directory):
    ray_measurement, measurement = cluster.time_empty_trials(directory)
    yield "ablate", "an empty trial", measurement, ("Ray as it comes", ray_measurement[0])


def measure_other_commands(directory):
    yield "--help", "", measure_command("--help"), None
    yield "export stereo", "", measure_command("export", "stereo", directory / "stereo.onnx"), None


PARTS = {
    "predict": prediction.measure_prediction,
    "scenes": measure_scene_commands,
    "studies": measure_study_commands,
    "trials": measure_trial_overhead,
    "others": measure_other_commands,
}


def _format_seconds(seconds):
    return f"{1e3 * seconds:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


if __name__ == "__main__":
    print("| What | Input | Time | Peak | Peer | Its time | Ours over it |\n|---|---|---|---|---|---|---|")
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            for operation, input_label, (seconds, peak_mb), baseline in PARTS[part](Path(temporary_directory)):
                baseline_columns = (
                    f"{baseline[0]} | {_format_seconds(baseline[1])} | {seconds / baseline[1]:.3g}"
                    if baseline
                    else "| |"
                )
                columns = f"`{operation}` | {input_label} | {_format_seconds(seconds)} | {peak_mb:.0f} MB"
                print(f"| {columns} | {baseline_columns} |", flush=True)
