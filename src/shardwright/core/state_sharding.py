"""How data-parallel replicas share the model state: not at all (DDP), the optimizer's (ZeRO-1), or all of it (FSDP)."""

from dataclasses import dataclass
from math import lcm
from typing import Literal, NamedTuple

from shardwright.core.mesh import Mesh

State = Literal["replicated", "sharded", "fully-sharded"]
Keeping = Literal["nothing", "weights", "gradients"]  # what all of FSDP's blocks keep whole. Gradients imply weights


class StateSharding(NamedTuple):
    state: State = "replicated"
    degree: int = 1  # the replicas that share one copy

    @property
    def is_full(self) -> bool:
        return self.state == "fully-sharded"

    def divide(self, mesh: Mesh) -> Mesh:
        """The same ranks, with the replicas as two axes. Those along `dp_shard` share one copy of the state."""
        return Mesh(pp=mesh.pp, dp_replicate=mesh.replicas // self.degree, dp_shard=self.degree, tp=mesh.tp)

    def divide_experts(self, mesh: Mesh, ep: int) -> Mesh:
        """Likewise for experts' weights. Those are cut over `ep` adjacent ranks, as others are over `tp`."""
        per_copy = lcm(self.degree * mesh.tp, ep) if self.degree > 1 else ep
        return Mesh(pp=mesh.pp, dp_replicate=mesh.stride("pp") // per_copy, dp_shard=per_copy // ep, tp=ep)


REPLICATED = StateSharding()


@dataclass(frozen=True)
class ShardedBlock:
    """Fully sharded parameters that a stage gathers together, and whose gradients it reduce-scatters together."""

    parameters: tuple[str, ...]
    keeps_weights: bool = False  # they are gathered once a step, and not for each pass
    keeps_gradients: bool = False  # they are reduced once a step, and not for each microbatch
