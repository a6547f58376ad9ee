import shutil

import numpy as np
import pytest
from pytest import approx

from raystereo.data.layouts import open_dataset
from raystereo.data.pairs import list_pairs, read_pair
from raystereo.errors import DataError
from raystereo.scene import LIGHTS, POLARIZED, UNPOLARIZED
from tests.support.layouts import write_files

SONY_ANGLES = [[90, 45], [135, 0]]
ROWS, COLUMNS = np.indices((32, 48), np.float32)
# Bilinear interpolation reproduces linear ramps exactly, but only if each sample is at the correct pixel position.
RAMPS = np.dstack([0.2 + 0.004 * COLUMNS + 0.006 * ROWS, 0.5 - 0.005 * COLUMNS, 0.1 + 0.01 * ROWS])
LABEL = np.full((32, 48), 4, np.float32)
INTERIOR = np.s_[4:-4, 4:-4]


def apply_analyzer(intensity, analyzer_deg, polarization_deg=30):
    return intensity * (1 + 0.5 * np.cos(2 * np.radians(analyzer_deg - polarization_deg))).astype(np.float32)


def make_mosaic(intensity, angles=SONY_ANGLES, bayer=None):
    rows, columns = np.indices(intensity.shape[:2])
    channels = np.reshape(["rgb".index(colour) for colour in bayer or "rrrr"], (2, 2))
    return apply_analyzer(
        intensity[rows, columns, channels[rows // 2 % 2, columns // 2 % 2]], np.array(angles)[rows % 2, columns % 2]
    )


def write_and_read_scene(directory, frame, rig_config, **files):
    files = {"a_left.npy": frame, "a_right.npy": frame / 2, "rig.json": rig_config} | (
        files or {"a_disparity.pfm": LABEL}
    )
    return open_dataset(write_files(directory, files)).entries[0].read()


@pytest.mark.parametrize(
    ("rig_config", "bayer"),
    [
        ({"sensor": "IMX250MZR"}, None),
        ({"sensor": "IMX250MZR", "angles": [[0, 45], [135, 90]]}, None),
        ({"sensor": "IMX250MZR", "parallel_deg": 135}, None),
        ({"sensor": "IMX250MYR"}, "rggb"),
        ({"sensor": "IMX250MYR", "bayer": "GBRG"}, "gbrg"),
    ],
)
def test_demosaicing_recovers_both_analyzers_at_every_pixel(tmp_path, rig_config, bayer):
    views = write_and_read_scene(
        tmp_path, make_mosaic(RAMPS, rig_config.get("angles", SONY_ANGLES), bayer), rig_config
    ).views[POLARIZED]
    intensity, parallel_deg = RAMPS[..., : 3 if bayer else 1], rig_config.get("parallel_deg", 0)
    expected = (
        apply_analyzer(intensity, parallel_deg),
        apply_analyzer(intensity, parallel_deg + 90) / 2,
        apply_analyzer(intensity, parallel_deg + 90),
        apply_analyzer(intensity, parallel_deg) / 2,
    )
    for view, expected_view in zip(views, expected, strict=True):
        np.testing.assert_allclose(view[INTERIOR], expected_view[INTERIOR], rtol=1e-5)
        np.testing.assert_allclose(view, expected_view, atol=0.04)


@pytest.mark.parametrize("superpixel_size", [2, 4])
def test_mosaic_accepts_one_label_per_superpixel(tmp_path, superpixel_size):
    rig_config = {"sensor": "imx250myr", "focal_px": 80, "baseline_m": 0.2, "rig": "asymmetric"}
    scene = write_and_read_scene(
        tmp_path,
        make_mosaic(RAMPS, bayer="rggb"),
        rig_config,
        **{"a_depth.pfm": LABEL[::superpixel_size, ::superpixel_size]},
    )
    superpixel_means = RAMPS.reshape(
        32 // superpixel_size, superpixel_size, 48 // superpixel_size, superpixel_size, 3
    ).mean(axis=(1, 3))
    np.testing.assert_allclose(
        scene.views[POLARIZED].left[2:-2, 2:-2], apply_analyzer(superpixel_means, 0)[2:-2, 2:-2], rtol=1e-5
    )
    assert scene.disparity == approx(80 * 0.2 / 4 / superpixel_size)
    assert scene.views[POLARIZED].left_cross is None and scene.views[UNPOLARIZED].left.shape == superpixel_means.shape


@pytest.mark.parametrize(("sensor", "bayer"), [("imx250mzr", None), ("imx250myr", "rggb")])
def test_mosaic_twin_matches_noise_level_and_correlation(tmp_path, sensor, bayer):
    frame = make_mosaic(np.full((320, 320, 3), 0.5), bayer=bayer) + np.random.default_rng(0).normal(0, 0.02, (320, 320))
    views = write_and_read_scene(
        tmp_path, frame, {"sensor": sensor}, **{"a_disparity.pfm": np.ones((320, 320), np.float32)}
    ).views
    twin, recorded = views[UNPOLARIZED].left, views[POLARIZED].left
    assert twin.mean() == approx(0.5, abs=1e-3)
    assert twin.std() == approx(recorded.std(), rel=0.06)
    assert np.diff(twin, axis=1).std() == approx(np.diff(recorded, axis=1).std(), rel=0.06)


@pytest.mark.parametrize(
    ("rig_config", "files", "message"),
    [
        ({"sensor": "imx250"}, {}, "Choose from: imx250mzr, imx250myr"),
        ({"angles": SONY_ANGLES}, {}, 'no "sensor"'),
        ({"sensor": "imx250mzr", "angles": [0, 45, 90, 90]}, {}, "must be 0, 45, 90 and 135"),
        ({"sensor": "imx250mzr", "parallel_deg": 30}, {}, "must be 0, 45, 90 or 135"),
        ({"sensor": "imx250mzr", "rig": "unpolarized"}, {}, "has the mosaics"),
        ({"sensor": "imx250myr"}, {"a_left.npy": RAMPS}, "a_left.npy cannot be a raw frame"),
        ({"sensor": "imx250mzr"}, {"a_disparity.pfm": LABEL[:30]}, "is 48x30 but a_left.npy is 48x32"),
    ],
)
def test_reader_rejects_invalid_mosaic(tmp_path, rig_config, files, message):
    with pytest.raises(DataError, match=message):
        write_and_read_scene(tmp_path, make_mosaic(RAMPS), rig_config, **{"a_disparity.pfm": LABEL} | files)


def make_angle_images(name):
    sides = {"left": RAMPS, "right": RAMPS / 2}
    return {
        name.format(side, angle): apply_analyzer(intensity, np.array(angle))
        for side, intensity in sides.items()
        for angle in (0, 45, 90, 135)
    }


@pytest.mark.parametrize(("name", "parallel_deg"), [("a_{}_{}.npy", 0), ("a_{}_{:03}.npy", 90), ("a_{}_{}deg.npy", 45)])
def test_four_angle_images_are_read_as_dual_rig(tmp_path, name, parallel_deg):
    dataset = open_dataset(
        write_files(
            tmp_path, make_angle_images(name) | {"a_disparity.pfm": LABEL, "rig.json": {"parallel_deg": parallel_deg}}
        )
    )
    views = dataset.entries[0].read().views[POLARIZED]
    assert (dataset.rig.kind, dataset.lights) == ("dual", LIGHTS)
    parallel, cross = apply_analyzer(RAMPS, np.array(parallel_deg)), apply_analyzer(RAMPS, np.array(parallel_deg + 90))
    np.testing.assert_allclose(views, [parallel, cross / 2, cross, parallel / 2], rtol=1e-6)


def test_scene_directory_reports_missing_angle_and_ignores_frame_indices(tmp_path):
    write_files(tmp_path, make_angle_images("a_{}_{}.npy") | {"a_disparity.pfm": LABEL})
    (tmp_path / "a_right_90.npy").unlink()
    with pytest.raises(DataError, match=r"no a_right_90\.\*"):
        open_dataset(tmp_path)
    with pytest.raises(DataError, match=r"no a_left\.\*"):
        open_dataset(write_files(tmp_path, {"a_left_1.npy": RAMPS}))


@pytest.mark.parametrize(
    ("rig_config", "transmitted_deg"), [({"angles": [[0, 45], [135, 90]]}, 0), ({}, 90), ({"parallel_deg": 45}, 45)]
)
def test_real_polarizers_are_dark_under_crossed_analyzer(real_data, tmp_path, rig_config, transmitted_deg):
    """The filter labelled 0° in the image is at 90° in the sensor's convention."""
    frame = shutil.copyfile(real_data / "mosaics" / "polarizer_IMX250MZR.png", tmp_path / "frame.png")
    write_files(tmp_path, {"rig.json": {"sensor": "IMX250MZR"} | rig_config})
    views, from_srgb = read_pair(list_pairs(frame, frame)[""])
    filter_columns = {0: 380, 45: 1000, 90: 1555, 135: 2110}
    ratio = {
        label: (views.left / views.left_cross)[1050:1150, x - 50 : x + 50].mean() for label, x in filter_columns.items()
    }
    assert ratio[transmitted_deg] > 2 and ratio[(transmitted_deg + 90) % 180] < 0.5
    assert ratio[(transmitted_deg + 45) % 180] == approx(1, abs=0.3) and not from_srgb
