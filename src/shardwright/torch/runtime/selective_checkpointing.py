"""Runs a segment without keeping what some of its ops allocate, and runs just those ops again in the backward pass.

Autograd keeps the forward pass's graph. Where it would save a tensor of such an op, it gets an empty box. The first box
that it opens starts the replay, which fills them all.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.graph import saved_tensors_hooks

from shardwright.core.errors import ShardwrightError
from shardwright.torch.internals import tree_map
from shardwright.torch.kernels.weight_gradients import Context

Target = Callable[..., Any]


def checkpoint_selectively(
    graph: fx.Graph, again: Collection[fx.Node], compiled: Collection[fx.Node], sources: Collection[fx.Node]
) -> None:
    """Rewrites a segment's code, whose first placeholder is the context, so that the calls in `again` are replayed.

    A `compiled` call must save only its inputs, since the replay may meet another compilation of it.
    """
    context, *nodes, output = graph.nodes
    replayed = [node for node in nodes if node in again]
    operands = dict.fromkeys(value for node in replayed for value in node.all_input_nodes if value not in again)
    shared = [value for value in operands if value is context or value in sources]
    kept = [value for value in operands if value not in shared]
    calls = [node for node in nodes if node.op == "call_function"]
    readers = [node for node in calls if node not in again or node in compiled]
    reads = {node: {value.name: value for value in node.all_input_nodes if value in again} for node in readers}
    read = {name for values in reads.values() for name in values}
    run = _replay_code(replayed, [*shared, *kept], compiled, read)

    def start_replay(context: Context) -> _Replay:
        return _Replay(run, context)

    with graph.inserting_before(calls[0]):
        replay = graph.call_function(start_replay, (context,))
    for node in calls:
        if node not in reads:
            _wrap(node, _dropping_saved, replay, node.name)
        elif reads[node]:
            _wrap(node, _dropping_operands, replay, reads[node])
    with graph.inserting_before(output):
        graph.call_method("keep", (replay, shared, kept))


def _replay_code(
    nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], compiled: Collection[fx.Node], read: Collection[str]
) -> Target:
    graph = fx.Graph()
    replay = graph.placeholder("replay")
    copies = {node: graph.placeholder(f"input_{position}") for position, node in enumerate(inputs)}
    for node in nodes:
        copy = copies[node] = graph.node_copy(node, copies.__getitem__)
        if node not in compiled:
            _wrap(copy, _restoring_saved, replay, node.name)
        if node.name in read:
            graph.call_method("restore_views", (replay, node.name, copy))
    graph.output(None)
    return fx.GraphModule(torch.nn.Module(), graph).forward


def _wrap(node: fx.Node, wrapper: Callable[[Any], Target], *args: Any) -> None:
    node.target, node.args = wrapper(node.target), (*args, *node.args)


class _Box:
    """What autograd holds in place of a tensor. Only boxes hold their replay, so nothing outlives the graph."""

    __slots__ = ("__weakref__", "replay", "tensor")

    def __init__(self, replay: "_Replay") -> None:
        self.replay = replay
        self.tensor: Tensor | None = None


class _View(NamedTuple):
    """A saved tensor that lies in the memory of a replayed call's result."""

    box: weakref.ref[_Box]
    layout: tuple[Any, ...]
    result_layout: tuple[Any, ...]


class _Replay:
    """The boxes of one forward pass, by the name of the call that fills them."""

    def __init__(self, run: Target, context: Context) -> None:
        self._run, self._autocast = run, context.autocast
        self.saved: dict[str, list[weakref.ref[_Box]]] = defaultdict(list)
        self.views: dict[str, list[_View]] = defaultdict(list)
        self._inputs: list[Any] = []

    def keep(self, shared: Sequence[Any], kept: Sequence[Any]) -> None:
        """Weights stay the objects that they are. Activations leave their graph, which holds the boxes."""
        self._inputs = [*shared, *tree_map(_leaf, list(kept))]

    def run(self) -> None:
        inputs, self._inputs = self._inputs, []
        # Gradients are enabled as in the forward pass, so that the same kernels run and save the same tensors.
        with torch.enable_grad(), self._autocast(), saved_tensors_hooks(lambda tensor: None, _open):
            self._run(self, *inputs)

    def restore_views(self, name: str, result: Any) -> None:
        for view in self.views.pop(name, ()):
            _require_same(name, _layout(result) == view.result_layout)
            if box := view.box():
                box.tensor = result.detach().as_strided(*view.layout)


def _dropping_saved(op: Target) -> Target:
    def dropping_saved(replay: _Replay, name: str, /, *args: Any, **kwargs: Any) -> Any:
        def pack(tensor: Tensor) -> _Box:
            replay.saved[name].append(weakref.ref(box := _Box(replay)))
            return box

        with saved_tensors_hooks(pack, _open):
            return op(*args, **kwargs)

    return dropping_saved


def _dropping_operands(op: Target) -> Target:
    def dropping_operands(replay: _Replay, operands: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        dropped = {name: each for name, each in operands.items() if _is_plain(each)}

        def pack(tensor: Tensor) -> _Box | Tensor:
            for name, operand in dropped.items() if _is_plain(tensor) else ():
                if tensor.untyped_storage() is operand.untyped_storage() and tensor.dtype == operand.dtype:
                    box = _Box(replay)
                    replay.views[name].append(_View(weakref.ref(box), _layout(tensor), _layout(operand)))
                    return box
            return tensor.detach()

        try:
            with saved_tensors_hooks(pack, _open):
                return op(*args, **kwargs)
        finally:
            dropped.clear()  # autograd holds on to the hook

    return dropping_operands


def _restoring_saved(op: Target) -> Target:
    def restoring_saved(replay: _Replay, name: str, /, *args: Any, **kwargs: Any) -> Any:
        saved: list[Tensor] = []
        with saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), _open):
            result = op(*args, **kwargs)
        boxes = replay.saved.pop(name, [])
        _require_same(name, len(boxes) == len(saved))
        for reference in reversed(boxes):
            tensor = saved.pop()  # autograd holds on to the hook, and so to the list
            if box := reference():
                box.tensor = tensor
        return result

    return restoring_saved


def _open(box: Any) -> Any:
    if not isinstance(box, _Box):
        return box
    if box.tensor is None:
        box.replay.run()
    return box.tensor


def _leaf(value: Any) -> Any:
    return value.detach().requires_grad_(value.requires_grad) if torch.is_tensor(value) else value


def _is_plain(value: Any) -> bool:
    """Whether its layout says all about how it reads its memory."""
    return torch.is_tensor(value) and value.layout == torch.strided and not (value.is_conj() or value.is_neg())


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _require_same(name: str, same: bool) -> None:
    if not same:
        raise ShardwrightError(f"{name} ran differently when it was recomputed. Plan with --recompute full or none.")
