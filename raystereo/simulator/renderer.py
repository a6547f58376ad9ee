"""Renders each camera's radiance, and the geometry buffers from which the labels are computed."""

import math
from typing import NamedTuple

import numpy as np

from raystereo.scene import Array
from raystereo.simulator.geometry import MISS_DISTANCE, find_nearest_hit
from raystereo.simulator.textures import build_texture_bank
from raystereo.simulator.tracer import allocate_ray_stack, build_camera_ray, trace_ray
from raystereo.simulator.vectors import Vector, jit_entry_kernel, jit_kernel, normalize_vector
from raystereo.simulator.world import PackedWorld, World, pack_world

_CORNER_WEIGHT = 0.17


class Film(NamedTuple):
    """One camera's radiance and geometry buffers, before the sensor model."""

    total: Array  # (H, W, 3): I∥ + I⊥ behind ideal analyzers
    difference: Array  # (H, W, 3): I∥ − I⊥
    primitive_index: Array  # (H, W): index of the first primitive hit, or -1
    depth: Array  # (H, W): Z of the first hit, in metres
    cosine: Array  # (H, W): cosine of the angle of incidence at the first hit
    opaque_depth: Array  # (H, W): Z of the first opaque primitive along the unrefracted ray


@jit_kernel
def _blend_corner_sample(image: Array, centre_samples: Array, row: int, column: int, colour: Vector) -> None:
    """Blend `colour`, sampled at a pixel corner, into the four pixels that share the corner."""
    for y in range(row - 1, row + 1):
        for x in range(column - 1, column + 1):
            for channel in range(3):
                image[y, x, channel] += _CORNER_WEIGHT * (colour[channel] - centre_samples[y, x, channel])


@jit_entry_kernel
def _trace_image(
    world: PackedWorld,
    stack: Array,
    film: Film,
    signatures: Array,
    centre_samples: tuple[Array, Array],
    camera: tuple[float, float, float, float, float],
    at_corners: bool,
) -> None:
    """Trace every pixel centre into `film` or, with `at_corners`, antialias it by tracing the corners on edges."""
    camera_x, y_offset, roll, focal_px, analyzer_angle = camera
    height, width = signatures.shape
    origin = (camera_x, 0.0, 0.0)
    analyzer = math.cos(2.0 * analyzer_angle), math.sin(2.0 * analyzer_angle)
    start, pixel_offset = (1, 0.0) if at_corners else (0, 0.5)
    for row in range(start, height):
        for column in range(start, width):
            if at_corners:
                current, above = signatures[row, column], signatures[row - 1, column]
                if current == above == signatures[row, column - 1] == signatures[row - 1, column - 1]:
                    continue
            x, y = column + pixel_offset - width / 2, row + pixel_offset - height / 2
            # Only the roll's vertical component is applied, so that the disparity labels stay exact.
            direction = normalize_vector((x, y - y_offset - roll * x, focal_px))
            ray_sample = trace_ray(world, stack, build_camera_ray(origin, direction, analyzer), direction[2] / focal_px)
            if at_corners:
                _blend_corner_sample(film.total, centre_samples[0], row, column, ray_sample.total)
                _blend_corner_sample(film.difference, centre_samples[1], row, column, ray_sample.difference)
                continue
            for channel in range(3):
                film.total[row, column, channel] = ray_sample.total[channel]
                film.difference[row, column, channel] = ray_sample.difference[channel]
            opaque_distance = ray_sample.distance
            if ray_sample.primitive_index >= 0 and world.primitives[ray_sample.primitive_index].glass:
                opaque_distance = find_nearest_hit(world, origin, direction, MISS_DISTANCE, True)[1]
            signatures[row, column] = ray_sample.signature
            film.primitive_index[row, column] = ray_sample.primitive_index
            film.depth[row, column] = ray_sample.distance * direction[2]
            film.cosine[row, column] = ray_sample.cosine
            film.opaque_depth[row, column] = opaque_distance * direction[2]


def render_world(world: World) -> tuple[Film, Film]:
    """Return the films of the left and the right camera."""
    cameras, packed, stack = world.cameras, pack_world(world, build_texture_bank()), allocate_ray_stack()
    size = (cameras.height, cameras.width)
    films = []
    poses = (
        (-0.5 * cameras.baseline_m, 0.0, 0.0),
        (0.5 * cameras.baseline_m, cameras.right_y_offset_px, cameras.right_roll),
    )
    for pose, angle in zip(poses, cameras.analyzer_angles, strict=True):
        total, difference = np.empty((2, *size, 3), np.float32)
        film = Film(total, difference, np.empty(size, np.int8), *np.empty((3, *size), np.float32))
        signatures = np.empty(size, np.int32)
        camera = (*pose, cameras.focal_px, angle)
        _trace_image(packed, stack, film, signatures, (total, difference), camera, False)
        _trace_image(packed, stack, film, signatures, (total.copy(), difference.copy()), camera, True)
        films.append(film)
    return films[0], films[1]
