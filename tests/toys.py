"""Made-up graphs and clusters, on which one FLOP takes a second."""

from itertools import combinations, pairwise

from shardwright.core.cluster import Cluster, Device, Link
from shardwright.core.graph import Call, Graph, Op, Parameter, Work
from shardwright.core.plan import ModelRecord
from shardwright.core.workload import Workload
from shardwright.pipeline.balancer import Layout
from shardwright.pipeline.cuts import possible_cuts
from shardwright.search.evaluator import Evaluator
from shardwright.search.pinned_options import Pins
from shardwright.search.planner import make_plan


def cluster(count, memory_bytes=10**9, link_bytes_per_s=1e30):
    link = Link(link_bytes_per_s, 1e-30)
    return Cluster((Device("toy", count, "cpu", memory_bytes, 1.0, 1.0, 1e30, 1e-30),), count, link, link)


def layer(index, flops=1, inputs=None, size_bytes=100, result_bytes=10):
    op = Op(
        "linear",
        (Call(f"h.{index}"),),
        (index - 1,) * bool(index) if inputs is None else inputs,
        (f"h.{index}.w",),
        differentiable=True,
        result_bytes=result_bytes,
        saved_bytes=1000,
        forward=Work(flops),
        defers=True,
        backward=Work(flops),
        weight=Work(flops),
    )
    return op, Parameter((size_bytes,), size_bytes)


def graph_of(layers):
    return Graph(tuple(op for op, _ in layers), len(layers) - 1, {op.parameters[0]: weight for op, weight in layers})


def random_graph(draw):
    """Blocks of sublayers with ops between them, skips, and values that each stage recomputes."""
    ops, parameters, last = [], {}, ()
    for block in range(draw.randint(4, 5)):
        for part in [*draw.sample(["a", "b", "own", "own", "mask"], 2), "c"]:
            calls = (Call(f"h.{block}"),) + (Call(f"h.{block}.{part}"),) * (len(part) == 1)
            names = (f"h.{block}.{part}.w",) * (len(part) == 1)
            parameters |= dict.fromkeys(names, Parameter((1,), draw.randint(1, 300)))
            inputs = () if part == "mask" else tuple({*last, *draw.sample(range(len(ops)), min(len(ops), 1))})
            last = last if part == "mask" else (len(ops),)
            flops = draw.randint(1, 20)
            costs = {
                "result_bytes": draw.randint(1, 50),
                "saved_bytes": draw.randint(0, 90),
                "forward": Work(flops),
                "backward": Work(flops),
                "weight": Work(flops * len(names)),
                "defers": bool(names),
            }
            ops.append(
                Op(part, calls, inputs, names, rematerialized=part == "mask", differentiable=part != "mask", **costs)
            )
    return Graph(tuple(ops), len(ops) - 1, parameters)


def all_splits(graph, stages):
    for cuts in combinations(possible_cuts(graph), stages - 1):
        if all(any(op.parameters for op in graph.ops[a:b]) for a, b in pairwise((0, *cuts, None))):
            yield cuts


def plan_of(graph, devices, batch, **pins):
    return make_plan(
        lambda rows, axes: graph,
        ModelRecord("toy", ""),
        devices,
        Workload(batch),
        Pins(devices.size // pins.get("dp", 1), microbatch=1, **pins),
    )


def estimate_of(model, cuts, placement, **pins):
    evaluator, layout = Evaluator(Pins(**pins)), Layout(tuple(cuts), tuple(placement))
    return evaluator.with_best_schedule(evaluator.costs_of(model, layout), layout).estimate
