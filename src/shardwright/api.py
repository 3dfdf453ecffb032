"""`inspect`, `check`, `shard` and `convert`. Each imports what it needs when it is called."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.core.check_findings import Check
from shardwright.core.errors import ShardwrightError
from shardwright.core.files import PathLike, require_free
from shardwright.core.param_tree import ParamTree
from shardwright.core.sharding_rules import Rules
from shardwright.core.workload import EXAMPLES_PER_DEVICE, Optimizer, require_counts

if TYPE_CHECKING:
    from shardwright.sharding.check import Target
    from shardwright.sharding.derive import Deriver


@dataclass(frozen=True)
class Example:
    """The size of the batch that traffic is predicted for."""

    batch: int | None = None
    seq: int | None = None
    target_seq: int | None = None

    def __post_init__(self) -> None:
        require_counts(**vars(self))


def inspect(source: Any) -> ParamTree:
    """The names, shapes and dtypes in `source`, from its headers alone.

    It takes a checkpoint, a listing, a config, a Hub id or `file.py:function`; or a module, a state dict or a pytree.
    """
    from shardwright.formats.format_detection import open_source
    from shardwright.formats.quantization import with_quantization

    if isinstance(source, ParamTree):
        return source
    if isinstance(source, str | os.PathLike):
        if checkpoint := open_source(os.fspath(source)):
            return with_quantization(checkpoint.tree, Path(source) if Path(source).exists() else None)
        from shardwright.torch.models.loading import load_shapes

        source = load_shapes(os.fspath(source))
    from shardwright.formats.in_memory import read_object

    return with_quantization(read_object(source))


def check(
    source: Any,
    rules: Any,
    mesh: Any,
    *,
    optimizer: Optimizer = "adamw",
    batch: int | None = None,
    seq: int | None = None,
    target_seq: int | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Check:
    """Every fault of the rules on `source`, and the bytes that they leave on each device.

    `source` is anything that `inspect` takes. `rules` is a `Rules`, a path, or a list that `Rules.of` understands.
    `mesh` is `"data=2,model=4"`, a dict, or a JAX mesh. If `source` names a model, the rules are also checked against
    its heads and fused weights, and their traffic on such a batch is predicted.
    """
    from shardwright.formats.rules import read_rules
    from shardwright.sharding.check import Target, check_rules

    target, parsed, example = Target(mesh, None, optimizer), read_rules(rules), Example(batch, seq, target_seq)
    stored, has_model = _shapes(source, progress)
    if stored and not has_model:
        return check_rules(stored, parsed, target.mesh, optimizer)
    try:
        deriver = _deriver(source, target, example, progress)
        deriver = deriver.for_checkpoint(stored, parsed) if stored else deriver
    except ShardwrightError as error:
        if example != Example():
            raise
        result = check_rules(stored or inspect(source), parsed, target.mesh, optimizer)
        return result.with_notes(f"Only the shapes were checked. {error}")
    progress("Pricing the rules")
    return deriver.check(parsed)


def shard(
    source: Any,
    mesh: Any,
    *,
    batch: int | None = None,
    seq: int | None = None,
    target_seq: int | None = None,
    devices: str | None = None,
    optimizer: Optimizer = "adamw",
) -> Rules:
    """Rules for `source` on `mesh`: tensor parallel if it names a model, and FSDP if it has only shapes."""
    from shardwright.sharding.check import Target

    rules, result = derive(source, Target(mesh, devices, optimizer), Example(batch, seq, target_seq))
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return rules


def derive(
    source: Any, target: "Target", example: Example, progress: Callable[[str], None] = lambda _: None
) -> tuple[Rules, Check]:
    from shardwright.sharding.derive import derive_from_shapes

    tree, has_model = _shapes(source, progress)
    if tree and not has_model:
        return derive_from_shapes(tree, target)
    deriver = _deriver(source, target, example, progress)
    progress("Choosing the splits")
    return deriver.derive()


def _shapes(source: Any, progress: Callable[[str], None]) -> tuple[ParamTree | None, bool]:
    """The tensors, if they are at hand without building a model, and whether there is a model to build.

    Besides a config and a function, a PyTorch checkpoint has one if its config is with it, in a folder or on the Hub.
    """
    from shardwright.formats.format_detection import open_source

    if not isinstance(source, str | os.PathLike):
        return inspect(source), False
    progress(f"Reading {source}")
    if (checkpoint := open_source(os.fspath(source))) is None:
        return None, True
    path = Path(source)
    has_config = (path / "config.json").is_file() or not (path.exists() or Path(f"{source}.index").exists())
    from_torch = not any("/" in tensor.name for tensor in checkpoint.tree)
    return checkpoint.tree, has_config and from_torch


def _deriver(source: Any, target: "Target", example: Example, progress: Callable[[str], None]) -> "Deriver":
    from shardwright.sharding.derive import Deriver

    usual_rows = EXAMPLES_PER_DEVICE * target.mesh.size
    progress(f"Capturing {source} without weights")
    from shardwright.torch.model_relations import load_relations  # takes seconds, so bad input is refused first

    graph, tree = load_relations(os.fspath(source), example.batch, usual_rows, example.seq, example.target_seq)
    return Deriver(graph, tree, target)


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    overwrite: bool = False,
    progress: Callable[[str], None] = lambda _: None,
) -> ParamTree:
    """Writes any checkpoint that we read as one safetensors file, bit for bit, and returns what it wrote."""
    from shardwright.export.safetensors import write_safetensors
    from shardwright.formats.format_detection import open_values

    if not overwrite:
        require_free(destination)  # before any download
    return write_safetensors(open_values(os.fspath(source)), destination, overwrite, progress)
