"""Runs `verify`: the unsplit model in this process, and the split one in ranks that torchrun starts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from shardwright.core.errors import InputError, summary
from shardwright.core.plan import Plan
from shardwright.core.verification import RankResult, Rounding, Verification
from shardwright.report.text import counted
from shardwright.torch.api import local_device, parallelize
from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.collectives import AxisGroup
from shardwright.torch.frozen_models import with_planned_frozen_models
from shardwright.torch.launcher import MAX_RANKS, report_progress, run_ranks
from shardwright.torch.model_state import find_slots
from shardwright.torch.models.loading import Loaded, load_with_weights
from shardwright.torch.models.losses import loss_of_kind
from shardwright.torch.nodes import is_random, where
from shardwright.torch.parallel_model import require_match
from shardwright.torch.passes import PassContext, with_passes
from shardwright.torch.program import Program
from shardwright.torch.randomness import seeded
from shardwright.torch.runtime.microbatches import Microbatcher
from shardwright.torch.storage.distributed_writer import writing_safetensors
from shardwright.torch.verify.compare import (
    WeightedBatches,
    gradient_digests,
    gradient_errors,
    largest,
    run_unsplit,
    tolerance,
)
from shardwright.torch.verify.determinism import full_precision, without_randomness
from shardwright.torch.verify.measure import measure
from shardwright.torch.verify.rounding_error import own_roundings

# The files in a temporary folder through which the launching process hands the reference to its ranks.
_WEIGHTS, _BATCH, _GRADIENTS = "weights.safetensors", "batch.safetensors", "gradients.safetensors"


def verify(source: str, plan: Plan, progress: Callable[[str], None]) -> Verification:
    if plan.cluster.size > MAX_RANKS:
        raise InputError(f"verify starts every rank on this machine, {MAX_RANKS} at most. Use --dry-run RANK.")
    plan = replace(plan, dp_pinned=bool(plan.model.opaque) and plan.dp > 1)  # each replica gets a share
    with TemporaryDirectory(prefix="shardwright-") as directory:
        folder = Path(directory)
        progress(f"Loading {source} with its weights")
        loaded = load_with_weights(source, plan)
        progress("Running the unsplit model")
        loss, mixing, parts = _write_reference(loaded, plan, folder)
        weights, limit = loaded.weights, tolerance(loaded.model, plan.workload.precision, roundings=1)
        del loaded
        torch.cuda.empty_cache()
        ranks, threads = plan.cluster.size, plan.cluster.device(0).threads
        progress(f"Starting {counted(ranks, 'process', 'processes')}")
        results = run_ranks(partial(_run_rank, source, plan, folder), ranks, threads, progress)
        found = Verification(plan, weights, mixing, loss, limit, tuple(results))
        if found.may_be_rounding:
            progress("Running the unsplit model in a wider dtype, to tell rounding from a fault")
            for rounding in _measure_rounding(source, plan, parts, loss, folder):
                if (found := replace(found, rounding=rounding)).passed:
                    break
        return found


def _measure_rounding(
    source: str, plan: Plan, parts: WeightedBatches, value: float, folder: Path
) -> Iterator[Rounding]:
    loaded = _load_as_reference(source, plan, folder)
    loss, reference = (
        without_randomness(loss_of_kind(plan.model.loss, loaded.loss)),
        (value, load_file(folder / _GRADIENTS)),
    )
    return own_roundings(loaded.model, loss, parts, local_device(plan), plan.workload.precision, reference, plan.tp > 1)


def _write_reference(loaded: Loaded, plan: Plan, folder: Path) -> tuple[float, str | None, WeightedBatches]:
    model, loss = loaded.model, without_randomness(loss_of_kind(plan.model.loss, loaded.loss))
    models = require_match(model, loss, plan, plan.cluster.size)
    slots = find_slots(models)
    if any(slot.get().is_meta for slot in slots.values()):
        raise InputError("verify needs real weights, but the model is on the meta device.")
    cpu = torch.device("cpu")
    unsharded: dict[str, Any] = {"sharded": False, "fully_sharded": False, "shard_degree": None}
    unsharded |= {"dp": 1, "cp": 1, "ep": 1, "experts": ()}
    whole_plan = replace(
        plan, cluster=plan.cluster.along_pipeline(plan.mesh.replicas), microbatch_pinned=True, **unsharded
    )
    shards = plan.shards({name: parameter.shape for name, parameter in models.named_parameters()})
    context = PassContext(AxisGroup(plan.tp), shards, unpad=plan.unpads)
    microbatcher = Microbatcher(
        models, loss, whole_plan, -1, with_passes(capture, context), lambda name: slots[name].get()
    )
    models.to(cpu)
    batch = Batch.of(loaded.example | loaded.padding).to(cpu)
    if batch.rows != plan.workload.batch:
        batch = batch.resized(plan.workload.batch, microbatcher.cut(batch).whole.pipeline.program.signature.batched)
    cutting = microbatcher.cut(batch)
    microbatches, first = cutting.weighed(batch.rows, sum(cutting.labels)), cutting.whole
    draw = next(filter(is_random, first.pipeline.program.nodes), None)
    if draw is not None:
        raise InputError(f"verify cannot turn off the randomness of {where(draw)}. Pass that draw in the batch.")
    if plan.microbatches > 1 and any(call.draws for call in first.pipeline.program.opaque_calls):
        raise InputError("verify can repeat Python's and NumPy's draws only if a replica's batch is one microbatch.")
    accumulates = first.pipeline.program.mixing is not None and len(microbatches) > 1
    parts = [(microbatch.batch, microbatch.weight) for microbatch in microbatches] if accumulates else [(batch, 1.0)]
    _save({name: slot.get() for name, slot in slots.items()}, folder / _WEIGHTS)
    _save(_shares(batch, first.pipeline.program, plan), folder / _BATCH)
    try:
        models.to(local_device(plan))
        with full_precision():
            value, gradients = run_unsplit(model, loss, parts, local_device(plan), plan.workload.precision)
    except Exception as error:
        raise InputError(f"The unsplit model fails on its example: {summary(error)}") from error
    if not (abs(value) < float("inf") and 0 < max(map(largest, gradients.values()), default=0) < float("inf")):
        raise InputError(
            f"Nothing to compare with: the unsplit loss is {value}, and its gradients are zero or not finite."
        )
    _save(gradients, folder / _GRADIENTS)
    return value, first.pipeline.program.graph.mixing if accumulates else None, parts


def _shares(batch: Batch, program: Program, plan: Plan) -> dict[str, torch.Tensor]:
    """Each replica's tensors. Only in an example of ours do all rows have equally many images."""
    rows, is_whole = plan.microbatches * plan.microbatch, bool(program.mixing and program.mixing.indivisible)

    def share(replica: int, tensor: torch.Tensor, has_rows: bool) -> torch.Tensor:
        if is_whole and tensor.ndim and plan.model.config is None:
            return tensor[:0] if replica else tensor
        each = rows * len(tensor) // batch.rows if has_rows or (is_whole and tensor.ndim) else None
        return tensor if each is None else tensor[replica * each : (replica + 1) * each]

    pairs = list(enumerate(zip(batch.tensors, program.signature.batched, strict=True)))
    return {f"{replica} {index}": share(replica, *pair) for replica in range(plan.dp) for index, pair in pairs}


def _save(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    """Saves copies, because safetensors refuses tensors that share memory."""
    copies = {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    with writing_safetensors(path):
        save_file(copies, path)


def _load_as_reference(source: str, plan: Plan, folder: Path) -> Loaded:
    """Loads the model again and gives it the reference's weights, since a user's function need not be deterministic."""
    loaded = load_with_weights(source, plan)
    slots = find_slots(with_planned_frozen_models(loaded.model, loaded.loss, plan))
    for name, tensor in load_file(folder / _WEIGHTS).items():
        if not torch.equal(own := slots[name].get().detach(), tensor.to(own.device)):  # it may be expanded
            own.copy_(tensor)
    return loaded


def _run_rank(source: str, plan: Plan, folder: Path) -> RankResult:
    """Compares one rank's gradients with the reference's, and then measures its step."""
    report_progress("Loading the model in each process")
    loaded, tensors = _load_as_reference(source, plan, folder), load_file(folder / _BATCH)
    example, loss = Batch.of(loaded.example), loss_of_kind(plan.model.loss, loaded.loss)
    report_progress("Running the split model")
    split = parallelize(loaded.model, plan, loss=without_randomness(loss))
    split._expect_shares()
    batch = example.keywords([tensors[f"{split.dp_rank} {at}"] for at in range(len(example.tensors))])
    with full_precision(), seeded(cuda=False):
        value = split.forward_backward(**batch).item()
    errors = gradient_errors(split.named_parameters(), load_file(folder / _GRADIENTS))
    digests = gradient_digests(split.named_parameters())
    split.zero_grad()
    # The prediction is for training as it really runs, so measure with dropout on, and on full rows as planned.
    report_progress("Measuring the time and the memory of a step")
    split = parallelize(loaded.model, plan, loss=loss)
    split._expect_shares()
    batch |= {name: loaded.example[name][torch.arange(len(batch[name])) % example.rows] for name in loaded.padding}
    step_s, peak_bytes = measure(split, batch, plan.workload.optimizer)
    with split.record() as timeline:
        split.forward_backward(**batch)
    spans = [span for span in timeline if span.device == plan.mesh.coordinate(split.rank, "pp")]
    device = torch.cuda.get_device_name(split.device) if split.device.type == "cuda" else "cpu"
    return RankResult(value, errors, digests, step_s, peak_bytes, device, split.backend, spans)
