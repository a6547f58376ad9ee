"""`stage1.checkpoint` and `stage2.checkpoint`."""

import itertools
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import save_file

import raystereo
from raystereo import plan_study
from raystereo.errors import DataError, RaystereoError
from raystereo.model import plugins
from raystereo.model.checkpoint import load_checkpoint, save_checkpoint
from raystereo.study.model_resolver import find_checkpoint
from raystereo.training import loop
from tests.support.studies import ROOT, TINY, copy_study, read_study_table

ONE_TRIAL = [*TINY, "space.scenes=3", "space.light=polarized"]
RAFT = ["model.factory=my_raft:build", "model.factory_args.iters=2"]


@pytest.fixture(autouse=True)
def enter_plugin_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "plugins"))
    monkeypatch.setattr(plugins, "_IMPORTED", {})
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def raft_weights():
    raystereo.use_code("tiny_raft")
    return sys.modules["tiny_raft"].TinyRaft(8).state_dict()


def build_plan(*overrides):
    return plan_study("smoke", [*ONE_TRIAL, *overrides], "study")


def read_weights(path):
    return load_checkpoint(path).tensors["model"]


def test_stage1_of_another_study_gives_the_same_trial(study, tmp_path):
    directory = copy_study(study, tmp_path, "stage1", "trials")
    (row,) = raystereo.train("smoke", [*ONE_TRIAL, f"stage1.checkpoint={study}/stage1", "model.width=12"], directory)
    expected_row = read_study_table(study)[0]
    assert (row["all_epe"], row["total_steps"]) == (expected_row["all_epe"], expected_row["total_steps"])
    plan = json.loads((directory / "plan.json").read_text())
    origin = plan["variants"][0]["origin"]
    assert not origin["trained_here"] and not origin["may_have_seen_glass"] and "model.width=8" in plan["notes"][0]
    lineage = load_checkpoint(directory / row["checkpoint"]).card.lineage
    assert [(entry["stage"], "imported_from" in entry) for entry in lineage] == [(1, False), (1, True), (2, False)]


def test_job_keys_depend_on_checkpoint_content_not_path(study, tmp_path):
    path = shutil.copy(find_checkpoint(study / "stage1"), tmp_path / "copy.safetensors")
    plan = build_plan(f"stage1.checkpoint={path}")
    assert build_plan(f"stage1.checkpoint={study}/stage1", "stage1.steps=9").trials[0].key == plan.trials[0].key
    checkpoint = load_checkpoint(path)
    next(iter(checkpoint.tensors["model"].values())).add_(1)
    save_checkpoint(path, checkpoint)
    assert build_plan(f"stage1.checkpoint={path}").trials[0].key != plan.trials[0].key
    with pytest.raises(DataError, match="changed after the study was planned"):
        plan.stage1_jobs[0].run(plan.store)


@pytest.mark.parametrize(("name", "expected"), [("stereo", False), ("polarized", True)])
def test_shipped_model_may_have_seen_glass_only_after_stage2(name, expected):
    variant = build_plan(f"stage1.checkpoint={name}", "model.refiner_width=12").variants[""]
    assert (variant.origin.may_have_seen_glass, variant.stage1.card.injection) == (expected, None)
    assert variant.settings.model == replace(load_checkpoint(find_checkpoint(name)).card.settings, refiner_width=12)


def test_finetuning_keeps_the_starting_model_if_training_makes_it_worse(study, tmp_path, monkeypatch):
    errors = itertools.count(1.0)
    monkeypatch.setattr(loop, "compute_validation_scores", lambda model, task: (next(errors), {}))
    directory, source = copy_study(study, tmp_path), study / read_study_table(study)[0]["checkpoint"]
    (row,) = raystereo.train("smoke", [*ONE_TRIAL, f"stage2.checkpoint={source}"], directory)
    assert row["best_step"] == 0
    torch.testing.assert_close(read_weights(directory / row["checkpoint"]), read_weights(source), rtol=0, atol=0)
    assert "the starting model is kept" in raystereo.answer_from(directory)["recommendation"]


def test_finetuning_starts_from_the_complete_model_and_scores_it_before(study, tmp_path):
    directory, source_row = copy_study(study, tmp_path), read_study_table(study)[0]
    source = study / source_row["checkpoint"]
    overrides = [f"stage2.checkpoint={source}", "space.injection=input", "stage2.learning_rate=1e-9"]
    (row,) = raystereo.train("smoke", [*ONE_TRIAL, *overrides], directory)
    assert (row["injection"], row["total_steps"]) == ("aligned", source_row["total_steps"] + 4)
    torch.testing.assert_close(read_weights(directory / row["checkpoint"]), read_weights(source))
    opaque_row, polarized_row, _ = read_study_table(directory, "stage1")
    assert (opaque_row["all_epe"], polarized_row["all_epe"]) == approx(
        (source_row["ordinary_epe"], source_row["all_epe"])
    )


@pytest.mark.parametrize("override", ["stage2.checkpoint={}", "stage1.checkpoint={}/stage1"])
def test_plan_rejects_output_study_as_checkpoint(study, override):
    with pytest.raises(RaystereoError, match=r"the study that this run writes.*model\.safetensors"):
        plan_study("smoke", [override.format(study)], study)


def test_finetune_preset_adapts_to_the_dataset(glass_directory, opaque_directory):
    for data, expected in ((glass_directory, ("polarized", 6)), (opaque_directory, ("unpolarized", 4))):
        plan = plan_study("finetune", [f"stage2.data={data}"], "study")
        assert [(job.trial_key.light, job.trial_key.scenes) for job in plan.trials] == [expected]
        assert plan.variants[""].origin.finetunes


@pytest.mark.parametrize(
    "save_weights",
    [
        lambda weights, path: torch.save({f"module.{name}": tensor for name, tensor in weights.items()}, path),
        lambda weights, path: torch.save({"epoch": 3, "state_dict": weights}, path),
        lambda weights, path: save_file({f"raft.{name}": tensor for name, tensor in weights.items()}, path),
    ],
    ids=["DataParallel", "training checkpoint", "safetensors"],
)
def test_state_dict_is_imported_into_the_wrapped_network(raft_weights, save_weights):
    save_weights(raft_weights, "raft.pth")
    plan = build_plan(*RAFT, "stage1.checkpoint=raft.pth")
    (job,) = plan.stage1_jobs
    job.run(plan.store)
    stored = read_weights(plan.store.get_path(job.key, "model.safetensors"))
    assert all(torch.equal(stored[f"matcher.raft.{name}"], tensor) for name, tensor in raft_weights.items())
    assert job.origin.may_have_seen_glass


def test_pretrained_plugin_trains_beside_the_curriculum_and_loads_after_an_edit(raft_weights, study, tmp_path):
    torch.save(raft_weights, "raft.pth")
    variants = "space.variants={own: {}, pretrained: {stage1.checkpoint: raft.pth, space.path: adapted}}"
    directory = copy_study(study, tmp_path)
    rows = raystereo.train("smoke", [*ONE_TRIAL, *RAFT, variants, "space.injection=[input,aligned]"], directory)
    assert [(row["variant"], row["path"], row["status"]) for row in rows[::2]] == [
        ("own", "curriculum", "done"),
        ("pretrained", "adapted", "done"),
    ]
    checkpoint = directory / rows[-1]["checkpoint"]
    with pytest.raises(RaystereoError, match=r"If you trust that code, set model\.factory=my_raft:build"):
        build_plan(f"stage2.checkpoint={checkpoint}")

    with Path("my_raft.py").open("a") as file:
        file.write("# a comment\n")
    assert "another version of 'my_raft'" in build_plan(f"stage2.checkpoint={checkpoint}", RAFT[0]).notes[-1]
    with pytest.raises(DataError, match="--code my_raft=PATH"):
        raystereo.load(checkpoint)
    raystereo.use_code("my_raft=my_raft.py")
    assert raystereo.load(checkpoint).model.net.matcher.iters == 2


class WritesFileWhenUnpickled:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stage1.checkpoint=absent"], "stage1.checkpoint: 'absent' is not a checkpoint"),
        (["stage1.checkpoint=raft.pth"], "needs model.factory"),
        (["stage2.checkpoint=stereo"], "not a Stage 2 model .* set stage1.checkpoint"),
        (["stage1.checkpoint=stereo", "stage2.checkpoint=polarized"], "both set"),
        (["stage1.checkpoint=stereo", "space.grid.model.depth=[7,9]"], "model.depth cannot vary"),
        ([*RAFT, "stage1.checkpoint=stereo"], "has the built-in network"),
        ([*RAFT, "stage1.checkpoint=raft.pth", "model.width=12"], r"'raft' \(wrong shape: stem.weight is \[8, 3"),
        ([*RAFT, "stage1.checkpoint=object.pth"], "not a file of tensors alone"),
        ([*RAFT, "stage1.checkpoint=truncated.pth"], "truncated"),
        ([*RAFT, "stage1.checkpoint=list.pth"], "holds no state dict"),
        ([*RAFT, "model.factory_args.itres=3"], "unexpected keyword argument 'itres'"),
        (["model.factory_args.iters=3"], "needs model.factory"),
    ],
)
def test_plan_reports_cause_of_invalid_checkpoint(raft_weights, tmp_path, overrides, message):
    directory = tmp_path / "plugins"
    for name, content in {"raft": raft_weights, "object": WritesFileWhenUnpickled(), "list": [1]}.items():
        torch.save(content, directory / f"{name}.pth")
    (directory / "truncated.pth").write_bytes((directory / "raft.pth").read_bytes()[:500])
    with pytest.raises(RaystereoError, match=message):
        build_plan(*overrides)
    assert not (directory / "unpickled").exists()
