"""python -m benchmarks.training [MIDDLEBURY]: a CPU's training speed, by precision, optimizer and compilation."""

import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

import raystereo
from benchmarks.timing import measure_seconds
from raystereo.data.sampler import BatchSampler
from raystereo.model import hardware
from raystereo.model.model import DEFAULT_SEARCH_FRACTION, Model, ModelCard
from raystereo.model.settings import ModelSettings
from raystereo.simulator.scenes import render_glass_scene
from raystereo.simulator.settings import RigSettings
from raystereo.training import loop
from raystereo.training.settings import TrainingSettings


def time_step(
    name, scenes, patcher=None, model_settings=None, batch_size=4, device="cpu", optimizer="muon", **worker_options
):
    """Print the time per `aligned` step on uncropped scenes: 50 warmup steps, then 50 timed steps."""
    height, width = scenes[0].disparity.shape
    model = Model(
        ModelCard(model_settings or ModelSettings(), "aligned", "polarized", RigSettings().as_rig(), width), device
    )
    sampler = BatchSampler(scenes, [], 0.0, batch_size, (width, height), round(DEFAULT_SEARCH_FRACTION * width), 0)
    task = loop.TrainingTask(
        TrainingSettings(steps=101, validations=1, optimizer=optimizer), sampler, scenes[:1], "polarized"
    )
    timestamps = [time.perf_counter()]
    worker = loop.WorkerContext(model.device, report=lambda _: timestamps.append(time.perf_counter()), **worker_options)
    with patcher or nullcontext(), tempfile.TemporaryDirectory() as directory:
        loop.fit(model, task, worker, Path(directory, "resume"))
    warmup_seconds, timed_seconds = timestamps[1] - timestamps[0], timestamps[2] - timestamps[1]
    print(f"{name}: {20 * timed_seconds:.1f} ms per step, {max(warmup_seconds - timed_seconds, 0):.0f} s startup")
    return sampler


def time_stage1(name, data_directory, *overrides):
    """Print the wall time and bad-2 of Stage 1 trained from scratch, including rendering and validation."""
    settings = ["stage1.steps=400", "stage1.simulated_scenes=800", "space.scenes=1", "space.light=polarized"]
    with tempfile.TemporaryDirectory() as study:
        start = time.perf_counter()
        raystereo.train("quick", [*settings, "space.injection=implicit", "stage2.steps=1", *overrides], study)
        elapsed_seconds = time.perf_counter() - start
        summary, _ = raystereo.evaluate(Path(study, "stage1"), data_directory)
        print(f"{name}: {summary['all_bad2']:.1f}% bad-2 after {elapsed_seconds:.0f} s")


def time_frozen_trial():
    """Print the training time of an `aligned` trial of the preset `laptop`, with and without a frozen matcher."""
    trial = ["space.scenes=100", "space.injection=aligned", "space.light=polarized", "space.seed=0", "space.exclude=[]"]
    shortened = ["stage2.steps=100", "stage2.validations=1", "stage2.validation_scenes=20", "stage2.test_scenes=1"]
    with tempfile.TemporaryDirectory() as study:
        rows = raystereo.train("laptop", [*trial, *shortened, "space.grid.stage2.matcher_rate=[0,0.25]"], study)
    for row in rows:
        print(f"{row['variant']}: {row['train_seconds']:.1f} s for {row['steps']} steps")


def main(middlebury=None):
    hardware.set_thread_count(1)
    scenes = [render_glass_scene(RigSettings(), "benchmark", index) for index in range(40)]
    sampler = time_step("default", scenes)
    print(f"of which batching: {1e3 * measure_seconds(partial(sampler.sample_batch, 0, 'polarized')):.1f} ms")
    time_step("float32", scenes, patch.object(hardware, "has_fast_bfloat16", lambda device: False))
    with patch.object(torch, "channels_last", torch.contiguous_format):
        time_step("channels first", scenes, patch.object(torch, "channels_last_3d", torch.contiguous_format))
    time_step("AdamW", scenes, optimizer="adamw")
    time_step("compiled", scenes, compile=True)
    time_frozen_trial()
    if middlebury:
        print(f"sgbm: {raystereo.evaluate('sgbm', middlebury)[0]['all_bad2']:.1f}% bad-2")
        time_stage1("Muon", middlebury)
        time_stage1("AdamW", middlebury, "stage1.optimizer=adamw", "stage1.learning_rate=3e-3")


if __name__ == "__main__":
    main(*sys.argv[1:])
