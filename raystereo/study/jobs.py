"""The jobs of a study: dataset checks, scene shards, and the training and evaluation of each model.

A job's fields are all the inputs that its result depends on. They are hashed into its job key, which is also its
output directory in the store.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from raystereo.data import shards
from raystereo.data.dataset import Dataset
from raystereo.data.sampler import BatchSampler
from raystereo.data.sources import Block
from raystereo.data_check import REVISION
from raystereo.errors import TrainingError, format_error
from raystereo.evaluation.evaluator import score_model, summarize_scores, summarize_slices, summarize_test_set
from raystereo.evaluation.examples import EXAMPLES_FILE, render_example, select_example_indices
from raystereo.evaluation.metrics import SCORES, Row
from raystereo.model.checkpoint import (
    Checkpoint,
    load_checkpoint,
    load_model,
    load_stage1_weights,
    load_weights,
    save_checkpoint,
)
from raystereo.model.model import DEFAULT_SEARCH_FRACTION, Model, ModelCard
from raystereo.model.plugins import Plugin
from raystereo.model.settings import ModelSettings
from raystereo.scene import UNPOLARIZED, Rig, Scene
from raystereo.simulator.settings import parse_size
from raystereo.storage.files import hash_json, write_json
from raystereo.study.job_spec import build_evaluation_spec, build_training_spec, get_plugin_hashes
from raystereo.study.matcher_cache import MatcherCache
from raystereo.study.pretrained import ImportJob
from raystereo.study.scene_subset import SHARD_FILE, SceneSubset
from raystereo.study.store import EVALUATIONS_DIRECTORY, MODEL_FILE, Store
from raystereo.training.loop import TrainingTask, TrainState, WorkerContext, fit
from raystereo.training.settings import ALL_EPE, TrainingSettings
from raystereo.trial_key import TrialKey

SCORES_FILE = "scores.json"
_RESUME_FILE = "resume.safetensors"
_MAX_NAME_LENGTH = 120


@dataclass(frozen=True)
class ShardJob:
    """Renders or converts one block of scenes and writes it as a shard."""

    block: Block

    @cached_property
    def key(self) -> str:
        return f"scenes/{hash_json([shards.FORMAT_VERSION, self.block.build_spec()])}"

    def run(self, store: Store) -> None:
        shards.write_shard(store.get_path(self.key, SHARD_FILE), self.block.iterate_scenes())
        store.write_manifest(self.key, [SHARD_FILE], {"made_from": self.block.build_spec()})


@dataclass(frozen=True)
class TrainingJob:
    """Trains one model. For Stage 1, `trial_key`, `initial_model_key` and `glass` are None.

    Every field must be hashed by `job_spec.build_training_spec`.
    """

    model: ModelSettings
    training: TrainingSettings
    rig: Rig
    seed: int
    validation: SceneSubset
    opaque: SceneSubset | None
    opaque_fraction: float = 1.0
    trial_key: TrialKey | None = None
    initial_model_key: str | None = None  # job key of the model that provides the initial weights
    glass: SceneSubset | None = None
    matcher_rate: float = 1.0
    twin_steps: int = 0
    validate_by: str = ALL_EPE
    validate_initial: bool = False
    plugins: tuple[Plugin, ...] = ()

    @property
    def name(self) -> str:
        """A name for display that is also valid as a directory name."""
        return re.sub(r"[^\w.,=+-]", ".", self.trial_key.name)[:_MAX_NAME_LENGTH] if self.trial_key else "stage1"

    @property
    def pixels_per_step(self) -> int:
        return self.training.batch * math.prod(parse_size("crop", self.training.crop))

    @property
    def has_frozen_matcher(self) -> bool:
        """Whether the built-in matcher is frozen. A plugin network has no outputs that could be stored."""
        return self.matcher_rate == 0 and not self.model.factory

    @cached_property
    def key(self) -> str:
        """The variant is omitted, so that variants with equal inputs share the job."""
        name = self.trial_key._replace(variant="").name.replace(":", ".") if self.trial_key else None
        return (f"trials/{name}-" if name else "stage1/") + hash_json(build_training_spec(self))

    def run(self, store: Store, worker: WorkerContext) -> None:
        for plugin in self.plugins:
            plugin.import_module()
            plugin.write_to(store.root / "code" / plugin.source_hash)
        crop = parse_size("crop", self.training.crop)
        search_fraction = _estimate_search_fraction(self.glass.open(store) if self.glass else [])
        model = self._build_initial_model(store, worker.device, crop[0], search_fraction)
        glass, opaque, validation = self._open_scenes(store, model)
        sampler = BatchSampler(
            glass,
            opaque,
            self.opaque_fraction,
            self.training.batch,
            crop,
            model.card.max_disparity,
            self.seed,
            self.rig.is_dual,
            self.has_frozen_matcher,
        )
        task = TrainingTask(
            self.training,
            sampler,
            validation,
            model.card.light,
            self.matcher_rate,
            self.twin_steps,
            self.validate_by,
            self.validate_initial,
        )

        def report_progress(train_state: TrainState) -> None:
            state = {"step": train_state.step, "steps": self.training.steps, "seconds": train_state.seconds}
            store.write_state(self.key, state | {"validation_epe": train_state.best_error})
            worker.on_progress(train_state)

        train_state = fit(
            model, task, replace(worker, on_progress=report_progress), store.get_path(self.key, _RESUME_FILE)
        )
        if worker.rank == 0:
            self._save_model(
                store, worker, model, train_state, sampler.count_glass_epochs(train_state.step) if glass else None
            )

    def _open_scenes(self, store: Store, model: Model) -> tuple[Sequence[Scene], Sequence[Scene], Sequence[Scene]]:
        """Return the glass, opaque and validation scenes, with the matcher's outputs if training cannot change them."""
        if not (self.glass and self.has_frozen_matcher) or model.net.injection.enters_matcher():
            glass, opaque = (scenes.open(store) if scenes else [] for scenes in (self.glass, self.opaque))
            return glass, opaque, self.validation.open(store)
        store.write_state(self.key, store.read_state(self.key))  # `status` shows the trial as running meanwhile
        cache, light = MatcherCache(store, model), model.card.light
        return (
            cache.open_scenes(self.glass, {light, UNPOLARIZED} if self.twin_steps else {light}),
            cache.open_scenes(self.opaque, {UNPOLARIZED}) if self.opaque and self.opaque_fraction else [],
            cache.open_scenes_for_scoring(self.validation, {light}),
        )

    def _save_model(
        self, store: Store, worker: WorkerContext, model: Model, train_state: TrainState, epochs: float | None
    ) -> None:
        summary = {
            "validation_epe": train_state.best_error,
            "late_gain": train_state.compute_late_gain(),
            "best_step": train_state.best_step,
            "steps": train_state.step,
            "total_steps": sum(stage.get("steps", 0) for stage in model.card.lineage),
            "epochs": epochs,
            "train_seconds": train_state.seconds,
        }
        # Retraining after a damaged checkpoint can give other weights, for example on another device.
        store.invalidate_jobs(f"{self.key}/{EVALUATIONS_DIRECTORY}")
        save_checkpoint(store.get_path(self.key, MODEL_FILE), Checkpoint(model.card, {"model": model.net.state_dict()}))
        manifest = {
            "made_from": build_training_spec(self),
            "summary": summary,
            "losses": train_state.losses,
            "validations": train_state.validations,
            "ran_on": {"device": worker.device.type, "workers": worker.world_size, "torch": torch.__version__},
        }
        store.write_manifest(self.key, [MODEL_FILE], manifest)

    def _build_initial_model(self, store: Store, device: torch.device, width: int, search_fraction: float) -> Model:
        if self.initial_model_key and (error := store.read_state(self.initial_model_key).get("error")):
            raise TrainingError(f"Stage 1 failed: {error}")
        initial_path = store.get_path(self.initial_model_key, MODEL_FILE) if self.initial_model_key else None
        initial_checkpoint = load_checkpoint(initial_path) if initial_path else None
        scenes = self.glass or self.opaque
        lineage_entry = {
            "stage": 2 if self.trial_key else 1,
            "address": self.key,
            "steps": self.training.steps,
            "batch": self.training.batch,
            "scenes": len(scenes.indices) if scenes else 0,
            "seed": self.seed,
        }
        injection, light = (self.trial_key.injection, self.trial_key.light) if self.trial_key else (None, UNPOLARIZED)
        lineage = [*(initial_checkpoint.card.lineage if initial_checkpoint else []), lineage_entry]
        card = ModelCard(
            self.model, injection, light, self.rig, width, search_fraction, lineage, get_plugin_hashes(self.plugins)
        )
        model = Model.from_seed(card, self.seed, device)
        if initial_path and initial_checkpoint:
            load = load_weights if initial_checkpoint.card.injection else load_stage1_weights
            load(model, initial_checkpoint, initial_path)
        return model


def _estimate_search_fraction(scenes: Sequence[Scene]) -> float:
    """Return the disparity search range, as a fraction of the image width, that covers 98% of `scenes`.

    It is rounded up to a twentieth, so that trials on different subsets can share a frozen matcher's outputs.
    """
    fractions = [np.nanmax(scene.disparity[::4, ::4], initial=0) / scene.disparity.shape[1] for scene in scenes[:500]]
    return float(np.clip(np.ceil(20 * np.quantile(fractions or [0], 0.98)) / 20, DEFAULT_SEARCH_FRACTION, 1))


@dataclass(frozen=True)
class EvaluationJob:
    """Scores the model whose job key is `model_key` on `test` under `light`.

    A trial's evaluation has `opaque_test`. It also measures forgetting on those scenes, the reliance and the errors
    per slice, and stores example images.
    """

    model_key: str
    test: SceneSubset
    light: str
    opaque_test: SceneSubset | None = None
    plugins: tuple[Plugin, ...] = ()
    has_frozen_matcher: bool = False  # not hashed: stored outputs change the scores only by rounding

    @cached_property
    def key(self) -> str:
        return f"{self.model_key}/{EVALUATIONS_DIRECTORY}/{hash_json(build_evaluation_spec(self))}"

    def run(self, store: Store, device: torch.device) -> None:
        store.write_state(self.key, {})
        for plugin in self.plugins:
            plugin.import_module()
        model = load_model(store.get_path(self.model_key, MODEL_FILE), device)
        is_cached = self.has_frozen_matcher and not model.net.injection.enters_matcher()
        cache = MatcherCache(store, model) if is_cached else None

        def open_scenes(subset: SceneSubset, *lights: str) -> Sequence[Scene]:
            return cache.open_scenes_for_scoring(subset, lights) if cache else subset.open(store)

        scenes = open_scenes(self.test, self.light, UNPOLARIZED)
        if self.opaque_test is None:
            # A trial's range covers its data. With a narrower one, the model that it starts from would look worse.
            model.card.search_fraction = max(model.card.search_fraction, _estimate_search_fraction(scenes))
        rows = score_model(model, scenes, self.light, detailed=self.opaque_test is not None)
        manifest: dict[str, Any] = {"made_from": build_evaluation_spec(self), "summary": summarize_scores(rows)}
        scores: dict[str, Any] = {"scenes": [{column: row[column] for column in ("scene", *SCORES)} for row in rows]}
        files = {SCORES_FILE: scores}
        if self.opaque_test:
            opaque_rows = score_model(model, open_scenes(self.opaque_test, UNPOLARIZED), UNPOLARIZED, detailed=False)
            manifest["summary"]["ordinary_epe"] = summarize_scores(opaque_rows)["all_epe"]
            scores["slices"] = summarize_slices(rows)
            files[EXAMPLES_FILE] = self._render_examples(model, scenes, rows)
        else:
            manifest["test_set"] = summarize_test_set(scenes)
        for name, content in files.items():
            write_json(store.get_path(self.key, name), content)
        store.write_manifest(self.key, list(files), manifest | {"ran_on": {"device": device.type}})

    def _render_examples(self, model: Model, scenes: Sequence[Scene], rows: list[Row]) -> dict[str, Any]:
        examples = {}
        for kind, index in select_example_indices(rows).items():
            estimate = model.predict(scenes[index].views[self.light], model.card.search_fraction)
            examples[kind] = render_example(scenes[index], estimate.disparity, rows[index])
        return examples


@dataclass(frozen=True)
class ModelJobs:
    """The jobs of Stage 1 or of a trial. The model is done when all of them are complete."""

    training: TrainingJob | ImportJob
    evaluations: tuple[EvaluationJob, ...]

    @property
    def keys(self) -> list[str]:
        return [self.training.key, *(job.key for job in self.evaluations)]

    def is_trained(self, store: Store) -> bool:
        return store.read_manifest(self.training.key) is not None

    def read_summary(self, store: Store) -> Row | None:
        """Return the training summary with the scores of the first evaluation, or None if the model is not done."""
        manifests = store.read_model_manifests([self.keys])
        if len(manifests) < len(self.keys):
            return None
        return manifests[self.evaluations[0].key]["summary"] | manifests[self.training.key]["summary"]

    def read_error(self, store: Store) -> str | None:
        return next((state["error"] for state in store.read_states(self.keys).values() if "error" in state), None)

    def record_failure(self, store: Store, reason: str) -> None:
        """Record `reason` for the first incomplete job, if there is one."""
        manifests = store.read_model_manifests([self.keys])
        if job_key := next((key for key in self.keys if key not in manifests), None):
            store.record_failure(job_key, reason if job_key == self.training.key else f"evaluation failed: {reason}")

    def run(self, store: Store, worker: WorkerContext) -> None:
        """Run the incomplete jobs. Only rank 0 evaluates. An exception is recorded in the store and re-raised."""
        try:
            if not self.is_trained(store):
                self.training.run(store, worker)
            for job in self.evaluations if worker.rank == 0 else ():
                if store.read_manifest(job.key) is None:
                    job.run(store, worker.device)
        except Exception as error:
            self.record_failure(store, format_error(error))
            raise


@dataclass(frozen=True)
class CheckJob:
    """Checks a stage's dataset. Only a passing result is stored, so a dataset that failed is checked again."""

    stage: str
    dataset: Dataset
    content_hash: str  # of the dataset's files
    splits: dict[str, list[int]]

    @property
    def key(self) -> str:
        return f"checks/{hash_json([REVISION, self.content_hash, self.splits])}"

    def run(self, store: Store) -> None:
        # Imported here, because SciPy is slow to import and a trial never checks data.
        from raystereo.data_check.check import check_dataset

        check_result = check_dataset(self.dataset, self.splits)
        check_result.raise_on_faults(
            f"`raystereo check` visualizes this. If the data is correct, set {self.stage}.check_data=false."
        )
        store.write_manifest(self.key, [], {"notes": [note.message for note in check_result.notes]})

    def read_notes(self, store: Store) -> list[str]:
        return [f"{self.stage}.data: {note}" for note in (store.read_manifest(self.key) or {}).get("notes", [])]
