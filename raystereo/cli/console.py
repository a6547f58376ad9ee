"""The context in which every command runs: its console, its log handler and its exit codes."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated

import typer
from rich.console import Console

from raystereo import api
from raystereo.cpu import GC_THRESHOLD
from raystereo.errors import RaystereoError, TrainingError
from raystereo.study.interrupts import interrupt_on_signal

EXIT_FAILED, EXIT_INVALID_INPUT, EXIT_INTERRUPTED = 1, 2, 130
PluginOption = Annotated[
    list[str] | None, typer.Option(metavar="MODULE", help="A plugin module or .py file that the model needs.")
]


@contextmanager
def reduce_gc_overhead() -> Iterator[None]:
    """Collect rarely during a command, and skip its objects in the collection at interpreter exit."""
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "is_in_printed_plan", False):
            self._console.print(self.format(record))


@contextmanager
def open_console(plugins: list[str] | None = None, log_to_stderr: bool = False) -> Iterator[Console]:
    """Yield a console that also shows the package's log, and turn expected errors into exit codes.

    The console writes to a duplicate of stdout, so it still reaches the terminal while Ray's output is captured.
    """
    with reduce_gc_overhead(), os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace") as stdout:
        # Names and paths are user input, so they must not be parsed as markup.
        create_console = partial(Console, markup=False, highlight=False, emoji=False, soft_wrap=True)
        console = create_console(file=stdout)
        logger = logging.getLogger("raystereo")
        handler = _ConsoleHandler(create_console(stderr=True) if log_to_stderr else console)
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            with interrupt_on_signal(signal.SIGTERM):
                if plugins:
                    api.use_code(*plugins)
                yield console
        except (RaystereoError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            exit_code = EXIT_FAILED if isinstance(error, TrainingError | OSError) else EXIT_INVALID_INPUT
            raise typer.Exit(exit_code) from None
        except KeyboardInterrupt:
            typer.echo("Interrupted. Run the same command to resume.", err=True)
            raise typer.Exit(EXIT_INTERRUPTED) from None
        finally:
            logger.removeHandler(handler)
