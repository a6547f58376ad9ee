"""A fixed bank of tileable greyscale textures with mipmaps, and the kernel that samples it."""

import math
from collections.abc import Callable
from functools import cache

import cv2
import numpy as np

from raystereo.scene import Array
from raystereo.simulator.vectors import jit_kernel

TEXTURE_SIZE = 256
MIP_LEVEL_COUNT = 8
_LEVEL_OFFSETS = np.cumsum([0] + [(TEXTURE_SIZE >> level) ** 2 for level in range(MIP_LEVEL_COUNT)])
PERIODS_PER_TILE = 4  # of the regular patterns


def _generate_fractal_noise(rng: np.random.Generator, slope: float | None = None, stretch: float = 1.0) -> Array:
    frequency = np.hypot(np.fft.fftfreq(TEXTURE_SIZE)[:, None] * stretch, np.fft.rfftfreq(TEXTURE_SIZE)[None])
    frequency[0, 0] = np.inf
    white_spectrum = np.fft.rfft2(rng.standard_normal((TEXTURE_SIZE, TEXTURE_SIZE)))
    spectrum = white_spectrum / frequency ** (slope or rng.uniform(0.5, 1.5))
    noise = np.fft.irfft2(spectrum)
    return 0.5 + 0.22 * noise / noise.std()


def _generate_anisotropic_noise(rng: np.random.Generator) -> Array:
    return _generate_fractal_noise(rng, stretch=rng.uniform(4, 20))


def _generate_thresholded_noise(rng: np.random.Generator) -> Array:
    return 0.5 + 12 * (_generate_fractal_noise(rng, slope=rng.uniform(1.5, 2.2)) - 0.5)


def _generate_dead_leaves(rng: np.random.Generator) -> Array:
    image = np.full((TEXTURE_SIZE, TEXTURE_SIZE), 128, np.uint8)
    circle_probability, min_radius = rng.random(), rng.uniform(2, 6)
    for x, y, size, aspect, grey, shape_sample in rng.random((700, 6)).tolist():
        radius = min(min_radius / math.sqrt(size + 1e-4), 60)
        centre = np.array([x * TEXTURE_SIZE, y * TEXTURE_SIZE])
        if shape_sample < circle_probability:
            cv2.circle(image, centre.astype(int).tolist(), int(radius), (255 * grey,), -1)
        else:
            half_size = np.array([radius, radius * (0.2 + aspect)])
            corners = (centre - half_size).astype(int).tolist(), (centre + half_size).astype(int).tolist()
            cv2.rectangle(image, *corners, (255 * grey,), -1)
    return image / 255


def _generate_polylines(rng: np.random.Generator) -> Array:
    image = np.zeros((TEXTURE_SIZE, TEXTURE_SIZE), np.uint8)
    stroke_scale = rng.uniform(6, 60)
    for _ in range(int(3000 / stroke_scale)):
        stroke = rng.uniform(0, TEXTURE_SIZE, 2) + np.cumsum(rng.normal(0, stroke_scale / 2, (3, 2)), axis=0)
        cv2.polylines(image, [stroke.astype(np.int32)], False, (255,), int(rng.integers(1, 4)))
    return image / 255


def _generate_wood(rng: np.random.Generator) -> Array:
    rings = _generate_fractal_noise(rng, 2.2, rng.uniform(3, 8)) * rng.uniform(4, 14) % 1
    return 0.5 * rings + 0.5 * _generate_fractal_noise(rng, 0.7, 12)


def _generate_smooth_noise(rng: np.random.Generator) -> Array:
    return 0.5 + rng.uniform(1.5, 6) * (_generate_fractal_noise(rng, slope=rng.uniform(2.5, 3.5)) - 0.5)


def _generate_smudges(rng: np.random.Generator) -> Array:
    patches = _generate_fractal_noise(rng, 1.8, rng.uniform(1, 3)).clip(0, 1) ** 3
    return 3 * patches * _generate_fractal_noise(rng) + (rng.random(patches.shape) < rng.uniform(0, 0.01))


def _generate_foliage(rng: np.random.Generator) -> Array:
    clumps, leaves = _generate_fractal_noise(rng, 1.6), cv2.blur(_generate_fractal_noise(rng, 0.6), (3, 3))
    return 0.5 + 12 * (0.5 * clumps + leaves - rng.uniform(0.7, 0.85))


def _generate_text(rng: np.random.Generator) -> Array:
    """Return rows of glyphs, each a random stroke on a 3x3 grid."""
    image, line_height = np.zeros((TEXTURE_SIZE, TEXTURE_SIZE), np.uint8), int(rng.choice((12, 16, 32)))
    rows, columns = np.mgrid[2:TEXTURE_SIZE:line_height, 2 : TEXTURE_SIZE : line_height * 2 // 3]
    corners = np.stack([columns, rows], -1)[rng.random(rows.shape) < 0.8]
    strokes = corners[:, None] + rng.integers(0, 3, (len(corners), 5, 2)) * line_height * np.array([0.2, 0.3])
    cv2.polylines(image, list(strokes.astype(np.int32)), False, (255,), line_height // 12)
    return image / 255


def _generate_blocks(rng: np.random.Generator) -> Array:
    """Return random cells: binary as in fiducial markers, or grey as in rows of books and planks."""
    cells = rng.random((rng.choice((2, 4, 16, 32)), rng.choice((16, 32))))
    cells = cells.round() if len(cells) > 4 else cells
    return cv2.resize(cells, (TEXTURE_SIZE, TEXTURE_SIZE), interpolation=cv2.INTER_NEAREST)


def _get_phases() -> tuple[Array, Array]:
    rows, columns = np.indices((TEXTURE_SIZE, TEXTURE_SIZE)) * PERIODS_PER_TILE / TEXTURE_SIZE
    return columns, rows


def _generate_chessboard(_: np.random.Generator) -> Array:
    x, y = _get_phases()
    return 1.0 * ((x % 1 < 0.5) ^ (y % 1 < 0.5))


def _generate_grille(rng: np.random.Generator) -> Array:
    """Return stripes, or a square or diagonal grid."""
    x, y = _get_phases()
    first, second = ((x, x), (y, y), (x, y), (x + y, x - y))[rng.choice(4, p=(0.4, 0.1, 0.35, 0.15))]
    return 1.0 * (np.minimum(first % 1, second % 1) < rng.uniform(0.12, 0.55))


def _generate_bricks(rng: np.random.Generator) -> Array:
    """Return bricks or tiles, each of a slightly different brightness."""
    x, y = _get_phases()
    aspect = rng.choice((1, 2, 3))
    y *= aspect
    x = (x + (aspect > 1) * (y // 1) / 2) % PERIODS_PER_TILE
    shades = rng.uniform(0, rng.uniform(0, 0.5), (3 * PERIODS_PER_TILE, PERIODS_PER_TILE))
    is_joint = np.minimum(x % 1, y % 1 / aspect) < rng.uniform(0.03, 0.1)
    return np.where(is_joint, 1.0, shades[y.astype(int), x.astype(int)])


def _generate_windows(rng: np.random.Generator) -> Array:
    x, y = (np.abs(phase % 1 - 0.5) for phase in _get_phases())
    return 1.0 * ((x < rng.uniform(0.2, 0.45)) & (y < rng.uniform(0.2, 0.4)) & (x > rng.uniform(-0.02, 0.04)))


def _generate_gradient(_: np.random.Generator) -> Array:
    return 0.5 + 0.5 * np.sin(_get_phases()[1] * 2 * math.pi / PERIODS_PER_TILE)


_GENERATORS: list[Callable[[np.random.Generator], Array]] = []


def _register_textures(*generators: Callable[[np.random.Generator], Array], count: int = 12) -> list[int]:
    """Add `count` textures from each generator to the bank, and return their indices."""
    start = len(_GENERATORS)
    _GENERATORS.extend(generators * count)
    return list(range(start, len(_GENERATORS)))


NOISE_INDICES = _register_textures(_generate_fractal_noise, count=24)
GRAIN_INDICES = NOISE_INDICES + _register_textures(
    _generate_anisotropic_noise, _generate_wood, _generate_dead_leaves, _generate_dead_leaves
)
FOLIAGE_INDICES = _register_textures(_generate_foliage)
LACE_INDICES = FOLIAGE_INDICES + _register_textures(_generate_thresholded_noise, _generate_polylines)
PRINT_INDICES = _register_textures(_generate_text, _generate_blocks)
IRREGULAR_INDICES = GRAIN_INDICES + LACE_INDICES + PRINT_INDICES
SMOOTH_INDICES = _register_textures(_generate_smooth_noise, count=6)
SMUDGE_INDICES = _register_textures(_generate_smudges, count=8)
GRILLE_INDICES = _register_textures(_generate_grille, count=16)
FACADE_INDICES = _register_textures(_generate_bricks, _generate_windows, count=10)
CHESSBOARD_INDEX, GRADIENT_INDEX = _register_textures(_generate_chessboard, _generate_gradient, count=1)
REGULAR_INDICES = GRILLE_INDICES + FACADE_INDICES + 6 * [CHESSBOARD_INDEX]


@cache
def build_texture_bank() -> Array:
    """Return all textures as uint8, (texture count, texel count of all mip levels)."""
    bank = np.empty((len(_GENERATORS), _LEVEL_OFFSETS[-1]), np.uint8)
    for texture_index, generate_texture in enumerate(_GENERATORS):
        image = 255 * generate_texture(np.random.default_rng(texture_index)).clip(0, 1)
        for level in range(MIP_LEVEL_COUNT):
            bank[texture_index, _LEVEL_OFFSETS[level] : _LEVEL_OFFSETS[level + 1]] = image.round().ravel()
            image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return bank


@jit_kernel
def _sample_bilinear(bank: Array, texture_index: int, level: int, u: float, v: float) -> float:
    level_size = TEXTURE_SIZE >> level
    x, y = u * level_size - 0.5, v * level_size - 0.5
    column, row = math.floor(x), math.floor(y)
    x_weight, y_weight = x - column, y - row
    wrap_mask = level_size - 1
    # Unsigned indices skip Numba's check for negative indices.
    top_offset = np.uint64(_LEVEL_OFFSETS[level] + (row & wrap_mask) * level_size)
    bottom_offset = np.uint64(_LEVEL_OFFSETS[level] + ((row + 1) & wrap_mask) * level_size)
    left_column, right_column = np.uint64(column & wrap_mask), np.uint64((column + 1) & wrap_mask)
    texels = bank[np.uint64(texture_index)]
    top = texels[top_offset + left_column] * (1.0 - x_weight) + texels[top_offset + right_column] * x_weight
    bottom = texels[bottom_offset + left_column] * (1.0 - x_weight) + texels[bottom_offset + right_column] * x_weight
    return (top + (bottom - top) * y_weight) * (1.0 / 255.0)


@jit_kernel
def sample_texture(bank: Array, texture_index: int, u: float, v: float, footprint: float) -> float:
    """Return the texture's mean, in [0, 1], over a square of side `footprint` at (u, v). One tile has side 1."""
    footprint_texels = footprint * TEXTURE_SIZE
    if footprint_texels <= 1.0:
        return _sample_bilinear(bank, texture_index, 0, u, v)
    level = 0
    while footprint_texels >= 2.0 and level < MIP_LEVEL_COUNT - 2:
        footprint_texels *= 0.5
        level += 1
    fine = _sample_bilinear(bank, texture_index, level, u, v)
    return fine + (_sample_bilinear(bank, texture_index, level + 1, u, v) - fine) * min(footprint_texels - 1.0, 1.0)
