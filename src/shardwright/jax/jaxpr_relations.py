"""Traces a training step on shapes alone, and flattens its jaxpr into `Relations`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jax.sharding import AbstractMesh, AxisType

from shardwright.core.cluster import Arithmetic
from shardwright.core.dimension_relations import Relation, Relations, Value
from shardwright.core.errors import InputError, summary
from shardwright.core.mesh import Mesh
from shardwright.core.param_tree import ParamTree
from shardwright.jax.named_shardings import param_tree
from shardwright.jax.primitive_strategies import (
    ELEMENTWISE,
    Call,
    elementwise,
    flops_of,
    is_lookup,
    stacked,
    strategies_of,
)

LossFunction = Callable[[Any, Any], Any]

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


def trace(loss_fn: LossFunction, params: Any, batch: Any, mesh: Mesh) -> tuple[Relations, ParamTree]:
    """The graph of the loss, its auxiliary outputs and its gradients; and the parameters' names and shapes."""
    if not callable(loss_fn):
        raise InputError(f"loss_fn must be a function of params and a batch, not {loss_fn!r:.60}.")
    weights, examples, tree = _abstract("params", params), _abstract("batch", batch), param_tree(params)
    if len(tree) != len(weights):
        raise InputError("params has a box that holds several arrays. Pass its state, as from nnx.split.")
    trained = [at for at, leaf in enumerate(weights) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    if not trained:
        raise InputError("params has no floating-point arrays to train. Its leaves must have shapes and dtypes.")

    def step(leaves: list[Any], rows: list[Any]) -> Any:
        def loss(floats: dict[int, Any]) -> tuple[Any, list[Any]]:
            merged = [floats.get(at, leaf) for at, leaf in enumerate(leaves)]
            return _loss_and_rest(loss_fn(_like(params, merged), _like(batch, rows)))

        outputs, gradients = jax.value_and_grad(loss, has_aux=True)({at: leaves[at] for at in trained})
        return [gradients[at] for at in trained], outputs

    jaxpr, flat = _jaxpr(step, weights, examples, mesh), _Flattener()
    arguments = [flat.new(variable.aval) for variable in jaxpr.jaxpr.invars]
    results = flat.inline(jaxpr, arguments, 1)
    parameters = {tensor.name: value for tensor, value in zip(tree, arguments, strict=False)}
    inputs = [arguments[len(weights) + at] for at in _with_examples(examples)]
    gradients = {tree.tensors[at].name: value for at, value in zip(trained, results, strict=False)}
    return Relations(flat.values, _needed(flat.ops, results), parameters, inputs, gradients), tree


def _abstract(what: str, tree: Any) -> list[jax.ShapeDtypeStruct]:
    """The shape and dtype of each leaf, without any sharding that it has."""
    leaves = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        try:
            aval = jax.typeof(leaf) if np.isscalar(leaf) else leaf
            dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
            leaves.append(jax.ShapeDtypeStruct(aval.shape, dtype, weak_type=getattr(aval, "weak_type", False)))
        except (AttributeError, TypeError, OverflowError):
            where = what + jax.tree_util.keystr(path)
            raise InputError(f"{where} is {leaf!r:.40}, not an array or a jax.ShapeDtypeStruct.") from None
    return leaves


def _like(tree: Any, leaves: Sequence[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _loss_and_rest(returned: Any) -> tuple[Any, list[Any]]:
    loss, rest = returned if isinstance(returned, tuple | list) and len(returned) == 2 else (returned, ())
    if getattr(loss, "shape", None) != () or not jnp.issubdtype(loss.dtype, jnp.floating):
        found = jax.typeof(loss).str_short() if isinstance(loss, jax.Array) else f"a {type(loss).__name__}"
        raise InputError(f"loss_fn must return a floating-point scalar, or (loss, aux), but its loss is {found}.")
    return loss, [leaf for leaf in jax.tree.leaves(rest) if isinstance(leaf, jax.Array)]


def _jaxpr(step: Callable[..., Any], weights: Any, examples: Any, mesh: Mesh) -> Any:
    """Traces the step, and again under the mesh if it asks for one, as a bare `PartitionSpec` in a constraint does.

    The mesh is not the first try, because under one Flax applies the names in its boxes, which may be logical ones.
    """
    abstract_mesh = AbstractMesh(tuple(mesh.values()), tuple(mesh), (AxisType.Auto,) * len(mesh))
    for under_mesh in (False, True):
        try:
            with jax.sharding.use_abstract_mesh(abstract_mesh) if under_mesh else nullcontext():
                return jax.make_jaxpr(step)(weights, examples)
        except InputError:
            raise
        except Exception as error:
            failure = error
        if "mesh" not in str(failure):
            break
    raise InputError(f"JAX cannot trace and differentiate loss_fn(params, batch): {summary(failure)}") from failure


def _with_examples(leaves: Sequence[jax.ShapeDtypeStruct]) -> list[int]:
    """The leaves with a batch dimension: those of the commonest leading size, which leaves out keys and masks."""
    arrays = {at: leaf for at, leaf in enumerate(leaves) if leaf.shape and (leaf.shape, leaf.dtype) != ((2,), "uint32")}
    sizes = [leaf.shape[0] for leaf in arrays.values()]
    rows = max(sizes, key=lambda size: (size > 1, sizes.count(size)), default=0)
    return [at for at, leaf in arrays.items() if leaf.shape[0] == rows]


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
                self.ops.append(self._elementwise(kind, [*sources, operands[0]], [result], repeats))
        else:
            if kind in ELEMENTWISE:
                operands = [self._broadcast(operand, results[0], repeats) for operand in operands]
            call = self._call(operands, results, params)
            traits = strategies_of(kind, call), flops_of(kind, call), is_lookup(kind, call)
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
        self.ops[start:start] = [self._elementwise("carry", ends[:2], ends[2:], repeats) for ends in carries]
        for layer, stack in zip(outputs[carried:], results[carried:], strict=True):
            self.ops.append(self._layer("scan_write", layer, stack, repeats))

    def _while(self, params: Mapping[str, Any], operands: list[int], results: list[int], repeats: int) -> None:
        """The trip count depends on the data, so the body counts once."""
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        inner = [self.new(aval) for aval in params["body_jaxpr"].out_avals]
        start = len(self.ops)
        again = self.inline(params["cond_jaxpr"], operands[:tested] + inner, repeats)
        outputs = self.inline(params["body_jaxpr"], operands[tested:fixed] + inner, repeats)
        carries = zip(operands[fixed:], outputs, inner, results, strict=True)
        self.ops[start:start] = [self._elementwise("carry", [*ends[:2], *again], ends[2:], repeats) for ends in carries]

    def _broadcast(self, operand: int, like: int, repeats: int) -> int:
        """A jaxpr stretches a size of 1 inside an op. XLA gets an op for that, which passes on a sharding last."""
        own, shape = self.values[operand], self.values[like].shape
        if own.shape == shape or len(own.shape) != len(shape):
            return operand
        self.values.append(Value(shape, own.size_bytes // max(prod(own.shape), 1) * prod(shape)))
        self.ops.append(self._elementwise("broadcast_in_dim", [operand], [len(self.values) - 1], repeats))
        return len(self.values) - 1

    def _copies(self, kind: str, operands: Sequence[int], repeats: int) -> list[int]:
        results = list(range(len(self.values), len(self.values) + len(operands)))
        self.values += [self.values[value] for value in operands]
        self.ops += [self._elementwise(kind, [old], [new], repeats) for old, new in zip(operands, results, strict=True)]
        return results

    def _elementwise(self, kind: str, operands: Sequence[int], results: Sequence[int], repeats: int) -> Relation:
        strategies = elementwise(self._call(operands, results, {}))
        return Relation(kind, tuple(operands), tuple(results), strategies, repeats=repeats)

    def _layer(self, kind: str, operand: int, result: int, repeats: int) -> Relation:
        return Relation(kind, (operand,), (result,), stacked(self._call([operand], [result], {}), 0), repeats=repeats)

    def _call(self, operands: Sequence[int], results: Sequence[int], params: Mapping[str, Any]) -> Call:
        return Call([self.values[at].shape for at in operands], [self.values[at].shape for at in results], params)


def _arithmetic(equation: JaxprEqn) -> Arithmetic:
    """The precision of a product's wider operand. The result's does not tell, as it may be accumulated in fp32."""
    dtypes = [atom.aval.dtype for atom in equation.invars[:2] if hasattr(atom.aval, "dtype")]
    widest = max(dtypes, key=lambda dtype: dtype.itemsize, default=None)
    if widest is None or widest.itemsize > 2:
        return "fp32"
    return "fp16" if widest.name == "float16" else "bf16"


def _needed(ops: Sequence[Relation], results: Sequence[int]) -> list[Relation]:
    """Removes dead ops. One sweep from the end would not do, as a carry is listed before the body that feeds it."""
    makers = {value: index for index, op in enumerate(ops) for value in op.results}
    needed: set[int] = set()
    pending = list(results)
    while pending:
        index = makers.get(pending.pop())
        if index is not None and index not in needed:
            needed.add(index)
            pending += ops[index].operands
    return [ops[index] for index in sorted(needed)]
