"""Flattens the jaxpr of a training step into `Relations`."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from shardwright.core.cluster import Arithmetic
from shardwright.core.dimension_relations import Relation, Relations, Value
from shardwright.jax.primitive_strategies import Call, elementwise, flops_of, is_lookup, stacked, ways_of

# The parameter that has the body of each primitive that only calls it.
_BODIES = {
    "closed_call": "call_jaxpr",
    "composite": "jaxpr",
    "core_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}


def relations_of(
    step: ClosedJaxpr, parameters: Mapping[str, int], inputs: Sequence[int], gradients: Mapping[str, int]
) -> Relations:
    """`parameters` and `inputs` are positions among the step's arguments, and `gradients` among its results."""
    flat = _Flattener()
    arguments = [flat.new(variable.aval) for variable in step.jaxpr.invars]
    results = flat.inline(step, arguments, 1)
    return Relations(
        flat.values,
        _needed(flat.ops, results),
        {name: arguments[at] for name, at in parameters.items()},
        [arguments[at] for at in inputs],
        {name: results[at] for name, at in gradients.items()},
    )


class _Flattener:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self.ops: list[Relation] = []

    def new(self, aval: Any) -> int:
        shape = tuple(map(int, getattr(aval, "shape", ())))  # a token has neither shape nor dtype
        item_bytes = aval.dtype.itemsize if hasattr(aval, "dtype") else 0
        self.values.append(Value(shape, prod(shape) * item_bytes))
        return len(self.values) - 1

    def inline(self, body: Any, arguments: Sequence[int], repeats: int) -> list[int]:
        jaxpr = body.jaxpr if isinstance(body, ClosedJaxpr) else body
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        known |= {variable: self.new(variable.aval) for variable in jaxpr.constvars}

        def read(atoms: Sequence[Any]) -> list[int]:
            return [self.new(atom.aval) if isinstance(atom, Literal) else known[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            known.update(zip(equation.outvars, self._equation(equation, read(equation.invars), repeats), strict=True))
        return read(jaxpr.outvars)

    def _equation(self, equation: JaxprEqn, operands: list[int], repeats: int) -> list[int]:
        kind, params = equation.primitive.name, equation.params
        if kind == "remat2" and params["differentiated"] and params["prevent_cse"]:
            operands = self._copies("optimization_barrier", operands, repeats)  # what was gathered is gathered again
        if kind in _BODIES:
            return self.inline(params[_BODIES[kind]], operands, repeats)
        if kind in ("optimization_barrier", "device_put"):
            return self._copies(kind, operands, repeats)
        results = [self.new(variable.aval) for variable in equation.outvars]
        if kind == "scan":
            self._scan(params, operands, results, repeats)
        elif kind == "while":
            self._while(params, operands, results, repeats)
        elif kind == "cond":  # every branch counts, so traffic is an upper bound
            branches = [self.inline(branch, operands[1:], repeats) for branch in params["branches"]]
            for result, *sources in zip(results, *branches, strict=True):
                self.ops.append(self._tie(kind, [*sources, operands[0]], [result], repeats))
        else:
            call = self._call(operands, results, params)
            traits = ways_of(kind, call), flops_of(kind, call), is_lookup(kind, call)
            self.ops.append(Relation(kind, tuple(operands), tuple(results), *traits, repeats, _arithmetic(equation)))
        return results

    def _scan(self, params: Mapping[str, Any], operands: list[int], results: list[int], repeats: int) -> None:
        body, fixed, carried = params["jaxpr"], params["num_consts"], params["num_carry"]
        repeats *= params["length"]
        inner = [self.new(aval) for aval in body.in_avals[fixed:]]
        for stack, layer in zip(operands[fixed + carried :], inner[carried:], strict=True):
            self.ops.append(self._layer("scan_read", stack, layer, repeats))
        start = len(self.ops)
        outputs = self.inline(body, operands[:fixed] + inner, repeats)
        carries = zip(operands[fixed : fixed + carried], outputs, inner, results, strict=False)
        self.ops[start:start] = [self._tie("carry", ends[:2], ends[2:], repeats) for ends in carries]
        for layer, stack in zip(outputs[carried:], results[carried:], strict=True):
            self.ops.append(self._layer("scan_write", layer, stack, repeats))

    def _while(self, params: Mapping[str, Any], operands: list[int], results: list[int], repeats: int) -> None:
        """Only the data tells how often it runs, so the body counts once."""
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        inner = [self.new(aval) for aval in params["body_jaxpr"].out_avals]
        start = len(self.ops)
        again = self.inline(params["cond_jaxpr"], operands[:tested] + inner, repeats)
        outputs = self.inline(params["body_jaxpr"], operands[tested:fixed] + inner, repeats)
        carries = zip(operands[fixed:], outputs, inner, results, strict=True)
        self.ops[start:start] = [self._tie("carry", [*ends[:2], *again], ends[2:], repeats) for ends in carries]

    def _copies(self, kind: str, operands: Sequence[int], repeats: int) -> list[int]:
        results = list(range(len(self.values), len(self.values) + len(operands)))
        self.values += [self.values[value] for value in operands]
        self.ops += [self._tie(kind, [old], [new], repeats) for old, new in zip(operands, results, strict=True)]
        return results

    def _tie(self, kind: str, operands: Sequence[int], results: Sequence[int], repeats: int) -> Relation:
        strategies = elementwise(self._call(operands, results, {}))
        return Relation(kind, tuple(operands), tuple(results), strategies, repeats=repeats)

    def _layer(self, kind: str, operand: int, result: int, repeats: int) -> Relation:
        return Relation(kind, (operand,), (result,), stacked(self._call([operand], [result], {}), 0), repeats=repeats)

    def _call(self, operands: Sequence[int], results: Sequence[int], params: Mapping[str, Any]) -> Call:
        return Call([self.values[at].shape for at in operands], [self.values[at].shape for at in results], params)


def _arithmetic(equation: JaxprEqn) -> Arithmetic:
    """That of a product's wider factor. Its result does not tell, as that may be accumulated in fp32."""
    dtypes = [atom.aval.dtype for atom in equation.invars[:2] if hasattr(atom.aval, "dtype")]
    widest = max(dtypes, key=lambda dtype: dtype.itemsize, default=None)
    if widest is None or widest.itemsize > 2:
        return "fp32"
    return "fp16" if widest.name == "float16" else "bf16"


def _needed(ops: Sequence[Relation], results: Sequence[int]) -> list[Relation]:
    """A search, and not one sweep from the end, because a carry is listed before the body that feeds it."""
    makers = {value: index for index, op in enumerate(ops) for value in op.results}
    needed: set[int] = set()
    pending = list(results)
    while pending:
        index = makers.get(pending.pop())
        if index is not None and index not in needed:
            needed.add(index)
            pending += ops[index].operands
    return [ops[index] for index in sorted(needed)]
