"""Tests shared by all layouts, followed by layout-specific cases and real datasets."""

import itertools
import sys
from collections import Counter

import cv2
import numpy as np
import pytest
from pytest import approx

import raystereo
from raystereo.data import shards
from raystereo.data.encoding import to_srgb
from raystereo.data.layouts import LAYOUTS, assembly, base, detect_layouts, open_dataset
from raystereo.data.pairs import list_pairs, read_pair
from raystereo.data.rig_config import RigConfig
from raystereo.data.sources import build_dataset_block
from raystereo.errors import DataError
from raystereo.scene import LIGHTS, POLARIZED, UNPOLARIZED
from raystereo.study.data_source import DatasetSource
from raystereo.study.settings import Stage2Settings
from tests.support import layouts
from tests.support.layouts import make_capture, write_dataset, write_files

parametrize_layouts = pytest.mark.parametrize(
    "build_files", layouts.FILE_BUILDERS, ids=lambda build_files: build_files.__name__
)


def write_middlebury_scene(directory, labelled=True):
    file_names = ("im0.png", "im1.png", "disp0GT.pfm") if labelled else ("im0.png", "im1.png")
    write_files(directory, dict(zip(file_names, make_capture(0), strict=False)))


def get_captures(directory):
    return {entry.name: entry.capture for entry in open_dataset(directory).entries}


def test_file_builders_cover_every_registered_layout(tmp_path):
    detected = set()
    for build_files in layouts.FILE_BUILDERS:
        write_dataset(tmp_path / build_files.__name__, build_files)
        detected.update(layout for layout, _ in detect_layouts(tmp_path / build_files.__name__)[1])
    assert detected == set(LAYOUTS)


@parametrize_layouts
def test_layout_round_trips_scenes(tmp_path, build_files):
    directory = tmp_path / "día uno"
    samples = write_dataset(directory, build_files)
    for path in samples:
        write_files(path.parent, {f"._{path.name}": "resource fork", ".DS_Store": "Finder"})
    entries = open_dataset(directory).entries
    assert sorted(entry.files["left"] for entry in entries) == sorted(samples)
    assert len({entry.name for entry in entries}) == len(entries)
    for entry in entries:
        scene, (_, expected) = entry.read(), samples[entry.files["left"]]
        assert np.array_equal(to_srgb(np.stack(scene.views[UNPOLARIZED][:2])), expected[:2])
        assert np.array_equal(
            scene.disparity, np.where(expected.disparity > 0, expected.disparity, np.nan), equal_nan=True
        )
        assert (
            np.array_equal(scene.glass, expected.glass)
            if build_files in layouts.BUILDERS_WITH_GLASS
            else scene.glass is None
        )
        assert entry.has_glass() == (build_files in layouts.BUILDERS_WITH_GLASS)


@parametrize_layouts
def test_split_keeps_each_capture_together(tmp_path, build_files):
    samples = write_dataset(tmp_path, build_files)
    source = DatasetSource(Stage2Settings(), "stage2.data", open_dataset(tmp_path))
    splits = source.validation_indices, source.test_indices, source.training_indices
    captures = [{samples[source.dataset.entries[index].files["left"]][0] for index in split} for split in splits]
    assert sorted(map(list, captures)) == [[0], [1], [2]]


@parametrize_layouts
def test_estimate_bytes_matches_shard_size(tmp_path, build_files):
    write_dataset(tmp_path / "data", build_files)
    block = build_dataset_block(open_dataset(tmp_path / "data"))
    shards.write_shard(tmp_path / "shard", block.iterate_scenes())
    assert block.estimate_bytes() == approx((tmp_path / "shard").stat().st_size, rel=0.1)


@parametrize_layouts
def test_sgbm_recovers_disparity_in_every_layout(tmp_path, build_files):
    write_dataset(tmp_path, build_files)
    assert raystereo.evaluate("sgbm", tmp_path)[0]["all_epe"] < 0.5


@parametrize_layouts
@pytest.mark.parametrize("role", ["right", "disparity"])
def test_layout_reports_truncated_or_missing_file(tmp_path, build_files, role):
    write_dataset(tmp_path, build_files)
    entry = open_dataset(tmp_path).entries[-1]
    path = entry.files[role]
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DataError, match=f"{path.name} cannot be read"):
        entry.read()
    path.unlink()
    if build_files is layouts.build_kitti_2012_files:  # also remove the files that KITTI falls back to
        for fallback_directory in ("image_1", "disp_noc"):
            (path.parents[1] / fallback_directory / path.name).unlink()
    with pytest.raises(DataError, match=r"has .* but no |does not exist"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("build_files", layouts.TEST_SPLIT_FILES, ids=lambda build_files: build_files.__name__)
def test_unlabelled_test_split_is_skipped_but_available_for_prediction(tmp_path, build_files):
    write_files(tmp_path, dict(zip(layouts.TEST_SPLIT_FILES[build_files], make_capture(9), strict=False)))
    with pytest.raises(DataError, match="only a test split"):
        open_dataset(tmp_path)
    (pair,) = list_pairs(tmp_path, None).values()
    assert np.array_equal(to_srgb(read_pair(pair).views.right), make_capture(9).right)
    samples = write_dataset(tmp_path, build_files)
    dataset = open_dataset(tmp_path)
    assert (len(dataset.entries), dataset.withheld_count) == (len(samples), 1)


def test_open_dataset_rejects_two_layouts_in_one_directory(tmp_path):
    for build_files in (layouts.build_kitti_2015_files, layouts.build_booster_files):
        write_dataset(tmp_path, build_files)
    with pytest.raises(DataError, match=r"both Booster .* and KITTI"):
        open_dataset(tmp_path)


def test_eth3d_reports_missing_label_tree(tmp_path):
    write_dataset(tmp_path, layouts.build_eth3d_files)
    with pytest.raises(DataError, match="contains both two_view_training and two_view_training_gt"):
        open_dataset(tmp_path / "two_view_training")


@pytest.mark.parametrize("build_files", [layouts.build_eth3d_files, layouts.build_eth3d_single_tree_files])
def test_eth3d_accepts_unknown_location(tmp_path, build_files):
    write_dataset(tmp_path, build_files)
    for frame_index in range(2):
        files = build_files(0, frame_index, make_capture(frame_index))
        write_files(tmp_path, {name.replace("delivery_area", "boat_house"): content for name, content in files.items()})
    captures = get_captures(tmp_path)
    assert len(captures) == 8
    assert captures["two_view_training/boat_house_1l"] == captures["two_view_training/boat_house_2s"] == "boat_house"


@pytest.mark.parametrize(
    ("directory_name", "extra_files"), [("two_view_training", ()), ("scenes", ("cameras.txt", "images.txt"))]
)
def test_eth3d_is_detected_by_root_name_or_colmap_files(tmp_path, directory_name, extra_files):
    directory = tmp_path / directory_name
    for name in ("quarry_1l", "quarry_2_1s"):
        write_middlebury_scene(directory / name)
    write_files(directory / "quarry_1l", dict.fromkeys(extra_files, ""))
    assert get_captures(directory) == {"quarry_1l": "quarry", "quarry_2_1s": "quarry"}


def test_eth3d_detects_test_split_by_directory(tmp_path):
    write_dataset(tmp_path, layouts.build_eth3d_files)
    write_middlebury_scene(tmp_path / "two_view_test" / "quarry_1l", labelled=False)
    assert open_dataset(tmp_path).withheld_count == 1
    with pytest.raises(DataError, match="only a test split"):
        open_dataset(tmp_path / "two_view_test")
    write_middlebury_scene(tmp_path / "two_view_training" / "quarry_1l", labelled=False)
    with pytest.raises(DataError, match=r"two_view_training/quarry_1l/im0\.png but no disp0GT\.pfm"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("directory_name", ["two_view_training", "scenes"])
def test_published_eth3d_scenes_keep_captures_and_test_split_in_flat_directory(tmp_path, directory_name):
    directory = tmp_path / directory_name
    for name in ("forest_1s", "forest_2s", "tunnel_1l"):
        write_middlebury_scene(directory / name, labelled=name != "tunnel_1l")
    assert get_captures(directory) == {"forest_1s": "forest", "forest_2s": "forest"}


def test_middlebury_keeps_user_scenes_with_eth3d_style_names(tmp_path):
    names = ("bottle_1l", "bottle_2l", "cup")
    for name in names:
        write_middlebury_scene(tmp_path / name)
    assert get_captures(tmp_path) == {name: name for name in names}


def test_middlebury_treats_numbered_user_scenes_as_separate_captures(tmp_path):
    for index in range(3):
        write_files(
            tmp_path / f"scene{index}",
            dict(zip(("im0.png", "im1.png", "disp0.pfm"), make_capture(index), strict=False)),
        )
    assert len({entry.capture for entry in open_dataset(tmp_path).entries}) == 3


def test_kitti_rejects_uint8_label(tmp_path):
    files = layouts.build_kitti_2015_files(0, 0, make_capture(0))
    write_files(tmp_path, files | {"training/disp_occ_0/000001_10.png": make_capture(0).disparity.astype(np.uint8)})
    with pytest.raises(DataError, match="use the original 16-bit file"):
        open_dataset(tmp_path).entries[0].read()


def test_scene_flow_accepts_disparity_larger_than_image_width(tmp_path):
    write_files(
        tmp_path, layouts.build_monkaa_files(0, 0, make_capture(0)._replace(disparity=make_capture(0).disparity * 2000))
    )
    assert raystereo.evaluate("sgbm", tmp_path)[0]["all_epe"] == approx(10000 - layouts.DISPARITY_PX, abs=2)


@pytest.mark.parametrize(
    ("degree", "angle", "ratio"), [(0.5, 0, 3), (0.5, np.pi / 2, 1 / 3), (1, np.pi / 6, 3), (1.2, 0, 1)]
)
def test_dps_net_derives_analyzer_views_by_malus_law(tmp_path, degree, angle, ratio):
    files = layouts.build_dps_net_real_files(0, 0, make_capture(0)) | {
        "RPS/Office0/lpL_0.png": layouts.make_polarization_map(degree, angle)
    }
    dataset = open_dataset(write_files(tmp_path, files))
    views = dataset.entries[0].read().views[POLARIZED]
    assert (dataset.rig.kind, dataset.lights) == ("dual", LIGHTS)
    assert views.left / views.left_cross == approx(ratio, rel=1e-3)
    assert np.array_equal(to_srgb((views.left + views.left_cross) / 2), make_capture(0).left)
    assert np.array_equal(views.right, views.right_parallel)


def test_open_dataset_scales_linearly_with_file_count(tmp_path, monkeypatch):
    """Every directory has a rig.json, so each scene must look up the nearest one."""
    monkeypatch.setattr(assembly, "read_rig_config", lambda path: RigConfig())

    def count_trace_events(scene_count):
        file_names = ("a_left.png", "a_right.png", "a_disparity.pfm", "rig.json")
        monkeypatch.setattr(
            base,
            "list_visible_files",
            lambda _: [f"{index}/{name}" for index in range(scene_count) for name in file_names],
        )
        event_counter, previous_trace = itertools.count(), sys.gettrace()

        def count_event(*event):
            next(event_counter)
            return count_event

        sys.settrace(count_event)
        try:
            assert len(open_dataset(tmp_path).entries) == scene_count
        finally:
            sys.settrace(previous_trace)
        return next(event_counter)

    assert count_trace_events(1000) < 1.2 * 10 * count_trace_events(100)


@pytest.mark.parametrize(
    ("directory", "name", "expected_stats"),
    [
        ("kitti2015", "training/000046_10", [4.871, 65.738, 31.094]),
        ("kitti2015/training", "000046_10", [4.871, 65.738, 31.094]),
        ("sceneflow", "frames_cleanpass/A/0032/0006", [1.206, 130.365, 62.611]),
    ],
)
def test_real_labels_match_reference_statistics_and_views(real_data, directory, name, expected_stats):
    (entry,) = open_dataset(real_data / directory).entries
    scene = entry.read()
    disparity, (left, right, *_) = scene.disparity, scene.views[UNPOLARIZED]
    assert entry.name == name
    assert [statistic(disparity) for statistic in (np.nanmin, np.nanmax, np.nanmean)] == approx(
        expected_stats, abs=1e-3
    )
    rows, columns = np.indices(disparity.shape, np.float32)
    warped = (
        cv2.remap(right, columns - scale * np.nan_to_num(disparity), rows, cv2.INTER_LINEAR) for scale in (1, 0.9, 1.1)
    )
    assert np.argmin([np.median(np.abs(view - left)[disparity > 0]) for view in warped]) == 0


def test_real_middlebury_variants_share_one_capture(real_data):
    captures = [entry.capture for entry in open_dataset(real_data / "middlebury").entries]
    assert captures == ["Adirondack", *["Motorcycle"] * 2, *["Piano"] * 2, "Pipes", "Teddy", "Vintage"]


def test_real_eth3d_frames_of_one_location_share_one_capture(real_data):
    entries = open_dataset(real_data / "eth3d").entries
    assert len(entries) == 12
    expected = {
        "delivery_area": 2,
        "electro": 3,
        "facade": 1,
        "forest": 1,
        "playground": 2,
        "terrace": 1,
        "terrains": 2,
    }
    assert Counter(entry.capture for entry in entries) == expected
    (facade,) = (entry for entry in entries if entry.name == "two_view_training/facade_1s")
    assert facade.files.keys() == {"left", "right", "disparity", "visibility", "calibration"}
    assert 0 < np.nanmax(facade.read().disparity) < 64


def test_open_dataset_rejects_real_monocular_frames(real_data):
    with pytest.raises(
        DataError, match=r"no two of its images, such as fruits_IMX250MZR\.png, are named as a stereo pair"
    ):
        open_dataset(real_data / "mosaics")
