import pytest
import torch
from pytest import approx

from raystereo.model.pair import Pair
from raystereo.training.losses import compute_stereo_loss
from tests.support.models import build_small_model


@pytest.fixture
def batch():
    torch.manual_seed(0)
    return Pair(*torch.rand(2, 4, 3, 33, 50)), 20 * torch.rand(4, 1, 33, 50), torch.rand(4, 1, 33, 50).round()


@pytest.mark.parametrize("label", [float("nan"), float("inf"), 500.0])
def test_gradients_are_finite_for_missing_and_out_of_range_labels(batch, label):
    pair, disparity, glass = batch
    net = build_small_model("aligned", weight_noise=0.05).net
    loss = compute_stereo_loss(net(pair, 16), torch.full_like(disparity, label), torch.full_like(glass, float("nan")))
    loss.backward()
    assert (loss > 0) == (label == 500)
    assert all(weight.grad.isfinite().all() for weight in net.parameters())


def test_loss_rejects_labels_that_would_broadcast(batch):
    pair, disparity, glass = batch
    with pytest.raises(ValueError, match="broadcast"):
        compute_stereo_loss(build_small_model().net(pair, 16), disparity[:, 0], glass[:, 0])


def test_batch_loss_is_mean_of_shard_losses(batch):
    pair, disparity, glass = batch
    disparity[0], glass[1] = float("nan"), 0
    net = build_small_model("aligned", weight_noise=0.05).net

    def compute_loss(shard):
        return compute_stereo_loss(net(pair.map(lambda view: view[shard]), 16), disparity[shard], glass[shard]).item()

    assert compute_loss(slice(4)) == approx((compute_loss(slice(2)) + compute_loss(slice(2, 4))) / 2, rel=1e-4)


def test_see_through_disparity_has_no_gradient_on_glass(batch):
    pair, disparity, glass = batch
    output = build_small_model("aligned", weight_noise=0.05).net(pair, 16)
    (gradient,) = torch.autograd.grad(compute_stereo_loss(output, disparity, glass), output.see_through)
    assert not gradient[glass == 1].any() and gradient[glass == 0].all()
