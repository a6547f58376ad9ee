"""python -m benchmarks.simulator [PART ...]: the figures in docs/simulator.md. Takes about five minutes."""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from benchmarks.timing import measure_seconds, run_in_subprocess
from raystereo.data.shards import SCENES_PER_SHARD, write_shard
from raystereo.data.sources import SimulatedBlock
from raystereo.simulator.rng import SceneRng
from raystereo.simulator.rooms import build_room_world
from raystereo.simulator.scenes import render_glass_scene, render_opaque_scene
from raystereo.simulator.settings import RigSettings, parse_size

cv2.setNumThreads(1)


def time_rendering(size, scene_count, glass=True):
    render_scene = partial(render_glass_scene, RigSettings(size=size)) if glass else partial(render_opaque_scene, size)
    return measure_seconds(lambda: [render_scene("benchmark", index) for index in range(scene_count)], 1) / scene_count


def compare_with_training():
    import torch

    from raystereo.data.sampler import BatchSampler
    from raystereo.model.hardware import set_thread_count
    from raystereo.model.model import Model, ModelCard
    from raystereo.model.settings import ModelSettings
    from raystereo.training.loop import TrainingTask, WorkerContext, fit
    from raystereo.training.settings import TrainingSettings

    set_thread_count(1)
    for size in ("160x96", "320x192"):
        rig, crop = RigSettings(size=size), parse_size("size", size)
        scenes = [render_glass_scene(rig, "benchmark", index) for index in range(100)]
        model = Model(ModelCard(ModelSettings(), "aligned", "polarized", rig.as_rig(), crop[0]))
        batches = BatchSampler(scenes, [], 0.0, 4, crop, int(0.35 * crop[0]), 0)
        with tempfile.TemporaryDirectory() as directory:
            for steps in (2, 25):
                task = TrainingTask(TrainingSettings(steps=steps, validations=1), batches, scenes[:1], "polarized")
                training_seconds = (
                    fit(model, task, WorkerContext(torch.device("cpu")), Path(directory, str(steps))).seconds / 100
                )
        render_seconds = time_rendering(size, 100)
        print(f"{size}: render {1e3 * render_seconds:.1f} ms, one training pass {1e3 * training_seconds:.1f} ms")


def time_mitsuba(size, index):
    """Return the seconds for two views on one core, and the samples per pixel, at 4% noise in I∥.

    Both are extrapolated from two renders with 128 samples per pixel.
    """
    import drjit

    from tests.support import path_tracer

    drjit.set_thread_count(1)
    mitsuba_scene = path_tracer.load_scene(
        build_room_world(SceneRng(f"glass/benchmark/{index}"), RigSettings(size=size))
    )
    start = time.perf_counter()
    first_image, second_image = (path_tracer.render_analyzer_views(mitsuba_scene, 128, seed)[0] for seed in (1, 2))
    two_view_seconds = time.perf_counter() - start
    relative_difference = np.abs(first_image - second_image) / cv2.blur((first_image + second_image) / 2, (3, 3))
    noise = 1.4826 * np.median(relative_difference) / np.sqrt(2)
    sample_count = round(128 * (noise / 0.04) ** 2)
    return two_view_seconds * sample_count / 128, sample_count


def compare_with_mitsuba():
    """Time both renderers on the same worlds."""
    rig, totals = RigSettings(), np.zeros(2)
    for index in range(3):
        mitsuba_seconds, sample_count = time_mitsuba(rig.size, index)
        simulator_seconds = measure_seconds(partial(render_glass_scene, rig, "benchmark", index))
        totals += (mitsuba_seconds, simulator_seconds)
        print(
            f"scene {index}: Mitsuba {mitsuba_seconds:.1f} s at {sample_count} samples, "
            f"simulator {1e3 * simulator_seconds:.1f} ms"
        )
    print(f"{totals[0] / totals[1]:.0f} times faster")


def benchmark_image_sizes():
    for size in ("160x120", "320x240", "640x480", "1280x960"):
        pixel_count = np.prod(parse_size("size", size))
        glass_seconds, opaque_seconds = time_rendering(size, 12), time_rendering(size, 12, False)
        print(
            f"{size}: glass {1e3 * glass_seconds:.0f} ms ({1e9 * glass_seconds / pixel_count:.0f} ns/pixel), "
            f"opaque {1e3 * opaque_seconds:.0f} ms"
        )


def _write_shards(scene_count):
    rig = RigSettings(size="32x32")
    with tempfile.TemporaryDirectory() as directory:
        for start in range(0, scene_count, SCENES_PER_SHARD):
            block = SimulatedBlock(rig, rig.size, "benchmark", range(start, start + SCENES_PER_SHARD))
            write_shard(Path(directory, "shard"), block.iterate_scenes())


def benchmark_shard_memory():
    for scene_count in (600, 60_000):
        print(
            "{} scenes of 32x32 into shards: {:.0f} s, peak {:.0f} MB".format(
                scene_count, *run_in_subprocess(_write_shards, scene_count)
            )
        )


def report_optics_accuracy():
    from tests.support.agreement import COMPARISON_PRIMITIVES, compute_region_means
    from tests.support.cue import measure_default_contrast, measure_simulated_cue

    for name, primitive in COMPARISON_PRIMITIVES.items():
        means = compute_region_means(primitive, 512)["glass"]
        print("{}: I∥ {:.3f}, I⊥ {:.3f}; Mitsuba {:.3f}, {:.3f}".format(name, *means))
    print("I∥/I⊥ by tilt, off glass, and the fraction of high-contrast pixels:", measure_simulated_cue(300))
    print("Default rooms, median contrast and the fraction over 0.05:", measure_default_contrast(300))


PARTS = {
    "against_training": compare_with_training,
    "against_mitsuba": compare_with_mitsuba,
    "by_size": benchmark_image_sizes,
    "memory": benchmark_shard_memory,
    "optics": report_optics_accuracy,
}


if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        print(f"# {name}", flush=True)
        PARTS[name]()
