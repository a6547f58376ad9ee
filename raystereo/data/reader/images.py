"""Decoding and encoding of image files as arrays."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import OpenEXR
from PIL import Image

from raystereo.data.reader.headers import PFM_HEADER, ImageHeader, OversizedImageError, read_header
from raystereo.errors import DataError
from raystereo.scene import Array
from raystereo.storage.files import atomic_write
from raystereo.storage.paths import StoragePath

SUFFIXES = (".exr", ".pfm", ".npy", ".png", ".tif", ".tiff", ".jpg", ".jpeg", ".bmp", ".pgm", ".ppm")

_MAX_BINARY_MASK_FLAT_FRACTION = 0.5  # of the pixels with intermediate values


class DecodedImage(NamedTuple):
    pixels: Array  # (H, W, 1 or 3), RGB, upright, in the stored dtype
    header: ImageHeader
    palette_indices: Array | None = None  # (H, W), upright


def _decode_pfm(content: bytes) -> Array:
    """Replaces OpenCV's decoder, which rejects extra spaces and divides by the scale (only its sign is meaningful)."""
    header = PFM_HEADER.match(content)
    assert header
    shape = (int(header[3]), int(header[2]), 3 if header[1] == b"F" else 1)
    if len(content) - header.end() < 4 * math.prod(shape):
        raise ValueError("it is truncated")
    byte_order = "<" if float(header[4]) < 0 else ">"
    pixels = np.frombuffer(content, f"{byte_order}f4", math.prod(shape), header.end())
    return pixels.reshape(shape)[::-1].astype(np.float32)


def _decode_exr(content: bytes) -> Array:
    try:
        channels = OpenEXR.File(io.BytesIO(content), separate_channels=True).channels()
    except (RuntimeError, ValueError) as error:
        raise ValueError("it is truncated or not an EXR image") from error
    names = ["R", "G", "B"] if {"R", "G", "B"} <= channels.keys() else [name for name in channels if name != "A"]
    if len(names) != 1 and names != ["R", "G", "B"]:
        raise ValueError(f"it has the channels {', '.join(channels)}; expected R, G and B, or a single channel")
    return np.stack([channels[name].pixels for name in names], axis=-1)


def _decode_npy(content: bytes) -> Array:
    return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)


def _decode_with_opencv(content: bytes) -> Array:
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED) if content else None
    if pixels is None:
        raise ValueError("it is truncated or not an image")
    return pixels[..., 2::-1] if pixels.ndim == 3 and pixels.shape[2] >= 3 else pixels


_DECODERS = {".pfm": _decode_pfm, ".exr": _decode_exr, ".npy": _decode_npy}


def drop_alpha(pixels: Array) -> Array:
    """Convert (H, W) or (H, W, 1 to 4) to (H, W, 1 or 3)."""
    if pixels.ndim not in (2, 3) or (pixels.ndim == 3 and pixels.shape[2] > 4) or not pixels.size:
        raise ValueError(f"its shape is {pixels.shape}, not (height, width) or (height, width, channels)")
    pixels = np.atleast_3d(pixels)
    return pixels[..., : 3 if pixels.shape[2] >= 3 else 1]


def apply_orientation(pixels: Array, orientation: int) -> Array:
    """Rotate or mirror stored pixels as the EXIF `orientation` (1 to 8) specifies."""
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


@contextmanager
def _convert_decoding_errors(path: StoragePath) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, EOFError, OSError, IndexError, TypeError, cv2.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from error


def validate_header(path: StoragePath) -> None:
    """Reject an oversized local image without loading the file, which is as large as its pixels if uncompressed."""
    if isinstance(path, Path) and path.is_file():
        with _convert_decoding_errors(path), path.open("rb") as file:
            read_header(path.suffix, file)


def require_size_limit(path: StoragePath) -> None:
    """Reject only an oversized image. Any other fault is left to the decoder, whose caller may skip the scene."""
    try:
        validate_header(path)
    except DataError as error:
        if isinstance(error.__cause__, OversizedImageError):
            raise


def decode_image(path: StoragePath, content: bytes) -> DecodedImage:
    with _convert_decoding_errors(path):
        header = read_header(path.suffix, io.BytesIO(content))
        pixels = drop_alpha(_DECODERS.get(path.suffix.lower(), _decode_with_opencv)(content))
        indices = np.asarray(Image.open(io.BytesIO(content))) if header.has_palette else None
    orientation = 1 if header.format == "TIFF" else header.orientation  # both TIFF decoders have applied it
    return DecodedImage(
        apply_orientation(pixels, orientation),
        header,
        None if indices is None else apply_orientation(indices, orientation),
    )


def decode_pixels(path: StoragePath, content: bytes) -> Array:
    """Decode `content` to (H, W, 1 or 3), RGB, upright, in the stored dtype."""
    return decode_image(path, content).pixels


def is_grey(pixels: Array) -> bool:
    channels = range(1, pixels.shape[2])
    return all(np.array_equal(pixels[..., 0], pixels[..., channel], equal_nan=True) for channel in channels)


def to_label(path: StoragePath, pixels: Array) -> Array:
    """Return the single channel of a label image, (H, W), in the stored dtype."""
    if not is_grey(pixels):
        raise DataError(f"{path} is a colour image; a label must have one value per pixel")
    return pixels[..., 0]


def is_class_map(pixels: Array) -> bool:
    """Return whether a mask has uniform regions of several non-zero values, as opposed to antialiased edges."""
    # Unequal weights distinguish colours of equal brightness.
    values = np.nan_to_num(pixels.astype(np.float32)) @ np.array([1, 2, 4], np.float32)[: pixels.shape[2]]
    is_intermediate = (values > 0) & (values < 0.98 * values.max())
    is_flat = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    in_flat_region = cv2.dilate(is_flat.astype(np.uint8), np.ones((3, 3), np.uint8))
    return bool(is_intermediate.any() and in_flat_region[is_intermediate].mean() > _MAX_BINARY_MASK_FLAT_FRACTION)


def to_mask(pixels: Array) -> Array:
    """Threshold at half the maximum, so that antialiasing and compression artifacts do not dilate the mask."""
    values = np.nan_to_num(pixels.max(axis=-1).astype(np.float32))
    return (values > 0) & (values >= values.max() / 2)


def require_same_size(images: Mapping[object, Array]) -> None:
    """Raise `DataError` if the images differ in height or width. The keys name the images in the message."""
    (first_name, first_image), *other_images = images.items()
    for name, image in other_images:
        if image.shape[:2] != first_image.shape[:2]:
            raise DataError(
                "{} is {}x{} but {} is {}x{}".format(name, *image.shape[1::-1], first_name, *first_image.shape[1::-1])
            )


def write_image(path: StoragePath, pixels: Array) -> None:
    """Atomically write (H, W) or (H, W, 1 or 3) RGB pixels in the format given by the suffix of `path`."""
    pixels = np.atleast_3d(pixels)
    with atomic_write(path) as temporary_path:
        if path.suffix == ".exr":
            channels = {"RGB": pixels} if pixels.shape[2] == 3 else {"Y": pixels[..., 0]}
            planes = {name: np.ascontiguousarray(plane, np.float32) for name, plane in channels.items()}
            OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION}, planes).write(str(temporary_path))
        else:
            cv2.imencode(path.suffix, pixels[..., ::-1])[1].tofile(temporary_path)
