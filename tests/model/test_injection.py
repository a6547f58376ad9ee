"""Tests that every injection mode must pass, on both rig kinds."""

import pytest
import torch

from raystereo.model.injection import Aligned, LogRatio
from raystereo.model.pair import Pair
from raystereo.model.settings import INJECTIONS
from raystereo.training.losses import compute_stereo_loss
from tests.support.models import build_small_model

MODES = pytest.mark.parametrize("mode", INJECTIONS)
VIEW_COUNTS = pytest.mark.parametrize("view_count", [2, 4])


def build_random_pair(view_count=2, batch_size=2, size=(37, 70)):
    generator = torch.Generator().manual_seed(0)
    return Pair(*torch.rand(view_count, batch_size, 3, *size, generator=generator))


@MODES
@VIEW_COUNTS
def test_injection_mode_matches_stage1_at_initialization(mode, view_count):
    stage1, stage2 = build_small_model(weight_noise=0.05), build_small_model(mode, width=70)
    stage2.net.load_state_dict(stage2.net.state_dict() | stage1.net.state_dict())
    pair = build_random_pair(view_count)
    assert torch.equal(stage2.compute_outputs(pair, 24, is_training_width=True)[0], stage1.compute_outputs(pair, 24)[0])


@MODES
def test_injection_modes_share_initial_weights_of_common_layers(mode):
    weights = build_small_model(mode).net.state_dict()
    assert all(
        torch.equal(weights[name], weight) for name, weight in build_small_model("implicit").net.state_dict().items()
    )


@MODES
@VIEW_COUNTS
def test_every_parameter_receives_gradient(mode, view_count):
    net = build_small_model(mode, weight_noise=0.05).net
    labels = torch.rand(2, 1, 37, 70)
    compute_stereo_loss(net(build_random_pair(view_count), 24), 20 * labels, labels.round()).backward()
    assert [name for name, weight in net.named_parameters() if weight.grad is None or not weight.grad.any()] == []


@MODES
def test_output_is_independent_of_batch_and_intensity_scale(mode):
    net, pair = build_small_model(mode, weight_noise=0.05).net, build_random_pair()
    batched, single = net(pair, 24), net(pair.map(lambda view: 1024 * view[:1]), 24)
    assert torch.allclose(batched.logits[:1], single.logits, atol=1e-3)
    assert (batched.surface.disparity[:1] - single.surface.disparity).abs().median() < 1e-3


@pytest.mark.parametrize("mode", [mode for mode in INJECTIONS if mode != "implicit"])
def test_injection_mode_uses_dual_rig_views(mode):
    net, pair = build_small_model(mode, weight_noise=0.05).net, build_random_pair(4)
    modified_pair = pair._replace(left_cross=pair.left_cross.flip(-1))
    assert not torch.allclose(net(pair, 24).surface.glass_logit, net(modified_pair, 24).surface.glass_logit)


def test_aligned_mode_removes_parallax_and_preserves_pol_diff():
    left = build_random_pair().left
    pair = Pair(left, 0.5 * left.roll(-6, dims=-1))
    parallel, cross = Aligned(8).get_analyzer_views(pair, torch.full((2, 1, 37, 70), 6.0))
    assert torch.allclose((parallel - cross)[..., 6:], 0.5 * left[..., 6:])
    assert not (parallel - cross)[..., :6].any()


def compute_log_ratio_cue(reflection, gain=1.0):
    """A textured wall at a disparity of 6 px, with `reflection` added to I∥ and I⊥ scaled by the camera's `gain`."""
    wall = 0.2 + build_random_pair(batch_size=1, size=(32, 96)).left
    pair = Pair(wall + reflection, gain * wall.roll(-6, dims=-1))
    return LogRatio(8).compute_cue(pair, torch.full((1, 1, 32, 96), 6.0))[0, ..., 6:]


@pytest.mark.parametrize("gain", [0.7, 1.05, 1.4])
def test_log_ratio_cue_is_independent_of_camera_gain(gain):
    reflection = 0.3 * (torch.arange(96) > 70)
    assert torch.allclose(compute_log_ratio_cue(reflection, gain), compute_log_ratio_cue(reflection), atol=1e-4)


def test_log_ratio_cue_marks_a_pane_and_not_the_wall():
    median_referenced = compute_log_ratio_cue(0.3 * (torch.arange(96) > 70), gain=1.4)[0]
    assert median_referenced[:, 32:].mean() > 0.5 and median_referenced[:, :27].abs().max() < 0.05


def test_log_ratio_cue_distinguishes_a_pane_that_fills_the_view_from_a_gain_mismatch():
    assert compute_log_ratio_cue(0.3)[3].mean() > 0.6
    assert compute_log_ratio_cue(0.0, gain=0.7)[3].abs().max() < 0.05
