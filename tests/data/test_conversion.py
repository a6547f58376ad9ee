"""Dataset conversion: held-out splits, file hashing, shards, and training on irregular scenes."""

import os
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from pytest import approx

import raystereo
from raystereo.data import shards, splits
from raystereo.data.layouts import open_dataset
from raystereo.data.sources import build_dataset_block
from raystereo.errors import DataError, SettingsError
from raystereo.scene import UNPOLARIZED, Scene, Views
from raystereo.storage import checksums
from raystereo.study.data_source import DatasetSource
from raystereo.study.settings import Stage2Settings
from tests.support import layouts
from tests.support.layouts import make_capture, write_dataset, write_files
from tests.support.studies import TINY


def write_scenes(directory, names, **files):
    for seed, name in enumerate(names):
        file_names = (f"{name}_left.png", f"{name}_right.png", f"{name}_disparity.pfm")
        write_files(directory, dict(zip(file_names, make_capture(seed, (8, 12)), strict=False)))
    return open_dataset(write_files(directory, files))


@pytest.mark.parametrize(
    ("rule", "captures"), [("scene", [0, 1, 2, 3]), ("folder", [0, 0, 0, 1]), ("prefix", [0, 0, 1, 2])]
)
def test_captures_follow_rig_config_rule(tmp_path, rule, captures):
    dataset = write_scenes(
        tmp_path, ["a/hall1_01", "a/hall1_02", "a/hall2_01", "b/hall2_01"], **{"rig.json": {"capture": rule}}
    )
    capture_names = [entry.capture for entry in dataset.entries]
    assert [sorted(set(capture_names)).index(capture) for capture in capture_names] == captures


def test_group_by_capture_merges_captures_with_same_left_view():
    assert splits.group_by_capture(["a", "a", "b", "b", "c"], ["3", "2", "2", "4", "1"]) == [[4], [0, 1, 2, 3]]


def test_group_by_capture_orders_groups_by_digest_and_indices_ascending():
    captures, digests = ["a", "b"] * 20 + ["c"], [f"{99 - index}" for index in range(40)] + ["99"]
    assert splits.group_by_capture(captures, digests) == [list(range(1, 40, 2)), list(range(0, 41, 2))]


def test_split_keeps_long_capture_for_training_and_subsamples_validation(tmp_path):
    names = [f"{video}/{frame}" for video, frames in (("a", 30), ("b", 6), ("c", 6)) for frame in range(frames)]
    dataset = write_scenes(tmp_path, names, **{"rig.json": {"capture": "folder"}})
    source = DatasetSource(Stage2Settings(validation_scenes=2), "stage2.data", dataset)
    assert source.training_indices == list(range(30))
    assert (len(source.validation_indices), len(source.test_indices), len(source.held_out_captures)) == (2, 6, 12)


def test_validation_split_leaves_captures_for_test_and_training(tmp_path):
    names = ["a/0", "b/0", *(f"c/{frame}" for frame in range(8))]
    dataset = write_scenes(tmp_path, names, **{"rig.json": {"capture": "folder"}})
    assert DatasetSource(Stage2Settings(), "stage2.data", dataset).training_indices == list(range(2, 10))


def test_dataset_source_rejects_too_few_captures(tmp_path):
    dataset = write_scenes(
        tmp_path, [f"{index % 2}/{index}" for index in range(8)], **{"rig.json": {"capture": "folder"}}
    )
    with pytest.raises(SettingsError, match="8 scenes from only 2 capture"):
        DatasetSource(Stage2Settings(), "stage2.data", dataset)


@pytest.mark.parametrize("role", ["right", "rig"])
def test_dataset_block_rejects_changed_or_missing_files(tmp_path, role):
    write_dataset(tmp_path / "data", layouts.build_scene_directory_files)
    block = build_dataset_block(open_dataset(tmp_path / "data"))
    path = block.entries[2].files[role]
    path.write_bytes(path.read_bytes() + b" ")
    with pytest.raises(DataError, match=f"{path.name} has changed since the study was planned"):
        list(block.iterate_scenes())
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(DataError, match="this worker cannot read it"):
        list(block.iterate_scenes())


def test_hash_cache_detects_change_with_same_size_and_mtime(tmp_path, monkeypatch):
    dataset, hashed, hash_file = write_scenes(tmp_path / "data", "ab"), [], checksums.hash_file
    monkeypatch.setenv("RAYSTEREO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(checksums, "MIN_CACHED_DATASET_BYTES", 0)
    monkeypatch.setattr(checksums, "hash_file", lambda path: hashed.append(path) or hash_file(path))

    def hash_dataset():
        hashed.clear()
        return build_dataset_block(dataset).build_spec(), len(hashed)

    first, _ = hash_dataset()
    assert hash_dataset() == (first, 6), "new files are not cached: they could change again within one timestamp tick"
    monkeypatch.setattr(checksums, "MIN_CACHED_FILE_AGE_S", 0)
    assert [hash_dataset(), hash_dataset()] == [(first, 6), (first, 0)]

    path = dataset.entries[0].files["disparity"]
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        write_files(path.parent, {path.name: make_capture(0, (8, 12)).disparity + 1})
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed, count = hash_dataset()
    assert changed != first and count == 1 and path.stat().st_size == before.st_size
    next((tmp_path / "cache").rglob("*.json")).write_text("{")
    assert hash_dataset() == (changed, 6)


def test_dataset_block_estimates_shard_size_for_mixed_resolutions(tmp_path):
    for seed, side in enumerate((40, 200, 60, 120, 40)):
        write_files(tmp_path / "data", layouts.build_scene_directory_files(0, seed, make_capture(seed, (side, side))))
    block = build_dataset_block(open_dataset(tmp_path / "data"))
    shards.write_shard(tmp_path / "shard", block.iterate_scenes())
    assert block.estimate_bytes() == approx((tmp_path / "shard").stat().st_size, rel=0.05)


def test_read_scene_leaks_no_file_descriptor_or_mapping(tmp_path):
    view = np.ones((8, 8, 1), np.float32)
    shards.write_shard(tmp_path / "shard", [Scene("a", {UNPOLARIZED: Views(view, view)}, view[..., 0])])
    scenes = [shards.read_scene(tmp_path / "shard", 0) for _ in range(300)]
    assert all(scene.disparity.sum() == 64 for scene in scenes)
    assert not [file for file in psutil.Process().open_files() if Path(file.path) == tmp_path / "shard"]
    scenes.clear()
    if psutil.LINUX:
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def write_irregular_scenes(directory, left, right, with_glass):
    """Write scenes from tiny to far larger than the crop, with disparities above 192 and varied file formats."""
    variants = [
        ((5, 7), "png", lambda view: view[..., 0]),
        ((33, 61), "png", lambda view: np.dstack([view[..., :1], view]).astype(np.uint16) * 250),
        ((32, 64), "npy", lambda view: view.astype(np.float32) ** 4),
        ((71, 45), "TIF", lambda view: view[..., 0].astype(np.uint16) * 16),
        ((90, 401), "jpg", lambda view: view),
    ]
    for seed, (size, suffix, encode) in enumerate(variants * 2):
        capture = make_capture(seed + 20 * with_glass, size)
        label = capture.disparity * (50 if size[1] > 400 else 1)
        label[np.random.default_rng(seed).random(size) < 0.9 * (seed % 2)] = np.nan
        label[-1, 0] = 1
        files = {
            f"{left}.{suffix}": encode(capture.left),
            f"{right}.{suffix}": encode(capture.right),
            "disparity.pfm": label,
        }
        if with_glass and seed % 3:
            files["glass_mask.png"] = capture.glass * np.uint8(255)
        write_files(directory, {f"{seed}_{name}": content for name, content in files.items()})
    return directory


def test_irregular_scenes_train_in_both_stages_and_evaluate(tmp_path):
    opaque = write_irregular_scenes(tmp_path / "opaque", "left", "right", False)
    glass = write_irregular_scenes(tmp_path / "glass", "left_parallel", "right_cross", True)
    space = ["space.scenes=[6]", "space.injection=[aligned]", "space.light=[polarized]"]
    # The labels above 192 px do not match the views, so the data check would reject them.
    data = [f"stage1.data={opaque}", f"stage2.data={glass}", "stage1.check_data=false", "stage2.check_data=false"]
    (row,) = raystereo.train("smoke", [*TINY, *data, *space], tmp_path / "study")
    assert (row["status"], row["error"]) == ("done", None) and row["epochs"] >= 1
    summary, rows = raystereo.evaluate(tmp_path / "study", glass)
    assert np.isfinite([row["all_epe"] for row in rows]).all() and np.isfinite(summary["glass_epe"])
    assert [row["glass_epe"] is None for row in rows] == [seed % 3 == 0 for seed in range(10)]
