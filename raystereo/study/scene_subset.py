"""A reference to a subset of the stored scenes, small enough to serialize with a job."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from raystereo.data.shards import ShardedScenes
from raystereo.storage.cache import download_to_cache
from raystereo.storage.files import hash_json
from raystereo.study.store import Store

SHARD_FILE = "scenes.arrow"


@dataclass(frozen=True)
class SceneSubset:
    shards: dict[int, str]  # shard index -> job key, for each shard that contains one of `indices`
    indices: Sequence[int]

    @cached_property
    def content_hash(self) -> str:
        return hash_json([self.shards, list(self.indices)])

    def open(self, store: Store) -> ShardedScenes:
        paths = download_to_cache({index: store.get_path(key, SHARD_FILE) for index, key in self.shards.items()})
        return ShardedScenes(paths, self.indices)  # keeps `paths` alive, and so the files in the cache
