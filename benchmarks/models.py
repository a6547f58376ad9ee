"""python -m benchmarks.models DATA [MODEL ...]: the scores in docs/models.md.

DATA holds the directories middlebury, eth3d, booster, real_glass, keypose and polarized.
"""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

import raystereo
from raystereo.data.layouts import open_dataset
from raystereo.evaluation.evaluator import summarize_scores
from raystereo.evaluation.metrics import score_scene
from tests.support.patterns import render_periodic_pair

METRICS_BY_DATASET = {
    "middlebury": ("all_bad2", "all_epe"),
    "eth3d": ("all_bad1",),
    "booster": ("all_epe",),
    "real_glass": ("glass_epe",),
    "polarized": ("glass_epe", "other_epe"),
    "rooms": ("glass_epe", "other_epe", "glass_miss_rate"),
    "doors": ("object_miss_rate", "false_obstacle_rate"),
}
RENDER_OVERRIDES = {"rooms": [], "doors": ["rig.objects=door", "rig.working_distance_m=[1,3]"]}


def read_scenes(directory):
    return [entry.read() for entry in open_dataset(directory).entries]


def print_gain_scores(predict, scenes):
    for gain in (0.7, 1.05, 1.4):
        pairs = [scene.views["polarized"] for scene in scenes]
        disparities = [predict(pair.left, gain * pair.right).disparity for pair in pairs]
        scores = summarize_scores(
            [{"twin_glass_epe": None, "reliance": None} | row for row in map(score_scene, scenes, disparities)]
        )
        print(f"  right gain {gain}: glass_epe {scores['glass_epe']:.3g}, other_epe {scores['other_epe']:.3g}")


def print_magnification_scores(predict, scenes):
    """A magnified pair is large and soft. Its EPE is in the pixels of the original, so the two compare directly."""
    for scale in (1, 2):
        errors = []
        for scene in scenes:
            views = [cv2.resize(view, None, fx=scale, fy=scale) for view in scene.views[scene.main_light][:2]]
            disparity = cv2.resize(predict(*views).disparity, scene.disparity.shape[::-1]) / scale
            errors.append(score_scene(scene, disparity)["all_epe"])
        print(f"  middlebury magnified {scale}x: all_epe {np.mean(errors):.3g}")


def print_calibration_error(predict, scenes):
    """The expected calibration error over ten bins: how far the confidence is from the rate of errors within 2 px."""
    confidences, outcomes = [], []
    for scene in scenes:
        estimate = predict(*scene.views[scene.main_light][:2])
        confidences.append(estimate.confidence[scene.valid_mask])
        outcomes.append((np.abs(estimate.disparity - scene.disparity) <= 2)[scene.valid_mask])
    confidence, is_correct = np.concatenate(confidences), np.concatenate(outcomes)
    gaps = np.bincount((10 * confidence).astype(int).clip(max=9), confidence - is_correct)
    print(f"  calibration error {np.abs(gaps).sum() / len(confidence):.3f}")


def print_wall_score(predict, directory):
    """The top 250 rows of the KeyPose pair show blank walls. Its bottle is at a disparity of 105 px."""
    left, right = (cv2.imread(directory / f"000001_{side}.png", cv2.IMREAD_COLOR_RGB) for side in "LR")
    print(f"  keypose walls nearer than the bottle: {np.mean(predict(left, right).disparity[:250] > 105):.3f}")


def print_periodic_score(predict):
    """Seeds below 100 guided the correction of periodic matches."""
    pairs = map(render_periodic_pair, range(100, 130))
    rates = [np.mean(np.abs(predict(*views).disparity - labels)[mask] > 2) for *views, labels, mask in pairs]
    print(f"  periodic boards: bad2 {100 * np.mean(rates):.3g}, {np.sum(np.greater(rates, 0.5))} mostly wrong")


def main(data_directory, *models):
    with tempfile.TemporaryDirectory() as render_directory:
        directories = {name: Path(data_directory, name) for name in METRICS_BY_DATASET}
        for name, overrides in RENDER_OVERRIDES.items():
            directories[name] = Path(render_directory, name)
            raystereo.render(directories[name], 100, glass=True, size="256x160", overrides=overrides)
        for model in models or ("sgbm", "stereo", "polarized"):
            print(model)
            for name, metrics in METRICS_BY_DATASET.items():
                scores = raystereo.evaluate(model, directories[name])[0]
                print(f"  {name}:", ", ".join(f"{metric} {scores[metric]:.3g}" for metric in metrics), flush=True)
            if model != "sgbm":
                predict, middlebury = raystereo.load(model).predict, read_scenes(directories["middlebury"])
                print_gain_scores(predict, read_scenes(directories["polarized"]))
                print_magnification_scores(predict, middlebury)
                print_wall_score(predict, Path(data_directory, "keypose"))
                print_periodic_score(predict)
                print_calibration_error(predict, middlebury + read_scenes(directories["eth3d"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
