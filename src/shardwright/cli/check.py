"""`shardwright check`, which finds the faults in sharding rules."""

from typing import Annotated, Any

import typer
from typer import Option

from shardwright import api
from shardwright.cli.options import Batch, Form, Json, MeshSizes, Output, Seq, Source, TargetSeq, require_other_file
from shardwright.cli.terminal import FAILED, progress, show_notes, show_result
from shardwright.core.errors import InputError
from shardwright.core.files import write_text
from shardwright.core.sharding_rules import write_rule_file


def check(
    source: Source,
    rules: Annotated[
        str, Option(metavar="FILE", help="Rules, specs or a MaxText config, as JSON or YAML; or file.py:name.")
    ],
    mesh: MeshSizes,
    match: Annotated[
        str | None, Option(help="The dialect: window, search, fullmatch, logical, tp_plan or specs.")
    ] = None,
    optimizer: Annotated[str, Option(help="adamw, adamw-fused, adafactor or sgd.")] = "adamw",
    batch: Batch = None,
    seq: Seq = None,
    target_seq: TargetSeq = None,
    to: Form = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Find the faults in sharding rules, the bytes on each device and, given a model, the traffic."""
    from shardwright.export.rules import form_of, format_rules
    from shardwright.formats.rules import read_rules
    from shardwright.report.check import render_check

    if to and not output:
        raise InputError("--to says what to write to a file, so it needs -o FILE.")
    form = form_of(to, output)
    require_other_file(output, source, rules)
    chosen: Any = optimizer
    with progress() as say:
        parsed = read_rules(rules, match)
        result = api.check(
            source, parsed, mesh, optimizer=chosen, batch=batch, seq=seq, target_seq=target_seq, progress=say
        )
    notes = list(result.notes)
    if output and result.ok:
        write = write_text if form == "python" else write_rule_file
        write(output, format_rules(parsed, result.specs, form))
    elif output:
        notes.append(f"{output} was not written, because of the errors.")
    show_result(result, render_check, as_json)
    show_notes(notes)
    if not result.ok:
        raise typer.Exit(FAILED)
