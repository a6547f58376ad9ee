"""Tests of the optics against closed-form results."""

import math
from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from raystereo.simulator import optics
from raystereo.simulator import world as shapes
from raystereo.simulator.world import Light, Material, Primitive, build_rotation
from tests.support.worlds import GLASS, build_open_world, build_pane, build_sphere, build_wall, render_left_view

CENTRE_PIXEL = (16, 24)


def render_centre_pixel(*primitives, **world_options):
    """Return I∥ and I⊥ of the pixel on the left camera's optical axis."""
    parallel, cross, _ = render_left_view(build_open_world(*primitives, size=(49, 33), baseline=1e-9, **world_options))
    return parallel[CENTRE_PIXEL], cross[CENTRE_PIXEL]


def get_sp_intensities(matrix):
    return matrix[0] + matrix[1], matrix[0] - matrix[1]


def test_interface_reflects_no_p_light_at_brewster_angle():
    (s, p) = get_sp_intensities(optics.compute_interface_mueller(math.cos(math.atan(1.5)), 1.5)[0])
    assert p == approx(0, abs=1e-12)
    assert s == approx(((1.5**2 - 1) / (1.5**2 + 1)) ** 2)


def test_mueller_matrices_conserve_energy_and_never_overpolarize():
    rng = np.random.default_rng(0)
    for cosine, refractive_index in zip(rng.uniform(0.01, 1, 200), rng.uniform(1.1, 2.4, 200), strict=True):
        for reflection, transmission in (
            optics.compute_interface_mueller(cosine, refractive_index),
            optics.compute_interface_mueller(cosine, 1 / refractive_index),
            optics.compute_pane_mueller(cosine, refractive_index, 1.0),
        ):
            assert np.add(get_sp_intensities(reflection), get_sp_intensities(transmission)) == approx([1, 1])
            for a, b, c, s in (reflection, transmission):
                assert b * b + c * c + s * s <= a * a + 1e-12


def test_total_internal_reflection_matches_fresnel_rhomb_retardance():
    (a, b, c, s), transmission = optics.compute_interface_mueller(math.cos(math.radians(54.62)), 1 / 1.51)
    assert (a, b, transmission[0]) == (1, 0, 0)
    assert math.degrees(math.atan2(s, c)) == approx(45, abs=0.05)


def test_pane_reflects_from_both_faces():
    parallel, cross = render_centre_pixel(build_pane(0), lamp=1.0, ambient=0.0)
    assert (parallel, cross) == approx((2 * 0.04 / 1.04, 0), abs=1e-6)


@pytest.mark.parametrize("degrees", [0, 10, 30, 45, 60, 90])
def test_lamp_reflection_obeys_malus_law(degrees):
    parallel, cross = render_centre_pixel(build_pane(0), lamp=1.0, ambient=0.0, analyzer=math.radians(degrees))
    assert parallel / (parallel + cross) == approx(math.cos(math.radians(degrees)) ** 2, abs=1e-5)


@pytest.mark.parametrize("azimuth", [0, 20, 45, 70, 90])
def test_reflected_ambient_polarization_rotates_with_pane_azimuth(azimuth):
    """At Brewster's angle, in front of a black wall, the light is fully s-polarized."""
    brewster = math.degrees(math.atan(1.5))
    parallel, cross = render_centre_pixel(build_pane(brewster, azimuth), build_wall(albedo=0.0, half_size=0.3))
    assert (parallel - cross) / (parallel + cross) == approx(-math.cos(math.radians(2 * azimuth)), abs=1e-4)


def test_diffuse_wall_depolarizes_lamp_light():
    parallel, cross = render_centre_pixel(build_wall(), lamp=10.0, ambient=0.0)
    assert parallel == cross
    assert parallel + cross == approx(0.5 * 10 * 0.24 / (math.pi * 2.52**2), rel=0.02)


def build_tilted_glass(shape):
    return Primitive(shape, np.array([0, 0, 0.5]), (0.07, 0.12, 0.07), build_rotation(0.3, 0.3, 0.2), GLASS)


@pytest.mark.parametrize(
    "primitive",
    [
        build_pane(50, 30),
        build_pane(50, 30, shape=shapes.BOX),
        build_sphere(),
        *map(build_tilted_glass, (shapes.BOTTLE, shapes.FLASK, shapes.CUP, shapes.TUMBLER, shapes.JAR)),
    ],
)
def test_clear_glass_is_invisible_in_uniform_light(primitive):
    """A white furnace test: only the low-weight rays that the tracer drops are missing."""
    parallel, cross, primitive_index = render_left_view(build_open_world(primitive))
    on_glass = primitive_index == 0
    assert on_glass.sum() > 100
    assert (parallel + cross).max() <= 1 + 1e-5
    assert (parallel + cross)[on_glass].mean() > 0.97
    assert abs((parallel - cross)[on_glass].mean()) < 0.01


@pytest.mark.parametrize("shape", [shapes.SHEET, shapes.BOX])
def test_tinted_glass_obeys_beer_lambert_law(shape):
    tinted = Material(glass=True, refractive_index=1.0001, absorption_per_m=(100.0,) * 3)
    assert sum(render_centre_pixel(build_pane(60, material=tinted, shape=shape))) == approx(
        math.exp(-100 * 0.004 / 0.5), rel=1e-3
    )


def test_glossy_coat_polarizes_reflection():
    coat = Material((0.0,) * 3, (0.0,) * 3, glossy=True)
    parallel, cross = render_centre_pixel(build_pane(math.degrees(math.atan(1.5)), material=coat))
    assert (parallel, cross) == approx((0, 0.1479 / 2), abs=1e-4)


WHITE = Material((1.0,) * 3, (1.0,) * 3)
IRON = WHITE._replace(metallic=1.0, refractive_index=2.9, extinction_coefficient=2.9)


@pytest.mark.parametrize("degrees", [0, 30, 60, 80])
def test_conductor_without_absorption_equals_dielectric(degrees):
    cosine = math.cos(math.radians(degrees))
    assert optics.compute_conductor_mueller(cosine, 1.5 + 0j) == approx(
        optics.compute_interface_mueller(cosine, 1.5)[0]
    )


def test_metal_matches_normal_reflectance_and_abeles_relation():
    assert sum(render_centre_pixel(build_pane(0, material=IRON))) == approx((1.9**2 + 2.9**2) / (3.9**2 + 2.9**2))
    reflectance_p, reflectance_s = 2 * np.array(render_centre_pixel(build_pane(45, material=IRON)))
    assert reflectance_p == approx(reflectance_s**2, rel=1e-5)


def test_conductor_retardance_inverts_to_its_refractive_index():
    """Ellipsometry: ε = sin²θ (1 + tan²θ ((1 − r) / (1 + r))²), where r = r_p / r_s."""
    angle = math.radians(70)
    a, b, c, s = optics.compute_conductor_mueller(math.cos(angle), 0.96 + 6.7j)
    ratio = complex(c, -s) / (a + b)
    permittivity = math.sin(angle) ** 2 * (1 + (math.tan(angle) * (1 - ratio) / (1 + ratio)) ** 2)
    assert permittivity == approx((0.96 + 6.7j) ** 2)


@pytest.mark.parametrize("degrees", [0, 30, 45, 90])
@pytest.mark.parametrize("source", ["screen", "window"])
def test_emitter_obeys_malus_law_for_partly_polarized_light(source, degrees):
    angle, analyzer = math.radians(degrees), math.radians(10)
    world = build_open_world(build_wall(), size=(49, 33), baseline=1e-9, analyzer=analyzer)
    if source == "screen":
        screen = WHITE._replace(emission=2.0, polarization=0.4, polarization_angle=angle)
        world.primitives.append(build_pane(0, material=screen))
    else:  # it faces the cameras, so its x axis is reversed
        world.lights.append(Light((0, 0, 1), (1, 1), build_rotation(math.pi), (2.0,) * 3, 0.4, False, -angle))
    parallel, cross, _ = render_left_view(world)
    modulation = 0.4 * math.cos(2 * (angle + analyzer))  # the analyzer angle is measured towards -y
    assert (parallel[CENTRE_PIXEL], cross[CENTRE_PIXEL]) == approx((1 + modulation, 1 - modulation), abs=1e-5)


def test_dust_replaces_its_fraction_of_specular_light_with_unpolarized_light():
    clean, dusty = (
        np.array(
            render_centre_pixel(build_pane(50, material=WHITE._replace(glass=True, dust=dust)), build_wall(1, 0, 0.3))
        )
        for dust in (0.0, 0.2)
    )
    assert dusty == approx(0.8 * clean + 0.2 * 0.5, rel=1e-5)


def test_ambient_occlusion_darkens_only_corners():
    side_wall = build_wall()._replace(centre=np.array([0.9, 0, 0]), rotation=build_rotation(math.pi / 2))
    image, _, _ = render_left_view(replace(build_open_world(build_wall(), side_wall), occlusion_radius_m=0.3))
    assert image[16, :36] == approx(0.25, rel=1e-3)
    assert 0.15 < image[16, 45] < 0.2


def test_glass_sphere_inverts_background():
    dark_half = build_wall(albedo=0.0)._replace(centre=np.array([3.0, 0, 2.5]))
    image, _, _ = render_left_view(build_open_world(build_sphere(), dark_half, baseline=1e-9))
    assert image[16, 2] > 0.4 > image[16, 45]
    assert image[16, 18] < 0.1 < 0.4 < image[16, 29]
