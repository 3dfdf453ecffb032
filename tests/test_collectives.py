"""Moves between placements against the whole tensor, and the collectives of a step against closed forms."""

import copy
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracle import assert_same_step, split_and_twin
from torch import nn
from torch.testing import assert_close
from traffic import GATHERS, REDUCE_SCATTERS, calls_made

from shardwright.core.placement import PARTIAL, REPLICATE, Redistribution, Shard
from shardwright.pipeline.collective_buckets import ParameterLayout
from shardwright.torch.collectives import AxisGroup, Redistribute
from shardwright.torch.runtime.parameter_collectives import ParameterCollectives

SHAPE = 8, 5, 18
SHARDS = Shard(0, (8,)), Shard(1, (5,)), Shard(2, (18,)), Shard(2, (6, 3))  # over 3 ranks the first two are uneven


def local(whole, placement):
    """What this rank has of a tensor."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if isinstance(placement, Shard):
        indices = [index for span in placement.spans(whole.shape[placement.dim], rank, ranks) for index in span]
        return whole.index_select(placement.dim, torch.tensor(indices))
    return whole * (rank + 1) / sum(range(ranks + 1)) if placement == PARTIAL else whole.clone()


def as_backend(name):
    """Gloo has NCCL's calls too, though we gather and reduce-scatter pair by pair there."""
    return mock.patch.object(dist, "get_backend", return_value=name)


def every_move(backend):
    torch.manual_seed(0)
    group = AxisGroup(dist.get_world_size(), dist.get_rank(), dist.group.WORLD)
    whole, gradient = torch.randn(2, *SHAPE, dtype=torch.float64)
    moves = [Redistribution(*pair) for pair in product((REPLICATE, PARTIAL, *SHARDS), (REPLICATE, *SHARDS))]
    moves += [Redistribution(source, REPLICATE, partial_gradient=True) for source in (REPLICATE, *SHARDS)]
    names = {"all-reduce": "all_reduce", "all-gather": GATHERS, "all-to-all": "all_to_all_single"}
    for move in moves:
        leaf = local(whole, move.source).requires_grad_()
        with as_backend(backend), calls_made() as calls:
            length = SHAPE[move.source.dim] if isinstance(move.source, Shard) else 0
            result = Redistribute(group, move).redistribute(leaf.clone(), length)
            result.backward(local(gradient, move.backward.source))
        assert_close(result, local(whole, move.target), msg=str(move))
        assert_close(leaf.grad, local(gradient, move.backward.target), msg=str(move))
        kinds = [kind for kind in (move.collective, move.backward.collective) if kind]
        assert all(call[1] in names.get(kind, REDUCE_SCATTERS) for call, kind in zip(calls, kinds, strict=True))


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_every_move_between_placements_takes_its_one_collective(workers, backend):
    workers.run(3, every_move, backend)


def mean_square(model, x):
    return model(x).square().mean()


def sent_in_a_step(state, backend):
    """What a rank sends round a ring, over the size of the weights."""
    torch.manual_seed(0)
    model, batch = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3))), {"x": torch.randn(4, 512)}
    split, twin = split_and_twin(model, batch, loss=mean_square, dp=2, state=state)
    with as_backend(backend), calls_made() as calls:
        assert_same_step(split, twin, batch, mean_square)
    halves = [(name, max(sizes) / 2) for _, name, _, sizes in calls if name != "all_gather"]  # that is the metadata
    sent_bytes = sum(2 * half if name == "all_reduce" else half for name, half in halves)
    return sent_bytes / sum(parameter.nbytes for parameter in twin.parameters())


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_zero1_sends_no_more_than_ddp(workers, backend):
    for state in "replicated", "sharded":
        assert workers.run(2, sent_in_a_step, state, backend) == pytest.approx([1, 1], rel=0.01)


class Awkward(nn.Module):
    """No size divides by 3, and one parameter has fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 5, 2).to(memory_format=torch.channels_last)
        self.phases, self.gain = nn.Parameter(torch.randn(5, dtype=torch.cfloat)), nn.Parameter(torch.ones(()))
        self.large, self.head = nn.Linear(5, 2**16 + 1), nn.Linear(2**16 + 1, 1)

    def forward(self, x):
        return self.head(self.large((self.convolution(x).flatten(1) * self.phases).real).tanh()) * self.gain


def train_awkward_shapes(backend):
    torch.manual_seed(0)
    batch = {"x": torch.randn(6, 2, 2, 2)}
    split, twin = split_and_twin(Awkward(), batch, loss=mean_square, dp=3, state="sharded")
    optimizers = [torch.optim.SGD(each.parameters(), lr=1e-5) for each in (split, twin)]
    for _ in range(3):  # gradients also add up from step to step
        with as_backend(backend):
            assert_same_step(split, twin, batch, mean_square)
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_zero1_on_shapes_that_do_not_divide(workers, backend):
    workers.run(3, train_awkward_shapes, backend)


def reductions_started_within_passes(state, options):
    """A convolution's gradient comes from autograd, and a linear layer's from our own kernel."""
    torch.manual_seed(0)
    block = [nn.Linear(512, 512), nn.Unflatten(1, (-1, 1)), nn.Conv1d(512, 512, 1), nn.Flatten()]
    model, batch = nn.Sequential(*block, *copy.deepcopy(block)), {"x": torch.randn(8, 512)}
    layout_of, start, run, started, places = ParameterLayout.of, AxisGroup.start, ParameterCollectives.run, [], []
    with mock.patch.object(ParameterLayout, "of", lambda *args: layout_of(*args[:-1], "cuda")):  # so nothing is copied
        split, twin = split_and_twin(model, batch, loss=mean_square, dp=2, state=state, microbatch=1, **options)

    def noting_place(collectives, action):
        places.append((action.overlaps, [kind for kind in started if kind != "all-gather"]))
        run(collectives, action)

    with (
        as_backend("nccl"),
        mock.patch.object(AxisGroup, "start", lambda *args: started.append(args[1]) or start(*args)),
        mock.patch.object(ParameterCollectives, "run", noting_place),
    ):
        assert_same_step(split, twin, batch, mean_square)
    return next(kinds for overlaps, kinds in places if overlaps)


@pytest.mark.parametrize(("state", "kind"), [("replicated", "all-reduce"), ("sharded", "reduce-scatter")])
@pytest.mark.parametrize(
    ("ranks", "options"), [(2, {}), (2, {"recompute": "full"}), (4, {"schedule": "zero-bubble", "split": "even"})]
)
def test_each_blocks_reduction_starts_before_the_last_pass_has_ended(workers, state, kind, ranks, options):
    assert workers.run(ranks, reductions_started_within_passes, state, options) == [[kind] * (8 // ranks)] * ranks
