"""Captures the model's outputs, for `predict`. A made-up loss sums them, which keeps them in the graph."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import CaptureError
from shardwright.torch.batch import Batch
from shardwright.torch.internals import leaf_paths, tree_leaves
from shardwright.torch.nodes import spec
from shardwright.torch.program import ROWS, Lengths, Program, set_results


def capture_outputs(
    capture: Callable[..., Program], model: nn.Module, _: object, batch: Batch, lengths: Lengths
) -> Program:
    """`outputs` names those that have a row for each example. A model that returns one tensor calls it ``""``."""
    names: list[str] = []

    def sum_of_outputs(model: nn.Module, /, **keywords: Any) -> torch.Tensor:
        members = {str(name): value for name, value in _by_name(model(**keywords)).items()}
        tensors = filter(torch.is_tensor, tree_leaves(members))
        kept = {name: tensor for name, tensor in zip(leaf_paths(members), tensors, strict=True) if tensor.ndim}
        if not kept:
            raise CaptureError("The model returns no tensor with a row for each example. For its loss, use evaluate.")
        names[:] = kept
        return torch.stack([torch.nansum(tensor, dtype=torch.float32) for tensor in kept.values()]).sum()

    program = capture(model, sum_of_outputs, batch, lengths)
    if not any(op.kind == "nansum" for op in program.graph.ops):
        raise CaptureError("The model's call is opaque, and returns more than tensors. For its loss, use evaluate.")
    sums = [op for op in program.graph.ops if op.kind == "nansum"][-len(names) :]
    rows, outputs = ROWS if program.signature.has_rows else batch.rows, {}
    for name, op in zip(names, sums, strict=True):
        if op.inputs and not op.rematerialized and program.graph.ops[op.inputs[0]].sendable:
            node = program.nodes[op.inputs[0]]
            if spec(node).shape[0] == rows:
                outputs[name] = node
    set_results(program.fx_graph, outputs=outputs)
    return program


def _by_name(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, Mapping):
        return output
    if torch.is_tensor(output):
        return {"": output}
    return vars(output) if hasattr(output, "__dict__") else dict(enumerate(output))
