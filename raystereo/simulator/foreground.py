"""The foreground objects of a room, at their true sizes: glass objects, and decoys of the same shapes.

Shape, size and pose are sampled independently of whether an object is glass, so none of them predicts the label.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from raystereo.scene import Array, ObjectKind
from raystereo.simulator import materials
from raystereo.simulator import world as shapes
from raystereo.simulator.builder import DOWN, IDENTITY, WorldBuilder
from raystereo.simulator.vectors import Vector
from raystereo.simulator.world import Material, build_rotation

GLASS_PROBABILITY = 0.6
_TINTED_PROBABILITY = 0.2
_EMPTY_FRAME_PROBABILITY = 0.75  # for frames without glass; the others contain an opaque panel


class Footprint(NamedTuple):
    """Where an object needs support, and the horizontal radius that it occupies."""

    base: Array
    radius: float
    is_pane: bool


@dataclass(frozen=True)
class ObjectPlacement:
    """A foreground object's position, the room that it has in the view, and whether it is glass."""

    builder: WorldBuilder
    centre: Array
    width_fraction: float  # of the view
    floor_y: float  # for doors and walls
    glass: bool
    omit_glass: bool  # leave out the glass, and whatever is attached to glass alone

    @property
    def depth(self) -> float:
        return self.builder.get_depth(self.centre)

    def sample_tilt(self) -> float:
        return math.radians(self.builder.rng.sample_range(self.builder.rig.tilt_deg))

    def sample_body_material(self, kind: ObjectKind, path_m: float) -> tuple[Material, ObjectKind]:
        """Return the material and kind of the object's body: glass, or its opaque decoy."""
        builder, rng = self.builder, self.builder.rng
        if not self.glass:
            is_curved = kind in (ObjectKind.BOTTLE, ObjectKind.CUP, ObjectKind.SPHERE)
            return builder.sample_material(self.depth, 1.5, 2.0 * is_curved), ObjectKind.OPAQUE_TWIN
        tinted = rng.sample_bernoulli(_TINTED_PROBABILITY * (2 if kind == ObjectKind.BOTTLE else 1))
        low, high = builder.rig.dust[0], builder.rig.dust[-1]
        dust = low + (high - low) * rng.random() ** 3  # most glass is nearly clean
        material = materials.sample_glass_material(rng, self.depth / builder.cameras.focal_px, path_m, tinted, dust)
        is_single_pane = kind in (ObjectKind.FRAMED_PANE, ObjectKind.FRAMELESS_PANE)
        return material, ObjectKind.TINTED_PANE if tinted and is_single_pane else kind

    def sample_pane_pose(self) -> tuple[Array, float, float]:
        """Return the rotation, half width and half height of a pane of 0.15 to 1.5 m that suits the view.

        Half the panes are tilted about a near-vertical axis, and the others about any axis.
        """
        builder, rng = self.builder, self.builder.rng
        upright_azimuth = rng.choice((0, math.pi)) + rng.sample_angle(20)
        azimuth = upright_azimuth if rng.sample_bernoulli(0.5) else rng.sample_angle(180)
        roll = rng.sample_angle(45 if rng.sample_bernoulli(0.2) else 8)
        rotation = build_rotation(roll=azimuth) @ build_rotation(yaw=self.sample_tilt(), roll=roll - azimuth)
        aspect = builder.cameras.height / builder.cameras.width
        fractions = self.width_fraction * rng.uniform(0.7, 1.15), aspect * rng.uniform(0.55, 1.05)
        half_size = builder.get_half_width(self.depth) * np.array(fractions)
        # The nearest corner stays at 70% or more of the centre's depth.
        half_size *= min(1.0, 0.3 * self.depth / max(np.abs(rotation[2, :2]) @ half_size, 1e-9))
        half_width, half_height = half_size.clip(0.075, 0.75)
        return builder.view @ rotation, half_width, half_height

    def sample_wall_rotation(self) -> Array:
        """Return the rotation of a vertical plane. Its tilt is reduced until no visible part is very near."""
        builder, tilt = self.builder, self.sample_tilt() * self.builder.rng.choice((-1, 1))
        corners = builder.unproject_corners(1.0)
        min_depth = max(0.4 * self.depth, 1.2 * builder.cameras.baseline_m / builder.get_half_width(1.0))
        while True:
            rotation = build_rotation(builder.heading + tilt)
            if abs(tilt) < 0.05 or self.centre @ rotation[:, 2] > min_depth * (corners @ rotation[:, 2]).max():
                return rotation
            tilt *= 0.85

    def add_panes(
        self, kind: ObjectKind, centres: list[Array], half_width: float, half_height: float, rotation: Array
    ) -> ObjectKind:
        """Fill a frame with glass, opaque panels or nothing, and return the frame's kind."""
        rng = self.builder.rng
        thickness = rng.uniform(0.003, 0.008)
        material, kind = self.sample_body_material(kind, thickness)
        if self.omit_glass if self.glass else rng.sample_bernoulli(_EMPTY_FRAME_PROBABILITY):
            return ObjectKind.EMPTY_FRAME
        for centre in centres:
            half_size = (half_width, half_height, thickness / 2)
            self.builder.add_primitive(shapes.SHEET, centre, half_size, rotation, material, kind)
        return ObjectKind.FRAME

    def add_framed_panes(
        self, kind: ObjectKind, centre: Array, half_size: Array, rotation: Array, bar_width: float, count: int = 1
    ) -> tuple[Material, ObjectKind]:
        """Add a frame with `count` panes, and return the frame's material and kind."""
        offsets = np.linspace(-0.8, 0.8, count) * half_size[2] * (count > 1)
        half_width, half_height = half_size[:2] - bar_width / 2
        centres = [centre + rotation[:, 2] * offset for offset in offsets]
        frame_kind = self.add_panes(kind, centres, half_width, half_height, rotation)
        material = self.builder.sample_material(self.depth)
        opening = (1 - bar_width / half_size[0], 1 - bar_width / half_size[1])
        self.builder.add_primitive(shapes.FRAME, centre, half_size, rotation, material, frame_kind, opening)
        return material, frame_kind

    def add_body(
        self,
        shape: int,
        centre: Array,
        half_size: Vector,
        rotation: Array,
        material: Material,
        kind: ObjectKind | None = None,
    ) -> None:
        """Add a solid body, or a part that is attached to it, unless the body is omitted glass."""
        if not (self.glass and self.omit_glass):
            self.builder.add_primitive(shape, centre, half_size, rotation, material, kind)


def _add_framed_pane(placement: ObjectPlacement, kind: ObjectKind) -> Footprint:
    rng = placement.builder.rng
    count = rng.choice((2, 2, 3)) if kind == ObjectKind.STACKED_PANES else 1
    rotation, half_width, half_height = placement.sample_pane_pose()
    bar_width = min(min(half_width, half_height) * rng.uniform(0.08, 0.28), 0.09)
    half_size = np.array([half_width, half_height, bar_width * rng.uniform(0.3, 0.7) * count])
    placement.add_framed_panes(kind, placement.centre, half_size, rotation, bar_width, count)
    return Footprint(placement.centre + rotation[:, 1] * half_height, half_width, True)


def _add_frameless_pane(placement: ObjectPlacement) -> Footprint:
    """Add a pane in a clamp. The pane is a solid box, so that its edges refract."""
    builder = placement.builder
    rotation, half_width, half_height = placement.sample_pane_pose()
    thickness = builder.rng.uniform(0.004, 0.012)
    material, kind = placement.sample_body_material(ObjectKind.FRAMELESS_PANE, thickness)
    placement.add_body(shapes.BOX, placement.centre, (half_width, half_height, thickness / 2), rotation, material, kind)
    base = placement.centre + rotation[:, 1] * half_height * 1.0801
    clamp_half_size = (half_width * builder.rng.uniform(0.3, 1.0), half_height * 0.08, thickness * 2)
    builder.add_primitive(shapes.BOX, base, clamp_half_size, rotation, builder.sample_material(placement.depth))
    return Footprint(base, half_width, True)


def _add_door(placement: ObjectPlacement) -> Footprint:
    """Add a single or double door with handles and often a rail, usually in a partition wall."""
    builder, rng, rotation = placement.builder, placement.builder.rng, placement.sample_wall_rotation()
    half_size = np.array([rng.uniform(0.38, 0.52), rng.uniform(0.98, 1.1), rng.uniform(0.015, 0.03)])
    half_width, half_height, _ = half_size
    base = np.array([placement.centre[0], placement.floor_y, placement.centre[2]])
    offsets = (-half_width, half_width) if rng.sample_bernoulli(0.3) else (0.0,)
    if len(offsets) == 1:  # from close by, shift the door so that one side of its frame stays in view
        shift = max(half_width - 0.5 * builder.get_half_width(placement.depth), 0)
        base += rotation[:, 0] * shift * rng.choice((-1, 1))
    centre, bar_width = base - (0, half_height, 0), rng.sample_log_uniform(0.025, 0.14)
    has_rail, rail_y = rng.sample_bernoulli(0.4), rng.uniform(-0.1, 0.3)
    handle_material = builder.sample_material(placement.depth, 1.0, 5.0)
    handle_half_size = (0.014, rng.uniform(0.08, 0.5), 0.014)
    for offset in offsets:
        leaf_centre = centre + rotation[:, 0] * offset
        material, kind = placement.add_framed_panes(ObjectKind.DOOR, leaf_centre, half_size, rotation, bar_width)
        handle_x = math.copysign(half_width - bar_width * 0.7, -offset or rng.uniform(-1, 1))
        handle_centre = leaf_centre + rotation @ (handle_x, 0, -0.06)
        builder.add_primitive(shapes.CYLINDER, handle_centre, handle_half_size, rotation, handle_material)
        if has_rail:
            rail_half_size = (half_width - bar_width, bar_width / 2, 0.012)
            builder.add_primitive(shapes.BOX, leaf_centre + DOWN * rail_y, rail_half_size, rotation, material, kind)
    if rng.sample_bernoulli(0.65):  # a frame whose lower half is under the floor
        wall_half_size = (rng.uniform(1.3, 4.0), 4.0, rng.uniform(0.04, 0.08))
        opening = (len(offsets) * half_width / wall_half_size[0], half_height / 2)
        material = builder.sample_material(placement.depth, 0.5, 0.0)
        wall_base = base + rotation[:, 2] * (wall_half_size[2] - 0.02)
        builder.add_primitive(shapes.FRAME, wall_base, wall_half_size, rotation, material, None, opening)
    return Footprint(base, len(offsets) * half_width, True)


def _add_glass_wall(placement: ObjectPlacement) -> Footprint:
    """Add a wall of glass on a floor track, nearly always with mullions, and often with a rail."""
    builder, rng, rotation = placement.builder, placement.builder.rng, placement.sample_wall_rotation()
    base = np.array([placement.centre[0], placement.floor_y, placement.centre[2]])
    spacing, half_bar, half_height = rng.uniform(0.7, 1.5), rng.sample_log_uniform(0.01, 0.05), rng.uniform(1.15, 1.5)
    half_length, centre = 4 * spacing, base - (0, half_height, 0)
    half_size = np.array([half_length, half_height, half_bar])
    material, kind = placement.add_framed_panes(
        ObjectKind.GLASS_WALL, centre, half_size, rotation, rng.uniform(0.03, 0.15)
    )
    for index in range(-3, 4) if rng.sample_bernoulli(0.93) else ():
        position = centre + rotation[:, 0] * index * spacing
        builder.add_primitive(shapes.BOX, position, (half_bar, half_height, half_bar * 0.9), rotation, material, kind)
    if rng.sample_bernoulli(0.55):
        position = base - (0, rng.uniform(0.8, 1.2), 0)
        builder.add_primitive(shapes.BOX, position, (half_length, half_bar, half_bar * 0.8), rotation, material, kind)
    return Footprint(base, spacing, True)


def _add_curved_object(placement: ObjectPlacement, kind: ObjectKind) -> Footprint:
    """Add a bottle, which is full and refracts as one solid, a cup or a sphere."""
    builder, rng, centre = placement.builder, placement.builder.rng, placement.centre
    shape, radius, half_height = {
        ObjectKind.BOTTLE: (
            rng.choice((shapes.BOTTLE, shapes.BOTTLE, shapes.JAR, shapes.JAR, shapes.FLASK)),
            rng.uniform(0.03, 0.055),
            rng.uniform(0.1, 0.17),
        ),
        ObjectKind.CUP: (rng.choice((shapes.CUP, shapes.TUMBLER)), rng.uniform(0.032, 0.055), rng.uniform(0.04, 0.075)),
        ObjectKind.SPHERE: (shapes.ELLIPSOID, sphere_radius := rng.uniform(0.03, 0.08), sphere_radius),
    }[kind]
    material, body_kind = placement.sample_body_material(kind, radius * (0.16 if kind == ObjectKind.CUP else 2.0))
    placement.add_body(shape, centre, (radius, half_height, radius), IDENTITY, material, body_kind)
    if kind == ObjectKind.BOTTLE and rng.sample_bernoulli(0.7):
        cap_half_size, cap_material = (0.43 * radius, 0.01, 0.43 * radius), builder.sample_material(placement.depth)
        placement.add_body(shapes.CYLINDER, centre - (0, half_height, 0), cap_half_size, IDENTITY, cap_material)
    if shape in (shapes.BOTTLE, shapes.JAR) and rng.sample_bernoulli(0.55):
        label_half_size = (1.01 * radius, half_height * rng.uniform(0.12, 0.38), 1.01 * radius)
        label_material = materials.sample_textured_material(rng, placement.depth / builder.cameras.focal_px)
        placement.add_body(shapes.RING, centre + DOWN * 0.4 * half_height, label_half_size, IDENTITY, label_material)
    return Footprint(centre + DOWN * half_height * 1.001, radius, False)


class ObjectType(NamedTuple):
    add_object: Callable[[ObjectPlacement], Footprint]
    weight: float  # at `best_distance_m`
    best_distance_m: float
    log_tolerance: float  # standard deviation of the weight over the logarithm of the distance

    def compute_weight(self, distance_m: float) -> float:
        return self.weight * math.exp(-0.5 * (math.log(distance_m / self.best_distance_m) / self.log_tolerance) ** 2)


WALL_NAMES = ("door", "glass_wall")
CURVED_NAMES = ("bottle", "cup", "sphere")
OBJECT_TYPES = {
    "framed_pane": ObjectType(partial(_add_framed_pane, kind=ObjectKind.FRAMED_PANE), 0.45, 0.6, 0.9),
    "stacked_panes": ObjectType(partial(_add_framed_pane, kind=ObjectKind.STACKED_PANES), 0.06, 0.6, 0.9),
    "frameless_pane": ObjectType(_add_frameless_pane, 0.1, 0.6, 0.9),
    "door": ObjectType(_add_door, 0.8, 2.5, 0.62),
    "glass_wall": ObjectType(_add_glass_wall, 0.25, 2.5, 0.8),
    "bottle": ObjectType(partial(_add_curved_object, kind=ObjectKind.BOTTLE), 0.22, 0.55, 0.6),
    "cup": ObjectType(partial(_add_curved_object, kind=ObjectKind.CUP), 0.13, 0.35, 0.6),
    "sphere": ObjectType(partial(_add_curved_object, kind=ObjectKind.SPHERE), 0.04, 0.4, 0.6),
}
