"""`shardwright shard`, which derives sharding rules for a model."""

from typing import Annotated

from typer import Option

from shardwright import api
from shardwright.cli.options import Batch, Form, Json, MeshSizes, Output, Seq, Source, TargetSeq, require_other_file
from shardwright.cli.terminal import progress, show, show_json, show_notes
from shardwright.core.files import parse_json, write_text
from shardwright.core.sharding_rules import write_rule_file


def shard(
    source: Source,
    mesh: MeshSizes,
    batch: Batch = None,
    seq: Seq = None,
    target_seq: TargetSeq = None,
    devices: Annotated[
        str | None, Option(help="COUNTxKIND or a cluster file, to predict time and memory for. Default: A100s.")
    ] = None,
    optimizer: Annotated[str, Option(help="adamw, adamw-fused, adafactor or sgd.")] = "adamw",
    to: Form = None,
    output: Output = None,
    as_json: Json = False,
) -> None:
    """Derive sharding rules: tensor parallel from a model, FSDP from shapes alone."""
    from shardwright.export.rules import form_of, format_rules
    from shardwright.report.check import render_check
    from shardwright.sharding.check import Target

    form = form_of(to, output)
    require_other_file(output, source)
    target, example = Target(mesh, devices, optimizer), api.Example(batch, seq, target_seq)
    with progress() as say:
        rules, result = api.derive(source, target, example, say)
    text = format_rules(rules, result.specs, form)
    if output:
        write = write_text if form == "python" else write_rule_file
        write(output, text)
    if as_json:
        show_json({"rules": parse_json(rules.to_json(), "rules"), **result.to_dict()})
    elif output:
        show(render_check(result, derived=len(rules)))
    else:
        print(text, end="")
        show_notes(render_check(result, derived=len(rules)).plain.splitlines())
    show_notes(result.notes)
    if rules.by_segment and to in ("flat", "nested"):
        show_notes(["Specs cannot say that fused weights are to be split piece by piece."])
