"""Diffuse shading, and the visibility of area lights along a ray."""

import math

from raystereo.scene import Array
from raystereo.simulator.geometry import compute_ambient_occlusion, find_nearest_hit
from raystereo.simulator.textures import sample_texture
from raystereo.simulator.vectors import (
    Record,
    Vector,
    add_scaled,
    apply_matrix,
    apply_transpose,
    dot,
    jit_kernel,
    load_vector,
    multiply_elementwise,
    scale_vector,
    subtract_vectors,
)
from raystereo.simulator.world import PackedWorld


@jit_kernel
def compute_albedo(primitive: Record, textures: Array, point: Vector, local_normal: Vector, footprint: float) -> Vector:
    """Return the mean albedo over a patch `footprint` metres wide.

    The texture is projected along the dominant axis of `local_normal`.
    """
    x, y, z = multiply_elementwise(
        apply_matrix(primitive.to_local, subtract_vectors(point, load_vector(primitive.centre))),
        load_vector(primitive.half_size),
    )
    nx, ny, nz = abs(local_normal[0]), abs(local_normal[1]), abs(local_normal[2])
    a, b = (x, y) if nz >= nx and nz >= ny else (z, y) if nx >= ny else (x, z)
    cosine, sine = primitive.texture_axis[0], primitive.texture_axis[1]
    u, v = a * cosine + b * sine, b * cosine - a * sine
    u0, v0 = primitive.texture_offset[0], primitive.texture_offset[1]
    pattern_scale, grain_scale = primitive.pattern_tiles_per_m, primitive.grain_tiles_per_m
    blend = sample_texture(
        textures, primitive.pattern, u0 + u * pattern_scale, v0 + v * pattern_scale, footprint * pattern_scale
    )
    grain = sample_texture(
        textures, primitive.grain, v0 + u * grain_scale, u0 + v * grain_scale, footprint * grain_scale
    )
    colour = add_scaled(
        load_vector(primitive.colour),
        subtract_vectors(load_vector(primitive.secondary_colour), load_vector(primitive.colour)),
        blend,
    )
    return add_scaled(colour, multiply_elementwise(colour, load_vector(primitive.grain_contrast)), 2.0 * grain - 1.0)


@jit_kernel
def compute_illumination(world: PackedWorld, point: Vector, normal: Vector, test_shadows: bool) -> tuple[Vector, bool]:
    """Return the radiance of a white diffuse surface at `point`, and whether the point is in shadow."""
    radiance, in_shadow = world.ambient, False
    if test_shadows and world.occlusion_radius_m > 0.0:
        radiance = scale_vector(radiance, 1.0 / (1.0 + 0.5 * compute_ambient_occlusion(world, point, normal)))
    for index in range(len(world.lights)):
        light = world.lights[index]
        to_light = subtract_vectors(load_vector(light.centre), point)
        local_x, local_y, local_z = apply_transpose(light.rotation, to_light)
        surface_projection, light_projection = dot(to_light, normal), -local_z
        if surface_projection <= 0.0 or light_projection <= 0.0:
            continue
        if test_shadows and light.casts_shadows and find_nearest_hit(world, point, to_light, 1.0, True)[0] >= 0:
            in_shadow = True
            continue
        # The form factor of a disc of the same area, which stays below 1 close to the light.
        distance_squared, area = dot(to_light, to_light), 4.0 * light.half_size[0] * light.half_size[1]
        form_factor = (
            surface_projection * light_projection * area / (distance_squared * (math.pi * distance_squared + area))
        )
        if light.gobo_tiles_per_m > 0.0:
            u, v = local_x * light.gobo_tiles_per_m, local_y * light.gobo_tiles_per_m
            form_factor *= 1.5 * sample_texture(world.textures, light.gobo, u, v, 0.0)
        radiance = add_scaled(radiance, subtract_vectors(load_vector(light.radiance), world.ambient), form_factor)
    return radiance, in_shadow


@jit_kernel
def _compute_overlap(offset: float, half_size: float, half_blur: float) -> float:
    overlap = min(offset + half_blur, half_size) - max(offset - half_blur, -half_size)
    return max(overlap, 0.0) / (2.0 * half_blur)


@jit_kernel
def compute_light_coverage(
    light: Record, origin: Vector, direction: Vector, max_distance: float, radius: float, spread: float
) -> float:
    """Return the fraction of a beam, of initial `radius` and half-angle `spread`, that hits the light's front."""
    local_direction = apply_transpose(light.rotation, direction)
    if local_direction[2] >= 0.0:
        return 0.0
    local_origin = apply_transpose(light.rotation, subtract_vectors(origin, load_vector(light.centre)))
    distance = -local_origin[2] / local_direction[2]
    if not 0.0 < distance < max_distance:
        return 0.0
    x, y, _ = add_scaled(local_origin, local_direction, distance)
    blur = radius + spread * distance + 1e-6
    return _compute_overlap(x, light.half_size[0], blur) * _compute_overlap(y, light.half_size[1], blur)
