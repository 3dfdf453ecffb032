"""The flags that `plan` and `verify` share, and the step from those flags to a plan."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from shardwright.cli.options import Batch, Seq, TargetSeq
from shardwright.core.errors import InputError
from shardwright.core.plan import Plan
from shardwright.core.workload import EXAMPLES_PER_DEVICE, SAMPLE_ROWS, Workload, require_counts
from shardwright.cost.device_catalogue import parse_cluster
from shardwright.cost.gpu_data_sheets import CARDS


@dataclass(frozen=True)
class Flags:
    devices: Annotated[
        str | None,
        Option(
            help="COUNTxKIND (2xcpu, 8xh100), a count of this machine's devices, or a cluster file. "
            f"Kinds: cpu, {', '.join(CARDS)}."
        ),
    ] = None
    batch: Batch = None
    seq: Seq = None
    target_seq: TargetSeq = None
    lengths: Annotated[
        Path | None,
        Option(metavar="FILE", help="Real lengths, as CSV of prompt_tokens,answer_tokens. --seq truncates them."),
    ] = None
    precision: Annotated[
        str | None,
        Option(help="fp32 (default); bf16, under autocast; or bf16-true, with bf16 weights and optimizer state."),
    ] = None
    optimizer: Annotated[str | None, Option(help="adamw (default), adamw-fused, adafactor or sgd.")] = None
    lora: Annotated[
        int | None, Option(metavar="RANK", help="Train LoRA adapters on every linear layer but the head.")
    ] = None
    compile: Annotated[bool | None, Option("--compile", help="Run the stages through torch.compile.")] = None
    profile: Annotated[bool | None, Option("--profile", help="Time the model's blocks on this machine.")] = None
    pp: Annotated[int | None, Option(help="Pipeline-parallel degree. Searched if left out.")] = None
    tp: Annotated[int | None, Option(help="Tensor-parallel degree. Searched if left out.")] = None
    rules: Annotated[str | None, Option(metavar="FILE", help="Sharding rules for --tp. Default: derived.")] = None
    dp: Annotated[int | None, Option(help="Data-parallel degree. Searched if left out.")] = None
    cp: Annotated[int | None, Option(help="Context-parallel degree. Searched for long rows if left out.")] = None
    ep: Annotated[int | None, Option(help="Expert-parallel degree. Searched if left out.")] = None
    state: Annotated[
        str | None, Option(help="replicated (DDP), sharded (ZeRO-1) or fully-sharded (FSDP). Searched if left out.")
    ] = None
    shard_degree: Annotated[
        int | None, Option(help="Replicas that share one copy of sharded state (HSDP). Searched if left out.")
    ] = None
    microbatch: Annotated[int | None, Option(help="Examples per microbatch. Searched if left out.")] = None
    schedule: Annotated[
        str | None,
        Option(help="1f1b, interleaved, zero-bubble or gpipe, searched if left out; async or async-predict."),
    ] = None
    stages_per_device: Annotated[int | None, Option(help="Searched if left out.")] = None
    recompute: Annotated[
        str | None, Option(help="Activation checkpointing: none, selective or full. Default: as needed.")
    ] = None
    split: Annotated[str | None, Option(help="mixed (default), contiguous, blocks, even or parameters.")] = None
    stages: Annotated[Path | None, Option(metavar="FILE", help="Your own stages and their devices.")] = None


def with_flags(verb: Callable[..., None]) -> Callable[..., None]:
    """Shows typer one option for each field of `Flags`, in place of the verb's parameter `flags`."""
    own = inspect.signature(verb).parameters
    shared = inspect.signature(Flags).parameters

    def run(**options: Any) -> None:
        verb(flags=Flags(**{name: options.pop(name) for name in shared}), **options)

    parameters = [
        each for name, parameter in own.items() for each in (shared.values() if name == "flags" else [parameter])
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__name__, run.__doc__ = verb.__name__, verb.__doc__
    return run


def plan_from_flags(source: str, flags: Flags, progress: Callable[[str], None]) -> Plan:
    from shardwright.formats.lengths import read_lengths
    from shardwright.formats.model_config import read_config
    from shardwright.formats.rules import read_rules
    from shardwright.formats.stages_file import read_stages
    from shardwright.formats.user_code import names_python
    from shardwright.search.mesh_candidates import candidate_meshes
    from shardwright.search.pinned_options import Pins

    if flags.devices is None:
        raise InputError("Say which devices to plan for, as in --devices 2xcpu or --devices 8xh100.")
    if not flags.devices.strip().isdecimal():
        parse_cluster(flags.devices)  # so that a slip is refused before the wait for torch
    require_counts(lora=flags.lora)
    given: dict[str, Any] = {name: value for name, value in asdict(flags).items() if value is not None}
    lengths = read_lengths(given.pop("lengths")) if flags.lengths else None
    given |= {"stages": read_stages(flags.stages)} if flags.stages else {}
    given |= {"rules": read_rules(flags.rules)} if flags.rules else {}
    pins = Pins(**{name: given[name] for name in inspect.signature(Pins).parameters if name in given})
    if not names_python(source):
        progress(f"Reading {source}")
        read_config(source)

    progress("Loading torch")
    from shardwright.torch.api import find_cluster, plan_model
    from shardwright.torch.batch import Batch
    from shardwright.torch.models.example_lengths import with_lengths, with_widths
    from shardwright.torch.models.loading import adapted, load

    cluster = find_cluster(flags.devices)
    work = {name: given[name] for name in inspect.signature(Workload).parameters if name in given}
    work.setdefault("batch", EXAMPLES_PER_DEVICE * cluster.size)
    workload = Workload(**work)
    if not names_python(source):
        candidate_meshes(cluster, workload, pins)
    progress(f"Building {source} without weights")
    sizes = (SAMPLE_ROWS, None, None) if lengths else (2, flags.seq, flags.target_seq)
    share = None if lengths else workload.rows(pins.dp or 1)
    loaded = load(source, *sizes, weights=False, share=share)
    loaded = adapted(loaded, flags.lora) if flags.lora else loaded
    if names_python(source) and flags.batch is None:
        workload = replace(workload, batch=Batch.of(loaded.example).rows)
    example = loaded.example
    if lengths:
        example, workload = with_lengths(loaded.model, example, workload, lengths)
    elif names_python(source):
        workload = with_widths(loaded.model, example, workload)
    else:
        workload = replace(workload, seq=loaded.lengths.get("seq"), target_seq=loaded.lengths.get("target_seq"))
    progress(f"Capturing{' and timing' if flags.profile else ''} the model, and searching")
    return plan_model(
        loaded.model,
        example,
        loaded.loss,
        loaded.record,
        cluster,
        workload,
        pins,
        bool(flags.profile),
        load_with_lora=None if flags.lora else lambda rank: adapted(load(source, *sizes, False, share), rank),
    )


def choices_of(plan: Plan) -> dict[str, Any]:
    """The flags that fix a plan's mesh and schedule, with its values for them."""
    choices = {name: getattr(plan, name) for name in ("pp", "tp", "dp", "cp", "ep", "microbatch", "schedule", "state")}
    return choices | {"shard_degree": plan.state_sharding.degree}


def load_current(path: str, model: str | None, progress: Callable[[str], None]) -> Plan:
    """Loads a plan. If it was edited by hand, its stages are checked against the model and estimated again."""
    plan = Plan.load(path)
    if not plan.edits:
        return plan
    if plan.edits == {"parameters", "anything"}:
        raise InputError(f"{path}: a stage's parameters follow from its modules. Edit those, and leave these alone.")
    from shardwright.search.mesh_candidates import candidate_meshes
    from shardwright.search.pinned_options import Pins

    pins = Pins(**choices_of(plan), stages=plan.stages, cp_attention=plan.cp_attention)
    candidate_meshes(plan.cluster, plan.workload, pins)
    if plan.model.config is None and model is None:
        raise InputError(f"{path} was edited, and estimating it again needs the model. Pass --model file.py:function.")
    print(f"note: {path} was edited, so it is estimated again.", file=sys.stderr)
    progress("Capturing the model")
    from shardwright.torch.api import plan_model
    from shardwright.torch.models.example_lengths import with_widths
    from shardwright.torch.models.loading import load_planned
    from shardwright.torch.models.losses import loss_of_kind

    loaded = load_planned(plan, model)
    workload = plan.workload
    if loaded.record.config is None and not workload.lengths:
        workload = with_widths(loaded.model, loaded.example, workload)
        if plan.workload.seq not in (None, workload.seq) or plan.workload.target_seq not in (None, workload.target_seq):
            raise InputError(
                f"{path}: the lengths come from your own example, and {model} has others. Make seq and target_seq null."
            )
    loss = loss_of_kind("custom", loaded.loss) if plan.model.loss == "custom" else None
    if plan.tp > 1:
        pins = replace(pins, rules=plan.shards({name: p.shape for name, p in loaded.model.named_parameters()}))
    again = plan_model(loaded.model, loaded.example, loss, loaded.record, plan.cluster, workload, pins)
    return replace(again, microbatch_pinned=plan.microbatch_pinned, dp_pinned=plan.dp_pinned)
