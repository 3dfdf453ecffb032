"""The numbers that a loss returns beside itself, joined over microbatches and replicas as the loss is."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from shardwright.torch.runtime.microbatches import Microbatch
from shardwright.torch.runtime.rank_coordination import Ranks


def joined_metrics(
    ranks: Ranks, microbatches: Sequence[Microbatch], made: Mapping[tuple[int, int], torch.Tensor]
) -> dict[str, torch.Tensor]:
    """`made` has this rank's results, by microbatch and op. Every rank gets the same, on the host."""
    own: dict[str, float] = defaultdict(float)
    for number, microbatch in enumerate(microbatches if ranks.coordinate("tp") == 0 else ()):
        program = microbatch.pipeline.program
        for name, op in program.outputs.items():
            is_own = microbatch.pipeline.device_of(op) == ranks.pp_rank and microbatch.weight != 0
            if is_own and program.graph.ops[op].rematerialized:  # no stage has had a reason to compute it
                own[name] += microbatch.weight * microbatch.total(program.nodes[op]).item()
            else:
                own[name] += microbatch.weight * made[number, op].item() if is_own else 0.0
    every = ranks.share(dict(own))
    names = dict.fromkeys(name for each in every for name in each)
    return {name: torch.tensor(sum(each.get(name, 0.0) for each in every), device="cpu") for name in names}
