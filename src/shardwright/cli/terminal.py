"""Results go to stdout, progress and errors to stderr."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import wraps
from typing import Any

import typer
from rich.console import Console, RenderableType
from rich.text import Text

from shardwright.core.errors import RankError, ShardwrightError
from shardwright.core.files import format_json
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
    if not console.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with redirect_stdout(sys.stderr), console.status("Starting") as status:
        yield lambda message: status.update(plain(message))


def show(result: RenderableType) -> None:
    Console(highlight=False, soft_wrap=isinstance(result, Text)).print(result)


def show_json(document: Any) -> None:
    print(format_json(document))


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"note: {printable(note)}", file=sys.stderr)
