"""Studies for the benchmarks: trials that do almost no work, and a study of a thousand completed trials."""

import os
import time
from pathlib import Path

from benchmarks.timing import run_in_subprocess

TRIAL_COUNT = 4  # excluding the first trial, which includes Tune's start-up


def _compute_mean_interval(end_times: list[float]) -> float:
    return (end_times[-1] - end_times[0]) / (len(end_times) - 1)


def _time_default_ray(directory: Path) -> float:
    """Time Ray Train under Ray Tune as in Ray's guide, with default settings and an empty training function."""
    import ray
    from ray import train, tune
    from ray.train.torch import TorchTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    def run_trial(config: dict[str, int]) -> None:
        run_config = train.RunConfig(
            name=f"run{config['n']}", storage_path=str(directory), callbacks=[TuneReportCallback()]
        )
        TorchTrainer(lambda: train.report({"n": 0}), scaling_config=train.ScalingConfig(), run_config=run_config).fit()
        tune.report({"ended": time.time()})

    ray.init("local")
    results = tune.Tuner(
        tune.with_resources(run_trial, {"CPU": 0, "node:__internal_head__": 0.001}),
        param_space={"n": tune.grid_search(list(range(TRIAL_COUNT + 1)))},
        tune_config=tune.TuneConfig(max_concurrent_trials=1),
        run_config=tune.RunConfig(storage_path=str(directory), verbose=0),
    ).fit()
    ray.shutdown()
    return _compute_mean_interval(sorted(result.metrics["ended"] for result in results))


def _time_raystereo(directory: Path) -> float:
    """Time a study of one-step trials, each of which also loads, trains, evaluates, saves and updates the report."""
    import raystereo

    stage_overrides = [
        f"stage{stage}.{setting}"
        for stage in (1, 2)
        for setting in ("steps=1", "crop=32x32", "validation_scenes=1", "test_scenes=1")
    ]
    space_overrides = ["space.scenes=1", "space.light=polarized", f"space.seed={list(range(TRIAL_COUNT + 1))}"]
    raystereo.ablate("smoke", [*stage_overrides, *space_overrides, "resources.concurrent_trials=1"], directory)
    plan = raystereo.plan_study(directory / "config.yaml")
    manifests = plan.store.read_manifests(trial.key for trial in plan.trials)
    return _compute_mean_interval(sorted(manifest["ended_at"] for manifest in manifests.values()))


def _run_silently(benchmark, directory):
    """Run `benchmark` with every Ray port on loopback, and with stdout and stderr discarded."""
    os.environ.update(RAY_ADDRESS="local", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return benchmark(directory)


def time_empty_trials(directory):
    """Measure the interval between trial completions for default Ray, then raystereo, each in a new Ray instance."""
    return [
        run_in_subprocess(_run_silently, benchmark, directory / benchmark.__name__)
        for benchmark in (_time_default_ray, _time_raystereo)
    ]


def create_large_study(directory: Path, seed_count: int) -> list[str]:
    """Create a completed study of 40 trials per seed, each with 400 test scenes, by linking one real trial's files.

    Returns the `raystereo train` arguments that plan this study.
    """
    import numpy as np

    import raystereo
    from raystereo.storage.files import read_json, write_json

    base_overrides = [
        "rig.size=64x32",
        "stage2.crop=64x32",
        "stage2.test_scenes=400",
        "stage1.steps=2",
        "stage2.steps=2",
    ]
    (row,) = raystereo.train("smoke", [*base_overrides, "space.scenes=3", "space.light=polarized"], directory)
    space_overrides = [
        "space.scenes=[300,1000,3000,6000]",
        "space.injection=[implicit,input,refinement,aligned,volume]",
    ]
    arguments = [*base_overrides, *space_overrides, f"space.seed={list(range(seed_count))}"]
    rng, plan = np.random.default_rng(0), raystereo.plan_study("smoke", arguments, directory)
    template_directories = (directory / row["checkpoint"]).parent, directory / row["evaluation"]
    manifests = [read_json(template_directory / "manifest.json") for template_directory in template_directories]
    for job in plan.trials:
        assert job.trial_key
        error = (2 + 30 / job.trial_key.scenes**0.5) * rng.lognormal(0, 0.05)
        summaries = {"validation_epe": error, "epochs": 10.0}, {"glass_epe": error, "all_epe": error}
        for job_key, template_directory, manifest, summary in zip(
            plan.build_model_jobs(job).keys, template_directories, manifests, summaries, strict=True
        ):
            (directory / job_key).mkdir(parents=True)
            for name in manifest["files"]:
                os.link(template_directory / name, directory / job_key / name)
            write_json(directory / job_key / "manifest.json", manifest | {"summary": manifest["summary"] | summary})
    return ["smoke", *arguments, "--out", str(directory)]
