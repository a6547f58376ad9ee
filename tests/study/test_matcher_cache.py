"""Trials with `stage2.matcher_rate=0`, which share the stored outputs of their matcher."""

import errno
import json
import shutil

import numpy as np
import pytest
import torch
from pytest import approx

import raystereo
from raystereo import plan_study
from raystereo.data.augmentation import augment_for_frozen_matcher
from raystereo.errors import SettingsError
from raystereo.model import hardware
from raystereo.model.network import StereoNet
from raystereo.model.pair import Pair
from raystereo.scene import POLARIZED, Scene, Views
from raystereo.study import matcher_cache
from tests.support.models import build_small_model
from tests.support.studies import TINY, copy_study, get_manifest_mtimes

FROZEN = [*TINY, "stage2.matcher_rate=0", "space.scenes=3"]
ONE_TRIAL = [*FROZEN, "space.light=polarized", "space.injection=log_ratio"]


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda device: False)


@pytest.fixture
def directory(study, tmp_path):
    return copy_study(study, tmp_path, "trials")


def get_match_mtimes(directory):
    return {key: mtime for key, mtime in get_manifest_mtimes(directory).items() if key.startswith("matches/")}


def get_scores(row):
    return [row[name] for name in ("validation_epe", "all_epe", "glass_epe", "twin_glass_epe", "ordinary_epe")]


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_other_modes_and_controls_never_run_the_matcher_again(directory, monkeypatch):
    raystereo.train("smoke", [*FROZEN, "space.injection=log_ratio"], directory)
    mtimes, batch_sizes, match_views = get_match_mtimes(directory), [], StereoNet.match_views

    def record_match(net, pair, *arguments):
        batch_sizes.append(len(pair.left))
        return match_views(net, pair, *arguments)

    monkeypatch.setattr(StereoNet, "match_views", record_match)
    rows = raystereo.train("smoke", [*FROZEN, "space.injection=[aligned,implicit]"], directory)
    assert [row["status"] for row in rows] == ["done"] * 4 and get_match_mtimes(directory) == mtimes
    assert set(batch_sizes) == {1}  # only the example images
    assert "The matcher was frozen" in " ".join(json.loads((directory / "answer.json").read_text())["limitations"])


@pytest.mark.parametrize("cause", ["limit", "free space", "failed write"])
def test_trial_without_room_gets_the_same_scores(directory, tmp_path, monkeypatch, cause):
    uncached_directory = shutil.copytree(directory, tmp_path / "uncached")
    (expected,) = raystereo.train("smoke", ONE_TRIAL, directory)
    if cause == "limit":
        monkeypatch.setenv("RAYSTEREO_CACHE_GB", "0")
    else:
        replacements = {
            "free space": ("get_free_bytes", lambda root: 0),
            "failed write": ("atomic_write", raise_disk_full),
        }
        monkeypatch.setattr(matcher_cache, *replacements[cause])
    (actual,) = raystereo.train("smoke", ONE_TRIAL, uncached_directory)
    assert get_match_mtimes(directory) and not get_match_mtimes(uncached_directory)
    assert get_scores(actual) == approx(get_scores(expected), rel=0.01)


@pytest.mark.parametrize("override", ["stage1.steps=5", "stage2.crop=32x32", "rig.lamp_strength=1"])
def test_changed_input_reuses_no_stored_output_of_glass_scenes(directory, override):
    def list_polarized_jobs():
        specs = {path: json.loads(path.read_text())["made_from"] for path in directory.glob("matches/*/manifest.json")}
        return [path for path, spec in specs.items() if spec["light"] == POLARIZED]

    raystereo.train("smoke", ONE_TRIAL, directory)
    job_count = len(list_polarized_jobs())
    (row,) = raystereo.train("smoke", [*ONE_TRIAL, override], directory)
    # At another width, only the training scenes can use stored outputs.
    assert row["status"] == "done" and len(list_polarized_jobs()) - job_count == (
        1 if "crop" in override else job_count
    )


def test_modes_inside_the_matcher_store_nothing_and_get_the_same_augmentation(directory):
    overrides = [*FROZEN, "space.light=polarized", "space.injection=[input,volume]"]
    assert [row["status"] for row in raystereo.train("smoke", overrides, directory)] == ["done"] * 2
    assert not get_match_mtimes(directory)
    assert all(job.has_frozen_matcher for job in plan_study("smoke", overrides, directory).trials)


@pytest.mark.parametrize("size", [(32, 64), (100, 64), (20, 64)])
def test_cropped_match_stays_aligned_with_the_labels(size):
    def build_row_indices(height, stride):
        return np.broadcast_to(np.arange(0.0, height, stride)[:, None, None], (height // stride, 64 // stride, 1))

    rows, padded_height = build_row_indices(size[0], 1).astype(np.float32), -(-size[0] // 32) * 32
    match = tuple(build_row_indices(padded_height, stride) for stride in (1, 1, 4, 2, 4))
    scene = Scene("", {POLARIZED: Views(rows, rows)}, rows[..., 0], matches={POLARIZED: match})
    samples = [
        augment_for_frozen_matcher(scene, POLARIZED, (64, 32), np.random.default_rng(seed)) for seed in range(30)
    ]
    for sample in samples:
        for array, stride in zip(sample.match, (1, 1, 4, 2, 4), strict=True):
            expected = sample.disparity[0, 0] + np.arange(0, 32, stride)
            assert array[:, 0, 0].tolist() == expected.tolist()
    assert (len({sample.disparity[0, 0] for sample in samples}) > 1) == (size[0] > 32)
    assert len({sample.mirror for sample in samples}) == 4


def test_mirrored_refiner_returns_maps_in_the_original_orientation():
    net, pair = build_small_model("aligned", weight_noise=0.03).net, Pair(*torch.rand(2, 4, 3, 30, 50))
    seen = []
    del net.refiner
    net.refiner = lambda half, quarter, disparity, *others: seen.append(disparity) or [disparity] * 3
    output = net(pair, 16, mirror=torch.tensor([[False, False], [True, False], [False, True], [True, True]]))
    assert torch.equal(output.surface.disparity, output.see_through)
    assert torch.equal(seen[0][2].flip(2)[..., :30, :50], output.see_through[2])


def test_seeds_draw_nested_subsets_from_the_scene_pool(tmp_path):
    overrides = ["stage2.scene_pool=420", "space.scenes=[70,420]", "space.seed=[0,1]", "space.light=polarized"]
    plan = plan_study("smoke", overrides, tmp_path)
    subsets = {(job.seed, job.trial_key.scenes): job.glass for job in plan.trials}
    assert subsets[0, 420].shards == subsets[1, 420].shards
    assert sorted(subsets[1, 420].indices) == list(range(420))
    assert subsets[1, 420].indices[:70] == subsets[1, 70].indices != subsets[0, 70].indices
    with pytest.raises(SettingsError, match=r"has 421, but stage2\.scene_pool is 420"):
        plan_study("smoke", [*overrides, "space.scenes=421"], tmp_path)
