"""The commands that run a study or read one."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from raystereo import api
from raystereo.cli import output
from raystereo.cli.console import EXIT_FAILED, EXIT_INTERRUPTED, open_console
from raystereo.storage.files import read_json
from raystereo.storage.paths import resolve_path

app = typer.Typer()

StudyDirectory = Annotated[
    str | None, typer.Option(metavar="DIR|URI", help="The study directory. Default: studies/CONFIG.")
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override.")]


def _split_config_and_overrides(arguments: list[str]) -> tuple[str | None, list[str]]:
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        return arguments[0], arguments[1:]
    return None, arguments


def _run_study(console: Console, config: str, overrides: list[str], out: str | None, on_ray: bool) -> None:
    plan = api.plan_study(config, overrides, out)  # rejects bad input before the slow imports

    from raystereo.cli.progress import show_study_progress
    from raystereo.report.study_page import ANSWER_FILE, PAGE_FILE
    from raystereo.trial_key import FAILED

    output.print_plan(console, plan)
    with show_study_progress(console, plan.store):
        rows = api.run_plan(plan, on_ray=on_ray, capture_output=True)
    output.print_fields(console, (("Note", note) for note in plan.read_data_notes()))
    if not plan.candidates:
        output.print_comparison(console, plan, rows)
    output.print_answer(console, read_json(plan.store.root / ANSWER_FILE))
    console.print(f"Report: {plan.store.root / PAGE_FILE}; the tables and checkpoints are in the same directory")
    if any(row["status"] == FAILED for row in rows):
        raise typer.Exit(EXIT_FAILED)


def _run_on_cluster(console: Console, cluster: str, config: str | None, overrides: list[str], out: str | None) -> None:
    job, is_file = api.submit_study(cluster, config, overrides, out), Path(cluster).is_file()
    instructions = (
        f"Job {job.name} runs on the cluster, and continues if this connection closes.\n"
        f"  Follow it:  {job.format_command('logs --follow')}\n"
        f"  Stop it:    {job.format_command('stop')}\n"
        f"  Dashboard:  {f'ray dashboard {shlex.quote(cluster)}' if is_file else cluster}"
    )
    console.print(instructions)
    try:
        raise typer.Exit(job.follow())
    except KeyboardInterrupt:
        console.print(instructions)
        raise typer.Exit(EXIT_INTERRUPTED) from None
    finally:
        if is_file:
            console.print(f"The cluster runs until: ray down {shlex.quote(cluster)}")


@app.command()
def ablate(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A YAML file or a preset, and settings to override."),
    ] = None,
    out: StudyDirectory = None,
    cluster: Annotated[
        str | None,
        typer.Option(metavar="FILE|URL", help="Submit it as a job: the file given to `ray up`, or http://HOST:8265."),
    ] = None,
) -> None:
    """Run an ablation study on Ray: Stage 1 once, then every trial. Presets include smoke, laptop, cpu, gpu, rigs."""
    with open_console() as console:
        config, overrides = _split_config_and_overrides(arguments or [])
        if cluster:
            return _run_on_cluster(console, cluster, config, overrides, out)
        if config is None:
            config = api.select_default_preset()
            console.print(f"No config was given. Ray has {'GPUs' if config == 'gpu' else 'no GPU'}, so: {config}")
        return _run_study(console, config, overrides, out, on_ray=True)


@app.command()
def train(
    config: Annotated[str, typer.Argument(help="A YAML file or a preset.")],
    overrides: Overrides = None,
    out: StudyDirectory = None,
) -> None:
    """Run a study in this process, without Ray."""
    with open_console() as console:
        _run_study(console, config, overrides or [], out, on_ray=False)


@app.command()
def status(study: Annotated[str, typer.Argument(help="A study directory or URI.")]) -> None:
    """Show a study's done, running and failed trials, and the remaining time."""
    with open_console() as console:
        from raystereo.cli.progress import print_status

        print_status(console, resolve_path(study), api.get_status(study))


@app.command()
def report(
    source: Annotated[str, typer.Argument(metavar="STUDY|TABLE", help="A study, or a CSV or Parquet table.")],
    out: Annotated[str | None, typer.Option(help="Default: the study, or TABLE-report.")] = None,
    min_gain: Annotated[float | None, typer.Option(help="The smallest gain that matters. Default: 0.1.")] = None,
    cost_per_scene: Annotated[float | None, typer.Option(help="In any currency.")] = None,
    target_epe: Annotated[float | None, typer.Option(help="The glass EPE to reach, in pixels.")] = None,
    metric: Annotated[str | None, typer.Option(help="The error column to decide by. Default: all_epe.")] = None,
) -> None:
    """Answer the four questions, and write answer.json and report.html."""
    with open_console() as console:
        from raystereo.report.study_page import PAGE_FILE, get_report_directory

        answer = api.answer_from(
            source, out, min_gain=min_gain, cost_per_scene=cost_per_scene, target_epe=target_epe, metric=metric
        )
        output.print_answer(console, answer)
        console.print(f"Report: {get_report_directory(source, out) / PAGE_FILE}")
