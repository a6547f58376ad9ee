from dataclasses import replace

import cv2
import numpy as np
import pytest
from pytest import approx

from raystereo.data.layouts import open_dataset
from raystereo.data_check.diagnosis import diagnose_scene
from raystereo.data_check.downsampling import downsample_scene
from raystereo.data_check.scene_stats import compute_scene_stats
from raystereo.scene import Scene, Views
from raystereo.simulator.opaque_worlds import build_cluttered_world
from raystereo.simulator.rng import SceneRng
from raystereo.simulator.scenes import render_glass_scene, render_opaque_scene, render_scene
from raystereo.simulator.sensor import Sensor
from raystereo.simulator.settings import RigSettings
from tests.data_check.corruptions import CORRUPTIONS, transform_label, transform_views

PASSING_VERDICTS = {"fits", "uncertain"}


def get_verdict(scene):
    return diagnose_scene(downsample_scene(scene)).verdict


def compute_stats(scene):
    return compute_scene_stats(scene, downsample_scene(scene))


@pytest.fixture(scope="module")
def opaque_scenes():
    """Cluttered, textured rooms through a clean camera. Blank or blurred scenes cannot confirm any label."""
    rig = RigSettings(size="192x128", polarization=False, metal_probability=0, light_level=[1], defocus_px=[0])
    rngs = (SceneRng(f"diagnosis/{index}") for index in range(6))
    return [
        render_scene(build_cluttered_world(rng, rig), Sensor.sample_from_rig(rng, rig), rng, None, 0) for rng in rngs
    ]


@pytest.fixture(scope="module")
def glass_scenes():
    return [render_glass_scene(RigSettings(kind="dual", size="192x128"), "fitness", index) for index in range(6)]


def test_diagnosis_confirms_valid_scenes(opaque_scenes, glass_scenes):
    # Without a mask, glass that fills the view is indistinguishable from a wrong label.
    unmasked = [replace(scene, glass=None) for scene in glass_scenes if scene.glass.mean() < 0.5]
    assert {get_verdict(scene) for scene in opaque_scenes + glass_scenes + unmasked} == {"fits"}


def test_diagnosis_does_not_flag_opaque_scenes_with_camera_defects():
    assert {get_verdict(render_opaque_scene("192x128", "fitness", index)) for index in range(20)} <= PASSING_VERDICTS


@pytest.mark.parametrize("kind", ["asymmetric", "dual"])
def test_diagnosis_does_not_flag_tiny_scenes(kind):
    rig = RigSettings(kind=kind, size="64x32")
    assert {get_verdict(render_glass_scene(rig, kind, index)) for index in range(30)} <= PASSING_VERDICTS


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_diagnosis_identifies_injected_fault(name, opaque_scenes, glass_scenes):
    corrupt, expected = CORRUPTIONS[name]
    verdicts = [get_verdict(corrupt(scene)) for scene in opaque_scenes + glass_scenes]
    assert verdicts.count(expected) >= (4 if "right view" in name else 8), verdicts


@pytest.mark.parametrize(("dataset_name", "index"), [("middlebury", 0), ("polarized", 0)])
def test_diagnosis_identifies_faults_in_real_scenes(real_data, dataset_name, index):
    scene = open_dataset(real_data / dataset_name).entries[index].read()
    expected = {name: verdict for name, (_, verdict) in CORRUPTIONS.items() if "right view" not in name}
    assert {name: get_verdict(CORRUPTIONS[name][0](scene)) for name in expected} == expected


def test_scene_stats_estimate_fault_magnitude(opaque_scenes):
    magnitudes = [
        np.median([compute_stats(CORRUPTIONS[name][0](scene)).fault_magnitude for scene in opaque_scenes])
        for name in ("labels ×2", "labels +5 px", "12 px lower")
    ]
    assert magnitudes == approx([2, 5, 12], rel=0.06)


def test_diagnosis_handles_sparse_label(opaque_scenes):
    label_mask = np.random.default_rng(0).random(opaque_scenes[0].disparity.shape) < 0.15
    sparse = transform_label(opaque_scenes[0], lambda label: np.where(label_mask, label, np.nan))
    assert (get_verdict(sparse), get_verdict(transform_label(sparse, lambda label: 2 * label))) == (
        "fits",
        "label_scale",
    )


def test_diagnosis_flags_view_or_label_of_other_scene(opaque_scenes):
    unrelated_view = opaque_scenes[0].views["unpolarized"].right
    view_verdicts = [
        get_verdict(transform_views(scene, lambda left, _: (left, unrelated_view))) for scene in opaque_scenes[1:]
    ]
    label_verdicts = [get_verdict(replace(scene, disparity=opaque_scenes[0].disparity)) for scene in opaque_scenes[1:]]
    assert (
        view_verdicts.count("unrelated_views") >= 3
        and sum(verdict not in PASSING_VERDICTS for verdict in label_verdicts) >= 3
    )


def test_diagnosis_does_not_flag_blurred_close_range_scenes():
    rig = RigSettings(blur_px=[5.0], working_distance_m=[0.15])
    assert {get_verdict(render_glass_scene(rig, "rates", index)) for index in range(25)} <= PASSING_VERDICTS


def test_diagnosis_detects_fault_only_in_twin(glass_scenes):
    twin = glass_scenes[0].views["unpolarized"]
    diagnosis = diagnose_scene(
        downsample_scene(
            replace(glass_scenes[0], views=glass_scenes[0].views | {"unpolarized": Views(twin.right, twin.left)})
        )
    )
    assert (diagnosis.verdict, diagnosis.roles) == ("swapped", ("left", "right"))


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (200, 5), (7, 7), (97, 161)])
@pytest.mark.parametrize("level", [0.0, 1.0, None], ids=["black", "flat", "noise"])
def test_diagnosis_does_not_flag_featureless_scene(shape, level):
    views = np.random.default_rng(0).random((2, *shape, 1), np.float32)
    views = views if level is None else np.full_like(views, level)
    scene = Scene("a", {"polarized": Views(*views)}, np.full(shape, 0.5, np.float32), np.indices(shape)[1] % 9 < 4)
    assert compute_stats(scene).verdict in PASSING_VERDICTS


def make_pane_scene(cue=0.0, gain=1.0, twin=False):
    """Return a wall at 4 px disparity, behind a pane at 12 px with polarization `cue` in the middle 80 columns."""
    texture = 0.2 + 0.3 * cv2.GaussianBlur(np.random.default_rng(0).random((96, 164), np.float32), (0, 0), 0.8)
    columns = np.indices((96, 160))[1]
    pane, left, right = abs(columns - 79.5) < 40, texture[:, :160, None], gain * texture[:, 4:, None]
    right_pane = abs(columns + 12 - 79.5) < 40
    views = {"polarized": Views(left * (1 + cue * pane[..., None]), right * (1 - cue * right_pane[..., None]))}
    views |= {"unpolarized": Views(left, right)} if twin else {}
    return Scene("wall", views, np.where(pane, 12, 4).astype(np.float32), pane)


@pytest.mark.parametrize("twin", [False, True])
@pytest.mark.parametrize("cue", [0.0, 0.2, -0.2])
def test_scene_stats_separate_gain_from_cue(cue, twin):
    stats = compute_stats(make_pane_scene(cue, gain=1.3, twin=twin))
    assert (stats.verdict, stats.glass_fraction, stats.right_gain) == ("fits", 0.5, approx(1.3, abs=0.01))
    assert stats.glass_cue_mean == approx(cue, abs=0.02) and stats.glass_cue_fraction == approx(
        float(cue != 0), abs=0.03
    )
    assert stats.other_cue_fraction < 0.2 and stats.glass_agreement < 0.1


def test_diagnosis_identifies_depth_stored_as_ray_length():
    texture = cv2.GaussianBlur(np.random.default_rng(0).random((96, 184), np.float32), (0, 0), 0.8)[..., None]
    views, focal_px = {"unpolarized": Views(texture[:, :160], texture[:, 24:])}, 100
    rows, columns = np.indices((96, 160), np.float32)
    ray_length = np.sqrt(1 + ((columns - 79.5) ** 2 + (rows - 47.5) ** 2) / focal_px**2)
    verdicts = [
        diagnose_scene(downsample_scene(Scene("wall", views, label), focal_px)).verdict
        for label in (24 / ray_length, np.full_like(rows, 24), np.full_like(rows, 19))
    ]
    assert verdicts[:2] == ["label_ray_length", "fits"] and verdicts[2] in ("label_scale", "label_offset")


def test_diagnosis_detects_inverted_mask():
    scene = make_pane_scene()
    narrow = abs(np.indices((96, 160))[1] - 79.5) < 30
    assert (
        get_verdict(replace(scene, disparity=np.where(narrow, 12, 4).astype(np.float32), glass=~narrow))
        == "mask_inverted"
    )


def test_scene_stats_detect_saturation_below_dtype_maximum(opaque_scenes):
    limit = np.percentile(opaque_scenes[0].views["unpolarized"].left.max(-1), 70)
    assert compute_stats(opaque_scenes[0]).saturated_fraction < 0.03
    clipped = transform_views(opaque_scenes[0], lambda *views: [np.minimum(view, limit) / 16 for view in views])
    assert compute_stats(clipped).saturated_fraction == approx(0.3, abs=0.06)
