"""The statements of one stage's `forward`."""

import math
import operator
from typing import Any

import sympy
import torch
from torch import fx

from shardwright.core.errors import CaptureError
from shardwright.core.graph import Op
from shardwright.export.whole_block_check import block_of
from shardwright.torch.codegen.literals import Literals, comment, identifier
from shardwright.torch.codegen.stage_interfaces import Cut, is_dropout
from shardwright.torch.internals import arguments, python_expression
from shardwright.torch.nodes import where
from shardwright.torch.program import ROWS, Mode, facts
from shardwright.torch.runtime.stage_codegen import is_spare

aten = torch.ops.aten
_INFIX = {
    aten.add.Tensor: "+",
    aten.sub.Tensor: "-",
    aten.mul.Tensor: "*",
    aten.div.Tensor: "/",
    aten.matmul.default: "@",
}


class Body:
    """With `follows_mode`, dropout asks `self.training`. A name is used again once its tensor is no longer needed."""

    def __init__(self, cut: Cut, stage: int, literals: Literals, follows_mode: bool) -> None:
        self.cut, self.literals, self.follows_mode = cut, literals, follows_mode
        nodes, inputs = cut.program.nodes, cut.inputs[stage]
        self.names = {nodes[at]: name for name, (kind, at) in inputs.items() if kind == "op"}
        self.received = set(self.names)
        self.batch_names = {at: name for name, (kind, at) in inputs.items() if kind == "input"}
        self.symbols: dict[sympy.Symbol, sympy.Symbol] = {}
        results = {nodes[at]: name for name, (_, at) in cut.outputs[stage].items()}
        self.taken = {*inputs, *results.values()}
        self.lines = [f"device = device_of({', '.join(['self', *list(inputs)[:1]])})"]
        self.lines += ["parameter, buffer = self.get_parameter, self.get_buffer"]
        self._read_sizes(stage)

        last_use = {value: index for index in cut.ops[stage] for value in nodes[index].all_input_nodes}
        block = None
        for index in cut.ops[stage]:
            node, op = nodes[index], cut.graph.ops[index]
            if (place := _place(op)) and place != block:
                self.lines += ["", comment(block := place)]
            statements = self._statements(node)
            dying = (value for value in node.all_input_nodes if last_use[value] == index and value not in results)
            if len(statements) == 1:
                self.taken -= {
                    self.names[value] for value in dying if value in self.names and value not in self.received
                }
            self.names[node] = name = results.get(node) or identifier(_words(op), self.taken)
            self.taken.add(name)
            self.lines += _in_mode(facts(node).mode, [statement(name) for statement in statements], literals)
        self.lines += ["", f"return {_tuple(list(results.values()))}"]

    def _read_sizes(self, stage: int) -> None:
        for name, port in self.cut.inputs[stage].items():
            shape = self.cut.spec(port).shape
            for dim, size in enumerate(shape):
                if size.is_Symbol and size not in self.symbols:
                    words = "rows" if size == ROWS else f"{name} length" if port[0] == "input" else "length"
                    self.symbols[size] = sympy.Symbol(identifier(words, self.taken), integer=True, positive=True)
                    self.taken.add(self.symbols[size].name)
                    self.lines.append(f"{self.symbols[size]} = {name}.shape[{dim}]")
        shapes = {name: self.cut.spec(("input", at)).shape for at, name in self.batch_names.items()}
        for name, shape in shapes.items():  # torch takes sizes that it found equal, or constant, for granted
            if all(size.free_symbols <= self.symbols.keys() for size in shape):
                self._require(f"{name}.shape == {_tuple(list(map(self._size, shape)))}")
        for condition in self.cut.conditions() if stage == 0 else ():
            self._require(self._size(condition))

    def _require(self, condition: str) -> None:
        self.lines.append(f"require({condition}, {condition!r})")

    def _size(self, size: sympy.Expr) -> str:
        with sympy.evaluate(False):
            return python_expression(size.xreplace(self.symbols))

    def _name(self, node: fx.Node) -> str:
        source = facts(node).source
        if source is None:
            return self.names[node]
        kind, key = source
        if kind == "size":
            return self._size(key) if key.is_Symbol else f"({self._size(key)})"
        if kind == "constant":
            return self.literals.constant(key)
        return (
            self.batch_names[key] if kind == "input" else f"{'parameter' if kind == 'parameter' else 'buffer'}({key!r})"
        )

    def _statements(self, node: Any) -> list[Any]:
        """Each takes the name of the result."""
        known = facts(node)
        args = [
            self.literals.write(value, self._name) for value in node.args[: 2 if known.through is not None else None]
        ]
        kwargs = self._keywords(node.kwargs)
        if known.in_place and not is_spare(node.all_input_nodes[0], self.received):
            args[0] += ".clone()"
        if known.through is not None:
            return [lambda name: f"{name} = {args[0]}", lambda name: f"{self._window(name, node)}.copy_({args[1]})"]
        if self.follows_mode and is_dropout(node):
            args, kwargs = [args[0], repr(arguments(node)["p"]), "self.training"], []
        elif self.follows_mode and (rate := arguments(node).get("dropout_p")):
            in_training = f"{rate!r} if self.training else 0.0"
            if len(args) > (position := list(arguments(node)).index("dropout_p")):
                args[position] = in_training
            else:
                kwargs = [f"dropout_p={in_training}" if each.startswith("dropout_p=") else each for each in kwargs]
        if node.target is operator.getitem:
            code = f"{args[0]}[{args[1]}]"
        elif (
            node.target in _INFIX
            and len(args) == 2
            and not kwargs
            and isinstance(node.args[0], fx.Node)
            and facts(node.args[0]).spec
        ):
            code = f"{args[0]} {_INFIX[node.target]} {args[1]}"
        else:
            code = f"{_callee(node.target, node)}({', '.join([*args, *kwargs])})"
        return [lambda name: f"{name} = {code}"]

    def _window(self, base: str, node: Any) -> str:
        for view, (args, kwargs) in zip(facts(node).through or (), node.args[2], strict=True):
            written = [base, *(self.literals.write(value, self._name) for value in args), *self._keywords(kwargs)]
            callee = (
                "operator.getitem"
                if view is operator.getitem
                else _callee(aten.view.default if view is aten.reshape.default else view, node)
            )
            base = f"{callee}({', '.join(written)})"
        return base

    def _keywords(self, kwargs: Any) -> list[str]:
        return [f"{key}={self.literals.write(value, self._name)}" for key, value in kwargs.items()]


def _tuple(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _callee(target: Any, node: fx.Node) -> str:
    if hasattr(target, "overloadpacket"):
        others = [name for name in target.overloadpacket.overloads() if "out" not in name]
        name = str(target.overloadpacket if len(others) == 1 else target)
        return name if name.startswith("aten.") else f"torch.ops.{name}"
    name = target.__name__
    for module in operator, math, torch:
        if getattr(module, name, None) is target:
            return f"{module.__name__}.{name}"
    raise CaptureError(f"Cannot write {where(node)} as code.")


def _in_mode(mode: Mode, lines: list[str], literals: Literals) -> list[str]:
    blocks = ["torch.no_grad()"] if mode.no_grad else []
    blocks += [f"torch.autocast(device.type, {literals.write(options[1:], str)[1:-1]})" for options in mode.autocast]
    return [f"with {', '.join(blocks)}:", *(f"    {line}" for line in lines)] if blocks else lines


def _place(op: Op) -> str | None:
    """The block or, outside the blocks, the module."""
    modules = [call.path for call in op.calls]
    return next(filter(None, map(block_of, modules)), None) or (modules[-1] if op.parameters and modules else None)


def _words(op: Op) -> str:
    """The module's name for a module that is one op, and otherwise what the op does, in which module."""
    parts = op.module.removesuffix(".weight").removesuffix(".bias").split(".")
    module = "" if op.rematerialized or parts[-1].isdigit() else parts[-1]
    kind = {"scaled_dot_product_attention": "attention", "getitem": "part"}.get(op.kind, op.kind)
    names_it = module and (op.parameters or kind.replace("_", "") in module.lower().replace("_", "") or module in kind)
    return module if names_it else f"{module} {kind}"
