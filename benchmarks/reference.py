"""python -m benchmarks.reference [STUDY ...]: rebuilds the reference study's reports, figures and page.

The tables of each STUDY, whose directory has the name of its preset, are first added to docs/reference.
"""

import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raystereo.analysis.questions import QUESTIONS, answer_questions
from raystereo.analysis.trial_results import get_trial_key
from raystereo.evaluation.examples import EXAMPLES_FILE
from raystereo.formatting import format_percent
from raystereo.report.charts import plot_gains
from raystereo.report.study_page import draw_curve_charts, estimate_slice_gains, write_report
from raystereo.scene import LIGHTS, POLARIZED
from raystereo.storage.files import write_json
from raystereo.study.config import load_settings, save_settings
from raystereo.study.results import read_results, read_rows
from raystereo.study.store import CONFIG_FILE, PLAN_FILE, Store
from raystereo.trial_key import CURRICULUM, DONE, Arm, TrialKey

REFERENCE_DIRECTORY, REFERENCE_PAGE = (
    Path(__file__).parents[1] / "docs" / name for name in ("reference", "reference.md")
)
SECTION_MARKER = "<!-- generated -->\n"
DIRECTORY_BY_PRESET = {"reference": REFERENCE_DIRECTORY} | {
    preset: REFERENCE_DIRECTORY / preset for preset in ("rigs", "rooms")
}

_MAIN_ARM = Arm(CURRICULUM, "log_ratio", POLARIZED)
_TRIAL_TABLES = ("results.parquet", "scores.parquet", "slices.parquet")


def _compute_answer(directory):
    results = read_results(directory)
    return answer_questions(results.trials, results.settings), results.trials


def _format_gain(effect):
    return "{} ({} to {})".format(*map(format_percent, (effect["gain"], *effect["interval"])))


def _format_errors(trials, arm, scene_count=None):
    means = (trials.compute_mean(arm._replace(light=light), "all_epe", scene_count) for light in LIGHTS)
    return " / ".join(f"{mean:.2f}" for mean in means)


def _format_table(header, rows):
    return [f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(f"| {' | '.join(row)} |" for row in rows)]


def _format_main_study():
    answer, trials = _compute_answer(REFERENCE_DIRECTORY)
    polarization = answer["polarization"]
    rows = [
        [f"{gain['scenes']} scenes", _format_errors(trials, _MAIN_ARM, gain["scenes"]), _format_gain(gain)]
        for gain in polarization["modes"][0]["by_scenes"]
    ]
    rows += [
        [
            f"`{path['path']}`",
            _format_errors(trials, _MAIN_ARM._replace(path=path["path"])),
            _format_gain(path["polarization"]),
        ]
        for path in answer["curriculum"]["paths"]
        if path["path"] != CURRICULUM
    ]
    return [
        *(f"- **{question}** {answer[key]['sentence']}" for key, question in QUESTIONS.items()),
        "",
        f"The mean gain is {_format_gain(polarization)}, and {_format_gain(polarization['glass_pixels'])} on glass.",
        "",
        *_format_table(["Training", "EPE / control's", "Gain"], rows),
    ]


def _format_variant_studies():
    rows = []
    for preset in ("rigs", "rooms"):
        answer, trials = _compute_answer(DIRECTORY_BY_PRESET[preset])
        for name, sections in answer["by_variant"].items():
            polarization = sections["polarization"]
            gains = map(_format_gain, (polarization, polarization["glass_pixels"]))
            errors = _format_errors(trials, _MAIN_ARM._replace(variant=name))
            rows.append([f"`{name}`", errors, *gains, f"`{polarization['verdict']}`"])
    return _format_table(["Variant", "EPE / control's", "Gain", "On glass", "Verdict"], rows)


def format_page(page):
    """Return `page` with new text between each pair of `SECTION_MARKER`."""
    parts = page.split(SECTION_MARKER)
    parts[1::2] = ("\n".join(["", *lines, "", ""]) for lines in (_format_main_study(), _format_variant_studies()))
    return SECTION_MARKER.join(parts)


def _build_row_mask(table, trial_keys):
    return pa.array(
        [trial_key in trial_keys for trial_key in map(get_trial_key, table.select(TrialKey._fields).to_pylist())],
        pa.bool_(),
    )


def merge_trials(study_directory, reference_directory):
    """Merge the finished trials of `study_directory` into the tables in `reference_directory`.

    A new trial replaces the row with the same key. Other rows are kept, so the study can be split across machines.
    """
    if read_rows(study_directory, "stage1") != read_rows(reference_directory, "stage1"):
        sys.exit(f"cannot merge {study_directory} into {reference_directory}: they have different Stage 1 results")
    finished_keys = {get_trial_key(row) for row in read_rows(study_directory, "results") if row["status"] == DONE}
    for name in _TRIAL_TABLES:
        old_table, new_table = (pq.read_table(directory / name) for directory in (reference_directory, study_directory))
        merged_table = pa.concat_tables(
            [
                old_table.filter(pc.invert(_build_row_mask(old_table, finished_keys))),
                new_table.filter(_build_row_mask(new_table, finished_keys)),
            ]
        )
        pq.write_table(merged_table, reference_directory / name)
    old_plan, plan = (Store(directory).read_plan() for directory in (reference_directory, study_directory))
    trials = {get_trial_key(trial): trial for trial in (*old_plan["trials"], *plan["trials"])}
    write_json(reference_directory / PLAN_FILE, plan | {"trials": list(trials.values())})


def _copy_examples(study_directory, reference_directory):
    """Copy the example images that the report shows. The other trials' would add megabytes."""
    answer, trials = _compute_answer(reference_directory)
    trial_key = trials.get_largest_trial(_MAIN_ARM._replace(variant=answer["lead_variant"] or ""))
    for light in LIGHTS:
        row = trials.runs.get(trial_key._replace(light=light))
        if row and (study_directory / (path := Path(row["evaluation"], EXAMPLES_FILE))).is_file():
            (reference_directory / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(study_directory / path, reference_directory / path)


def _add_study(study_directory):
    """Merge a part of the main study, or replace a study of variants."""
    if not (directory := DIRECTORY_BY_PRESET.get(study_directory.name)):
        sys.exit(f"{study_directory} must have the name of its preset: {', '.join(DIRECTORY_BY_PRESET)}")
    if directory == REFERENCE_DIRECTORY:
        merge_trials(study_directory, directory)
    else:
        directory.mkdir(exist_ok=True)
        for name in (*_TRIAL_TABLES, "stage1.parquet", "study.json", PLAN_FILE):
            shutil.copy(study_directory / name, directory)
        shutil.rmtree(directory / "trials", ignore_errors=True)  # the replaced study's example images
    _copy_examples(study_directory, directory)


def main(*studies):
    for study in studies:
        _add_study(Path(study))
    for preset, directory in DIRECTORY_BY_PRESET.items():
        save_settings(directory / CONFIG_FILE, load_settings(preset))
        write_report(directory)
        (directory / ".raystereo-report.json").unlink()  # a checkout changes the files, and would outdate it
    answer, trials = _compute_answer(REFERENCE_DIRECTORY)
    (REFERENCE_DIRECTORY / "curves.svg").write_bytes(
        draw_curve_charts(answer["scenes"]["curves"], trials.metric, _MAIN_ARM.injection)[_MAIN_ARM.name].narrow
    )
    (REFERENCE_DIRECTORY / "incidence.svg").write_bytes(
        plot_gains(estimate_slice_gains(trials, _MAIN_ARM)["Angle of incidence"])
    )
    REFERENCE_PAGE.write_text(format_page(REFERENCE_PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
