"""GPU results compared with float32 CPU results, and end-to-end studies on a GPU."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import raystereo
from raystereo.data.sampler import BatchSampler
from raystereo.errors import TrainingError
from raystereo.model import hardware
from raystereo.model.model import Model
from raystereo.model.settings import INJECTIONS
from raystereo.scene import POLARIZED
from raystereo.simulator.scenes import render_glass_scene
from raystereo.simulator.settings import RigSettings
from raystereo.training import loop, train_step
from raystereo.training.loop import TrainingTask, WorkerContext, fit
from raystereo.training.settings import TrainingSettings
from tests.support.models import build_small_model
from tests.support.studies import ROOT, TINY, read_study_table, run_cli

pytestmark = pytest.mark.gpu

CPU, GPU = WorkerContext(torch.device("cpu")), WorkerContext(torch.device("cuda"), cpu_count=3)


@pytest.fixture(autouse=True)
def float32_on_cpu(monkeypatch):
    has_fast_bfloat16 = hardware.has_fast_bfloat16
    monkeypatch.setattr(
        hardware, "has_fast_bfloat16", lambda device: device.type == "cuda" and has_fast_bfloat16(device)
    )


def run_training(path, worker=GPU, injection="aligned", rig="asymmetric", **settings):
    """Train for eight steps and return the loss of each."""
    scenes = [render_glass_scene(RigSettings(size="64x32", kind=rig), 0, index) for index in range(8)]
    sampler = BatchSampler(scenes, scenes, 0.25, 4, (64, 32), 22, 0, rig == "dual")
    task = TrainingTask(TrainingSettings(steps=8, validations=8, **settings), sampler, scenes[:2], POLARIZED)
    initial_model = build_small_model(injection, rig, weight_noise=0.02)
    model = Model(initial_model.card, worker.device)
    model.net.load_state_dict(initial_model.net.state_dict())
    return [loss for _, loss in fit(model, task, worker, path).losses]


def read_job_devices(study):
    manifests = (json.loads(path.with_name("manifest.json").read_text()) for path in study.glob("*/*/model.*"))
    return [manifest["ran_on"]["device"] for manifest in manifests]


@pytest.mark.parametrize("name", ["stereo", "polarized"])
@pytest.mark.parametrize("size", ["160x96", "643x481", "1700x600"])
def test_gpu_predictions_match_cpu(monkeypatch, name, size):
    scene = render_glass_scene(RigSettings(size=size), "gpu", 2)
    views, predictor = scene.views[POLARIZED], raystereo.load(name)
    assert predictor.model.device.type == "cuda"
    actual, expected = predictor.predict(*views[:2]), raystereo.load(name, device="cpu").predict(*views[:2])
    # On any device, bfloat16 changes the disparity of unmatched pixels, but not the mean error.
    gpu_error, cpu_error = (np.nanmean(np.abs(estimate.disparity - scene.disparity)) for estimate in (actual, expected))
    assert gpu_error == pytest.approx(cpu_error, rel=0.03)
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda device: False)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        float32_estimate = predictor.predict(*views[:2])
    for output, float32_output, reference in zip(actual, float32_estimate, expected, strict=True):
        assert output.dtype == np.float32 and np.isfinite(output).all()
        assert np.mean(np.abs(float32_output - reference) < 0.05) > 0.98


@pytest.mark.parametrize("rig", ["asymmetric", "dual"])
@pytest.mark.parametrize("injection", [None, *INJECTIONS])
def test_gpu_training_losses_match_cpu(tmp_path, injection, rig):
    gpu_losses, cpu_losses = (
        run_training(tmp_path / worker.device.type, worker, injection, rig) for worker in (GPU, CPU)
    )
    assert gpu_losses == pytest.approx(cpu_losses, rel=0.05)


def test_cuda_graph_and_cpu_count_do_not_change_losses(tmp_path, monkeypatch):
    graph_losses = run_training(tmp_path / "graph")
    monkeypatch.setattr(train_step, "CudaGraphRunner", lambda function: function)
    assert graph_losses == run_training(tmp_path / "eager", replace(GPU, cpu_count=1))


def test_compiled_losses_match_eager(tmp_path):
    compiled = run_training(tmp_path / "compiled", replace(GPU, compile=True))
    assert compiled == pytest.approx(run_training(tmp_path / "eager"), rel=0.05)


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    def raise_interrupt(metrics):
        if metrics["step"] == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path / "interrupted", replace(GPU, report=raise_interrupt, checkpoint_seconds=0))
    shutil.copy(tmp_path / "interrupted", tmp_path / "moved")
    uninterrupted = run_training(tmp_path / "uninterrupted")
    assert run_training(tmp_path / "moved", CPU) == pytest.approx(uninterrupted, rel=0.05)
    assert run_training(tmp_path / "interrupted") == uninterrupted


def test_fit_raises_on_divergence(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_validate_model", lambda *arguments: 1.0)
    with pytest.raises(TrainingError, match="diverged"):
        run_training(tmp_path / "r", learning_rate=1e30)


def test_trial_matches_control_without_polarization(tmp_path):
    trial, control = raystereo.train("smoke", [*TINY, "space.scenes=3", "rig.polarization=false"], tmp_path)
    assert read_job_devices(tmp_path) == ["cuda"] * 3
    assert trial["all_epe"] == control["all_epe"] and trial["light"] != control["light"]


def test_study_uses_cpu_when_gpus_per_worker_is_zero(tmp_path):
    raystereo.train("smoke", [*TINY, "space.scenes=3", "resources.gpus_per_worker=0"], tmp_path)
    assert read_job_devices(tmp_path) == ["cpu"] * 3


@pytest.mark.parametrize("plugin_override", ["space.injection=my_modes:Gate", "model.factory=my_net:build"])
def test_plugin_trains_on_gpu(tmp_path, plugin_override):
    result = run_cli(
        "train", "smoke", *TINY, "space.scenes=3", plugin_override, "--out", tmp_path, cwd=ROOT / "examples"
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert read_job_devices(tmp_path) == ["cuda"] * 3


def test_ray_trials_sharing_gpu_match_local_scores(tmp_path):
    result = run_cli("ablate", "smoke", *TINY, "--out", tmp_path / "ray")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "CPU and 0." in result.stdout + result.stderr
    raystereo.train("smoke", TINY, tmp_path / "local")
    assert read_job_devices(tmp_path / "ray") == ["cuda"] * 5
    assert read_study_table(tmp_path / "ray", "scores") == read_study_table(tmp_path / "local", "scores")
