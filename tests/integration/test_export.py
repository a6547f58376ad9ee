"""ONNX export."""

from unittest.mock import MagicMock, Mock

import cv2
import numpy as np
import onnxruntime
import pytest

import raystereo
from raystereo.errors import SettingsError, TrainingError
from raystereo.inference import export
from raystereo.scene import POLARIZED
from raystereo.simulator.scenes import render_glass_scene
from raystereo.simulator.settings import RigSettings

OUTPUT_NAMES = ["disparity", "see_through", "glass", "confidence"]


def is_pixelwise_close(actual, expected):
    """Allow a few outliers, because rounding can switch an ambiguous pixel from one surface to another."""
    difference = np.abs(actual - expected)
    return np.percentile(difference, 99) < 0.002 and np.mean(difference > 0.02) < 0.001


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    directory = tmp_path_factory.mktemp("onnx")
    assert raystereo.export("polarized", directory / "m.onnx") < 0.02
    assert [path.name for path in directory.iterdir() if not path.name.startswith(".")] == ["m.onnx"]
    return onnxruntime.InferenceSession(directory / "m.onnx")


def test_export_matches_pytorch_at_unseen_image_size(session):
    """The size is neither the traced size nor one that `export` validates."""
    width, height = 283, 190
    # The rows must be aligned, because `predict` realigns the views and the exported model does not.
    rig = RigSettings(size=f"{width}x{height}", row_offset_px=(0, 0), roll_deg=(0, 0))
    views = render_glass_scene(rig, "onnx", 0).views[POLARIZED]
    inputs = {name: getattr(views, name).transpose(2, 0, 1)[None] for name in ("left", "right")}
    outputs = session.run(OUTPUT_NAMES, inputs)

    # The exported model searches a fixed fraction of the width, whereas `predict` estimates the range by default.
    predictor = raystereo.load("polarized")
    max_disparity = int(0.6 * width)
    estimate = predictor.predict(views.left, views.right, max_disparity=max_disparity)
    for name, output in zip(OUTPUT_NAMES, outputs, strict=True):
        assert output.shape == (1, 1, height, width)
        actual, expected = output[0, 0], getattr(estimate, name)
        assert is_pixelwise_close(actual, expected), name

        # The scene and the tolerances must expose a one-pixel shift, a flip or a swap of outputs.
        shifted = [np.roll(actual, 1, axis) for axis in (0, 1)]
        flipped = [np.flip(actual, axis) for axis in (0, 1)]
        swapped = [other[0, 0] for other in outputs if other is not output]
        assert not any(is_pixelwise_close(corrupted, expected) for corrupted in shifted + flipped + swapped), name

    default_estimate = predictor.predict(views.left, views.right)
    assert np.median(np.abs(outputs[0][0, 0] - default_estimate.disparity)) < 0.1
    assert np.median(np.abs(outputs[2][0, 0] - default_estimate.glass)) < 0.02


def test_exported_model_matches_a_batch_with_disparities_of_half_the_width(session):
    texture = cv2.GaussianBlur(np.random.default_rng(0).random((96, 400, 3), np.float32), (0, 0), 1).transpose(2, 0, 1)
    disparities = (20, 132)
    inputs = {
        "left": np.stack([texture[..., :240] ** 4] * 2),
        "right": np.stack([texture[..., shift : shift + 240] ** 4 for shift in disparities]),
    }
    (see_through,) = session.run(["see_through"], inputs)
    assert np.median(see_through[..., 140:], axis=(1, 2, 3)) == pytest.approx(disparities, abs=0.5)


def test_exported_model_states_its_range_and_input_convention(session):
    metadata = session.get_modelmeta().custom_metadata_map
    assert metadata["max_disparity_fraction"] == "0.6" and "linear light" in metadata["inputs"]


@pytest.mark.parametrize(
    ("measure", "cause"),
    [(Mock(return_value=1.0), "differs from PyTorch"), (Mock(side_effect=KeyError("op")), "cannot be exported")],
)
def test_failed_export_raises_one_line_and_writes_nothing(tmp_path, monkeypatch, measure, cause):
    program = MagicMock(SerializeToString=lambda: b"model")
    monkeypatch.setattr(export, "trace_to_onnx", lambda module, views: program)
    monkeypatch.setattr(export, "_measure_onnx_difference", measure)
    with pytest.raises(TrainingError, match=rf"^.*{cause}.*$"):
        raystereo.export("stereo", tmp_path / "m.onnx")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("fraction", [0, 64, float("nan")])
def test_export_rejects_a_range_that_is_no_fraction(tmp_path, fraction):
    with pytest.raises(SettingsError, match=r"from 0\.01 to 1"):
        raystereo.export("stereo", tmp_path / "m.onnx", fraction)
