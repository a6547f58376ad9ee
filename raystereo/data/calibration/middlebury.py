"""Middlebury's calib.txt, also used by ETH3D: a rectified pair, with the baseline in millimetres."""

import re

import numpy as np

from raystereo.data.calibration.cameras import Camera, CameraSet, Size
from raystereo.data.calibration.documents import (
    Document,
    get_single_document,
    parse_image_size,
    parse_matrix,
    parse_numbers,
    read_documents,
)
from raystereo.data.calibration.geometry import Calibration
from raystereo.data.calibration.lens import validate_camera_matrix
from raystereo.errors import DataError
from raystereo.storage.paths import StoragePath

_MIN_BASELINE_MM = 1.0


def matches_format(document: Document) -> bool:
    return bool(re.search(r"(?im)^\s*(cam[01]|doffs)\s*=", document.text))


def _parse_fields(document: Document) -> dict[str, list[float]]:
    """Parse the values of each `key=value` line. Matrices are flattened in row-major order."""
    fields = {}
    for line_number, line in enumerate(document.text.splitlines(), 1):
        key, separator, value = line.partition("=")
        if separator and not key.lstrip().startswith("#"):
            try:
                tokens = value.partition("#")[0].translate(str.maketrans("[];", "   ")).split()
                fields[key.strip().lower()] = [float(token) for token in tokens or [""]]
            except ValueError:
                raise DataError(
                    f"{document.path}, line {line_number}: '{line.strip()}' must contain numbers with decimal points"
                ) from None
    return fields


def read_disparity_range(path: StoragePath) -> int | None:
    """Return the file's `ndisp`, an upper bound on the disparity in pixels, or None if it is absent."""
    ndisp = _parse_fields(get_single_document(read_documents([path]))).get("ndisp")
    return int(ndisp[0]) if ndisp else None


def read_doffs(path: StoragePath) -> float:
    """Return the file's `doffs` in pixels, or 0 if it is absent or not finite."""
    doffs = _parse_fields(get_single_document(read_documents([path]))).get("doffs", [0.0])[0]
    return doffs if np.isfinite(doffs) else 0.0


def parse_cameras(documents: list[Document]) -> CameraSet:
    document = get_single_document(documents)
    path, fields = document.path, _parse_fields(document)
    left_matrix = validate_camera_matrix(f"{path}: cam0", parse_matrix(f"{path}: cam0", fields.get("cam0"), 3, 3))
    (baseline,) = parse_numbers(f"{path}: baseline", fields.get("baseline"), [1])
    if baseline < _MIN_BASELINE_MM:
        raise DataError(f"{path} has baseline={baseline:g}; in this format it is a positive length in millimetres")
    right_matrix = left_matrix.copy()
    if "doffs" in fields:
        right_matrix[0, 2] += parse_numbers(f"{path}: doffs", fields["doffs"], [1])[0]
    elif "cam1" in fields:
        right_matrix[0, 2] = parse_matrix(f"{path}: cam1", fields["cam1"], 3, 3)[0, 2]
    dimensions = [fields[key] for key in ("width", "height") if key in fields]
    size = parse_image_size(f"{path}: the size (width, height)", dimensions) if dimensions else None
    cameras = {
        name: Camera(projection=camera_matrix @ np.column_stack([np.eye(3), (-x, 0, 0)]), rectified_size=size)
        for name, camera_matrix, x in (("cam0", left_matrix, 0.0), ("cam1", right_matrix, baseline))
    }
    return CameraSet(str(path), cameras, metres_per_unit=0.001, size_hint="add the lines width= and height=")


def format_calibration(calibration: Calibration, size: Size) -> str:
    """Return the text of a calib.txt for the rectified views."""
    (fx, fy), (cx, cy), doffs = calibration.focal, calibration.centre, calibration.doffs
    lines = [
        f"cam{index}=[{fx:.10g} 0 {x:.10g}; 0 {fy:.10g} {cy:.10g}; 0 0 1]" for index, x in enumerate((cx, cx + doffs))
    ]
    lines += [f"doffs={doffs:.10g}", f"baseline={1000 * calibration.baseline_m:.10g}"]
    return "\n".join([*lines, f"width={size[0]}", f"height={size[1]}", ""])
