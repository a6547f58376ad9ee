"""OpenCV's FileStorage, as YAML, XML or JSON, in one file or several.

The format defines no key names. The canonical keys here are those of OpenCV's stereo_calib sample, and the aliases
include the argument names of its functions.
"""

import re
from itertools import product

import cv2
import numpy as np

from raystereo.data.calibration.cameras import Camera, CameraSet, Size
from raystereo.data.calibration.documents import Document, format_source, parse_image_size, parse_matrix, parse_numbers
from raystereo.data.calibration.lens import (
    COEFFICIENT_COUNTS,
    Lens,
    parse_lens,
    validate_camera_matrix,
    validate_rotation,
)
from raystereo.errors import DataError
from raystereo.scene import Array

# Aliases are in lower case and without punctuation. A per-camera key has a camera alias as its prefix or suffix.
_PER_CAMERA_KEY_ALIASES = {
    "M": ("m", "k", "cameramatrix", "mtx"),
    "D": ("d", "dist", "distcoeffs", "distortion", "distortioncoefficients"),
    "R": ("r", "rect"),
    "P": ("p", "projmat"),
}
_CAMERA_ALIASES = {"1": ("1", "l", "left"), "2": ("2", "r", "right")}
_RIG_KEY_ALIASES = {
    "R": ("r", "rotation"),
    "T": ("t", "translation"),
    "size": ("size", "imagesize"),
    "image_width": ("width", "imagewidth", "leftwidth", "wl"),
    "image_height": ("height", "imageheight", "leftheight", "hl"),
    "distortion_model": ("distortionmodel",),
    "M": ("cameramatrix",),  # in a single-camera calibration
}
_CANONICAL_KEYS = {alias: key for key, aliases in _RIG_KEY_ALIASES.items() for alias in aliases} | {
    alias: key + camera_name
    for key, key_aliases in _PER_CAMERA_KEY_ALIASES.items()
    for camera_name, camera_aliases in _CAMERA_ALIASES.items()
    for key_alias, camera_alias in product(key_aliases, camera_aliases)
    for alias in (key_alias + camera_alias, camera_alias + key_alias)
}

Fields = dict[str, tuple[str, object]]  # canonical key -> (location, unparsed value)


def _extract_fields(document: Document) -> Fields:
    keys = {name: _CANONICAL_KEYS.get(re.sub(r"[\W_]", "", name.lower())) for name in document.tree}
    return {key: (f"{document.path}: {name}", document.tree[name]) for name, key in keys.items() if key}


def matches_format(document: Document) -> bool:
    keys = _extract_fields(document).keys()
    is_ros = "projection_matrix" in map(str.lower, document.tree)
    return bool(keys & {"M1", "M2", "P1", "P2", "T"}) or ("M" in keys and not is_ros)


def _merge_fields(documents: list[Document]) -> Fields:
    fields: Fields = {}
    for document in documents:
        for key, (location, value) in _extract_fields(document).items():
            first_location, first_value = fields.setdefault(key, (location, value))
            if first_value != value and key != "M":
                raise DataError(f"{first_location} and {location} differ. Pass only the files of one calibration.")
    return fields


def _parse_size(source: str, fields: Fields) -> Size | None:
    if "size" in fields:
        return parse_image_size(*fields["size"])
    dimensions = [fields[key][1] for key in ("image_width", "image_height") if key in fields]
    return parse_image_size(f"{source}: the size (image_width, image_height)", dimensions) if dimensions else None


def _parse_camera_lens(fields: Fields, camera_name: str) -> Lens:
    matrix_field, distortion_field = fields[f"M{camera_name}"], fields[f"D{camera_name}"]
    coefficients = parse_numbers(*distortion_field, COEFFICIENT_COUNTS)
    if "distortion_model" not in fields and len(coefficients) == 4 and coefficients.any():
        raise DataError(
            f"{distortion_field[0]} has four coefficients, which fits both the fisheye and the radial-tangential "
            "model. Add the key distortion_model to the file, with the value fisheye or radtan."
        )
    _, distortion_model = fields.get("distortion_model", ("", "radtan"))
    return parse_lens(matrix_field[0], parse_matrix(*matrix_field, 3, 3), coefficients.tolist(), distortion_model)


def _parse_relative_pose(fields: Fields) -> Array:
    """Return the (4, 4) transform from camera 1's frame to camera 2's. R may be a matrix or a rotation vector."""
    rotation, pose = parse_numbers(*fields["R"], [9, 3]), np.eye(4)
    if len(rotation) == 3:
        pose[:3, :3] = cv2.Rodrigues(rotation)[0]
    else:
        pose[:3, :3] = validate_rotation(fields["R"][0], rotation.reshape(3, 3))
    pose[:3, 3] = parse_numbers(*fields["T"], [3])
    return pose


def _validate_stereo_keys(source: str, keys: set[str]) -> str:
    """Return `CameraSet.rectification_error`. Raise DataError if the keys do not describe rectified images either."""
    if keys.isdisjoint({"M1", "M2", "P1", "P2", "T"}):
        raise DataError(
            f"{source} describes only one camera per file, and a stereo pair needs the outputs of stereoCalibrate: "
            "M1, D1, M2, D2, R and T"
        )
    # P1 and P2 alone describe a rectified pair. With R or R1, they describe a raw pair, which needs intrinsics too.
    if keys >= {"P1", "P2"} and keys.isdisjoint({"M1", "M2", "R", "R1"}):
        return ""
    required_keys = ["M1", "D1", "M2", "D2", *(() if keys >= {"R1", "R2", "P1", "P2"} else ("R", "T"))]
    missing_keys = [key for key in required_keys if key not in keys]
    if not missing_keys:
        return ""
    message = (
        f"{source} lacks {', '.join(missing_keys)}. If intrinsics and extrinsics are in two files, pass both, or "
        "their directory."
    )
    if not keys >= {"P1", "P2"}:
        raise DataError(message)
    return message


def parse_cameras(documents: list[Document]) -> CameraSet:
    source, fields = format_source(documents), _merge_fields(documents)
    rectification_error = _validate_stereo_keys(source, set(fields))
    size = _parse_size(source, fields)
    poses = (np.eye(4), _parse_relative_pose(fields)) if fields.keys() >= {"R", "T"} else (None, None)
    cameras = {}
    for name, pose in zip(_CAMERA_ALIASES, poses, strict=True):
        rotation, projection = fields.get(f"R{name}"), fields.get(f"P{name}")
        cameras[name] = Camera(
            lens=_parse_camera_lens(fields, name) if "M1" in fields and not rectification_error else None,
            raw_size=size,
            pose=pose,
            rotation=validate_rotation(rotation[0], parse_matrix(*rotation, 3, 3)) if rotation else None,
            projection=validate_camera_matrix(projection[0], parse_matrix(*projection, 3, 4)) if projection else None,
        )
    size_hint = "add the keys image_width and image_height"
    return CameraSet(source, cameras, None, size_hint=size_hint, rectification_error=rectification_error)
