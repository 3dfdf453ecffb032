"""Prints results to stdout, and progress and errors to stderr."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import wraps
from typing import Any

import typer
from rich.console import Console, RenderableType
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from shardwright.core.errors import RankError, ShardwrightError
from shardwright.core.files import format_json
from shardwright.report.progress import announcing
from shardwright.report.text import plain, printable

FAILED, BAD_INPUT = 1, 2


def explained(verb: Callable[..., None]) -> Callable[..., None]:
    """Turns the errors that we raise on purpose into one message and an exit code."""

    @wraps(verb)
    def run(**options: Any) -> None:
        try:
            verb(**options)
        except ShardwrightError as error:
            Console(stderr=True, soft_wrap=True).print(plain(f"error: {error}"))
            raise typer.Exit(FAILED if isinstance(error, RankError) else BAD_INPUT) from None

    return run


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that says what is going on. Whatever the user's model prints goes to stderr meanwhile."""
    for library in ("TRANSFORMERS", "DIFFUSERS", "HF_HUB"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    console = Console(file=sys.stderr)
    with redirect_stdout(sys.stderr):
        if console.is_terminal:
            columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
            with Progress(*columns, console=console, transient=True) as display:
                task = display.add_task("Starting")
                yield lambda step: display.update(task, description=printable(step))
        else:
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
            with announcing("Starting") as say:
                yield say


def show(result: RenderableType) -> None:
    Console(highlight=False, soft_wrap=isinstance(result, Text)).print(result)


def show_json(document: Any) -> None:
    print(format_json(document))


def show_result(result: Any, render: Callable[[Any], RenderableType], as_json: bool) -> None:
    if as_json:
        show_json(result.to_dict())
    else:
        show(render(result))


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"note: {printable(note)}", file=sys.stderr)
