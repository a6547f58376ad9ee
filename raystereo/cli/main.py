"""The `raystereo` program. Commands import their implementation when they run, so `--help` is fast."""

from typing import Annotated

import typer

from raystereo import __version__
from raystereo.cli import data_commands, study_commands

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(study_commands.app)
app.add_typer(data_commands.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"raystereo {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find out whether a stereo network needs polarization to see glass, and how much data it takes."""


if __name__ == "__main__":  # a submitted job runs the uploaded code, which has no console script
    app(prog_name="raystereo")
