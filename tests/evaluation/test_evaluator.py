from unittest.mock import patch

import cv2
import numpy as np
import pytest
from pytest import approx

from raystereo.evaluation.evaluator import score_model, summarize_scores
from raystereo.evaluation.examples import decode_images, render_example, select_example_indices
from raystereo.evaluation.metrics import SCORES
from raystereo.inference.model_loader import open_model
from raystereo.model import hardware
from raystereo.scene import POLARIZED, UNPOLARIZED, Scene, Views
from raystereo.simulator.scenes import render_glass_scene
from raystereo.simulator.settings import RigSettings


@pytest.fixture(scope="module")
def mixed_size_scenes():
    sizes = ["96x64", "96x64", "70x45", "96x64", "70x45", "96x64"]
    return [render_glass_scene(RigSettings(size=size), 1, index) for index, size in enumerate(sizes)]


def test_scores_do_not_depend_on_batch_size_and_are_repeatable(mixed_size_scenes, monkeypatch):
    monkeypatch.setattr(hardware, "has_fast_bfloat16", lambda device: False)
    model = open_model("polarized")
    unbatched, batched, repeated = (
        score_model(model, mixed_size_scenes, POLARIZED, batch_pixels=pixels) for pixels in (1, 10**6, 10**6)
    )
    assert batched == repeated and summarize_scores(batched)["reliance"] is not None
    for actual, expected in zip(batched, unbatched, strict=True):
        assert actual["scene"] == expected["scene"] and actual["slices"] == approx(expected["slices"], abs=1e-3)
        for column in SCORES:
            assert actual[column] == expected[column] or actual[column] == approx(expected[column], rel=2e-3, abs=1e-3)


def test_batches_hold_scenes_of_one_size_within_the_pixel_limit(mixed_size_scenes):
    model = open_model("polarized")
    with patch.object(model, "predict_batch", wraps=model.predict_batch) as predict_batch:
        score_model(model, mixed_size_scenes, POLARIZED, detailed=False, batch_pixels=3 * 96 * 64)
    widths = [[views.left.shape[1] for views in call.args[0]] for call in predict_batch.call_args_list]
    assert widths == [[96, 96], [70], [96, 96], [70]]


def test_typical_example_has_median_glass_fraction_and_worst_has_highest_error():
    scores = [(0.0, 1), (0.5, 2), (0.0, 9), (0.1, 4), (0.2, 0)]
    rows = [{"glass_fraction": fraction, "all_epe": error} for fraction, error in scores]
    assert select_example_indices(rows) == {"typical": 4, "worst": 2}
    assert select_example_indices([row | {"glass_fraction": None} for row in rows])["typical"] == 2


def test_example_images_of_large_scene_are_downscaled():
    view, disparity = np.ones((1280, 640, 1), np.float32), np.ones((1280, 640), np.float32)
    example = render_example(Scene("a", {UNPOLARIZED: Views(view, view)}, disparity), disparity, {"all_epe": 0})
    images = [cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR) for png in decode_images(example).values()]
    assert [image.shape for image in images] == [(320, 160, 3)] * 5
