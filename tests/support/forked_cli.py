"""Runs each command in its own process, forked from a server that has already imported PyTorch and the package."""

import multiprocessing

from raystereo.cli.main import app

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["raystereo.cli.main", "raystereo.study.runner", "raystereo.report.study_page"])


def _run_app(arguments):
    app(arguments, prog_name="raystereo")


def run_forked_cli(arguments):
    """Run `raystereo ARGUMENTS` in the current directory, and return its exit code. pytest captures its output."""
    process = _CONTEXT.Process(target=_run_app, args=(arguments,))
    process.start()
    try:
        process.join(900)
        return process.exitcode
    finally:
        process.kill()
