from copy import deepcopy
from itertools import chain

import pytest
import torch
from torch import nn

from raystereo.training.muon import Orthogonalizer
from raystereo.training.optimizer import Optimizer
from raystereo.training.settings import TrainingSettings


def build_module():
    torch.manual_seed(0)
    return nn.ModuleDict({"matcher": nn.Conv2d(8, 16, 3), "head": nn.Conv2d(16, 8, 1)})


def set_gradients(module, seed, scale=0.01):
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        parameter.grad = scale * torch.randn(parameter.shape, generator=generator)


@pytest.mark.parametrize("gradient_scale", [0.01, 10])
def test_adamw_matches_pytorch_with_clipping(gradient_scale):
    actual, expected = build_module(), build_module()
    optimizer = Optimizer(actual, TrainingSettings(optimizer="adamw", weight_decay=0.1), matcher_rate=0.5)
    groups = [
        {"params": [parameter], "lr": 0.005 if "matcher" in name else 0.01, "weight_decay": 0.1 * ("weight" in name)}
        for name, parameter in expected.named_parameters()
    ]
    reference = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step in range(1, 6):
        set_gradients(actual, step, gradient_scale)
        set_gradients(expected, step, gradient_scale)
        grad_norm = optimizer.step(torch.tensor(0.01), torch.tensor(float(step)))
        torch.testing.assert_close(grad_norm, nn.utils.clip_grad_norm_(expected.parameters(), 5.0))
        reference.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


def test_muon_update_approximates_polar_factor_of_gradient():
    module = build_module()
    initial = deepcopy(module)
    set_gradients(module, 0)
    left, _, right = torch.linalg.svd(module.matcher.weight.grad.flatten(1), full_matrices=False)
    Optimizer(module, TrainingSettings(weight_decay=0)).step(torch.tensor(1.0), torch.tensor(1.0))
    update = (initial.matcher.weight - module.matcher.weight).flatten(1)
    assert torch.cosine_similarity(update.flatten(), (left @ right).flatten(), dim=0) > 0.97
    assert update.square().mean().sqrt().item() == pytest.approx(0.2, rel=0.3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_orthogonalizer_with_padding_matches_unbatched_result(dtype, tolerance):
    shapes, device = [(2, 16, 144), (1, 13, 48), (3, 64, 32), (2, 32, 288), (1, 24, 24)], torch.device("cpu")
    orthogonalizer = Orthogonalizer(shapes, device, use_padding=True, dtype=dtype)
    generator = torch.Generator().manual_seed(0)
    for _ in range(2):  # the padding must still be zero in the second step
        momenta = [1e-3 * torch.randn(shape, generator=generator) for shape in shapes]
        directions = [momentum.clone() for momentum in momenta]
        orthogonalizer.transform_groups([direction.view(-1) for direction in directions])
        for actual, expected in zip(chain(*directions), chain(*momenta), strict=True):
            Orthogonalizer([(1, *expected.shape)], device, False, torch.float32).transform_groups([expected.view(-1)])
            assert (actual - expected).norm() < tolerance * expected.norm()
