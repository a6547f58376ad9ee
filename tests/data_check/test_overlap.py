import cv2
import numpy as np
import pytest

from raystereo.data.layouts import open_dataset
from raystereo.data_check import overlap
from raystereo.data_check.check import check_dataset
from raystereo.errors import SettingsError
from raystereo.study.data_source import DatasetSource
from raystereo.study.settings import Stage2Settings
from tests.support.layouts import write_files

HEIGHT, WIDTH, DISPARITY_PX = 96, 160, 4


def write_frame(directory, name, seed, offset_px=0, object_column=None):
    """Write a window of the panorama `seed`, a textured plane with a bright upper half."""
    rng = np.random.default_rng(seed)
    texture = cv2.GaussianBlur(rng.normal(0, 100, (HEIGHT, 3 * WIDTH)), (0, 0), 1.5) + rng.uniform(70, 130)
    texture[: HEIGHT // 2] += 50
    left, right = (texture[:, x : x + WIDTH].clip(0, 255).astype(np.uint8) for x in offset_px + np.r_[0, DISPARITY_PX])
    disparity = np.full((HEIGHT, WIDTH), DISPARITY_PX, np.float32)
    if object_column is not None:
        disparity[20:70, object_column : object_column + 30] *= 2
        left[0, 0] = object_column
    write_files(directory, {f"{name}_left.png": left, f"{name}_right.png": right, f"{name}_disparity.pfm": disparity})


def find_overlaps(directory):
    return overlap.find_overlaps_across_captures(open_dataset(directory).entries, "")


@pytest.mark.parametrize(("step_px", "is_shuffled"), [(12, False), (1, False), (40, False), (12, True)])
def test_dataset_source_keeps_panning_video_in_one_split(tmp_path, step_px, is_shuffled):
    numbers = np.random.default_rng(0).permutation(30) if is_shuffled else range(30)
    for index, number in enumerate(numbers):
        write_frame(tmp_path, f"frame_{number}", index // 5, step_px * (index % 5))
    video_by_name = {f"frame_{number}": index // 5 for index, number in enumerate(numbers)}
    source = DatasetSource(Stage2Settings(), "stage2.data", open_dataset(tmp_path))
    videos = [{video_by_name[source.dataset.entries[i].name] for i in split} for split in source.splits.values()]
    assert list(map(len, videos)) == [4, 1, 1]


def test_dataset_source_rejects_single_video_unless_scenes_are_declared_independent(tmp_path):
    for index in range(5):
        write_frame(tmp_path, index, 0, 12 * index)
    with pytest.raises(SettingsError, match=r'only 1 capture.*"capture": "scene"'):
        DatasetSource(Stage2Settings(), "stage2.data", open_dataset(tmp_path))
    assert not find_overlaps(write_files(tmp_path, {"rig.json": {"capture": "scene"}}))


def test_find_overlaps_keeps_independent_numbered_scenes_separate(tmp_path):
    for index in range(20):
        write_frame(tmp_path, f"scene_{index:05}", index)
    assert not find_overlaps(tmp_path)


def test_find_overlaps_keeps_different_objects_before_fixed_camera_separate(tmp_path):
    for index in range(4):
        write_frame(tmp_path, index, 0, object_column=35 * index)
    assert not find_overlaps(tmp_path)


def test_find_overlaps_compares_linear_number_of_pairs_and_caches_result(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSTEREO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(overlap, "_MIN_CACHED_SCENE_COUNT", 0)
    comparisons = []
    monkeypatch.setattr(overlap, "_do_views_overlap", lambda *arguments: comparisons.append(1) or True)
    for index in range(40):
        write_frame(tmp_path, index, index)
    pairs = find_overlaps(tmp_path)
    assert find_overlaps(tmp_path) == pairs
    assert len(comparisons) == len(pairs) <= 5 * 40


def test_check_reports_overlap_across_splits_as_fault(tmp_path):
    for index, (seed, offset_px) in enumerate([(0, 0), (1, 0), (1, 12), (2, 0)]):
        write_frame(tmp_path, index, seed, offset_px)
    (fault,) = check_dataset(open_dataset(tmp_path), {"training": [0, 1], "test": [2, 3]}).faults
    assert (fault.kind, fault.files) == ("overlap", ("1 (training) and 2 (test)",))
    assert not check_dataset(open_dataset(tmp_path), {"training": [0, 1, 2], "test": [3]}).faults
