"""Inference on image files, writing disparity maps, previews, depth maps and point clouds."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
import torch

from raystereo import visualization
from raystereo.data.calibration import Calibration, build_ideal_calibration, load_calibration
from raystereo.data.calibration.middlebury import format_calibration
from raystereo.data.dataset import DatasetEntry
from raystereo.data.encoding import estimate_white_level, to_srgb
from raystereo.data.pairs import read_pair
from raystereo.data.reader import roles
from raystereo.data.reader.images import decode_pixels, write_image
from raystereo.errors import DataError, OutputError, require
from raystereo.inference.predictor import load_predictor, require_usable_size
from raystereo.model.model import Estimate
from raystereo.scene import POLARIZED, UNPOLARIZED, Array, Views
from raystereo.storage.files import atomic_write, read_file_bytes
from raystereo.storage.outputs import OutputDirectory, assign_subdirectories, resolve_symlinks
from raystereo.storage.paths import StoragePath, resolve_path

logger = logging.getLogger(__name__)

_ESTIMATE_FILES = ("disparity.pfm", "see_through.pfm", "glass.png", "confidence.png", "preview.png")
_DEPTH_FILES = ("depth.pfm", "cloud.ply")
_RECTIFIED_CALIBRATION_FILE = "rectified_calib.txt"
_PLY_VERTEX_DTYPE = np.dtype([("position", "<f4", 3), ("colour", "u1", 3), ("glass", "<f4"), ("confidence", "<f4")])
_PLY_HEADER = """\
ply
format binary_little_endian 1.0
element vertex {count}
property float x
property float y
property float z
property uchar red
property uchar green
property uchar blue
property float glass
property float confidence
end_header
"""


def predict_files(
    model: str | StoragePath,
    pairs: dict[str, DatasetEntry],
    out: str | StoragePath,
    calibration: str | StoragePath | Sequence[str | StoragePath] = (),
    max_disparity: int | None = None,
    *,
    unit: str | float | None = None,
    cameras: str | None = None,
    is_rectified: bool = False,
    focal_px: float | None = None,
    baseline_m: float | None = None,
    check: bool = True,
    min_confidence: float,
    device: str | torch.device | None = None,
) -> Iterator[StoragePath]:
    """Yield each pair's output directory once it is written: `out` for a single pair, otherwise a subdirectory.

    This implements `raystereo.predict`, which documents the arguments.
    """
    require(calibration or not (unit or cameras), "--calibration-unit and --cameras need --calibration")
    require((focal_px is None) == (baseline_m is None), "pass both --focal-px and --baseline-m, or neither")
    require(not calibration or focal_px is None, "pass either --calibration, or --focal-px and --baseline-m")
    require(0 <= min_confidence <= 1, f"--min-confidence is {min_confidence:g}; expected 0 to 1")

    @lru_cache(maxsize=1)
    def load_calibration_for_shape(height: int, width: int, channel_count: int) -> Calibration | None:
        if focal_px is not None and baseline_m is not None:
            return build_ideal_calibration(focal_px, baseline_m, (width, height))
        if not calibration:
            return None
        loaded = load_calibration(
            calibration, width, height, unit=unit, cameras=cameras, rectified=is_rectified, grey=channel_count == 1
        )
        logger.info("Calibration: focal length %.1f px, baseline %.5f m.", loaded.focal[0], loaded.baseline_m)
        return loaded

    outputs = _open_outputs(resolve_path(out), pairs, calibration)
    for output in outputs.values():
        output.require_replaceable(_ESTIMATE_FILES + (_DEPTH_FILES if calibration or focal_px else ()))
    predictor = load_predictor(model, device)
    errors = []
    for name, pair in pairs.items():
        paths = [pair.files[role] for role in roles.ALL_VIEWS if role in pair.files]
        try:
            input_views, is_srgb = read_pair(pair)
            require_usable_size(paths[0], input_views.left)
            pair_calibration = load_calibration_for_shape(*input_views.left.shape)
            aligned = predictor.align_pair(f"{paths[0]} and {paths[1]}", input_views, pair_calibration, check)
        except DataError as error:
            if len(pairs) == 1:
                raise
            errors.append(str(error))
            continue
        views, estimate = aligned.views, predictor.predict_aligned(aligned, max_disparity)
        with outputs[name].replace_files() as staging_directory:
            _write_estimate(staging_directory, estimate, views.left, is_srgb, pair_calibration, min_confidence)
            if pair_calibration and not pair_calibration.is_rectified:
                _write_rectified_pair(staging_directory, views, is_srgb, pair_calibration)
        yield outputs[name].path
    if errors:
        # An invalid calibration gives every pair the same message.
        raise DataError("\n  ".join([f"rejected {len(errors)} of {len(pairs)} pairs:", *dict.fromkeys(errors)]))


def _open_outputs(
    root: StoragePath, pairs: dict[str, DatasetEntry], calibration: str | StoragePath | Sequence[str | StoragePath]
) -> dict[str, OutputDirectory]:
    """Return the output directory of each pair, by name. Nothing is written."""
    inputs = {resolve_symlinks(path) for pair in pairs.values() for path in pair.files.values()}
    for path in map(resolve_path, [calibration] if isinstance(calibration, str | StoragePath) else calibration):
        inputs |= {resolve_symlinks(path), resolve_symlinks(path / _RECTIFIED_CALIBRATION_FILE)}
    directories = assign_subdirectories(root, pairs)
    for name, directory in directories.items():
        if name and resolve_symlinks(directory) in {
            resolve_symlinks(path.parent) for path in pairs[name].files.values()
        }:
            raise OutputError(
                f"{directory} is a scene of the dataset, where a prediction would be read as ground truth; "
                "choose another output"
            )
    return {
        name: OutputDirectory(path, "predict", _list_unrecorded_files, inputs) for name, path in directories.items()
    }


def _list_unrecorded_files(directory: StoragePath) -> list[str]:
    """Recognize a prediction of release 0.3: its preview shows its disparity, and its point cloud holds its depth."""

    def read_image(name: str) -> Array:
        return decode_pixels(directory / name, read_file_bytes(directory / name))

    names: list[str] = []
    with suppress(DataError, ValueError):
        if not np.array_equal(read_image("preview.png"), _draw_preview(read_image("disparity.pfm")[..., 0])):
            return []
        names += _ESTIMATE_FILES
        header, separator, body = read_file_bytes(directory / "cloud.ply").partition(b"end_header\n")
        cloud_depth = np.frombuffer(body, _PLY_VERTEX_DTYPE)["position"][:, 2]
        if header + separator != _PLY_HEADER.format(count=len(cloud_depth)).encode():
            return names
        names.append("cloud.ply")
        if (directory / _RECTIFIED_CALIBRATION_FILE).is_file():
            names.append(_RECTIFIED_CALIBRATION_FILE)
            names += [f"rectified_{role}.{suffix}" for role in roles.ALL_VIEWS for suffix in ("png", "exr")]
        depth = read_image("depth.pfm")
        if np.allclose(depth[np.isfinite(depth) & (depth > 0)], cloud_depth):
            names.append("depth.pfm")
    return names


def _draw_preview(disparity: Array) -> Array:
    disparity = disparity - min(float(disparity.min()), 0)
    return visualization.visualize_disparity(disparity, float(np.percentile(disparity[::2, ::2], 99.5)))


def _write_estimate(
    output_directory: StoragePath,
    estimate: Estimate,
    left: Array,
    is_srgb: bool,
    calibration: Calibration | None,
    min_confidence: float,
) -> None:
    images = {
        "disparity.pfm": estimate.disparity,
        "see_through.pfm": estimate.see_through,
        "glass.png": visualization.visualize_fraction(estimate.glass)[..., 0],
        "confidence.png": visualization.visualize_fraction(estimate.confidence)[..., 0],
        "preview.png": _draw_preview(estimate.disparity),
    }
    if calibration:
        images["depth.pfm"] = depth = np.where(estimate.confidence > 0, calibration.depth(estimate.disparity), np.nan)
        points = calibration.points(np.where(estimate.confidence >= min_confidence, depth, np.nan))
        white_level = 1.0 if is_srgb else estimate_white_level(left[::4, ::4])
        colours = visualization.visualize_view(left, white_level)
        _write_point_cloud(output_directory / "cloud.ply", points, colours, estimate)
    for file_name, pixels in images.items():
        write_image(output_directory / file_name, pixels)


def _write_rectified_pair(output_directory: StoragePath, views: Views, is_srgb: bool, calibration: Calibration) -> None:
    """Write the rectified views and their calibration, with names and formats that `predict` accepts as input."""
    view_roles = roles.VIEWS[UNPOLARIZED if views.left_cross is None else POLARIZED]
    for role, view in zip(view_roles, views, strict=False):
        assert view is not None
        suffix, pixels = ("png", to_srgb(view)) if is_srgb else ("exr", view)
        write_image(output_directory / f"rectified_{role}.{suffix}", pixels)
    height, width = views.left.shape[:2]
    with atomic_write(output_directory / _RECTIFIED_CALIBRATION_FILE) as temporary_path:
        temporary_path.write_text(format_calibration(calibration, (width, height)), encoding="utf-8")


def _write_point_cloud(path: StoragePath, points: Array, colours: Array, estimate: Estimate) -> None:
    """Write a binary PLY file. `points` is (H, W, 3), metres, NaN where invalid; `colours` is (H, W, 3), uint8."""
    valid_mask = np.isfinite(points[..., 2])
    vertices = np.empty(int(valid_mask.sum()), _PLY_VERTEX_DTYPE)
    properties = (points, colours, estimate.glass, estimate.confidence)
    for name, values in zip(_PLY_VERTEX_DTYPE.names or (), properties, strict=True):
        vertices[name] = values[valid_mask]
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(_PLY_HEADER.format(count=len(vertices)).encode())
        vertices.tofile(file)
