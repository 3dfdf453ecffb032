"""Arguments that several verbs take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardwright.core.errors import InputError

_MODEL = "Hub id, a folder, a config file, or file.py:function returning a model and an example batch."

Model = Annotated[str, Argument(metavar="MODEL", help=f"A {_MODEL}")]
Source = Annotated[str, Argument(metavar="SOURCE", help=f"A checkpoint, a listing of shapes, a {_MODEL}")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write the result to this file.")]
PlanFile = Annotated[str, Argument(metavar="PLAN", help="A plan file.")]
Recapture = Annotated[str | None, Option(help="The model, as for `plan`, if the plan was made from Python code.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a page with the figures.")]
Trace = Annotated[Path | None, Option(metavar="FILE", help="Write the timeline for ui.perfetto.dev.")]
MeshSizes = Annotated[str, Option(help="The size of each axis, as in data=2,model=4.")]
Form = Annotated[str | None, Option(help="What to write: rules (default), flat or nested specs, or python.")]
Batch = Annotated[int | None, Option(help="Examples per optimizer step. Default: 8 a device, or the example's.")]
Seq = Annotated[int | None, Option(help="Input length. Default: 128.")]
TargetSeq = Annotated[int | None, Option(help="Target length of an encoder-decoder. Default: 128.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def require_other_file(output: Path | None, *sources: str) -> None:
    files = (file for source in sources for file in (source, source.rpartition(":")[0] or source))
    if output and output.resolve() in (Path(file).resolve() for file in files):
        raise InputError(f"Writing {output} would replace the file that is being read.")


def require_folder(output: Path | None) -> None:
    """Refuses an output that could not be written, before minutes go into measuring."""
    if output and not output.resolve().parent.is_dir():
        raise InputError(f"Cannot write {output}: no such folder.")


def require_distinct(*outputs: Path | None) -> None:
    files = [output.resolve() for output in outputs if output]
    if len(set(files)) < len(files):
        raise InputError("Two outputs have the same file. Give each its own.")
