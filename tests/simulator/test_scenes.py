from dataclasses import replace

import cv2
import numpy as np
import pytest
from pytest import approx

from raystereo.errors import SettingsError
from raystereo.scene import POLARIZED, UNPOLARIZED, ObjectKind
from raystereo.simulator.renderer import render_world
from raystereo.simulator.rng import SceneRng
from raystereo.simulator.rooms import build_room_world
from raystereo.simulator.scenes import render_glass_scene, render_opaque_scene, render_scene
from raystereo.simulator.sensor import Sensor
from raystereo.simulator.settings import OBJECT_NAMES, RigSettings
from tests.support.worlds import build_open_world, build_pane, build_wall

RIG = RigSettings(size="96x64")
GLASS_KINDS = range(ObjectKind.FRAMED_PANE, ObjectKind.GLASS_WALL + 1)
NOISELESS_RIG = replace(
    RIG,
    kind="dual",
    full_well_e=[1e12],
    light_level=[1],
    bit_depth=16,
    exposure=[0.1],
    **{name: [0] for name in ("read_noise_e", "gain_mismatch", "colour_mismatch", "blur_px", "defocus_px")},
    **{name: [0] for name in ("vignetting", "vignetting_mismatch", "black_level")},
)


@pytest.fixture(scope="module")
def scenes():
    return [render_glass_scene(RIG, 0, index) for index in range(200)]


def capture_scene(world, rig):
    rng = SceneRng(0)
    return render_scene(world, Sensor.sample_from_rig(rng, rig), rng, rig, 0)


def test_scene_depends_only_on_seed_and_index(scenes):
    rerendered = render_glass_scene(RIG, 0, 150)
    assert np.array_equal(rerendered.views[POLARIZED].right, scenes[150].views[POLARIZED].right)
    assert not np.array_equal(render_glass_scene(RIG, 1, 150).disparity, rerendered.disparity)


def test_twin_is_mean_of_both_analyzers_at_each_viewpoint():
    for index in range(5):
        polarized, twin = render_glass_scene(NOISELESS_RIG, 0, index).views.values()
        for parallel, cross, mean in (
            (polarized.left, polarized.left_cross, twin.left),
            (polarized.right_parallel, polarized.right, twin.right),
        ):
            unclipped = np.maximum(parallel, cross) < 1
            assert np.abs((parallel + cross) / 2 - mean)[unclipped].max() < 1e-4


@pytest.mark.parametrize("kind", ["asymmetric", "dual"])
def test_scene_equals_twin_including_noise_without_polarization(kind):
    probabilities = {name: 0.5 for name in vars(RIG) if name.endswith("_probability")}
    for index in range(20):
        polarized, twin = render_glass_scene(
            replace(RIG, kind=kind, polarization=False, **probabilities), 0, index
        ).views.values()
        assert all(np.array_equal(a, b) for a, b in zip(polarized, twin, strict=True))


@pytest.mark.parametrize("light_gain", [1, 4])
def test_sensor_noise_matches_shot_and_read_noise_at_twin_light_gain(light_gain):
    rig = replace(NOISELESS_RIG, full_well_e=[5000], read_noise_e=[10], twin_light_gain=light_gain)
    polarized, twin = capture_scene(build_open_world(build_wall(), size=(96, 64)), rig).views.values()
    assert polarized.left.std() == approx(np.sqrt(500 + 100) / 5000, rel=0.03)
    assert twin.left.std() == approx(np.sqrt(500 * light_gain + 100) / (5000 * light_gain), rel=0.03)
    assert abs(np.corrcoef(polarized.left.ravel(), polarized.left_cross.ravel())[0, 1]) < 0.03


def test_sensor_applies_colour_exposure_gain_and_bit_depth():
    rig = replace(NOISELESS_RIG, gain_mismatch=[0.2], colour=False, exposure=[0.5], bit_depth=8)
    polarized = capture_scene(build_open_world(build_wall()), rig).views[POLARIZED]
    assert polarized.left.shape == (32, 48, 1)
    assert (polarized.left.mean(), polarized.right.mean()) == approx((0.5, 0.6), abs=0.003)
    assert np.allclose(polarized.left * 255, np.rint(polarized.left * 255), atol=1e-4)


def test_analyzer_leakage_matches_extinction_ratio():
    world = build_open_world(build_pane(0, half_size=1.0), lamp=1.0, ambient=0.0, size=(49, 33), baseline=1e-9)
    polarized = capture_scene(world, replace(NOISELESS_RIG, extinction_ratio=[20])).views[POLARIZED]
    assert polarized.left[16, 24, 0] / polarized.left_cross[16, 24, 0] == approx(20, rel=0.01)


def test_labels_match_closed_form_for_pane_in_front_of_wall():
    scene = capture_scene(build_open_world(build_pane(0, half_size=0.08), build_wall(2.0)), NOISELESS_RIG)
    assert scene.glass.any() and not scene.glass.all()
    assert scene.disparity[scene.glass] == approx(60 * 0.065 / 0.5)
    assert scene.disparity[~scene.glass] == approx(60 * 0.065 / 2.0)
    assert scene.see_through == approx(60 * 0.065 / 2.0)
    assert (scene.kind[scene.glass] == ObjectKind.FRAMED_PANE).all()
    assert scene.incidence[0, 0] == round(np.degrees(np.arctan(np.hypot(23.5, 15.5) / 60)))
    # Two columns fall outside the right view, and the pane occludes 7.8 − 1.95 more.
    assert scene.occluded[16].sum() == 2 + 6


def test_disparity_warps_right_view_onto_left():
    def compute_warp_error(scene, offset):
        views = scene.views[UNPOLARIZED]
        rows, columns = np.indices(scene.disparity.shape, np.float32)
        warped = cv2.remap(
            views.right, columns - np.nan_to_num(scene.disparity) + np.float32(offset), rows, cv2.INTER_LINEAR
        )
        return np.abs(np.atleast_3d(warped) - views.left)[~scene.occluded & scene.valid_mask].mean()

    opaque_scenes = [render_opaque_scene("96x64", 0, index) for index in range(20)]
    errors = {offset: sum(compute_warp_error(scene, offset) for scene in opaque_scenes) for offset in (-0.25, 0, 0.25)}
    assert min(errors, key=errors.get) == 0


def test_opaque_scenes_lack_glass_and_polarization_and_vary_in_disparity():
    opaque_scenes = [render_opaque_scene("96x64", 0, index) for index in range(200)]
    assert all(list(scene.views) == [UNPOLARIZED] for scene in opaque_scenes)
    assert all(np.isfinite(scene.views[UNPOLARIZED][:2]).all() for scene in opaque_scenes)
    kinds = set(np.unique([scene.kind for scene in opaque_scenes]))
    assert ObjectKind.EMPTY_FRAME in kinds and not kinds & set(GLASS_KINDS)
    max_disparities = [np.nanmax(scene.disparity) for scene in opaque_scenes]
    assert min(max_disparities) < 2 and 26 < max(max_disparities) <= 0.5 * 96
    assert 1e-4 < min(np.nanmin(scene.disparity) for scene in opaque_scenes) < 0.1


def test_stage1_room_is_stage2_room_without_glass():
    rig = replace(RIG, objects=["framed_pane", "door", "glass_wall"], working_distance_m=[0.5, 3])
    for seed in range(20):
        with_glass, without_glass = (build_room_world(SceneRng(seed), rig, omit) for omit in (False, True))
        expected = [primitive.material for primitive in with_glass.primitives if not primitive.material.glass]
        assert [primitive.material for primitive in without_glass.primitives] == expected


def test_glass_scenes_cover_every_object_kind_and_label_every_pixel(scenes):
    assert set(np.unique([scene.kind for scene in scenes])) == set(ObjectKind)
    assert 0.15 < np.mean([scene.glass for scene in scenes]) < 0.3
    for scene in scenes:
        assert scene.disparity.min() > 0.1 and (scene.see_through <= scene.disparity).all()
        assert np.array_equal(scene.glass, np.isin(scene.kind, GLASS_KINDS))


@pytest.mark.parametrize("distance", [0.3, 2.0, 10.0])
@pytest.mark.parametrize(
    ("name", "min_height", "max_height"),
    [("door", 1.8, 2.2), ("bottle", 0.2, 0.35), ("cup", 0.08, 0.15), ("frameless_pane", 0.15, 1.5)],
)
def test_objects_have_true_size_at_any_distance(name, min_height, max_height, distance):
    rig = replace(RIG, objects=[name], working_distance_m=[distance])
    primitives = [primitive for seed in range(10) for primitive in build_room_world(SceneRng(seed), rig).primitives]
    heights = [2 * primitive.half_size[1] for primitive in primitives if primitive.material.glass]
    assert min_height <= min(heights) <= max(heights) <= max_height


@pytest.mark.parametrize("name", OBJECT_NAMES)
def test_rig_objects_selects_glass_kinds(name):
    kinds = np.unique([render_glass_scene(replace(RIG, objects=[name]), 0, index).kind for index in range(12)])
    assert set(kinds) & set(GLASS_KINDS) - {ObjectKind.TINTED_PANE} == {ObjectKind[name.upper()]}


@pytest.mark.parametrize("setting", [{"objects": []}, {"objects": ["doors"]}, {"jpeg_probability": 2}, {"dust": [-1]}])
def test_invalid_rig_setting_is_rejected_by_name(setting):
    with pytest.raises(SettingsError, match=f"rig.{next(iter(setting))}"):
        RigSettings(**setting)


def test_cues_are_off_at_zero():
    probabilities = {name: 0 for name in vars(RIG) if name.endswith("_probability")}
    rig = replace(RIG, dust=[0], daylight_polarization=[0], **probabilities)
    for seed in range(30):
        world = build_room_world(SceneRng(seed), rig)
        materials = [primitive.material for primitive in world.primitives]
        assert not any(item.glossy or item.metallic or item.emission or item.dust for item in materials)
        assert not any(light.polarization for light in world.lights[:-1])


def test_sensor_applies_vignetting_colour_mismatch_and_black_level():
    rig = replace(NOISELESS_RIG, vignetting=[0.3], vignetting_mismatch=[0.1], colour_mismatch=[0.2], black_level=[0.02])
    left, right = (
        np.array(capture_scene(build_open_world(build_wall(), size=(49, 33)), rig).views[POLARIZED][:2]) - 0.02
    )
    assert (left[0, 0] / left[16, 24], right[0, 0] / right[16, 24]) == (approx(0.7, abs=1e-3), approx(0.6, abs=1e-3))
    assert right[16, 24] / left[16, 24] == approx([1.2, 1, 1.2], abs=1e-3)


def test_row_offset_and_roll_shift_only_right_view():
    world = build_open_world(build_wall()._replace(centre=np.array([0, 3, 2.5])))
    left, right = render_world(replace(world, cameras=replace(world.cameras, right_y_offset_px=2.0, right_roll=0.05)))
    assert (left.primitive_index.argmax(axis=0) == 16).all()
    assert list(right.primitive_index.argmax(axis=0)[[4, 24, 44]]) == [17, 18, 19]


def test_projector_dots_match_at_surface_disparity():
    world = build_open_world(build_wall(60 * 0.065 / 4), size=(96, 64))
    left, right = capture_scene(world, replace(NOISELESS_RIG, projector_probability=1)).views[UNPOLARIZED][:2]
    assert left.std() > 0.005
    assert left[:, 4:] == approx(right[:, :-4], abs=1e-3)


def test_border_is_black_and_unlabelled():
    scene = render_glass_scene(replace(RIG, border_probability=1), 0, 0)
    border = ~scene.valid_mask
    assert 0 < border.mean() < 0.3 and not scene.glass[border].any() and np.isnan(scene.see_through[border]).all()
    assert not any(views.left[border].any() for views in scene.views.values())


@pytest.mark.parametrize("colour", [True, False])
def test_jpeg_keeps_views_linear(colour):
    original, compressed = (
        render_glass_scene(replace(RIG, colour=colour, jpeg_probability=probability), 0, 0).views[POLARIZED].left
        for probability in (0, 1)
    )
    assert compressed.dtype == np.float32 and not np.array_equal(original, compressed)
    assert compressed.mean((0, 1)) == approx(original.mean((0, 1)), rel=0.03)


def test_frame_presence_does_not_imply_glass(scenes):
    empty_count, filled_count = (
        sum((scene.kind == kind).any() for scene in scenes) for kind in (ObjectKind.EMPTY_FRAME, ObjectKind.FRAME)
    )
    assert 0.25 < empty_count / (empty_count + filled_count) < 0.5


def test_renderer_adds_no_bias_or_noise_behind_glass():
    """Non-absorbing glass of refractive index 1 has no optical effect, so any difference is a rendering artifact."""
    world = build_room_world(SceneRng(3), RIG)
    opaque = [primitive for primitive in world.primitives if not primitive.material.glass]
    null_pane = build_pane(10, depth=0.1, half_size=0.2)
    null_pane = null_pane._replace(material=null_pane.material._replace(refractive_index=1.0))
    without_pane, with_pane = (
        render_world(replace(world, primitives=primitives))[0] for primitives in (opaque, [*opaque, null_pane])
    )
    assert (with_pane.primitive_index == len(opaque)).mean() > 0.9
    assert np.percentile(np.abs(with_pane.total - without_pane.total), 99) < 1e-5
