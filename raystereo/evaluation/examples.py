"""The example images of a trial. Its evaluation job stores them, so that the report needs no model and no shard."""

from base64 import b64decode, b64encode
from typing import Any

import cv2
import numpy as np

from raystereo import visualization
from raystereo.data.encoding import estimate_white_level
from raystereo.evaluation.metrics import Row
from raystereo.scene import POLARIZED, Array, Scene

EXAMPLES_FILE = "examples.json"
TYPICAL, WORST = "typical", "worst"

_MAX_IMAGE_SIDE = 320
_MAX_ERROR_PX = 5.0  # error maps saturate at this value


def select_example_indices(rows: list[Row]) -> dict[str, int]:
    """Return the indices into `rows` of the typical scene and of the scene with the highest all-pixel EPE.

    The typical scene has the median glass fraction among the scenes with glass, or is the middle scene if none has
    glass. It depends only on the ground truth, so it is the same for a trial and its control.
    """
    indices = range(len(rows))
    glass_indices = [index for index in indices if rows[index]["glass_fraction"]]
    ranked = sorted(glass_indices, key=lambda index: rows[index]["glass_fraction"]) or list(indices)
    return {TYPICAL: ranked[(len(ranked) - 1) // 2], WORST: max(indices, key=lambda index: rows[index]["all_epe"] or 0)}


def _encode_image(image: Array) -> str:
    height, width = image.shape[:2]
    scale = min(1.0, _MAX_IMAGE_SIDE / max(height, width))
    size = max(round(scale * width), 1), max(round(scale * height), 1)
    resized = cv2.resize(np.ascontiguousarray(image[..., ::-1]), size, interpolation=cv2.INTER_AREA)
    return b64encode(cv2.imencode(".png", resized, [cv2.IMWRITE_PNG_COMPRESSION, 6])[1].tobytes()).decode()


def render_example(scene: Scene, disparity: Array, row: Row) -> dict[str, Any]:
    """Return an entry of `EXAMPLES_FILE`: the scene's name, its all-pixel EPE from `row`, and base64 PNG images."""
    views, max_disparity = scene.views[scene.main_light], float(np.nanmax(scene.disparity))
    white_level = estimate_white_level(views.left)
    error = np.nan_to_num(np.abs(disparity - scene.disparity) / _MAX_ERROR_PX).clip(0, 1)
    images = {
        "left": visualization.visualize_view(views.left, white_level),
        "right": visualization.visualize_view(views.right, white_level),
        "ground_truth": visualization.visualize_disparity(scene.disparity, max_disparity),
        "prediction": visualization.visualize_disparity(disparity, max_disparity),
        "error": visualization.visualize_fraction(error),
    }
    if scene.main_light == POLARIZED:
        cross_view = views.right if views.left_cross is None else views.left_cross
        difference = (views.left.astype(np.float32) - cross_view).mean(-1)
        images["pol_diff"] = visualization.visualize_cue(difference / white_level)
    encoded_images = {name: _encode_image(image) for name, image in images.items()}
    return {"scene": scene.name, "all_epe": row["all_epe"], "images": encoded_images}


def decode_images(example: dict[str, Any]) -> dict[str, bytes]:
    """Return the PNG images of a `render_example` result by name."""
    return {name: b64decode(text) for name, text in example["images"].items()}
