import shutil

import pytest

import raystereo
from raystereo.errors import SettingsError
from raystereo.evaluation import metrics
from raystereo.storage.paths import resolve_path
from raystereo.study import archive, tables
from raystereo.training import loop
from tests.support.studies import TINY, read_study_table

RESULT_FILES = ("results.parquet", "scores.parquet", "plan.json", "config.yaml", "answer.json", "report.html")
OVERRIDES = [*TINY, "space.scenes=3", "space.light=polarized"]


@pytest.fixture
def study_copy(study, tmp_path):
    return shutil.copytree(study, tmp_path / "study")


def read_result_files(directory):
    return {name: (directory / name).read_bytes() for name in RESULT_FILES}


def test_other_config_keeps_earlier_results(study, study_copy, caplog):
    for _ in range(2):
        raystereo.train("smoke", OVERRIDES, study_copy)
    (directory,) = (study_copy / "archive").iterdir()
    assert read_result_files(directory) == read_result_files(study) and caplog.text.count("other settings") == 1


@pytest.mark.parametrize(
    ("override", "is_archived"),
    [
        ("space.seed=[0,1,2,3]", False),
        ("resources.concurrent_trials=1", False),
        ("space.seed=7", True),
        ("stage2.steps=2", True),
        ("answer.min_gain=0.3", True),
    ],
)
def test_archive_is_needed_unless_run_extends_study(study, override, is_archived):
    assert bool(archive.find_outdated_results(raystereo.plan_study("smoke", [*TINY, override], study))) == is_archived


@pytest.mark.parametrize("name", ["config.yaml", "results.parquet"])
def test_edited_file_is_archived_before_it_is_replaced(study_copy, name):
    (study_copy / name).write_bytes(content := (study_copy / name).read_bytes() + b"# a comment")
    raystereo.train("smoke", TINY, study_copy)
    assert [path.read_bytes() for path in study_copy.glob(f"archive/*/{name}")] == [content]


def test_each_new_revision_is_logged_and_archived_separately(study_copy, monkeypatch, caplog):
    expected_files = []
    for module, message in ((metrics, "(metrics), so this run evaluates"), (loop, "(trainer), so this run trains")):
        expected_files.append(read_result_files(study_copy))
        monkeypatch.setattr(module, "REVISION", module.REVISION + 1)
        for _ in range(2):
            raystereo.train("smoke", OVERRIDES, study_copy)
        assert caplog.text.count(message) == 1
    archived_files = [read_result_files(directory) for directory in (study_copy / "archive").iterdir()]
    assert archived_files in (expected_files, expected_files[::-1])


@pytest.mark.parametrize(("module", "function_name"), [(archive, "atomic_write"), (tables, "_write_plan")])
def test_interrupted_upgrade_loses_no_result(study, study_copy, monkeypatch, module, function_name):
    """The interrupt comes while the archive is written, or after the new tables are but before the new plan is."""
    original_function = getattr(module, function_name)

    def raise_interrupt(argument):
        if module is archive and argument.name != "config.yaml":
            return original_function(argument)
        raise KeyboardInterrupt

    monkeypatch.setattr(metrics, "REVISION", metrics.REVISION + 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, function_name, raise_interrupt)
        raystereo.train("smoke", OVERRIDES, study_copy)
    raystereo.train("smoke", OVERRIDES, study_copy)
    (directory,) = (study_copy / "archive").iterdir()
    assert read_result_files(directory) == read_result_files(study)


def test_archive_in_bucket_opens_as_read_only_study(study, aws, monkeypatch, tmp_path):
    remote_study = resolve_path("s3://studies/upgraded")
    for path in study.rglob("*"):
        if path.is_file():
            (remote_study / path.relative_to(study).as_posix()).upload_file(path)
    monkeypatch.setattr(metrics, "REVISION", metrics.REVISION + 1)
    raystereo.train("smoke", OVERRIDES, remote_study)
    (directory,) = (remote_study / "archive").iterdir()
    assert read_result_files(directory) == read_result_files(study) and len(read_study_table(remote_study)) == 1
    assert len(raystereo.get_status(directory).filter_trials("done")) == 4
    assert raystereo.load(directory).model.card == raystereo.load(study).model.card
    assert raystereo.answer_from(directory, tmp_path) == raystereo.answer_from(study, tmp_path / "expected")
    assert "error of control" in (tmp_path / "report.html").read_text()
    with pytest.raises(SettingsError, match="is an archive"):
        raystereo.train(directory / "config.yaml")
