"""Trains small models split and plain, and compares their losses and gradients."""

import copy
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from shardwright.core.plan import Plan
from shardwright.core.selftest import Comparison
from shardwright.core.verification import relative_error
from shardwright.core.workload import Precision
from shardwright.torch.api import parallelize, plan
from shardwright.torch.batch import Batch
from shardwright.torch.models.losses import own_loss
from shardwright.torch.parallel_model import Split
from shardwright.torch.selftest.small_models import RULES, small_batch, small_model
from shardwright.torch.verify.compare import gradient_errors, run_unsplit, tolerance
from shardwright.torch.verify.determinism import full_precision

RANKS = 4
LEARNING_RATE = 0.01


class Case(NamedTuple):
    family: str
    precision: Precision
    options: dict[str, Any]

    @property
    def name(self) -> str:
        named = ("pp", "tp", "dp", "cp", "ep", "recompute")
        words = (f"{option}={value}" if option in named else value for option, value in self.options.items())
        return " ".join([self.family, self.precision, *words])


# The likeliest uses come first, since the last are lost if time runs out.
CASES = (
    Case("llama", "fp32", {"pp": 2, "dp": 2, "state": "sharded", "schedule": "1f1b"}),
    Case("llama", "bf16", {"tp": 2, "dp": 2, "state": "fully-sharded", "recompute": "full"}),
    Case("gpt2", "fp32", {"pp": 2, "tp": 2, "schedule": "zero-bubble"}),
    Case("mixtral", "fp32", {"pp": 2, "dp": 2, "ep": 2, "state": "replicated"}),
    Case("t5", "fp32", {"pp": 4, "schedule": "interleaved", "recompute": "full"}),
    Case("bert", "fp32", {"tp": 2, "dp": 2, "state": "replicated"}),
    Case("llama", "fp32", {"cp": 2, "tp": 2, "recompute": "full"}),
    Case("mixtral-dense", "bf16", {"dp": 4, "state": "sharded"}),
    Case("gpt2", "bf16", {"pp": 4, "schedule": "gpipe"}),
    Case("t5", "fp32", {"tp": 4}),
)
SHARED_CARD_CASES = CASES[:4]  # gloo differs from NCCL only in how tensors travel


def compare(case: Case, device: torch.device, backend: str) -> Comparison:
    """Compares two steps, on unpadded and then padded rows. The update between them shows if ranks share weights."""
    model = small_model(case.family)
    plain, limit = copy.deepcopy(model).to(device), tolerance(model, case.precision)
    split = parallelize(model, _plan_once(model, case), device=device)
    unpadded = _step_errors(split, plain, small_batch(padded=False))
    torch.optim.SGD(split.parameters(), LEARNING_RATE).step()
    torch.optim.SGD(plain.parameters(), LEARNING_RATE).step()
    split.zero_grad()
    padded = _step_errors(split, plain, small_batch(padded=True))
    errors = {f"{name}, unpadded": error for name, error in unpadded.items()}
    errors |= {f"{name}, padded": error for name, error in padded.items()}
    where, error = max(errors.items(), key=lambda item: item[1])
    return Comparison(error, where, limit, split.backend, backend)


def _plan_once(model: nn.Module, case: Case) -> Plan:
    """Plans on rank 0, for H100s. That runs on any device, so every machine checks the same plans."""
    made: list[Any] = [None]
    if dist.get_rank() == 0:
        rules = RULES[case.family] if "tp" in case.options else None
        options: dict[str, Any] = {"pp": 1, "tp": 1, "dp": 1, "ep": 1, "microbatch": 2, "rules": rules} | case.options
        made = [plan(model, small_batch(padded=False), devices=f"{RANKS}xh100", precision=case.precision, **options)]
    dist.broadcast_object_list(made)
    found = made[0].unpadding  # models so small are faster with their padding, but larger ones are not
    return replace(made[0], unpadding=found and replace(found, enabled=True))


def _step_errors(split: Split, plain: nn.Module, batch: dict[str, torch.Tensor]) -> dict[str, float]:
    """The largest error over the ranks, of the loss and of each parameter; infinite if no rank holds it."""
    share = {name: tensor.chunk(split.dp_size)[split.dp_rank] for name, tensor in batch.items()}
    with full_precision():
        loss = split.forward_backward(**share).item()
        whole = [(Batch.of(batch), 1.0)]
        plain_loss, gradients = run_unsplit(plain, own_loss, whole, split.device, split.plan.workload.precision)
    own = {"the loss": relative_error(loss, plain_loss), **gradient_errors(split.named_parameters(), gradients)}
    ranks = [own] * dist.get_world_size()
    dist.all_gather_object(ranks, own)
    names = dict.fromkeys(chain(*ranks, gradients))
    return {name: max((errors[name] for errors in ranks if name in errors), default=float("inf")) for name in names}
