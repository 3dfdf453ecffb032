"""Checks that the copies of each weight are still equal: those of replicas, of ties and of a tensor-parallel group.

Every call's note carries digests of a sample. Only when those differ, and before a save, are all values compared.
"""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from shardwright.core.errors import RankError
from shardwright.core.mesh import Group
from shardwright.core.names import abridge
from shardwright.torch.internals import has_values, in_place_version, is_plain_parameter
from shardwright.torch.model_state import checksum
from shardwright.torch.runtime.local_weights import Weights

SAMPLED_WEIGHTS, SAMPLED_VALUES = 4, 128  # in each call: weights of each group of ranks, and values of each weight
SWEEP_CALLS = 64  # the first call, and one in so many after it, sums all the values
_STRIDE = 2**31 - 1  # a prime, so that the sample jumps about a weight and still reaches all of it
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Key = TypeVar("Key", bound=Hashable)
Digests = dict[int, int]  # by a hash of the ranks that hold the copies


class _Sample(NamedTuple):
    values: dict[int, list[Tensor]]  # on the host, or on their way there
    arrived: torch.cuda.Event | None


class DivergenceCheck:
    def __init__(self, weights: Weights) -> None:
        self.weights, self.ranks = weights, weights.ranks
        groups: dict[tuple[Group, torch.dtype], list[str]] = defaultdict(list)
        for name in weights.local:
            weight, members = weights.working(name), weights.copy_holders(name)
            if len(members) > 1 and is_plain_parameter(weight) and has_values(weight):
                groups[members, weight.dtype].append(name)
        self._groups = [(hash(members), names) for (members, _), names in groups.items()]
        self._versions = [[0] * len(names) for _, names in self._groups]
        self._calls = 0  # since the start, or since copies were found to differ; alike on every rank
        self._late = self._taken = _Sample({}, None)

    def note(self) -> Digests:
        """Digests of the sample, and of how often each weight has been written since the last call."""
        digests: Digests = {}
        if not self._groups:
            return digests
        values: dict[int, list[Tensor]] = defaultdict(list)
        # Over NCCL the host runs ahead of the GPU. So as not to wait for it, a sample is read one call later.
        late = self.ranks.backend == "nccl"
        with torch.no_grad():
            for at, (key, names) in enumerate(self._groups):
                versions = [in_place_version(self.weights.slots[name].get()) for name in names]
                writes = [now - before for now, before in zip(versions, self._versions[at], strict=True)]
                self._versions[at] = versions
                digests[key] = hash((digests.get(key, 0), *writes)) if self._calls else 0
                sample = self._sample(names, writes)
                values[key].append(sample if sample.is_cpu else sample.to("cpu", non_blocking=late))
        self._taken = _Sample(values, torch.cuda.current_stream().record_event() if late else None)
        read = self._late if late else self._taken
        if read.arrived:
            read.arrived.synchronize()
        for key, samples in read.values.items():
            digests[key] = hash((digests[key], *(zlib.crc32(each.view(torch.uint8).numpy().data) for each in samples)))
        return digests

    def check(self, notes: Sequence[Digests]) -> None:
        """Takes every rank's note, and raises on all ranks if copies differ."""
        self._calls, self._late = self._calls + 1, self._taken
        if any(note != notes[0] for note in notes) and _disagreement(notes):
            self.require_equal()

    def require_equal(self) -> None:
        """Compares all values, through the host. All ranks must ask."""
        weights = self.weights
        with self.ranks.connected():
            names = (name for _, names in self._groups for name in names)
            own = {(name, weights.copy_holders(name)[0]): checksum(weights.own_values(name)) for name in names}
            differing = _disagreement(self.ranks.share(own))
        if differing:
            self._calls, self._late = 0, _Sample({}, None)
            first, other = next(iter(differing.values()))
            raise RankError(
                f"The copies of {abridge(list(dict.fromkeys(name for name, _ in differing)))} have diverged: ranks "
                f"{first} and {other} hold different values. Likely causes: a weight was changed on only some ranks, "
                "or initialised after parallelize with different seeds; an optimizer steps in a gradient hook, before "
                "the gradients are summed; or an update uses random numbers, or a norm of one rank's gradients in "
                "place of split.clip_grad_norm_. Every rank must change its copy alike."
            )

    def _sample(self, names: Sequence[str], writes: Sequence[int]) -> Tensor:
        """Of the weights whose turn it is, and of any that was written an unusual number of times."""
        values = self.weights.own_values
        if self._calls % SWEEP_CALLS == 0:
            return torch.stack([_sum_of_bits(values(name)) for name in names])
        usual = sorted(writes)[(len(writes) - 1) // 2]
        chosen = [names[(self._calls * SAMPLED_WEIGHTS + at) % len(names)] for at in range(SAMPLED_WEIGHTS)]
        chosen += [name for name, count in zip(names, writes, strict=True) if count not in (0, usual)]
        return torch.cat([_window(values(name), self._calls * _STRIDE) for name in chosen])


def _window(tensor: Tensor, number: int) -> Tensor:
    """A run of values in memory, so that a GPU joins many such windows in one kernel."""
    while not tensor.is_contiguous():
        tensor = tensor[number % len(tensor)]
    size = tensor.numel()
    length = min(size, SAMPLED_VALUES)
    return tensor.as_strided((length,), (1,), tensor.storage_offset() + number % (size - length + 1))


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """Integers that wrap around give the same sum in any order, and need no temporary."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    integers = _INTEGERS[real.itemsize]
    return real.detach().view(integers).sum(dtype=integers)


def _disagreement(by_rank: Iterable[Mapping[Key, int]]) -> dict[Key, tuple[int, int]]:
    """The keys that have different digests, each with two ranks that show it."""
    first: dict[Key, tuple[int, int]] = {}
    found: dict[Key, tuple[int, int]] = {}
    for rank, digests in enumerate(by_rank):
        for key, digest in digests.items():
            holder, its = first.setdefault(key, (rank, digest))
            if its != digest:
                found.setdefault(key, (holder, rank))
    return found
