"""Find out whether a stereo network needs polarization to see glass, and how much data it takes."""

import os

from raystereo.api import (
    ablate,
    answer_from,
    check,
    evaluate,
    export,
    get_dataframe,
    get_result_grid,
    get_status,
    load,
    load_calibration,
    plan_study,
    predict,
    render,
    run_plan,
    select_default_preset,
    submit_study,
    train,
    use_code,
)
from raystereo.version import __version__

__all__ = [
    "__version__",
    "ablate",
    "answer_from",
    "check",
    "evaluate",
    "export",
    "get_dataframe",
    "get_result_grid",
    "get_status",
    "load",
    "load_calibration",
    "plan_study",
    "predict",
    "render",
    "run_plan",
    "select_default_preset",
    "submit_study",
    "train",
    "use_code",
]

# OpenMP threads spin-wait by default, which is ten times slower when another process uses a core. OpenMP reads
# this variable when PyTorch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
