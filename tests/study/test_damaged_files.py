"""A damaged or newer file of a study gives a one-line `DataError`."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import raystereo
from raystereo.errors import DataError
from raystereo.model.checkpoint import Checkpoint, load_model, save_checkpoint
from tests.support.models import build_small_model
from tests.support.studies import TINY


@pytest.fixture
def study_copy(study, tmp_path):
    return shutil.copytree(study, tmp_path / "study")


def assert_one_line_error(message, function, *arguments):
    with pytest.raises(DataError, match=message) as error:
        function(*arguments)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("damage", [lambda content: content[:-100], lambda content: bytes(400) + content[400:]])
def test_damaged_table_is_rejected(study_copy, damage):
    path = study_copy / "results.parquet"
    path.write_bytes(damage(path.read_bytes()))
    for function, source in (
        (raystereo.answer_from, study_copy),
        (raystereo.answer_from, path),
        (raystereo.load, study_copy),
    ):
        assert_one_line_error("results.parquet cannot be read", function, source)


def test_table_without_metadata_is_rejected(study_copy):
    path = study_copy / "scores.parquet"
    pq.write_table(pq.read_table(path).replace_schema_metadata(), path)
    assert_one_line_error("scores.parquet has no format version", raystereo.answer_from, study_copy)


@pytest.mark.parametrize("pattern", ["plan.json", "stage1/*/manifest.json"])
def test_newer_format_version_is_rejected(study_copy, pattern):
    (path,) = study_copy.glob(pattern)
    path.write_text('{"version": 99}')
    for function in (raystereo.get_status, raystereo.answer_from, lambda out: raystereo.train("smoke", TINY, out)):
        assert_one_line_error(f"{path.name} has format version 99", function, study_copy)


@pytest.fixture
def checkpoint_path(tmp_path):
    model = build_small_model()
    save_checkpoint(tmp_path / "model", Checkpoint(model.card, {"model": model.net.state_dict()}))
    return tmp_path / "model"


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("version", "1"),
        ("card", []),
        ("progress", None),
        ("card.settings.width", 10**9),
        ("card.settings.depth", 1.5),
        ("card.settings.unknown", 1),
        ("card.injection", 3),
        ("card.rig", None),
        ("card.rig.focal_px", "long"),
        ("card.light", "green"),
        ("card.width", 10**12),
        ("card.search_share", float("nan")),
        ("card.code", [1]),
    ],
)
def test_invalid_checkpoint_header_is_rejected(checkpoint_path, name, value):
    section = header = json.loads(read_metadata(checkpoint_path)["raystereo"])
    *parents, key = name.split(".")
    for parent in parents:
        section = section[parent]
    section[key] = value
    save_file(
        load_file(checkpoint_path), path := checkpoint_path.with_name("crafted"), {"raystereo": json.dumps(header)}
    )
    assert_one_line_error(f"invalid header.*{key}", load_model, path)


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_non_finite_weights_are_rejected(checkpoint_path, value):
    tensors = {name: tensor * float(value) for name, tensor in load_file(checkpoint_path).items()}
    save_file(tensors, path := checkpoint_path.with_name("diverged"), read_metadata(checkpoint_path))
    assert_one_line_error("NaN or infinite weights", load_model, path)
