"""python -m benchmarks.conversion SCENES [STEPS] [DIRECTORY]: the memory and speed of training on a dataset.

Writes SCENES polarized colour scenes of 640x480 below DIRECTORY, which needs 6 MB for each, and deletes them
afterwards.
"""

import copy
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.timing import run_in_subprocess
from raystereo.data.encoding import to_srgb
from raystereo.data.layouts import open_dataset
from raystereo.data.reader.images import write_image
from raystereo.simulator.scenes import render_glass_scene
from raystereo.simulator.settings import RigSettings
from raystereo.storage.files import check_disk_space
from raystereo.study.data_source import DatasetSource
from raystereo.study.settings import Stage2Settings
from raystereo.study.store import Store

RIG = RigSettings(size="640x480")
RENDERED_SCENE_COUNT = 8
IN_MEMORY_SCENE_COUNT = 100
CONVERTER_COUNT = 2
ROUND_COUNT = 3
WARMUP_STEPS = 50


def write_dataset(directory, scene_count):
    """Write `scene_count` scenes by repeating a few renders.

    Each left view gets unique trailing bytes, because scenes with identical left files count as one capture.
    """
    for render_index in range(min(RENDERED_SCENE_COUNT, scene_count)):
        scene = render_glass_scene(RIG, "benchmark", render_index)
        left, right = map(to_srgb, scene.views["polarized"][:2])
        shared_images = {
            "right_cross.png": right,
            "disparity.exr": scene.disparity,
            "glass_mask.png": scene.glass * np.uint8(255),
        }
        for role, pixels in shared_images.items():
            write_image(directory / f"{render_index:06}_{role}", pixels)
        write_image(directory / "left.png", left)
        content = (directory / "left.png").read_bytes()
        for index in range(render_index, scene_count, RENDERED_SCENE_COUNT):
            (directory / f"{index:06}_left_parallel.png").write_bytes(content + str(index).encode())
            for role in shared_images if index != render_index else ():
                (directory / f"{index:06}_{role}").hardlink_to(directory / f"{render_index:06}_{role}")


def plan_conversion(root):
    data_source = DatasetSource(
        Stage2Settings(validation_scenes=1, test_scenes=1), "SCENES", open_dataset(root / "data")
    )
    return data_source.select_training(len(data_source.training_indices), 0), list(data_source.jobs.values())


def run_shard_jobs(root, jobs):
    for job in jobs:
        job.run(Store(root / "study"))


def measure_conversion(root, jobs):
    return run_in_subprocess(run_shard_jobs, root, jobs)


def evict_page_cache(root):
    """Force every scene to be read from disk, as for a dataset that is larger than memory."""
    for path in (root / "study").rglob("*.arrow") if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_training_step(root, scene_subset, steps, source):
    """Train an `aligned` model on one core, and return the mean seconds per step after WARMUP_STEPS."""
    import torch  # imported here, so that it does not count towards the peak memory of conversion

    from raystereo.data.sampler import BatchSampler
    from raystereo.model.hardware import set_thread_count
    from raystereo.model.model import Model, ModelCard
    from raystereo.model.settings import ModelSettings
    from raystereo.training import loop
    from raystereo.training.settings import TrainingSettings

    set_thread_count(1)
    scenes = scene_subset.open(Store(root / "study"))
    if source == "memory":
        scenes = [copy.deepcopy(scene) for scene in scenes[:IN_MEMORY_SCENE_COUNT]]
    model = Model(ModelCard(ModelSettings(), "aligned", "polarized", RIG.as_rig(), 160))
    batches, step_times = BatchSampler(scenes, [], 0.0, 4, (160, 96), 56, 0), {}
    # The last step validates, and is not timed.
    task = loop.TrainingTask(
        TrainingSettings(steps=WARMUP_STEPS + steps + 1, validations=1), batches, scenes[:1], "polarized"
    )
    worker = loop.WorkerContext(
        torch.device("cpu"), report=lambda metrics: step_times.update({metrics["step"]: time.perf_counter()})
    )
    with tempfile.TemporaryDirectory() as directory:
        loop.fit(model, task, worker, Path(directory, "resume"))
    return (step_times[WARMUP_STEPS + steps] - step_times[WARMUP_STEPS]) / steps


def main(scenes, steps=200, directory=None):
    scene_count, steps = int(scenes), max(round(int(steps) / 50), 1) * 50
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        root = Path(temporary_directory)
        check_disk_space(root, scene_count * 6_000_000)
        write_dataset(root / "data", scene_count)
        print("listing and hashing: {:.1f} s, {:.0f} MB".format(*run_in_subprocess(plan_conversion, root)))
        scene_subset, jobs = plan_conversion(root)
        with ProcessPoolExecutor(CONVERTER_COUNT, get_context("spawn")) as pool:
            job_groups = [jobs[converter_index::CONVERTER_COUNT] for converter_index in range(CONVERTER_COUNT)]
            seconds, peaks_mb = zip(*pool.map(measure_conversion, [root] * CONVERTER_COUNT, job_groups), strict=True)
        stored_bytes = sum(path.stat().st_size for path in (root / "study").rglob("*.arrow"))
        estimated_bytes = sum(job.block.estimate_bytes() for job in jobs)
        print(
            f"converting {scene_count} scenes in {CONVERTER_COUNT} processes: "
            f"{max(seconds):.0f} s, {sum(peaks_mb):.0f} MB in total"
        )
        print(f"shards: {stored_bytes / 1e9:.2f} GB, estimated {estimated_bytes / 1e9:.2f} GB")

        results = {"shards": [], "memory": []}
        for _ in range(ROUND_COUNT):  # interleaved, so that background load affects both sources equally
            for source, measurements in results.items():
                evict_page_cache(root)
                measurements.append(run_in_subprocess(time_training_step, root, scene_subset, steps, source))
        for source, measurements in results.items():
            step_times = ", ".join(f"{1e3 * step_seconds:.0f}" for step_seconds, _ in measurements)
            print(f"training from {source}: {step_times} ms/step, {max(peak_mb for _, peak_mb in measurements):.0f} MB")
        shard_seconds, memory_seconds = (
            fmean(step_seconds for step_seconds, _ in measurements) for measurements in results.values()
        )
        print(f"speed from shards: {memory_seconds / shard_seconds:.0%} of that from memory")


if __name__ == "__main__":
    main(*sys.argv[1:])
