"""Copies an exported program into one flat graph whose nodes carry our `Facts`."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx
from torch.export.graph_signature import InputKind

from shardwright.core.graph import Call
from shardwright.torch.batch import Batch
from shardwright.torch.capture.export import Trace
from shardwright.torch.capture.untraceable import UntraceableError
from shardwright.torch.frozen_models import frozen_owner
from shardwright.torch.guards import Line
from shardwright.torch.internals import assumptions, expression, is_collective, tree_leaves
from shardwright.torch.model_state import Slot, first_names
from shardwright.torch.nodes import add_source, size_argument
from shardwright.torch.program import ALL_ROWS, ROWS, Facts, Mode, Signature, Sizes, Source, Spec
from shardwright.torch.source_lines import find_line


def lower(trace: Trace, slots: Mapping[str, Slot], batch: Batch) -> tuple[fx.Graph, Signature]:
    exported = trace.exported
    values = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder")]
    inputs = values[-len(batch.tensors) :]
    guards, seen = assumptions(inputs[0])
    sizes = Sizes({**seen, ROWS: batch.rows, ALL_ROWS: batch.rows})
    guards = [guard for guard in guards if sizes.knows([guard])]
    renaming = _with_equal_lengths(_row_symbols(inputs, batch, guards, sizes), guards)
    leading = [expression(tensor.shape[0]) if tensor.ndim else None for tensor in inputs]
    batched = [renaming.get(size) == ROWS for size in leading] if renaming else batch.may_be_batched
    copier = _Copier(renaming, sizes)

    first_name = first_names(slots)
    positions = iter(range(len(inputs)))
    sources: dict[str, fx.Node] = {}
    operands = []
    for entry, value in zip(exported.graph_signature.input_specs, values, strict=True):
        name = first_name.get(str(entry.target).removeprefix("model."))
        if entry.kind == InputKind.USER_INPUT:
            operands.append(copier.source(Source("input", next(positions)), value))
        elif name is not None:  # export gives a tied tensor one placeholder for each name
            sources[name] = sources.get(name) or copier.source(Source(slots[name].kind, name), value)
            operands.append(sources[name])
        else:
            operands.append(copier.source(Source("constant", exported.constants[str(entry.target)]), value))
    for name in [name for name, slot in slots.items() if slot.kind == "parameter" and name not in sources]:
        copier.source(Source("parameter", name), slots[name].get())  # every parameter has a node, used or not
    copier.graph.output(tuple(copier.copy(exported.graph_module, operands, Mode())))

    renamed = tuple({guard.xreplace(renaming) for guard in guards} - {sympy.true})
    lists = frozenset(_list_lengths(batch.keywords()))
    return copier.graph, Signature(tuple(map(copier.spec, inputs)), tuple(batched), renamed, sizes, lists)


def _list_lengths(value: Any) -> Iterator[int]:
    if isinstance(value, list | tuple):
        yield len(value)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_lengths(item)


def _with_equal_lengths(
    renaming: dict[sympy.Symbol, sympy.Symbol], guards: Sequence[sympy.Expr]
) -> dict[sympy.Symbol, sympy.Symbol]:
    """Gives two lengths one symbol if a guard says that as many rows of each are equal, as flattened labels are."""
    for guard in (guard for guard in guards if isinstance(guard, sympy.Eq)):
        difference = sympy.expand((guard.lhs - guard.rhs).xreplace(renaming) / ROWS)
        if len(lengths := sorted(difference.free_symbols, key=str)) == 2 and ROWS not in lengths:
            kept, other = lengths
            if difference in (kept - other, other - kept):
                renaming = {old: kept if new == other else new for old, new in renaming.items()} | {other: kept}
    return renaming


def _row_symbols(
    inputs: Sequence[torch.Tensor], batch: Batch, guards: Sequence[sympy.Expr], sizes: Sizes
) -> dict[sympy.Symbol, sympy.Symbol]:
    """Maps the inputs' symbols for the number of examples to `ROWS`. Empty if the trace holds for one number only.

    A table or a square mask can be as long as the batch by chance. The trace then ties its length to another size.
    """
    other_sizes = {symbol for tensor in inputs for size in tensor.shape[1:] for symbol in expression(size).free_symbols}
    leading = [expression(tensor.shape[0]) for tensor, b in zip(inputs, batch.may_be_batched, strict=True) if b]
    free = {size: ROWS for size in leading if size.is_Symbol and size not in other_sizes}
    one_more = Sizes(sizes.symbols | dict.fromkeys(free, batch.rows + 1))
    any_number = leading[0] in free and all(one_more[guard] for guard in guards if isinstance(guard, sympy.Eq))
    return free if any_number else {}


def _line(node: fx.Node) -> Line | None:
    """An op that sets up a transform has no line of its own, and gets that of the next op."""
    while node.op != "output" and not node.meta.get("stack_trace"):
        node = node.next
    return find_line([node.meta.get("stack_trace") or ""])


@contextmanager
def _blaming(node: fx.Node) -> Iterator[None]:
    try:
        yield
    except UntraceableError as error:
        raise UntraceableError(error.what, error.line or _line(node)) from None
    except Exception as error:
        raise UntraceableError("makes a kind of tensor that cannot be split", _line(node)) from error


class _Copier:
    def __init__(self, renaming: Mapping[sympy.Symbol, sympy.Symbol], sizes: Sizes) -> None:
        self.graph, self.renaming, self.sizes = fx.Graph(), renaming, sizes
        self.values: dict[fx.Node, Any] = {}
        self.size_nodes: dict[sympy.Expr, int | fx.Node] = {}
        self.call_numbers: dict[str, dict[str, int]] = defaultdict(dict)

    def size(self, size: Any) -> sympy.Expr:
        return sympy.Integer(size) if type(size) is int else expression(size).xreplace(self.renaming)

    def spec(self, tensor: torch.Tensor) -> Spec:
        if tensor.layout != torch.strided:
            raise UntraceableError(f"uses a {tensor.layout} tensor", None)
        shape, strides = (tuple(map(self.size, sizes)) for sizes in (tensor.shape, tensor.stride()))
        return Spec(shape, strides, tensor.dtype, tensor.device)

    def source(self, source: Source, value: Any) -> fx.Node:
        node = add_source(self.graph, source, self.spec(value) if torch.is_tensor(value) else None)
        self.values[node] = value
        return node

    def copy(self, module: Any, operands: Sequence[Any], mode: Mode) -> Sequence[Any]:
        copies: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                copies[node] = getattr(module, node.target)
            elif node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                with _blaming(node):
                    copies[node] = self._copy_call(node, args, kwargs, mode)
        return tree_leaves(fx.map_arg(module.graph.output_node().args[0], copies.__getitem__))

    def _copy_call(self, node: Any, args: Any, kwargs: Any, mode: Mode) -> Any:
        value, name = node.meta.get("val"), node.target.__name__
        if name == "wrap_with_set_grad_enabled":
            return self.copy(args[1], args[2:], mode._replace(no_grad=not args[0]))
        if name == "wrap_with_autocast":
            return self.copy(args[4], args[5:], mode._replace(autocast=(*mode.autocast, args[:4])))
        if node.target is operator.getitem and not isinstance(args[0], fx.Node):
            return args[0][args[1]]
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and self.sizes.knows([self.size(value)]):
            size = self.size(value)
            if size not in self.size_nodes:
                self.size_nodes[size] = size_argument(self.graph, size)
            return self.size_nodes[size]
        stack_trace = node.meta.get("stack_trace") or ""
        if any(isinstance(argument, fx.GraphModule) for argument in args):
            raise UntraceableError(f"uses {name}, which holds a graph of its own", None)
        if is_collective(node.target):
            raise UntraceableError("calls a collective", None)
        copy = self.graph.call_function(node.target, args, dict(kwargs))
        first = self.values.get(args[0]) if args and isinstance(args[0], fx.Node) else None
        if node.target is operator.getitem:
            view = args[0].meta["facts"].view
        else:
            result = value[0] if isinstance(value, list | tuple) and value else value
            view = (
                torch.is_tensor(first)
                and torch.is_tensor(result)
                and result.untyped_storage() is first.untyped_storage()
            )
        tensor = self.spec(value) if torch.is_tensor(value) else None
        copy.meta["facts"] = Facts(tensor, None, self._calls(node), stack_trace, mode, view)
        self.values[copy] = value
        return copy

    def _calls(self, node: fx.Node) -> tuple[Call, ...]:
        calls = []
        for key, (path, _) in node.meta.get("nn_module_stack", {}).items():
            if path.startswith("model.") or frozen_owner(path):
                numbers = self.call_numbers[path]
                calls.append(Call(path.removeprefix("model."), numbers.setdefault(key, len(numbers) + 1)))
        return tuple(calls)
