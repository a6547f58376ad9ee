"""Deterministic tracing of one camera ray through all its significant reflections and refractions."""

import math
from typing import NamedTuple

import numpy as np

from raystereo.scene import Array
from raystereo.simulator import optics
from raystereo.simulator.geometry import MISS_DISTANCE, find_nearest_hit
from raystereo.simulator.optics import MuellerMatrix, MuellerRow
from raystereo.simulator.shading import compute_albedo, compute_illumination, compute_light_coverage
from raystereo.simulator.vectors import (
    Record,
    Vector,
    add_scaled,
    apply_transpose,
    cross,
    dot,
    jit_kernel,
    load_vector,
    multiply_elementwise,
    normalize_vector,
    scale_vector,
    store_vector,
)
from raystereo.simulator.world import SHEET, PackedWorld

_MIN_RAY_WEIGHT = 0.002  # rays that contribute a smaller fraction of the pixel are dropped
_MIN_SHADOW_WEIGHT = 0.2  # rays of lower weight skip shadow tests
_MIN_ANTIALIASING_WEIGHT = 0.03  # edges seen by rays of lower weight are not antialiased
_MAX_BOUNCES = 32

# An entry of the stack of pending rays. Traversal is depth-first, so each bounce grows the stack by at most one.
_RAY_DTYPE = np.dtype(
    [
        *((name, float, 3) for name in ("origin", "direction", "axis", "tint")),
        *((name, float, 4) for name in ("total", "difference")),
        ("path_length", float),
        ("radius", float),
        ("spread", float),
        ("bounces", int),
    ]
)


class Ray(NamedTuple):
    origin: Vector
    direction: Vector
    axis: Vector  # x axis of the Stokes frame
    tint: Vector
    total: MuellerRow  # measures I∥ + I⊥
    difference: MuellerRow  # measures I∥ − I⊥
    path_length: float
    radius: float  # of the beam at `origin`, from earlier rough reflections
    spread: float
    bounces: int


class RaySample(NamedTuple):
    total: Vector
    difference: Vector
    signature: int  # hash of the hits; differs between neighbouring rays that straddle an edge
    primitive_index: int  # of the first hit, or -1
    distance: float
    cosine: float  # of the angle of incidence at the first hit


def allocate_ray_stack() -> Array:
    return np.empty(_MAX_BOUNCES + 2, _RAY_DTYPE)


@jit_kernel
def _push_ray(stack: Array, stack_size: int, ray: Ray) -> int:
    if ray.total[0] * max(ray.tint) < _MIN_RAY_WEIGHT or ray.bounces > _MAX_BOUNCES:
        return stack_size
    record = stack[stack_size]
    store_vector(record.origin, ray.origin)
    store_vector(record.direction, ray.direction)
    store_vector(record.axis, ray.axis)
    store_vector(record.tint, ray.tint)
    record.total[0], record.total[1], record.total[2], record.total[3] = ray.total
    record.difference[0], record.difference[1], record.difference[2], record.difference[3] = ray.difference
    record.path_length, record.bounces = ray.path_length, ray.bounces
    record.radius, record.spread = ray.radius, ray.spread
    return stack_size + 1


@jit_kernel
def _load_ray(record: Record) -> Ray:
    total = record.total[0], record.total[1], record.total[2], record.total[3]
    difference = record.difference[0], record.difference[1], record.difference[2], record.difference[3]
    vectors = (
        load_vector(record.origin),
        load_vector(record.direction),
        load_vector(record.axis),
        load_vector(record.tint),
    )
    return Ray(*vectors, total, difference, record.path_length, record.radius, record.spread, record.bounces)


@jit_kernel
def _advance_to_surface(ray: Ray, distance: float, normal: Vector, tint: Vector) -> Ray:
    """Return the ray at a smooth surface, in the Stokes frame whose x axis is the s direction."""
    s_axis = cross(ray.direction, normal)
    s_axis = normalize_vector(s_axis) if dot(s_axis, s_axis) > 1e-12 else ray.axis
    frame_rotation = optics.compute_frame_rotation(ray.axis, s_axis, ray.direction)
    rows = optics.rotate_row(ray.total, frame_rotation), optics.rotate_row(ray.difference, frame_rotation)
    point, radius = add_scaled(ray.origin, ray.direction, distance), ray.radius + ray.spread * distance
    return Ray(
        point, ray.direction, s_axis, tint, *rows, ray.path_length + distance, radius, ray.spread, ray.bounces + 1
    )


@jit_kernel
def _spawn_ray(ray: Ray, direction: Vector, matrix: MuellerMatrix, tint: Vector, roughness: float) -> Ray:
    rows = optics.apply_mueller(ray.total, matrix), optics.apply_mueller(ray.difference, matrix)
    return Ray(
        ray.origin, direction, ray.axis, tint, *rows, ray.path_length, ray.radius, ray.spread + roughness, ray.bounces
    )


@jit_kernel
def _compute_bulk_transmittance(primitive: Record, path_m: float) -> Vector:
    red, green, blue = scale_vector(load_vector(primitive.absorption_per_m), -path_m)
    return math.exp(red), math.exp(green), math.exp(blue)


@jit_kernel
def _split_ray(
    ray: Ray, primitive: Record, distance: float, normal: Vector, from_inside: bool, polarization: bool
) -> tuple[Ray, Ray]:
    """Return the reflected and the transmitted ray at glass, a clear coat or a metal. `normal` faces the ray."""
    cosine, relative_index = -dot(ray.direction, normal), primitive.refractive_index
    tint = transmitted_tint = ray.tint
    if primitive.glass and primitive["shape"] == SHEET:
        bulk_transmittance = _compute_bulk_transmittance(
            primitive, 2.0 * primitive.half_size[2] / optics.compute_refracted_cosine(cosine, relative_index)
        )
        reflection, transmission = optics.compute_pane_mueller(cosine, relative_index, bulk_transmittance[1])
        transmitted_direction, transmitted_tint = ray.direction, multiply_elementwise(tint, bulk_transmittance)
    elif primitive.metallic > 0.0:
        reflection = optics.compute_conductor_mueller(cosine, complex(relative_index, primitive.extinction_coefficient))
        transmitted_direction, transmission = ray.direction, (0.0, 0.0, 0.0, 0.0)
    else:
        if primitive.glass and from_inside:
            relative_index = 1.0 / relative_index
            tint = transmitted_tint = multiply_elementwise(tint, _compute_bulk_transmittance(primitive, distance))
        reflection, transmission = optics.compute_interface_mueller(cosine, relative_index)
        normal_coefficient = cosine / relative_index - optics.compute_refracted_cosine(cosine, relative_index)
        transmitted_direction = add_scaled(
            scale_vector(ray.direction, 1.0 / relative_index), normal, normal_coefficient
        )
    if not polarization:
        reflection, transmission = optics.remove_polarization(reflection), optics.remove_polarization(transmission)
    ray = _advance_to_surface(ray, distance, normal, tint)
    return (
        _spawn_ray(ray, add_scaled(ray.direction, normal, 2.0 * cosine), reflection, tint, primitive.roughness),
        _spawn_ray(ray, transmitted_direction, transmission, transmitted_tint, 0.0),
    )


@jit_kernel
def _compute_emitter_response(ray: Ray, emitter: Record, x_axis: Vector, y_axis: Vector) -> tuple[float, float]:
    """Return the response of `ray.total` and `ray.difference` to unit radiance from a light or an emissive primitive.

    A sheet polarizer transmits the component that is perpendicular to its absorbing axis.
    """
    angle = emitter.polarization_angle
    absorbing_axis = add_scaled(scale_vector(y_axis, math.cos(angle)), x_axis, -math.sin(angle))
    frame_rotation = optics.compute_frame_rotation(
        ray.axis, normalize_vector(cross(absorbing_axis, ray.direction)), ray.direction
    )
    total, difference = optics.rotate_row(ray.total, frame_rotation), optics.rotate_row(ray.difference, frame_rotation)
    return total[0] + emitter.polarization * total[1], difference[0] + emitter.polarization * difference[1]


@jit_kernel
def build_camera_ray(origin: Vector, direction: Vector, analyzer: tuple[float, float]) -> Ray:
    """Return a primary ray. `analyzer` is the cosine and sine of twice the angle of the I∥ analyzer."""
    axis = normalize_vector(cross((0.0, 1.0, 0.0), direction))
    rows = (1.0, 0.0, 0.0, 0.0), (0.0, analyzer[0], analyzer[1], 0.0)
    return Ray(origin, direction, axis, (1.0, 1.0, 1.0), *rows, 0.0, 0.0, 0.0, 0)


@jit_kernel
def trace_ray(world: PackedWorld, stack: Array, ray: Ray, pixel_angle: float) -> RaySample:
    total = difference = (0.0, 0.0, 0.0)
    signature, first_index, first_distance, first_cosine = 0, -1, MISS_DISTANCE, 1.0
    stack_size = 0
    while True:
        index, distance, local_normal = find_nearest_hit(world, ray.origin, ray.direction, MISS_DISTANCE, False)
        weight, hit_code, unoccluded_fraction = ray.total[0], index + 2, 1.0
        for light_index in range(len(world.lights)):
            light = world.lights[light_index]
            coverage = compute_light_coverage(light, ray.origin, ray.direction, distance, ray.radius, ray.spread)
            if coverage > 0.0:
                radiance = multiply_elementwise(
                    ray.tint, scale_vector(load_vector(light.radiance), coverage * unoccluded_fraction)
                )
                x_axis, y_axis = load_vector(light.rotation[:, 0]), load_vector(light.rotation[:, 1])
                total_response, difference_response = _compute_emitter_response(ray, light, x_axis, y_axis)
                total = add_scaled(total, radiance, total_response)
                difference = add_scaled(difference, radiance, difference_response)
                unoccluded_fraction *= 1.0 - coverage
                hit_code += 64

        # Diffuse and ambient light is unpolarized, so only the first element of each row counts.
        radiance = multiply_elementwise(world.ambient, scale_vector(ray.tint, unoccluded_fraction))
        total_response, difference_response = ray.total[0], ray.difference[0]
        if index >= 0:
            primitive = world.primitives[index]
            normal = normalize_vector(apply_transpose(primitive.to_local, local_normal))
            cosine = -dot(ray.direction, normal)
            from_inside = cosine < 0.0
            if from_inside:
                normal, cosine = scale_vector(normal, -1.0), -cosine
            if ray.bounces == 0:
                first_index, first_distance, first_cosine = index, distance, cosine
            radiance = albedo = (0.0, 0.0, 0.0)
            tint, specular_fraction = scale_vector(ray.tint, unoccluded_fraction), 1.0
            is_dusty = primitive.dust > 0.0 and weight > _MIN_ANTIALIASING_WEIGHT
            if is_dusty or not primitive.glass:
                point = add_scaled(ray.origin, ray.direction, distance)
                footprint = (ray.path_length + distance) * pixel_angle / math.sqrt(max(cosine, 0.05))
                albedo = compute_albedo(primitive, world.textures, point, local_normal, footprint)
                if is_dusty:
                    albedo = scale_vector(albedo, primitive.dust)
                    specular_fraction = 1.0 - albedo[1]
                if primitive.emission > 0.0:
                    radiance = scale_vector(albedo, primitive.emission)
                else:
                    test_shadows = weight > _MIN_SHADOW_WEIGHT and not is_dusty
                    incident_light, in_shadow = compute_illumination(world, point, normal, test_shadows)
                    radiance = multiply_elementwise(scale_vector(albedo, 1.0 - primitive.metallic), incident_light)
                    hit_code += 256 * in_shadow
                radiance = multiply_elementwise(radiance, tint)
            if primitive.polarization > 0.0:
                x_axis = normalize_vector(load_vector(primitive.to_local[0]))
                y_axis = normalize_vector(load_vector(primitive.to_local[1]))
                total_response, difference_response = _compute_emitter_response(ray, primitive, x_axis, y_axis)
            if primitive.glass or primitive.glossy or primitive.metallic > 0.0:
                if primitive.metallic > 0.0:
                    tint, specular_fraction = multiply_elementwise(tint, albedo), primitive.metallic
                ray = _spawn_ray(ray, ray.direction, (specular_fraction, 0.0, specular_fraction, 0.0), tint, 0.0)
                reflected, ray = _split_ray(ray, primitive, distance, normal, from_inside, world.polarization)
                stack_size = _push_ray(stack, stack_size, reflected)
                if primitive.glass:
                    stack_size = _push_ray(stack, stack_size, ray)
                elif primitive.glossy:
                    total_response, difference_response = ray.total[0], ray.difference[0]
        total = add_scaled(total, radiance, total_response)
        difference = add_scaled(difference, radiance, difference_response)
        if weight > _MIN_ANTIALIASING_WEIGHT:
            signature = (signature * 521 + hit_code) & 0x3FFFFFFF
        if stack_size == 0:
            return RaySample(total, difference, signature, first_index, first_distance, first_cosine)
        stack_size -= 1
        ray = _load_ray(stack[stack_size])
