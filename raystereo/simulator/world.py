"""The ray tracer's input: primitives, lights and cameras.

Lengths are in metres. The origin is midway between the two cameras, with x right, y down and z forward.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raystereo.scene import Array, ObjectKind
from raystereo.simulator.vectors import Vector

BLOCK_SIZE = 32  # primitives whose bounding boxes are tested in one vectorized loop
MAX_PRIMITIVES = 2 * BLOCK_SIZE

# Each shape spans [-1, 1]³ in local coordinates. Sheets, perforated or not, lie in the local plane z = 0.
BOX, FRAME, ELLIPSOID, SHEET, PERFORATED_SHEET = range(5)
# Surfaces of revolution about y. Each profile of (radius, y) points runs from the top outwards and down.
CYLINDER, CONE, RING, BOTTLE, FLASK, CUP, TUMBLER, JAR = range(5, 13)
_PROFILE_POINTS: dict[int, list[tuple[float, float]]] = {
    CYLINDER: [(0, -1), (1, -1), (1, 1), (0, 1)],
    CONE: [(0, -1), (0.25, -1), (1, 1), (0, 1)],
    RING: [(0.8, -1), (1, -1), (1, 1), (0.8, 1), (0.8, -1)],
    BOTTLE: [(0, -1), (0.32, -1), (0.36, -0.5), (1, -0.15), (1, 1), (0, 1)],
    FLASK: [(0, -1), (0.3, -1), (0.3, -0.4), (1, 0.85), (0.9, 1), (0, 1)],
    CUP: [(0, 0.8), (0.92, 0.8), (0.92, -1), (1, -1), (1, 1), (0, 1)],
    TUMBLER: [(0, 0.7), (0.64, 0.7), (0.94, -1), (1, -1), (0.72, 1), (0, 1)],
    JAR: [(0, -1), (0.4, -1), (0.4, -0.85), (1, -0.55), (1, 1), (0, 1)],
}
PROFILE_LENGTHS = np.array([len(points) for points in _PROFILE_POINTS.values()])
PROFILES = np.array([points + points[-1:] * (6 - len(points)) for points in _PROFILE_POINTS.values()], float)


class Material(NamedTuple):
    """A diffuse texture with an optional clear coat, a metal, an emitter, or homogeneous clear or tinted glass."""

    colour: Vector = (0.5, 0.5, 0.5)
    secondary_colour: Vector = (0.5, 0.5, 0.5)
    pattern: int = 0  # index of the texture that blends the two colours
    pattern_tiles_per_m: float = 1.0
    grain: int = 0  # index of the texture that modulates their brightness
    grain_tiles_per_m: float = 1.0
    grain_contrast: Vector = (0.0, 0.0, 0.0)
    texture_axis: tuple[float, float] = (1.0, 0.0)
    texture_offset: tuple[float, float] = (0.0, 0.0)
    glossy: bool = False
    roughness: float = 0.0  # angle by which a coat blurs a light's reflection, in radians
    glass: bool = False
    refractive_index: float = 1.5
    absorption_per_m: Vector = (0.0, 0.0, 0.0)
    dust: float = 0.0  # fraction of a glass surface that scatters diffusely, where its texture is white
    metallic: float = 0.0  # fraction of the surface that is a smooth conductor, tinted by the texture
    extinction_coefficient: float = 0.0  # imaginary part of a conductor's refractive index
    emission: float = 0.0  # radiance where the texture is white; an emitter reflects no diffuse light
    polarization: float = 0.0  # degree of linear polarization of the emission
    polarization_angle: float = 0.0  # from the local x axis, in radians


class Primitive(NamedTuple):
    shape: int
    centre: Vector | Array
    half_size: Vector  # for a sheet, z is half its thickness
    rotation: Array  # columns are the local axes
    material: Material
    kind: ObjectKind = ObjectKind.MATTE
    opening: tuple[float, float] = (0.0, 0.0)  # a frame's hole, as fractions of its width and height
    stencil: int = 0  # index of the texture that masks a perforated sheet
    stencil_tiles_per_m: float = 1.0


class Light(NamedTuple):
    """A rectangular area light that emits along its local z axis."""

    centre: Vector | Array
    half_size: tuple[float, float]
    rotation: Array
    radiance: Vector
    polarization: float = 0.0
    casts_shadows: bool = False
    polarization_angle: float = 0.0  # from the local x axis, in radians
    gobo: int = 0  # index of a texture, projected along z, that stands in for the shadows of unmodelled objects
    gobo_tiles_per_m: float = 0.0  # 0 disables the gobo


@dataclass(frozen=True)
class Cameras:
    width: int
    height: int
    focal_px: float
    baseline_m: float
    analyzer_angles: tuple[float, float] = (0.0, 0.0)  # each camera's analyzer misalignment, in radians
    right_y_offset_px: float = 0.0  # residual vertical rectification error
    right_roll: float = 0.0  # the slope of that error along a row


@dataclass
class World:
    cameras: Cameras
    ambient: Vector  # radiance of the uniform ambient light
    polarization: bool
    lights: list[Light] = field(default_factory=list)
    primitives: list[Primitive] = field(default_factory=list)
    occlusion_radius_m: float = 0.0  # range of the ambient occlusion; 0 disables it


def build_rotation(yaw: float = 0.0, pitch: float = 0.0, roll: float = 0.0) -> Array:
    """Return the matrix that applies `roll` about z, then `pitch` about x, then `yaw` about y, all in radians."""
    (cy, sy), (cp, sp), (cr, sr) = ((math.cos(angle), math.sin(angle)) for angle in (yaw, pitch, roll))
    return np.array(
        [
            [cy * cr + sy * sp * sr, sy * sp * cr - cy * sr, sy * cp],
            [cp * sr, cp * cr, -sp],
            [cy * sp * sr - sy * cr, sy * sr + cy * sp * cr, cy * cp],
        ]
    )


def _infer_dtype_fields(record_type: type[Material], example: Material) -> list[tuple[str, np.dtype, tuple[int, ...]]]:
    values = map(np.asarray, example)
    return [(name, value.dtype, value.shape) for name, value in zip(record_type._fields, values, strict=True)]


_PRIMITIVE_DTYPE = np.dtype(
    [
        ("shape", int),
        ("centre", float, 3),
        ("half_size", float, 3),
        ("to_local", float, (3, 3)),
        ("kind", int),
        ("opening", float, 2),
        ("stencil", int),
        ("stencil_tiles_per_m", float),
        *_infer_dtype_fields(Material, Material()),
    ],
    align=True,
)
_LIGHT_DTYPE = np.dtype(
    [
        ("centre", float, 3),
        ("half_size", float, 2),
        ("rotation", float, (3, 3)),
        ("radiance", float, 3),
        ("polarization", float),
        ("casts_shadows", bool),
        ("polarization_angle", float),
        ("gobo", int),
        ("gobo_tiles_per_m", float),
    ],
    align=True,
)


class PackedWorld(NamedTuple):
    primitives: Array
    # (block count, 16 * BLOCK_SIZE). For each primitive: the affine map to its bounding cube (12 values), its half size
    # (3) and its weight in the ambient occlusion (1).
    bounds: Array
    lights: Array
    textures: Array
    ambient: Vector
    polarization: bool
    occlusion_radius_m: float


def pack_world(world: World, textures: Array) -> PackedWorld:
    """Convert `world` to the structured arrays that the kernels read."""
    rows = [
        (p.shape, p.centre, p.half_size, p.rotation.T, p.kind, p.opening, p.stencil, p.stencil_tiles_per_m, *p.material)
        for p in world.primitives
    ]
    primitives = np.array(rows, _PRIMITIVE_DTYPE)
    primitives["to_local"] /= primitives["half_size"][:, :, None]
    # The margin covers float32 rounding. It is in metres, because the local unit of a thin primitive is tiny.
    half_size, count = primitives["half_size"], len(primitives)
    padded_size = half_size + 1e-4 + 2e-6 * np.abs(primitives["centre"]).sum(axis=1, keepdims=True)
    to_cube = primitives["to_local"] * (half_size / padded_size)[:, :, None]
    bounds = np.zeros((-(-count // BLOCK_SIZE) * BLOCK_SIZE, 4, 4), np.float32)
    bounds[:count, :3, :3] = to_cube
    bounds[:count, :3, 3] = -np.einsum("nij,nj->ni", to_cube, primitives["centre"])
    bounds[:count, 3, :3] = padded_size
    is_solid = ~primitives["glass"] & ~np.isin(primitives["shape"], (FRAME, PERFORATED_SHEET, RING))
    middle_size = np.sort(half_size)[:, 1]
    bounds[:count, 3, 3] = is_solid * middle_size / (middle_size + world.occlusion_radius_m / 2)
    blocks = bounds.reshape(-1, BLOCK_SIZE, 16).transpose(0, 2, 1).reshape(-1, 16 * BLOCK_SIZE)
    lights = np.array([tuple(light) for light in world.lights], _LIGHT_DTYPE)
    return PackedWorld(
        primitives, blocks, lights, textures, world.ambient, world.polarization, world.occlusion_radius_m
    )
