"""`shardwright inspect`, which lists the tensors of a checkpoint or a model."""

from typing import Annotated

import typer

from shardwright import api
from shardwright.cli.options import Json, Output, Source, require_other_file
from shardwright.cli.terminal import progress, show_json, show_notes
from shardwright.core.files import write_text
from shardwright.export.shapes import format_shapes
from shardwright.report.param_tree import render_tree


def inspect(
    source: Source,
    to: Annotated[str | None, typer.Option(help="nested or flat JSON, or a TensorFlow-style listing.")] = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Show names, shapes and dtypes, reading headers only."""
    require_other_file(output, source)
    with progress() as say:
        say(f"Reading {source}")
        tree = api.inspect(source)
    text = format_shapes(tree, to or "nested") if to or output else None
    if output and text:
        write_text(output, text)
    if as_json:
        show_json(tree.to_dict())
    elif text and not output:
        print(text, end="")
    else:
        print(render_tree(tree))
    show_notes(tree.notes)
