"""`plan` and `parallelize`: where capture, search and runtime meet."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.files import PathLike
from shardwright.core.plan import ModelRecord, Plan
from shardwright.core.schedule import ScheduleName
from shardwright.core.state_sharding import State
from shardwright.core.workload import Optimizer, Precision, Workload
from shardwright.cost.device_catalogue import cluster_of, parse_cluster
from shardwright.formats.lengths import LengthsSource, read_lengths
from shardwright.formats.rules import read_rules
from shardwright.formats.stages_file import parse_stages, read_stages
from shardwright.pipeline.performance_model import Recompute
from shardwright.report import notebook
from shardwright.report.progress import announcing
from shardwright.search.mesh_candidates import candidate_meshes
from shardwright.search.mesh_search import GraphAt
from shardwright.search.out_of_memory_advice import find_remedy
from shardwright.search.pinned_options import Pins, SplitName
from shardwright.search.plain_fsdp import plain_fsdp
from shardwright.search.planner import make_plan, runner_up
from shardwright.torch.batch import Batch
from shardwright.torch.calibrate.local_cluster import local_cluster
from shardwright.torch.capture import CPU, collecting_seldom
from shardwright.torch.device_redirection import values_on
from shardwright.torch.model_state import model_fingerprint, model_record, weights_dtype
from shardwright.torch.models.bf16_weights import Bf16Weights
from shardwright.torch.models.example_lengths import with_lengths, with_widths
from shardwright.torch.models.loading import Loaded
from shardwright.torch.models.losses import own_loss
from shardwright.torch.models.positional_to_keywords import as_keywords, require_takes
from shardwright.torch.parallel_model import Split
from shardwright.torch.planned_model import PlannedModel
from shardwright.torch.planning_graphs import PlanningGraphs
from shardwright.torch.profile import device_to_profile
from shardwright.torch.program import LossFunction
from shardwright.torch.storage.stored_ties import untie_as_planned


def plan(
    model: nn.Module,
    example: Mapping[str, Any] | Sequence[Any] | torch.Tensor,
    *,
    devices: str | int | PathLike,
    loss: LossFunction | None = None,
    batch: int | None = None,
    lengths: LengthsSource | None = None,
    seq: int | None = None,
    target_seq: int | None = None,
    optimizer: Optimizer = "adamw",
    precision: Precision = "fp32",
    compile: bool = False,
    profile: bool = False,
    pp: int | None = None,
    tp: int | None = None,
    rules: Any = None,
    dp: int | None = None,
    cp: int | None = None,
    ep: int | None = None,
    state: State | None = None,
    shard_degree: int | None = None,
    microbatch: int | None = None,
    schedule: ScheduleName | None = None,
    stages_per_device: int | None = None,
    recompute: Recompute | None = None,
    split: SplitName | None = None,
    stages: PathLike | Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
) -> notebook.Plan:
    """Chooses how to split `model`, in its present mode, for batches like `example`.

    The model may be on the meta device. This never communicates and is deterministic, so every rank may call it.
    With `profile` it times the model here, so call it on one rank and broadcast the result.
    The keywords are the flags of `shardwright plan`; docs/reference.md describes them.
    """
    record = model_record(model, type(model).__name__)
    keywords = as_keywords(model, loss, example)
    rows = Batch.of(keywords).rows if batch is None else batch
    workload = Workload(rows, optimizer, precision, compile, seq, target_seq)
    if lengths is not None:
        keywords, workload = with_lengths(model, keywords, workload, read_lengths(lengths))
    elif seq or target_seq:
        raise InputError("seq and target_seq truncate lengths=. Without that, the example gives them: leave them out.")
    else:
        workload = with_widths(model, keywords, workload)
    pieces = None
    if stages is not None:
        pieces = read_stages(stages) if isinstance(stages, str | os.PathLike) else parse_stages(stages, "stages")
    parsed = None if rules is None else read_rules(rules)
    pins = Pins(
        pp,
        tp,
        dp,
        microbatch,
        schedule,
        stages_per_device,
        recompute,
        split,
        pieces,
        state,
        parsed,
        shard_degree,
        cp,
        ep,
    )
    with announcing("Capturing the model and searching"):
        found = plan_model(model, keywords, loss, record, find_cluster(devices), workload, pins, profile)
    return notebook.Plan(**vars(found))


def parallelize(
    model: nn.Module,
    plan: Plan,
    *,
    loss: LossFunction | None = None,
    weights: PathLike | Sequence[PathLike] | None = None,
    device: str | torch.device | None = None,
    timeout_s: float = 1800,
) -> Split:
    """Keeps this rank's part of `model` and returns the object that trains it. Every rank must call this.

    `weights` is a Hub id or a checkpoint, of which each rank reads its own part. The model may be on the meta device.
    To continue a peft adapter, it is the adapter's folder, or a list of the base and that folder.
    A plan for `bf16-true` casts the model, and from then on the floating-point inputs that it is called with.
    Parameters that other ranks hold lose their values here. `device` defaults to this rank's GPU if the plan is for
    GPUs, and to the CPU if not. A rank gives up after waiting `timeout_s` for another.
    """
    if not isinstance(plan, Plan):
        raise InputError(f"Expected a Plan, not a {type(plan).__name__}. Use shardwright.Plan.load(path) for a file.")
    if loss is None and plan.model.loss != "model":
        reason = "with loss=fn" if plan.model.loss == "custom" else "with a stand-in, since the model returned no loss"
        raise InputError(f"The plan was made {reason}. To train, pass loss=fn, where fn(model, **batch) is a scalar.")
    if device is None and plan.cluster.platform == "cuda" and not torch.cuda.is_available():
        warnings.warn(f"The plan is for {plan.cluster}, but there is no GPU here. Running on the CPU.", stacklevel=2)
    if not plan.estimate.fits and not plan.edits:
        warnings.warn(f"The plan is predicted to run out of memory. {plan.remedy or ''}".strip(), stacklevel=2)
    where = local_device(plan) if device is None else torch.device(device)
    if where.type == "cuda":
        where = torch.device("cuda", torch.cuda.current_device()) if where.index is None else where
        torch.cuda.set_device(where)
    if weights is not None:
        untie_as_planned(model, plan)
    # Another model than the plan's is left as it is, for all ranks to refuse together.
    if plan.workload.precision == "bf16-true" and model_fingerprint(model) == plan.model.fingerprint:
        Bf16Weights(model).cast()
    with announcing(f"Joining the other ranks{f' and reading {weights}' if weights else ''}"):
        return Split(model, plan, loss or own_loss, weights, where, timeout_s)


def local_device(plan: Plan) -> torch.device:
    if plan.cluster.platform == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device(
        "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % torch.cuda.device_count()
    )


def find_cluster(devices: str | int | PathLike) -> Cluster:
    """Like `parse_cluster`, but a bare count means this machine's GPUs, or its CPU if it has none."""
    threads = torch.get_num_threads() if dist.is_initialized() or "WORLD_SIZE" in os.environ else None  # we are a rank
    if not str(devices).strip().isdecimal():
        return parse_cluster(str(devices), threads)
    if not torch.cuda.is_available():
        return cluster_of(int(str(devices)), "cpu", threads)
    return local_cluster(int(str(devices)))


@collecting_seldom()
def plan_model(
    model: nn.Module,
    example: Mapping[str, Any],
    loss: LossFunction | None,
    record: ModelRecord,
    cluster: Cluster,
    workload: Workload,
    pins: Pins,
    profile: bool = False,
    load_with_lora: Callable[[int], Loaded] | None = None,
) -> Plan:
    """`load_with_lora` builds another such model with adapters of a rank, so that they can be advised."""
    candidate_meshes(cluster, workload, pins)  # refuses what it can before any time goes into capturing
    if loss is not None:
        require_takes(loss, example)
    device = device_to_profile(cluster) if profile else CPU
    batch = Batch.of(example)
    batch = replace(batch, tensors=tuple(values_on(device, tensor) for tensor in batch.tensors))
    if batch.rows == 1 and workload.batch > 1:  # a size of 1 cannot be symbolic
        batch = batch.resized(2, batch.may_be_batched)

    made_up = record.config is not None

    def graphs_with(precision: Precision, lora: int | None) -> GraphAt:
        if lora and load_with_lora is None:
            raise InputError("Only the command line adds adapters.")
        other = load_with_lora(lora) if lora and load_with_lora else Loaded(model, dict(example), record, loss)
        changed = replace(workload, precision=precision)
        return PlannedModel(other.model, other.loss, batch, device, cluster, changed, pins, made_up).graph

    def plan_with(parts: PlanningGraphs) -> Plan:
        about = replace(record, loss=parts.loss_kind, mixing=parts.whole.graph.mixing, dtype=weights_dtype(model))
        about = replace(about, opaque=tuple(dict.fromkeys(call.description for call in parts.whole.opaque_calls)))
        about = replace(about, frozen={name: model_fingerprint(each) for name, each in parts.frozen.items()})
        graph_at = parts.profiled if profile else parts.graph
        found = make_plan(graph_at, about, cluster, workload, parts.pins, parts.graph, advise=False)
        if about.opaque:  # unless the user has chosen a size, a batch of any size stays whole
            found = replace(found, microbatch_pinned=pins.microbatch is not None, dp_pinned=(pins.dp or 1) > 1)
        microbatch = parts.pins.microbatch if about.mixing else None
        plain = plain_fsdp(lambda rows, timed: parts.plain(rows, timed and profile), cluster, workload, microbatch)
        return replace(found, plain_fsdp=runner_up(plain))

    planned = PlannedModel(model, loss, batch, device, cluster, workload, pins, made_up)
    found = planned.use(plan_with)
    if found.estimate.fits:
        return found
    return replace(found, remedy=find_remedy(cache(planned.graph), cluster, workload, planned.pins, graphs_with))
