"""Times `predict`, from Python and as a command, against OpenCV's SGBM."""

import sys
from functools import partial
from statistics import fmean

import cv2
import numpy as np

from benchmarks.timing import measure_command, measure_program, measure_seconds, run_in_subprocess
from raystereo.data.encoding import to_srgb
from raystereo.data.reader.images import write_image
from raystereo.evaluation.sgbm import compute_sgbm_disparity

SIZES = {"160x120": 4, "640x480": 4, "3000x2000": 1}  # image size: number of pairs timed
_MAX_RENDER_WIDTH = 1280


def render_pair(size, index=0):
    from raystereo.simulator.scenes import render_opaque_scene

    width, height = map(int, size.split("x"))
    downscale = 1 if width <= _MAX_RENDER_WIDTH else 4
    scene = render_opaque_scene(f"{width // downscale}x{height // downscale}", "benchmark", index)
    views = [np.broadcast_to(to_srgb(view), (*view.shape[:2], 3)) for view in scene.views["unpolarized"][:2]]
    return [cv2.resize(view, (width, height)) for view in views], downscale * float(np.nanmax(scene.disparity))


def time_python_api(model, pairs):
    """Return the mean seconds per pair on one core.

    SGBM is given each scene's ground-truth disparity range; the models estimate it.
    """
    cv2.setNumThreads(1)
    if model == "sgbm":
        return fmean(
            measure_seconds(partial(compute_sgbm_disparity, *views, max_disparity), 2) for views, max_disparity in pairs
        )
    import raystereo
    from raystereo.model.hardware import set_thread_count

    set_thread_count(1)
    predict = raystereo.load(model).predict
    return fmean(measure_seconds(partial(predict, *views), 2) for views, _ in pairs)


def measure_prediction(directory):
    for size, pair_count in SIZES.items():
        pairs = [render_pair(size, index) for index in range(pair_count)]
        baseline_seconds = run_in_subprocess(time_python_api, "sgbm", pairs)[0]
        for model in ("stereo", "polarized"):
            yield (
                f'load("{model}").predict',
                size,
                run_in_subprocess(time_python_api, model, pairs),
                ("SGBM", baseline_seconds),
            )
        paths, (views, max_disparity) = [directory / "left.png", directory / "right.png"], pairs[0]
        for path, view in zip(paths, views, strict=True):
            write_image(path, view)
        baseline_seconds = measure_program(
            sys.executable, "-m", __name__, *paths, max_disparity, directory / "sgbm.pfm"
        )[0]
        yield (
            "predict stereo",
            size,
            measure_command("predict", "stereo", *paths, "--out", directory),
            ("an SGBM script", baseline_seconds),
        )


if __name__ == "__main__":
    left_path, right_path, max_disparity, output_path = sys.argv[1:]
    cv2.imwrite(
        output_path, compute_sgbm_disparity(cv2.imread(left_path), cv2.imread(right_path), float(max_disparity))
    )
