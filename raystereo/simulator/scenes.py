"""Renders labelled scenes. A scene depends only on its settings, seed and index, so any process can render it."""

from dataclasses import replace

import numpy as np

from raystereo.scene import Array, Scene
from raystereo.simulator.opaque_worlds import build_opaque_world, sample_opaque_rig
from raystereo.simulator.renderer import render_world
from raystereo.simulator.rng import SceneRng
from raystereo.simulator.rooms import build_room_world
from raystereo.simulator.sensor import VIEW_LAYOUT, Sensor, capture_views, project_dots, sample_border_mask
from raystereo.simulator.settings import RigSettings
from raystereo.simulator.world import World


def render_opaque_scene(size: str, seed: int | str, index: int) -> Scene:
    rng = SceneRng(f"plain/{seed}/{index}")
    rig = sample_opaque_rig(rng, size)
    sensor = Sensor.sample_from_rig(rng, rig)
    if rng.sample_bernoulli(0.35):  # expose for the darker parts, and saturate the rest
        sensor = replace(sensor, exposure_percentile=rng.uniform(65, 95))
    return render_scene(build_opaque_world(rng, rig), sensor, rng, None, index)


def render_glass_scene(rig: RigSettings, seed: int | str, index: int) -> Scene:
    rng = SceneRng(f"glass/{seed}/{index}")
    return render_scene(build_room_world(rng, rig), Sensor.sample_from_rig(rng, rig), rng, rig, index)


def render_scene(world: World, sensor: Sensor, rng: SceneRng, rig: RigSettings | None, index: int) -> Scene:
    left, right = render_world(world)
    array_rng = np.random.default_rng(rng.getrandbits(64))
    if sensor.has_projector:
        project_dots((left, right), world.cameras, array_rng)
    views = capture_views((left, right), sensor, array_rng, rig)
    focal_times_baseline = float(world.cameras.focal_px * world.cameras.baseline_m)
    disparity, right_disparity = focal_times_baseline / left.depth, focal_times_baseline / right.depth
    if sensor.has_border:
        borders = [sample_border_mask(array_rng, *disparity.shape) for _ in range(2)]
        for light_views in views.values():
            for view, (camera, _) in zip(light_views, VIEW_LAYOUT, strict=True):
                if view is not None:
                    view[borders[camera]] = 0
        right_disparity[borders[1]] = np.inf
    occluded = _compute_occlusion_mask(disparity, right_disparity)
    if sensor.has_border:
        disparity[borders[0]], left.opaque_depth[borders[0]], left.primitive_index[borders[0]] = np.nan, np.nan, -1
    # The extra last element is selected by index -1, where the ray hit nothing.
    is_glass = np.array([primitive.material.glass for primitive in world.primitives] + [False])
    kinds = np.array([primitive.kind for primitive in world.primitives] + [0], np.uint8)
    return Scene(
        name=f"scene_{index:05d}",
        views=views,
        disparity=disparity,
        glass=is_glass[left.primitive_index] if rig else None,
        see_through=focal_times_baseline / left.opaque_depth if rig else None,
        occluded=occluded,
        kind=kinds[left.primitive_index],
        incidence=np.rint(np.degrees(np.arccos(left.cosine.clip(0, 1)))).astype(np.uint8),
    )


def _compute_occlusion_mask(left_disparity: Array, right_disparity: Array) -> Array:
    """Return the mask of left pixels whose match is outside the right view or occluded in it.

    An occluder must be nearer by more than one pixel of disparity. All arrays are (H, W).
    """
    right_column = np.rint(np.arange(left_disparity.shape[1], dtype=np.float32) - left_disparity).astype(np.intp)
    return (right_column < 0) | (np.take_along_axis(right_disparity, right_column.clip(0), axis=1) > left_disparity + 1)
