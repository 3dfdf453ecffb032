"""A model's forward pass on one microbatch, described without any framework."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardwright.core.cluster import Arithmetic
from shardwright.core.errors import InputError
from shardwright.core.mesh import LayerAxes
from shardwright.core.placement import Shard
from shardwright.core.unpadding import Unpadding

EXPERT_LOAD = 1.5  # memory allows for a rank whose experts get so many times an even share of the tokens

CpAttention = Literal["all-to-all", "all-gather"]
"""Under context parallelism, a rank attends over all tokens with some heads, or fetches the keys that its own see."""


class Call(NamedTuple):
    """One run of a module. These outlast op names, so cuts are anchored on them.

    A module that uses its own parameters in several places can be cut there too: such a use counts as a call, whose
    path is the parameter's name.
    """

    path: str
    number: int = 1

    def __str__(self) -> str:
        return self.path if self.number == 1 else f"{self.path}@{self.number}"


@dataclass(frozen=True)
class Work:
    """What one pass of one op asks of a device."""

    flops: int = 0
    moved_bytes: int = 0
    kernels: int = 0
    dtype: Arithmetic = "fp32"  # of the values that the FLOPs are on
    measured_s: float | None = None  # if it has been profiled
    waiting_s: float = 0.0  # for a collective within the layer
    unfused_bytes: int = 0  # moved by kernels that run between its products, and so overlap none of the FLOPs
    idle_flops: int = 0  # what the device could have computed in the time that its products leave unused
    is_attention: bool = False  # a fused kernel, which takes a softmax between its products


@dataclass(frozen=True)
class Op:
    """One operation and its result. Ops refer to each other by their index in `Graph.ops`."""

    kind: str
    calls: tuple[Call, ...] = ()  # the calls in progress, outermost first
    inputs: tuple[int, ...] = ()
    parameters: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()  # tensors that the forward pass changes, and that this op reads or writes
    repeatable: bool = False  # neither random nor changing any state
    rematerialized: bool = False  # repeatable, and needs only the batch and copied parameters: each stage makes its own
    sendable: bool = True  # a tensor whose shape every rank can work out from the batch
    differentiable: bool = False
    defers: bool = False  # its weight gradient can be computed apart from the rest of its backward pass
    linear_layer: bool = False  # a trained one, which the runtime's own kernel runs
    reads_values: bool = True  # false if its backward pass is sure to need neither its operands nor its result
    lookup: bool = False  # it copies rows of a trained table, which its backward pass does not read
    reads_batch: bool = False
    fused_loss: bool = False  # a linear layer and its loss, whose first input is the layer's
    fusible: bool = False  # elementwise, a reduction or a view
    opaque: str | None = None  # if it runs as the user's own Python: which call it is, and why
    replayable: bool = True  # activation checkpointing may run it again, with its old random state and buffers

    result_bytes: int = 0
    view: bool = False  # the result lies in the memory of the first input, or of a parameter
    saves: tuple[int, ...] = ()  # ops whose results the backward pass needs
    saved_bytes: int = 0  # what else the backward pass needs
    scratch_bytes: int = 0  # what the backward pass allocates, its results included
    forward: Work = Work()
    backward: Work = Work()
    weight: Work = Work()  # the part that can be deferred, and which `backward` leaves out
    repeated_flops: int = 0  # of the backward pass, to compute again what the forward pass did not keep

    @property
    def passes(self) -> tuple[Work, Work, Work]:
        return self.forward, self.backward, self.weight

    @property
    def module(self) -> str:
        return self.calls[-1].path if self.calls else ""


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    size_bytes: int
    trained: bool = True  # neither frozen nor unused
    aliases: tuple[str, ...] = ()  # its other names, if it is tied
    cast_bytes: int = 0  # of its copy in a lower precision
    measured_update_s: float | None = None  # if the optimizer has been profiled
    only_in_bf16: bool = False  # it is in fp32, and every op that uses it first casts it
    experts: int = 0  # how many it holds along its first dimension, if they can be placed on ranks


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]  # in the order in which they run
    loss: int
    parameters: Mapping[str, Parameter]
    modules: tuple[str, ...] = ()  # every module's path, whether it runs or not
    module_aliases: Mapping[str, str] = field(default_factory=dict)  # from a module's other paths to that of its calls
    buffer_bytes: int = 0  # of all that every device holds and no optimizer does: buffers, the loss's own tensors
    example_bytes: int = 0  # of one row of the batch
    mixing: str | None = None  # why microbatching changes the result, if it does
    unpooled: str | None = None  # what the loss works out from the whole batch in a way that replicas cannot
    copied: tuple[str, ...] = ()  # small parameters that every device has
    tp: int = 1  # this is what one rank of a tensor-parallel group of that size runs
    shards: Mapping[str, Shard] = field(default_factory=dict)  # of the parameters that the group shards
    example_tokens: int = 0  # in one row of the batch, if it has text
    example_flops: float = 0.0  # of one row's forward and backward pass through the unsplit model
    unpadding: Unpadding | None = None
    cp: int = 1  # and of a context-parallel group,
    ep: int = 1  # and of an expert-parallel one
    cp_attention: CpAttention | None = None

    @property
    def axes(self) -> LayerAxes:
        return LayerAxes(self.tp, self.cp, self.ep)


def require_replicable(graph: Graph) -> None:
    if graph.unpooled:
        raise InputError(
            f"The loss needs {graph.unpooled} for the whole batch, and replicas can join only sums, means, maxima and "
            "minima. Write it in those, or plan without dp."
        )


def fingerprint(parameters: Iterable[tuple[str, Iterable[int]]]) -> str:
    """Identifies a model by the names and shapes of its distinct parameters."""
    listing = json.dumps(sorted((name, list(shape)) for name, shape in parameters))
    return hashlib.sha256(listing.encode()).hexdigest()[:16]
