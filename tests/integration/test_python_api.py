"""`raystereo.ablate()` in a user's script, with a plugin that the workers cannot import from its original path."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import matplotlib
import pytest

from tests.support.breakpoints import CHECKPOINT_EVERY_STEP, Breakpoints
from tests.support.processes import start_process
from tests.support.studies import ROOT, TINY, copy_study, read_study_table, wait_until

SCRIPT = """
import json, pathlib, sys, threading
import raystereo

def echo_line():
    line = sys.stdin.readline()
    for stream in (sys.stdout, sys.stderr):
        print(line, end="", file=stream, flush=True)

threading.Thread(target=echo_line).start()
rows = raystereo.ablate("smoke", sys.argv[2:], sys.argv[1])
pathlib.Path("rows.json").write_text(json.dumps(rows))
print("after")
"""


@pytest.fixture(scope="module")
def script_run(study, tmp_path_factory):
    directory = shutil.copytree(ROOT / "examples", tmp_path_factory.mktemp("api"), dirs_exist_ok=True)
    # Only the scenes are reused: with earlier results, the package would log a warning as it archives them.
    study = copy_study(
        study, directory, "stage1", "trials", "*.parquet", "*.html", "*.yaml", "plan.json", "answer.json"
    )
    breakpoints = Breakpoints(directory)
    space = ["space.scenes=3", "space.light=polarized", "space.injection=my_modes:Gate"]
    command = [sys.executable, "-c", SCRIPT, study, *TINY, *space, CHECKPOINT_EVERY_STEP]
    # In a new home directory, Ray has to generate its authentication token, as on a user's first run.
    env = breakpoints.environment | {"HOME": str(directory), "MPLCONFIGDIR": matplotlib.get_cachedir()}
    paths = directory / "stdout.txt", directory / "stderr.txt"
    with (
        paths[0].open("w") as stdout,
        paths[1].open("w") as stderr,
        start_process(command, cwd=directory, env=env, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr) as process,
    ):
        stage1 = breakpoints.wait_for_pause(process)
        (directory / "my_modes.py").unlink()
        process.stdin.write("during\n")
        process.stdin.close()
        # Stage 1 is paused, so the line can only arrive during the study.
        wait_until(lambda: all("during" in path.read_text() for path in paths), 120, process)
        breakpoints.disable_all()
        stage1.process.kill()  # Ray reports a dead worker through a separate channel
        assert process.wait(600) == 0, paths[1].read_text()
    rows = json.loads((directory / "rows.json").read_text())
    return SimpleNamespace(study=study, rows=rows, stdout=paths[0].read_text(), stderr=paths[1].read_text())


def test_ablate_returns_the_rows_of_the_results_table(script_run):
    assert script_run.rows == read_study_table(script_run.study) != []


def test_ablate_leaves_stdout_and_stderr_to_the_caller(script_run):
    assert (script_run.stdout, script_run.stderr) == ("during\nafter\n", "during\n")


def test_ablate_writes_ray_output_to_the_log(script_run):
    log = (script_run.study / "ray.log").read_text()
    assert "Started a local Ray instance" in log and "stage1: step 0 of 4" in log


def test_plugin_is_sent_to_workers_that_cannot_import_it(script_run):
    assert [(row["injection"], row["status"]) for row in script_run.rows] == [("my_modes:Gate", "done")]
