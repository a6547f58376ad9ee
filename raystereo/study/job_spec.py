"""The inputs of each job, under the keys that are hashed into its job key and stored in its manifest.

The keys are literals because they are a stored format: renaming one would retrain every existing study. Settings
are serialized by field name, which is also their config key, so a new setting always enters the hash.
"""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from raystereo import simulator
from raystereo.data import shards, sources
from raystereo.evaluation import metrics
from raystereo.model import network
from raystereo.model.plugins import Plugin
from raystereo.training import loop
from raystereo.trial_key import AXES

if TYPE_CHECKING:
    from raystereo.study.jobs import EvaluationJob, TrainingJob
    from raystereo.study.pretrained import ImportJob


def get_code_revisions(uses_simulator: bool, uses_dataset: bool) -> dict[str, int]:
    """Return the revisions that a study's results depend on, through the hash of any of its jobs."""
    return {
        **({"simulator": simulator.REVISION} if uses_simulator else {}),
        **({"readers": sources.REVISION} if uses_dataset else {}),
        "shards": shards.FORMAT_VERSION,
        "network": network.REVISION,
        "trainer": loop.REVISION,
        "metrics": metrics.REVISION,
    }


def get_plugin_hashes(plugins: tuple[Plugin, ...]) -> dict[str, str]:
    return {plugin.module: plugin.source_hash for plugin in plugins}


def build_training_spec(job: "TrainingJob") -> dict[str, Any]:
    return {
        "model": asdict(job.model),
        "training": asdict(job.training),
        "rig": {"kind": job.rig.kind, "focal_px": job.rig.focal_px, "baseline_m": job.rig.baseline_m},
        "seed": job.seed,
        "validation": job.validation.content_hash,
        "opaque": job.opaque.content_hash if job.opaque else None,
        "opaque_fraction": job.opaque_fraction,
        "trial": {axis: getattr(job.trial_key, axis) for axis in AXES} if job.trial_key else None,
        "initial_model": job.initial_model_key,
        "glass": job.glass.content_hash if job.glass else None,
        "matcher_rate": job.matcher_rate,
        "twin_steps": job.twin_steps,
        "validate_by": job.validate_by,
        **({"validate_initial": True} if job.validate_initial else {}),
        "code": get_plugin_hashes(job.plugins),
        "revisions": {"network": network.REVISION, "trainer": loop.REVISION},
    }


def build_import_spec(job: "ImportJob") -> dict[str, Any]:
    """The card stands for everything that the settings contribute. The file's path is not an input."""
    return {
        "checkpoint": job.content_hash,
        "model": asdict(job.card.settings),
        "injection": job.card.injection,
        "width": job.card.width,
        "seed": job.seed,
        "code": get_plugin_hashes(job.plugins),
        "revisions": {"network": network.REVISION},
    }


def build_evaluation_spec(job: "EvaluationJob") -> dict[str, Any]:
    """The plugins and the network revision enter through the model's job key."""
    return {
        "model": job.model_key,
        "test": job.test.content_hash,
        "light": job.light,
        "opaque_test": job.opaque_test.content_hash if job.opaque_test else None,
        "revisions": {"metrics": metrics.REVISION},
    }
