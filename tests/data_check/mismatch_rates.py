"""Measures how often `predict` rejects sound pairs, and pairs whose views come from two scenes.

python -m tests.data_check.mismatch_rates SCENE_COUNT SOURCE...

The sources are those of `tests.data_check.rates`.
"""

import sys
from collections import Counter

import cv2
import numpy as np

from raystereo.data_check.alignment import find_mismatch, measure_views
from raystereo.data_check.downsampling import resize_image
from raystereo.scene import Views
from tests.data_check.rates import iterate_scenes


def degrade_views(views, rng):
    """Blur the right view, and add noise of a tenth of the mean intensity to both."""
    left, right = (np.asarray(view, np.float32) for view in views[:2])
    right = cv2.GaussianBlur(right, (0, 0), right.shape[1] / 200).reshape(right.shape)
    return Views(*(view + np.float32(rng.normal(0, 0.1 * view.mean(), view.shape)) for view in (left, right)))


def main(scene_count, *sources):
    rng = np.random.default_rng(0)
    for source in sources:
        pairs = [next(iter(scene.views.values())) for scene in iterate_scenes(source, int(scene_count))]
        other_pairs = [pairs[(index + len(pairs) // 2) % len(pairs)] for index in range(len(pairs))]
        groups = {
            "sound": pairs,
            "degraded": (degrade_views(views, rng) for views in pairs),
            "unrelated": (
                Views(views.left, np.atleast_3d(resize_image(other.right, views.left.shape[1::-1])))
                for views, other in zip(pairs, other_pairs, strict=True)
            ),
        }
        for name, group in groups.items():
            mismatches = Counter(mismatch.name for views in group if (mismatch := find_mismatch(measure_views(views))))
            print(f"{source}, {name}: {mismatches.total()} of {len(pairs)} rejected {dict(mismatches)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
