"""Loads a scene's calibration and aligns its views and labels to one rectified pixel grid."""

from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from raystereo.data.calibration import Calibration, CalibrationOptionError, load_calibration
from raystereo.data.reader import roles, views
from raystereo.data.reader.scene_files import SceneFiles
from raystereo.errors import DataError, RaystereoError
from raystereo.scene import Array, Views

_SUPERPIXEL_SIZES = (2, 4)  # side length in pixels of a mosaic's analyzer pattern and of its colour pattern


class AlignedScene(NamedTuple):
    views: dict[str, Views]  # by light
    labels: dict[str, Array]  # by role
    calibration: Calibration | None  # None unless the labels are depth maps
    scale: float = 1.0  # width of the views divided by the image width that `calibration` describes


def _load_scene_calibration(scene_files: SceneFiles, view: Array) -> Calibration:
    height, width, channels = view.shape
    rig_config, paths = (
        scene_files.rig_config,
        [path for role, path in scene_files.files.items() if roles.is_calibration(role)],
    )
    if paths:
        # A mosaic is always unrectified, because resampling would destroy its pattern.
        rectified = rig_config.rectified and not views.is_mosaic(scene_files.files, rig_config)
        try:
            return load_calibration(
                paths, width, height, unit=rig_config.calibration_unit_m, rectified=rectified, grey=channels == 1
            )
        except CalibrationOptionError as error:
            # The message suggests command-line options, whose equivalents for a dataset are rig.json keys.
            hint = 'For labelled scenes, use the rig.json keys "calibration_unit_m" and "rectified": false.'
            raise DataError(f"{str(error).removesuffix('.')}. {hint}") from error
        except RaystereoError as error:
            raise DataError(str(error)) from error
    if rig_config.focal_px is None or rig_config.baseline_m is None:
        raise DataError(
            f'{scene_files.files["depth"]} is a depth map, which needs "focal_px" and "baseline_m", '
            'or "calibration", in rig.json'
        )
    principal_point = (width - 1) / 2, (height - 1) / 2
    return Calibration((rig_config.focal_px, rig_config.focal_px), principal_point, rig_config.baseline_m)


def _rectify_scene(
    views_by_light: dict[str, Views], labels: dict[str, Array], calibration: Calibration
) -> AlignedScene:
    """Rectify the views and the labels, which are in the raw left camera's frame.

    Labels use nearest-neighbour sampling, and depth is converted to the rectified camera's z axis.
    """
    assert calibration.rectifiers
    rectifier = calibration.rectifiers[0]
    height, width = labels["depth"].shape
    x, y = rectifier.lens.map_to_raw(rectifier.rotation, rectifier.matrix, rectifier.size)
    columns = ((x + 0.5) * (width / rectifier.size[0])).astype(int).clip(0, width - 1)
    rows = ((y + 0.5) * (height / rectifier.size[1])).astype(int).clip(0, height - 1)
    resampled = {role: label[rows, columns] for role, label in labels.items()}
    raw_z = calibration.points(np.ones(x.shape, np.float32)) @ rectifier.rotation[:, 2].astype(np.float32)
    resampled["depth"] = np.where(rectifier.valid_mask, resampled["depth"] / raw_z, np.nan)
    return AlignedScene(
        {light: calibration.rectify_views(light_views) for light, light_views in views_by_light.items()},
        resampled,
        calibration,
    )


def _downsample_view(view: Array, size: tuple[int, int]) -> Array:
    return np.atleast_3d(cv2.resize(view, size, interpolation=cv2.INTER_AREA))


def align_scene(scene_files: SceneFiles, views_by_light: dict[str, Views], labels: dict[str, Array]) -> AlignedScene:
    """Rectify if needed. If a mosaic has one label per superpixel, downsample the views to the label size."""
    view = next(iter(views_by_light.values())).left
    height, width = view.shape[:2]
    surface_role = roles.get_surface_role(labels)
    rows, columns = labels[surface_role].shape
    has_superpixel_labels = views.is_mosaic(scene_files.files, scene_files.rig_config) and any(
        (height, width) == (factor * rows, factor * columns) for factor in _SUPERPIXEL_SIZES
    )
    scene_files.require_same_size(
        labels if has_superpixel_labels else {roles.get_left_role(scene_files.files): view} | labels
    )
    calibration = _load_scene_calibration(scene_files, view) if surface_role == "depth" else None
    if not scene_files.rig_config.rectified and not (calibration and "calibration" in scene_files.files):
        raise DataError(
            f'{scene_files.files["rig"]} sets "rectified": false, which needs depth labels and a "calibration"'
        )
    if calibration and not calibration.is_rectified:
        return _rectify_scene(views_by_light, labels, calibration)
    if has_superpixel_labels:
        views_by_light = {
            light: light_views.map(partial(_downsample_view, size=(columns, rows)))
            for light, light_views in views_by_light.items()
        }
    return AlignedScene(views_by_light, labels, calibration, columns / width)
