"""Converts views, disparity maps and masks to (H, W, 3) uint8 RGB images."""

import cv2
import numpy as np

from raystereo.data.encoding import to_srgb
from raystereo.scene import Array

_BLUE, _RED = np.array([33, 102, 172]), np.array([178, 24, 43])
_MAX_CONTRAST = 0.3  # `visualize_cue` saturates at this magnitude


def visualize_view(view: Array, white_level: float = 1.0) -> Array:
    """Encode a linear (H, W, 1 or 3) `view` as sRGB, with `white_level` mapped to 255."""
    return np.ascontiguousarray(np.broadcast_to(to_srgb(view / white_level), (*view.shape[:2], 3)))


def visualize_disparity(disparity: Array, max_disparity: float) -> Array:
    """Map (H, W) `disparity` to viridis, from 0 (far, dark) to `max_disparity` (near, yellow)."""
    levels = np.nan_to_num(255 * disparity / max(max_disparity, 1e-6)).clip(0, 255).astype(np.uint8)
    return cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS)[..., ::-1]


def visualize_cue(contrast: Array) -> Array:
    """Map (H, W) `contrast`, I∥ − I⊥ relative to the brightness, to blue below 0, white at 0 and red above."""
    strength = np.abs(contrast / _MAX_CONTRAST).clip(0, 1)[..., None]
    return (255 + strength * (np.where(contrast[..., None] > 0, _RED, _BLUE) - 255)).astype(np.uint8)


def visualize_fraction(fraction: Array) -> Array:
    """Map (H, W) `fraction` to greyscale: black at 0, white at 1."""
    return np.repeat(np.rint(255 * fraction.astype(np.float32)).astype(np.uint8)[..., None], 3, axis=-1)


def overlay_images(first: Array, second: Array) -> Array:
    """Overlay two (H, W) images in [0, 1], `first` in magenta and `second` in green. Equal pixels are grey."""
    return to_srgb(np.stack([first, second, first], axis=-1))


def add_caption(image: Array, caption: str) -> Array:
    caption_bar = np.full((18, image.shape[1], 3), 255, np.uint8)
    cv2.putText(caption_bar, caption, (3, 13), cv2.FONT_HERSHEY_SIMPLEX, 0.42, (0, 0, 0), 1, cv2.LINE_AA)
    return np.vstack([caption_bar, image])
