"""Backward compatibility with the files that earlier releases stored.

Each `version*` directory was written by the release that defined its format version, and is never regenerated.
It contains a scene directory, and a study with its shards and checkpoints.
"""

import gc
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import raystereo
from raystereo.cli.main import app
from raystereo.data.layouts import open_dataset
from raystereo.data.shards import read_scene
from raystereo.model import hardware
from raystereo.training import loop
from tests.support.studies import read_study_table, run_cli


@pytest.fixture(
    autouse=True, params=sorted(Path(__file__).parent.glob("version*")), ids=lambda directory: directory.name
)
def enter_stored_directory(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


def test_stored_checkpoint_reproduces_stored_scores(monkeypatch):
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda device: False)
    expected_scores, (scores, _) = json.loads(Path("scores.json").read_text()), raystereo.evaluate("study", "scenes")
    assert {name: scores[name] for name in expected_scores} == approx(expected_scores, abs=2e-3)


def test_stored_shard_matches_scene_directory():
    shard = max(Path("study").glob("scenes/*/scenes.arrow"), key=lambda path: path.stat().st_size)
    for index, entry in enumerate(open_dataset("scenes").entries):
        shard_scene, dataset_scene = read_scene(shard, index), entry.read()
        assert np.array_equal(shard_scene.disparity, dataset_scene.disparity) and np.array_equal(
            shard_scene.glass, dataset_scene.glass
        )
        for light, views in dataset_scene.views.items():
            scale = shard_scene.views[light].left.sum(dtype=float) / views.left.sum(dtype=float)
            assert shard_scene.views[light].right == approx(scale * views.right, rel=2e-3, abs=1e-4)


def test_stored_study_gives_same_status_and_verdict():
    assert "1 done, 0 running, 0 failed" in run_cli("status", "study").stdout
    stored_answer = json.loads(Path("study/answer.json").read_text())
    answer = raystereo.answer_from("study", "again", metric=stored_answer["metric"])
    for key in ("verdict", "gain", "interval", "seeds", "runs"):
        assert answer["polarization"][key] == stored_answer["polarization"][key]
    has_examples = bool(list(Path("study").rglob("examples.json")))
    assert ("error of aligned" in Path("again/report.html").read_text()) == has_examples


def test_stored_study_predicts():
    views = "scenes/scene_00000_left_parallel.exr", "scenes/scene_00000_right_cross.exr"
    raystereo.predict("study", *views, out="result", unchecked=True)
    assert Path("result/disparity.pfm").is_file()


def test_stored_study_announces_retraining_and_archives_its_results(monkeypatch, capfd):
    monkeypatch.setattr(loop, "REVISION", loop.REVISION + 1)
    study = Path("study")
    stored_rows, stored_scores = read_study_table(study), raystereo.evaluate(study, "scenes")[1]
    stored_files = {path.name: path.read_bytes() for path in study.glob("*.*") if path.name != "study.json"}
    app(["train", "study/config.yaml", "stage1.steps=2", "stage2.steps=2"], standalone_mode=False)
    gc.unfreeze()
    output = capfd.readouterr().out
    assert output.count("trains the models again") == 1 and "Archive" in output
    (row,), (archive,) = read_study_table(study), (study / "archive").iterdir()
    assert row["status"] == "done" and row["checkpoint"] != stored_rows[0]["checkpoint"]
    assert {name: (archive / name).read_bytes() for name in stored_files} == stored_files
    assert raystereo.evaluate(archive, "scenes")[1] == stored_scores
    assert raystereo.answer_from(archive, "again")["polarization"]["verdict"] == "undecided"
