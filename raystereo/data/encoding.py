"""Conversion between stored pixel values and linear intensity."""

from collections.abc import Mapping

import numpy as np

from raystereo.errors import DataError
from raystereo.scene import Array

ENCODINGS = ("linear", "srgb")


def is_srgb(pixels: Array, encoding: str | None) -> bool:
    """If `encoding` is None, assume sRGB for 8-bit images and linear sensor or renderer output for all others."""
    return pixels.dtype == np.uint8 if encoding is None else encoding == "srgb"


def require_same_dtype(views: Mapping[object, Array]) -> None:
    """Raise `DataError` if the dtypes imply different intensity scales. The keys name the views in the message."""
    (first_name, first_view), *other_views = views.items()
    for name, view in other_views:
        if (view.dtype == np.uint8) != (first_view.dtype == np.uint8) or view.dtype.kind != first_view.dtype.kind:
            raise DataError(
                f"{name} holds {view.dtype} but {first_name} holds {first_view.dtype}, "
                "so their brightness cannot be compared"
            )


def to_linear(name: object, pixels: Array, encoding: str | None = None, black_level: float = 0) -> Array:
    """Convert to float32 linear intensity, with `black_level` at 0 and the maximum of an integer dtype at 1.

    `black_level` is a stored value. `name` is used in errors.
    """
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).all():
        raise DataError(f"{name} has pixels that are NaN or infinite")
    if pixels.dtype.kind != "f" and pixels.dtype not in (np.uint8, np.uint16):
        raise DataError(f"{name} holds {pixels.dtype} values; a view must be uint8, uint16 or floating point")
    if black_level and black_level >= pixels.max():
        raise DataError(f"{name} has no value above black_level={black_level:g}, which must be in the file's unit")
    if pixels.dtype.kind == "f":
        values = pixels.astype(np.float32)
        values = np.maximum(values - black_level, 0) if black_level else values
        return _decode_srgb(values) if is_srgb(pixels, encoding) else values
    white_level = np.iinfo(pixels.dtype).max
    lookup_table = np.linspace(-black_level / (white_level - black_level), 1, white_level + 1, dtype=np.float32).clip(0)
    return (_decode_srgb(lookup_table) if is_srgb(pixels, encoding) else lookup_table).take(pixels)


def _decode_srgb(values: Array) -> Array:
    return np.where(values <= 0.04045, values / 12.92, ((np.abs(values) + 0.055) / 1.055) ** 2.4)


def to_srgb(linear: Array) -> Array:
    """Encode linear intensity in [0, 1] as uint8 sRGB."""
    linear = linear.astype(np.float32).clip(0, 1)
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.rint(255 * encoded).astype(np.uint8)


def estimate_white_level(linear: Array, percentile: float = 99) -> float:
    """Return the intensity to map to white: a percentile, which is robust to highlights. Always positive."""
    return max(float(np.percentile(np.asarray(linear, np.float32), percentile)), 1e-30)
