"""The example plugins, and the errors that faulty variants of them produce."""

import shutil
import sys

import pytest
import torch

import raystereo
from raystereo import plan_study
from raystereo.errors import DataError, SettingsError
from raystereo.model import plugins
from tests.support.studies import ROOT, TINY, read_study_table, run_cli

SINGLE_TRIAL = [*TINY, "space.scenes=[3]", "space.light=polarized"]
GATE_OVERRIDE, NETWORK_OVERRIDE = "space.injection=[aligned,my_modes:Gate]", "model.factory=my_net:build"


@pytest.fixture(autouse=True)
def plugin_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "plugins"))
    monkeypatch.setattr(plugins, "_IMPORTED", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "plugins"


def replace_in_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def get_job_keys(*overrides):
    plan = plan_study("smoke", [*SINGLE_TRIAL, *overrides])
    return [job.key for job in plan.models]


def test_examples_are_under_60_lines():
    assert all(len(path.read_text().splitlines()) < 60 for path in ROOT.glob("examples/*.py"))


def test_plugin_injection_trains_and_its_checkpoint_requires_explicit_import(plugin_directory, study, glass_directory):
    study_directory = shutil.copytree(study, plugin_directory / "study")
    aligned, gate = raystereo.train("smoke", [*SINGLE_TRIAL, GATE_OVERRIDE], study_directory)
    assert (gate["injection"], gate["status"]) == ("my_modes:Gate", "done")
    assert gate["all_epe"] != aligned["all_epe"] and "my_modes:Gate" in (study_directory / "report.html").read_text()

    checkpoint, (stored_source,) = study_directory / gate["checkpoint"], study_directory.glob("code/*/my_modes.py")
    replace_in_file(plugin_directory / "my_modes.py", "class Gate", "open('imported', 'w')\nclass Gate")
    result = run_cli("evaluate", checkpoint, glass_directory)
    assert result.returncode == 2 and "--code my_modes" in result.stderr
    assert run_cli("report", study_directory).returncode == 0
    assert not (plugin_directory / "imported").exists()
    assert run_cli("evaluate", checkpoint, glass_directory, "--code", stored_source).returncode == 0
    raystereo.use_code("my_modes")
    with pytest.raises(DataError, match=f"another version of 'my_modes'.*code/{stored_source.parent.name}"):
        raystereo.load(checkpoint)


def test_plugin_network_trains_in_both_stages_and_predict_preserves_its_state(plugin_directory, glass_directory):
    overrides = [
        *SINGLE_TRIAL,
        NETWORK_OVERRIDE,
        "space.injection=[input,my_modes:Gate]",
        "stage1.steps=150",
        "stage1.validations=30",
    ]
    rows = raystereo.train("smoke", overrides, plugin_directory / "study")
    assert [row["status"] for row in rows] == ["done", "done"]
    plan = plan_study(plugin_directory / "study" / "config.yaml")
    errors = [error for _, error in plan.store.read_manifest(plan.variants[""].stage1.key)["validations"]]
    assert min(errors) < 0.8 * errors[0]
    assert read_study_table(plugin_directory / "study", "stage1")[1]["glass_epe"] > 0

    predictor = raystereo.load(plugin_directory / "study")
    initial_state = {name: tensor.clone() for name, tensor in predictor.model.net.state_dict().items()}
    assert predictor.predict(*torch.rand(2, 45, 77, 3).numpy()).disparity.shape == (45, 77)
    assert all(torch.equal(tensor, initial_state[name]) for name, tensor in predictor.model.net.state_dict().items())


def test_plugin_source_changes_only_keys_of_jobs_that_use_it(plugin_directory):
    (plugin_directory / "helpers").mkdir()
    (plugin_directory / "helpers" / "gain.py").write_text("GAIN = 1\n")
    replace_in_file(plugin_directory / "my_modes.py", "from torch", "import helpers.gain\nfrom torch")
    stage1, aligned, gate = get_job_keys(GATE_OVERRIDE)
    assert get_job_keys() == [stage1, aligned]
    (plugin_directory / "my_modes.py").write_bytes(
        (plugin_directory / "my_modes.py").read_bytes().replace(b"\n", b"\r\n")
    )
    assert get_job_keys(GATE_OVERRIDE)[2] == gate
    replace_in_file(plugin_directory / "helpers" / "gain.py", "1", "2")
    assert [a == b for a, b in zip(get_job_keys(GATE_OVERRIDE), (stage1, aligned, gate), strict=True)] == [
        True,
        True,
        False,
    ]
    assert sys.modules["helpers.gain"].GAIN == 2

    plugin_net_keys = get_job_keys(NETWORK_OVERRIDE)
    replace_in_file(plugin_directory / "my_net.py", "(2, 4, 8)", "(2, 4)")
    assert not set(get_job_keys(NETWORK_OVERRIDE)) & {*plugin_net_keys, stage1}


@pytest.mark.parametrize(
    ("overrides", "source_edit", "message"),
    [
        (["space.injection=[my_mode:Gate]"], None, "no module 'my_mode'"),
        (["space.injection=[my_modes:Gat]"], None, "defines no class or function 'Gat'"),
        (["model.factory=my_modes:warp"], None, "defines no class or function 'warp'"),
        (["model.factory=my_net"], None, "module:function"),
        (["space.injection=[my_net:SmallNet]"], None, "must be a subclass"),
        ([GATE_OVERRIDE], ("my_modes.py", "class Gate(", "class Gate(("), "not valid Python"),
        ([GATE_OVERRIDE], ("my_modes.py", "from torch", "import absent\nfrom torch"), "No module named 'absent'"),
        ([GATE_OVERRIDE], ("my_modes.py", "= zeroed(", "= ("), "must start at zero"),
        ([GATE_OVERRIDE], ("my_modes.py", "def at_refinement", "def at_refinment"), "has no effect"),
        ([GATE_OVERRIDE], ("my_modes.py", "2 * width, 3", "3 * width, 3"), "my_modes:Gate fails on views"),
        ([NETWORK_OVERRIDE, "space.injection=[volume]"], None, "volume has no effect on my_net:build"),
        ([NETWORK_OVERRIDE], ("my_net.py", "return [first, ", "return [matched, "), r"shape \(B, 1, H, W\)"),
    ],
)
def test_plan_study_rejects_invalid_plugin(plugin_directory, overrides, source_edit, message):
    if source_edit:
        replace_in_file(plugin_directory / source_edit[0], *source_edit[1:])
    with pytest.raises(SettingsError, match=message):
        get_job_keys(*overrides)
