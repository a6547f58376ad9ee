"""Tests report.html in a real browser."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import sync_playwright

import raystereo
from raystereo.analysis.questions import QUESTIONS
from raystereo.study.results import read_rows
from tests.support.planted import (
    make_planted_rows,
    make_two_sided_rows,
    make_variant_rows,
    scale_errors,
    write_csv_table,
)

UNSAFE_MODE_NAME = "<img src=x onerror=alert(1)>$\\x$"


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if executable is None and "RAYSTEREO_TEST_DATA" not in os.environ:
        pytest.skip("install Chromium to test the report in a browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-background-networking"])


@pytest.fixture(scope="module")
def table_report(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "trials.csv"
    rows = make_planted_rows(
        np.random.default_rng(0), 3, {UNSAFE_MODE_NAME: 0.3}, (100, 300, 1000, 3000), modes=["input", UNSAFE_MODE_NAME]
    )
    write_csv_table(path, scale_errors(rows[1:], 10, injection="input", light="unpolarized", scenes=300, seed=1))
    script = (
        "import sys; sys.modules.update(torch=None, ray=None)\n"
        "from raystereo.cli.main import app\n"
        "app(['report', sys.argv[1], '--cost-per-scene', '2'])"
    )
    process = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    return path.with_name("trials-report"), process.stdout


def open_report(browser, report_directory, width):
    """Open report.html and assert that it makes no other request, fits `width` and loads every image."""
    page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((report_directory / "report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0 && image.alt)")
    return page


def test_report_on_table_needs_neither_torch_nor_ray(table_report):
    report_directory, stdout = table_report
    answer = json.loads((report_directory / "answer.json").read_text())
    assert (answer["polarization"]["verdict"], answer["scenes"]["price"]) == (
        "helps",
        2 * answer["scenes"]["recommended"],
    )
    assert answer["polarization"]["sentence"] in " ".join(stdout.split())
    assert " ".join(stdout.split()).startswith(f"Recommendation {answer['recommendation']}")
    assert "95% interval" in stdout and "Diverged: input-unpolarized-300-seed1" in stdout
    assert "Excluded: input-100-seed0 (missing)" in stdout


@pytest.mark.parametrize("width", [360, 1200])
def test_report_shows_answers_first_and_escapes_user_text(browser, table_report, width):
    report_directory, _ = table_report
    page, answer = (
        open_report(browser, report_directory, width),
        json.loads((report_directory / "answer.json").read_text()),
    )
    for question in ("polarization", "injection", "curriculum", "scenes"):
        assert page.inner_text(f"#{question} .answer") == answer[question]["sentence"]
    assert page.inner_text("#recommendation") == answer["recommendation"]
    assert "input-unpolarized-300-seed1" in page.inner_text("#diverged")
    assert UNSAFE_MODE_NAME in page.inner_text("#polarization") and page.locator("img").count() == 2


def test_report_fits_summary_on_first_screen_and_tables_on_phone(browser, tmp_path):
    rows = [
        row | {"glass_miss_rate": row["glass_epe"] / 10, "false_obstacle_rate": row["other_epe"] / 20}
        for row in make_two_sided_rows(np.random.default_rng(0), 0.3, 0.2)
    ]
    raystereo.answer_from(write_csv_table(tmp_path / "trials.csv", rows), tmp_path)
    page = open_report(browser, tmp_path, 1280)
    for section in ("recommendation", "subject", "comparison", "difference"):
        box = page.locator(f"#{section}").bounding_box()
        assert box["y"] + box["height"] <= 800
    assert all(label in page.inner_text("#comparison") for label in ("Missed glass", "False obstacles"))
    assert page.locator(".chart img").first.bounding_box()["width"] > 1000
    terms = page.locator("dfn").all_inner_texts()
    assert {"Mode", "Missed glass", "Control", "95% interval"} <= set(terms) and len(terms) == len(set(terms))
    page = open_report(browser, tmp_path, 360)
    assert page.evaluate("[...document.querySelectorAll('table')].every(table => table.offsetWidth <= 360)")


def test_report_ranks_variants_of_table_and_escapes_their_names(browser, tmp_path):
    rows = make_variant_rows(np.random.default_rng(0), {"plain": 0, UNSAFE_MODE_NAME: 0.3}, modes=["aligned"])
    raystereo.answer_from(write_csv_table(tmp_path / "trials.csv", rows), tmp_path)
    page = open_report(browser, tmp_path, 360)
    assert page.inner_text("#variant .answer") == f"Variant {UNSAFE_MODE_NAME} is best."
    assert page.locator("#variants summary").all_inner_texts() == ["plain", UNSAFE_MODE_NAME]
    assert page.locator("img").count() == 1  # the learning curve


def test_report_on_finetuning_study_leads_with_scores_before_and_after(browser, study, tmp_path):
    study_copy = shutil.copytree(study, tmp_path / "study", ignore=shutil.ignore_patterns("scenes"))
    plan = json.loads((study / "plan.json").read_text())
    plan["variants"][0]["origin"] |= {"trained_here": False, "finetunes": True, "sentence": "It was trained elsewhere."}
    (study_copy / "plan.json").write_text(json.dumps(plan))
    raystereo.answer_from(study_copy)
    page = open_report(browser, study_copy, 360)
    opaque_row, polarized_row, _ = read_rows(study, "stage1")
    trial = next(row for row in read_rows(study, "results") if (row["light"], row["scenes"]) == ("polarized", 6))
    summary = " ".join(page.inner_text("#comparison").split())
    assert f"All-pixel error {polarized_row['all_epe']:.2f} px {trial['all_epe']:.2f} px" in summary
    assert f"without glass {opaque_row['all_epe']:.2f} px {trial['ordinary_epe']:.2f} px" in summary
    assert "It was trained elsewhere." in page.inner_text("body") and not page.locator("#polarization").count()


def test_search_table_shows_settings_and_last_error_of_pruned_trial(browser, study, tmp_path):
    study_copy = shutil.copytree(study, tmp_path / "study", ignore=shutil.ignore_patterns("scenes"))
    table = pq.read_table(study / "results.parquet")
    row = table.to_pylist()[0] | {"status": "pruned", "search_trial": 0, "validation_epe": 7.25}
    pq.write_table(pa.Table.from_pylist([row], table.schema), study_copy / "results.parquet")
    trial = {"number": 0, "state": "pruned", "error": None, "settings": {"model.width": 16, "learning_rate": 0.00123}}
    search = {"sentence": "", "varied": list(trial["settings"]), "trials": [trial], "front": []}
    plan = json.loads((study / "plan.json").read_text())
    (study_copy / "plan.json").write_text(json.dumps(plan | {"search": search}))
    raystereo.answer_from(study_copy)
    cells = open_report(browser, study_copy, 360).locator(".scroll :is(th, td)").all_inner_texts()
    assert cells[3:] == ["model.width", "learning_rate", "0", "pruned", "7.25", "16", "0.00123"]


def test_study_too_short_to_learn_glass_is_undecided(study):
    answer = json.loads((study / "answer.json").read_text())
    assert (answer["polarization"]["reason"], answer["training"]["learnt_glass"]) == ("undertrained", False)


def test_study_report_renders_all_sections_on_mobile_and_as_pdf(browser, study):
    page = open_report(browser, study, 360)
    assert page.locator("h2").all_inner_texts() == [
        *QUESTIONS.values(),
        "Learning curves",
        "Modes by scene count",
        "All metrics",
        "Reliance",
        "Where aligned gains",
        "Training",
        "Test scenes",
        "Settings",
        "Versions and compute",
    ]
    assert page.locator("#difference img").count() >= 5 and page.locator(".tiles img").count() >= 5 + 8 + 6
    for section in ("recommendation", "subject", "comparison", "difference"):
        box = page.locator(f"#{section}").bounding_box()
        assert box["y"] + box["height"] <= 800
    assert page.pdf().startswith(b"%PDF")


def test_report_gives_same_estimate_for_study_without_shards_and_its_table(study, tmp_path):
    study_copy = shutil.copytree(study, tmp_path / "study", ignore=shutil.ignore_patterns("scenes"))
    study_answer, table_answer = (
        raystereo.answer_from(study_copy),
        raystereo.answer_from(study_copy / "results.parquet"),
    )
    assert study_answer == json.loads((study / "answer.json").read_text())
    assert study_answer["polarization"]["gain"] == table_answer["polarization"]["gain"]
    assert (study_answer["intervals_cover"], table_answer["intervals_cover"]) == ("seeds and test scenes", "seeds")
