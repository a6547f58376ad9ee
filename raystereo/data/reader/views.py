"""Decodes conventional images, polarization mosaics and polarization maps into views in linear intensity."""

import zlib
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from raystereo.data.encoding import is_srgb, require_same_dtype, to_linear
from raystereo.data.reader import images, roles
from raystereo.data.reader.headers import ImageHeader
from raystereo.data.reader.mosaic import demosaic_analyzer, has_mosaic_pattern, has_packed_pixels
from raystereo.data.reader.scene_files import SceneFiles
from raystereo.data.reader.twin import NoiseCorrelation, synthesize_unpolarized_views
from raystereo.data.rig_config import COLOUR_SENSOR, NO_SENSOR, RigConfig
from raystereo.errors import DataError
from raystereo.scene import ASYMMETRIC, DUAL, LIGHTS, POLARIZED, UNPOLARIZED, UNPOLARIZED_RIG, Array, Views

_POLARIZATION_MAP_UNIT = 1e-4
_MIN_MOSAIC_SIDE = 4


class DecodedViews(NamedTuple):
    by_role: dict[str, Array]  # keyed by the roles in roles.VIEWS; each (H, W, 1 or 3), linear intensity
    from_srgb: bool
    checksum: int  # CRC-32 of the first view as stored, because linearization rounds differently on different CPUs
    header: ImageHeader  # of the first view


def is_mosaic(files: Collection[str], rig_config: RigConfig) -> bool:
    return rig_config.sensor not in (None, NO_SENSOR) and _may_be_mosaic(files)


def _may_be_mosaic(files: Collection[str]) -> bool:
    return "left_parallel" not in files and "left_polarization" not in files


def _to_linear(scene_files: SceneFiles, role: str, pixels: Array, default_encoding: str | None = None) -> Array:
    rig_config = scene_files.rig_config
    return to_linear(scene_files.files[role], pixels, rig_config.encoding or default_encoding, rig_config.black_level)


def _reject_misread_raw_frame(scene_files: SceneFiles, role: str, image: images.DecodedImage) -> None:
    """Raise `DataError` for packed pixels, and for a mosaic that would be read as a grey image or be rotated."""
    path, rig_config = scene_files.files[role], scene_files.rig_config
    if rig_config.sensor == NO_SENSOR or not images.is_grey(image.pixels):
        return
    frame = image.pixels[..., 0]
    if has_packed_pixels(frame):
        raise DataError(
            f"{path} holds packed 12-bit or 10-bit pixels, such as Mono12Packed, saved as an 8-bit image. "
            "Unpack it to one value per pixel, and save it as a 16-bit PNG or TIFF"
        )
    if is_mosaic(scene_files.files, rig_config) and image.header.orientation != 1:
        raise DataError(
            f"{path} is a mosaic with an EXIF orientation, which would permute its analyzers; remove the tag"
        )
    if rig_config.sensor is None and _may_be_mosaic(scene_files.files) and has_mosaic_pattern(frame):
        raise DataError(
            f"{path} has the 2x2 pattern of a raw polarization mosaic. In a rig.json beside or above it, set "
            '"sensor" to "IMX250MZR" (mono) or "IMX250MYR" (colour), or to "none" to read it as a grey image'
        )


def _encodes_all_analyzers(files: Collection[str], rig_config: RigConfig) -> bool:
    """Return whether every analyzer angle can be derived from one image per side."""
    return is_mosaic(files, rig_config) or "left_polarization" in files


def get_compatible_rig_kinds(files: Collection[str], rig_config: RigConfig) -> tuple[str, ...]:
    """Return the rig kinds that can produce `files`, with the default first."""
    if _encodes_all_analyzers(files, rig_config):
        return DUAL, ASYMMETRIC
    if "left_parallel" not in files:
        return (UNPOLARIZED_RIG,)
    return (ASYMMETRIC, DUAL) if "left_cross" in files else (ASYMMETRIC,)


def get_rig_kind(files: Collection[str], rig_config: RigConfig) -> str:
    return rig_config.rig or get_compatible_rig_kinds(files, rig_config)[0]


def get_lights(files: Collection[str], rig_config: RigConfig) -> tuple[str, ...]:
    if get_rig_kind(files, rig_config) == UNPOLARIZED_RIG:
        return (UNPOLARIZED,)
    return LIGHTS if "left" in files or "left_cross" in files else (POLARIZED,)


def _demosaic_parallel_cross(mosaic: Array, rig_config: RigConfig) -> tuple[Array, Array]:
    bayer = rig_config.bayer if rig_config.sensor == COLOUR_SENSOR else None
    parallel_index, cross_index = (
        rig_config.angles.index((rig_config.parallel_deg + offset_deg) % 180) for offset_deg in (0, 90)
    )
    return demosaic_analyzer(mosaic, parallel_index, bayer), demosaic_analyzer(mosaic, cross_index, bayer)


def _get_mosaic_noise_correlation(rig_config: RigConfig) -> NoiseCorrelation:
    return NoiseCorrelation(
        lambda white_noise: np.subtract(*_demosaic_parallel_cross(white_noise, rig_config)),
        4 if rig_config.sensor == COLOUR_SENSOR else 2,
    )


def _decode_mosaic(scene_files: SceneFiles, side: str, pixels: Array) -> tuple[Array, Array]:
    path, rig_config = scene_files.files[side], scene_files.rig_config
    if (
        not images.is_grey(pixels)
        or path.suffix.lower() in (".jpg", ".jpeg")
        or min(pixels.shape[:2]) < _MIN_MOSAIC_SIDE
    ):
        raise DataError(
            f"{path} cannot be a raw frame of the sensor {rig_config.sensor}: such a frame has one channel, "
            f"at least {_MIN_MOSAIC_SIDE}x{_MIN_MOSAIC_SIDE} pixels and no lossy compression"
        )
    return _demosaic_parallel_cross(_to_linear(scene_files, side, pixels[..., 0], "linear"), rig_config)


def _decode_polarization_map(scene_files: SceneFiles, side: str, pixels: Array) -> tuple[Array, Array]:
    """Compute I∥ and I⊥ by Malus's law. The map's blue channel is the degree, and green the angle in radians."""
    role = f"{side}_polarization"
    polarization_map = scene_files.read_pixels(role)
    scene_files.require_same_size({side: pixels, role: polarization_map})
    if polarization_map.dtype != np.uint16 or polarization_map.shape[2] != 3:
        raise DataError(
            f"{scene_files.files[role]} must be a 16-bit colour image of the degree and angle of polarization"
        )
    degree, angle = (polarization_map[..., channel, None] * np.float32(_POLARIZATION_MAP_UNIT) for channel in (2, 1))
    # A degree above 1 is an invalid measurement and is treated as unpolarized.
    degree = np.where(degree <= 1, degree, 0)
    contrast = degree * np.cos(2 * (angle - np.float32(np.radians(scene_files.rig_config.parallel_deg))))
    mean = _to_linear(scene_files, side, pixels)
    return mean * (1 + contrast), mean * (1 - contrast)


def decode_views(scene_files: SceneFiles, may_be_polarized: bool = False) -> DecodedViews:
    """Decode all views. If `may_be_polarized`, `left` and `right` may be I∥ and I⊥, so their dtypes must agree."""
    files, rig_config = scene_files.files, scene_files.rig_config
    decoded = {role: scene_files.read_image(role) for role in roles.ALL_VIEWS if role in files}
    pixels = {role: image.pixels for role, image in decoded.items()}
    first_role = next(iter(pixels))
    for role, image in decoded.items():
        _reject_misread_raw_frame(scene_files, role, image)
    scene_files.require_same_size(pixels)
    if may_be_polarized or (get_rig_kind(files, rig_config) != UNPOLARIZED_RIG and rig_config.encoding is None):
        require_same_dtype(
            {files[role]: image for role, image in pixels.items() if (role in roles.SIDES) == (first_role == "left")}
        )
    if _encodes_all_analyzers(files, rig_config):
        decode_side = _decode_mosaic if is_mosaic(files, rig_config) else _decode_polarization_map
        (left_parallel, left_cross), (right_parallel, right_cross) = (
            decode_side(scene_files, *side) for side in pixels.items()
        )
        by_role = dict(
            zip(roles.VIEWS[POLARIZED], (left_parallel, right_cross, left_cross, right_parallel), strict=True)
        )
    else:
        by_role = {role: _to_linear(scene_files, role, image) for role, image in pixels.items()}
    from_srgb = not is_mosaic(files, rig_config) and is_srgb(pixels[first_role], rig_config.encoding)
    by_role = dict(zip(by_role, np.broadcast_arrays(*by_role.values()), strict=True))
    checksum = zlib.crc32(np.ascontiguousarray(pixels[first_role]).data)
    return DecodedViews(by_role, from_srgb, checksum, decoded[first_role].header)


def group_views_by_light(scene_files: SceneFiles, decoded: DecodedViews) -> dict[str, Views]:
    """Return the rig's views by light, including the twin if it was recorded or can be synthesized."""
    by_role = decoded.by_role
    views = {
        light: Views(*(by_role[role] for role in view_roles if role in by_role))
        for light, view_roles in roles.VIEWS.items()
        if view_roles[0] in by_role
    }
    is_dual = get_rig_kind(scene_files.files, scene_files.rig_config) == DUAL
    if "left_cross" in by_role and (is_dual or UNPOLARIZED not in views):
        correlation = (
            _get_mosaic_noise_correlation(scene_files.rig_config)
            if is_mosaic(scene_files.files, scene_files.rig_config)
            else None
        )
        analyzer_views = (by_role[role] for role in roles.VIEWS[POLARIZED])
        views[UNPOLARIZED] = synthesize_unpolarized_views(
            *analyzer_views, seed=decoded.checksum, correlation=correlation
        )
    return views if is_dual else {light: Views(*light_views[:2]) for light, light_views in views.items()}
