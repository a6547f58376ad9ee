"""KITTI's calib_cam_to_cam.txt (raw data, 2015), or its projections P0 to P3 (2012, odometry, objects), in metres."""

import re

from raystereo.data.calibration.cameras import Camera, CameraSet
from raystereo.data.calibration.documents import Document, get_single_document, parse_image_size, parse_matrix
from raystereo.data.calibration.lens import parse_lens, validate_camera_matrix, validate_rotation
from raystereo.errors import DataError

# Matches complete keys only, because third-party files add keys such as `nyu_P_rect:`.
# Groups: the parameter of a long key (`P_rect_02`), the `P` of a short key (`P2`), the camera index, the values.
_LINE_PATTERN = re.compile(r"(?im)^[ \t]*(?:(S|K|D|S_rect|R_rect|P_rect)_0|(P))([0-3])[ \t]*:([^#\r\n]*)")
_GREY_PAIR, _COLOUR_PAIR = ("0", "1"), ("2", "3")

Fields = dict[str, tuple[str, str]]  # lower-case parameter name -> (location, unparsed values)


def matches_format(document: Document) -> bool:
    # OpenCV's YAML also has a `P1:` key.
    is_yaml = document.path.suffix.lower() in (".yaml", ".yml")
    matches = _LINE_PATTERN.finditer(document.text)
    return not is_yaml and any(match[2] or match[1].lower() == "p_rect" for match in matches)


def _parse_camera(location: str, fields: Fields) -> Camera:
    if "p_rect" not in fields:
        raise DataError(f"{location} has no P_rect line")
    projection = validate_camera_matrix(fields["p_rect"][0], parse_matrix(*fields["p_rect"], 3, 4))
    rectified_size = parse_image_size(*fields["s_rect"]) if "s_rect" in fields else None
    if not fields.keys() >= {"s", "k", "d", "r_rect", "s_rect"}:
        return Camera(projection=projection, rectified_size=rectified_size)
    return Camera(
        lens=parse_lens(location, parse_matrix(*fields["k"], 3, 3), fields["d"][1], "radtan"),
        raw_size=parse_image_size(*fields["s"]),
        rotation=validate_rotation(fields["r_rect"][0], parse_matrix(*fields["r_rect"], 3, 3)),
        projection=projection,
        rectified_size=rectified_size,
    )


def parse_cameras(documents: list[Document]) -> CameraSet:
    document = get_single_document(documents)
    fields_by_camera: dict[str, Fields] = {}
    for match in _LINE_PATTERN.finditer(document.text):
        parameter, camera_name, values = (match[1] or "p_rect").lower(), match[3], match[4]
        line_number = document.text.count("\n", 0, match.start()) + 1
        location = f"{document.path}, line {line_number}: {match[0].partition(':')[0].strip()}"
        _, first_values = fields_by_camera.setdefault(camera_name, {}).setdefault(parameter, (location, values))
        if first_values.split() != values.split():
            raise DataError(f"{location} is a duplicate key with different values")
    cameras = {
        name: _parse_camera(f"{document.path}: camera {name}", fields_by_camera[name])
        for name in sorted(fields_by_camera)
    }
    grey_pair, colour_pair = (pair if cameras.keys() >= set(pair) else None for pair in (_GREY_PAIR, _COLOUR_PAIR))
    return CameraSet(
        str(document.path),
        cameras,
        metres_per_unit=1.0,
        colour_pair=colour_pair,
        grey_pair=grey_pair,
        size_hint="add the lines `S_rect_00: WIDTH HEIGHT` to `S_rect_03: WIDTH HEIGHT`",
    )
