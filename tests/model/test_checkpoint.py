import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from raystereo.errors import DataError
from raystereo.inference.model_loader import find_checkpoint
from raystereo.model import plugins
from raystereo.model.checkpoint import Checkpoint, load_checkpoint, load_model, load_stage1_weights, save_checkpoint
from raystereo.model.model import Model, ModelCard
from raystereo.model.settings import INJECTIONS, ModelSettings
from raystereo.scene import Rig
from raystereo.training.optimizer import Optimizer
from raystereo.training.settings import TrainingSettings
from tests.support.models import build_small_model

# Its attributes are named like both sides of the key-remap table.
PLUGIN_SOURCE = b"""
from torch import nn

from raystereo.extend import Injection


def build_network(settings):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in ("think", "update_block", "first", "conv1")})


class Mode(Injection):
    def __init__(self, width):
        super().__init__(width)
        self.think, self.update_block, self.first, self.conv1 = (nn.Linear(2, 2) for _ in range(4))
"""


@pytest.fixture
def build_plugin_model(monkeypatch):
    monkeypatch.setattr(plugins, "_IMPORTED", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    plugins.Plugin("colliding", {"colliding.py": PLUGIN_SOURCE}).import_module()

    def build_model(factory, injection):
        return Model(ModelCard(ModelSettings(width=8, factory=factory), injection, "polarized", Rig("asymmetric"), 64))

    return build_model


def build_checkpoint(model):
    return Checkpoint(model.card, {"model": model.net.state_dict()})


def assert_tensors_equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("injection", [None, *INJECTIONS])
def test_load_model_restores_card_and_weights(tmp_path, injection):
    model = build_small_model(injection, rig="dual", weight_noise=0.1)
    save_checkpoint(tmp_path / "model", build_checkpoint(model))
    loaded = load_model(tmp_path / "model")
    assert loaded.card == model.card
    assert_tensors_equal(loaded.net.state_dict(), model.net.state_dict())


@pytest.mark.parametrize("name", ["stereo", "polarized"])
def test_shipped_weights_keep_stored_names_and_values_when_saved_again(tmp_path, name):
    save_checkpoint(tmp_path / "model", build_checkpoint(load_model(find_checkpoint(name))))
    assert_tensors_equal(load_file(tmp_path / "model"), load_file(find_checkpoint(name)))


@pytest.mark.parametrize(
    ("factory", "plugin_modules", "remapped_name"),
    [
        (None, ["injection"], "matcher.upsampler.corrections.0.think.first.bias"),
        ("colliding:build_network", ["injection", "matcher"], "judge.1.first.bias"),
    ],
)
def test_key_remap_skips_plugin_tensors(tmp_path, build_plugin_model, factory, plugin_modules, remapped_name):
    model = build_plugin_model(factory, "colliding:Mode")
    weights = model.net.state_dict()
    optimizer_state = {
        name: torch.randn_like(tensor) for name, tensor in Optimizer(model.net, TrainingSettings()).state.items()
    }
    groups = {"model": weights, "best": weights, "optimizer": optimizer_state}
    save_checkpoint(tmp_path / "model", Checkpoint(model.card, groups))

    stored = load_file(tmp_path / "model")
    plugin_names = [name for name in weights if name.partition(".")[0] in plugin_modules]
    assert len(plugin_names) == 8 * len(plugin_modules)
    for prefix in ("model/", "best/", "optimizer/momentum.", "optimizer/squares."):
        assert {prefix + name for name in (*plugin_names, remapped_name)} <= stored.keys()
    assert all(torch.equal(stored[f"model/{name}"], weights[name]) for name in plugin_names)
    for group, tensors in load_checkpoint(tmp_path / "model").tensors.items():
        assert_tensors_equal(tensors, groups[group])
    assert_tensors_equal(load_model(tmp_path / "model").net.state_dict(), weights)


def test_load_model_reports_missing_unexpected_and_misshaped_tensors(tmp_path):
    checkpoint = build_checkpoint(build_small_model())
    del checkpoint.tensors["model"]["matcher.descriptor.weight"]
    checkpoint.tensors["model"] |= {"matcher.extra": torch.ones(1), "matcher.descriptor.bias": torch.ones(3)}
    save_checkpoint(tmp_path / "model", checkpoint)
    with pytest.raises(DataError) as raised:
        load_model(tmp_path / "model")
    (message,) = str(raised.value).splitlines()
    assert str(tmp_path / "model") in message
    assert "missing: model/matcher.describe.weight; unexpected: model/matcher.extra;" in message
    assert "wrong shape: model/matcher.describe.bias is [3], expected [32]" in message


def test_load_model_rejects_checkpoint_without_tensors(tmp_path):
    save_checkpoint(tmp_path / "model", Checkpoint(build_small_model().card, {}))
    with pytest.raises(DataError, match=r"missing: model/\S+, \S+, \S+ and \d+ more\)"):
        load_model(tmp_path / "model")


@pytest.mark.parametrize("factory", [None, "colliding:build_network"])
def test_load_stage1_weights_replaces_all_but_refiner_and_injection(tmp_path, build_plugin_model, factory):
    stage1, stage2 = build_plugin_model(factory, None), build_plugin_model(factory, "aligned")
    initial_weights = {name: tensor.clone() for name, tensor in stage2.net.state_dict().items()}
    load_stage1_weights(stage2, build_checkpoint(stage1), tmp_path / "stage1")
    assert_tensors_equal(stage2.net.state_dict(), initial_weights | stage1.net.state_dict())


@pytest.mark.parametrize(
    ("factory", "name", "stored_name"),
    [
        (None, "matcher.descriptor.weight", "matcher.describe.weight"),
        ("colliding:build_network", "auxiliary_head.0.weight", "judge.0.weight"),
    ],
)
def test_load_stage1_weights_rejects_missing_tensor(tmp_path, build_plugin_model, factory, name, stored_name):
    checkpoint = build_checkpoint(build_plugin_model(factory, None))
    del checkpoint.tensors["model"][name]
    with pytest.raises(DataError, match=f"stage1 do not match .*missing: model/{stored_name}"):
        load_stage1_weights(build_plugin_model(factory, "aligned"), checkpoint, tmp_path / "stage1")


def test_load_stage1_weights_rejects_stage2_checkpoint(tmp_path):
    with pytest.raises(DataError, match="unexpected: model/refiner"):
        load_stage1_weights(build_small_model("aligned"), build_checkpoint(build_small_model("aligned")), tmp_path)


def test_load_model_rejects_foreign_files_without_unpickling(tmp_path):
    class CreatesFileWhenUnpickled:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    torch.save(CreatesFileWhenUnpickled(), tmp_path / "pickled")
    save_file({"weight": torch.ones(1)}, tmp_path / "foreign")
    save_file({}, tmp_path / "newer", {"raystereo": '{"version": 99}'})
    for name, message in (("pickled", "not a raystereo"), ("foreign", "not a raystereo"), ("newer", "version 99")):
        with pytest.raises(DataError, match=message):
            load_model(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()
