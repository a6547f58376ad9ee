import os

import numpy as np
import pytest

from raystereo.data import shards
from raystereo.data.sampler import BatchSampler
from raystereo.data.sources import SimulatedBlock
from raystereo.errors import DataError
from raystereo.scene import POLARIZED, UNPOLARIZED
from raystereo.simulator.scenes import render_glass_scene, render_opaque_scene
from raystereo.simulator.settings import RigSettings

DUAL_RIG = RigSettings(kind="dual", size="48x32", colour=False)


def test_shard_round_trips_mixed_scenes_zero_copy(tmp_path):
    scenes = [render_glass_scene(DUAL_RIG, 0, 0), render_opaque_scene("64x40", 0, 1)]
    shards.write_shard(tmp_path / "a", scenes)
    for row, scene in enumerate(scenes):
        loaded = shards.read_scene(tmp_path / "a", row)
        assert loaded.name == scene.name and loaded.views.keys() == scene.views.keys()
        for label in ("disparity", "glass", "see_through", "occluded", "kind", "incidence"):
            assert np.array_equal(getattr(loaded, label), getattr(scene, label))
        for light, views in scene.views.items():
            for original, stored in zip(views, loaded.views[light], strict=True):
                assert stored is None if original is None else np.array_equal(stored, original.astype(np.float16))
        assert not loaded.disparity.flags.owndata and not loaded.disparity.flags.writeable


def test_sampler_prefetches_scenes_of_next_step(tmp_path, monkeypatch):
    shards.write_shard(tmp_path / "a", [render_opaque_scene("32x32", 0, index) for index in range(2)])
    scenes, prefetched = shards.ShardedScenes({0: tmp_path / "a"}, [0, 1]), []
    monkeypatch.setattr(
        os, "posix_fadvise", lambda fd, offset, *_: prefetched.append(os.pread(fd, 4096, offset)), raising=False
    )
    monkeypatch.setattr(os, "POSIX_FADV_WILLNEED", 3, raising=False)
    BatchSampler([], scenes, 1.0, 1, (32, 32), 16, seed=0).sample_batch(0, UNPOLARIZED)
    next_scene = scenes[int(np.random.default_rng([0, 1, 0]).permutation(2)[1])]
    arrays = next_scene.disparity, *next_scene.views[UNPOLARIZED][:2]
    assert [content[:1024] for content in prefetched] == [array.tobytes()[:1024] for array in arrays]


def test_simulated_scene_is_independent_of_its_block(tmp_path):
    for name, indices in (("a", range(4)), ("b", range(3, 5))):
        shards.write_shard(tmp_path / name, SimulatedBlock(DUAL_RIG, DUAL_RIG.size, "0", indices).iterate_scenes())
    first, second = shards.read_scene(tmp_path / "a", 3), shards.read_scene(tmp_path / "b", 0)
    assert np.array_equal(first.views[POLARIZED].left, second.views[POLARIZED].left)


def test_read_scene_rejects_newer_or_truncated_shard(tmp_path, monkeypatch):
    shards.write_shard(tmp_path / "a", [render_opaque_scene("32x32", 0, 0)])
    (tmp_path / "b").write_bytes((tmp_path / "a").read_bytes()[:-20])
    with pytest.raises(DataError, match="damaged"):
        shards.read_scene(tmp_path / "b", 0)
    monkeypatch.setattr(shards, "FORMAT_VERSION", 0)
    with pytest.raises(DataError, match="format version 1"):
        shards.read_scene(tmp_path / "a", 0)
