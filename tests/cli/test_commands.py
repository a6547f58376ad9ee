import gc
import inspect
import json
import os
import subprocess
import sys

import cv2
import pytest
from rich.console import Console

import raystereo
from raystereo import api
from raystereo.cli import output
from raystereo.cli.console import reduce_gc_overhead
from raystereo.data.layouts import open_dataset
from raystereo.evaluation.metrics import METRICS
from tests.support.studies import TINY, run_cli


def test_help_imports_no_heavy_dependency():
    script = (
        "import sys; sys.modules.update(torch=None, ray=None, numpy=None)\nfrom raystereo.cli.main import app; app()"
    )
    stdout = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True).stdout
    assert all(
        name in stdout for name in ("ablate", "train", "status", "report", "evaluate", "render", "predict", "export")
    )


def test_gc_thresholds_are_restored_after_a_failed_command():
    thresholds = gc.get_threshold()
    with pytest.raises(ImportError), reduce_gc_overhead():
        raise ImportError
    gc.unfreeze()
    assert gc.isenabled() and gc.get_threshold() == thresholds


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ablate", "smoke", "stage2.stpes=3"], "Did you mean 'steps'"),
        (["ablate", "smoke", "stage2.data=nowhere"], "nowhere does not exist"),
        (["ablate", "smoke", "--out", "ftp://host/study"], "use a local path, s3:// or gs://"),
        (["ablate", "smoke", "--out", "s3:/bucket/study"], "lacks a slash"),
        (["ablate", "smoke", "--out", "s3://key:secret@bucket/study"], "must hold no credentials"),
        (["status", "."], "is not a study"),
        (["train", "search"], "runs on Ray Tune"),
        (["evaluate", "sgbm", "."], "holds no scenes"),
        (["predict", "sterio", "a.png", "b.png", "--out", "out"], "a.png does not exist"),
        (["render", "out", "--scenes", "1", "--size", "9"], "WIDTHxHEIGHT"),
        (["report", "."], "neither a study nor a table"),
    ],
)
def test_invalid_input_prints_one_message_and_writes_no_file(arguments, cause, tmp_path):
    process = run_cli(*arguments, cwd=tmp_path)
    assert (process.returncode, list(tmp_path.iterdir())) == (2, [])
    assert cause in process.stderr and "Traceback" not in process.stderr


def test_plan_lists_the_variants_and_the_jobs_that_they_share(tmp_path):
    variants = "space.variants={a: {}, b: {}, pretrained: {stage1.checkpoint: stereo}}"
    plan = raystereo.plan_study("smoke", [*TINY, variants, "space.grid={stage2.replay: [0, 0.5]}"], tmp_path)
    console = Console(soft_wrap=True, markup=False)
    with console.capture() as capture:
        output.print_plan(console, plan)
    lines = [" ".join(line.split()) for line in capture.get().splitlines()]
    trained, loaded = (line for line in lines if line.startswith("Stage 1"))
    assert trained.endswith("and 3 other variants") and "loaded from stereo; for pretrained" in loaded
    assert {"variant a, b, pretrained", "stage2.replay 0, 0.5"} <= set(lines)
    assert "Trials 24, which share 16 models: 0 done, 16 to run" in lines


def test_render_writes_a_scene_directory_and_rejects_foreign_files(tmp_path):
    arguments = ["render", tmp_path, "--scenes", 2, "--glass", "--size", "64x48", "rig.kind=dual", "rig.colour=false"]
    assert run_cli(*arguments).returncode == 0
    dataset = open_dataset(tmp_path)
    assert (len(dataset.entries), dataset.rig.kind) == (2, "dual")
    assert dataset.entries[1].read().views["polarized"].left_cross.shape == (48, 64, 1)
    assert cv2.imread(str(tmp_path / "contact_sheet.png")).std() > 20
    (tmp_path / "notes.txt").touch()
    assert "notes.txt was not written by raystereo" in run_cli(*arguments).stderr


@pytest.mark.parametrize("model", ["sgbm", "study", "stage1"])
def test_evaluate_prints_one_json_object_with_the_table_columns(model, study, glass_directory):
    model_argument = {"study": study, "stage1": study / "stage1"}.get(model, model)
    scores = json.loads(run_cli("evaluate", model_argument, glass_directory, "--json").stdout)
    assert scores["scenes"] == 10
    assert all(scores[f"{region}_{error}"] > 0 for region in ("glass", "other", "all") for error in ("epe", "abs_rel"))
    assert scores.keys() >= set(METRICS) and 0 <= scores["glass_miss_rate"] <= 1
    assert scores["trial"] in (("aligned-3-seed0", "aligned-6-seed0") if model == "study" else (None,))


def test_evaluate_rejects_a_gpu_for_sgbm(glass_directory):
    process = run_cli("evaluate", "sgbm", glass_directory, "--device", "cuda")
    assert process.returncode == 2 and "sgbm runs on the CPU" in process.stderr


def test_evaluate_names_the_trial_and_fits_in_80_columns(study, glass_directory):
    stdout = run_cli("evaluate", study, glass_directory, env=os.environ | {"COLUMNS": "80"}).stdout
    first_line, *lines = stdout.splitlines()
    assert first_line.startswith("Using trial aligned-") and max(map(len, lines)) <= 80 and "…" not in stdout
    assert all(text in stdout for text in ("scene_00009", "bad-1", "D1", "depth error", "Missed glass"))


def test_import_limits_openmp_spinning_unless_the_user_configured_it():
    script = "import os, raystereo; print(os.environ.get('GOMP_SPINCOUNT'))"
    for user_env, expected in (({}, "2000"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None"), ({"GOMP_SPINCOUNT": "7"}, "7")):
        env = {name: value for name, value in os.environ.items() if "OMP_" not in name} | user_env
        assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip() == expected


def test_version_option_prints_the_package_version():
    assert run_cli("--version").stdout == f"raystereo {raystereo.__version__}\n"


def test_package_exports_every_api_function_with_a_docstring():
    functions = {name: f for name, f in inspect.getmembers(api, inspect.isfunction) if f.__module__ == api.__name__}
    assert {*functions, "__version__"} == set(raystereo.__all__)
    assert all(getattr(raystereo, name) is function and function.__doc__ for name, function in functions.items())
