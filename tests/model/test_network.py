import inspect
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx

import raystereo
from raystereo.model import hardware
from raystereo.model.matching import Peak, build_cost_volume, correlate_rows, regress_top2_disparities
from raystereo.model.network import StereoNet, count_levels
from raystereo.model.pair import Pair
from raystereo.model.planes import PlaneFit
from raystereo.model.resampling import apply_box_filter, downsample_mean, warp
from raystereo.model.settings import INJECTIONS
from raystereo.simulator.scenes import render_opaque_scene
from raystereo.training.losses import compute_stereo_loss
from tests.support.models import build_small_model


def test_forward_accepts_no_labels():
    assert list(inspect.signature(StereoNet.forward).parameters) == [
        "self",
        "pair",
        "max_disparity",
        "predict_glass",
        "level_count",
        "match",
        "mirror",
    ]
    assert Pair._fields == ("left", "right", "left_cross", "right_parallel")


def test_deterministic_operations_give_the_default_loss_and_gradients():
    network, generator = build_small_model("aligned", weight_noise=0.02).net, torch.Generator().manual_seed(0)
    pair, parameters = Pair(*torch.rand(2, 2, 3, 64, 96, generator=generator)), list(network.parameters())
    disparity, glass = torch.rand(2, 2, 1, 64, 96, generator=generator)

    def compute_loss_and_gradient():
        loss = compute_stereo_loss(network(pair, 32), 20 * disparity, glass.round())
        return loss.item(), torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters)])

    expected_loss, expected_gradient = compute_loss_and_gradient()
    with hardware.use_deterministic_algorithms():
        loss, gradient = compute_loss_and_gradient()
    assert loss == approx(expected_loss, rel=1e-5)
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


@pytest.mark.parametrize("injection", INJECTIONS)
def test_deterministic_backward_pass_scatters_nothing(injection):
    network, labels = build_small_model(injection).net, torch.ones(1, 1, 32, 64)
    with hardware.use_deterministic_algorithms():
        loss = compute_stereo_loss(network(Pair(*torch.rand(2, 1, 3, 32, 64)), 16), labels, labels)
        with torch.profiler.profile() as profile:
            loss.backward()
    names = " ".join(event.key for event in profile.key_averages())
    assert "convolution_backward" in names and not re.findall("index_put|index_add|scatter|upsample|replication", names)


def test_mean_filters_match_average_pooling():
    maps = torch.rand(2, 3, 6, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(downsample_mean(maps), F.avg_pool2d(maps, 2))
    torch.testing.assert_close(apply_box_filter(maps), F.avg_pool2d(F.pad(maps, (1, 1, 1, 1), "replicate"), 3, 1))


def test_image_slightly_below_the_training_width_is_matched_once_at_that_width():
    model, widths = raystereo.load("polarized", device="cpu").model, []
    model.net.refiner.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[2].shape[-1]))
    model.net.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].left.shape[-1]))
    scene = render_opaque_scene("160x120", 0, 0)
    disparity = model.predict(scene.views["unpolarized"]).disparity
    assert widths == [96, 192, 96, 192]  # the range estimate, two cascade levels and the refiner
    assert np.nanmedian(np.abs(disparity - scene.disparity)) < 0.3


def test_normalize_brightness_preserves_ratio_of_views():
    left = torch.rand(2, 3, 8, 8) + 0.1
    pair = Pair(left, left / 3).normalize_brightness()
    assert torch.allclose(pair.left, 3 * pair.right)


@pytest.mark.parametrize("candidate_count", [1, 4, 12])
def test_correlate_rows_matches_reference_loop(candidate_count):
    left, right = torch.randn(2, 3, 7, 5)
    expected = torch.zeros(3, 7, candidate_count)
    for x in range(7):
        for d in range(min(x + 1, candidate_count)):
            expected[:, x, d] = (left[:, x] * right[:, x - d]).sum(-1)
    assert torch.allclose(correlate_rows(left, right, candidate_count), expected, atol=1e-5)


def test_cost_volume_of_several_blocks_matches_rows_computed_separately():
    descriptors = torch.randn(2, 16, 30, 64)
    expected = torch.cat([build_cost_volume(row, 12) for row in descriptors.split(1, dim=2)], dim=3)
    assert torch.allclose(build_cost_volume(descriptors, 12), expected, atol=1e-6)


def test_regress_top2_disparities_separates_peaks():
    probabilities = torch.full((1, 80, 1, 1), 1e-9)
    probabilities[0, [2, 70, 71], 0, 0] = torch.tensor([0.3, 0.525, 0.175])
    best_peak, second_peak = regress_top2_disparities(probabilities.log())
    assert [float(value) for value in (*best_peak, *second_peak)] == approx([4 * 70.25, 0.7, 8, 0.3], abs=1e-3)


def test_warp_has_subpixel_accuracy_at_large_columns():
    ramp = torch.arange(3000.0).expand(1, 2, 3, 3000)
    with torch.autocast("cpu", torch.bfloat16):
        warped, valid = warp(ramp, torch.full((1, 1, 3, 3000), 300.25))
    assert torch.equal(warped[..., 301:], ramp[..., 301:] - 300.25)
    assert valid[0, 0, 0].sum() == 3000 - 301


def test_disparities_stay_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        output = build_small_model("aligned", weight_noise=0.05).net(Pair(*torch.rand(2, 1, 3, 32, 64)), 300)
    for disparity in (*output.intermediate_disparities, output.see_through, output.surface.disparity):
        assert disparity.dtype == torch.float32
        assert not torch.equal(disparity, disparity.bfloat16().float())


@pytest.mark.parametrize(
    ("capabilities", "has_bfloat16"),
    [({"avx2": True}, False), ({"avx512_bf16": True}, True), ({"amx_bf16": True}, True)],
)
def test_mixed_precision_depends_on_cpu_capabilities(monkeypatch, capabilities, has_bfloat16):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    with hardware.use_mixed_precision(torch.device("cpu")):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == (torch.bfloat16 if has_bfloat16 else torch.float32)


def test_plane_fit_recovers_plane_at_large_disparity():
    """The disparity of glass can differ from its background by hundreds of pixels, so the fit must be unbounded."""
    torch.manual_seed(0)
    rows, columns = torch.meshgrid(torch.arange(24.0), torch.arange(40.0), indexing="ij")
    plane = (400 + 3 * columns - 2 * rows)[None, None]
    fitted = PlaneFit(4, 4, stride=4)(torch.randn(1, 4, 12, 20) / 4, torch.randn(1, 4, 24, 40) / 4, plane)
    assert (fitted - plane)[..., 1:-1, 1:-1].abs().max() < 0.5  # of a range of 160; the ridge term biases the slopes


@pytest.mark.parametrize("size", [(32, 32), (32, 64), (64, 32), (64, 96)])
def test_gradients_of_small_images_ignore_uninitialized_memory(size):
    net, pair = build_small_model("aligned", weight_noise=0.03).net, Pair(*torch.rand(2, 2, 3, *size))

    def compute_gradients():
        for length in (10**3, 10**4, 10**5, 10**6):
            torch.full((length,), float("nan"))
        with hardware.use_mixed_precision(torch.device("cpu")):
            logits = net(pair, 8).logits
        return torch.autograd.grad(logits.square().mean(), list(net.matcher.aggregator.parameters()))

    expected = compute_gradients()
    assert all(torch.equal(a, b) for _ in range(4) for a, b in zip(expected, compute_gradients(), strict=True))


@pytest.mark.parametrize(("width", "expected"), [(32, 1), (127, 1), (128, 2), (384, 3), (640, 4), (1536, 5)])
def test_count_levels_respects_min_level_width(width, expected):
    assert count_levels(width) == expected


def test_cascade_trains_every_parameter_on_views_of_odd_size():
    net = build_small_model("log_ratio", weight_noise=0.05, cascade=True).net
    output, labels = net(Pair(*torch.rand(2, 1, 3, 37, 263)), 60), torch.rand(1, 1, 37, 263)
    assert output.coarse.coarse.see_through.shape == (1, 1, 16, 80) and output.coarse.coarse.coarse is None
    compute_stereo_loss(output, 40 * labels, labels.round()).backward()
    assert [name for name, weight in net.named_parameters() if weight.grad is None or not weight.grad.any()] == []


def test_cascade_prior_raises_the_cost_volume_at_the_coarse_disparity():
    encoder = build_small_model(cascade=True).net.matcher.prior_encoder
    volume, guide = torch.zeros(1, 8, 12, 4, 4), torch.zeros(1, 16, 4, 4)
    disparity, confidence = torch.full((1, 1, 8, 8), 20.0), torch.ones(1, 1, 8, 8)
    assert (encoder(volume, guide, Peak(disparity, confidence)).argmax(dim=2) == 5).all()
    assert not encoder(volume, guide, Peak(disparity, 0 * confidence)).any()
