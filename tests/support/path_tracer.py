"""Converts simulator worlds to Mitsuba 3, an independent polarized path tracer. Textures become a uniform colour."""

import math
from itertools import pairwise

import mitsuba as mi
import numpy as np

from raystereo.simulator import world as shapes

mi.set_variant("scalar_spectral_polarized")


def build_transform(centre, rotation, half_size):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = rotation * np.asarray(half_size), centre
    return mi.ScalarTransform4f(matrix.tolist())


def build_uniform_spectrum(value):
    return {"type": "uniform", "value": float(value)}


def build_bsdf(material):
    if material.glass:
        return {"type": "dielectric", "int_ior": material.refractive_index, "ext_ior": 1.0}
    return {
        "type": "twosided",
        "side": {"type": "diffuse", "reflectance": build_uniform_spectrum(np.mean(material.colour))},
    }


def build_revolved_mesh(primitive, profile):
    """Return a surface of revolution. Bands share no vertices, so normals are not smoothed across profile corners."""
    side_count = 48
    angles = np.linspace(0, 2 * np.pi, side_count, endpoint=False)
    rings = [point for band in pairwise(profile) for point in band]
    local_vertices = np.concatenate(
        [np.stack([r * np.cos(angles), np.full(side_count, y), r * np.sin(angles)], 1) for r, y in rings]
    )
    vertex = (np.arange(0, len(rings), 2)[:, None] * side_count + np.arange(side_count)).ravel()
    next_vertex = vertex - vertex % side_count + (vertex + 1) % side_count
    faces = np.concatenate(
        [
            np.stack([vertex, vertex + side_count, next_vertex], 1),
            np.stack([next_vertex, vertex + side_count, next_vertex + side_count], 1),
        ]
    )
    properties = mi.Properties()
    properties["bsdf"] = mi.load_dict(build_bsdf(primitive.material))
    mesh = mi.Mesh("revolved", len(local_vertices), len(faces), props=properties)
    buffers = mi.traverse(mesh)
    buffers["vertex_positions"] = (
        ((local_vertices * primitive.half_size) @ primitive.rotation.T + primitive.centre).ravel().astype(np.float32)
    )
    buffers["faces"] = faces.ravel().astype(np.uint32)
    buffers.update()
    return mesh


def convert_primitive(primitive):
    def build_shape(shape_type, offset=(0, 0, 0), scale=(1, 1, 1)):
        size = np.array(primitive.half_size)
        to_world = build_transform(
            primitive.centre + primitive.rotation @ (size * offset), primitive.rotation, size * scale
        )
        return {"type": shape_type, "to_world": to_world, "bsdf": build_bsdf(primitive.material)}

    if primitive.shape == shapes.BOX or (primitive.shape == shapes.SHEET and primitive.material.glass):
        return [build_shape("cube")]
    if primitive.shape in (shapes.SHEET, shapes.PERFORATED_SHEET):
        return [build_shape("rectangle")]
    if primitive.shape == shapes.FRAME:
        x, y = primitive.opening
        posts = [build_shape("cube", (side * (1 + x) / 2, 0, 0), ((1 - x) / 2, 1, 1)) for side in (-1, 1)]
        return posts + [build_shape("cube", (0, side * (1 + y) / 2, 0), (x, (1 - y) / 2, 1)) for side in (-1, 1)]
    if primitive.shape == shapes.ELLIPSOID:
        if len(set(primitive.half_size)) == 1:
            return [build_shape("sphere")]
        return [build_revolved_mesh(primitive, [(math.sin(a), -math.cos(a)) for a in np.linspace(0, math.pi, 13)])]
    profile_index = primitive.shape - shapes.CYLINDER
    return [build_revolved_mesh(primitive, shapes.PROFILES[profile_index, : shapes.PROFILE_LENGTHS[profile_index]])]


def convert_light(light):
    """Return the light's shapes. A polarized light is an unpolarized one of twice the radiance behind a polarizer."""
    size = (*light.half_size, 1)
    radiance = build_uniform_spectrum(np.mean(light.radiance) * (2 if light.polarization else 1))
    emitter = {
        "type": "rectangle",
        "to_world": build_transform(light.centre, light.rotation, size),
        "emitter": {"type": "area", "radiance": radiance},
        "bsdf": {"type": "diffuse", "reflectance": build_uniform_spectrum(0)},
    }
    # Mitsuba's shadow rays stop short by 0.1% of their length, so they would miss a polarizer nearer to the emitter.
    polarizer_to_world = build_transform(
        light.centre + 0.008 * light.rotation[:, 2], light.rotation, np.add(size, 0.004)
    )
    polarizer = {"type": "rectangle", "to_world": polarizer_to_world, "bsdf": {"type": "polarizer"}}
    return [emitter, polarizer] if light.polarization else [emitter]


def load_scene(world, side=-0.5):
    cameras = world.cameras
    x = side * cameras.baseline_m
    objects = [part for primitive in world.primitives for part in convert_primitive(primitive)]
    objects += [part for light in world.lights for part in convert_light(light)]
    return mi.load_dict(
        {
            "type": "scene",
            "integrator": {"type": "stokes", "inner": {"type": "path", "max_depth": 16, "rr_depth": 8}},
            "camera": {
                "type": "perspective",
                "fov": math.degrees(2 * math.atan(cameras.width / 2 / cameras.focal_px)),
                "near_clip": 1e-3,
                "to_world": mi.ScalarTransform4f().look_at([x, 0, 0], [x, 0, 1], [0, -1, 0]),
                "film": {
                    "type": "hdrfilm",
                    "width": cameras.width,
                    "height": cameras.height,
                    "rfilter": {"type": "box"},
                },
            },
            "room_light": {"type": "constant", "radiance": build_uniform_spectrum(np.mean(world.ambient))},
            **{f"object{index}": item for index, item in enumerate(objects)},
        }
    )


def render_analyzer_views(scene, sample_count, seed=0):
    """Return I∥ and I⊥ as luminance, each (H, W)."""
    channels = np.array(mi.render(scene, spp=sample_count, seed=seed))
    stokes = channels[..., -12:].reshape(*channels.shape[:2], 4, 3) @ [0.2126, 0.7152, 0.0722]
    return (stokes[..., 0] + stokes[..., 1]) / 2, (stokes[..., 0] - stokes[..., 1]) / 2
