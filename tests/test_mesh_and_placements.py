"""`Mesh` and the placements against JAX's shardings, and the collectives between placements against closed forms."""

from itertools import product
from math import prod

import jax
import numpy as np
import pytest
from hlo import QUICKLY, collectives, make_mesh
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from shardwright.core.mesh import Mesh
from shardwright.core.partition_specs import placements_of
from shardwright.core.placement import PARTIAL, REPLICATE, Redistribution, Shard, collective_between
from shardwright.sharding.collective_traffic import Collective, redistribute, total_traffic

jax.config.update("jax_num_cpu_devices", 8)

ROWS, COLUMNS, FUSED_ROWS = Shard(0, (24,)), Shard(1, (8,)), Shard(0, (8,))
SIZE_BYTES = 24 * 8 * 4
AXES = st.permutations("abc")
MESHES = st.builds(
    lambda axes, sizes: Mesh(dict(zip(axes, sizes, strict=True))),
    AXES,
    st.sampled_from([sizes for sizes in product((1, 2, 3, 4), repeat=3) if prod(sizes) <= 8]),
)


def jax_windows(mesh, spec, shape):
    """The entries of each dimension that JAX gives each rank."""
    theirs = make_mesh(**mesh)
    windows = NamedSharding(theirs, P(*spec)).devices_indices_map(shape)
    return [
        [list(range(size)[window]) for size, window in zip(shape, windows[device], strict=True)]
        for device in theirs.devices.flat
    ]


@given(MESHES, AXES, st.integers(1, 3))
def test_coordinates_and_groups_are_jaxs(mesh, axes, count):
    windows = jax_windows(mesh, axes, tuple(mesh[axis] for axis in axes))
    assert windows == [[[mesh.coordinate(rank, axis)] for axis in axes] for rank in range(mesh.size)]
    # The ranks that differ only along some axes hold the same shard of a tensor that is sharded over the others.
    replicas = [tuple(rank for rank, its in enumerate(windows) if its[count:] == own[count:]) for own in windows]
    assert [mesh.group(rank, *axes[:count]) for rank in range(mesh.size)] == replicas
    assert mesh.groups(*axes[:count]) == sorted(set(replicas))


@given(MESHES, AXES, st.lists(st.sampled_from([0, 1, None]), min_size=3, max_size=3), st.integers(1, 3))
def test_a_specs_placements_give_each_rank_what_jax_does(mesh, axes, dims, factor):
    spec = tuple(tuple(axis for axis, its in zip(axes, dims, strict=True) if its == dim) for dim in (0, 1))
    shape = (factor * mesh.size, mesh.size)
    for rank, expected in enumerate(jax_windows(mesh, spec, shape)):
        held = [list(range(size)) for size in shape]
        for axis, placement in placements_of(spec, shape, mesh).items():
            if placement != REPLICATE:
                entries = held[placement.dim]
                [span] = Shard(0, (len(entries),)).spans(len(entries), mesh.coordinate(rank, axis), mesh[axis])
                held[placement.dim] = entries[span.start : span.stop]
        assert held == expected


@given(st.integers(1, 8), st.integers(1, 3), st.integers(1, 3))
def test_a_shard_by_segment_is_jaxs_shard_of_the_unfused_tensor(ranks, pieces, factor):
    segment = factor * ranks
    entries = np.arange(pieces * segment).reshape(pieces, segment)
    for rank, (_, columns) in enumerate(jax_windows(Mesh(tp=ranks), (None, "tp"), entries.shape)):
        spans = Shard(0, (segment,)).spans(entries.size, rank, ranks)
        assert [list(span) for span in spans] == entries[:, columns].tolist()


def test_placements_ignore_what_check_reports_as_an_error():
    placements = placements_of((("nowhere", "b"), "b", "a"), (24, 8), Mesh(a=2, b=2))
    assert placements == {"a": REPLICATE, "b": ROWS}


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize(
    ("source", "target", "kind", "shards_sent"),
    [
        (REPLICATE, REPLICATE, None, lambda n: 0),
        (REPLICATE, ROWS, None, lambda n: 0),
        (ROWS, ROWS, None, lambda n: 0),
        (ROWS, REPLICATE, "all-gather", lambda n: n - 1),
        (ROWS, FUSED_ROWS, "all-gather", lambda n: n - 1),
        (ROWS, COLUMNS, "all-to-all", lambda n: (n - 1) / n),
        (PARTIAL, ROWS, "reduce-scatter", lambda n: n - 1),
        (PARTIAL, REPLICATE, "all-reduce", lambda n: 2 * (n - 1)),
    ],
)
def test_the_collective_between_two_placements_and_its_bytes(source, target, kind, shards_sent, ranks):
    assert collective_between(source, target) == kind
    traffic = total_traffic(redistribute({"tp": source}, {"tp": target}, Mesh(tp=ranks).degree, SIZE_BYTES))
    assert traffic.collectives == ({kind: 1} if kind else {})
    assert traffic.bytes_per_device == shards_sent(ranks) * SIZE_BYTES / ranks


def test_the_backward_collective_is_the_forward_ones_transpose():
    assert Redistribution(ROWS, REPLICATE, partial_gradient=True).backward.collective == "reduce-scatter"
    assert Redistribution(PARTIAL, ROWS).backward.collective == "all-gather"
    assert Redistribution(ROWS, COLUMNS).backward.collective == "all-to-all"
    assert Redistribution(PARTIAL, REPLICATE).backward.collective is None


def test_hsdp_sums_over_replicas_only_what_the_reduce_scatter_leaves():
    mesh, stored = Mesh(dp=2, fsdp=3, tp=4), {"dp": REPLICATE, "fsdp": ROWS, "tp": COLUMNS}
    assert redistribute(stored | {"dp": PARTIAL, "fsdp": PARTIAL}, stored, mesh.degree, SIZE_BYTES) == [
        Collective("reduce-scatter", SIZE_BYTES // 4, ranks=3),
        Collective("all-reduce", SIZE_BYTES // 12, ranks=2),
    ]


@pytest.mark.parametrize(
    ("source", "target"),
    [(("a",), ()), (("a",), (None, "a")), ((("a", "b"),), ()), (("a", "b"), ("a",)), (("a",), ("a", "b"))],
)
def test_resharding_takes_the_collectives_that_xla_compiles(source, target):
    mesh, array = Mesh(a=2, b=4), jax.ShapeDtypeStruct((24, 8), "float32")
    before, after = (NamedSharding(make_mesh(**mesh), P(*spec)) for spec in (source, target))
    compiled = jax.jit(lambda x: x, in_shardings=before, out_shardings=after).lower(array).compile(QUICKLY)
    theirs = list(collectives(compiled.as_text(), mesh.size))
    placements = (placements_of(spec, array.shape, mesh) for spec in (source, target))
    ours = total_traffic(redistribute(*placements, mesh.degree, SIZE_BYTES))
    assert list(ours.collectives) == [kind for kind, *_ in theirs]
    assert ours.bytes_per_device == sum(sent_bytes for _, _, sent_bytes, _ in theirs)
