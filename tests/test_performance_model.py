"""The simulator's collectives against closed forms, and the three estimates against each other."""

from dataclasses import replace

import pytest
from toys import cluster, estimate_of, graph_of, layer

from shardwright.core.graph import Parameter
from shardwright.core.mesh import Mesh
from shardwright.core.state_sharding import REPLICATED, StateSharding
from shardwright.core.workload import Workload
from shardwright.cost import nccl_memory, optimizer
from shardwright.cost.time import COLLECTIVE_EFFICIENCY
from shardwright.pipeline.balancer import Assumptions, Balancer
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.schedules import Schedule
from shardwright.search.closed_form_estimate import ClosedFormEstimator
from shardwright.search.pinned_options import Pins

BLOCKS, SIZE_BYTES = 8, 2**20
GRAPH = graph_of([(layer(at)[0], Parameter((SIZE_BYTES // 4,), SIZE_BYTES)) for at in range(BLOCKS)])
WORKLOAD = Workload(4)  # two microbatches on each of two replicas. Each of a block's three passes takes a second


@pytest.fixture(autouse=True)
def no_nccl_buffers(monkeypatch):
    monkeypatch.setattr(nccl_memory, "GROUP_BYTES", 0)


def replicas(platform, all_reduce_s):
    """Two devices, between which a block's all-reduce takes so long."""
    toy = cluster(2, link_bytes_per_s=SIZE_BYTES / COLLECTIVE_EFFICIENCY / all_reduce_s)
    return replace(toy, devices=(replace(toy.devices[0], platform=platform),))


def simulated_and_estimated_s(devices, zero1):
    sharding = StateSharding("sharded", 2) if zero1 else REPLICATED
    model = PerformanceModel.on_mesh(GRAPH, devices, WORKLOAD, 1, Mesh(pp=1, dp=2, tp=1), sharding)
    estimated = ClosedFormEstimator([GRAPH], devices, WORKLOAD, Pins()).estimate(model.mesh, 1, sharding)
    return estimate_of(model, (), [0]).step_s, estimated.step_s


@pytest.mark.parametrize(
    ("platform", "all_reduce_s", "zero1", "exposed_s"),
    [
        ("cuda", 1, False, 1),  # only the last block's is not hidden
        ("cuda", 5, False, 2 + BLOCKS * 5 - BLOCKS * 2),  # the link is busy from the first block's backward pass on
        ("cuda", 1, True, BLOCKS / 2 + 1 / 2),  # all the all-gathers, and the last reduce-scatter
        ("cpu", 1, False, BLOCKS),  # a CPU hides nothing
        ("cpu", 1, True, BLOCKS),  # ZeRO-1 sends as much as DDP
    ],
)
def test_what_the_last_pass_hides_of_the_collectives(platform, all_reduce_s, zero1, exposed_s):
    simulated_s, estimated_s = simulated_and_estimated_s(replicas(platform, all_reduce_s), zero1)
    assert simulated_s == pytest.approx(2 * 3 * BLOCKS + exposed_s)
    assert estimated_s == pytest.approx(simulated_s, rel=0.03)


def test_a_change_to_one_term_reaches_the_simulator_the_closed_form_and_the_tables(monkeypatch):
    def all_three_s():
        devices = replicas("cpu", 1)
        model = PerformanceModel.on_mesh(GRAPH, devices, WORKLOAD, 1, Mesh(pp=1, dp=2, tp=1), REPLICATED)
        [(tabled_s, _)] = Balancer(model, model.cuts).patterned([0], Assumptions(None, Schedule))
        return *simulated_and_estimated_s(devices, zero1=False), tabled_s

    before = all_three_s()
    monkeypatch.setattr(optimizer, "update_s", lambda *_: 1.0)
    assert all_three_s() == pytest.approx([time_s + BLOCKS for time_s in before])
