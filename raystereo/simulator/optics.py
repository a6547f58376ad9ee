"""Mueller calculus for rays that are traced from the camera to the light.

A ray carries rows of its path's accumulated Mueller matrix. The camera's measurement is the product of a row and the
Stokes vector of the light arriving along the ray. A Stokes frame is identified by its x axis; its y axis is the cross
product of the light's propagation direction and x.
"""

import cmath
import math

from raystereo.simulator.vectors import Vector, cross, dot, jit_kernel

MuellerRow = tuple[float, float, float, float]
# In the s-p frame a smooth surface's Mueller matrix is [[a, b, 0, 0], [b, a, 0, 0], [0, 0, c, s], [0, 0, -s, c]].
MuellerMatrix = tuple[float, float, float, float]


@jit_kernel
def compute_frame_rotation(axis: Vector, new_axis: Vector, direction: Vector) -> tuple[float, float]:
    """Return the cosine and sine of twice the angle between two Stokes frames of a ray along `direction`."""
    cosine = dot(new_axis, axis)
    sine = dot(cross(axis, new_axis), direction)
    return cosine * cosine - sine * sine, 2.0 * sine * cosine


@jit_kernel
def rotate_row(row: MuellerRow, rotation: tuple[float, float]) -> MuellerRow:
    cosine, sine = rotation
    return row[0], row[1] * cosine - row[2] * sine, row[1] * sine + row[2] * cosine, row[3]


@jit_kernel
def apply_mueller(row: MuellerRow, matrix: MuellerMatrix) -> MuellerRow:
    a, b, c, s = matrix
    return row[0] * a + row[1] * b, row[0] * b + row[1] * a, row[2] * c - row[3] * s, row[2] * s + row[3] * c


@jit_kernel
def build_diattenuator(intensity_s: float, intensity_p: float, coherence: float) -> MuellerMatrix:
    return (intensity_s + intensity_p) / 2, (intensity_s - intensity_p) / 2, coherence, 0.0


@jit_kernel
def remove_polarization(matrix: MuellerMatrix) -> MuellerMatrix:
    return matrix[0], 0.0, 0.0, 0.0


@jit_kernel
def compute_refracted_cosine(cosine: float, relative_index: float) -> float:
    """Return the cosine of the refraction angle by Snell's law, or 0 for total internal reflection."""
    return math.sqrt(max(1.0 - (1.0 - cosine * cosine) / (relative_index * relative_index), 0.0))


@jit_kernel
def compute_fresnel_amplitudes(cosine: float, relative_index: float) -> tuple[float, float]:
    refracted_cosine = compute_refracted_cosine(cosine, relative_index)
    return (
        (cosine - relative_index * refracted_cosine) / (cosine + relative_index * refracted_cosine),
        (relative_index * cosine - refracted_cosine) / (relative_index * cosine + refracted_cosine),
    )


@jit_kernel
def compute_interface_mueller(cosine: float, relative_index: float) -> tuple[MuellerMatrix, MuellerMatrix]:
    """Return the reflection and transmission matrices of one smooth dielectric interface."""
    beyond_critical = 1.0 - cosine * cosine - relative_index * relative_index
    if beyond_critical >= 0.0:
        # Total internal reflection is lossless, and shifts the phase of p relative to s.
        tangent = cosine * math.sqrt(beyond_critical) / (1.0 - cosine * cosine)
        norm = 1.0 / (1.0 + tangent * tangent)
        return (1.0, 0.0, (1.0 - tangent * tangent) * norm, 2.0 * tangent * norm), (0.0, 0.0, 0.0, 0.0)
    r_s, r_p = compute_fresnel_amplitudes(cosine, relative_index)
    transmittance_s, transmittance_p = 1.0 - r_s * r_s, 1.0 - r_p * r_p
    return (
        build_diattenuator(r_s * r_s, r_p * r_p, r_s * r_p),
        build_diattenuator(transmittance_s, transmittance_p, math.sqrt(transmittance_s * transmittance_p)),
    )


@jit_kernel
def compute_conductor_mueller(cosine: float, index: complex) -> MuellerMatrix:
    """Return the reflection matrix of a smooth conductor with the complex refractive index `index`."""
    permittivity = index * index
    root = cmath.sqrt(permittivity - (1.0 - cosine * cosine))
    r_s, r_p = (cosine - root) / (cosine + root), (permittivity * cosine - root) / (permittivity * cosine + root)
    reflectance_s, reflectance_p = r_s.real**2 + r_s.imag**2, r_p.real**2 + r_p.imag**2
    coherence = r_s * r_p.conjugate()
    return (reflectance_s + reflectance_p) / 2, (reflectance_s - reflectance_p) / 2, coherence.real, coherence.imag


@jit_kernel
def _sum_internal_reflections(
    reflectance: float, transmittance: float, bulk_transmittance: float
) -> tuple[float, float]:
    """Sum the geometric series of reflections between a pane's two faces."""
    total_transmittance = transmittance / (1.0 - (reflectance * bulk_transmittance) ** 2)
    return reflectance * (1.0 + total_transmittance * bulk_transmittance * bulk_transmittance), total_transmittance


@jit_kernel
def compute_pane_mueller(
    cosine: float, relative_index: float, bulk_transmittance: float
) -> tuple[MuellerMatrix, MuellerMatrix]:
    """Return the reflection and transmission matrices of a pane, summing all internal reflections incoherently.

    `bulk_transmittance` is the fraction of light left after one pass through the glass. The returned transmission
    excludes the absorption of the first pass, which the caller applies per colour channel.
    """
    r_s, r_p = compute_fresnel_amplitudes(cosine, relative_index)
    transmittance_s, transmittance_p = 1.0 - r_s * r_s, 1.0 - r_p * r_p
    reflected_s, transmitted_s = _sum_internal_reflections(
        r_s * r_s, transmittance_s * transmittance_s, bulk_transmittance
    )
    reflected_p, transmitted_p = _sum_internal_reflections(
        r_p * r_p, transmittance_p * transmittance_p, bulk_transmittance
    )
    reflected_sp, transmitted_sp = _sum_internal_reflections(
        r_s * r_p, transmittance_s * transmittance_p, bulk_transmittance
    )
    return (
        build_diattenuator(reflected_s, reflected_p, reflected_sp),
        build_diattenuator(transmitted_s, transmitted_p, transmitted_sp),
    )


def compute_polarizer_efficiency(extinction_ratio: float) -> float:
    """Return the degree of polarization of unpolarized light after it passes a polarizer."""
    return (extinction_ratio - 1) / (extinction_ratio + 1)
