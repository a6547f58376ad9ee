"""The job that copies `stage1.checkpoint` or `stage2.checkpoint` into the store, in place of training Stage 1."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from raystereo.errors import DataError, require
from raystereo.model.checkpoint import (
    STAGE2_PREFIXES,
    Checkpoint,
    is_checkpoint,
    load_checkpoint,
    load_weights,
    save_checkpoint,
)
from raystereo.model.model import Model, ModelCard
from raystereo.model.plugins import Plugin, is_plugin_name
from raystereo.model.settings import ModelSettings
from raystereo.model.state_dict import load_state_dict, read_state_dict
from raystereo.scene import UNPOLARIZED, UNPOLARIZED_RIG, Rig
from raystereo.simulator.settings import parse_size
from raystereo.storage.checksums import hash_file
from raystereo.storage.files import hash_json
from raystereo.storage.paths import StoragePath, open_local_copy
from raystereo.study.job_spec import build_import_spec, get_plugin_hashes
from raystereo.study.model_resolver import find_checkpoint
from raystereo.study.origin import Origin
from raystereo.study.settings import Variant
from raystereo.study.store import EVALUATIONS_DIRECTORY, MODEL_FILE, Store
from raystereo.training.loop import WorkerContext
from raystereo.training.settings import TrainingSettings

PluginImporter = Callable[[ModelSettings, str | None], tuple[Plugin, ...]]  # for a network and an injection mode


@dataclass(frozen=True)
class ImportJob:
    """Stores the weights in `path` as the model that `card` describes. It stands in for a Stage 1 `TrainingJob`."""

    path: StoragePath
    content_hash: str
    card: ModelCard
    seed: int  # initializes the layers that a foreign state dict lacks
    plugins: tuple[Plugin, ...]
    origin: Origin
    training: TrainingSettings = field(default_factory=lambda: TrainingSettings(steps=0))

    name, trial_key, pixels_per_step = "stage1", None, 0

    @cached_property
    def key(self) -> str:
        return f"stage1/{hash_json(build_import_spec(self))}"

    def load_model(self, local_path: Path) -> Model:
        """Build the model from `local_path`, a copy of `path`. Raise DataError if the weights do not fit."""
        for plugin in self.plugins:
            plugin.import_module()
        model = Model.from_seed(self.card, self.seed)
        if not is_checkpoint(local_path):
            load_state_dict(model.net.matcher, read_state_dict(local_path), local_path.name)
            return model
        checkpoint = load_checkpoint(local_path)
        if self.card.injection is None:
            weights = checkpoint.tensors.get("model", {})
            checkpoint.tensors["model"] = {
                name: tensor for name, tensor in weights.items() if not name.startswith(STAGE2_PREFIXES)
            }
        load_weights(model, checkpoint, self.path)
        return model

    def run(self, store: Store, worker: WorkerContext | None = None) -> None:
        with open_local_copy(self.path) as local_path:
            model = self.load_model(local_path)
            if hash_file(local_path) != self.content_hash:
                raise DataError(f"{self.path} changed after the study was planned; run it again")
        for plugin in self.plugins:
            plugin.write_to(store.root / "code" / plugin.source_hash)
        lineage_entry = {
            "stage": 2 if self.origin.finetunes else 1,
            "address": self.key,
            "steps": 0,
            "imported_from": self.path.name,
            "sha256": self.content_hash,
            "may_have_seen_glass": self.origin.may_have_seen_glass,
        }
        card = replace(self.card, lineage=[*self.card.lineage, lineage_entry])
        store.invalidate_jobs(f"{self.key}/{EVALUATIONS_DIRECTORY}")
        save_checkpoint(store.get_path(self.key, MODEL_FILE), Checkpoint(card, {"model": model.net.state_dict()}))
        manifest = {
            "made_from": build_import_spec(self),
            "summary": {"steps": 0, "train_seconds": 0.0},
            "losses": [],
            "validations": [],
            "ran_on": {"device": "cpu", "workers": 1, "torch": torch.__version__},
        }
        store.write_manifest(self.key, [MODEL_FILE], manifest)


def _describe_origin(source: str, stored_card: ModelCard | None, finetunes: bool) -> Origin:
    if finetunes:
        return Origin(False, True, source, True, f"The trials fine-tune {source}, which was not trained here.")
    lineage = stored_card.lineage if stored_card else []
    may_have_seen_glass = not lineage or any(
        entry.get("stage") != 1 or entry.get("may_have_seen_glass") for entry in lineage
    )
    history = (
        "It may have seen glass, so the `curriculum` path does not test the curriculum."
        if may_have_seen_glass
        else "By its lineage, it has seen no labelled glass."
    )
    return Origin(False, may_have_seen_glass, source, False, f"Stage 1 was not trained here: it is {source}. {history}")


def _require_named_plugins(setting: str, card: ModelCard, variant: Variant) -> None:
    """A checkpoint must not cause an import, so the settings have to name its plugins too."""
    factory = variant.settings.model.factory
    require(
        card.settings.factory == factory,
        f"{setting} has the network {card.settings.factory}. If you trust that code, set "
        f"model.factory={card.settings.factory}"
        if card.settings.factory
        else f"{setting} has the built-in network, but model.factory is {factory}; set model.factory=null",
    )
    require(
        not is_plugin_name(card.injection or "") or any(key.injection == card.injection for key in variant.trial_keys),
        f"{setting} has the injection mode {card.injection}. If you trust that code, set "
        f"space.injection={card.injection}",
    )


def _build_card(setting: str, stored_card: ModelCard | None, variant: Variant) -> ModelCard:
    """Return the card of the imported model. `stored_card` is None for a file that raystereo did not write."""
    settings = variant.settings
    if settings.stage2.checkpoint:
        if not (stored_card and stored_card.injection):
            raise DataError(f"{setting} is not a Stage 2 model of raystereo. To start from it, set stage1.checkpoint")
        card = stored_card
    elif stored_card:
        card = replace(stored_card, injection=None, light=UNPOLARIZED, rig=Rig(UNPOLARIZED_RIG))
    else:
        if not settings.model.factory:
            raise DataError(
                f"{setting} is not a raystereo checkpoint, or is truncated. "
                "The state dict of another network needs model.factory, which builds that network."
            )
        width, _ = parse_size("stage1.crop", settings.stage1.crop)
        card = ModelCard(settings.model, None, UNPOLARIZED, Rig(UNPOLARIZED_RIG), width)
    _require_named_plugins(setting, card, variant)
    factory_args = card.settings.factory_args | settings.model.factory_args
    return replace(card, settings=replace(card.settings, factory_args=factory_args))


def build_import_job(variant: Variant, import_plugins: PluginImporter) -> tuple[ImportJob, list[str]]:
    """Validate the checkpoint of `variant`, and return its job and notes for the user."""
    stage1, stage2 = variant.settings.stage1, variant.settings.stage2
    source = stage2.checkpoint or stage1.checkpoint
    assert source
    config_key = "stage2.checkpoint" if stage2.checkpoint else "stage1.checkpoint"
    try:
        path = find_checkpoint(source)
    except DataError as error:
        raise DataError(f"{config_key}: {error}") from error
    with open_local_copy(path) as local_path:
        stored_card = load_checkpoint(local_path).card if is_checkpoint(local_path) else None
        card = _build_card(f"{config_key} ({source})", stored_card, variant)
        plugins = import_plugins(card.settings, card.injection)
        plugin_hashes = get_plugin_hashes(plugins)
        notes = [
            f"{config_key} was trained with another version of '{module}'; this study uses its present source."
            for module, source_hash in plugin_hashes.items()
            if card.plugins.get(module, source_hash) != source_hash
        ]
        origin = _describe_origin(source, stored_card, finetunes=bool(stage2.checkpoint))
        seed = 0 if stored_card else stage1.seed
        job = ImportJob(path, hash_file(local_path), replace(card, plugins=plugin_hashes), seed, plugins, origin)
        job.load_model(local_path)
    return job, notes
