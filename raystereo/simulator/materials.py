"""Random materials. `pixel_size_m` is the width of a pixel at the surface, and scales the textures."""

import math

from raystereo.simulator import textures
from raystereo.simulator.rng import SceneRng
from raystereo.simulator.vectors import Vector
from raystereo.simulator.world import Material

_BLACK, _WHITE = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
# (n, k) at 550 nm of aluminium, chromium, iron and silver.
_METAL_INDICES = ((0.96, 6.7), (3.1, 3.3), (2.9, 2.9), (0.06, 3.6))


def _sample_albedo(rng: SceneRng) -> Vector:
    """Return an RGB albedo with a mean of about 0.4, as indoors. Darker rooms would exaggerate reflections."""
    brightness = rng.sample_log_uniform(0.03, 0.3) if rng.sample_bernoulli(0.2) else rng.uniform(0.3, 0.85)
    if rng.sample_bernoulli(0.25):  # a saturated dye
        red, green, blue = rng.sample([brightness * rng.sample_log_uniform(low, 1) for low in (1, 0.1, 0.03)], 3)
        return red, green, blue
    return rng.sample_colour(brightness, rng.random() ** 1.5)


def _blend_colours(start: Vector, end: Vector, fraction: float) -> Vector:
    red, green, blue = (a + (b - a) * fraction for a, b in zip(start, end, strict=True))
    return red, green, blue


def sample_textured_material(rng: SceneRng, pixel_size_m: float, contrast: float = 1.0) -> Material:
    """Return a diffuse material with two irregular textures at different scales. A `contrast` of 0 is blank."""
    colour = _sample_albedo(rng)
    other_colour, blend = _sample_albedo(rng), rng.sample_log_uniform(0.08, 1.0)
    if rng.sample_bernoulli(0.3):  # as in print: one colour is much darker than the other
        colour, other_colour = rng.sample((colour, _blend_colours(other_colour, _BLACK, rng.uniform(0.6, 0.95))), 2)
        blend = 1.0
    secondary_colour = _blend_colours(colour, other_colour, contrast * blend)
    grain_contrast = min(contrast * rng.sample_log_uniform(0.05, 0.8), 1 / max(*colour, *secondary_colour) - 1)
    angle = rng.sample_angle(180) if rng.sample_bernoulli(0.4) else rng.choice((0, math.pi / 2))
    tile_size_m = pixel_size_m * textures.TEXTURE_SIZE
    return Material(
        colour=colour,
        secondary_colour=secondary_colour,
        pattern=rng.choice(textures.IRREGULAR_INDICES),
        pattern_tiles_per_m=1 / (tile_size_m * rng.sample_log_uniform(0.6, 5.0)),
        grain=rng.choice(textures.GRAIN_INDICES),
        grain_tiles_per_m=1 / (tile_size_m * rng.sample_log_uniform(0.5, 2.5)),
        grain_contrast=rng.sample_colour(grain_contrast, rng.random() ** 2),
        texture_axis=(math.cos(angle), math.sin(angle)),
        texture_offset=(rng.random(), rng.random()),
        roughness=rng.sample_log_uniform(0.005, 0.3),
        refractive_index=rng.uniform(1.4, 1.6),
    )


def sample_blank_material(rng: SceneRng, pixel_size_m: float) -> Material:
    """Return paint or plastic, usually pale, whose texture is at or below the sensor noise."""
    material = sample_textured_material(rng, pixel_size_m, rng.sample_log_uniform(0.002, 0.06))
    if rng.sample_bernoulli(0.4):
        return material
    colour = rng.sample_colour(rng.uniform(0.55, 0.9), 0.15)
    return material._replace(colour=colour, secondary_colour=colour)


def sample_regular_material(rng: SceneRng, pixel_size_m: float, period_px: float, patterns: list[int]) -> Material:
    """Return a material that repeats one of the textures `patterns` every `period_px` pixels."""
    material = sample_textured_material(rng, pixel_size_m, rng.sample_log_uniform(0.01, 1.0))
    dark_colour = _blend_colours(material.colour, _BLACK, rng.uniform(0.3, 0.95))
    first, second = rng.sample((material.colour, dark_colour), 2)
    return material._replace(
        colour=first,
        secondary_colour=second,
        pattern=rng.choice(patterns),
        pattern_tiles_per_m=1 / (pixel_size_m * period_px * textures.PERIODS_PER_TILE),
        texture_axis=(1.0, 0.0) if rng.sample_bernoulli(0.8) else material.texture_axis,
    )


def sample_metal_material(rng: SceneRng, pixel_size_m: float, is_mirror: bool = False) -> Material:
    """Return a mirror, or a slightly tinted metal that is partly diffuse."""
    index, extinction_coefficient = _METAL_INDICES[0] if is_mirror else rng.choice(_METAL_INDICES)
    colour = _WHITE if is_mirror else rng.sample_colour(rng.uniform(0.6, 0.9), 0.3)
    return sample_textured_material(rng, pixel_size_m, 0.0 if is_mirror else 0.1)._replace(
        colour=colour,
        secondary_colour=colour,
        metallic=1.0 if is_mirror else rng.uniform(0.3, 0.9),
        roughness=0.0 if is_mirror else rng.sample_log_uniform(0.02, 0.4),
        refractive_index=index,
        extinction_coefficient=extinction_coefficient,
    )


def sample_screen_material(rng: SceneRng, pixel_size_m: float, polarization: bool) -> Material:
    """Return an LCD, which emits light that is polarized horizontally, vertically or diagonally."""
    return sample_textured_material(rng, pixel_size_m)._replace(
        secondary_colour=_sample_albedo(rng),
        texture_axis=(1.0, 0.0),
        emission=rng.uniform(0.7, 3.0),
        polarization=0.99 * polarization,
        polarization_angle=math.radians(rng.choice((0, 0, 90, 90, 45, 135))),
    )


def sample_glass_material(rng: SceneRng, pixel_size_m: float, path_m: float, tinted: bool, dust: float) -> Material:
    """Return glass that absorbs about 1% of the light over `path_m`, or up to 60% if `tinted`.

    Tinted solids, with a `path_m` over 3 cm, absorb up to 95%, as a full bottle can.
    """
    optical_depth = rng.sample_log_uniform(0.2, 3.0 if path_m > 0.03 else 0.9) if tinted else 0.015
    red, green, blue = (loss / path_m for loss in rng.sample_colour(optical_depth, 0.8))
    return Material(
        colour=_BLACK,
        secondary_colour=_WHITE,
        pattern=rng.choice(textures.SMUDGE_INDICES),
        pattern_tiles_per_m=1 / (pixel_size_m * textures.TEXTURE_SIZE * rng.sample_log_uniform(0.5, 2.0)),
        texture_offset=(rng.random(), rng.random()),
        glass=True,
        refractive_index=rng.uniform(1.47, 1.54),
        absorption_per_m=(red, green, blue),
        dust=dust,
    )
