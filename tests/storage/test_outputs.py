"""Every command writes only below its output, and replaces only unchanged files that raystereo wrote."""

import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import raystereo
from raystereo.data.reader.images import write_image
from raystereo.errors import OutputError, SettingsError
from raystereo.inference import predict_files
from raystereo.report import check_page, study_page
from raystereo.storage.outputs import OutputDirectory, assign_subdirectories, replace_onnx_file
from raystereo.storage.paths import resolve_path
from tests.inference.test_predict import CALIBRATION, write_pair
from tests.support.studies import TINY

TABLE = "injection,light,scenes,seed,all_epe\ninput,polarized,10,0,1.0\ninput,unpolarized,10,0,2.0\n"


@pytest.fixture(scope="module")
def predictor():
    return raystereo.load("stereo")


@pytest.fixture
def inputs(tmp_path, monkeypatch, predictor):
    monkeypatch.setattr(predict_files, "load_predictor", lambda *_: predictor)
    directory = tmp_path / "inputs"
    write_pair(directory / "l.png", directory / "r.png")
    (directory / "calib.txt").write_text(CALIBRATION)
    (directory / "table.csv").write_text(TABLE)
    return directory


def predict_pair(inputs, out, is_calibrated=True):
    calibration = inputs / "calib.txt" if is_calibrated else ()
    return raystereo.predict("stereo", inputs / "l.png", inputs / "r.png", out=out, calibration=calibration)


def read_tree(directory):
    """Return the content of each file and the target of each symlink below `directory`."""
    paths = [Path(parent, name) for parent, directories, files in os.walk(directory) for name in directories + files]
    return {
        path: path.readlink() if path.is_symlink() else path.read_bytes()
        for path in paths
        if path.is_symlink() or path.is_file()
    }


def list_visible_names(directory):
    return {path.name for path in directory.iterdir() if not path.name.startswith(".")}


def write_files(output, **contents):
    with output.replace_files() as staging_directory:
        for name, content in contents.items():
            (staging_directory / name).write_text(content)


def write_onnx(path, content=b""):
    with replace_onnx_file(path) as temporary_path:
        temporary_path.write_bytes(content)


@pytest.mark.parametrize("seed", range(6))
def test_commands_change_no_foreign_file_and_nothing_outside_output(inputs, study, tmp_path, monkeypatch, seed):
    rng, out, outside = random.Random(seed), tmp_path / "a" / "out", tmp_path / "outside"
    monkeypatch.setattr(study_page, "write_report_page", lambda *arguments: arguments[-1].write_text(str(rng.random())))
    monkeypatch.setattr(check_page, "write_page", lambda path, *_, **__: path.write_text(str(rng.random())))
    for directory in (out, outside, inputs / "lists"):
        directory.mkdir(parents=True)
    if seed % 2:  # a study that lacks one trial; `train` must reject any other directory that is not empty
        shutil.copytree(study, out, dirs_exist_ok=True)
        shutil.rmtree(min((out / "trials").iterdir()))
    (outside / "disparity.pfm").write_text("ground truth")
    (tmp_path / "link").symlink_to(out)
    raystereo.render(inputs / "scenes", 3, size="64x32")
    monkeypatch.chdir(tmp_path)

    def predict_list(path):
        prefix = rng.choice(["..", "../../inputs", inputs])
        name = rng.choice(["", "x", "../x", "../../outside", outside, "x/../../y", ".."])
        header, cell = ("name,", f"{name},") if name else ("", "")
        content = f"{header}left,right\n{cell}{prefix}/l.png,{prefix}/r.png\n"
        (list_path := inputs / "lists" / "pairs.csv").write_text(content)
        raystereo.predict("stereo", list_path, out=path)

    def train_study(path):
        if (out / "study.json").exists() or not list_visible_names(out):
            raystereo.train("smoke", TINY, path)
        else:
            with pytest.raises(SettingsError, match="not empty and is not a study"):
                raystereo.train("smoke", TINY, path)

    commands = {
        "answer.json": train_study,
        "disparity.pfm": lambda path: predict_pair(inputs, path, False),
        "depth.pfm": lambda path: predict_pair(inputs, path),
        rng.choice(["x", "outside"]): predict_list,
        "report.html": lambda path: raystereo.answer_from(inputs / "table.csv", path),
        "check.json": lambda path: raystereo.check(inputs / "scenes", path),
        "rig.json": lambda path: raystereo.render(path, 1, size="64x32"),
        "m.onnx": lambda path: write_onnx(resolve_path(path) / "m.onnx", rng.randbytes(9)),
    }
    foreign_paths, success_count = set(), 0
    for name in rng.sample(list(commands), len(commands)) + rng.choices(list(commands), k=3):
        path, action = out / name, rng.choice(["none", "none", "file", "symlink"])
        if action != "none" and path not in foreign_paths and not path.is_dir():
            path.unlink(missing_ok=True)
            if action == "file":
                path.write_text("user content")
            else:
                path.symlink_to(rng.choice([outside, outside / "disparity.pfm", outside / "missing"]))
            foreign_paths.add(path)
        before = read_tree(tmp_path)
        with suppress(OutputError):
            commands[name](rng.choice([out, "a/out", "link", "outside/../a/out/", f"file://{out}"]))
            success_count += 1
        after = read_tree(tmp_path)
        changed = {path for path in before | after if before.get(path) != after.get(path) and path.name != "pairs.csv"}
        assert all(out in path.parents for path in changed) and not changed & foreign_paths
    assert success_count


def test_assign_subdirectories_gives_distinct_directories_below_root(tmp_path):
    names = ["a", "A", "/a", "../a", "./a/", "..", "", "..\\a", "C:\\a", "b/c", "/d/../e"]
    directories = assign_subdirectories(tmp_path, names)
    assert len({str(path).lower() for path in directories.values()}) == len(names)
    assert all(tmp_path in path.resolve().parents for path in directories.values())
    assert (directories["b/c"], directories["/d/../e"]) == (tmp_path / "b/c", tmp_path / "d/e")


@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "release 0.3"])
def test_predict_removes_its_stale_files_only(inputs, tmp_path, has_record):
    (out,) = predict_pair(inputs, tmp_path / "out")
    if not has_record:
        (out / ".raystereo-predict.json").unlink()
    (out / "notes.txt").write_text("user content")
    expected = list_visible_names(out) - {"depth.pfm", "cloud.ply"}
    predict_pair(inputs, out, is_calibrated=False)
    assert list_visible_names(out) == expected


@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "release 0.3"])
@pytest.mark.parametrize("name", ["disparity.pfm", "depth.pfm"])
def test_predict_rejects_changed_file_before_loading_model(inputs, tmp_path, monkeypatch, has_record, name):
    (out,) = predict_pair(inputs, tmp_path / "out")
    if not has_record:
        (out / ".raystereo-predict.json").unlink()
    write_image(out / name, np.arange(96 * 160, dtype=np.float32).reshape(96, 160) + 1)
    monkeypatch.setattr(predict_files, "load_predictor", None)
    with pytest.raises(OutputError, match=f"{name} was not written by raystereo"):
        predict_pair(inputs, out)


def test_predict_keeps_earlier_outputs_that_are_its_inputs(inputs, tmp_path):
    out, names = tmp_path / "out", {"l.png": "rectified_left.png", "r.png": "rectified_right.png"}
    with OutputDirectory(out, "predict").replace_files() as staging_directory:
        for source, name in (names | {"calib.txt": "rectified_calib.txt"}).items():
            shutil.copy(inputs / source, staging_directory / name)
    raystereo.predict(
        "stereo", *(out / name for name in names.values()), out=out, calibration=out / "rectified_calib.txt"
    )
    assert len(list(out.glob("rectified_*"))) == 3
    predict_pair(inputs, out)
    assert not list(out.glob("rectified_*"))


def test_predict_rejects_dataset_as_output(inputs):
    write_pair(inputs / "data/scene/im0.png", inputs / "data/scene/im1.png")
    with pytest.raises(OutputError, match="read as ground truth"):
        raystereo.predict("stereo", inputs / "data", out=inputs / "data")


def test_report_and_check_recognize_unrecorded_files(inputs, opaque_directory, tmp_path):
    for _ in range(2):
        raystereo.answer_from(inputs / "table.csv", tmp_path / "out")
        raystereo.check(opaque_directory, tmp_path / "out")
        for record_path in (tmp_path / "out").glob(".raystereo-*"):
            record_path.unlink()


@pytest.mark.parametrize("interrupted_call", range(4))
def test_interrupted_replacement_can_be_repeated(tmp_path, monkeypatch, interrupted_call):
    output, replace, calls = OutputDirectory(tmp_path, "test"), Path.replace, iter(range(4))

    def replace_or_interrupt(source, destination):
        if next(calls) == interrupted_call:
            raise KeyboardInterrupt
        return replace(source, destination)

    write_files(output, a="1", b="1", stale="1")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_or_interrupt)
        write_files(output, a="2", b="2")
    write_files(output, a="3")
    assert {path.name for path in tmp_path.iterdir()} == {"a", ".raystereo-test.json"}


def test_render_replaces_earlier_scenes_and_files_of_killed_run(tmp_path):
    raystereo.render(tmp_path / "expected", 1, size="64x32")
    raystereo.render(tmp_path / "out", 2, size="64x32")
    shutil.copytree(tmp_path / "expected", tmp_path / "out" / ".raystereo-staging-killed")
    raystereo.render(tmp_path / "out", 1, size="64x32")
    actual, expected = ({path.name for path in (tmp_path / name).iterdir()} for name in ("out", "expected"))
    assert actual == expected


@pytest.mark.parametrize("uri", ["s3://bucket/scenes", Path("s3://bucket/scenes"), Path("S3://bucket"), "gs:/bucket"])
def test_render_rejects_uri(tmp_path, monkeypatch, uri):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SettingsError, match=r"is a URI|lacks a slash"):
        raystereo.render(uri, 1)
    assert not list(tmp_path.iterdir())


def test_output_directory_in_bucket_replaces_only_unchanged_files(aws):
    output = OutputDirectory(resolve_path("s3://studies/outputs"), "test")
    write_files(output, a="1", stale="1")
    write_files(output, a="2")
    assert list_visible_names(output.path) == {"a"}
    (output.path / "a").write_bytes(b"user content")
    with pytest.raises(OutputError):
        write_files(output, a="3")


def test_replace_onnx_file_stores_digest_as_metadata_and_rejects_changed_file(tmp_path):
    onnx, path = pytest.importorskip("onnx"), tmp_path / "m.onnx"
    for name in ("first", "second"):
        write_onnx(path, onnx.ModelProto(producer_name=name).SerializeToString())
    model = onnx.load(path)
    assert (model.producer_name, model.metadata_props[0].key) == ("second", "raystereo.sha256")
    model.producer_name = "edited"
    onnx.save(model, path)
    with pytest.raises(OutputError):
        write_onnx(path)
