"""Makes in-place ops safe to cut around.

After this pass no op changes a tensor that another op reads, so the data flow alone says what depends on what. The
exceptions are marked `updates`: a buffer is read once, and written back once. We do this ourselves because torch's
functionalization drops `no_grad`, bakes in strides and swaps fused kernels for slower ones.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from shardwright.torch.capture.untraceable import UntraceableError
from shardwright.torch.internals import arguments, tree_leaves, written_arguments
from shardwright.torch.nodes import add, op_name, operations
from shardwright.torch.program import Mode, Results, Source, facts

aten = torch.ops.aten


def isolate_writes(graph: fx.Graph, reassigned: Sequence[str], metrics: Sequence[str]) -> None:
    """Leaves the loss and its metrics as the graph's only outputs."""
    for node in operations(graph):
        if torch.Tag.inplace_view in getattr(node.target, "tags", ()):
            _view_out_of_place(node)
    output = graph.output_node()
    state = {source.key: node for node in graph.find_nodes(op="placeholder") if (source := _state(node))}
    writer = _Writer(graph)
    for node in [*operations(graph), output]:
        with graph.inserting_before(node):
            writer.visit(node)

    loss, *new_values = tree_leaves(output.args)
    output.args = (Results(loss, outputs=dict(zip(metrics, new_values[len(reassigned) :], strict=False))),)
    finals = {name: writer.latest[node] for name, node in state.items() if node in writer.latest}
    for name, new in zip(reassigned, new_values, strict=False):
        if _keeps_assignment(state[name], new):
            finals[name] = new
    for name, final in finals.items():
        _write_back(graph, state[name], final)
    for name in {*finals, *writer.updated_unseen}:
        for user in state[name].users:
            facts(user).updates += (name,)


def _state(operand: Any) -> Source | None:
    source = facts(operand).source if isinstance(operand, fx.Node) else None
    return source if source and source.kind in ("parameter", "buffer", "attribute") else None


def _view_out_of_place(node: fx.Node) -> None:
    """`x.unsqueeze_(0)` and the like. Export already points later uses of `x` at this node."""
    twin = getattr(getattr(aten, op_name(node), None), node.target.__name__.split(".")[1], None)  # type: ignore[union-attr]
    if twin is None or op_name(node) in ("resize", "resize_as", "set"):
        raise UntraceableError.at(node, "changes a tensor's storage")
    node.target = twin


class _Writer:
    """Gives each write a new version of the memory that it touches, and points later reads at that version."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.parent: dict[fx.Node, fx.Node] = {}  # what each view looks at
        self.same: dict[fx.Node, fx.Node] = {}  # an in-place op returns the tensor that it was given
        self.latest: dict[fx.Node, fx.Node] = {}  # the newest version of each root that has been written
        # Each view's newest copy, and the version that it shows.
        self.taken: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}
        # A detached tensor that is written gets a history of its own, and so is a root that shares another's memory.
        self.detached_from: dict[fx.Node, fx.Node] = {}
        self.outdated: set[fx.Node] = set()
        self.updated_unseen: set[str] = set()

    def root(self, node: fx.Node) -> fx.Node:
        while node in self.parent:
            node = self.parent[node]
        return node

    def read(self, node: fx.Node, reader: fx.Node) -> fx.Node:
        node = self.same.get(node, node)
        root = self.root(node)
        version = self.latest.get(root, root)
        if root in self.outdated:
            raise UntraceableError.at(root, "detaches a tensor, and both are then changed in place")
        if node is root:
            return version
        if self.taken[node][1] is not version:
            args = (self.read(self.parent[node], reader), *node.args[1:])
            known = facts(node)
            calls = facts(reader).calls if reader.op != "output" else ()
            again = add(self.graph, node.target, args, known, node.kwargs, calls=calls, mode=known.mode, view=True)
            self.taken[node] = (again, version)
        return self.taken[node][0]

    def visit(self, node: fx.Node) -> None:
        first = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        first = first and self.same.get(first, first)
        written = self._written(node)
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: self.read(operand, node))
        if first is None:
            return
        if written:
            self._write(node, first)
        elif facts(node).view:
            self.parent[node] = first
            root = self.root(first)
            self.taken[node] = (node, self.latest.get(root, root))

    def _written(self, node: fx.Node) -> bool:
        """Whether the op overwrites its first argument. Any other argument that it changes must be a buffer."""
        named = arguments(node)
        written = written_arguments(node.target)
        if "running_mean" in named and (named.get("training") or named.get("use_input_stats")):
            written = ["running_mean", "running_var"]  # batch norm's signature does not admit to this
        if written == ["self"] and isinstance(named["self"], fx.Node):
            return True
        for operand in (named[name] for name in written if named[name] is not None):
            source = _state(operand)
            if source is None or operand in self.latest:
                raise UntraceableError.at(node, "writes into one of an op's arguments")
            self.updated_unseen.add(source.key)
        return False

    def _write(self, node: fx.Node, target: fx.Node) -> None:
        known = facts(node)
        known.in_place, known.view = True, False
        self.same[node] = target
        detach = next((view for view in reversed(self._views(target)) if op_name(view) == "detach"), None)
        if detach is not None and not known.mode.no_grad:
            self.latest[detach] = self.read(detach, node)
            self.detached_from[detach] = self.parent.pop(detach)
        self._store(node, target, known.mode.no_grad)

    def _store(self, value: fx.Node, target: fx.Node, no_grad: bool, through: fx.Node | None = None) -> None:
        root = self.root(target)
        views = [view for view in self._views(target) if op_name(view) != "type_as"]  # as a view, it does nothing
        source = facts(root).source
        if source and source.kind == "constant":
            raise UntraceableError.at(value, "changes a tensor that is not the model's")
        if views or through:
            write = _write_through([facts(view).mode.apply(view.target) for view in views])  # type: ignore[arg-type]
            args = (self.latest.get(root, root), value, [[list(view.args[1:]), dict(view.kwargs)] for view in views])
            with self.graph.inserting_after(value):
                value = add(
                    self.graph,
                    write,
                    args,
                    facts(value),
                    spec=facts(root).spec,
                    mode=Mode(no_grad),
                    in_place=True,
                    through=tuple(view.target for view in views),
                )
        self.latest[root] = value
        self.outdated |= {other for other, base in self.detached_from.items() if self.root(base) is root} - {through}
        if root in self.detached_from:
            self._store(value, self.detached_from[root], no_grad=True, through=root)

    def _views(self, node: fx.Node) -> list[fx.Node]:
        """The steps from its root to the node."""
        return [*self._views(self.parent[node]), node] if node in self.parent else []


def _write_through(views: Sequence[Callable[..., Any]]) -> Callable[..., torch.Tensor]:
    def write_through(base: torch.Tensor, value: torch.Tensor, view_arguments: Sequence[Any]) -> torch.Tensor:
        window = base
        for view, (args, kwargs) in zip(views, view_arguments, strict=True):
            window = (aten.view.default if view is aten.reshape.default else view)(window, *args, **kwargs)
        window.copy_(value)
        return base

    return write_through


def _keeps_assignment(old: fx.Node, new: fx.Node) -> bool:
    """Whether `self.name = new` is state, and not a note that the model leaves for itself."""
    source, before, after = facts(old).source, facts(old).spec, facts(new).spec
    assert source and before and after
    alike = (before.shape, before.dtype) == (after.shape, after.dtype)
    if not alike and (old.users or source.kind != "attribute"):
        raise UntraceableError.at(new, f"replaces {source.key} with a tensor of another shape or dtype")
    return alike and (bool(old.users) or source.kind != "attribute")


def _write_back(graph: fx.Graph, state: fx.Node, final: fx.Node) -> None:
    """Reads go to a copy, which autograd may keep while later microbatches change the original."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    readers = sorted(state.users, key=order.__getitem__)
    last = max([final, *readers[:1]], key=order.__getitem__)
    if last.op == "placeholder":
        last = operations(graph)[0]
    if readers:
        with graph.inserting_before(readers[0]):
            copy = add(graph, aten.clone.default, (state,), facts(readers[0]), spec=facts(state).spec)
        for reader in readers:
            reader.replace_input_with(state, copy)
    with graph.inserting_after(last):
        add(
            graph,
            aten.copy_.default,
            (state, final),
            facts(last),
            spec=facts(state).spec,
            mode=Mode(no_grad=True),
            view=True,
        )
