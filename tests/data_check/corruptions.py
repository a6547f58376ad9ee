"""Common dataset faults, each as a function that corrupts a valid scene."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from raystereo.scene import Views


def transform_views(scene, transform):
    return replace(
        scene, views={light: Views(*transform(views.left, views.right)) for light, views in scene.views.items()}
    )


def transform_label(scene, transform):
    return replace(scene, disparity=transform(scene.disparity))


def shift_and_rotate(view, dy=0.0, degrees=0.0):
    height, width = view.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    matrix[1, 2] += dy
    pixels = np.ascontiguousarray(view, np.float32)
    return np.atleast_3d(cv2.warpAffine(pixels, matrix, (width, height), borderMode=cv2.BORDER_REFLECT))


def misalign_right_view(scene, **motion):
    return transform_views(scene, lambda left, right: (left, shift_and_rotate(right, **motion)))


def project_to_right_view(disparity):
    """Forward-warp the columns from left to right, so that near surfaces overwrite far ones."""
    projected = np.full_like(disparity, np.nan)
    for x, column in enumerate(disparity.T):
        rows = np.flatnonzero(column <= x)
        projected[rows, np.rint(x - column[rows]).astype(int)] = column[rows]
    return projected


# By name: the corrupting function, and the expected verdict.
CORRUPTIONS = {
    "labels ×2": (lambda scene: transform_label(scene, lambda label: label * 2), "label_scale"),
    "labels ×0.5": (lambda scene: transform_label(scene, lambda label: label / 2), "label_scale"),
    "labels ×256": (lambda scene: transform_label(scene, lambda label: label * 256), "label_scale"),
    "labels ÷256": (lambda scene: transform_label(scene, lambda label: label / 256), "label_scale"),
    "labels +5 px": (lambda scene: transform_label(scene, lambda label: label + 5), "label_offset"),
    "depth for disparity": (lambda scene: transform_label(scene, lambda label: 20 / label), "label_inverse"),
    "labels upside down": (lambda scene: transform_label(scene, np.flipud), "label_upside_down"),
    "labels mirrored": (lambda scene: transform_label(scene, np.fliplr), "label_mirrored"),
    "labels of the right view": (lambda scene: transform_label(scene, project_to_right_view), "label_of_right_view"),
    "views swapped": (lambda scene: transform_views(scene, lambda left, right: (right, left)), "swapped"),
    "one view twice": (lambda scene: transform_views(scene, lambda left, _: (left, left)), "same_view"),
    "2 px lower": (partial(misalign_right_view, dy=2), "not_rectified"),
    "12 px lower": (partial(misalign_right_view, dy=12), "not_rectified"),
    "turned by 2°": (partial(misalign_right_view, degrees=2), "not_rectified"),
}
