"""Evaluating a model, or the SGBM baseline, on a dataset."""

from functools import partial

import torch

from raystereo.data.dataset import Dataset
from raystereo.errors import require
from raystereo.evaluation.evaluator import score_model, score_sgbm, summarize_scores
from raystereo.evaluation.metrics import Row
from raystereo.inference.model_loader import open_model
from raystereo.inference.rectification import align_pair, predict_aligned
from raystereo.model.model import Estimate, Model
from raystereo.scene import ASYMMETRIC, Scene
from raystereo.storage.paths import StoragePath
from raystereo.study.model_resolver import resolve_model

SGBM = "sgbm"


def _predict_scene(model: Model, scene: Scene, light: str) -> Estimate:
    """Align and predict as `predict` does. A mismatch is only logged, because omitting a scene would bias the means."""
    pair = align_pair(f"the views of {scene.name}", scene.views[light], light=light, check=False, doffs=scene.doffs)
    return predict_aligned(model, [pair])[0]


def evaluate_model(
    model: str | StoragePath, dataset: Dataset, device: str | torch.device | None = None
) -> tuple[Row, list[Row]]:
    """Return the mean of each metric over the scenes, and one row of metrics for each scene.

    A control model is scored on the unpolarized twins if the dataset has them. Any other model is scored on the
    recorded views.
    """
    require(model != SGBM or str(device or "cpu") == "cpu", f"{SGBM} runs on the CPU, not on the device {device}")
    light, trial_name = dataset.lights[0], None
    if model == SGBM:
        rows = score_sgbm(dataset)
    else:
        checkpoint_path, trial_name = resolve_model(model)
        loaded_model = open_model(checkpoint_path, device)
        card = loaded_model.card
        require(
            not card.rig.is_dual or dataset.rig.kind != ASYMMETRIC,
            f"{model} needs a dual rig's four views, and the rig of {dataset.source} is asymmetric",
        )
        light = card.light if card.injection and card.light in dataset.lights else light
        with torch.inference_mode():
            rows = score_model(
                loaded_model,
                (entry.read() for entry in dataset.entries),
                light,
                predict_scene=partial(_predict_scene, loaded_model),
            )
    description = {"model": str(model), "trial": trial_name, "light": light, "scenes": len(rows)}
    return description | summarize_scores(rows), rows
