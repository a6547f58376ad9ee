"""Parsing of image headers, so that an oversized image is rejected before its pixels are allocated."""

import math
import re
import struct
from contextlib import suppress
from typing import IO, NamedTuple

import numpy as np
import OpenEXR
from PIL import BmpImagePlugin, Image, JpegImagePlugin, PngImagePlugin, PpmImagePlugin, TiffImagePlugin, WebPImagePlugin
from PIL.ExifTags import Base as Tag

MAX_PIXELS = 25_000_000
_MAX_SAMPLES = 4 * MAX_PIXELS  # over all channels

# The header ends at the first newline after the scale, because the pixel data may start with whitespace bytes.
PFM_HEADER = re.compile(rb"\s*P([Ff])\s+(\d+)\s+(\d+)\s+([-+]?[\d.]+(?:[eE][-+]?\d+)?)[ \t]*\r?\n")
# Not `Image.open`, which has its own size limit and reports it without the dimensions.
_PILLOW_FORMATS = (
    PngImagePlugin.PngImageFile,
    JpegImagePlugin.JpegImageFile,
    BmpImagePlugin.BmpImageFile,
    PpmImagePlugin.PpmImageFile,
)


class OversizedImageError(ValueError):
    pass


class ImageHeader(NamedTuple):
    width: int  # as stored, before `orientation` is applied
    height: int
    channel_count: int = 1
    orientation: int = 1  # the EXIF tag, from 1 (upright) to 8
    format: str | None = None  # Pillow's name
    has_palette: bool = False


def _read_pfm_header(file: IO[bytes]) -> ImageHeader:
    if not (match := PFM_HEADER.match(file.read(1024))):
        raise ValueError("it has no PFM header")
    return ImageHeader(int(match[2]), int(match[3]), 3 if match[1] == b"F" else 1)


def _read_exr_header(file: IO[bytes]) -> ImageHeader:
    try:
        headers = [part.header for part in OpenEXR.File(file, header_only=True).parts]
        sizes = [np.subtract(*header["dataWindow"][::-1], dtype=np.int64) + 1 for header in headers]
        width, height = np.max(sizes, axis=0).tolist()
    except (RuntimeError, ValueError) as error:
        raise ValueError("it is truncated or not an EXR image") from error
    if any(header.get("type") in (OpenEXR.deepscanline, OpenEXR.deeptile) for header in headers):
        raise ValueError("it is a deep EXR image; flatten it")
    return ImageHeader(width, height, sum(len(header["channels"]) for header in headers))


def _read_npy_header(file: IO[bytes]) -> ImageHeader:
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    read_fields = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_fields(file)
    if dtype.kind not in "buif":
        raise ValueError(f"its dtype is {dtype}, which is not a real number type")
    height, width, *other_axes = (*shape, 1, 1)
    return ImageHeader(width, height, math.prod(other_axes))


def _read_tiff_header(file: IO[bytes]) -> ImageHeader:
    """Read only the tags, because Pillow cannot open every sample format that OpenCV decodes."""
    prefix = file.read(16)
    tags = TiffImagePlugin.ImageFileDirectory_v2(prefix if prefix[2] == ord("+") else prefix[:8])  # "+": BigTIFF
    if tags.next >= file.seek(0, 2):
        raise ValueError("it is truncated")
    file.seek(tags.next)
    tags.load(file)
    sizes = tags[Tag.ImageWidth], tags[Tag.ImageLength], tags.get(Tag.SamplesPerPixel, 1)
    has_palette = tags.get(Tag.PhotometricInterpretation) == 3
    return ImageHeader(*sizes, tags.get(Tag.Orientation, 1), "TIFF", has_palette)


def _read_header_by_signature(file: IO[bytes]) -> ImageHeader:
    signature = file.read(4)
    with suppress(SyntaxError, KeyError, struct.error):
        if signature.startswith(tuple(TiffImagePlugin.PREFIXES)):
            file.seek(0)
            return _read_tiff_header(file)
    for open_format in (WebPImagePlugin.WebPImageFile,) if signature == b"RIFF" else _PILLOW_FORMATS:
        file.seek(0)
        with suppress(SyntaxError, OSError):
            image, orientation = open_format(file), 1
            # The base class method, because the PNG override decodes the pixels. Corrupt metadata is ignored.
            with suppress(SyntaxError, ValueError, struct.error):
                orientation = Image.Image.getexif(image).get(Tag.Orientation, 1)
            return ImageHeader(*image.size, len(image.getbands()), orientation, image.format, image.mode == "P")
    raise ValueError("it is truncated or not an image")


_HEADER_READERS = {".pfm": _read_pfm_header, ".exr": _read_exr_header, ".npy": _read_npy_header}


def read_header(suffix: str, file: IO[bytes]) -> ImageHeader:
    """Parse the header of `file`. Raise `ValueError` if it is malformed or the image exceeds `MAX_PIXELS`."""
    try:
        header = _HEADER_READERS.get(suffix.lower(), _read_header_by_signature)(file)
    except ValueError as error:
        if suffix.lower() not in (".raw", ".bin"):
            raise
        raise ValueError(
            "it is a headerless sensor dump, whose size and bit packing are unknown. "
            "Unpack it to one value per pixel, and save it as a 16-bit PNG or TIFF"
        ) from error
    width, height, channel_count = header[:3]
    if width * height > MAX_PIXELS:
        raise OversizedImageError(
            f"it is {width}x{height}; an image must have at most {MAX_PIXELS // 10**6} million pixels"
        )
    if width * height * channel_count > _MAX_SAMPLES:
        raise OversizedImageError(
            f"it has {channel_count} channels of {width}x{height}; "
            f"an image must have at most {_MAX_SAMPLES // 10**6} million values"
        )
    return header if header.orientation in range(1, 9) else header._replace(orientation=1)
