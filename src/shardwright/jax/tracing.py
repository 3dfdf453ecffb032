"""Traces one training step on shapes alone."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from shardwright.core.dimension_relations import Relations
from shardwright.core.errors import InputError, summary
from shardwright.core.param_tree import ParamTree, Tensor, checked_tree
from shardwright.core.partition_specs import Mesh
from shardwright.formats.objects import describe
from shardwright.jax.jaxpr_relations import relations_of
from shardwright.jax.specs import named_leaves

LossFunction = Callable[[Any, Any], Any]


def trace(loss_fn: LossFunction, params: Any, batch: Any, mesh: Mesh) -> tuple[Relations, ParamTree]:
    """The loss, anything that is returned beside it, and the gradient of each floating-point leaf of `params`."""
    if not callable(loss_fn):
        raise InputError(f"loss_fn must be a function of params and a batch, not {loss_fn!r:.60}.")
    weights, examples = _abstract("params", params), _abstract("batch", batch)
    tree = checked_tree("params", (describe(name, leaf) or Tensor(name, ()) for name, leaf in named_leaves(params)))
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

    names = [tensor.name for tensor in tree]
    graph = relations_of(
        _jaxpr(step, weights, examples, mesh),
        {name: at for at, name in enumerate(names)},
        [len(weights) + at for at in _with_examples(examples)],
        {names[at]: position for position, at in enumerate(trained)},
    )
    return graph, tree


def _abstract(what: str, tree: Any) -> list[jax.ShapeDtypeStruct]:
    """Without the shardings that the leaves may have now."""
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
    """A bare `PartitionSpec` in a sharding constraint needs a mesh. It is the second try, because under a mesh Flax
    applies the names in its boxes, which may be logical ones."""
    try:
        return jax.make_jaxpr(step)(weights, examples)
    except InputError:
        raise
    except Exception as error:
        failure = error
    if "mesh" in str(failure):
        try:
            with jax.sharding.use_abstract_mesh(
                AbstractMesh(tuple(mesh.values()), tuple(mesh), (AxisType.Auto,) * len(mesh))
            ):
                return jax.make_jaxpr(step)(weights, examples)
        except InputError:
            raise
        except Exception as error:
            failure = error
    raise InputError(f"JAX cannot trace and differentiate loss_fn(params, batch): {summary(failure)}") from failure


def _with_examples(leaves: Sequence[jax.ShapeDtypeStruct]) -> list[int]:
    """A batch may also hold keys, scalars and shared masks. The leading size that most of its arrays have counts."""
    arrays = {at: leaf for at, leaf in enumerate(leaves) if leaf.shape and (leaf.shape, leaf.dtype) != ((2,), "uint32")}
    sizes = [leaf.shape[0] for leaf in arrays.values()]
    rows = max(sizes, key=lambda size: (size > 1, sizes.count(size)), default=0)
    return [at for at, leaf in arrays.items() if leaf.shape[0] == rows]
