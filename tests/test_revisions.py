"""Regression tests for the REVISION constants, which are part of the hashes of stored scenes and models.

A failure means that the code now produces different results. Increment its REVISION, then update the revision and
the reference values here. Otherwise users would get stale cached results for the new code.
"""

import numpy as np
import torch
from pytest import approx

from raystereo import simulator
from raystereo.data import sources
from raystereo.data.layouts import open_dataset
from raystereo.data.reader.images import write_image
from raystereo.data.sampler import BatchSampler
from raystereo.evaluation import metrics
from raystereo.evaluation.metrics import compute_slice_errors
from raystereo.model import hardware, network
from raystereo.model.pair import Pair
from raystereo.scene import POLARIZED, UNPOLARIZED, Scene, Views
from raystereo.simulator.scenes import render_glass_scene, render_opaque_scene
from raystereo.simulator.settings import RigSettings
from raystereo.training import loop
from raystereo.training.settings import TrainingSettings
from tests.support.models import build_small_model


def compute_fingerprint(*arrays):
    """Return statistics that depend on the order of the values but tolerate rounding differences between CPUs."""
    values = np.concatenate([np.asarray(array, float).ravel() for array in arrays])
    return [float(values.mean()), float(values @ np.linspace(0, 2, len(values)) / len(values)), float(values.std())]


def build_random_scene(seed):
    """Return a scene of random noise, which does not depend on the simulator."""
    rng = np.random.RandomState(seed)
    left, right, twin = rng.uniform(0.1, 1, (3, 32, 64, 3)).astype(np.float32)
    views = {POLARIZED: Views(left, right), UNPOLARIZED: Views(twin, right)}
    return Scene("", views, rng.uniform(1, 20, (32, 64)).astype(np.float32), rng.rand(32, 64) < 0.3)


def test_simulator_output_matches_revision():
    glass = [render_glass_scene(RigSettings(size="96x64"), 0, index) for index in range(12)]
    opaque = [render_opaque_scene("96x64", 0, index) for index in range(12)]
    actual = [
        *compute_fingerprint(*(scene.views[POLARIZED].left - scene.views[UNPOLARIZED].left for scene in glass)),
        *compute_fingerprint(*(scene.views[UNPOLARIZED].right for scene in glass + opaque)),
        *compute_fingerprint(*(np.nan_to_num(scene.disparity) for scene in glass + opaque)),
    ]
    expected = [0.00627502, 0.00710792, 0.0322853, 0.228032, 0.240114, 0.200041, 6.48528, 6.20071, 5.09018]
    assert (simulator.REVISION, actual) == (2, approx(expected, rel=5e-4))


def test_reader_output_matches_revision(tmp_path):
    rng = np.random.RandomState(0)
    for role in ("left_parallel", "right_cross", "left_cross", "right_parallel", "glass_mask"):
        write_image(tmp_path / f"a_{role}.png", rng.randint(0, 256, (32, 64), np.uint8))
    write_image(tmp_path / "a_disparity.pfm", rng.uniform(1, 9, (32, 64)).astype(np.float32))
    (scene,) = sources.build_dataset_block(open_dataset(tmp_path)).iterate_scenes()
    actual = compute_fingerprint(*scene.views[POLARIZED][:2], *scene.views[UNPOLARIZED][:2]) + compute_fingerprint(
        scene.disparity, scene.glass
    )
    expected = [0.620951, 0.62812, 0.601491, 2.76692, 1.61829, 2.84347]
    assert (sources.REVISION, actual) == (3, approx(expected, rel=1e-4))


def test_network_output_matches_revision():
    pair, actual = Pair.stack([build_random_scene(0).views[POLARIZED]]), []
    for mode in ("input", "refinement", "aligned", "volume"):
        with torch.no_grad():
            model = build_small_model(mode, width=48, weight_noise=0.03)
            actual += [
                compute_fingerprint(output)[2]
                for output in (*model.compute_outputs(pair, 22)[1:], *model.net(pair, 22).surface)
            ]
    expected = [
        9.38686,
        0.0130848,
        0.0147012,
        9.37959,
        0.177255,
        0.0655452,
        10.8872,
        0.0152629,
        0.0216986,
        8.51088,
        0.183477,
        0.0713007,
        10.8872,
        0.0168753,
        0.0220976,
        8.68564,
        0.178064,
        0.0782674,
        10.7492,
        0.0145787,
        0.0106437,
        10.5286,
        0.140557,
        0.0889396,
    ]
    assert (network.REVISION, actual) == (1, approx(expected, rel=2e-3))


def test_trainer_output_matches_revision(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda device: False)
    scenes = [build_random_scene(seed) for seed in range(4)]
    sampler = BatchSampler(scenes, scenes, 0.25, 4, (64, 32), 22, 0)
    task = loop.TrainingTask(TrainingSettings(steps=4, validations=4), sampler, scenes[:1], POLARIZED, 0.5)
    state = loop.fit(build_small_model("aligned"), task, loop.WorkerContext(torch.device("cpu")), tmp_path / "resume")
    expected = [10.7449, 10.5259, 10.2989, 9.67865]
    assert (loop.REVISION, [loss for _, loss in state.losses]) == (3, approx(expected, rel=3e-3))


def test_metrics_output_matches_revision():
    scene, prediction = build_random_scene(0), build_random_scene(1).disparity
    row = metrics.score_scene(scene, prediction, prediction / 20)
    actual = [*(row[name] for name in metrics.METRICS), *compute_slice_errors(scene, prediction).values()]
    expected = [
        *[6.31938, 89.6272, 80.2269, 72.2853, 0.556982],
        *[6.41492, 90.4962, 80.7827, 71.6981, 0.559565],
        *[6.38614, 90.2344, 80.6152, 71.875, 0.558787],
        *[0.460292, 0.448637, 0.25, 0.25, 0.30127],
        *[6.73403, 6.04911, 6.30401],
    ]
    assert (metrics.REVISION, actual) == (2, approx(expected, rel=1e-4))
