"""Plans for a `Trainer`, from the batches of its first step."""

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather_object
from torch import nn
from torch.nn import functional

from shardwright.core.errors import CaptureError, InputError
from shardwright.core.plan import Plan
from shardwright.torch.api import plan
from shardwright.torch.batch import Batch
from shardwright.torch.internals import tree_map
from shardwright.torch.models.example_batches import IGNORED
from shardwright.torch.program import LossFunction
from shardwright.torch.runtime.microbatches import on_host


def plan_together(
    model: nn.Module,
    loss: LossFunction,
    batches: Sequence[Mapping[str, Any]],
    keywords: Mapping[str, Any],
    args: Any,
) -> Plan:
    """Every process passes its own batches. The first plans, on the largest of them all."""
    every = gather_object([tree_map(on_host, max(batches, key=_size_bytes))])
    outcome: Any = None
    try:
        if args.process_index == 0:
            outcome = _plan(model, loss, max(every, key=_size_bytes), len(batches), args.world_size, keywords)
    except InputError as error:
        broadcast_object_list([(CaptureError if isinstance(error, CaptureError) else InputError)(str(error))])
        raise
    [outcome] = broadcast_object_list([outcome])
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def longest_row(trainer: Any) -> int:
    """The `max_length` of the arguments or of the collator, as far as the model takes it. 0 if there is none."""
    longest = getattr(trainer.args, "max_length", None) or getattr(trainer.data_collator, "max_length", None) or 0
    return min(longest, getattr(getattr(trainer.model, "config", None), "max_position_embeddings", None) or longest)


def widened(batch: Mapping[str, Any], length: int) -> Mapping[str, Any]:
    """With more padding, so that the plan's memory holds for later rows that are longer."""
    mask = batch.get("attention_mask")
    if not (torch.is_tensor(mask) and mask.ndim == 2 and mask.shape[1] < length):
        return batch
    return {
        name: functional.pad(each, (0, length - mask.shape[1]), value=IGNORED if name.endswith("labels") else 0)
        if torch.is_tensor(each) and each.shape == mask.shape
        else each
        for name, each in batch.items()
    }


def _size_bytes(batch: Mapping[str, Any]) -> int:
    return sum(tensor.nbytes for tensor in Batch.of(batch).tensors)


def _plan(
    model: nn.Module,
    loss: LossFunction,
    example: Mapping[str, Any],
    accumulated: int,
    processes: int,
    keywords: Mapping[str, Any],
) -> Plan:
    """A microbatch lies within one batch, and is all of it if the model mixes examples."""
    rows = Batch.of(example).rows
    keywords = {"batch": rows * accumulated * processes, **keywords}
    planned = partial(plan, model, example, loss=loss, **keywords)
    if "microbatch" in keywords:
        found = planned()
        if found.model.mixing and found.microbatch != rows:
            raise InputError(f"The model mixes examples ({found.model.mixing}), so leave microbatch out of the plan.")
        return found
    whole = planned(microbatch=rows)
    if whole.microbatch != rows:  # its batches cannot be cut or joined, so a replica has been given them all as one
        replicas = keywords.get("dp") or processes // prod(keywords.get(axis) or 1 for axis in ("pp", "cp", "tp"))
        return planned(microbatch=rows, dp=replicas, batch=rows * replicas)
    if whole.model.mixing or (whole.pp == 1 and whole.estimate.fits):
        return whole
    return free if (free := planned()).microbatch < rows else whole
