"""How many trials share a GPU by default. One small trial leaves it idle while starting, loading and being scored."""

import math

from raystereo.simulator.settings import parse_size
from raystereo.study.jobs import TrainingJob
from raystereo.study.plan import Plan

# A trial is small if the product of its batch size, pixels, channels and blocks is at most this.
_SMALL_TRIAL_ACTIVATIONS = 2**23
_SMALL_TRIAL_BYTES = 3.5e9  # of GPU memory, with the CUDA context and an evaluation batch
_MAX_TRIALS_PER_GPU = 8  # processes are time-sliced, so more add no throughput


def _is_small_trial(job: TrainingJob, scene_pixels: int) -> bool:
    model, pixels = job.model, max(job.pixels_per_step, job.training.batch * scene_pixels)
    activation_count = pixels * max(model.width, model.refiner_width or 0) * (model.depth + model.rounds)
    return activation_count <= _SMALL_TRIAL_ACTIVATIONS and not job.plugins


def count_trials_per_gpu(plan: Plan, gpu_bytes: float) -> int:
    """Return 1 unless the memory of every trial is known: not with a plugin, a dataset or a searched batch size."""
    settings = plan.settings
    if settings.list_datasets() or "batch" in settings.search.settings:
        return 1
    scene_pixels = max(
        math.prod(parse_size("", size))
        for variant in settings.list_variants()
        for size in (variant.settings.rig.size, variant.settings.stage1.simulated_size)
    )
    if not all(_is_small_trial(job, scene_pixels) for job in (*plan.trials, *plan.candidates)):
        return 1
    return min(max(int(gpu_bytes // _SMALL_TRIAL_BYTES), 1), _MAX_TRIALS_PER_GPU)
