"""The analyzer, lens and sensor model, which converts each camera's radiance to recorded images."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from raystereo.scene import POLARIZED, UNPOLARIZED, Array, Views
from raystereo.simulator.optics import compute_polarizer_efficiency
from raystereo.simulator.renderer import Film
from raystereo.simulator.rng import SceneRng
from raystereo.simulator.settings import RigSettings
from raystereo.simulator.vectors import Vector
from raystereo.simulator.world import Cameras

# For each field of `Views`: the camera index, and the sign of I∥ − I⊥ in that view.
VIEW_LAYOUT = ((0, 1), (1, -1), (0, -1), (1, 1))


@dataclass(frozen=True)
class Sensor:
    """One scene's draw of the camera settings. Pairs hold the left and the right camera's value."""

    colour: bool
    blur_px: tuple[float, float]
    vignetting: tuple[float, float]
    analyzer_efficiency: float
    exposure: float
    full_well_e: float
    read_noise_e: float
    bit_depth: int
    right_gain: Vector
    black_level: float
    jpeg_quality: int | None
    has_border: bool
    has_projector: bool
    exposure_percentile: float = 98.0

    @classmethod
    def sample_from_rig(cls, rng: SceneRng, rig: RigSettings) -> "Sensor":
        blur, vignetting, gain = map(rng.sample_range, (rig.blur_px, rig.vignetting, rig.gain_mismatch))
        left_blur, right_blur = (math.hypot(blur, rng.sample_range(rig.defocus_px)) for _ in range(2))
        red, blue = ((1 + gain) * (1 + rng.sample_range(rig.colour_mismatch)) for _ in range(2))
        return cls(
            rig.colour,
            (left_blur, right_blur),
            (vignetting, vignetting + rng.sample_range(rig.vignetting_mismatch)),
            compute_polarizer_efficiency(rng.sample_range(rig.extinction_ratio)),
            rng.sample_range(rig.exposure),
            rng.sample_range(rig.full_well_e) * rng.sample_log_uniform(rig.light_level[0], rig.light_level[-1]),
            rng.sample_range(rig.read_noise_e),
            rig.bit_depth,
            (red, 1 + gain, blue),
            rng.sample_range(rig.black_level),
            rng.randint(40, 95) if rng.sample_bernoulli(rig.jpeg_probability) else None,
            rng.sample_bernoulli(rig.border_probability),
            rng.sample_bernoulli(rig.projector_probability),
        )

    def apply_lens(self, image: Array, camera: int) -> Array:
        """Apply the gain, blur and vignetting of camera 0 (left) or 1 (right) to an RGB image."""
        if not self.colour:
            image = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        if self.blur_px[camera]:
            image = cv2.GaussianBlur(image, (0, 0), self.blur_px[camera])
        y, x = (np.arange(side, dtype=np.float32) - (side - 1) / 2 for side in image.shape[:2])
        falloff = 1 - self.vignetting[camera] / (x[0] ** 2 + y[0] ** 2) * (x**2 + y[:, None] ** 2)
        gains = self.right_gain if camera else (1.0, 1.0, 1.0)
        return np.atleast_3d(image * cv2.merge([falloff * gain for gain in (gains if self.colour else gains[1:2])]))

    def simulate_readout(self, intensity: Array, noise: Array, light_gain: float = 1.0) -> Array:
        """Add shot and read noise to `intensity`, a fraction of full scale, then clip, quantize and compress it.

        `noise` has unit variance. `light_gain` multiplies the electron count at full scale, as more light at a lower
        sensor gain would.
        """
        full_scale_electrons = self.full_well_e * light_gain
        signal = intensity + noise * np.sqrt(
            np.maximum(intensity, 0) / full_scale_electrons + (self.read_noise_e / full_scale_electrons) ** 2
        )
        max_level = 2**self.bit_depth - 1
        image = np.rint((signal + self.black_level).clip(0, 1) * max_level) / max_level
        return _compress_jpeg(image, self.jpeg_quality) if self.jpeg_quality else image


def _compress_jpeg(image: Array, quality: int) -> Array:
    """Return a linear RGB or grey image after gamma encoding, JPEG compression and decoding."""
    encoded = np.rint(255 * image[..., ::-1] ** (1 / 2.2)).astype(np.uint8)
    _, data = cv2.imencode(".jpg", encoded, (cv2.IMWRITE_JPEG_QUALITY, quality))
    decoded = np.atleast_3d(np.asarray(cv2.imdecode(data, cv2.IMREAD_UNCHANGED)))
    return np.take(np.linspace(0, 1, 256, dtype=np.float32) ** 2.2, decoded[..., ::-1])


def _generate_dot_pattern(rng: np.random.Generator, height: int, width: int) -> Array:
    """Return a projector's image, with peaks of about 1: random dots, or one jittered lattice cell repeated."""
    spacing = rng.uniform(3.5, 9)
    if rng.random() < 0.4:
        points = rng.random((int(height * width / spacing**2), 2)) * (width, height)
    else:
        radius, period = int(math.hypot(height, width) / spacing / 2) + 2, rng.integers(3, 14)
        lattice = np.mgrid[-radius:radius, -radius:radius].reshape(2, -1).T
        jitter = rng.normal(0, rng.uniform(0.05, 0.3), (period, period, 2))
        points = (lattice + jitter[tuple((lattice % period).T)]) * spacing
        angle = rng.uniform(0, math.pi / 2)
        rotation = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
        points = points @ rotation + (width / 2, height / 2)
    columns, rows = points[((points >= 0) & (points < (width, height))).all(axis=1)].astype(int).T
    pattern, sigma = np.zeros((height, width), np.float32), rng.uniform(0.6, 0.7 + spacing / 12)
    pattern[rows, columns] = 2 * math.pi * sigma**2
    return cv2.GaussianBlur(pattern, (0, 0), sigma)


def project_dots(films: tuple[Film, Film], cameras: Cameras, rng: np.random.Generator) -> None:
    """Add to both films the unpolarized dots of a projector midway between the cameras, on the opaque surfaces."""
    pattern = _generate_dot_pattern(rng, cameras.height, 2 * cameras.width) * math.exp(rng.uniform(-0.7, 2))
    rows, columns = np.indices((cameras.height, cameras.width), np.float32)
    right_rows = rows - cameras.right_y_offset_px - cameras.right_roll * (columns - cameras.width / 2)
    reference_depth = np.percentile(films[0].opaque_depth[::3, ::3], 30)
    for film, side, film_rows in zip(films, (-0.5, 0.5), (rows, right_rows), strict=True):
        shift = side * cameras.focal_px * cameras.baseline_m / film.opaque_depth
        dots = cv2.remap(pattern, columns + shift.astype(np.float32) + cameras.width / 2, film_rows, cv2.INTER_LINEAR)
        film.total[:] *= 1 + (dots * np.minimum((reference_depth / film.opaque_depth) ** 2, 2))[..., None]


def sample_border_mask(rng: np.random.Generator, height: int, width: int) -> Array:
    """Return the (H, W) mask of the pixels that rectification leaves black: slanted, curved bands along the edges."""
    y, x = np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width)[None]
    mask = np.zeros((height, width), bool)
    for across, along in ((x, y), (-x, y), (y, x), (-y, x)):
        margin, slope, curvature = rng.uniform((-0.06, -0.04, -0.06), (0.12, 0.04, 0.06))
        mask |= across > 1 - margin + slope * along + curvature * along**2
    return mask


def capture_views(
    films: tuple[Film, Film], sensor: Sensor, rng: np.random.Generator, rig: RigSettings | None
) -> dict[str, Views]:
    """Return the rig's polarized views and their unpolarized twin or, if `rig` is None, one unpolarized pair.

    A view and its twin share the exposure and the noise sample, so they differ only in polarization.
    """
    totals = [sensor.apply_lens(film.total, camera) for camera, film in enumerate(films)]
    exposure = sensor.exposure / max(float(np.percentile(totals[0][::3, ::3], sensor.exposure_percentile)), 1e-9)
    means = [total * exposure for total in totals]
    layout = VIEW_LAYOUT if rig and rig.kind == "dual" else VIEW_LAYOUT[:2]
    noises = rng.standard_normal((len(layout), *means[0].shape), np.float32)

    light_gain = rig.twin_light_gain if rig else 1.0
    twin = [
        sensor.simulate_readout(means[camera], noises[view_index], light_gain)
        for view_index, (camera, _) in enumerate(layout)
    ]
    if rig is None:
        return {UNPOLARIZED: Views(*twin)}
    differences = [
        sensor.apply_lens(film.difference, camera) * (exposure * sensor.analyzer_efficiency)
        for camera, film in enumerate(films)
    ]
    polarized = [
        sensor.simulate_readout(means[camera] + sign * differences[camera], noises[view_index])
        for view_index, (camera, sign) in enumerate(layout)
    ]
    return {POLARIZED: Views(*polarized), UNPOLARIZED: Views(*twin)}
