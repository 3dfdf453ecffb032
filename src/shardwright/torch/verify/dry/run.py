"""Two training steps of one rank, with the tensors of the second one counted."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError, summary
from shardwright.core.plan import Plan
from shardwright.core.schedule import is_asynchronous
from shardwright.core.verification import DryRun
from shardwright.cost.optimizer import updates_all_at_once
from shardwright.torch.capture import CPU, collecting_seldom
from shardwright.torch.capture.autocast_overrides import autocast_rules_of
from shardwright.torch.internals import fake_job
from shardwright.torch.models.loading import load_planned
from shardwright.torch.models.losses import loss_of_kind
from shardwright.torch.parallel_model import require_match
from shardwright.torch.profile.updates import OPTIMIZERS
from shardwright.torch.verify.dry.fake_runtime import DrySplit
from shardwright.torch.verify.dry.kernels import without_values
from shardwright.torch.verify.measure import peak_tensor_bytes, resident_tensors


def require_rank(rank: int, cluster: Cluster) -> None:
    if not 0 <= rank < cluster.size:
        raise InputError(f"There is no rank {rank}: those of {cluster} are 0 to {cluster.size - 1}.")


@collecting_seldom()
def dry_run(source: str, plan: Plan, rank: int, progress: Callable[[str], None]) -> DryRun:
    require_rank(rank, plan.cluster)
    if is_asynchronous(plan.schedule):
        raise InputError(
            "A dry run steps one batch at a time, so it would miss an asynchronous plan's stashed weights."
        )
    if plan.model.opaque:
        raise InputError(
            f"A dry run has no values, which an opaque call may need ({plan.model.opaque[0]}). Use verify."
        )
    if dist.is_initialized():
        raise InputError("A dry run makes up its own job, so it cannot run in a process that has joined one.")
    progress(f"Building {source} without weights")
    loaded = load_planned(plan, source)
    loss = loss_of_kind(plan.model.loss, loaded.loss)
    require_match(loaded.model, loss, plan, plan.cluster.size)
    uncompiled = replace(plan, workload=replace(plan.workload, compile=False))  # compiled kernels need real memory
    with fake_job(rank, plan.cluster.size), autocast_rules_of(plan.cluster.platform, CPU):
        try:
            progress(f"Placing the parameters of rank {rank}")
            with warnings.catch_warnings(action="ignore"):  # they advise a training script, and there is none
                split = DrySplit(loaded.model, uncompiled, loss, None, CPU, timeout_s=1)
            peak_bytes = _count_step(split, split.share_like(loaded.example), progress)
        except Exception as error:
            return DryRun(plan, rank, error=summary(error))
    return DryRun(plan, rank, peak_bytes, split.stepped_microbatches)


def _count_step(split: DrySplit, batch: dict[str, Any], progress: Callable[[str], None]) -> int:
    name = split.plan.workload.optimizer
    foreach = updates_all_at_once(name, split.plan.cluster.platform)  # as torch would choose on the plan's devices
    optimizer = OPTIMIZERS[name](split.parameters(), foreach=foreach)

    def step() -> None:
        split.forward_backward(**batch)
        with without_values():
            optimizer.step()
        optimizer.zero_grad()

    progress("Capturing the model, and taking a first step")
    step()
    progress("Counting the tensors of a second step")
    return peak_tensor_bytes(step, resident_tensors(split, optimizer, batch), split.fake_counterparts(batch))
