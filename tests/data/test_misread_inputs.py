"""Inputs that a naive reader decodes without an error but with wrong values."""

import io
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import OpenEXR
import pytest
from PIL import Image, ImageOps

from raystereo.data.layouts import open_dataset
from raystereo.data.pairs import list_pairs, read_pair
from raystereo.data.reader.images import is_grey
from raystereo.data.reader.mosaic import has_mosaic_pattern, has_packed_pixels
from raystereo.errors import DataError
from raystereo.scene import UNPOLARIZED
from raystereo.storage.paths import resolve_path
from tests.support.images import read_pixels
from tests.support.layouts import FILE_BUILDERS, write_dataset, write_files

SHAPE = (96, 144)
ROWS, COLUMNS = np.indices(SHAPE)
NOISE = np.random.default_rng(0).random(SHAPE, np.float32)
TEXTURE = cv2.normalize(cv2.GaussianBlur(NOISE, (0, 0), 3), None, 60, 180, cv2.NORM_MINMAX).astype(np.uint8)
MOSAIC = (TEXTURE * np.array([[0.9, 1.03], [0.97, 1.1]])[ROWS % 2, COLUMNS % 2]).astype(np.uint8)
DISPARITY = 2 + 8 * NOISE
PANE = (abs(ROWS - 40) < 20) & (abs(COLUMNS - 50) < 30)


def read_scene(directory, files):
    defaults = {"a_left.png": TEXTURE, "a_right.png": TEXTURE}
    defaults |= {} if any("depth" in name for name in files) else {"a_disparity.pfm": DISPARITY}
    return open_dataset(write_files(directory, defaults | files)).entries[0].read()


def encode_image(pixels, image_format="PNG", orientation=1, palette=None):
    image, exif, file = Image.fromarray(pixels), Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    if palette:
        image.putpalette(palette)
    image.save(file, image_format, exif=exif)
    return file.getvalue()


def test_reader_treats_saturated_integer_depth_as_unknown(tmp_path):
    rig_config = {"focal_px": 40, "baseline_m": 0.1, "depth_unit_m": 0.001}
    scene = read_scene(tmp_path, {"a_depth.png": np.where(PANE, 65535, 2000).astype(np.uint16), "rig.json": rig_config})
    assert np.array_equal(np.isnan(scene.disparity), PANE)


def test_reader_asks_for_glass_values_of_mask_with_ignore_class(tmp_path):
    mask = np.where(PANE, 1, 255 * cv2.dilate(PANE.astype(np.uint8), np.ones((3, 3)))).astype(np.uint8)
    with pytest.raises(DataError, match=r"several classes \(0, 1, 255\).*glass_values"):
        read_scene(tmp_path, {"a_glass_mask.png": mask})
    assert np.array_equal(read_scene(tmp_path, {"rig.json": {"glass_values": [1]}}).glass, PANE)


@pytest.mark.parametrize(("suffix", "sigma"), [("png", 0.6), ("png", 3), ("jpg", 0.1)])
def test_reader_accepts_antialiased_or_compressed_mask(tmp_path, suffix, sigma):
    mask = cv2.GaussianBlur(PANE * np.uint8(255), (0, 0), sigma)
    assert (read_scene(tmp_path, {f"a_glass_mask.{suffix}": mask}).glass != PANE).mean() < 0.005


@pytest.mark.parametrize(
    ("palette", "glass_values"),
    [([0, 0, 0, 128, 0, 0, 0, 128, 0], [2]), ([0, 0, 0, 128, 0, 0, 0, 128, 0], None), ([0] * 6 + [7] * 3, [7])],
)
def test_reader_decodes_palette_mask(tmp_path, palette, glass_values):
    files = {"a_glass_mask.png": encode_image(PANE * np.uint8(2), palette=palette)}
    assert np.array_equal(read_scene(tmp_path, files | {"rig.json": {"glass_values": glass_values}}).glass, PANE)


def test_reader_rejects_measured_negative_disparities(tmp_path):
    with pytest.raises(DataError, match=r"negative disparities, down to -4.0 px, for 4\d% of its labels"):
        read_scene(tmp_path, {"a_disparity.pfm": DISPARITY - 6})


@pytest.mark.parametrize(("is_unknown", "value"), [(PANE, -1), (NOISE < 0.005, -DISPARITY), (PANE, -NOISE / 100)])
def test_reader_treats_negative_sentinel_outliers_and_noise_as_unknown(tmp_path, is_unknown, value):
    scene = read_scene(tmp_path, {"a_disparity.pfm": np.where(is_unknown, value, DISPARITY)})
    assert np.array_equal(np.isnan(scene.disparity), is_unknown)


def test_is_grey_compares_green_channel():
    assert is_grey(np.full((2, 2, 3), 9)) and not is_grey(np.full((2, 2, 3), [0, 128, 0]))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_pixels_applies_exif_orientation_like_pillow(tmp_path, image_format, orientation):
    path = tmp_path / f"a.{image_format}"
    path.write_bytes(encode_image(np.dstack([TEXTURE] * 3), image_format, orientation))
    with Image.open(path) as image:
        np.testing.assert_allclose(read_pixels(path), np.asarray(ImageOps.exif_transpose(image), int), atol=2)


@pytest.mark.parametrize("label", [DISPARITY, np.rot90(DISPARITY)], ids=["upright", "stored"])
def test_reader_orients_label_like_rotated_views(tmp_path, label):
    view = encode_image(np.rot90(TEXTURE), orientation=6)
    files = {"a_left.png": view, "a_right.png": view, "a_disparity.pfm": label, "rig.json": {"encoding": "linear"}}
    scene = read_scene(tmp_path, files)
    np.testing.assert_allclose(255 * scene.views[UNPOLARIZED].left[..., 0], TEXTURE, rtol=1e-5)
    assert np.array_equal(scene.disparity, DISPARITY)


def test_reader_rejects_label_of_ambiguous_orientation(tmp_path):
    with pytest.raises(DataError, match=r"EXIF orientation 3 but .*a_disparity.pfm has none"):
        read_scene(tmp_path, dict.fromkeys(("a_left.png", "a_right.png"), encode_image(TEXTURE, orientation=3)))


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
@pytest.mark.parametrize("sensor", [None, "imx250mzr"])
def test_read_pair_subtracts_black_level(tmp_path, dtype, sensor):
    files = {"l.npy": np.full(SHAPE, 240 + 300, dtype), "r.npy": np.full(SHAPE, 240 + 100, dtype)}
    write_files(tmp_path, files | {"rig.json": {"black_level": 240, "sensor": sensor}})
    views, _ = read_pair(list_pairs(tmp_path / "l.npy", tmp_path / "r.npy")[""])
    np.testing.assert_allclose(views.left / views.right, 3, rtol=1e-5)


def test_reader_asks_for_sensor_of_mosaic(tmp_path):
    with pytest.raises(DataError, match=r'raw polarization mosaic.*"sensor"'):
        read_scene(tmp_path, {"a_left.png": MOSAIC})
    assert list(read_scene(tmp_path, {"a_left.png": MOSAIC, "rig.json": {"sensor": "none"}}).views) == [UNPOLARIZED]


@pytest.mark.parametrize(
    "frame",
    [
        255 * NOISE,
        255 * ((ROWS // 8 + COLUMNS // 8) % 2),
        255 * ((ROWS // 5 + COLUMNS // 5) % 2),
        np.where(NOISE > 0.95, 255, TEXTURE),
        TEXTURE + 20 * (ROWS % 2),
        TEXTURE[ROWS // 2, COLUMNS // 2],
        0 * TEXTURE,
    ],
    ids=["noise", "chessboard", "odd chessboard", "dots", "interlaced", "upsampled", "black"],
)
def test_raw_frame_detection_accepts_ordinary_image(frame):
    assert not has_mosaic_pattern(frame) and not has_packed_pixels(frame.astype(np.uint8))


def test_has_mosaic_pattern_detects_only_real_mosaics(real_data):
    paths = [*real_data.glob("mosaics/*.png"), *real_data.glob("eth3d/*/*/im0.png"), *real_data.glob("*/*_cross.exr")]
    assert [path for path in paths if has_mosaic_pattern(read_pixels(path)[..., 0])] == paths[:2]


@pytest.mark.parametrize(("suffix", "message"), [("png", "packed 12-bit"), ("raw", "headerless sensor dump")])
def test_read_pair_rejects_packed_pixels(tmp_path, suffix, message):
    values = 16 * TEXTURE.astype(int) + (16 * NOISE).astype(int)
    even, odd = values[:, ::2], values[:, 1::2]
    packed = np.dstack([even >> 4, even & 15 | (odd & 15) << 4, odd >> 4]).reshape(len(values), -1).astype(np.uint8)
    path = write_files(tmp_path, {"a.png": packed, "a.raw": packed.tobytes()}) / f"a.{suffix}"
    with pytest.raises(DataError, match=message):
        read_pair(list_pairs(path, path)[""])


def test_list_pairs_says_to_split_single_frame(tmp_path):
    with pytest.raises(DataError, match="side by side, split the frame"):
        list_pairs(write_files(tmp_path, {"frame.png": TEXTURE}) / "frame.png", None)


@pytest.mark.parametrize(
    ("left", "right"), [("l/a.png", "r/a.png"), ("l", "r"), ("scenes", None), ("lists/pairs.csv", None)]
)
def test_list_pairs_finds_nearest_rig_config_above_left_view(tmp_path, left, right):
    directory = write_files(tmp_path, {"rig.json": {}, "data/rig.json": {}, "data/other/rig.json": {}}) / "data"
    write_files(directory, dict.fromkeys(("l/a.png", "r/a.png", "scenes/a_left.png", "scenes/a_right.png"), TEXTURE))
    write_files(directory, {"lists/pairs.csv": "left,right\n../l/a.png,../r/a.png\n"})
    (pair,) = list_pairs(directory / "other" / ".." / left, right and directory / right).values()
    assert pair.files["rig"] == directory / "rig.json"


@pytest.mark.parametrize("build_files", FILE_BUILDERS[1:], ids=lambda build_files: build_files.__name__)
def test_open_dataset_finds_rig_config_in_every_layout(tmp_path, build_files):
    write_dataset(write_files(tmp_path, {"rig.json": {}}) / "data", build_files)
    assert {entry.files["rig"] for entry in open_dataset(tmp_path / "data").entries} == {tmp_path / "rig.json"}


def test_open_dataset_lists_each_scene_once_despite_directory_links(tmp_path):
    for name in ("data/a/s", "data/b/s", "outside/s", "unrelated/s"):
        write_files(tmp_path, {f"{name}_{role}.npy": DISPARITY for role in ("left", "right", "disparity")})
    links = {"self": ".", "up": "..", "a/to_b": "../b", "b/to_a": "../a", "0": "a", "c": "../outside", "loop": "loop"}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    assert [entry.name for entry in open_dataset(tmp_path / "data").entries] == ["a/s", "b/s", "c/s"]


def write_oversized_images(directory, side=16000):
    """Write each format with a header that states `side`x`side`. Uncompressed pixels are a sparse file of 2 GB."""
    small, big_endian = TEXTURE[:8, :8], struct.pack(">II", side, side)
    png, jpeg, bmp = (bytearray(cv2.imencode(suffix, small)[1]) for suffix in (".png", ".jpg", ".bmp"))
    png[16:24] = big_endian
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    frame_start = jpeg.index(b"\xff\xc0") + 5
    jpeg[frame_start : frame_start + 4] = struct.pack(">HH", side, side)
    bmp[18:26] = struct.pack("<II", side, side)
    OpenEXR.File({}, {"Y": small.astype(np.float32)}).write(str(directory / "a.exr"))
    exr = (directory / "a.exr").read_bytes().replace(struct.pack("<ii", 7, 7), struct.pack("<ii", side - 1, side - 1))
    tiff = b"II*\0" + struct.pack("<IHHHIIHHIII", 8, 2, 256, 4, 1, side, 257, 4, 1, side, 0)
    npy = io.BytesIO()
    np.lib.format.write_array_header_1_0(npy, {"descr": "<f8", "fortran_order": False, "shape": (side, side)})
    contents = {"png": png, "jpg": jpeg, "bmp": bmp, "exr": exr, "tif": tiff, "npy": npy.getvalue()}
    contents |= {"pfm": b"Pf\n%d %d\n-1\n" % (side, side), "pgm": b"P5\n%d %d\n65535\n" % (side, side)}
    for suffix, content in contents.items():
        with (directory / f"a.{suffix}").open("wb") as file:
            file.write(content)
            file.truncate(2**31)
    return [directory / f"a.{suffix}" for suffix in contents]


READ_UNDER_MEMORY_LIMIT = """
import resource, sys, time
from pathlib import Path
import raystereo
from raystereo.data.pairs import list_pairs, read_pair
from raystereo.errors import DataError

resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
start = time.process_time()
for path in map(Path, sys.argv[1:]):
    for call in (
        lambda: read_pair(list_pairs(path, path)[""]),
        lambda: raystereo.predict("stereo", path, path, out=path.with_name("out")),
    ):
        try:
            call()
        except DataError as error:
            print(error)
data = path.with_name("data")
data.mkdir()
for role in ("left", "right", "disparity"):
    (data / f"a_{role}{path.suffix}").symlink_to(path)
for call in (
    lambda: raystereo.predict("stereo", data, out=data / "out"),
    lambda: raystereo.predict("stereo", data, data, out=data / "out"),
    lambda: raystereo.evaluate("stereo", data),
    lambda: raystereo.check(data),
    lambda: raystereo.train("smoke", [f"stage2.data={data}"], path.with_name("study")),
):
    try:
        call()
    except DataError as error:
        print(error)
print(time.process_time() - start)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and sparse files")
def test_data_commands_reject_oversized_image_within_2_seconds_and_1_gb(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread reserves address space
    paths = write_oversized_images(tmp_path)
    output = subprocess.check_output([sys.executable, "-c", READ_UNDER_MEMORY_LIMIT, *paths], text=True)
    *messages, seconds = output.splitlines()
    expected = "{} cannot be read: it is 16000x16000; an image must have at most 25 million pixels"
    dataset_file = tmp_path / "data" / f"a_disparity{paths[-1].suffix}"
    assert messages == [expected.format(path) for path in paths for _ in range(2)] + [expected.format(dataset_file)] * 5
    assert float(seconds) < 2


@pytest.mark.parametrize(
    ("suffix", "dtype"), [(".tif", np.float32), (".tif", np.float64), (".tif", np.uint16), (".ppm", np.uint16)]
)
def test_decode_pixels_reads_deep_colour_formats(tmp_path, suffix, dtype):
    pixels = np.full((4, 8, 3), 300, dtype)
    np.testing.assert_allclose(
        read_pixels(write_files(tmp_path, {f"a{suffix}": pixels}) / f"a{suffix}"), 300, rtol=0.02
    )


def test_decode_pixels_reads_webp(tmp_path):
    assert np.array_equal(read_pixels(write_files(tmp_path, {"a.webp": TEXTURE}) / "a.webp")[..., 0], TEXTURE)


def test_open_dataset_finds_rig_config_above_remote_directory(aws):
    directory = resolve_path("s3://studies/rig-above")
    (directory / "rig.json").write_bytes(b'{"encoding": "linear"}')
    for role in ("left", "right", "disparity"):
        (directory / f"scenes/a_{role}.tif").write_bytes(encode_image(DISPARITY, "TIFF"))
    (entry,) = open_dataset(directory / "scenes").entries
    assert entry.files["rig"] == directory / "rig.json"
    assert np.array_equal(entry.read().disparity, DISPARITY)
