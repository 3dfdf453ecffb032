"""How data-parallel replicas share the model state: not at all (DDP), the optimizer's (ZeRO-1), or all of it (FSDP)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardwright.core.mesh import Mesh

State = Literal["replicated", "sharded", "fully-sharded"]


class StateSharding(NamedTuple):
    state: State = "replicated"
    degree: int = 1  # the replicas that share one copy

    @property
    def is_full(self) -> bool:
        return self.state == "fully-sharded"

    def divide(self, mesh: Mesh) -> Mesh:
        """The same ranks, with `dp` as two axes. Those along `dp_shard` share one copy of the state."""
        return Mesh(pp=mesh.pp, dp_replicate=mesh.dp // self.degree, dp_shard=self.degree, tp=mesh.tp)


REPLICATED = StateSharding()


@dataclass(frozen=True)
class ShardedBlock:
    """Fully sharded parameters that a stage gathers together, and whose gradients it reduce-scatters together."""

    parameters: tuple[str, ...]
    keeps_weights: bool = False  # they are gathered once a step, and not for each pass
    keeps_gradients: bool = False  # they are reduced once a step, and not for each microbatch
