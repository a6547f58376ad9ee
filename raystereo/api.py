"""The public API, which `raystereo` re-exports and the CLI calls.

Each function imports its implementation when called, so `import raystereo` loads neither PyTorch nor Ray. Nothing
here prints: messages go to the `raystereo` logger. A path may be local, or an `s3://` or `gs://` URI, unless its
description says otherwise. Invalid input raises a subclass of `raystereo.errors.RaystereoError`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raystereo.errors import require, require_choice
from raystereo.storage.paths import StoragePath, resolve_path

if TYPE_CHECKING:
    import pandas as pd
    import torch

    from raystereo.cluster.result_grid import StudyResultGrid
    from raystereo.cluster.submission import ClusterJob
    from raystereo.cluster.tracking import TuneCallback
    from raystereo.data.calibration import Calibration
    from raystereo.data_check.check import CheckResult
    from raystereo.inference.predictor import Predictor
    from raystereo.study.plan import Plan
    from raystereo.study.status import StudyStatus

logger = logging.getLogger(__name__)

PathLike = str | StoragePath


def ablate(
    config: PathLike,
    overrides: Sequence[str] = (),
    out: PathLike | None = None,
    *,
    callbacks: Sequence[TuneCallback] = (),
) -> list[dict[str, Any]]:
    """Run a study on Ray Train and Ray Tune, or resume it.

    Args:
        config: A preset name or a YAML file.
        overrides: `key=value` settings, such as `space.seed=[0,1,2]`.
        out: The study directory. Default: `studies/CONFIG`, or the study that contains `config`.
        callbacks: Ray Tune callbacks. They receive the trials that this call trains, and not Stage 1.

    Returns:
        The rows of `results.parquet`, one for each trial, including failed trials.
    """
    return run_plan(plan_study(config, overrides, out), on_ray=True, callbacks=callbacks)


def train(config: PathLike, overrides: Sequence[str] = (), out: PathLike | None = None) -> list[dict[str, Any]]:
    """Run a study in this process, without Ray. The arguments and the result are as for `ablate`."""
    return run_plan(plan_study(config, overrides, out), on_ray=False)


def plan_study(config: PathLike, overrides: Sequence[str] = (), out: PathLike | None = None) -> Plan:
    """Validate the settings and list a study's jobs, without running any. The arguments are those of `ablate`.

    Returns:
        The plan, for `run_plan`.
    """
    from raystereo.data.layouts import open_dataset
    from raystereo.study.config import load_settings

    # Invalid settings and oversized images are rejected before PyTorch is imported; see `predict`.
    settings = load_settings(config, overrides)
    datasets = {path: open_dataset(path) for path in settings.list_datasets()}

    from raystereo.study.plan import make_plan
    from raystereo.study.runner import select_store

    return make_plan(settings, select_store(config, out), datasets)


def run_plan(
    plan: Plan, *, on_ray: bool, capture_output: bool = False, callbacks: Sequence[TuneCallback] = ()
) -> list[dict[str, Any]]:
    """Run the jobs of a plan that are not complete, and write the study's tables and report.

    Args:
        plan: The result of `plan_study`.
        on_ray: Run on Ray; otherwise run one job after another in this process.
        capture_output: On Ray, append this process's stdout and stderr to the study's `ray.log`, beside the
            workers' output. This redirects file descriptors 1 and 2 until the study ends.
        callbacks: As for `ablate`.

    Returns:
        The rows of `results.parquet`.
    """
    from raystereo.study.runner import run_study

    if on_ray:
        from raystereo.cluster.executor import start_ray_executor

        start_executor = partial(start_ray_executor, capture_output=capture_output, callbacks=callbacks)
        return run_study(plan, start_executor, answer_from)
    from raystereo.study.local_executor import start_local_executor

    require(not plan.candidates, "a search runs on Ray Tune: use `raystereo ablate`")
    require(not callbacks, "callbacks are called by Ray Tune: pass on_ray=True")
    if plan.settings.tracking.is_enabled:
        logger.warning("Warning: `tracking` works through Ray Tune, so only `raystereo ablate` uses it.")
    return run_study(plan, start_local_executor, answer_from)


def select_default_preset() -> str:
    """Return `gpu` if Ray has GPUs or its autoscaler can launch some, and `quick` otherwise."""
    from raystereo.cluster.session import can_use_gpus

    return "gpu" if can_use_gpus() else "quick"


def submit_study(
    cluster: str | Path, config: str | None = None, overrides: Sequence[str] = (), out: str | None = None
) -> ClusterJob:
    """Submit a study as a Ray job, which keeps running when this process exits.

    Args:
        cluster: The local cluster file that was given to `ray up`, or a Ray Jobs address such as `http://HOST:8265`.
        config: As for `ablate`. Default: `gpu` if the cluster has or can launch GPUs, and `quick` otherwise.
        overrides: As for `ablate`.
        out: As for `ablate`, resolved on the cluster.

    Returns:
        The job. Its `follow()` streams the job's output and returns its exit code.
    """
    from raystereo.cluster.submission import submit_job

    return submit_job(cluster, config, overrides, out)


def get_status(study: PathLike) -> StudyStatus:
    """Read a study's progress from its directory. No cluster is needed.

    Returns:
        The status. Its `stage1` and each of its `trials` have a `name`, `status`, `step`, `steps` and `error`.
        With several Stage 1 models, `stage1` is the first unfinished one of `stage1_jobs`. `is_finished` is true
        once no work is left.
    """
    from raystereo.study.status import read_status
    from raystereo.study.store import Store

    return read_status(Store(study))


def get_dataframe(study: PathLike, table: str = "results") -> pd.DataFrame:
    """Read a table of a study: `results`, with a row for each trial, or `scores`, `slices` or `stage1`."""
    from raystereo.study.results import read_study_table

    require_choice("table", table, ("results", "scores", "slices", "stage1"))
    return read_study_table(resolve_path(study), table).to_pandas()


def get_result_grid(study: PathLike) -> StudyResultGrid:
    """Read a study's ended trials, whichever run trained them. No cluster is needed, and nothing is unpickled.

    Returns:
        A `ray.tune.ResultGrid` whose default metric is the validation error. `load` takes a checkpoint's `path`.
    """
    from raystereo.cluster.result_grid import read_result_grid
    from raystereo.study.store import Store

    return read_result_grid(Store(study))


def answer_from(
    source: PathLike,
    out: PathLike | None = None,
    *,
    min_gain: float | None = None,
    cost_per_scene: float | None = None,
    target_epe: float | None = None,
    metric: str | None = None,
) -> dict[str, Any]:
    """Analyze a study or a table of trials, and write `answer.json` and `report.html`.

    Args:
        source: A study directory, or a CSV or Parquet table.
        out: The output directory. Default: the study, or `TABLE-report` beside the table.
        min_gain: The smallest relative error reduction that matters. Default: the study's `answer.min_gain`.
        cost_per_scene: In any currency. Default: the study's `answer.cost_per_scene`.
        target_epe: The glass EPE to reach, in pixels. Default: the study's `answer.target_epe`.
        metric: The error column that the answers rest on. Default: the study's `answer.metric`, or `all_epe`.

    Returns:
        The content of `answer.json`.
    """
    from raystereo.report.study_page import write_report

    return write_report(
        source, out, min_gain=min_gain, cost_per_scene=cost_per_scene, target_epe=target_epe, metric=metric
    )


def render(
    out: str | Path,
    scenes: int,
    glass: bool = False,
    size: str | None = None,
    seed: int = 0,
    overrides: Sequence[str] = (),
) -> None:
    """Write simulated scenes as a scene directory of EXR files, with a contact sheet.

    Args:
        out: A local directory that is new, empty, or holds only the scenes of an earlier call, which are replaced.
        scenes: The number of scenes.
        glass: Render polarized scenes with glass; otherwise opaque, unpolarized scenes.
        size: `WIDTHxHEIGHT`. Default: `rig.size`.
        seed: Selects the scenes. No seed gives a scene that a study trains on.
        overrides: `rig.KEY=VALUE` settings for scenes with glass.
    """
    from raystereo.scene_export import export_scenes

    export_scenes(out, scenes, glass, size, seed, overrides)


def check(
    data: PathLike, out: PathLike | None = None, progress: Callable[[int, int], object] | None = None
) -> CheckResult:
    """Validate a dataset, using the splits of a study with default settings.

    Args:
        data: A directory in any known layout, or a CSV list of files.
        out: The directory for `check.json` and `check.html`. Default: write nothing.
        progress: Called with the number of scenes checked and the total.

    Returns:
        The result. `faults` would make a study's result wrong; `notes` would weaken it.
    """
    from raystereo.data.layouts import open_dataset

    dataset = open_dataset(data)  # rejects an oversized image; see `predict`

    from raystereo.data_check.check import check_dataset
    from raystereo.report.check_page import open_check_output, write_check_report
    from raystereo.study.data_source import compute_default_splits

    output = None if out is None else open_check_output(resolve_path(out))
    result = check_dataset(dataset, compute_default_splits(dataset), progress)
    if output:
        with output.replace_files() as staging_directory:
            write_check_report(result, dataset, staging_directory)
    return result


def evaluate(
    model: PathLike, data: PathLike, device: str | torch.device | None = None
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Score a model against a dataset's ground truth.

    Args:
        model: As for `load`, or `sgbm` for the classical baseline.
        data: A directory in any known layout, or a CSV list of files.
        device: As for `load`.

    Returns:
        The mean of each metric over the scenes, and one row of metrics for each scene.
    """
    from raystereo.data.layouts import open_dataset

    dataset = open_dataset(data)  # rejects an oversized image; see `predict`

    from raystereo.inference.evaluate import evaluate_model

    return evaluate_model(model, dataset, device)


def load(model: PathLike, device: str | torch.device | None = None) -> Predictor:
    """Load a model for inference on NumPy arrays.

    Args:
        model: `stereo`, `polarized`, a checkpoint, a study (its best polarized trial) or `STUDY/stage1`.
        device: `cpu`, `cuda` or `cuda:INDEX`. Default: a GPU if there is one.

    Returns:
        A predictor. Its `predict(left, right)` returns `disparity`, `see_through`, `glass` and `confidence`, and
        its `predict_batch(left, right)` returns them for each of several pairs.
    """
    from raystereo.inference.predictor import load_predictor

    return load_predictor(model, device)


def predict(
    model: PathLike,
    left: PathLike,
    right: PathLike | None = None,
    *,
    out: PathLike,
    calibration: PathLike | Sequence[PathLike] = (),
    calibration_unit: str | float | None = None,
    cameras: str | None = None,
    rectified: bool = False,
    focal_px: float | None = None,
    baseline_m: float | None = None,
    unchecked: bool = False,
    max_disparity: int | None = None,
    min_confidence: float = 0.5,
    device: str | torch.device | None = None,
    progress: Callable[[StoragePath], object] | None = None,
) -> list[StoragePath]:
    """Predict from image files, and write the results as files.

    Args:
        model: As for `load`.
        left: The left image or a directory of them. Without `right`, a dataset in any known layout.
        right: The right image or a directory of them.
        out: The output directory. With several pairs, each gets a subdirectory.
        calibration: As `path` of `load_calibration`. Rectifies raw pairs, and adds depth and a point cloud.
        calibration_unit: As `unit` of `load_calibration`.
        cameras: As for `load_calibration`.
        rectified: As for `load_calibration`.
        focal_px: The focal length of rectified images, in pixels. With `baseline_m`, it replaces `calibration`.
        baseline_m: The distance between the cameras, in metres.
        unchecked: Do not reject pairs that seem swapped, unrelated or not rectified.
        max_disparity: The search range, in pixels. Default: estimated from each pair.
        min_confidence: The point cloud omits pixels of lower confidence.
        device: As for `load`.
        progress: Called with each pair's output directory once it is written.

    Returns:
        The output directory of each pair.

    Raises:
        DataError: Lists the rejected pairs, after all other pairs are written.
    """
    from raystereo.data.pairs import list_pairs

    # Listing rejects an oversized image. Do it before importing PyTorch, which takes seconds and over 1 GB.
    pairs = list_pairs(resolve_path(left), resolve_path(right) if right else None)

    from raystereo.inference.predict_files import predict_files

    directories = []
    for directory in predict_files(
        model,
        pairs,
        out,
        calibration,
        max_disparity,
        unit=calibration_unit,
        cameras=cameras,
        is_rectified=rectified,
        focal_px=focal_px,
        baseline_m=baseline_m,
        check=not unchecked,
        min_confidence=min_confidence,
        device=device,
    ):
        directories.append(directory)
        if progress:
            progress(directory)
    return directories


def load_calibration(
    path: PathLike | Sequence[PathLike],
    width: int,
    height: int,
    *,
    unit: str | float | None = None,
    cameras: str | None = None,
    rectified: bool = False,
    grey: bool = False,
) -> Calibration:
    """Read a Middlebury, KITTI, OpenCV, ROS, Kalibr or `rig.json` stereo calibration.

    Args:
        path: A file, several files or a directory.
        width: The width of the images, in pixels.
        height: The height of the images, in pixels.
        unit: The unit of length, if the format has none: `m`, `cm`, `mm`, `in`, or a number of metres.
        cameras: The names of the left and the right camera, such as `cam0,cam2`.
        rectified: The images are already rectified, although the files describe raw cameras.
        grey: The images are greyscale, which selects KITTI's greyscale cameras.

    Returns:
        The calibration, with the methods `rectify`, `depth` and `points`.
    """
    from raystereo.data import calibration

    return calibration.load_calibration(path, width, height, unit=unit, cameras=cameras, rectified=rectified, grey=grey)


def export(model: PathLike, out: PathLike, max_disparity_fraction: float | None = None) -> float:
    """Export a model to ONNX for any image and batch size. The file is written only if its outputs match PyTorch's.

    Args:
        model: As for `load`.
        out: The `.onnx` file.
        max_disparity_fraction: The search range over the image width. Default: 0.6, the most that `predict` detects.

    Returns:
        The 99th percentile of the absolute difference from PyTorch, for the worst output and image size.
    """
    from raystereo.inference.export import export_onnx

    return export_onnx(model, out, max_disparity_fraction)


def use_code(*modules: str) -> None:
    """Import plugin modules, so that checkpoints that were trained with them can be loaded.

    Args:
        modules: Module names or `.py` files.
    """
    from raystereo.model.plugins import import_plugins

    import_plugins(*modules)
