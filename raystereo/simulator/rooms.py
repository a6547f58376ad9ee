"""Furnished rooms at true scale, with glass for Stage 2 or without it for Stage 1."""

import math

import numpy as np

from raystereo.scene import Array, ObjectKind
from raystereo.simulator import materials
from raystereo.simulator import world as shapes
from raystereo.simulator.builder import DOWN, IDENTITY, WorldBuilder, sample_cameras
from raystereo.simulator.foreground import (
    CURVED_NAMES,
    GLASS_PROBABILITY,
    OBJECT_TYPES,
    WALL_NAMES,
    Footprint,
    ObjectPlacement,
)
from raystereo.simulator.optics import compute_polarizer_efficiency
from raystereo.simulator.rng import SceneRng
from raystereo.simulator.settings import RigSettings
from raystereo.simulator.world import Light, World, build_rotation

_LAMP_SETBACK_M = 0.02


def sample_lamp(rng: SceneRng, rig: RigSettings) -> Light:
    """Return the rig's lamp, in camera coordinates."""
    width, offset, strength = map(rng.sample_range, (rig.lamp_width_m, rig.lamp_offset_m, rig.lamp_strength))
    polarization = compute_polarizer_efficiency(rng.sample_range(rig.extinction_ratio)) * rig.polarization
    azimuth = rng.sample_angle(180)
    centre = (offset * math.cos(azimuth), offset * math.sin(azimuth), -_LAMP_SETBACK_M)
    return Light(centre, (width / 2, width / 3), IDENTITY, (strength, strength, strength), polarization)


def _add_support(builder: WorldBuilder, footprint: Footprint, surface_y: float) -> None:
    """Add a post or a pedestal from an object's base down to `surface_y`. Some panes hang without one."""
    rng, half_height = builder.rng, (surface_y - footprint.base[1]) / 2
    if half_height < 1e-3 or (footprint.is_pane and rng.sample_bernoulli(0.35)):
        return
    radius = footprint.radius * (rng.uniform(0.04, 0.12) if footprint.is_pane else rng.uniform(1.0, 1.8))
    builder.add_primitive(
        rng.choice((shapes.BOX, shapes.CYLINDER)),
        footprint.base + DOWN * half_height,
        (radius, half_height, radius),
        build_rotation(rng.sample_angle(45)),
        builder.sample_material(builder.get_depth(footprint.base)),
    )


def _add_table(builder: WorldBuilder, footprints: list[Footprint], top_y: float, floor_y: float, near: float) -> None:
    """Add a table or a cabinet under `footprints`, with a mat and small items on it."""
    rng, bases = builder.rng, np.array([footprint.base for footprint in footprints])
    depth = builder.get_depth(bases[0])
    low = bases.min(axis=0) - (rng.uniform(0.1, 0.7), 0, rng.uniform(0.1, 0.4))
    high = bases.max(axis=0) + np.array([rng.uniform(0.1, 0.7), 0, rng.uniform(0.08, 0.5)])
    low[1], high[1] = top_y, floor_y
    centre, half_size = (low + high) / 2, (high - low) / 2
    shape, opening = rng.choice((shapes.BOX, shapes.FRAME)), (1 - 0.03 / half_size[0], 1 - 0.03 / half_size[1])
    builder.add_primitive(shape, centre, half_size, IDENTITY, builder.sample_material(depth, 1.0, 0.0), None, opening)
    if rng.sample_bernoulli(0.4):
        mat_half_size = half_size * (rng.uniform(0.3, 0.8), 0, rng.uniform(0.4, 0.9)) + (0, 5e-5, 0)
        material = materials.sample_textured_material(rng, depth / builder.cameras.focal_px)
        builder.add_primitive(shapes.BOX, centre - (0, half_size[1], 0), mat_half_size, IDENTITY, material)
    for _ in range(rng.randint(0, 7)):
        base = np.array([rng.uniform(low[0], high[0]), top_y, rng.uniform(low[2], high[2])])
        item_half_size = np.array([rng.sample_log_uniform(0.02, limit) for limit in (0.08, 0.15, 0.08)])
        if all(math.dist(base[::2], item.base[::2]) > item.radius + 0.1 for item in footprints):
            builder.add_standing_object(base, item_half_size, near)


def _add_panel(builder: WorldBuilder, depth: float, min_depth: float, is_mirror: bool) -> None:
    """Add an upright mirror or screen with a bezel, on a stand."""
    rng, pixel_size_m = builder.rng, depth / builder.cameras.focal_px
    max_half_width = max(builder.get_half_width(depth) * (0.18 if is_mirror else 0.35), 0.06)
    half_width = min(rng.uniform(0.1, 0.25 if is_mirror else 0.55), max_half_width)
    half_height = half_width * (rng.uniform(0.8, 1.5) if is_mirror else 0.58)
    centre = builder.unproject_point(rng.uniform(-0.9, 0.9), rng.uniform(-0.7, 0.3), max(depth, min_depth + half_width))
    rotation = build_rotation(builder.heading + rng.sample_angle(45), rng.sample_angle(8))
    if is_mirror:
        material, kind = materials.sample_metal_material(rng, pixel_size_m, True), ObjectKind.MIRROR
    else:
        material = materials.sample_screen_material(rng, pixel_size_m, builder.rig.polarization)
        kind = ObjectKind.SCREEN
    builder.add_primitive(shapes.SHEET, centre, (half_width, half_height, 1e-3), rotation, material, kind)
    bezel = builder.sample_material(depth, metal_factor=0.0)
    bezel_half_size = (half_width * 1.08, half_height + half_width * 0.08, 0.01)
    builder.add_primitive(shapes.BOX, centre + rotation[:, 2] * 0.011, bezel_half_size, rotation, bezel)
    stand_centre = centre + rotation[:, 2] * 0.04 + (0, 1.5, 0)
    builder.add_primitive(shapes.CYLINDER, stand_centre, (0.015, 1.5, 0.015), IDENTITY, bezel)


def _add_window(builder: WorldBuilder, low: Array, high: Array) -> None:
    """Add a window to one of the four walls. It emits partly polarized daylight, and does not count as glass."""
    rng, rotation = builder.rng, build_rotation(builder.rng.randrange(4) * math.pi / 2)
    half_length, _, half_depth = np.abs(rotation.T) @ (high - low) / 2
    half_size = (min(rng.uniform(0.3, 0.9), half_length / 2), rng.uniform(0.4, 0.7))
    centre = (low + high) / 2 + rotation @ (half_length * rng.uniform(-0.5, 0.5), 0, 0.002 - half_depth)
    centre[1] = high[1] - rng.uniform(0.9, 1.2) - half_size[1]
    strength, polarization = rng.uniform(2, 6), rng.sample_range(builder.rig.daylight_polarization)
    radiance = (0.85 * strength, 0.95 * strength, 1.1 * strength)
    polarization *= builder.rig.polarization
    builder.lights.append(Light(centre, half_size, rotation, radiance, polarization, False, rng.sample_angle(90)))
    material = materials.sample_blank_material(rng, 0.01)
    builder.add_primitive(shapes.FRAME, centre, (*half_size, 0.02), rotation, material, None, (0.92, 0.92))


def furnish_room(builder: WorldBuilder, low: Array, high: Array, near: float, far: float, count: int) -> None:
    """Add up to `count` pieces of furniture beyond the depth `near`, and some pictures on the far wall."""
    rng = builder.rng
    for _ in range(count):
        half_size = np.array([rng.uniform(0.15, 0.6), rng.uniform(0.2, 1.05), rng.uniform(0.12, 0.35)])
        base = builder.unproject_point(rng.uniform(-1.1, 1.1), 0, rng.uniform(near, far) + 0.3)
        base = np.minimum(base, high - half_size)
        builder.add_standing_object(np.array([base[0], high[1], base[2]]), half_size, near)
    for _ in range(rng.randint(0, min(count, 3))):
        centre = np.array([rng.uniform(low[0], high[0]), high[1] - rng.uniform(0.8, 2.0), high[2]])
        picture_half_size = (rng.uniform(0.05, 0.5), rng.uniform(0.05, 0.4), rng.uniform(0.002, 0.03))
        builder.add_primitive(shapes.BOX, centre, picture_half_size, IDENTITY, builder.sample_material(far, 0.5, 0.0))


def build_room_world(rng: SceneRng, rig: RigSettings, omit_glass: bool = False) -> World:
    """Return a room with a door, a glass wall or one to four smaller objects at `rig.working_distance_m`."""
    min_distance, max_distance = rig.working_distance_m[0], rig.working_distance_m[-1]
    distance = rng.sample_log_uniform(min_distance, max_distance)
    weights = {name: OBJECT_TYPES[name].compute_weight(distance) for name in rig.objects}
    names = [rng.sample_weighted(weights)]
    is_wall, is_curved = names[0] in WALL_NAMES, names[0] in CURVED_NAMES
    if not is_wall:
        weights = {name: weight for name, weight in weights.items() if name not in WALL_NAMES}
        weights = {name: weight * (4 if (name in CURVED_NAMES) == is_curved else 1) for name, weight in weights.items()}
        extra_count = rng.choices(range(4), (1, 3, 4, 2) if is_curved else (4, 5, 1, 0))[0]
        names += [rng.sample_weighted(weights) for _ in range(extra_count)]
    pitch_down_deg = rng.triangular(0, 50, 8) if is_curved else rng.triangular(-10, 20, 3)
    pitch_down = math.radians(pitch_down_deg) / max(distance / 1.5, 1)
    view = build_rotation(rng.sample_angle(35), -pitch_down, rng.sample_angle(rng.choice((2, 2, 8))))
    builder = WorldBuilder(rng, rig, sample_cameras(rng, rig), view, rng.choice((0.05, 0.15, 0.15, 0.5)))

    # No supporting surface is visible nearer than this.
    min_depth = max(0.55 * distance, 1.3 * builder.cameras.baseline_m / builder.get_half_width(1.0))
    min_surface_y = max(builder.unproject_corners(min(min_depth, distance))[:, 1].max(), 0.05)
    floor_y = max(rng.uniform(0.4, 1.7), min(min_surface_y, 1.7))
    footprints: list[Footprint] = []
    depths: list[float] = []
    for name, slot in zip(names, rng.sample(range(len(names)), len(names)), strict=True):
        spread = 1.25 if is_curved else 1.6
        depth_range = max(distance / spread, min_distance), min(distance * spread, max_distance)
        depths.append(rng.sample_log_uniform(*depth_range) if depths else distance)
        image_x = 0.9 * ((2 * slot + 1 + rng.uniform(-0.4, 0.4)) / len(names) - 1)
        centre = builder.unproject_point(image_x, rng.uniform(-0.25, 0.4 if is_curved else 0.25), depths[-1])
        is_glass = rng.sample_bernoulli(GLASS_PROBABILITY)
        placement = ObjectPlacement(builder, centre, min(1 / len(names), 0.75), floor_y, is_glass, omit_glass)
        footprints.append(OBJECT_TYPES[name].add_object(placement))

    if not is_wall:
        surface_y = max(min_surface_y, *(footprint.base[1] for footprint in footprints))
        if surface_y < 1.0 and (any(name in CURVED_NAMES for name in names) or rng.sample_bernoulli(0.3)):
            floor_y = surface_y + rng.uniform(0.45, 0.9)
            _add_table(builder, footprints, surface_y, floor_y, max(0.8 * min(depths), min_depth))
        else:
            floor_y = surface_y = max(floor_y, surface_y)
        for footprint in footprints:
            _add_support(builder, footprint, surface_y)

    # A wall close behind small objects is usually blank.
    is_close = rng.sample_bernoulli(0.55 if is_curved else 0.0 if is_wall else 0.1)
    near = max(depths) * (1.05 if is_close else 1.3)
    far = near + (rng.uniform(0.05, 0.6) if is_close else rng.sample_log_uniform(0.4, 4.0) * max(distance, 1) ** 0.7)
    extents = [item.base + side * item.radius * np.array([1, 0, 1]) for item in footprints for side in (-1, 1)]
    points = np.array([*builder.unproject_corners(near), *extents, (0, 0, 0)])
    margin = builder.cameras.baseline_m + 0.02
    low = points.min(axis=0) - margin - (2.5 * rng.random() ** 2, 0, rng.uniform(0.5, 3.0))
    high = points.max(axis=0) + margin + (2.5 * rng.random() ** 2, 0, 0)
    low[1], high[1], high[2] = min(floor_y - rng.uniform(2.4, 3.4), -0.7), floor_y, max(high[2], far)
    blank = rng.sample_bernoulli(0.75 if is_close else 0.25)
    builder.add_walls(low, high, 0.8 * far, min(far, 3 * floor_y), blank)

    for is_mirror, probability in ((True, rig.mirror_probability), (False, rig.screen_probability)):
        if rng.sample_bernoulli(probability):
            _add_panel(builder, rng.uniform(distance, (near + far) / 2), min_depth, is_mirror)
    if rng.sample_bernoulli(0.5):
        _add_window(builder, low, high)
    # Sometimes add a small occluder, so that the nearest primitive is not always a foreground object.
    if rng.sample_bernoulli(0.25):
        builder.add_clutter(0.8 * min(depths), 0.7 * min(depths), 0.15)
    furnish_room(builder, low, high, near, far, rng.randint(0, 2) if is_close else rng.randint(2, 7))
    for _ in range(0 if is_close else rng.randint(0, 8)):
        builder.add_clutter(rng.uniform(near + 0.15 * (far - near), far), near, 0.3)
    world = builder.build_world(rng.uniform(0.05, 0.2) * min(far, 3.0))
    world.lights.append(sample_lamp(rng, rig))
    return world
