"""Minimal worlds whose images have a closed form, or that another renderer can reproduce."""

import math

import numpy as np

from raystereo.scene import ObjectKind
from raystereo.simulator import world as shapes
from raystereo.simulator.renderer import render_world
from raystereo.simulator.world import Cameras, Light, Material, Primitive, World, build_rotation

GLASS = Material(glass=True)


def build_open_world(*primitives, lamp=0.0, ambient=1.0, size=(48, 32), focal_px=60.0, baseline=0.065, analyzer=0.0):
    cameras = Cameras(*size, focal_px, baseline, (analyzer, analyzer))
    lights = [Light(np.array([0, 0, -0.02]), (0.3, 0.2), build_rotation(), (lamp,) * 3, 1.0)] if lamp else []
    return World(cameras, (ambient,) * 3, True, lights, list(primitives))


def build_wall(depth=2.5, albedo=0.5, half_size=3.0):
    grey = (albedo,) * 3
    return Primitive(
        shapes.SHEET, np.array([0, 0, depth]), (half_size, half_size, 1e-3), build_rotation(), Material(grey, grey)
    )


def build_pane(tilt_deg, azimuth_deg=0.0, depth=0.5, half_size=0.12, material=GLASS, shape=shapes.SHEET):
    rotation = build_rotation(roll=math.radians(azimuth_deg)) @ build_rotation(yaw=math.radians(tilt_deg))
    return Primitive(
        shape, np.array([0, 0, depth]), (half_size, half_size, 0.002), rotation, material, ObjectKind.FRAMED_PANE
    )


def build_sphere(depth=0.5, radius=0.1, material=GLASS):
    return Primitive(
        shapes.ELLIPSOID, np.array([0, 0, depth]), (radius,) * 3, build_rotation(), material, ObjectKind.SPHERE
    )


def render_left_view(world):
    """Return I∥, I⊥ and the index of the first primitive hit, each (H, W), before the sensor model."""
    film, _ = render_world(world)
    total, difference = film.total[..., 1], film.difference[..., 1]
    return (total + difference) / 2, (total - difference) / 2, film.primitive_index
