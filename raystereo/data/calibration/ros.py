"""ROS: one camera_info YAML per camera, from the calibrator or echoed from its topic, or an ost.txt with both."""

import re
from typing import Any

import numpy as np

from raystereo.data.calibration.cameras import Camera, CameraSet
from raystereo.data.calibration.documents import Document, format_source, parse_image_size, parse_matrix
from raystereo.data.calibration.lens import parse_lens, validate_camera_matrix, validate_rotation
from raystereo.errors import DataError

# Maps the keys of a CameraInfo message and the headings of ost.txt to the keys of the calibrator's YAML.
_CANONICAL_KEYS = {
    "width": "image_width",
    "height": "image_height",
    "k": "camera_matrix",
    "d": "distortion_coefficients",
    "r": "rectification_matrix",
    "p": "projection_matrix",
    "camera matrix": "camera_matrix",
    "distortion": "distortion_coefficients",
    "rectification": "rectification_matrix",
    "projection": "projection_matrix",
}
_SIDES = ("left", "right")
_ROUNDING_TOLERANCE = 1e-4  # the calibrator writes the YAML and ost.txt with different precision

Fields = dict[str, Any]


def _is_ost_file(document: Document) -> bool:
    return bool(re.search(r"(?im)^\s*camera matrix\s*$", document.text))


def _extract_yaml_fields(document: Document) -> Fields:
    return {_CANONICAL_KEYS.get(key.lower(), key.lower()): value for key, value in document.tree.items()}


def matches_format(document: Document) -> bool:
    return _is_ost_file(document) or _extract_yaml_fields(document).keys() >= {"camera_matrix", "projection_matrix"}


def _extract_ost_fields(document: Document) -> list[Fields]:
    """Return the fields of each camera in an ost.txt.

    A camera is an `[image]` section followed by a section with the camera's name. Each heading precedes its values.
    """
    cameras: list[Fields] = []
    image_section: Fields = {}
    section: Fields = {}
    tokens: list[str] = []
    for line in (line.partition("#")[0].strip().lower() for line in document.text.splitlines()):
        if line.startswith("["):
            section, tokens = {}, []
            if line == "[image]":
                image_section = section
            elif line != "[externals]":
                section |= image_section | {"camera_name": line.strip("[]")}
                cameras.append(section)
        elif line in _CANONICAL_KEYS:
            tokens = section[_CANONICAL_KEYS[line]] = []
        else:
            tokens += line.split()
    for fields in cameras:
        # ost.txt has no distortion model, but the calibrator writes four coefficients only for a fisheye lens.
        is_fisheye = len(fields.get("distortion_coefficients", ())) == 4
        fields["distortion_model"] = "equidistant" if is_fisheye else "plumb_bob"
    if not cameras:
        raise DataError(f"{document.path} has no camera section, such as [narrow_stereo/left]")
    return cameras


def _parse_camera(location: str, fields: Fields) -> Camera:
    def parse_field(key: str, column_count: int) -> tuple[str, Any]:
        return f"{location}: {key}", parse_matrix(f"{location}: {key}", fields.get(key), 3, column_count)

    dimensions = [fields[key] for key in ("image_width", "image_height") if key in fields]
    size = parse_image_size(f"{location}: the size (image_width, image_height)", dimensions)
    distortion_model = fields.get("distortion_model") or "plumb_bob"
    _, camera_matrix = parse_field("camera_matrix", 3)
    rotation_location, rotation = parse_field("rectification_matrix", 3)
    return Camera(
        lens=parse_lens(location, camera_matrix, fields.get("distortion_coefficients"), distortion_model),
        raw_size=size,
        # Drivers that publish rectified images often leave R at its default of zero.
        rotation=validate_rotation(rotation_location, rotation) if rotation.any() else None,
        projection=validate_camera_matrix(*parse_field("projection_matrix", 4)),
        rectified_size=size,
    )


def _infer_side(camera: Camera, *names: object) -> str:
    """Return `left` or `right`, from the first of `names` that contains exactly one of them.

    If no name does, the camera whose projection has no translation is the left one.
    """
    for name in names:
        if len(sides := [side for side in _SIDES if side in str(name).lower()]) == 1:
            return sides[0]
    assert camera.projection is not None
    return _SIDES[int(camera.projection[:2, 3].any())]


def _is_same_camera(first: Camera, second: Camera) -> bool:
    assert first.lens and second.lens
    matrix_pairs = (
        (first.lens.matrix, second.lens.matrix),
        (first.rotation, second.rotation),
        (first.projection, second.projection),
    )
    return all(
        a is b if a is None or b is None else np.allclose(a, b, rtol=0, atol=_ROUNDING_TOLERANCE)
        for a, b in matrix_pairs
    )


def parse_cameras(documents: list[Document]) -> CameraSet:
    by_side: dict[str, tuple[str, Camera]] = {}
    # YAML files take precedence over ost.txt, because they specify the distortion model.
    for document in sorted(documents, key=_is_ost_file):
        is_ost = _is_ost_file(document)
        for fields in _extract_ost_fields(document) if is_ost else [_extract_yaml_fields(document)]:
            location = f"{document.path} [{fields['camera_name']}]" if is_ost else str(document.path)
            camera = _parse_camera(location, fields)
            side = _infer_side(camera, "" if is_ost else document.path.stem, fields.get("camera_name"))
            first_location, first_camera = by_side.setdefault(side, (location, camera))
            if not _is_same_camera(first_camera, camera):
                raise DataError(
                    f"{first_location} and {location} both appear to describe the {side} camera, and they differ. "
                    "Pass one file for each camera, from the same stereo calibration."
                )
    cameras = {side: by_side[side][1] for side in _SIDES if side in by_side}
    source = format_source(documents)
    has_rotations = all(camera.rotation is not None for camera in cameras.values())
    error = "" if has_rotations else f"{source} has a rectification matrix R of zeros, so it cannot rectify raw images."
    return CameraSet(source, cameras, metres_per_unit=None, rectification_error=error)
