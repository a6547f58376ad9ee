from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from raystereo.data.augmentation import augment_glass_scene, augment_opaque_scene
from raystereo.data.sampler import BatchSampler
from raystereo.scene import POLARIZED, UNPOLARIZED, Scene, Views


def make_flat_scene(disparity, size=(32, 64)):
    """Return a scene whose constant `disparity` serves as its identifier. I∥ is twice I⊥."""
    texture = np.random.default_rng(0).uniform(0.2, 0.4, (*size, 3)).astype(np.float32)
    views = {POLARIZED: Views(2 * texture, texture), UNPOLARIZED: Views(texture, texture)}
    return Scene("", views, np.full(size, disparity, np.float32), np.ones(size, bool))


SAMPLER = BatchSampler(
    [make_flat_scene(index) for index in range(1, 13)], [make_flat_scene(20)], 0.0, 4, (64, 32), 22, seed=0
)


def sample_scene_ids(sampler, steps, light=POLARIZED, **worker_options):
    return [
        round(sample.disparity[0, 0])
        for step in steps
        for sample in sampler.sample_batch(step, light, **worker_options)
    ]


def test_sampler_partitions_each_shuffled_epoch_across_workers():
    single_worker = sample_scene_ids(SAMPLER, range(3))
    first, second = (sample_scene_ids(SAMPLER, range(3), rank=rank, world_size=2) for rank in (0, 1))
    assert sorted(single_worker) == list(range(1, 13))
    assert (first, second) == (single_worker[::2], single_worker[1::2])
    assert (
        sample_scene_ids(SAMPLER, range(3, 6)) != single_worker != sample_scene_ids(replace(SAMPLER, seed=1), range(3))
    )


def test_sampler_order_is_independent_of_light():
    assert sample_scene_ids(SAMPLER, range(6)) == sample_scene_ids(SAMPLER, range(6), UNPOLARIZED)


def test_sampler_replays_opaque_fraction_with_empty_glass_mask():
    sampler = replace(SAMPLER, opaque_fraction=0.25)
    scene_ids = sample_scene_ids(sampler, range(4))
    # Magnification raises the opaque scene's disparity, up to the sampler's maximum.
    assert sorted(scene_ids) == [*range(1, 13), *[approx(21, abs=1)] * 4]
    assert sampler.count_glass_epochs(4) == 1
    assert [sample.glass.max() for sample in sampler.sample_batch(0, POLARIZED)] == [1, 1, 1, 0]


@pytest.mark.parametrize("size", [(32, 64), (70, 150), (20, 33)])
def test_augmentation_preserves_parallel_to_cross_ratio(size):
    for seed in range(20):
        sample = augment_glass_scene(make_flat_scene(10, size), POLARIZED, (64, 32), np.random.default_rng(seed))
        assert sample.views.left.shape == (32, 64, 3)
        assert np.allclose(sample.views.left, 2 * sample.views.right, rtol=1e-5)
        assert np.nanmax(sample.disparity) == approx(10 * 64 / size[1])


def test_augmentation_pads_labels_with_nan():
    sample = augment_opaque_scene(make_flat_scene(5, (20, 40)), UNPOLARIZED, (64, 32), 22, np.random.default_rng(0))
    assert sample.views.left.shape == (32, 64, 3)
    assert np.isfinite(sample.disparity).sum() == 20 * 40


def test_augmentation_rescales_large_disparities_to_max_disparity():
    for seed in range(10):
        sample = augment_opaque_scene(
            make_flat_scene(250, (400, 900)), UNPOLARIZED, (64, 32), 22, np.random.default_rng(seed)
        )
        assert 17 < np.nanmax(sample.disparity) <= 22.2
