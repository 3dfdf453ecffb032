"""From an unmodified module to a `Program` that runs, and to a `Graph` that describes it. No weights are allocated."""

import torch
from torch import nn

from shardwright.torch.capture.describe import describe
from shardwright.torch.capture.export import export
from shardwright.torch.capture.lower import lower
from shardwright.torch.capture.nodes import is_random, prune
from shardwright.torch.capture.pitfalls import UsesLen, symbolic_len
from shardwright.torch.capture.simplify import simplify
from shardwright.torch.capture.weighting import weigh_loss
from shardwright.torch.capture.writes import isolate_writes
from shardwright.torch.program import LossFunction, Program
from shardwright.torch.state import Batch, find_slots


def capture(model: nn.Module, loss: LossFunction, batch: Batch, device: torch.device, any_length: bool) -> Program:
    """The number of rows is always symbolic. The other sizes are too with `any_length`, which takes longer."""
    slots = find_slots(model)
    try:
        trace = export(model, slots, loss, batch, device, any_length)
    except UsesLen:
        with symbolic_len():
            trace = export(model, slots, loss, batch, device, any_length)
    graph, signature = lower(trace, slots, batch)
    isolate_writes(graph, trace.reassigned)
    simplify(graph, signature.traced)
    mixing = weigh_loss(graph, signature)
    prune(graph)
    nodes, description = describe(graph, model, slots, trace.trained, signature, mixing)
    return Program(nodes, description, signature, mixing, any(map(is_random, nodes)))
