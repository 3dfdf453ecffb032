"""What the ranks send each other, over which connections, and the memory that plans budget for those."""

import copy
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracle import assert_close, assert_same_step, backward, planned_once, split_and_twin
from test_runtime import Tied, tokens
from torch import nn
from traffic import calls_made

import shardwright.torch as swt
from shardwright import RankError
from shardwright.core.mesh import Mesh
from shardwright.core.verification import DryRun
from shardwright.cost.device_catalogue import parse_cluster
from shardwright.cost.nccl_memory import GROUP_BYTES, PEER_BYTES
from shardwright.pipeline.process_groups import Connections
from shardwright.report.summary import verdict
from shardwright.torch.runtime import rank_coordination
from shardwright.torch.runtime.failure_diagnosis import cause, is_lost_touch
from shardwright.torch.runtime.object_all_gather import FIRST_NOTE_BYTES, ObjectAllGather

# In the form that torch gives NCCL's errors.
NCCL_ERROR = "NCCL error in: ProcessGroupNCCL.cpp:3690, {}, NCCL version 2.28.9\n{}\nLast error:\n{}"
OUT_OF_MEMORY = NCCL_ERROR.format(
    "unhandled cuda error", "ncclUnhandledCudaError: Call to CUDA function failed.", "Cuda failure 2 'out of memory'"
)
PEER_GONE = NCCL_ERROR.format(
    "remote process exited or there was a network error",
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.",
    "socketProgress: Connection closed by remote peer",
)


def squares(model, x):
    return model(x).square().mean()


def blocks(count, *between):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 8), *between, nn.Linear(8, 4)) for _ in range(count))).double()


def rows(count=8):
    return {"x": torch.randn(count, 4, generator=torch.Generator().manual_seed(count)).double()}


def collectives(calls):
    return [call[1] for call in calls if call[1] != "transfer"]


def steady_calls(pins, knows_replicas):
    """The collectives of a step, an evaluation and a clipping, each with its number of ranks; and the results."""
    rules = {"rules": [(r".*\.0\.weight", ("model", None)), (".*", None)]} if pins.get("tp") else {}
    split, _ = split_and_twin(blocks(2, nn.Dropout()), rows(), squares, microbatch=2, **pins, **rules)
    batch = {"x": rows()["x"].chunk(split.dp_size)[split.dp_rank]} if knows_replicas else rows()
    split.forward_backward(**batch)
    found, results = [], []
    for call in split.forward_backward, split.evaluate, lambda x: split.clip_grad_norm_(0.1):
        with calls_made() as calls:
            results.append(call(**batch).item())
        found.append([(call[1], len(call[0])) for call in calls if call[1] != "transfer"])
    return found, results


def test_a_plain_pipeline_makes_one_collective_a_call(workers):
    first, second = workers.run(2, steady_calls, {"pp": 2}, False)
    assert first == second and first[0] == [[("all_gather", 2)]] * 3


@pytest.mark.parametrize(
    ("pins", "knows_replicas"),
    [({"pp": 2, "dp": 2, "state": "replicated"}, False), ({"tp": 2, "dp": 2, "state": "sharded"}, True)],
)
def test_any_layout_meets_on_the_host_once_a_call_and_agrees_bit_for_bit(workers, pins, knows_replicas):
    first, *others = workers.run(4, steady_calls, pins, knows_replicas)
    assert [results for _, results in others] == [first[1]] * 3
    assert [calls.count(("all_gather", 4)) for calls in first[0]] == [1, 1, 1]
    assert {name for calls in first[0] for name, size in calls if size == 4} == {"all_gather"}


def streamed_calls():
    split, _ = split_and_twin(blocks(2), rows(), squares, schedule="async", microbatch=4)
    losses = split.stream([rows()] * 4, torch.optim.SGD(split.parameters(), lr=0.1), max_grad_norm=1.0)
    next(losses)
    with calls_made() as calls:
        steps = [next(losses) for _ in range(3)]  # two that admit a batch, and one that finds none
    return len(steps), collectives(calls)


def test_a_stream_makes_one_collective_a_step(workers):
    assert workers.run(2, streamed_calls) == [(3, ["all_gather"] * 3)] * 2


def freeze_where_held():
    split, twin = split_and_twin(blocks(2), rows(), squares, split="even")
    assert_same_step(split, twin, rows(), squares)
    for each in split, twin:
        each.zero_grad()
        for name, parameter in each.named_parameters():
            parameter.requires_grad_(name != "1.0.weight")
    counts = []
    for _ in range(2):
        with calls_made() as calls:
            assert_same_step(split, twin, rows(), squares)
        counts.append(len(collectives(calls)))
    return counts


def test_a_changed_freezing_costs_one_more_collective_once(workers):
    assert workers.run(2, freeze_where_held) == [[2, 1]] * 2


def large_notes():
    notes, counts = ObjectAllGather(dist.group.WORLD, 2), []
    items = ["short", "long" * FIRST_NOTE_BYTES]
    for recurring in False, True, True:
        with calls_made() as calls:
            assert notes.exchange(items[dist.get_rank()], recurring) == items
        counts.append(len(calls))
    return counts


def test_notes_grow_to_fit_what_recurs(workers):
    assert workers.run(2, large_notes) == [[2, 2, 1]] * 2


def connections_used(calls):
    """The groups that had collectives, and the directions of transfers."""
    return {(call[1] == "transfer", *call[0]) for call in calls if call[1] not in ("new_group", "all_gather")}


def open_and_use(pp, dp):
    model = Tied(seed=dist.get_rank())
    model.blocks[1].append(nn.BatchNorm1d(tokens()["tokens"].shape[1]))
    plan = planned_once(model, tokens(), pp=pp, dp=dp, microbatch=1, split="even")
    with calls_made() as used:
        split = swt.parallelize(model, plan)
        split.forward_backward(**tokens())
        split.clip_grad_norm_(1.0)
        split.evaluate(**tokens())
    own, connections = split._ranks, Connections.planned(plan)
    with calls_made() as opened:
        own.connect(connections)
    assert connections_used(call for call in used if call[1] != "destroy_process_group") == connections_used(opened)
    peers = {rank for call in opened if call[1] == "transfer" for rank in call[0]} - {own.rank}
    groups = {tuple(call[0]) for call in opened if call[1] == "all_reduce"} | {own.pp_ranks}
    assert (len(groups), len(peers)) == (connections.groups(own.pp_rank), len(connections.peers(own.pp_rank)))
    return [buffer.tolist() for buffer in model.buffers()]


@pytest.mark.parametrize(("pp", "dp"), [(4, 1), (2, 2)])
def test_a_split_uses_only_the_connections_that_it_opened_and_its_plan_counts(workers, pp, dp):
    first, *others = workers.run(4, open_and_use, pp, dp)
    assert others == [first] * 3


def predict_along_a_chain():
    split, twin = split_and_twin(blocks(3), rows(), squares, split="even")
    with calls_made() as calls:
        assert_close(split.predict(rows()["x"]), twin(rows()["x"]))
    assert collectives(calls) == ["all_gather"] * 2  # the first call also settles the freezing
    return sorted({rank for call in calls if call[1] == "transfer" for rank in call[0]})


def test_outputs_are_relayed_between_neighbours(workers):
    assert workers.run(3, predict_along_a_chain) == [[0, 1], [0, 1, 2], [1, 2]]


def only_a_tied_weight():
    torch.manual_seed(0)
    model = Tied().double()
    stages = [{"device": 0, "modules": ["embed"]}, {"device": 1, "modules": ["blocks", "head"]}]
    plan, expected = planned_once(model, tokens(), dp=2, state="sharded", stages=stages), copy.deepcopy(model)
    assert len(plan.stages[0].parameters) == 1
    for _ in range(2):
        loss = swt.parallelize(model, plan, timeout_s=60).forward_backward(**tokens())
    assert loss.item() == pytest.approx(backward(expected, tokens()))


def test_all_ranks_make_the_replicas_group_of_a_device_that_holds_only_a_tie(workers):
    workers.run(4, only_a_tied_weight)


def run_out_of_memory():
    split, _ = split_and_twin(blocks(2), rows(), squares, kind="cpu")
    failure = dist.DistBackendError(OUT_OF_MEMORY) if dist.get_rank() else dist.batch_isend_irecv
    with mock.patch.object(dist, "batch_isend_irecv", side_effect=failure), pytest.raises(RuntimeError) as raised:
        split.forward_backward(**rows())
    return raised.type, str(raised.value)


def test_nccl_out_of_memory_is_that_ranks_own_failure_and_every_rank_names_it(workers):
    (kind, message), own = workers.run(2, run_out_of_memory)
    assert own == (dist.DistBackendError, OUT_OF_MEMORY)
    assert kind is RankError and message.startswith("Rank 1 failed") and "'out of memory'" in message


def test_a_peer_that_has_gone_is_reported_with_nccls_cause():
    error = dist.DistBackendError(PEER_GONE)
    assert is_lost_touch(error) and cause(error).endswith("Connection closed by remote peer.")
    assert is_lost_touch(dist.DistBackendError("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)"))


def test_ranks_on_one_card_use_nccl_only_under_different_host_ids(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=device.index))

    def backend(*places):
        cards = []
        for host, device in places:
            monkeypatch.setenv("NCCL_HOSTID", host) if host else monkeypatch.delenv("NCCL_HOSTID", raising=False)
            cards.append(rank_coordination.card_of(torch.device(device)))
        return rank_coordination.backend_for(cards)

    assert backend((None, "cuda:0"), (None, "cuda:1")) == backend(("a", "cuda:0"), ("b", "cuda:0")) == "nccl"
    assert backend((None, "cuda:0"), (None, "cuda:0")) == backend(("a", "cuda:0"), ("a", "cuda:0")) == "gloo"
    assert backend(("a", "cuda:0"), ("b", "cpu")) == "gloo"


def test_a_device_that_exchanges_nothing_is_joined_to_its_neighbour():
    connections = Connections.of(Mesh(pp=4), [(3, 0), (0, 3), (1, 1)], [(0, ["own", "tied"]), (3, ["tied"])])
    assert (connections.pairs, connections.ties) == (((0, 1), (0, 3), (1, 2)), ((0, 3),))
    assert connections.tree(2) == [(2, 1), (1, 0), (0, 3)]


def test_plans_budget_each_group_and_peer_on_gpus_only():
    def budgets(devices, **pins):
        estimate = swt.plan(Tied(), tokens(), devices=devices, tp=1, split="even", microbatch=1, **pins).estimate
        assert estimate.peak_bytes == tuple(device.tensor_bytes + device.nccl_bytes for device in estimate.devices)
        return [device.nccl_bytes for device in estimate.devices]

    end, middle = 3 * GROUP_BYTES + PEER_BYTES, 2 * GROUP_BYTES + 2 * PEER_BYTES  # the ends share a tied weight
    assert budgets("6xh100", pp=3) == [end, middle, end]
    assert budgets("6xl4", pp=3) == [end // 4, middle // 4, end // 4]
    assert budgets("2xh100", pp=1) == [GROUP_BYTES]
    assert budgets("1xh100") + budgets("2xcpu", pp=2) == [0, 0, 0]


def test_tensors_that_fit_only_without_the_budget_do_not_fit(cli, tmp_path):
    cluster = parse_cluster("2xh100")
    cluster = replace(cluster, devices=(replace(cluster.devices[0], memory_bytes=GROUP_BYTES),))
    with mock.patch("shardwright.torch.api.find_cluster", return_value=cluster):
        plan = swt.plan(blocks(2), rows(), loss=squares, devices=2, dp=2)
    [device] = plan.estimate.devices
    assert not plan.estimate.fits and "688 MiB of NCCL buffers" in verdict(plan)[1]
    plan.save(tmp_path / "plan.json")
    assert "NCCL buffers 688 MiB" in " ".join(cli("show", tmp_path / "plan.json")[1].split())
    dry = DryRun(plan, 0, device.tensor_bytes)
    assert dry.predicted_bytes == device.tensor_bytes < 2**20 and not dry.passed
