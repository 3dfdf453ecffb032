"""One rank of `verify`, as torchrun starts it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from shardwright.core.plan import Plan
from shardwright.core.verification import RankResult
from shardwright.torch.api import parallelize
from shardwright.torch.batch import Batch
from shardwright.torch.launcher import report_progress, serve
from shardwright.torch.models.losses import loss_of_kind
from shardwright.torch.program import LossFunction
from shardwright.torch.verify.compare import gradient_digests, gradient_errors
from shardwright.torch.verify.job import Folder, full_precision, load_for, restore_weights
from shardwright.torch.verify.measure import measure
from shardwright.torch.verify.steady import steady


def check_rank(
    model: nn.Module,
    loss: LossFunction,
    plan: Plan,
    shares: Sequence[dict[str, Any]],
    reference: Mapping[str, torch.Tensor],
    padding: Collection[str] = (),
) -> RankResult:
    """`padding` names the masks that pad the shares, where the plan is for full rows."""
    report_progress("Running the split model")
    split = parallelize(model, plan, loss=steady(loss))
    split._expect_shares()
    with full_precision():
        value = split.forward_backward(**shares[split.dp_rank]).item()
    errors, digests = gradient_errors(split.named_parameters(), reference), gradient_digests(split.named_parameters())
    split.zero_grad()
    # The prediction is for training as it really runs, so measure with dropout on.
    report_progress("Measuring the time and the memory of a step")
    split = parallelize(model, plan, loss=loss)
    split._expect_shares()
    batch = shares[split.dp_rank] | {name: torch.ones_like(shares[split.dp_rank][name]) for name in padding}
    step_s, peak_bytes = measure(split, batch, plan.workload.optimizer)
    with split.record() as timeline:
        split.forward_backward(**batch)
    spans = [span for span in timeline if span.device == plan.mesh.coordinate(split.rank, "pp")]
    device = torch.cuda.get_device_name(split.device) if split.device.type == "cuda" else "cpu"
    return RankResult(value, errors, digests, step_s, peak_bytes, device, split.backend, spans)


def main(directory: str, source: str) -> dict[str, Any]:
    report_progress("Loading the model in each process")
    folder = Folder(Path(directory))
    plan = Plan.load(folder.plan)
    loaded = load_for(source, plan)
    restore_weights(loaded.model, folder)
    tensors = load_file(folder.batch)
    example, loss = Batch.of(loaded.example), loss_of_kind(plan.model.loss, loaded.loss)
    positions = range(len(example.tensors))
    shares = [example.keywords([tensors[f"{replica} {at}"] for at in positions]) for replica in range(plan.dp)]
    return asdict(check_rank(loaded.model, loss, plan, shares, load_file(folder.gradients), loaded.padding))


if __name__ == "__main__":
    serve(main)
