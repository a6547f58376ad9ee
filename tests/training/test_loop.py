import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors import safe_open
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from raystereo.data.sampler import BatchSampler
from raystereo.errors import DataError, TrainingError
from raystereo.model.checkpoint import load_checkpoint, save_checkpoint
from raystereo.model.model import Estimate
from raystereo.scene import POLARIZED, UNPOLARIZED
from raystereo.simulator.scenes import render_glass_scene, render_opaque_scene
from raystereo.simulator.settings import RigSettings
from raystereo.training import loop
from raystereo.training.loop import TrainingTask, WorkerContext, compute_validation_scores, fit
from raystereo.training.settings import TrainingSettings
from raystereo.training.tensorboard import EVENTS_FILE
from tests.support.models import build_small_model

CPU = WorkerContext(torch.device("cpu"))


@pytest.fixture(scope="module")
def task():
    scenes = [render_glass_scene(RigSettings(size="64x32"), 0, index) for index in range(8)]
    return TrainingTask(
        TrainingSettings(steps=8, batch=2, validations=4),
        BatchSampler(scenes, [], 0.0, 2, (64, 32), 22, 0),
        scenes,
        POLARIZED,
    )


def test_stage1_generalizes_to_held_out_scenes(tmp_path):
    scenes = [render_opaque_scene("64x32", 0, index) for index in range(220)]
    sampler = BatchSampler([], scenes[20:], 1.0, 4, (64, 32), 22, 0)
    model = build_small_model()
    task = TrainingTask(TrainingSettings(steps=200), sampler, scenes[:20], UNPOLARIZED)
    initial_error, _ = compute_validation_scores(model, task)
    assert fit(model, task, CPU, tmp_path / "resume").best_error < initial_error / 2


def test_default_validation_error_weights_false_positive_and_missed_glass_equally(task):
    """Two panes and an empty frame, 8 px in front of a wall. One model misses a pane; the other adds a third."""

    def build_stub_model(*row):
        disparity = np.array([row], np.float32)
        estimate = Estimate(disparity, disparity, disparity > 1, disparity)
        model = build_small_model("aligned")
        model.predict_batch = lambda *_: [estimate]
        return model

    ground_truth = np.array([[9, 9, 1, 1]], np.float32)
    default_task = replace(
        task, validation_scenes=[replace(task.validation_scenes[0], disparity=ground_truth, glass=ground_truth > 1)]
    )
    glass_task = replace(default_task, validate_by="glass_epe")
    models = build_stub_model(9, 1, 1, 1), build_stub_model(9, 9, 9, 1)
    assert [compute_validation_scores(model, default_task)[0] for model in models] == [2, 2]
    assert [compute_validation_scores(model, glass_task)[0] for model in models] == [4, 0]


def test_trials_in_one_process_share_compiled_graph(task, tmp_path, monkeypatch):
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    for seed in range(2):
        fit(build_small_model("aligned", seed=seed), task, replace(CPU, compile=True), tmp_path / str(seed))
    assert len(graphs) == 1


def test_fit_restores_weights_with_lowest_validation_error(task, tmp_path, monkeypatch):
    errors, weights = iter([5.0, 2.0, 4.0, 3.0]), []

    def stub_validation_error(model, task):
        weights.append(model.net.refiner.input_encoder.weight.clone())
        return next(errors), {}

    monkeypatch.setattr(loop, "compute_validation_scores", stub_validation_error)
    model = build_small_model("aligned")
    state = fit(model, task, CPU, tmp_path / "resume")
    assert (state.best_step, state.best_error) == (4, 2.0)
    assert torch.equal(model.net.refiner.input_encoder.weight, weights[1]) and not torch.equal(weights[1], weights[3])


@pytest.mark.parametrize("truncated", [False, True])
def test_resumed_run_matches_uninterrupted_run(task, tmp_path, monkeypatch, truncated):
    uninterrupted, resumed = build_small_model("aligned"), build_small_model("aligned")
    expected = fit(uninterrupted, task, CPU, tmp_path / "uninterrupted")

    def raise_interrupt(metrics):
        if metrics["step"] == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_REPORT_INTERVAL_STEPS", 1)
    path, steps = tmp_path / "interrupted", []
    with pytest.raises(KeyboardInterrupt):
        fit(build_small_model("aligned"), task, replace(CPU, report=raise_interrupt, checkpoint_seconds=0), path)
    if truncated:
        path.write_bytes(path.read_bytes()[:-9])
    state = fit(resumed, task, replace(CPU, report=lambda metrics: steps.append(metrics["step"])), path)
    assert steps[0] == (5 if truncated else 6)
    assert state.validations == expected.validations
    assert all(torch.equal(a, b) for a, b in zip(uninterrupted.net.parameters(), resumed.net.parameters(), strict=True))


def test_tensorboard_reads_each_step_once_after_resume_and_truncation(task, tmp_path):
    def raise_interrupt(metrics):
        if metrics["step"] == 6:
            raise KeyboardInterrupt

    path = tmp_path / "resume"
    with pytest.raises(KeyboardInterrupt):
        fit(build_small_model("aligned"), task, replace(CPU, report=raise_interrupt, checkpoint_seconds=0), path)
    (tmp_path / EVENTS_FILE).write_bytes((tmp_path / EVENTS_FILE).read_bytes()[:-9])
    state = fit(build_small_model("aligned"), task, CPU, path)

    events = EventAccumulator(str(tmp_path)).Reload()

    def read_curve(tag):
        return np.array([[event.step, *event.tensor_proto.float_val] for event in events.Tensors(tag)])

    assert read_curve("validation/all_epe") == pytest.approx(np.array(state.validations))
    assert read_curve("learning_rate")[:, 1] == pytest.approx([task.get_learning_rate(step) for step in (1, 3, 5, 7)])
    for tag in ("loss", "grad_norm", "pairs_per_second", "validation/glass_epe"):
        assert read_curve(tag)[:, 0].tolist() == [2, 4, 6, 8] and (read_curve(tag)[:, 1] > 0).all()
    assert events.Tensors("validation_example/prediction")[-1].tensor_proto.string_val[-1].startswith(b"\x89PNG")
    assert b"weight_decay" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


@pytest.mark.parametrize("injection", ["input", "log_ratio"])
def test_zero_matcher_rate_trains_only_the_other_modules(task, tmp_path, injection):
    initial, model = build_small_model(injection), build_small_model(injection)
    fit(model, replace(task, matcher_rate=0), CPU, tmp_path / "resume")
    weights = initial.net.state_dict()
    changed = {name for name, tensor in model.net.state_dict().items() if not torch.equal(tensor, weights[name])}
    assert {name.split(".")[0] for name in changed} == {"refiner", "injection"}


def test_fit_raises_on_divergence(task, tmp_path):
    divergent_task = replace(task, settings=replace(task.settings, learning_rate=1e30))
    with pytest.raises(TrainingError, match="diverged"):
        fit(build_small_model("aligned"), divergent_task, CPU, tmp_path / "resume")


def test_twin_phase_is_unpolarized_and_has_separate_schedule(task):
    twin_task = replace(task, settings=TrainingSettings(steps=200, validations=4), twin_steps=100)
    assert [twin_task.get_light(step) for step in (99, 100)] == [UNPOLARIZED, POLARIZED]
    assert [twin_task.get_learning_rate(step) for step in range(100)] == [
        twin_task.get_learning_rate(step) for step in range(100, 200)
    ]
    assert [step for step in range(1, 201) if twin_task.should_validate(step)] == [150, 200]


@pytest.fixture(scope="module")
def interrupted_checkpoint_path(task, tmp_path_factory):
    """The checkpoint of step 3, which follows the first validation."""

    def raise_interrupt(metrics):
        if metrics["step"] == 4:
            raise KeyboardInterrupt

    path = tmp_path_factory.mktemp("interrupted") / "resume"
    with pytest.raises(KeyboardInterrupt):
        fit(build_small_model("aligned"), task, replace(CPU, report=raise_interrupt, checkpoint_seconds=0), path)
    return path


def test_resume_checkpoint_uses_stored_names(interrupted_checkpoint_path):
    with safe_open(interrupted_checkpoint_path, "pt") as file:
        keys, progress = set(file.keys()), json.loads(file.metadata()["raystereo"])["progress"]
    assert list(progress) == ["step", "seconds", "best_step", "best_error", "losses", "validations"]
    prefixes = ("model/", "best/", "optimizer/momentum.", "optimizer/squares.")
    assert {f"{prefix}refiner.first.first.bias" for prefix in prefixes} <= keys


@pytest.mark.parametrize("group", ["model", "optimizer", "best"])
@pytest.mark.parametrize("remove_group", [False, True])
def test_resume_rejects_missing_tensors(task, interrupted_checkpoint_path, tmp_path, group, remove_group):
    checkpoint = load_checkpoint(interrupted_checkpoint_path)
    if remove_group:
        del checkpoint.tensors[group]
    else:
        checkpoint.tensors[group].popitem()
    save_checkpoint(tmp_path / "resume-2", checkpoint)
    with pytest.raises(DataError, match=f"resume-2 do not match .*missing: {group}/"):
        fit(build_small_model("aligned"), task, CPU, tmp_path / "resume")


def test_finished_run_resumes_without_training(task, tmp_path):
    trained, resumed = build_small_model("aligned"), build_small_model("aligned", seed=1)
    expected = fit(trained, task, CPU, tmp_path / "resume")
    assert fit(resumed, task, CPU, tmp_path / "resume") == expected
    assert all(torch.equal(a, b) for a, b in zip(trained.net.parameters(), resumed.net.parameters(), strict=True))
