"""A stateless batch sampler: each batch is a function of the seed and the step only.

A resumed run therefore sees the same batches as an uninterrupted one, all injection modes see the same scenes in
the same order, and any number of workers partition the same global batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from raystereo.data.augmentation import Sample, augment_for_frozen_matcher, augment_glass_scene, augment_opaque_scene
from raystereo.data.shards import ShardedScenes
from raystereo.scene import UNPOLARIZED, Array, Scene, Views

# Identifiers of independent random streams. They are part of the RNG seeds.
_GLASS_ORDER_STREAM, _OPAQUE_ORDER_STREAM, _AUGMENTATION_STREAM = range(3)


@lru_cache(maxsize=8)
def _get_permutation(count: int, seed: int, stream: int, epoch: int) -> Array:
    return np.random.default_rng([seed, stream, epoch]).permutation(count)


@dataclass(frozen=True)
class BatchSampler:
    """Interleaves glass and opaque scenes. A `sample_index` counts samples over all steps and workers."""

    glass: Sequence[Scene]
    opaque: Sequence[Scene]
    opaque_fraction: float  # 1 in Stage 1; the replay fraction in Stage 2
    batch_size: int  # global, over all workers
    crop: tuple[int, int]  # (width, height)
    max_disparity: int
    seed: int
    dual: bool = False  # samples have the four views of a dual rig
    has_frozen_matcher: bool = False  # limits augmentation, whether or not the scenes have `matches`

    def sample_batch(self, step: int, light: str, rank: int = 0, world_size: int = 1) -> list[Sample]:
        """Return worker `rank`'s part of the batch of `step`, and prefetch its scenes for the next step."""
        sample_indices = range(step * self.batch_size + rank, (step + 1) * self.batch_size, world_size)
        samples = [self._build_sample(sample_index, light) for sample_index in sample_indices]
        for sample_index in sample_indices:
            self._prefetch_sample(sample_index + self.batch_size, light)
        return samples

    def count_glass_epochs(self, steps: int) -> float:
        sample_count = steps * self.batch_size
        return (sample_count - int(sample_count * self.opaque_fraction)) / len(self.glass)

    def _is_glass(self, sample_index: int) -> bool:
        return int((sample_index + 1) * self.opaque_fraction) == int(sample_index * self.opaque_fraction)

    def _select_scene(self, sample_index: int) -> tuple[Sequence[Scene], int]:
        """Return `glass` or `opaque`, and the index of the sample's scene in it."""
        opaque_count = int(sample_index * self.opaque_fraction)
        if self._is_glass(sample_index):
            scenes, stream, draw_count = self.glass, _GLASS_ORDER_STREAM, sample_index - opaque_count
        else:
            scenes, stream, draw_count = self.opaque, _OPAQUE_ORDER_STREAM, opaque_count
        epoch, offset = divmod(draw_count, len(scenes))
        return scenes, int(_get_permutation(len(scenes), self.seed, stream, epoch)[offset])

    def _prefetch_sample(self, sample_index: int, light: str) -> None:
        scenes, index = self._select_scene(sample_index)
        if isinstance(scenes, ShardedScenes):
            scenes.prefetch_scene(index, light if self._is_glass(sample_index) else UNPOLARIZED)

    def _build_sample(self, sample_index: int, light: str) -> Sample:
        rng = np.random.default_rng([self.seed, _AUGMENTATION_STREAM, sample_index])
        scenes, index = self._select_scene(sample_index)
        if self._is_glass(sample_index):
            augment = augment_for_frozen_matcher if self.has_frozen_matcher else augment_glass_scene
            sample = augment(scenes[index], light, self.crop, rng)
            return sample if self.dual else sample._replace(views=Views(*sample.views[:2]))
        if self.has_frozen_matcher:
            sample = augment_for_frozen_matcher(scenes[index], UNPOLARIZED, self.crop, rng)
        else:
            sample = augment_opaque_scene(scenes[index], UNPOLARIZED, self.crop, self.max_disparity, rng)
        views = Views(*sample.views[:2] * (2 if self.dual else 1))
        return sample._replace(views=views, glass=np.zeros_like(sample.glass))
