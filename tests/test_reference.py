"""Checks that docs/reference.md matches the reference study's tables, and that they match their presets."""

import json
import shutil

import pytest

from benchmarks.reference import DIRECTORY_BY_PRESET, REFERENCE_DIRECTORY, REFERENCE_PAGE, format_page, merge_trials
from raystereo import answer_from, train
from raystereo.analysis.trial_results import get_trial_key
from raystereo.study.results import read_results
from tests.support.studies import ROOT, TINY, plan_without_disk_check, read_comparable_tables


def test_reference_page_matches_reference_tables():
    page = REFERENCE_PAGE.read_text(encoding="utf-8")
    assert "| 6000 scenes |" in page and page == format_page(page)


@pytest.mark.parametrize("preset", DIRECTORY_BY_PRESET)
def test_reference_trials_are_all_the_jobs_of_their_preset(preset):
    rows = read_results(DIRECTORY_BY_PRESET[preset]).rows
    stored_jobs = {get_trial_key(row): row["checkpoint"].rpartition("/")[0] for row in rows}
    assert stored_jobs == {job.trial_key: job.key for job in plan_without_disk_check(preset).trials}


@pytest.mark.parametrize("preset", DIRECTORY_BY_PRESET)
def test_reference_report_has_example_images(tmp_path, preset):
    answer_from(DIRECTORY_BY_PRESET[preset], tmp_path)
    assert "error of control" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_reference_tables_of_release_0_3_2_give_their_stored_answer(tmp_path):
    directory = ROOT / "tests" / "stored" / "reference-0.3.2"
    expected = json.loads((directory / "answer.json").read_text(encoding="utf-8"))["polarization"]
    actual = answer_from(directory, tmp_path, metric="glass_epe")["polarization"]
    assert (actual["verdict"], actual["runs"]) == (expected["verdict"], expected["runs"]) == ("undecided", 24)
    assert actual["gain"] == pytest.approx(expected["gain"])


def test_merge_trials_of_overlapping_studies_matches_complete_study(study, tmp_path):
    published, update, complete = (
        shutil.copytree(study, tmp_path / name) for name in ("published", "update", "complete")
    )
    for directory, scene_counts in ((published, "[3,4]"), (update, "[4,5]"), (complete, "[3,4,5]")):
        train("smoke", [*TINY, "space.light=polarized", f"space.scenes={scene_counts}"], directory)
    merge_trials(update, published)
    assert read_comparable_tables(published) == read_comparable_tables(complete)


def test_merge_trials_rejects_different_stage1(study, tmp_path):
    published = shutil.copytree(REFERENCE_DIRECTORY, tmp_path / "published")
    with pytest.raises(SystemExit, match="different Stage 1"):
        merge_trials(study, published)
    assert read_comparable_tables(published) == read_comparable_tables(REFERENCE_DIRECTORY)
