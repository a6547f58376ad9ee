"""Data sources: a stage's simulated or dataset scenes, split into training, validation and test subsets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from raystereo.data.dataset import Dataset
from raystereo.data.reader import roles
from raystereo.data.shards import SCENES_PER_SHARD
from raystereo.data.sources import Block, SimulatedBlock, build_dataset_block
from raystereo.data.splits import group_by_capture, hold_out_groups, subsample_evenly
from raystereo.data_check.overlap import find_overlaps_across_captures
from raystereo.errors import SettingsError, require
from raystereo.scene import LIGHTS, UNPOLARIZED, UNPOLARIZED_RIG, Rig
from raystereo.simulator.settings import RigSettings
from raystereo.storage.files import hash_json
from raystereo.study.jobs import CheckJob, ShardJob
from raystereo.study.scene_subset import SceneSubset
from raystereo.study.settings import Stage2Settings, StageSettings

# The rig settings that change the images of a simulated scene, but not its ground truth.
APPEARANCE_SETTINGS = (
    *("kind", "colour", "polarization", "extinction_ratio", "analyzer_error_deg", "daylight_polarization"),
    *("lamp_width_m", "lamp_offset_m", "lamp_strength", "twin_light_gain", "dust", "projector_probability"),
    *("exposure", "full_well_e", "read_noise_e", "bit_depth", "light_level", "black_level", "jpeg_probability"),
    *("gain_mismatch", "colour_mismatch", "vignetting", "vignetting_mismatch", "blur_px", "defocus_px"),
    *("row_offset_px", "roll_deg"),
)
# These change which scenes are drawn, but not the distribution of their disparities.
_MATERIAL_SETTINGS = ("glossy_probability", "metal_probability", "border_probability")
_MAX_HELD_OUT_FRACTION = 0.2  # of a dataset, for each of the validation and test splits
_SPLIT_COUNT = 3
_OVERLAP_HINT = (
    " So do scenes whose left views overlap, as the frames of a video do. Record more captures or, if the scenes are "
    'independent, set "capture": "scene" in rig.json.'
)


class DataSource(ABC):
    """Selects scene subsets. `jobs` accumulates the shard jobs that they need, keyed by (stream, shard index)."""

    def __init__(self, rig: Rig, lights: tuple[str, ...], description: str) -> None:
        self.rig, self.lights, self.description = rig, lights, description
        self.jobs: dict[tuple[str, int], ShardJob] = {}

    @abstractmethod
    def select_training(self, count: int, seed: int) -> SceneSubset:
        """Select `count` training scenes. For one `seed`, a smaller subset is a prefix of every larger one."""

    @abstractmethod
    def get_held_out(self) -> tuple[SceneSubset, SceneSubset]:
        """Return the validation and test subsets, which do not depend on the seed."""

    @abstractmethod
    def hash_scale(self) -> str:
        """Return a hash that is equal for two sources only if their disparities have the same distribution."""

    @abstractmethod
    def hash_test_geometry(self) -> str:
        """Return a hash that is equal for two sources only if their test scenes have the same ground truth."""

    def get_label_rig(self) -> Rig:
        """Return `rig`, with a focal length only if it is known to be in the pixels of the disparity labels."""
        return self.rig

    def _build_subset(self, stream: str, indices: Sequence[int], build_block: Callable[[range], Block]) -> SceneSubset:
        shard_indices = sorted({index // SCENES_PER_SHARD for index in indices})
        for shard_index in shard_indices:
            if (stream, shard_index) not in self.jobs:
                scene_range = range(shard_index * SCENES_PER_SHARD, (shard_index + 1) * SCENES_PER_SHARD)
                self.jobs[stream, shard_index] = ShardJob(build_block(scene_range))
        return SceneSubset({shard_index: self.jobs[stream, shard_index].key for shard_index in shard_indices}, indices)


class SimulatedSource(DataSource):
    """Each seed has a separate scene stream, so the training data varies with the seed even at the largest count.

    With a `pool_size`, each seed instead takes the shards of one stream in its own order.
    """

    def __init__(self, stage: StageSettings, size: str, rig: RigSettings | None, pool_size: int | None = None) -> None:
        super().__init__(
            rig.as_rig() if rig else Rig(UNPOLARIZED_RIG), LIGHTS if rig else (UNPOLARIZED,), f"simulated, {size}"
        )
        self._stage, self._size, self._rig_settings, self._pool_size = stage, size, rig, pool_size

    def _select_scenes(self, stream: str, indices: Sequence[int]) -> SceneSubset:
        return self._build_subset(stream, indices, partial(SimulatedBlock, self._rig_settings, self._size, stream))

    def select_training(self, count: int, seed: int) -> SceneSubset:
        if self._pool_size is None:
            return self._select_scenes(str(seed), range(count))
        require(count <= self._pool_size, f"space.scenes has {count}, but stage2.scene_pool is {self._pool_size}")
        # Scenes are independent, so taking whole shards is as random as taking single scenes, and renders fewer.
        starts = np.random.default_rng(seed).permutation(range(0, self._pool_size, SCENES_PER_SHARD)).tolist()
        indices = [index for start in starts for index in range(start, min(start + SCENES_PER_SHARD, self._pool_size))]
        return self._select_scenes("pool", indices[:count])

    def get_held_out(self) -> tuple[SceneSubset, SceneSubset]:
        validation = self._select_scenes("validation", range(self._stage.validation_scenes))
        return validation, self._select_scenes("test", range(self._stage.test_scenes))

    def _hash_rig(self, ignored_names: Collection[str]) -> str:
        rig = asdict(self._rig_settings) if self._rig_settings else {}
        return hash_json([self._size, {name: value for name, value in rig.items() if name not in ignored_names}])

    def hash_scale(self) -> str:
        return self._hash_rig((*APPEARANCE_SETTINGS, *_MATERIAL_SETTINGS))

    def hash_test_geometry(self) -> str:
        return hash_json([self._hash_rig(APPEARANCE_SETTINGS), self._stage.test_scenes])


class DatasetSource(DataSource):
    """A dataset, split so that all scenes of a capture are in the same split.

    The splits are lists of indices into `dataset.entries`. `config_key` names the dataset in error messages.
    """

    def __init__(self, stage: StageSettings, config_key: str, dataset: Dataset, min_training_count: int = 1) -> None:
        exclusion_note = (
            f", excluding {dataset.withheld_count} test pairs without labels" if dataset.withheld_count else ""
        )
        super().__init__(dataset.rig, dataset.lights, f"{dataset.source}{exclusion_note}")
        self.dataset, self._config_key = dataset, config_key
        entries = dataset.entries
        max_held_out = max(int(_MAX_HELD_OUT_FRACTION * len(entries)), 1)
        held_out_counts = min(stage.validation_scenes, max_held_out), min(stage.test_scenes, max_held_out)
        # Check the scene count before hashing, which reads every file.
        if len({entry.capture for entry in entries}) == len(entries):
            self._require_training_count(len(entries) - sum(held_out_counts), min_training_count)
        self._full_block = build_dataset_block(dataset)
        self._left_digests = [files[roles.get_left_role(files)] for files in self._full_block.digests]

        self._content_hash = hash_json(self._full_block.build_spec())
        overlapping_pairs = find_overlaps_across_captures(entries, self._content_hash)
        captures = group_by_capture([entry.capture for entry in entries], self._left_digests, overlapping_pairs)
        require(
            len(captures) >= _SPLIT_COUNT,
            f"{config_key} ({self.description}) has {len(entries)} scenes from only {len(captures)} capture(s), "
            "and training, validation and test each need one. Scenes with the same left view count as one capture."
            + (_OVERLAP_HINT if overlapping_pairs else ""),
        )
        validation, captures = hold_out_groups(captures, held_out_counts[0], max_held_out, min_remaining_groups=2)
        test, self._training_captures = hold_out_groups(
            captures, held_out_counts[1], max_held_out, min_remaining_groups=1
        )
        # Captures are identified by left view digest, so another dataset with the same files can exclude them.
        self.held_out_captures = {self._left_digests[index] for index in validation + test}
        self.validation_indices = subsample_evenly(validation, stage.validation_scenes)
        self.test_indices = subsample_evenly(test, stage.test_scenes)
        self.training_indices = sorted(index for capture in self._training_captures for index in capture)
        self._require_training_count(len(self.training_indices), min_training_count)

    def _require_training_count(self, available_count: int, min_training_count: int) -> None:
        require(
            available_count >= min_training_count,
            f"{self._config_key} ({self.description}) has {len(self.dataset.entries)} scenes, of which "
            f"{max(available_count, 0)} are left for training after validation and test, "
            f"and the study needs {min_training_count}"
            + (f". Set space.scenes to at most {available_count}." if available_count > 0 else ""),
        )

    @property
    def splits(self) -> dict[str, list[int]]:
        return {"training": self.training_indices, "validation": self.validation_indices, "test": self.test_indices}

    def get_label_rig(self) -> Rig:
        # A mosaic's focal length is in raw pixels, whereas its labels may have one value per superpixel.
        is_mosaic = self.dataset.entries[0].open_files().rig_config.sensor is not None
        return replace(self.rig, focal_px=None) if is_mosaic else self.rig

    def hash_scale(self) -> str:
        return self._content_hash

    def hash_test_geometry(self) -> str:
        return hash_json([self._content_hash, self.test_indices])

    def build_check_job(self, stage: str) -> CheckJob:
        return CheckJob(stage, self.dataset, self._content_hash, self.splits)

    def _select_indices(self, indices: Sequence[int]) -> SceneSubset:
        return self._build_subset("", indices, self._full_block.select_range)

    def select_training(self, count: int, seed: int) -> SceneSubset:
        return self._select_indices(np.random.default_rng(seed).permutation(self.training_indices)[:count].tolist())

    def select_training_excluding(self, captures: set[str]) -> SceneSubset:
        """Select all training scenes that are not in `captures`, the `held_out_captures` of another data source."""
        included = (
            capture
            for capture in self._training_captures
            if captures.isdisjoint(self._left_digests[index] for index in capture)
        )
        indices = sorted(index for capture in included for index in capture)
        self._require_training_count(len(indices), 1)
        return self._select_indices(indices)

    def get_held_out(self) -> tuple[SceneSubset, SceneSubset]:
        return self._select_indices(self.validation_indices), self._select_indices(self.test_indices)


def compute_default_splits(dataset: Dataset) -> dict[str, list[int]] | None:
    """Return the splits that a study with default settings uses, or None if the dataset is too small to split."""
    try:
        return DatasetSource(Stage2Settings(), "the data", dataset).splits
    except SettingsError:
        return None
