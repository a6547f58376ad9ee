"""The outputs of a frozen matcher, stored once per shard and light for all the trials that share that matcher.

The trial that first needs them runs their jobs, on its own device. Concurrent trials go through the jobs in
different orders, so they divide the work without a lock.
"""

import errno
import hashlib
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from raystereo.data.augmentation import resize_scene
from raystereo.data.shards import SCENES_PER_SHARD, ShardedScenes, count_scenes
from raystereo.errors import DataError
from raystereo.model import network
from raystereo.model.batching import get_batch_pixels, split_into_batches
from raystereo.model.hardware import use_mixed_precision
from raystereo.model.model import Model
from raystereo.model.network import MATCH_STRIDES, StereoNet, normalize_and_pad
from raystereo.model.pair import Pair
from raystereo.scene import SIZE_MULTIPLE, Array, Scene, Views
from raystereo.storage.cache import download_to_cache, get_max_cache_bytes
from raystereo.storage.files import atomic_write, get_free_bytes, hash_json
from raystereo.study.scene_subset import SceneSubset
from raystereo.study.store import Store

logger = logging.getLogger(__name__)

_MATCHES_FILE = "matches.safetensors"
_RESERVED_BYTES = 1e9  # of the disk, for checkpoints and results


def _compute_matches(model: Model, batch: Sequence[Views]) -> list[tuple[Array, ...]]:
    """Return `Scene.matches` for each of `batch`. Only the disparity needs float32."""
    assert isinstance(model.net, StereoNet)
    pair = normalize_and_pad(Pair.stack(batch, model.device))
    with torch.no_grad(), use_mixed_precision(model.device):
        match, _ = model.net.match_views(pair, model.card.max_disparity, network.count_levels(model.card.width))
    features = match.confidence_logit, match.probability, match.half, match.quarter
    tensors = (match.see_through, *(tensor.half() for tensor in features))
    return list(zip(*(tensor.permute(0, 2, 3, 1).contiguous().cpu().numpy() for tensor in tensors), strict=True))


@dataclass(frozen=True)
class MatchJob:
    """Runs the matcher whose weights have `matcher_hash` on the scenes of one shard, resized to `width`."""

    matcher_hash: str
    shard_key: str
    light: str
    width: int
    max_disparity: int

    def build_spec(self) -> dict[str, Any]:
        return {
            "matcher": self.matcher_hash,
            "shard": self.shard_key,
            "light": self.light,
            "width": self.width,
            "max_disparity": self.max_disparity,
            "revisions": {"network": network.REVISION},
        }

    @cached_property
    def key(self) -> str:
        return f"matches/{hash_json(self.build_spec())}"

    def run(self, store: Store, model: Model, shard_path: Path) -> None:
        scenes = ShardedScenes({0: shard_path}, range(count_scenes(shard_path)))
        matches: list[tuple[Array, ...]] = []
        resized_views = (resize_scene(scene, self.light, self.width).views for scene in scenes)
        for _, group in groupby(resized_views, lambda views: views.left.shape[:2]):
            for batch in split_into_batches(group, Views.count_pixels, get_batch_pixels(model.device)):
                matches += _compute_matches(model, batch)
        arrays = {f"{row}.{index}": array for row, match in enumerate(matches) for index, array in enumerate(match)}
        with atomic_write(store.get_path(self.key, _MATCHES_FILE)) as temporary_path:
            temporary_path.write_bytes(safetensors.numpy.save(arrays))
        store.write_manifest(self.key, [_MATCHES_FILE], {"made_from": self.build_spec()})


def _read_match(path: Path, row: int) -> tuple[Array, ...]:
    try:
        with safe_open(path, "numpy") as file:
            return tuple(file.get_tensor(f"{row}.{index}") for index in range(len(MATCH_STRIDES)))
    except SafetensorError as error:
        raise DataError(f"{path} is damaged ({error}). Delete its directory to regenerate it.") from error


class _MatchedScenes(ShardedScenes):
    """Scenes with their `matches`. `match_paths` is keyed by shard index and light."""

    def __init__(self, scenes: ShardedScenes, match_paths: dict[tuple[int, str], Path]) -> None:
        super().__init__(scenes.shards, scenes.indices)
        self._match_paths, self._lights = match_paths, {light for _, light in match_paths}

    def read_scene(self, index: int) -> Scene:
        shard_index, row = divmod(self.indices[index], SCENES_PER_SHARD)
        matches = {light: _read_match(self._match_paths[shard_index, light], row) for light in self._lights}
        return replace(super().read_scene(index), matches=matches)


class MatcherCache:
    """Adds the outputs of `model`'s matcher to scenes. It must be created once `model` has its initial weights."""

    def __init__(self, store: Store, model: Model) -> None:
        self._store, self._model, self._used_bytes = store, model, 0.0
        digest = hashlib.sha256()
        for name, tensor in model.net.matcher.state_dict().items():
            digest.update(name.encode() + tensor.cpu().numpy().tobytes())
        self._matcher_hash = digest.hexdigest()

    def _estimate_job_bytes(self, scene: Scene) -> float:
        card, (height, width) = self._model.card, scene.disparity.shape
        rows, columns = np.ceil(np.array([height / width, 1]) * card.width / SIZE_MULTIPLE) * SIZE_MULTIPLE
        return SCENES_PER_SHARD * rows * columns * (6.125 + 0.75 * card.settings.width)

    def open_scenes(self, subset: SceneSubset, lights: Collection[str]) -> ShardedScenes:
        """Return the scenes of `subset` with their matches under `lights`, or without them if there is no room."""
        return self._add_matches(subset, subset.open(self._store), lights)

    def _add_matches(self, subset: SceneSubset, scenes: ShardedScenes, lights: Collection[str]) -> ShardedScenes:
        store, card = self._store, self._model.card
        jobs = {
            (index, light): MatchJob(self._matcher_hash, shard_key, light, card.width, card.max_disparity)
            for index, shard_key in subset.shards.items()
            for light in lights
        }
        manifests, job_bytes = (
            store.read_manifests(job.key for job in jobs.values()),
            self._estimate_job_bytes(scenes[0]),
        )
        pending = [name for name, job in jobs.items() if job.key not in manifests]
        self._used_bytes += len(jobs) * job_bytes
        try:
            has_room = not pending or len(pending) * job_bytes < get_free_bytes(store.root) - _RESERVED_BYTES
            if self._used_bytes > get_max_cache_bytes() or not has_room:
                raise OSError(errno.ENOSPC, "over the free disk space or RAYSTEREO_CACHE_GB")
            for position in np.random.default_rng().permutation(len(pending)):
                job = jobs[pending[position]]
                if store.read_manifest(job.key) is None:
                    job.run(store, self._model, scenes.shards[pending[position][0]])
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            logger.warning("The matcher runs in every step, because its outputs do not fit: %s", error.strerror)
            return scenes
        paths = download_to_cache({name: store.get_path(job.key, _MATCHES_FILE) for name, job in jobs.items()})
        return _MatchedScenes(scenes, paths)

    def open_scenes_for_scoring(self, subset: SceneSubset, lights: Collection[str]) -> ShardedScenes:
        """Scoring matches a scene at its own size, so it can use the stored outputs only at the training width."""
        scenes = subset.open(self._store)
        is_usable = all(scene.disparity.shape[1] == self._model.card.width for scene in scenes)
        return self._add_matches(subset, scenes, set(lights) & scenes[0].views.keys()) if is_usable else scenes
