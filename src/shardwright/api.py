"""`inspect`, `check` and `convert`. Each imports its readers when it is called."""

import os
from collections.abc import Callable
from typing import Any

from shardwright.core.files import PathLike
from shardwright.core.findings import Check
from shardwright.core.specs import parse_mesh
from shardwright.core.tree import ParamTree
from shardwright.core.workload import Optimizer


def inspect(source: Any) -> ParamTree:
    """The names, shapes and dtypes in `source`, from its headers alone.

    It takes a checkpoint, a listing, a config, a Hub id or `file.py:function`; or a module, a state dict or a pytree.
    """
    from shardwright.formats.sources import open_source

    if isinstance(source, ParamTree):
        return source
    if isinstance(source, str | os.PathLike):
        if checkpoint := open_source(os.fspath(source)):
            return checkpoint.tree
        from shardwright.torch.models.sources import load_shapes

        source = load_shapes(os.fspath(source))
    from shardwright.formats.objects import read_object

    return read_object(source)


def check(source: Any, rules: Any, mesh: Any, *, optimizer: Optimizer = "adamw") -> Check:
    """Every fault of the rules on `source`, and the bytes that they leave on each device.

    `source` is anything that `inspect` takes. `rules` is a `Rules`, a path, or a list that `Rules.of` understands.
    `mesh` is `"data=2,model=4"`, a dict, or a JAX mesh.
    """
    from shardwright.formats.rules import read_rules
    from shardwright.sharding.check import check_rules

    sizes, parsed = parse_mesh(mesh), read_rules(rules)
    return check_rules(inspect(source), parsed, sizes, optimizer)


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    overwrite: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> ParamTree:
    """Writes any checkpoint that we read as one safetensors file, bit for bit, and returns what it wrote."""
    from shardwright.export.safetensors import write_safetensors
    from shardwright.formats.sources import open_values

    return write_safetensors(open_values(os.fspath(source)), destination, overwrite, progress)
