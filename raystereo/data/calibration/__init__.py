"""Stereo calibration files.

To add a format, write a module with `matches_format` and `parse_cameras`, and register it in `FORMATS`.
"""

from collections.abc import Sequence

from raystereo.data.calibration import kalibr, kitti, middlebury, opencv, rig_json, ros
from raystereo.data.calibration.cameras import CameraSet
from raystereo.data.calibration.documents import read_documents
from raystereo.data.calibration.geometry import Calibration
from raystereo.data.calibration.stereo_pair import CalibrationOptionError, build_calibration, build_ideal_calibration
from raystereo.errors import DataError
from raystereo.storage.paths import StoragePath, get_file_size, resolve_path

__all__ = ["Calibration", "CalibrationOptionError", "build_ideal_calibration", "load_calibration"]

# The keys describe the formats in error messages.
FORMATS = {
    "a Middlebury calib.txt (cam0=, baseline=)": middlebury,
    "a KITTI file (P_rect_02: or P2:)": kitti,
    "an OpenCV FileStorage (M1, D1, M2, D2, R, T)": opencv,
    "ROS camera_info (left.yaml and right.yaml, or ost.txt)": ros,
    "a Kalibr camchain (cam0:, cam1:)": kalibr,
    "a rig.json (focal_px, baseline_m)": rig_json,
}


def _read_cameras(paths: list[StoragePath]) -> CameraSet:
    """Detect the format and parse the files. Unrecognized files in a directory are ignored."""
    documents = read_documents(paths)
    documents_by_format = {
        name: matches for name, module in FORMATS.items() if (matches := list(filter(module.matches_format, documents)))
    }
    recognized_paths = [document.path for matches in documents_by_format.values() for document in matches]
    for path in paths:
        if path not in recognized_paths and not (path.is_dir() and recognized_paths):
            reason = "is empty" if get_file_size(path) == 0 else "contains no calibration in a supported format"
            raise DataError(
                f"{path} {reason}. Expected {'; or '.join(FORMATS)}. For rectified images, `predict` also takes the "
                "focal length and the baseline directly, as in --focal-px 700 --baseline-m 0.12"
            )
    if len(documents_by_format) > 1:
        conflict = " and ".join(f"{matches[0].path} is {name}" for name, matches in documents_by_format.items())
        raise DataError(f"{conflict}. Pass only the files of one calibration.")
    ((name, matches),) = documents_by_format.items()
    return FORMATS[name].parse_cameras(matches)


def load_calibration(
    path: str | StoragePath | Sequence[str | StoragePath],
    width: int,
    height: int,
    *,
    unit: str | float | None = None,
    cameras: str | None = None,
    rectified: bool = False,
    grey: bool = False,
) -> Calibration:
    """Read a stereo calibration. `raystereo.load_calibration` documents the arguments."""
    raw_paths = [path] if isinstance(path, str) or not isinstance(path, Sequence) else path
    paths = [resolve_path(raw_path) for raw_path in raw_paths]
    if not paths:
        raise DataError("no calibration file was given")
    pair = _read_cameras(paths).select_pair(cameras, grey)
    return build_calibration(pair, (width, height), unit, rectified)
