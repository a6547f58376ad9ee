import json
import pickle
import shutil

import cv2
import numpy as np
import pytest
from pytest import approx

from raystereo.data.layouts import open_dataset
from raystereo.data.reader.images import write_image
from raystereo.data.sources import build_dataset_block
from raystereo.errors import DataError
from raystereo.scene import LIGHTS, POLARIZED, UNPOLARIZED
from raystereo.simulator.scenes import render_glass_scene
from raystereo.simulator.settings import RigSettings
from tests.support.images import read_label, read_pixels

GREY = np.full((4, 8), 0.5, np.float32)
PAIR = {"a_left.exr": GREY, "a_right.exr": GREY}
SCENE = PAIR | {"a_disparity.exr": 4 * GREY}
GEOMETRY = {"focal_px": 40, "baseline_m": 0.1}


def write_and_read_scene(directory, files):
    for name, content in files.items():
        if isinstance(content, np.ndarray):
            write_image(directory / name, content)
        else:
            (directory / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return open_dataset(directory).entries[0].read()


def test_scene_directory_round_trips_rendered_scenes(glass_directory):
    dataset = open_dataset(glass_directory)
    assert (dataset.rig.kind, dataset.lights, len(dataset.entries)) == ("asymmetric", LIGHTS, 10)
    actual, expected = dataset.entries[3].read(), render_glass_scene(RigSettings(size="64x32"), "render/0", 3)
    for light_name in LIGHTS:
        assert np.array_equal(actual.views[light_name][:2], expected.views[light_name][:2])
    for label in ("disparity", "see_through", "glass", "occluded", "kind", "incidence"):
        assert np.array_equal(getattr(actual, label), getattr(expected, label))


@pytest.mark.parametrize(
    ("header", "byte_order"),
    [
        (b"Pf\n2 2\n-1.0\n", "<"),
        (b"Pf\n2 2\n1\n", ">"),
        (b"Pf \n 2  2 \n-0.003922 \n", "<"),
        (b"Pf\r\n2 2\r\n-1e0\r\n", "<"),
    ],
)
def test_pfm_decoder_accepts_either_byte_order_and_any_scale(tmp_path, header, byte_order):
    newline_bytes_value = np.frombuffer(b"\n\n\n\n", "f4")[0]
    rows = np.array([[1, 2], [newline_bytes_value, 4]], np.float32)
    (tmp_path / "a.PFM").write_bytes(header + rows[::-1].astype(f"{byte_order}f4").tobytes())
    assert np.array_equal(read_label(tmp_path / "a.PFM"), rows)


def test_reader_returns_rgb_without_alpha_at_full_bit_depth(tmp_path):
    bgra = np.full((4, 8, 4), [100, 2001, 65535, 7], np.uint16)
    cv2.imwrite(str(tmp_path / "a_left.png"), bgra)
    assert read_pixels(tmp_path / "a_left.png")[0, 0].tolist() == [65535, 2001, 100]
    views = write_and_read_scene(tmp_path, {"a_right.exr": GREY, "a_disparity.exr": GREY}).views[UNPOLARIZED]
    assert views.left[0, 0] == approx(np.array([65535, 2001, 100]) / 65535)
    assert views.right.shape == (4, 8, 3)


@pytest.mark.parametrize(("rig_config", "expected"), [({}, 0.21586), ({"encoding": "linear"}, 128 / 255)])
def test_reader_decodes_uint8_as_srgb_unless_encoding_is_set(tmp_path, rig_config, expected):
    view = np.full((4, 8), 128, np.uint8)
    scene = write_and_read_scene(
        tmp_path, {"a_left.png": view, "a_right.png": view, "a_disparity.exr": GREY, "rig.json": rig_config}
    )
    assert scene.views[UNPOLARIZED].left == approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "labels",
    [
        {"a_depth.exr": 4 * GREY, "rig.json": GEOMETRY},
        {"a_depth.png": np.full((4, 8), 2000, np.uint16), "rig.json": GEOMETRY | {"depth_unit_m": 0.001}},
        {"a_disparity.png": np.full((4, 8), 512, np.uint16), "rig.json": {"disparity_unit_px": 1 / 256}},
    ],
)
def test_reader_converts_label_units_to_disparity(tmp_path, labels):
    assert write_and_read_scene(tmp_path, PAIR | labels).disparity == approx(2)


def test_reader_applies_negative_unit_and_glass_values(tmp_path):
    classes = np.tile(np.arange(8, dtype=np.uint8), (4, 1))
    rig_config = {"disparity_unit_px": -1, "glass_values": [1, 3]}
    scene = write_and_read_scene(
        tmp_path, PAIR | {"a_disparity.exr": -GREY, "a_glass_mask.png": classes, "rig.json": rig_config}
    )
    assert (scene.disparity[0, 0], np.flatnonzero(scene.glass[0]).tolist()) == (0.5, [1, 3])


@pytest.mark.parametrize("suffix", [".exr", ".png", ".jpg", ".tif", ".bmp", ".ppm"])
@pytest.mark.parametrize("fraction", [0.05, 0.9])
def test_decode_pixels_rejects_truncated_image(tmp_path, suffix, fraction):
    path = tmp_path / f"a{suffix}"
    write_image(path, np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(DataError, match="truncated"):
        read_pixels(path)


def test_reader_converts_invalid_labels_to_nan(tmp_path):
    labels = np.tile(np.array([np.nan, np.inf, -np.inf, -1, 0, 1, 2, 3], np.float32), (4, 1))
    assert (
        np.isnan(write_and_read_scene(tmp_path, PAIR | {"a_disparity.exr": labels}).disparity[0]).tolist()
        == [True] * 5 + [False] * 3
    )


def test_open_dataset_accepts_unicode_names_and_ignores_hidden_files(tmp_path):
    directory = tmp_path / "día uno"
    write_and_read_scene(directory, SCENE)
    for path in list(directory.iterdir()):
        path.rename(directory / path.name.replace("a_", "my scène_").upper())
    for name in (".DS_Store", "._b_left.exr", "notes.txt"):
        (directory / name).write_text("not a scene")
    (entry,) = open_dataset(tmp_path).entries
    assert (entry.name, entry.read().disparity[0, 0]) == ("día uno/MY SCÈNE", 2)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_dataset_block_scales_radiance_into_float16_range(tmp_path, unit):
    write_and_read_scene(
        tmp_path, {"a_left_parallel.exr": GREY * unit * 3, "a_right_cross.exr": GREY * unit, "a_disparity.exr": GREY}
    )
    (scene,) = build_dataset_block(open_dataset(tmp_path)).iterate_scenes()
    left, right = (view.astype(np.float16) for view in scene.views[POLARIZED][:2])
    assert left / right == approx(3, rel=2e-3)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": b""}, "holds no scenes"),
        (PAIR, r"no a_disparity.\* or a_depth"),
        ({"a_left_parallel.exr": GREY, "a_disparity.exr": GREY}, "no a_right_cross"),
        (SCENE | {"a_left.pfm": GREY}, "both the left file of one scene"),
        (SCENE | {"a_disparity.exr": GREY[:2]}, "a_disparity.exr is 8x2 but a_left.exr is 8x4"),
        (SCENE | {"a_disparity.exr": -GREY}, "negative"),
        (SCENE | {"a_disparity.exr": GREY * 512}, "check its unit"),
        (SCENE | {"a_left.exr": GREY * np.nan}, "NaN"),
        (SCENE | {"a_right.exr": b"v/1\x01"}, "a_right.exr cannot be read"),
        (SCENE | {"a_glass_mask.npy": pickle.dumps(GREY)}, "a_glass_mask.npy cannot be read"),
        (SCENE | {"a_disparity.exr": GREY * np.nan}, "a_disparity.exr has no valid pixel"),
        (
            {
                "a_left_parallel.png": np.ones((4, 8), np.uint16),
                "a_right_cross.png": np.ones((4, 8), np.uint8),
                "a_disparity.exr": GREY,
            },
            "a_right_cross.png holds uint8 but .*a_left_parallel.png holds uint16",
        ),
        (SCENE | {"a_glass_mask.png": b""}, "a_glass_mask.png cannot be read"),
        (SCENE | {"a_glass_mask.pfm": b"Pf\n8 4\n-1\n1234"}, "a_glass_mask.pfm cannot be read"),
        (PAIR | {"a_disparity.png": np.ones((4, 8), np.uint16)}, "disparity_unit_px"),
        (PAIR | {"a_depth.exr": GREY}, "focal_px"),
        (PAIR | {"a_depth.exr": GREY * 4000, "rig.json": GEOMETRY}, "depth_unit_m"),
        (SCENE | {"rig.json": {"baseline": 65}}, "Did you mean 'baseline_m'"),
        (SCENE | {"rig.json": {"focal_px": "1,5"}}, "positive number"),
        (SCENE | {"rig.json": {"rig": "dual"}}, "says that the rig is dual"),
        (SCENE | {"rig.json": {"version": 2}}, "format version 2"),
        (SCENE | {"rig.json": b"{rig: dual}"}, "not valid JSON"),
        (SCENE | {"b_left_parallel.exr": GREY, "b_right_cross.exr": GREY, "b_disparity.exr": GREY}, "mixes rigs"),
        ({"im0.png": np.ones((4, 8), np.uint8), "disp0.pfm": GREY}, "no im1.png"),
    ],
)
def test_reader_rejects_invalid_directory(tmp_path, files, message):
    with pytest.raises(DataError, match=message):
        write_and_read_scene(tmp_path, files)


def test_open_dataset_reads_real_middlebury(real_data):
    dataset = open_dataset(real_data / "middlebury")
    scene = dataset.entries[0].read()
    assert (len(dataset.entries), scene.name, scene.disparity_range) == (8, "Adirondack", 73)
    assert [statistic(scene.disparity) for statistic in (np.nanmin, np.nanmax, np.nanmean)] == approx(
        [9.463, 63.045, 28.610], abs=1e-3
    )
    assert [entry.name for entry in open_dataset(real_data / "middlebury" / "Teddy").entries] == ["Teddy"]


def test_depth_and_disparity_of_external_renderer_agree(real_data, tmp_path):
    dataset = open_dataset(real_data / "polarized")
    assert (dataset.rig.kind, dataset.rig.baseline_m, dataset.lights) == ("asymmetric", 0.065, LIGHTS)
    for path in (real_data / "polarized").iterdir():
        if "disparity" not in path.name:
            shutil.copyfile(path, tmp_path / path.name)
    scene = dataset.entries[0].read()
    assert scene.views[POLARIZED].left_cross is None
    assert open_dataset(tmp_path).entries[0].read().disparity == approx(scene.disparity, rel=1e-4)
