"""Kalibr's camchain YAML, and its OpenVINS variant. Both describe raw cameras, with poses in metres."""

import re
from typing import Any

import numpy as np

from raystereo.data.calibration.cameras import Camera, CameraSet
from raystereo.data.calibration.documents import (
    Document,
    get_single_document,
    parse_image_size,
    parse_matrix,
    parse_numbers,
)
from raystereo.data.calibration.lens import parse_lens, validate_rotation
from raystereo.errors import DataError
from raystereo.scene import Array


def _get_camera_chain(document: Document) -> dict[str, dict[str, Any]]:
    """Return the fields of each `camN` entry, ordered by N."""
    names = [key for key, value in document.tree.items() if re.fullmatch(r"cam\d+", key) and isinstance(value, dict)]
    return {name: document.tree[name] for name in sorted(names, key=lambda name: int(name[3:]))}


def matches_format(document: Document) -> bool:
    return bool(_get_camera_chain(document))


def _parse_transform(location: str, value: object) -> Array:
    transform = parse_matrix(location, value, 4, 4)
    if not np.allclose(transform[3], (0, 0, 0, 1)):
        raise DataError(f"{location} must end in the row 0, 0, 0, 1")
    validate_rotation(location, transform[:3, :3])
    return transform


def _parse_poses(document: Document, chain: dict[str, dict[str, Any]]) -> list[Array]:
    """Return each camera's `Camera.pose`. A key `T_A_B` transforms points from frame B to frame A."""
    path, names = document.path, list(chain)
    is_consecutive = names == [f"cam{index}" for index in range(len(names))]
    if is_consecutive and all("T_cn_cnm1" in chain[name] for name in names[1:]):
        poses: list[Array] = [np.eye(4)]
        for name in names[1:]:
            poses.append(_parse_transform(f"{path}: T_cn_cnm1 of {name}", chain[name]["T_cn_cnm1"]) @ poses[-1])
        return poses
    for key in ("T_cam_imu", "T_imu_cam"):
        if all(key in fields for fields in chain.values()):
            poses = [_parse_transform(f"{path}: {key} of {name}", fields[key]) for name, fields in chain.items()]
            return poses if key == "T_cam_imu" else [np.linalg.inv(pose) for pose in poses]
    raise DataError(f"{path} has no camera poses: it needs T_cn_cnm1, T_cam_imu or T_imu_cam")


def _parse_camera(location: str, fields: dict[str, Any], pose: Array) -> Camera:
    camera_model = fields.get("camera_model", "pinhole")
    if str(camera_model).strip().lower() != "pinhole":
        raise DataError(
            f"{location} has the camera model '{camera_model}'; calibrate with pinhole-radtan or pinhole-equi"
        )
    if "distortion_model" not in fields:
        raise DataError(f"{location}: distortion_model is missing")
    fx, fy, cx, cy = parse_numbers(f"{location}: intrinsics", fields.get("intrinsics"), [4])
    camera_matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    lens = parse_lens(location, camera_matrix, fields.get("distortion_coeffs"), fields["distortion_model"])
    return Camera(lens, parse_image_size(f"{location}: resolution", fields.get("resolution")), pose)


def parse_cameras(documents: list[Document]) -> CameraSet:
    document = get_single_document(documents)
    chain = _get_camera_chain(document)
    poses = _parse_poses(document, chain) if len(chain) > 1 else [np.eye(4)]
    cameras = {
        name: _parse_camera(f"{document.path}: {name}", fields, pose)
        for (name, fields), pose in zip(chain.items(), poses, strict=True)
    }
    return CameraSet(str(document.path), cameras, metres_per_unit=1.0)
