"""A study's size, estimated from its settings alone: the machine that submits it need not reach its data."""

import math
from statistics import mean

from raystereo.data.sources import SimulatedBlock
from raystereo.formatting import format_count, format_duration
from raystereo.simulator.settings import parse_size
from raystereo.study.settings import SIMULATOR, StageSettings, StudySettings, Variant
from raystereo.trial_key import SCRATCH

# The line through the step times of the `cpu` and `gpu` presets on an H200; see docs/benchmarks.md.
_SECONDS_PER_STEP, _SECONDS_PER_PIXEL = 0.009, 4.9e-8


def _estimate_seconds(stage: StageSettings, step_count: int) -> float:
    return step_count * (_SECONDS_PER_STEP + _SECONDS_PER_PIXEL * stage.batch * math.prod(parse_size("", stage.crop)))


def _estimate_scene_bytes(variants: list[Variant]) -> int:
    bytes_by_stream: dict[str, int] = {}  # variants share the scenes of equal streams
    for variant in variants:
        stage1, stage2, rig = variant.settings.stage1, variant.settings.stage2, variant.settings.rig
        glass_counts = [(str(key.seed), key.scenes) for key in variant.trial_keys]
        sources = (
            (stage1, None, stage1.simulated_size, [(str(stage1.seed), stage1.simulated_scenes)]),
            (stage2, rig, rig.size, glass_counts),
        )
        for stage, source_rig, size, counts in sources:
            held_out_counts = [("validation", stage.validation_scenes), ("test", stage.test_scenes)]
            for stream, count in (*counts, *held_out_counts) if stage.data == SIMULATOR else ():
                key, block = repr((source_rig, size, stream)), SimulatedBlock(source_rig, size, stream, range(count))
                bytes_by_stream[key] = max(bytes_by_stream.get(key, 0), block.estimate_bytes())
    return sum(bytes_by_stream.values())


def estimate_study(settings: StudySettings) -> dict[str, str]:
    """Describe the trials, the GPU time and the storage of a study in which no job is complete yet."""
    variants, search = settings.list_variants(), settings.search
    stage1_seconds, trial_seconds = {}, []
    for variant in variants:
        stage1, stage2 = variant.settings.stage1, variant.settings.stage2
        if not (stage1.checkpoint or stage2.checkpoint):
            stage1_seconds[repr((stage1, variant.settings.model))] = _estimate_seconds(stage1, stage1.steps)
        step_counts = (stage2.steps + (stage1.steps if key.path == SCRATCH else 0) for key in variant.trial_keys)
        trial_seconds += [_estimate_seconds(stage2, step_count) for step_count in step_counts]
    trial_count = (search.trials or 0) if search.is_enabled else len(trial_seconds)
    seconds = sum(stage1_seconds.values()) + trial_count * mean(trial_seconds)
    trials = f"a search of up to {format_count(trial_count, 'trial')}" if search.is_enabled else str(trial_count)
    gpu_time = f"about {seconds / 3600:.1f} GPU-hours at the speed of an H200, and more on a smaller GPU"
    if not trial_count:
        trials = f"a search of {format_duration(60 * (search.minutes or 0))}"
        gpu_time = f"every GPU during the search, after Stage 1: {gpu_time}"
    stages = [stage for variant in variants for stage in (variant.settings.stage1, variant.settings.stage2)]
    storage = [f"a converted copy of {data}" for data in sorted({stage.data for stage in stages} - {SIMULATOR})]
    if scene_bytes := _estimate_scene_bytes(variants):
        storage.insert(0, f"about {scene_bytes / 1e9:.2f} GB of simulated scenes")
    return {"Trials": trials, "Training": gpu_time, "Storage": ", ".join(storage)}
