"""The worlds and cameras of Stage 1. They have no glass or polarization, and do not depend on the user's rig."""

import math
from dataclasses import replace

import numpy as np

from raystereo.scene import Array
from raystereo.simulator import materials, textures
from raystereo.simulator import world as shapes
from raystereo.simulator.builder import HORIZONTAL, IDENTITY, WorldBuilder, sample_cameras
from raystereo.simulator.rng import SceneRng
from raystereo.simulator.rooms import build_room_world, furnish_room, sample_lamp
from raystereo.simulator.settings import Range, RigSettings, compute_focal_length
from raystereo.simulator.world import MAX_PRIMITIVES, Light, Material, World, build_rotation

_ROOM_PROBABILITY = 0.4
_MAX_DISPARITY_FRACTION = 0.33  # of the image width


def sample_opaque_rig(rng: SceneRng, size: str) -> RigSettings:
    """Return a random rig. Each strong camera defect affects a minority of scenes, so most stay clean and sharp."""

    def choose_range(probability: float, strong: Range, mild: Range) -> Range:
        return strong if rng.sample_bernoulli(probability) else mild

    field_of_view_deg, distance = rng.triangular(28, 95, 58), rng.sample_log_uniform(0.3, 4.0)
    disparity_fraction = rng.sample_log_uniform(0.02, 0.22)
    has_projector = rng.sample_bernoulli(0.07)
    return RigSettings(
        size=size,
        colour=rng.sample_bernoulli(0.25 if has_projector else 0.78),
        field_of_view_deg=[field_of_view_deg],
        baseline_m=[min(disparity_fraction * distance / compute_focal_length(1, field_of_view_deg), 1.0)],
        working_distance_m=[0.8 * distance, 1.25 * distance],
        lamp_strength=choose_range(0.5, [2, 12], [0, 2]),
        polarization=False,
        glossy_probability=rng.choice((0.05, 0.2, 0.4)),
        metal_probability=rng.choice((0.0, 0.1)),
        exposure=choose_range(0.12, [0.04, 0.3], [0.3, 1.05]),
        full_well_e=[5000, 50000],
        read_noise_e=[1, 6],
        light_level=choose_range(0.15, [0.015, 0.3], [0.4, 1]),
        gain_mismatch=choose_range(0.2, [-0.3, 0.3], [-0.05, 0.05]),
        colour_mismatch=choose_range(0.2, [-0.1, 0.1], [-0.015, 0.015]),
        blur_px=choose_range(0.1, [0.8, 1.6], [0.2, 0.7]),
        defocus_px=choose_range(0.1, [0, 2], [0, 0.3]),
        vignetting=choose_range(0.25, [0.2, 0.65], [0, 0.2]),
        vignetting_mismatch=choose_range(0.2, [-0.1, 0.1], [-0.02, 0.02]),
        row_offset_px=choose_range(0.2, [-1, 1], [-0.15, 0.15]),
        roll_deg=choose_range(0.2, [-0.15, 0.15], [-0.02, 0.02]),
        black_level=choose_range(0.2, [0, 0.04], [0]),
        jpeg_probability=0.15,
        border_probability=0.08,
        projector_probability=float(has_projector),
    )


def _create_builder(rng: SceneRng, rig: RigSettings, pitch_down_deg: float, max_roll_deg: float) -> WorldBuilder:
    view = build_rotation(rng.sample_angle(45), -math.radians(pitch_down_deg), rng.sample_angle(max_roll_deg))
    return WorldBuilder(rng, rig, sample_cameras(rng, rig), view)


def _set_baseline(builder: WorldBuilder, near: float, small_range_probability: float) -> None:
    """Choose the disparity at the depth `near`: from a few pixels up to a third of the width."""
    rng, cameras = builder.rng, builder.cameras
    if rng.sample_bernoulli(small_range_probability):
        fraction = rng.sample_log_uniform(0.007, 0.06)
    else:
        fraction = rng.uniform(0.05, _MAX_DISPARITY_FRACTION)
    builder.cameras = replace(cameras, baseline_m=fraction * cameras.width * near / cameras.focal_px)


def _add_rods(builder: WorldBuilder, near: float, far: float, count: int) -> None:
    """Add rods and wires of 1 to 8 pixels. They are either parallel and evenly spaced, or independent."""
    rng, is_row = builder.rng, builder.rng.sample_bernoulli(0.3)
    step = np.array([rng.uniform(0.05, 0.25), rng.uniform(-0.03, 0.03), rng.uniform(0, 0.04)])
    for index in range(count):
        if index == 0 or not is_row:
            depth = 1 / rng.uniform(1 / min(far, 4 * near), 1 / (1.1 * near))
            position = np.array([rng.uniform(-1, 0 if is_row else 1), rng.uniform(-0.8, 0.8), 1.0])
            radius = depth / builder.cameras.focal_px * rng.sample_log_uniform(0.6, 4)
            half_length = builder.get_half_width(depth) * rng.uniform(0.3, 1.5)
            max_pitch = math.asin(min((depth - near) / half_length, 0.7))
            roll = rng.sample_angle(rng.choice((5, 25, 90)))
            rotation = builder.view @ build_rotation(roll=roll) @ build_rotation(pitch=rng.uniform(-1, 1) * max_pitch)
            material = builder.sample_material(depth)
        centre = builder.unproject_point(position[0], position[1], position[2] * depth)
        builder.add_primitive(shapes.CYLINDER, centre, (radius, half_length, radius), rotation, material)
        position = position + step


def _add_large_pattern(builder: WorldBuilder, near: float, far: float) -> None:
    """Add a large fence or grille, or a board with a regular pattern and a plain border."""
    rng, cameras = builder.rng, builder.cameras
    depth = near * rng.sample_log_uniform(1.15, max(min(0.7 * far / near, 3.0), 1.2))
    half_size = builder.get_half_width(depth) * np.array([rng.uniform(0.3, 0.85), rng.uniform(0.2, 0.55)])
    angles = np.array([rng.sample_angle(50), rng.sample_angle(30), rng.sample_angle(rng.choice((1, 10, 45)))])
    while np.abs(build_rotation(*angles)[2, :2]) @ half_size > depth - near:
        angles *= 0.8
    rotation = builder.view @ build_rotation(*angles)
    centre = builder.unproject_point(rng.uniform(-0.5, 0.5), rng.uniform(-0.4, 0.5), depth)
    pixel_size_m, plain = depth / cameras.focal_px, materials.sample_blank_material(rng, depth / cameras.focal_px)
    if rng.sample_bernoulli(0.3):
        stencil = builder.sample_stencil(depth, is_grille=True)
        builder.add_primitive(shapes.PERFORATED_SHEET, centre, (*half_size, 1e-3), rotation, plain, stencil=stencil)
        builder.add_primitive(shapes.FRAME, centre, (*half_size, pixel_size_m), rotation, plain, None, (0.97, 0.96))
        return
    is_chessboard = rng.sample_bernoulli(0.5)
    period_px = rng.sample_log_uniform(8, max(cameras.width / 5, 9))
    patterns = [textures.CHESSBOARD_INDEX] if is_chessboard else textures.REGULAR_INDICES
    material = materials.sample_regular_material(rng, pixel_size_m, period_px, patterns)
    if is_chessboard:
        square_m, ink = period_px * pixel_size_m / 2, rng.sample_colour(rng.uniform(0.01, 0.1), 0.1)
        half_size = np.ceil(half_size / square_m - 0.5).clip(1) * square_m
        material = plain._replace(
            secondary_colour=ink,
            pattern=material.pattern,
            pattern_tiles_per_m=material.pattern_tiles_per_m,
            texture_axis=(1.0, 0.0),
            texture_offset=(0.0, 0.0),
        )
    builder.add_primitive(shapes.SHEET, centre, (*half_size, 1e-3), rotation, material)
    board_half_size = (*(half_size + half_size[0] * rng.uniform(0.02, 0.15)), pixel_size_m)
    builder.add_primitive(shapes.BOX, centre + rotation[:, 2] * 1.01 * pixel_size_m, board_half_size, rotation, plain)


def _add_difficult_objects(builder: WorldBuilder, near: float, far: float, pattern_probability: float) -> None:
    if builder.rng.sample_bernoulli(pattern_probability):
        _add_large_pattern(builder, near, far)
    if builder.rng.sample_bernoulli(0.45):
        _add_rods(builder, near, far, builder.rng.randint(1, 12))


def build_cluttered_world(rng: SceneRng, rig: RigSettings) -> World:
    """Return a box of walls at any angle, with up to 58 floating and standing objects. The nearest depth is 1."""
    builder = _create_builder(rng, rig, rng.triangular(-20, 65, 8), rng.choice((3, 10, 40)))
    builder.blank_probability = rng.choice((0.03, 0.15, 0.4))
    _set_baseline(builder, 1.0, 0.15)
    far = rng.sample_log_uniform(1.5, 10.0)
    # The nearest visible point of a wall lies on a corner ray of the view frustum.
    corners, margin = builder.unproject_corners(1.0), builder.cameras.baseline_m
    low = np.minimum(corners.min(axis=0), 0) - margin
    low -= far * np.array([rng.uniform(0, 0.7), rng.uniform(0.15, 0.6), rng.uniform(0.3, 0.7)])
    high = np.maximum(corners.max(axis=0), 0.6 * margin)
    high += (far * rng.uniform(0, 0.7), 0.4 * far * rng.random() ** 3, max(far - high[2], 0))
    builder.add_walls(low, high, 0.8 * far, math.sqrt(far), blank=rng.sample_bernoulli(0.25))
    _add_difficult_objects(builder, 1.0, far, 0.3)
    count = rng.randint(6, 24) if rng.sample_bernoulli(0.55) else MAX_PRIMITIVES - len(builder.primitives)
    max_width_fraction, standing_probability = rng.uniform(0.25, 0.8 if count < 25 else 0.5), rng.uniform(0, 0.7)
    for _ in range(count):
        depth = 1 / rng.uniform(1 / far, 1 / 1.15)
        if rng.sample_bernoulli(standing_probability):
            x, _, z = builder.unproject_point(rng.uniform(-1, 1), 0, depth)
            half_size = builder.get_half_width(depth) * np.array([rng.uniform(0.04, size) for size in (0.3, 0.5, 0.2)])
            builder.add_standing_object(np.array([x, high[1], z]), half_size, 1.0)
        else:
            builder.add_clutter(depth, 1.0, max_width_fraction)
    world = builder.build_world(rng.uniform(0.05, 0.3) if rng.sample_bernoulli(0.5) else 0.0)
    if rng.sample_bernoulli(0.6):
        world.lights.append(sample_lamp(rng, replace(rig, lamp_width_m=[1.0], lamp_offset_m=[0, 1.0])))
    return world


def _build_blank_world(rng: SceneRng, rig: RigSettings) -> World:
    """Return a room or a corridor in which nearly every surface is blank, and only edges and shading give depth."""
    builder = _create_builder(rng, rig, rng.triangular(-15, 40, 5), rng.choice((2, 10)))
    builder.blank_probability = rng.choice((0.7, 0.9, 1.0))
    near = rng.sample_log_uniform(0.6, 2.5)
    far = near * rng.sample_log_uniform(1.3, 6.0)
    _set_baseline(builder, near, 0.3)
    corners, margin = builder.unproject_corners(near), builder.cameras.baseline_m
    low = np.minimum(corners.min(axis=0), -margin) - (2 * rng.random() ** 2, rng.uniform(0.3, 1.5), 1.5)
    high = np.maximum(corners.max(axis=0), margin) + np.array([2 * rng.random() ** 2, rng.uniform(0, 0.7), 0])
    high[2] = max(high[2] * 1.1, far)
    builder.add_walls(low, high, 0.8 * far, math.sqrt(near * far), blank=True)
    furnish_room(builder, low, high, near, far, rng.randint(2, 10))
    _add_difficult_objects(builder, near, far, 0.15)
    for _ in range(rng.randint(1, 6)):
        builder.add_clutter(1 / rng.uniform(1 / far, 1 / (1.15 * near)), near, 0.3)
    world = builder.build_world(near * rng.uniform(0.1, 0.4))
    world.lights.append(sample_lamp(rng, replace(rig, lamp_offset_m=[0, 1.5])))
    return world


def _add_sky(builder: WorldBuilder, sky_depth: float) -> None:
    """Add an emissive backdrop, ambient light and usually a sun, which stays in front of the backdrop."""
    rng, is_sunny = builder.rng, builder.rng.sample_bernoulli(0.65)
    half_size = 1.5 * builder.get_half_width(sky_depth) * max(builder.cameras.height / builder.cameras.width, 1)
    horizon = rng.sample_colour(rng.uniform(0.7, 1.0), 0.15)
    blue = (rng.uniform(0.05, 0.4), rng.uniform(0.25, 0.55), rng.uniform(0.6, 1.0))
    is_cloudy = rng.sample_bernoulli(0.25)
    colour, secondary_colour = rng.choice(((horizon, horizon), (blue, blue), (blue, horizon), (blue, horizon)))
    sky = Material(
        colour,
        secondary_colour,
        rng.choice(textures.NOISE_INDICES + textures.SMOOTH_INDICES) if is_cloudy else textures.GRADIENT_INDEX,
        rng.uniform(0.15, 0.5) / half_size,
        emission=rng.sample_log_uniform(0.4, 3.0),
    )
    centre = builder.unproject_point(0, 0, sky_depth)
    builder.add_primitive(shapes.SHEET, centre, (half_size, half_size, 1e-3), builder.view, sky)
    ambient = rng.sample_log_uniform(0.05, 0.5) if is_sunny else rng.uniform(0.4, 0.7)
    builder.ambient = (0.9 * ambient, ambient, 1.15 * ambient)
    rotation = build_rotation(rng.sample_angle(180), -math.radians(rng.uniform(20, 75)))
    distance, angular_size = 0.8 * sky_depth, 0.04 if is_sunny else 0.3
    strength = ambient + (rng.uniform(1, 2.5) if is_sunny else 0.7) * math.pi / (4 * angular_size**2)
    builder.lights.append(
        Light(
            -distance * rotation[:, 2],
            (distance * angular_size, distance * angular_size),
            rotation,
            (strength, 0.95 * strength, 0.85 * strength),
            casts_shadows=is_sunny,
            gobo=rng.choice(textures.FOLIAGE_INDICES + textures.SMOOTH_INDICES),
            gobo_tiles_per_m=rng.sample_bernoulli(0.25) / rng.uniform(6, 25),
        )
    )


def _sample_natural_material(builder: WorldBuilder, depth: float) -> Material:
    """Return the strong, fine texture of leaves, grass or gravel."""
    rng = builder.rng
    material = materials.sample_textured_material(rng, depth / builder.cameras.focal_px)
    return material._replace(
        colour=rng.sample_colour(rng.uniform(0.02, 0.15), 0.5),
        secondary_colour=(rng.uniform(0.15, 0.5), rng.uniform(0.3, 0.55), rng.uniform(0.05, 0.35)),
        grain_contrast=rng.sample_colour(rng.uniform(0.3, 0.9), 0.2),
    )


def _add_tree(builder: WorldBuilder, base: Array, depth: float) -> None:
    """Add a bush, or a trunk with a crown. The foliage is two perforated sheets."""
    rng = builder.rng
    radius, trunk_height = min(rng.uniform(0.5, 3.0), 0.3 * depth), rng.choice((0.0, rng.uniform(1.5, 5.0)))
    if trunk_height:
        half_size = (trunk_radius := min(rng.uniform(0.04, 0.25), 0.04 * depth), trunk_height + radius, trunk_radius)
        rotation = build_rotation(builder.heading, roll=rng.sample_angle(8))
        builder.add_primitive(shapes.CYLINDER, base, half_size, rotation, _sample_natural_material(builder, depth))
    for _ in range(2):
        centre = base + radius * np.array([rng.uniform(-0.5, 0.5), -rng.uniform(0.2, 0.9), 0]) - (0, trunk_height, 0)
        rotation = build_rotation(builder.heading + rng.sample_angle(45), rng.sample_angle(30), rng.sample_angle(45))
        stencil = (rng.choice(textures.FOLIAGE_INDICES), builder.sample_stencil(depth, False)[1])
        material = _sample_natural_material(builder, depth)
        builder.add_primitive(
            shapes.PERFORATED_SHEET, centre, (radius, radius, 1e-3), rotation, material, stencil=stencil
        )


def _add_building(builder: WorldBuilder, base: Array, depth: float, near: float) -> None:
    """Add a building behind `base`, with ledges or pillars."""
    rng, pixel_size_m = builder.rng, depth / builder.cameras.focal_px
    half_size = np.array([rng.uniform(2, 14), rng.uniform(1.3, 9), rng.uniform(2, 10)])
    centre = base - (0, half_size[1], 0)
    clearance = depth - np.abs(builder.view[:, 2]) @ half_size + half_size[1] * -builder.view[1, 2] - 1.3 * near - 0.5
    centre += build_rotation(builder.heading)[:, 2] * max(-clearance, 0) * 1.2
    material = builder.sample_material(depth, 0.2, 0.0)
    if rng.sample_bernoulli(0.65):
        patterns = textures.FACADE_INDICES if rng.sample_bernoulli(0.8) else textures.GRILLE_INDICES
        material = materials.sample_regular_material(rng, pixel_size_m, 1.5 * builder.sample_period_px(), patterns)
    builder.add_primitive(shapes.BOX, centre, half_size, IDENTITY, material)
    trim, axis, count = builder.sample_material(depth, 0.2, 0.0), rng.randrange(2), rng.randint(0, 3)
    for index in range(count):
        trim_half_size = half_size + 0.2
        trim_half_size[axis] = 0.15
        offset = IDENTITY[axis] * half_size * (2 * index / count - 1)
        builder.add_primitive(shapes.BOX, centre + offset, trim_half_size, IDENTITY, trim)


def _build_outdoor_world(rng: SceneRng, rig: RigSettings) -> World:
    """Return ground up to the horizon under a sky, with buildings, trees and smaller objects."""
    builder = _create_builder(rng, rig, rng.triangular(-20, 25, 2), rng.choice((2, 2, 12)))
    ground_y = rng.uniform(0.4, 2.0)
    ground_depth = ground_y / max(builder.unproject_corners(1.0)[:, 1].max(), 0.15)
    near = ground_depth * min(rng.uniform(0.5, 1.5), 1.0)
    _set_baseline(builder, near, 0.45)
    sky_depth = max(builder.cameras.focal_px * builder.cameras.baseline_m / rng.uniform(0.05, 0.25), 30 * near, 60.0)
    _add_sky(builder, sky_depth)
    is_natural = rng.sample_bernoulli(0.45)
    texture_depth = ground_depth * rng.uniform(1.2, 2.5)
    ground = _sample_natural_material(builder, texture_depth)
    ground = ground if is_natural else builder.sample_material(texture_depth, 0.2, 0.0)
    builder.add_primitive(
        shapes.SHEET, np.array([0, ground_y, 0]), (3 * sky_depth, 3 * sky_depth, 1e-3), HORIZONTAL, ground
    )

    def sample_base(min_depth: float, max_depth: float) -> tuple[Array, float]:
        depth = rng.sample_log_uniform(min_depth, max_depth)
        x = builder.get_half_width(depth) * rng.uniform(-1.2, 1.2)
        return build_rotation(builder.heading) @ (x, ground_y, depth), depth

    _add_difficult_objects(builder, near, 6 * near, 0.2)
    for _ in range(rng.randint(0, 2) if is_natural else rng.randint(1, 5)):
        _add_building(builder, *sample_base(2 * near + 3, 2 * near + 60), near)
    for _ in range(rng.randint(3, 14) if is_natural else rng.randint(0, 3)):
        _add_tree(builder, *sample_base(1.6 * near, 12 * near))
    for _ in range(rng.randint(2, 12)):
        half_size = np.array([rng.sample_log_uniform(0.08, 1.2) for _ in range(3)])
        builder.add_standing_object(sample_base(1.2 * near, 7 * near)[0], half_size, near)
    for _ in range(rng.choice((0, 0, 2, 8))):
        builder.add_clutter(near * rng.sample_log_uniform(1.2, 5), near, 0.35)
    return builder.build_world(rng.uniform(0.2, 0.8) if not builder.lights[0].casts_shadows else 0.0)


def build_opaque_world(rng: SceneRng, rig: RigSettings) -> World:
    """Return one of Stage 2's rooms without its glass, or a cluttered, outdoor or blank world."""
    if rng.sample_bernoulli(_ROOM_PROBABILITY):
        return build_room_world(rng, rig, omit_glass=True)
    build_world = rng.sample_weighted(
        {build_cluttered_world: 0.5, _build_outdoor_world: 0.35, _build_blank_world: 0.15}
    )
    return build_world(rng, rig)
