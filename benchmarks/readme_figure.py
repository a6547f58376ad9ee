"""python -m benchmarks.readme_figure LEFT RIGHT: draws the README figure, from a simulated scene and photographs."""

import sys
from pathlib import Path

import cv2
import numpy as np

import raystereo
from raystereo import visualization
from raystereo.data.reader.images import write_image
from raystereo.simulator.scenes import render_glass_scene
from raystereo.study.config import load_settings

SCENE_COUNT, MIN_GLASS_FRACTION = 40, 0.15


def main(left_path, right_path):
    """Draw the scene with the median glass EPE among those with more than MIN_GLASS_FRACTION of glass pixels."""
    rig, models = load_settings("shipped").rig, {name: raystereo.load(name) for name in ("stereo", "polarized")}
    scenes = [render_glass_scene(rig, "picture", index) for index in range(SCENE_COUNT)]

    def predict_disparity(name, scene):
        return models[name].predict(*scene.views["polarized"][:2]).disparity

    ranked = sorted(
        (scene for scene in scenes if scene.glass.mean() > MIN_GLASS_FRACTION),
        key=lambda scene: np.abs(predict_disparity("polarized", scene) - scene.disparity)[scene.glass].mean(),
    )
    scene = ranked[len(ranked) // 2]
    disparities = {name: predict_disparity(name, scene) for name in models} | {"truth": scene.disparity}
    tiles = {"left view": visualization.visualize_view(scene.views["polarized"].left)}
    tiles |= {
        name: visualization.visualize_disparity(disparity, scene.disparity.max())
        for name, disparity in disparities.items()
    }
    left, right = (cv2.imread(path, cv2.IMREAD_COLOR_RGB) for path in (left_path, right_path))
    disparity = models["stereo"].predict(left, right).disparity
    photograph_tiles = {
        "photograph": left,
        "stereo, on it": visualization.visualize_disparity(disparity, np.quantile(disparity, 0.99)),
    }
    height = len(scene.disparity)
    size = left.shape[1] * height // left.shape[0], height
    tiles |= {name: cv2.resize(tile, size, interpolation=cv2.INTER_AREA) for name, tile in photograph_tiles.items()}
    padded_tiles = (np.pad(tile, ((0, 0), (2, 2), (0, 0))) for tile in tiles.values())
    write_image(
        Path(__file__).parents[1] / "docs/result.png",
        np.hstack(list(map(visualization.add_caption, padded_tiles, tiles))),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
