import numpy as np
from pytest import approx

from raystereo.data.layouts import open_dataset
from raystereo.data.reader import views
from raystereo.data.reader.images import write_image
from raystereo.data.reader.twin import synthesize_unpolarized_views
from raystereo.scene import UNPOLARIZED


def test_twin_is_cue_free_mean_with_single_image_noise():
    rng = np.random.default_rng(0)
    mean = np.broadcast_to(np.linspace(0.1, 0.9, 200, dtype=np.float32)[:, None], (200, 200, 1))
    cue = np.zeros_like(mean)
    cue[50:150, 50:150] = 0.05

    def add_shot_noise(intensity):
        return (intensity + 0.02 * np.sqrt(intensity) * rng.standard_normal(intensity.shape)).astype(np.float32)

    twin = synthesize_unpolarized_views(*(add_shot_noise(mean + sign * cue) for sign in (1, -1, -1, 1)), seed=1)
    noise = (twin.left - mean) / np.sqrt(mean)
    for region in (noise[:, 15:50], noise[:, 150:185], noise[50:150, 50:150]):
        assert (region.mean(), region.std()) == approx((0, 0.02), abs=0.001)
    assert abs(np.corrcoef((twin.left - mean).ravel(), (twin.left_cross - mean).ravel())[0, 1]) < 0.05


def test_twin_noise_is_independent_of_linearization_rounding(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for role in ("left_parallel", "right_cross", "left_cross", "right_parallel", "glass_mask"):
        write_image(tmp_path / f"a_{role}.png", rng.integers(0, 256, (32, 64), np.uint8))
    write_image(tmp_path / "a_disparity.pfm", np.ones((32, 64), np.float32))
    (entry,) = open_dataset(tmp_path).entries
    expected, original_to_linear = entry.read().views[UNPOLARIZED], views.to_linear
    monkeypatch.setattr(views, "to_linear", lambda *args: np.nextafter(original_to_linear(*args), np.float32(2)))
    perturbed = entry.read().views[UNPOLARIZED]
    assert 0 < np.abs(perturbed.left - expected.left).max() < 1e-4
