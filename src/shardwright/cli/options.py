"""Arguments that several verbs take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardwright.core.errors import InputError

_MODEL = "Hub id, a folder, a config file, or file.py:function returning a model and an example batch."

Model = Annotated[str, Argument(metavar="MODEL", help=f"A {_MODEL}")]
Source = Annotated[str, Argument(metavar="SOURCE", help=f"A checkpoint, a listing of shapes, a {_MODEL}")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write the result to this file.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def require_other_file(output: Path, source: str) -> None:
    if output.resolve() == Path(source).resolve():
        raise InputError(f"-o {output} would replace the file that is being read.")
