"""Compares the simulator with Mitsuba on identical scenes."""

import cv2
import numpy as np

from tests.support import path_tracer
from tests.support.worlds import build_open_world, build_pane, build_sphere, build_wall, render_left_view

COMPARISON_PRIMITIVES = {
    **{f"pane at {tilt}°": build_pane(tilt) for tilt in (0, 15, 30, 45, 56, 70)},
    **{
        f"pane at {tilt}°, turned {azimuth}°": build_pane(tilt, azimuth)
        for tilt, azimuth in ((15, 45), (56, 30), (56, 45), (70, 90))
    },
    "sphere": build_sphere(),
}


def compute_region_means(primitive, sample_count=128):
    """Return {region: [simulator I∥, simulator I⊥, Mitsuba I∥, Mitsuba I⊥]} for glass in front of a diffuse wall.

    The scene has a polarized lamp and unpolarized ambient light. Each region's mask is eroded by one pixel.
    """
    world = build_open_world(primitive, build_wall(), lamp=10.0, size=(64, 48), focal_px=90.0)
    *simulator_views, primitive_index = render_left_view(world)
    mitsuba_views = path_tracer.render_analyzer_views(path_tracer.load_scene(world), sample_count)
    regions = {
        name: cv2.erode((primitive_index == index).astype(np.uint8), np.ones((3, 3))) > 0
        for index, name in enumerate(("glass", "wall"))
    }
    return {
        name: [float(image[mask].mean()) for image in (*simulator_views, *mitsuba_views)]
        for name, mask in regions.items()
    }
