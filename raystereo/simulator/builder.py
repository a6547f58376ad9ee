"""Assembles a world in level coordinates: the origin is between the cameras, and y points down along gravity."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from raystereo.scene import Array, ObjectKind
from raystereo.simulator import materials, textures
from raystereo.simulator import world as shapes
from raystereo.simulator.rng import SceneRng
from raystereo.simulator.settings import RigSettings, compute_focal_length, parse_size
from raystereo.simulator.vectors import Vector
from raystereo.simulator.world import MAX_PRIMITIVES, Cameras, Light, Material, Primitive, World, build_rotation

IDENTITY = build_rotation()
DOWN = IDENTITY[1]
HORIZONTAL = build_rotation(pitch=-math.pi / 2)  # local z points down
_CEILING_LIGHT_WALL_FRACTION = 0.37  # fraction that the visible walls receive, averaged over many rooms
CLUTTER_SHAPE_WEIGHTS = {
    shapes.BOX: 5,
    shapes.ELLIPSOID: 3,
    shapes.CYLINDER: 2,
    shapes.CONE: 1,
    shapes.RING: 1,
    shapes.BOTTLE: 0.5,
    shapes.CUP: 0.5,
    shapes.SHEET: 2,
    shapes.PERFORATED_SHEET: 2.5,
    shapes.FRAME: 1,
}


def sample_cameras(rng: SceneRng, rig: RigSettings) -> Cameras:
    width, height = parse_size("rig.size", rig.size)
    left_error, right_error = (math.radians(rng.sample_range(rig.analyzer_error_deg)) for _ in range(2))
    return Cameras(
        width,
        height,
        compute_focal_length(width, rng.sample_range(rig.field_of_view_deg)),
        rng.sample_range(rig.baseline_m),
        (left_error, right_error),
        rng.sample_range(rig.row_offset_px),
        math.tan(math.radians(rng.sample_range(rig.roll_deg))),
    )


@dataclass
class WorldBuilder:
    rng: SceneRng
    rig: RigSettings
    cameras: Cameras
    view: Array  # rotation from camera coordinates to level coordinates
    blank_probability: float = 0.15  # for each opaque material
    ambient: Vector = (1.0, 1.0, 1.0)
    lights: list[Light] = field(default_factory=list)
    primitives: list[Primitive] = field(default_factory=list)

    @property
    def heading(self) -> float:
        """The cameras' yaw, in radians."""
        return math.atan2(self.view[0, 2], self.view[2, 2])

    def unproject_point(self, image_x: float, image_y: float, depth: float) -> Array:
        """Return the point at `depth` that projects to (`image_x`, `image_y`), each in [-1, 1] over the image."""
        scale = depth / self.cameras.focal_px / 2
        return self.view @ (image_x * self.cameras.width * scale, image_y * self.cameras.height * scale, depth)

    def unproject_corners(self, depth: float) -> Array:
        return np.array([self.unproject_point(x, y, depth) for x in (-1, 1) for y in (-1, 1)])

    def get_depth(self, point: Array) -> float:
        return float(point @ self.view[:, 2])

    def get_half_width(self, depth: float) -> float:
        """Return half the width of the view at `depth`, in metres."""
        return depth * self.cameras.width / self.cameras.focal_px / 2

    def sample_period_px(self) -> float:
        return self.rng.sample_log_uniform(5, max(self.cameras.width / 8, 8))

    def sample_material(self, depth: float, gloss_factor: float = 0.5, metal_factor: float = 1.0) -> Material:
        """Return an opaque material to be seen from `depth`. The factors scale the rig's probabilities."""
        rng, pixel_size_m = self.rng, depth / self.cameras.focal_px
        if rng.sample_bernoulli(metal_factor * self.rig.metal_probability):
            return materials.sample_metal_material(rng, pixel_size_m)
        if rng.sample_bernoulli(self.blank_probability):
            material = materials.sample_blank_material(rng, pixel_size_m)
        elif rng.sample_bernoulli(0.17):
            period_px = self.sample_period_px()
            material = materials.sample_regular_material(rng, pixel_size_m, period_px, textures.REGULAR_INDICES)
        else:
            material = materials.sample_textured_material(rng, pixel_size_m, min(rng.sample_log_uniform(0.1, 20), 1))
        return material._replace(glossy=rng.sample_bernoulli(gloss_factor * self.rig.glossy_probability))

    def add_primitive(
        self,
        shape: int,
        centre: Array,
        half_size: Iterable[float],
        rotation: Array,
        material: Material,
        kind: ObjectKind | None = None,
        opening: tuple[float, float] = (0.8, 0.8),
        stencil: tuple[int, float] = (0, 1.0),
    ) -> None:
        """Add a primitive, unless the world is full. `stencil` is a texture index and its tiles per metre."""
        if kind is None:
            kind = ObjectKind.METAL if material.metallic else ObjectKind.GLOSSY if material.glossy else ObjectKind.MATTE
        x, y, z = half_size
        if len(self.primitives) < MAX_PRIMITIVES:
            self.primitives.append(Primitive(shape, centre, (x, y, z), rotation, material, kind, opening, *stencil))

    def add_walls(self, low: Array, high: Array, depth: float, floor_depth: float, blank: bool = False) -> None:
        """Add the six faces of the box from `low` to `high`, and its light. Together they give a white wall about 1."""
        rng, centre, half_size = self.rng, (low + high) / 2, (high - low) / 2
        paint = materials.sample_blank_material(rng, depth / self.cameras.focal_px) if blank else None
        for axis, rotation in enumerate((build_rotation(yaw=math.pi / 2), HORIZONTAL, IDENTITY)):
            half_width, half_height, _ = np.abs(rotation.T) @ half_size * 1.001
            for side in (-1, 1):
                if (axis, side) == (1, 1):
                    material = self.sample_material(floor_depth, 1.0, 0.0)
                else:
                    material = self.sample_material(depth, 0.5, 0.0)
                    material = paint._replace(glossy=material.glossy) if paint else material
                position = centre + side * half_size * IDENTITY[axis]
                self.add_primitive(shapes.SHEET, position, (half_width, half_height, 1e-3), rotation, material)

        ambient = rng.uniform(0.35, 0.8) if rng.sample_bernoulli(0.65) else rng.uniform(0.1, 0.35)
        red, green, blue = rng.sample_colour(1.1 / (ambient + _CEILING_LIGHT_WALL_FRACTION * (1 - ambient)), 0.2)
        self.ambient = (ambient * red, ambient * green, ambient * blue)
        light_half_size = (half_size[0] * rng.uniform(0.15, 0.35), half_size[2] * rng.uniform(0.15, 0.35))
        # A smaller or higher light is brighter, so that the floor's irradiance stays about the same.
        light_area = 4 * light_half_size[0] * light_half_size[1]
        strength = ambient + 2.5 * (1 - ambient) * (1 + math.pi * (1.5 * half_size[1]) ** 2 / light_area)
        self.lights.append(
            Light(
                centre + half_size * [rng.uniform(-0.6, 0.6), -0.999, rng.uniform(-0.6, 0.3)],
                light_half_size,
                HORIZONTAL,
                (strength * red, strength * green, strength * blue),
                casts_shadows=rng.sample_bernoulli(0.3 if blank else 0.65),
                gobo=rng.choice(textures.SMOOTH_INDICES),
                gobo_tiles_per_m=rng.sample_bernoulli(0.3) / (depth * rng.uniform(1, 4)),
            )
        )

    def add_clutter(self, depth: float, min_depth: float, max_width_fraction: float) -> None:
        """Add a random floating primitive that is centred at `depth` and lies entirely beyond `min_depth`."""
        rng = self.rng
        shape = rng.sample_weighted(CLUTTER_SHAPE_WEIGHTS)
        size = self.get_half_width(depth) * rng.sample_log_uniform(max_width_fraction / 5, max_width_fraction)
        half_size = np.array([size * rng.sample_log_uniform(0.5, 1.5) for _ in range(3)])
        if shape in (shapes.SHEET, shapes.PERFORATED_SHEET):
            half_size *= (1.5, 1.5, 0.001)
        elif shape in (shapes.FRAME, shapes.RING):
            half_size[2 if shape == shapes.FRAME else 1] *= 0.15
        elif rng.sample_bernoulli(0.3):
            rod_scale = rng.sample_log_uniform(0.03, 0.25)
            half_size *= (rod_scale, 3.0, rod_scale)
        max_tilt_deg = 180 if rng.sample_bernoulli(0.5) else 8
        rotation = build_rotation(
            rng.sample_angle(70), rng.sample_angle(min(max_tilt_deg, 75)), rng.sample_angle(max_tilt_deg)
        )
        half_size *= min(1.0, (depth - min_depth) / (np.abs(rotation[2]) @ half_size))
        self.add_primitive(
            shape,
            self.unproject_point(rng.uniform(-1.1, 1.1), rng.uniform(-1.0, 1.1), depth),
            half_size,
            self.view @ rotation,
            self.sample_material(depth, metal_factor=float(shape != shapes.SHEET)),
            opening=(rng.uniform(0.5, 0.92), rng.uniform(0.5, 0.92)),
            stencil=self.sample_stencil(depth, is_grille=rng.sample_bernoulli(0.3)),
        )

    def sample_stencil(self, depth: float, is_grille: bool) -> tuple[int, float]:
        if is_grille:
            indices, tile_px = textures.GRILLE_INDICES, 1.6 * self.sample_period_px() * textures.PERIODS_PER_TILE
        else:
            indices, tile_px = textures.LACE_INDICES, textures.TEXTURE_SIZE * self.rng.sample_log_uniform(1.2, 5)
        return self.rng.choice(indices), self.cameras.focal_px / (depth * tile_px)

    def add_standing_object(self, base: Array, half_size: Array, min_depth: float) -> None:
        """Add an upright primitive that stands on `base`, unless a part of it would be nearer than `min_depth`."""
        rng, centre = self.rng, base - (0, half_size[1], 0)
        rotation = IDENTITY if rng.sample_bernoulli(0.5) else build_rotation(rng.sample_angle(90))
        depth = self.get_depth(centre)
        if depth - np.abs(self.view[:, 2] @ rotation) @ half_size < min_depth:
            return
        shape = rng.sample_weighted(CLUTTER_SHAPE_WEIGHTS | {shapes.BOX: 9, shapes.FRAME: 4, shapes.SHEET: 0})
        material, stencil = self.sample_material(depth), self.sample_stencil(depth, rng.sample_bernoulli(0.4))
        opening = (rng.uniform(0.8, 0.95), rng.uniform(0.8, 0.95))
        self.add_primitive(shape, centre, half_size, rotation, material, None, opening, stencil)
        if shape == shapes.FRAME and rng.sample_bernoulli(0.6):  # two shelves make it a bookcase
            self.add_primitive(shape, centre, half_size * (0.98, 0.35, 0.98), rotation, material, None, (0.95, 0.88))

    def build_world(self, occlusion_radius_m: float) -> World:
        """Return the world in camera coordinates."""
        inverse = self.view.T
        return World(
            self.cameras,
            self.ambient,
            self.rig.polarization,
            [item._replace(centre=inverse @ item.centre, rotation=inverse @ item.rotation) for item in self.lights],
            [item._replace(centre=inverse @ item.centre, rotation=inverse @ item.rotation) for item in self.primitives],
            occlusion_radius_m,
        )
