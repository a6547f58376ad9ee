"""Decodes label files into `Scene` fields, converting depth and scaled disparity to disparity in pixels."""

from typing import Any

import numpy as np

from raystereo.data.calibration.middlebury import read_disparity_range, read_doffs
from raystereo.data.reader import images, roles
from raystereo.data.reader.geometry import AlignedScene
from raystereo.data.reader.headers import ImageHeader
from raystereo.data.reader.scene_files import SceneFiles
from raystereo.errors import DataError
from raystereo.scene import Array
from raystereo.storage.paths import StoragePath

_MIN_PLAUSIBLE_DISPARITY_PX = 0.25
_NON_OCCLUDED, _OCCLUDED = 255, 128  # values of the `visibility` mask
# Negative labels count as unknown if they are one sentinel value, rounding noise around zero, or a few outliers.
_NEGATIVE_TOLERANCE_PX = 0.5
_MAX_NEGATIVE_OUTLIER_FRACTION, _MAX_NEGATIVE_OUTLIER_COUNT = 0.01, 16


def read_label(scene_files: SceneFiles, role: str, view_header: ImageHeader | None = None) -> Array:
    """Return (H, W): masks as booleans, depth in metres, disparity in pixels, and other labels as stored.

    With `view_header`, the label is oriented like that view.
    """
    image = scene_files.read_image(role)
    label = _decode_label(scene_files, role, image)
    if view_header is None or view_header.orientation == 1 or image.header.orientation != 1:
        return label
    # The label has no orientation tag, so only its size shows whether it is stored like the view or upright.
    if view_header.orientation <= 4 or view_header.width == view_header.height:
        raise DataError(
            f"the left view has EXIF orientation {view_header.orientation} but {scene_files.files[role]} has none, "
            "so it may be upright or stored like the view. Save both upright, without the tag"
        )
    is_stored_like_view = label.shape == (view_header.height, view_header.width)
    return np.ascontiguousarray(images.apply_orientation(label, view_header.orientation if is_stored_like_view else 1))


def _decode_label(scene_files: SceneFiles, role: str, image: images.DecodedImage) -> Array:
    if role == "valid":
        return image.pixels.max(axis=-1) > 0
    if role == "occlusion":
        return images.to_mask(image.pixels)
    if role == "glass_mask":
        return _decode_glass_mask(scene_files.files[role], image, scene_files.rig_config.glass_values)
    values = images.to_label(scene_files.files[role], image.pixels)
    return _apply_unit(scene_files, role, values) if role in (*roles.SURFACE, "see_through") else values


def _decode_glass_mask(path: StoragePath, image: images.DecodedImage, glass_values: tuple[int, ...] | None) -> Array:
    pixels, indices = image.pixels, image.palette_indices
    if not glass_values:
        if image.header.format != "JPEG" and images.is_class_map(pixels):
            values = np.unique(pixels.max(axis=-1) if indices is None else indices).tolist()
            raise DataError(
                f"{path} has several classes ({', '.join(f'{value:g}' for value in values[:8])}"
                f'{", ..." if len(values) > 8 else ""}); list those that are glass as "glass_values" in rig.json'
            )
        return images.to_mask(pixels)
    # PNG optimizers store a grey image with a palette in arbitrary order. Its classes are the grey levels.
    if indices is None or (images.is_grey(pixels) and np.isin(pixels, glass_values).any()):
        return np.isin(images.to_label(path, pixels), glass_values)
    return np.isin(indices, glass_values)


def _mask_invalid(path: StoragePath, values: Array, negative_hint: str) -> Array:
    """Replace non-finite and non-positive `values` (pixels) with NaN.

    Raise `DataError` if no valid value remains, or if the negative values are measurements.
    """
    finite = np.isfinite(values)
    valid = finite & (values > 0)
    if not valid.any():
        raise DataError(f"{path} has no valid pixel" + (f": {negative_hint}" if (finite & (values < 0)).any() else ""))
    negative = values[finite & (values < -_NEGATIVE_TOLERANCE_PX)]
    label_count = valid.sum() + negative.size
    sentinel_count = np.unique(negative, return_counts=True)[1].max(initial=0)
    if negative.size - sentinel_count > max(_MAX_NEGATIVE_OUTLIER_FRACTION * label_count, _MAX_NEGATIVE_OUTLIER_COUNT):
        raise DataError(
            f"{path} gives negative disparities, down to {negative.min():.1f} px, for "
            f"{negative.size / label_count:.0%} of its labels. If the cameras converge, shift the right view to the "
            "left and add that shift to the disparities. If these values mean unknown, store them as NaN"
        )
    return np.where(valid, values, np.nan).astype(np.float32)


def _require_plausible_disparity(path: StoragePath, disparity: Array) -> None:
    median, width = float(np.median(disparity[np.isfinite(disparity)])), disparity.shape[1]
    if median >= width:
        raise DataError(
            f"{path} gives a median disparity of {median:.0f} px in an image {width} px wide; check its unit"
        )


def _apply_unit(scene_files: SceneFiles, role: str, values: Array) -> Array:
    """Scale to metres or pixels. Integer files have no default unit, so the rig config must set one."""
    key = "depth_unit_m" if role == "depth" else "disparity_unit_px"
    path, unit = scene_files.files[role], getattr(scene_files.rig_config, key)
    if values.dtype.kind != "f" and unit is None:
        raise DataError(f'{path} has integer values; set their unit with "{key}" in rig.json')
    if role != "depth" and values.dtype == np.uint8 and abs(unit) * 255 <= 1:
        raise DataError(
            f"{path} is an 8-bit image, so {key}={unit:g} limits its disparity to {abs(unit) * 255:.2g} px; "
            "use the original 16-bit file"
        )
    scaled = values.astype(np.float32) * (unit or 1)
    # Sensors write the largest integer where they have no measurement. An 8-bit disparity of 255 can be real.
    if values.dtype.kind in "ui" and (role == "depth" or values.itemsize > 1):
        scaled[values == np.iinfo(values.dtype).max] = np.nan
    return scaled


def _convert_depth_to_disparity(
    scene_files: SceneFiles, depth_m: Array, focal_times_baseline: float, doffs: float
) -> Array:
    """Compute `focal_times_baseline / depth_m - doffs` in pixels. `focal_times_baseline` is in pixel-metres."""
    path = scene_files.files["depth"]
    with np.errstate(divide="ignore", over="ignore"):
        parallax = _mask_invalid(path, focal_times_baseline / depth_m, "its depths are negative")
    if scene_files.rig_config.depth_unit_m is None and np.nanmax(parallax) < _MIN_PLAUSIBLE_DISPARITY_PX:
        raise DataError(f'{path} may not be in metres; set its unit with "depth_unit_m" in rig.json')
    return _mask_invalid(path, parallax - doffs, "it gives negative disparities; check its unit and the calibration")


def build_scene_fields(scene_files: SceneFiles, scene: AlignedScene, check_unit: bool) -> dict[str, Any]:
    files, labels, calibration = scene_files.files, scene.labels, scene.calibration
    surface_role = roles.get_surface_role(labels)
    values = np.where(labels["valid"], labels[surface_role], np.nan) if "valid" in labels else labels[surface_role]
    unit = scene_files.rig_config.disparity_unit_px or 1
    negative_hint = f"its disparities are negative in a unit of {unit:g} px, and must be left x minus right x"
    if calibration:
        disparity = _convert_depth_to_disparity(
            scene_files,
            values,
            calibration.focal[0] * calibration.baseline_m * scene.scale,
            calibration.doffs * scene.scale,
        )
    else:
        disparity = _mask_invalid(files[surface_role], values, negative_hint)
    if check_unit:
        _require_plausible_disparity(files[surface_role], disparity)
    fields: dict[str, Any] = {field: labels[role] for role, field in roles.LABELS.items() if role in labels}
    if "see_through" in labels:
        fields["see_through"] = _mask_invalid(files["see_through"], labels["see_through"], negative_hint)
        _require_plausible_disparity(files["see_through"], fields["see_through"])
    if "visibility" in labels:
        fields |= {"occluded": labels["visibility"] == _OCCLUDED, "scored": labels["visibility"] == _NON_OCCLUDED}
    if surface_role == "disparity" and "calibration" in files and files["calibration"].name.lower() == "calib.txt":
        fields["disparity_range"] = read_disparity_range(files["calibration"])
        fields["doffs"] = read_doffs(files["calibration"])
    elif calibration:
        fields["doffs"] = float(calibration.doffs * scene.scale)
    return fields | {"disparity": disparity}
