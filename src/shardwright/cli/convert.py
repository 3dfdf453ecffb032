"""`shardwright convert`, which rewrites a checkpoint as safetensors."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardwright import api
from shardwright.cli.options import Json
from shardwright.cli.terminal import progress, show, show_json, show_notes
from shardwright.core.names import size_text
from shardwright.report.text import counted, plain


def convert(
    source: Annotated[str, Argument(metavar="SOURCE", help="A checkpoint or a Hub id.")],
    destination: Annotated[Path, Argument(metavar="DESTINATION", help="The safetensors file to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the destination if it exists.")] = False,
    as_json: Json = False,
) -> None:
    """Write a checkpoint as safetensors, bit for bit."""
    with progress() as say:
        say(f"Reading {source}")
        written = api.convert(source, destination, overwrite=overwrite, progress=say)
    if as_json:
        show_json(written.to_dict())
    else:
        show(plain(f"Wrote {counted(len(written), 'tensor')}, {size_text(written.size_bytes)}, to {destination}."))
    show_notes(written.notes)
