"""Measures the left view's polarization cue in the same way for simulated and path-traced scenes."""

import cv2
import numpy as np

from raystereo.scene import POLARIZED, ObjectKind
from raystereo.simulator.scenes import render_glass_scene
from raystereo.simulator.settings import RigSettings, compute_focal_length

TILT_BINS_DEG = ((0, 20), (20, 40), (40, 55))

# The rig of the path-traced reference scenes. Their lamp's radiance, measured from its reflections, is 13 to
# 16 times the median of the rest of the view, and a simulated view's median is 0.56 of a white wall.
REFERENCE_RIG = RigSettings(
    kind="dual",
    size="192x128",
    colour=False,
    field_of_view_deg=[60],
    working_distance_m=[0.3, 0.7],
    tilt_deg=[0, 55],
    lamp_width_m=[0.6],
    lamp_offset_m=[0],
    lamp_strength=[6.0, 10.0],
    exposure=[0.25],
    objects=["framed_pane"],
    glossy_probability=0,
    metal_probability=0,
    mirror_probability=0,
    screen_probability=0,
    daylight_polarization=[0],
    dust=[0],
)


def estimate_tilt(disparity, mask, focal_px):
    rows, columns = np.nonzero(mask)
    x, y = columns - (mask.shape[1] - 1) / 2, rows - (mask.shape[0] - 1) / 2
    (a, b, c), *_ = np.linalg.lstsq(np.stack([x, y, np.full_like(x, focal_px)], 1), disparity[mask], rcond=None)
    return np.degrees(np.arctan2(np.hypot(a, b), c))


def measure_cue(views, focal_px):
    """Return three statistics of the polarization cue.

    `views` yields (I∥, I⊥, disparity, pane mask, background mask) for each scene, all (H, W). The statistics are the
    mean I∥/I⊥ of the panes in each of TILT_BINS_DEG, the mean I∥/I⊥ of the background, and the fraction of pane pixels
    whose contrast exceeds 0.05 after a 3x3 blur.
    """
    ratios, background_ratios, high_contrast_masks = {tilt_bin: [] for tilt_bin in TILT_BINS_DEG}, [], []
    for parallel, cross, disparity, pane_mask, background_mask in views:
        background_ratios.append(parallel[background_mask].sum() / cross[background_mask].sum())
        blurred = [cv2.blur(image, (3, 3)) for image in (parallel, cross)]
        high_contrast_masks.append((np.abs(blurred[0] - blurred[1]) > 0.05 * (blurred[0] + blurred[1]))[pane_mask])
        label_count, labels = cv2.connectedComponents(pane_mask.astype(np.uint8))
        for mask in (labels == label for label in range(1, label_count)):
            tilt = estimate_tilt(disparity, mask, focal_px) if mask.sum() > 300 else np.nan
            for low, high in TILT_BINS_DEG:
                if low <= tilt < high:
                    ratios[low, high].append(parallel[mask].sum() / cross[mask].sum())
    return (
        [float(np.mean(bin_ratios)) for bin_ratios in ratios.values()],
        float(np.mean(background_ratios)),
        float(np.concatenate(high_contrast_masks).mean()),
    )


def measure_simulated_cue(scene_count, rig=REFERENCE_RIG):
    """Measure clear framed panes against matte surfaces, the only kinds that the reference scenes contain."""

    def iterate_views():
        for index in range(scene_count):
            scene = render_glass_scene(rig, "cue", index)
            polarized = scene.views[POLARIZED]
            pane_mask, matte_mask = scene.kind == ObjectKind.FRAMED_PANE, scene.kind == ObjectKind.MATTE
            if matte_mask.any():
                yield polarized.left.mean(-1), polarized.left_cross.mean(-1), scene.disparity, pane_mask, matte_mask

    return measure_cue(iterate_views(), compute_focal_length(192, 60))


def measure_default_contrast(scene_count):
    """Return the median contrast, and the fraction of pixels with a contrast over 0.05, on and off glass.

    The contrast is |I∥ − I⊥| / (I∥ + I⊥) after a 3x3 blur, in the left view of a dual rig with the default settings.
    """
    rig, contrasts, masks = RigSettings(kind="dual"), [], []
    for index in range(scene_count):
        scene = render_glass_scene(rig, "cue", index)
        views = scene.views[POLARIZED]
        parallel, cross = (cv2.blur(view.mean(-1), (3, 3)) for view in (views.left, views.left_cross))
        contrasts.append(np.abs(parallel - cross) / (parallel + cross + 1e-6))
        masks.append(scene.glass)
    contrasts, masks = np.array(contrasts), np.array(masks)
    return {
        name: (float(np.median(values)), float((values > 0.05).mean()))
        for name, values in (("glass", contrasts[masks]), ("other", contrasts[~masks]))
    }


def measure_reference_cue(directory):
    from tests.support.images import read_label

    def iterate_views():
        for path in sorted(directory.glob("*_left_parallel.exr")):
            roles = ("left_parallel", "left_cross", "disparity", "glass_mask")
            *images, glass = (read_label(path.with_name(path.name.replace(roles[0], role))) for role in roles)
            yield *images, glass > 0, glass == 0

    return measure_cue(iterate_views(), compute_focal_length(192, 60))
