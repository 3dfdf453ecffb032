"""The ways to join what a step's microbatches have made beside their losses."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardwright.torch.program import facts
from shardwright.torch.runtime.broadcasts import relay
from shardwright.torch.runtime.microbatches import Microbatch
from shardwright.torch.runtime.rank_coordination import Ranks

Made = Mapping[tuple[int, int], torch.Tensor]  # this rank's results, by microbatch and op
Join = Callable[[Ranks, Sequence[Microbatch], Made], Any]


def own_outputs(
    ranks: Ranks, microbatches: Sequence[Microbatch], made: Made
) -> Iterator[tuple[Microbatch, str, torch.Tensor]]:
    """Those of this rank's stages, by name."""
    for number, microbatch in enumerate(microbatches):
        program = microbatch.pipeline.program
        for name, op in program.outputs.items():
            if microbatch.pipeline.device_of(op) == ranks.pp_rank and microbatch.weight != 0:
                is_unused = program.graph.ops[op].rematerialized  # no stage has had a reason to compute it
                yield microbatch, name, microbatch.total(program.nodes[op]) if is_unused else made[number, op]


def joined_metrics(ranks: Ranks, microbatches: Sequence[Microbatch], made: Made) -> dict[str, torch.Tensor]:
    """Numbers, joined over microbatches and replicas as the loss is. Every rank gets the same, on the host."""
    own = defaultdict(float, {name: 0.0 for each in microbatches for name in each.pipeline.program.outputs})
    for microbatch, name, value in own_outputs(ranks, microbatches if ranks.rank == ranks.stage_ranks[0] else (), made):
        own[name] += microbatch.weight * value.item()
    every = ranks.share(dict(own))
    names = dict.fromkeys(name for each in every for name in each)
    return {name: torch.tensor(sum(each.get(name, 0.0) for each in every), device="cpu") for name in names}


def joined_rows(ranks: Ranks, microbatches: Sequence[Microbatch], made: Made) -> dict[str, torch.Tensor]:
    """Tensors with a row for each example. Every rank gets those of its replica."""
    parts: dict[str, list[torch.Tensor]] = defaultdict(list)
    for number, microbatch in enumerate(microbatches):
        pipeline = microbatch.pipeline
        for name, op in pipeline.program.outputs.items():
            spec = facts(pipeline.program.nodes[op]).spec
            assert spec is not None
            tensor = made.get((number, op))
            if tensor is None:
                tensor = torch.empty(microbatch.sizes.shape(spec.shape), dtype=spec.dtype, device=spec.device)
            relay(ranks, tensor, pipeline.device_of(op))
            parts[name] += [] if microbatch.is_filler else [tensor]
    return {name: torch.cat(tensors) for name, tensors in parts.items() if tensors}
