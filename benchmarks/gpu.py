"""python -m benchmarks.gpu [PART ...]: two presets' training steps, and prediction compared with SGBM, on a GPU."""

import sys
from functools import partial
from unittest.mock import patch

import torch

import raystereo
from benchmarks.prediction import SIZES, render_pair, time_python_api
from benchmarks.timing import measure_seconds
from benchmarks.training import time_step
from raystereo.cpu import count_available_cpus
from raystereo.model import hardware
from raystereo.simulator.scenes import render_glass_scene
from raystereo.study.config import load_settings
from raystereo.training import loop


def benchmark_prediction():
    for size, count in SIZES.items():
        pairs = [render_pair(size, index) for index in range(count)]
        for model in ("sgbm", "stereo", "polarized"):
            print(f"{model}, {size}: {1e3 * time_python_api(model, pairs):.1f} ms")


def benchmark_batch_prediction(batch_size=32):
    hardware.set_thread_count(count_available_cpus())
    lefts, rights = zip(*(render_pair("640x480", index)[0] for index in range(batch_size)), strict=True)
    for model in ("stereo", "polarized"):
        seconds = measure_seconds(partial(raystereo.load(model).predict_batch, lefts, rights, max_disparity=192), 2)
        print(f"{model}, batches of {batch_size} at 640x480: {batch_size / seconds:.0f} pairs/s")


def _repeat_batch_on_device(dataset, steps, device, cpu_count):
    """A free data loader, which bounds the gain from keeping scenes on the GPU."""
    return [[tensor.to(device) for tensor in dataset[0]]] * len(steps)


def benchmark_training(use_compile):
    for preset in ("cpu", "gpu"):
        settings, name = load_settings(preset), preset + ", compiled" * use_compile
        scenes = [render_glass_scene(settings.rig, "benchmark", index) for index in range(40)]
        options = {"batch_size": 16, "device": "cuda", "cpu_count": 4, "compile": use_compile}
        time_variant = partial(time_step, scenes=scenes, model_settings=settings.model, **options)
        time_variant(name)
        time_variant(f"{name}, no data loading", patcher=patch.object(loop, "iterate_batches", _repeat_batch_on_device))


PARTS = {
    "steps": partial(benchmark_training, use_compile=False),
    "batches": benchmark_batch_prediction,
    "compiled": partial(benchmark_training, use_compile=True),
    "pairs": benchmark_prediction,
}

if __name__ == "__main__":
    print(torch.cuda.get_device_name(), torch.__version__)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
