"""Scores a model or the SGBM baseline. Only scenes of equal size share a batch, so no score depends on padding."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from raystereo.data.dataset import Dataset
from raystereo.evaluation.metrics import SCORES, Row, average_over_scenes, compute_slice_errors, score_scene
from raystereo.evaluation.sgbm import compute_sgbm_disparity, to_uint8_pair
from raystereo.model.batching import get_batch_pixels, split_into_batches
from raystereo.model.model import Estimate, Model
from raystereo.scene import POLARIZED, UNPOLARIZED, Scene

ScenePredictor = Callable[[Scene, str], Estimate]  # takes a scene and the light that selects its views


def _predict_scenes(
    model: Model, scenes: dict[int, Scene], light: str, predict_scene: ScenePredictor | None
) -> dict[int, Estimate]:
    """Return an estimate for each key of `scenes`, with one forward pass per image size."""
    if predict_scene:
        return {index: predict_scene(scene, light) for index, scene in scenes.items()}
    indices_by_shape = defaultdict(list)
    for index, scene in scenes.items():
        indices_by_shape[scene.disparity.shape].append(index)
    estimates: dict[int, Estimate] = {}
    for indices in indices_by_shape.values():
        batch = [scenes[index].views[light] for index in indices]
        matches = [scenes[index].matches[light] for index in indices if light in scenes[index].matches]
        estimates.update(zip(indices, model.predict_batch(batch, model.card.search_fraction, matches), strict=True))
    return estimates


def _score_chunk(
    model: Model, scenes: list[Scene], light: str, detailed: bool, predict_scene: ScenePredictor | None
) -> list[Row]:
    estimates, rows = _predict_scenes(model, dict(enumerate(scenes)), light, predict_scene), []
    for index, scene in enumerate(scenes):
        estimate = estimates[index]
        row = score_scene(scene, estimate.disparity, estimate.glass if model.card.injection else None)
        row |= {"twin_glass_epe": None, "reliance": None}
        rows.append(row | {"slices": compute_slice_errors(scene, estimate.disparity)} if detailed else row)
    if detailed:
        twins = {
            index: scene
            for index, scene in enumerate(scenes)
            if UNPOLARIZED in scene.views and rows[index]["glass_epe"] is not None
        }
        twin_estimates = _predict_scenes(model, twins, UNPOLARIZED, predict_scene) if light == POLARIZED else estimates
        for index, scene in twins.items():
            twin_glass_epe = score_scene(scene, twin_estimates[index].disparity)["glass_epe"]
            rows[index] |= {"twin_glass_epe": twin_glass_epe, "reliance": twin_glass_epe - rows[index]["glass_epe"]}
    return rows


def score_model(
    model: Model,
    scenes: Iterable[Scene],
    light: str,
    detailed: bool = True,
    predict_scene: ScenePredictor | None = None,
    batch_pixels: int | None = None,
) -> list[Row]:
    """Return one row of scores per scene.

    Args:
        model: The model to score.
        scenes: Scenes with ground truth.
        light: Selects the views that the model receives.
        detailed: Also compute the glass EPE per slice, and the reliance: the increase in glass EPE on the scene's
            twin, its unpolarized counterpart.
        predict_scene: Replaces batched prediction at the training range, which suits only scenes from the training
            distribution.
        batch_pixels: The maximum number of pixels in a batch of several scenes. The default depends on the device.
    """
    max_pixels = batch_pixels or get_batch_pixels(model.device)
    return [
        row
        for chunk in split_into_batches(scenes, lambda scene: scene.disparity.size, max_pixels)
        for row in _score_chunk(model, chunk, light, detailed, predict_scene)
    ]


def score_sgbm(dataset: Dataset) -> list[Row]:
    """Search each scene's declared disparity range or, if it has none, up to the largest label in the dataset."""
    rows, max_label = [], 0.0
    for entry in dataset.entries:
        scene = entry.read()
        if scene.disparity_range is None and not max_label:
            max_label = max(float(np.nanmax(other.read().disparity)) for other in dataset.entries)
        pair = to_uint8_pair(scene.views[scene.main_light], scene.from_srgb)
        # Another scene's labels may exceed this image's width, but no match lies outside the image.
        max_disparity = scene.disparity_range or min(max_label, scene.disparity.shape[1])
        rows.append(dict.fromkeys(SCORES) | score_scene(scene, compute_sgbm_disparity(*pair, max_disparity)))
    return [{"scene": row["scene"]} | row for row in rows]


def summarize_scores(rows: list[Row]) -> Row:
    return average_over_scenes(rows, SCORES)


def summarize_test_set(scenes: Iterable[Scene]) -> dict[str, list[float] | None]:
    """Return the ranges of the image size and of the glass parallax (disparity + doffs), in pixels.

    The parallax range covers 90% of the scenes' medians. It is None if no scene has glass.
    """
    sizes, parallaxes = set(), []
    for scene in scenes:
        sizes.add(scene.disparity.shape[::-1])
        if scene.glass is not None and (mask := scene.glass & scene.valid_mask).any():
            parallaxes.append(float(np.median(scene.disparity[mask])) + scene.doffs)
    return {
        "min_size": list(min(sizes)),
        "max_size": list(max(sizes)),
        "glass_parallax_px": np.quantile(parallaxes, [0.05, 0.95]).tolist() if parallaxes else None,
    }


def summarize_slices(rows: list[Row]) -> Row:
    names = sorted({name for row in rows for name in row["slices"]})
    return average_over_scenes([dict.fromkeys(names) | row["slices"] for row in rows], names)
