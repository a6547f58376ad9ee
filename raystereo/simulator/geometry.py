"""Ray-primitive intersection. The kernel for each shape works in the primitive's local coordinates."""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from raystereo.scene import Array
from raystereo.simulator.textures import sample_texture
from raystereo.simulator.vectors import (
    Record,
    Vector,
    add_scaled,
    apply_matrix,
    dot,
    jit_kernel,
    load_vector,
    subtract_vectors,
)
from raystereo.simulator.world import (
    BLOCK_SIZE,
    BOX,
    CYLINDER,
    ELLIPSOID,
    FRAME,
    PERFORATED_SHEET,
    PROFILE_LENGTHS,
    PROFILES,
    SHEET,
    PackedWorld,
)

MISS_DISTANCE = 1e9
_MIN_DISTANCE = 1e-6  # prevents self-intersection

Hit = tuple[float, Vector]  # the distance (or MISS_DISTANCE) and the unnormalized outward normal


@jit_kernel
def _intersect_slab(origin: float, direction: float, half_size: float) -> tuple[float, float]:
    """Return the ray parameters at which one coordinate enters and exits [-half_size, half_size]."""
    inverse = 1.0 / (direction + 1e-30)
    t_centre, t_half_width = -origin * inverse, abs(half_size * inverse)
    return t_centre - t_half_width, t_centre + t_half_width


@jit_kernel
def _get_face_normal(point: Vector) -> Vector:
    x, y, z = abs(point[0]), abs(point[1]), abs(point[2])
    if x >= y and x >= z:
        return point[0], 0.0, 0.0
    return (0.0, point[1], 0.0) if y >= z else (0.0, 0.0, point[2])


@jit_kernel
def _compute_box_interval(origin: Vector, direction: Vector) -> tuple[float, float]:
    x_enter, x_exit = _intersect_slab(origin[0], direction[0], 1.0)
    y_enter, y_exit = _intersect_slab(origin[1], direction[1], 1.0)
    z_enter, z_exit = _intersect_slab(origin[2], direction[2], 1.0)
    return max(x_enter, y_enter, z_enter), min(x_exit, y_exit, z_exit)


@jit_kernel
def _intersect_box(origin: Vector, direction: Vector) -> Hit:
    t_enter, t_exit = _compute_box_interval(origin, direction)
    if t_enter > t_exit or t_exit < _MIN_DISTANCE:
        return MISS_DISTANCE, origin
    distance = t_enter if t_enter > _MIN_DISTANCE else t_exit
    return distance, _get_face_normal(add_scaled(origin, direction, distance))


@jit_kernel
def _intersect_frame(origin: Vector, direction: Vector, opening: Array) -> Hit:
    t_enter, t_exit = _compute_box_interval(origin, direction)
    t_start = max(t_enter, _MIN_DISTANCE)
    if t_start > t_exit:
        return MISS_DISTANCE, origin
    point = add_scaled(origin, direction, t_start)
    if abs(point[0]) > opening[0] or abs(point[1]) > opening[1]:
        return (t_enter if t_enter > _MIN_DISTANCE else MISS_DISTANCE), _get_face_normal(point)
    _, t_hole_x = _intersect_slab(origin[0], direction[0], opening[0])
    _, t_hole_y = _intersect_slab(origin[1], direction[1], opening[1])
    if min(t_hole_x, t_hole_y) > t_exit:
        return MISS_DISTANCE, origin
    return (t_hole_x, (-direction[0], 0.0, 0.0)) if t_hole_x < t_hole_y else (t_hole_y, (0.0, -direction[1], 0.0))


@jit_kernel
def _solve_quadratic(a: float, half_b: float, c: float) -> tuple[float, float]:
    """Return the roots of `a * t**2 + 2 * half_b * t + c`, or MISS_DISTANCE twice if they are complex."""
    discriminant = half_b * half_b - a * c
    if discriminant < 0.0:
        return MISS_DISTANCE, MISS_DISTANCE
    root, inverse = math.sqrt(discriminant), 1.0 / (a + 1e-30)
    return (-half_b - root) * inverse, (-half_b + root) * inverse


@jit_kernel
def _intersect_ellipsoid(origin: Vector, direction: Vector) -> Hit:
    t_enter, t_exit = _solve_quadratic(dot(direction, direction), dot(origin, direction), dot(origin, origin) - 1.0)
    distance = t_enter if t_enter > _MIN_DISTANCE else t_exit if t_exit > _MIN_DISTANCE else MISS_DISTANCE
    return distance, add_scaled(origin, direction, distance)


@jit_kernel
def _intersect_sheet(origin: Vector, direction: Vector) -> Hit:
    distance = -origin[2] / (direction[2] + 1e-30)
    x, y, _ = add_scaled(origin, direction, distance)
    return (distance if distance > _MIN_DISTANCE and max(abs(x), abs(y)) <= 1.0 else MISS_DISTANCE), (0.0, 0.0, 1.0)


@jit_kernel
def _intersect_revolved_profile(origin: Vector, direction: Vector, profile_index: int) -> Hit:
    """Intersect a surface of revolution. Each profile segment sweeps an annulus or a conical frustum."""
    (x, y, z), (dx, dy, dz) = origin, direction
    a, half_b, c = dx * dx + dz * dz, x * dx + z * dz, x * x + z * z
    nearest_distance, normal = MISS_DISTANCE, origin
    for segment in range(PROFILE_LENGTHS[profile_index] - 1):
        r0, y0 = PROFILES[profile_index, segment, 0], PROFILES[profile_index, segment, 1]
        r1, y1 = PROFILES[profile_index, segment + 1, 0], PROFILES[profile_index, segment + 1, 1]
        if y0 == y1:
            distance = (y0 - y) / (dy + 1e-30)
            radius_squared = c + distance * (2.0 * half_b + distance * a)
            if (
                _MIN_DISTANCE < distance < nearest_distance
                and (radius_squared - r0 * r0) * (radius_squared - r1 * r1) <= 0.0
            ):
                nearest_distance, normal = distance, (0.0, r0 - r1, 0.0)
            continue
        slope = (r1 - r0) / (y1 - y0)
        radius, radius_rate = r0 + slope * (y - y0), slope * dy
        for distance in _solve_quadratic(
            a - radius_rate * radius_rate, half_b - radius * radius_rate, c - radius * radius
        ):
            px, py, pz = add_scaled(origin, direction, distance)
            if _MIN_DISTANCE < distance < nearest_distance and (py - y0) * (py - y1) <= 0.0:
                nearest_distance = distance
                normal = (px * (y1 - y0), (radius + radius_rate * distance) * (r0 - r1), pz * (y1 - y0))
    return nearest_distance, normal


@jit_kernel
def _intersect_primitive(primitive: Record, textures: Array, origin: Vector, direction: Vector) -> Hit:
    origin = apply_matrix(primitive.to_local, subtract_vectors(origin, load_vector(primitive.centre)))
    direction = apply_matrix(primitive.to_local, direction)
    shape = primitive["shape"]
    if shape in (SHEET, PERFORATED_SHEET):
        distance, normal = _intersect_sheet(origin, direction)
        if shape == PERFORATED_SHEET and distance < MISS_DISTANCE:
            x, y, _ = add_scaled(origin, direction, distance)
            u = x * primitive.half_size[0] * primitive.stencil_tiles_per_m + primitive.texture_offset[0]
            v = y * primitive.half_size[1] * primitive.stencil_tiles_per_m + primitive.texture_offset[1]
            if sample_texture(textures, primitive.stencil, u, v, 0.0) < 0.5:
                return MISS_DISTANCE, normal
        return distance, normal
    if shape == BOX:
        return _intersect_box(origin, direction)
    if shape == FRAME:
        return _intersect_frame(origin, direction, primitive.opening)
    if shape == ELLIPSOID:
        return _intersect_ellipsoid(origin, direction)
    return _intersect_revolved_profile(origin, direction, shape - CYLINDER)


@jit_kernel
def _compute_candidate_mask(bounds: Array, origin: Vector, direction: Vector, max_distance: float) -> int:
    """Return a bit mask of the block's primitives whose bounding box the ray intersects.

    The loop uses float32, a fixed trip count and no branches, so that the compiler vectorizes it over 8 or 16 boxes.
    """
    x, y, z = np.float32(origin[0]), np.float32(origin[1]), np.float32(origin[2])
    dx, dy, dz = np.float32(direction[0]), np.float32(direction[1]), np.float32(direction[2])
    mask = np.uint32(0)
    for index in range(BLOCK_SIZE):
        t_enter, t_exit = np.float32(0.0), np.float32(max_distance)
        for axis in range(3):
            offset = 4 * axis * BLOCK_SIZE + index
            a, b, c = bounds[offset], bounds[offset + BLOCK_SIZE], bounds[offset + 2 * BLOCK_SIZE]
            inverse = np.float32(1.0) / (abs(a * dx + b * dy + c * dz) + np.float32(1e-15))
            local_origin = a * x + b * y + c * z + bounds[offset + 3 * BLOCK_SIZE]
            t_centre = local_origin * inverse if a * dx + b * dy + c * dz < np.float32(0.0) else -local_origin * inverse
            t_enter, t_exit = max(t_enter, t_centre - inverse), min(t_exit, t_centre + inverse)
        mask = np.uint32(mask | (np.uint32(1 << index) if t_enter <= t_exit else np.uint32(0)))
    return int(mask)


@jit_kernel
def find_nearest_hit(
    world: PackedWorld, origin: Vector, direction: Vector, max_distance: float, opaque_only: bool
) -> tuple[int, float, Vector]:
    """Return the index, distance and local normal of the nearest primitive within `max_distance`.

    The index is -1 if the ray hits nothing.
    """
    nearest_index, nearest_distance, normal = -1, max_distance, origin
    for block in range(len(world.bounds)):
        used_slot_mask = (1 << min(len(world.primitives) - block * BLOCK_SIZE, BLOCK_SIZE)) - 1
        candidate_mask = _compute_candidate_mask(world.bounds[block], origin, direction, nearest_distance)
        candidate_mask &= used_slot_mask
        while candidate_mask:
            index = block * BLOCK_SIZE + trailing_zeros(candidate_mask)
            candidate_mask &= candidate_mask - 1
            primitive = world.primitives[index]
            if opaque_only and primitive.glass:
                continue
            distance, hit_normal = _intersect_primitive(primitive, world.textures, origin, direction)
            if distance < nearest_distance:
                nearest_index, nearest_distance, normal = index, distance, hit_normal
    return nearest_index, nearest_distance, normal


@jit_kernel
def compute_ambient_occlusion(world: PackedWorld, point: Vector, normal: Vector) -> float:
    """Return a smooth measure, from 0, of the bounding boxes inside a sphere that rests on the surface at `point`."""
    centre = add_scaled(point, normal, world.occlusion_radius_m)
    x, y, z = np.float32(centre[0]), np.float32(centre[1]), np.float32(centre[2])
    zero, one, scale = np.float32(0.0), np.float32(1.0), np.float32(1.0 / world.occlusion_radius_m**2)
    occlusion = zero
    for block in range(len(world.bounds)):
        bounds = world.bounds[block]
        for index in range(BLOCK_SIZE):
            distance_squared = zero
            for axis in range(3):
                offset = 4 * axis * BLOCK_SIZE + index
                a, b, c = bounds[offset], bounds[offset + BLOCK_SIZE], bounds[offset + 2 * BLOCK_SIZE]
                local = a * x + b * y + c * z + bounds[offset + 3 * BLOCK_SIZE]
                gap = max(abs(local) - one, zero) * bounds[(12 + axis) * BLOCK_SIZE + index]
                distance_squared += gap * gap
            proximity = max(one - distance_squared * scale, zero)
            occlusion += proximity * proximity * proximity * bounds[15 * BLOCK_SIZE + index]
    return float(occlusion)
