"""The stored example images of one arm and of its control, with captions."""

from typing import Any

from raystereo.evaluation.examples import EXAMPLES_FILE, TYPICAL, WORST, decode_images
from raystereo.scene import POLARIZED, UNPOLARIZED
from raystereo.study.results import StudyResults
from raystereo.trial_key import Arm, TrialKey

_SCENE_CAPTIONS = {
    "left": "left view",
    "right": "right view",
    "pol_diff": "pol_diff, at the same pixel",
    "ground_truth": "ground truth",
}


def _read_examples(results: StudyResults, trial_key: TrialKey) -> dict[str, Any]:
    """Return the content of the trial's `EXAMPLES_FILE`, or {} if there is none, as in studies of release 0.3."""
    job_key = results.trials.runs.get(trial_key, {}).get("evaluation")
    return (results.store and job_key and results.store.read_optional_json(job_key, EXAMPLES_FILE)) or {}


def _build_prediction_tiles(name: str, images: dict[str, bytes]) -> dict[str, bytes]:
    return {name: images["prediction"], f"error of {name}": images["error"]}


def build_examples(results: StudyResults, arm: Arm) -> list[dict[str, Any]]:
    """Return the typical and then the worst test scene of the largest trial of `arm`, or [] if none are stored.

    `error` is the trial's all-pixel EPE on the scene, and `tiles` holds PNG images by caption. The control has tiles
    for the typical scene, and for the worst scene only if it also stored that scene.
    """
    trial_key = results.trials.get_largest_trial(arm)
    stored_examples = _read_examples(results, trial_key)
    if not stored_examples:
        return []
    control_examples = _read_examples(results, trial_key._replace(light=UNPOLARIZED)) if arm.light == POLARIZED else {}
    control_by_scene = {example["scene"]: example for example in control_examples.values()}
    examples = []
    for kind in (TYPICAL, WORST):
        example = stored_examples[kind]
        images, scene_name = decode_images(example), example["scene"]
        tiles = {caption: images[name] for name, caption in _SCENE_CAPTIONS.items() if name in images}
        tiles |= _build_prediction_tiles(arm.injection, images)
        if scene_name in control_by_scene:
            tiles |= _build_prediction_tiles("control", decode_images(control_by_scene[scene_name]))
        description = {"title": kind.title(), "scene": scene_name, "trial": trial_key.name}
        examples.append(description | {"error": example["all_epe"], "tiles": tiles})
    return examples
