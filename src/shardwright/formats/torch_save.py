"""Reads what `torch.save` writes, as a zip or in the legacy layout, without torch."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

from shardwright.core.dtypes import DTYPES, dtype_named
from shardwright.core.errors import InputError
from shardwright.core.files import MAX_NESTING, MAX_TEXT_BYTES
from shardwright.core.param_tree import Tensor, checked_tree, require_shape
from shardwright.formats.checkpoint import Checkpoint, Contents, Stored, in_one_piece, left_out, mapped, require_length
from shardwright.formats.pickle_parser import DICT, LIST, Object, read_pickle
from shardwright.formats.zip_members import Opener, locate

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")


class View(NamedTuple):
    """A tensor, as a part of a storage."""

    storage: str | None  # None for a tensor on the meta device
    storage_bytes: int
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


Storages = Mapping[str, tuple[Contents, int]]


def read_torch_zip(path: Path) -> Checkpoint:
    return _checkpoint(path, *parse_zip(partial(path.open, "rb"), partial(mapped, path), path))


def parse_zip(reopen: Opener, contents: Contents, where: object) -> tuple[list[tuple[str, View]], list[str], Storages]:
    with reopen() as file, ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "byteorder" in members and archive.open(members["byteorder"]).read(16) != b"little":
            raise InputError(f"{where} was saved on a big-endian machine, which we cannot read.")
        if members["data.pkl"].file_size > 4 * MAX_TEXT_BYTES:
            raise InputError(f"{where}: its pickle is past the limit of {4 * MAX_TEXT_BYTES // 2**20} MiB.")
        views, others = _find_tensors(*read_pickle(archive.read(members["data.pkl"]), where), where)
        storages = {}
        for name, view in views:
            if view.storage is not None:
                member = members.get(f"data/{view.storage}")
                if member is None or member.file_size < view.storage_bytes:
                    raise InputError(f"{where}: the values of {name} are missing or truncated.")
                storages[view.storage] = locate(file, reopen, contents, member, f"{where}: {name}")
    return views, others, storages


def read_torch_legacy(path: Path) -> Checkpoint:
    """Five pickles: a magic number, a version, the platform, the object, and the order of the storages that follow."""
    stream = mapped(path)
    if read_pickle(stream, path)[0] != LEGACY_MAGIC:
        raise InputError(f"{path} is a plain pickle, not a torch checkpoint. Nothing was run.")
    _, platform, saved, keys = (read_pickle(stream, path) for _ in range(4))
    if ("little_endian", False) in platform[0].items:
        raise InputError(f"{path} was saved on a big-endian machine, which we cannot read.")
    views, others = _find_tensors(*saved, path)
    sizes = {view.storage: view.storage_bytes for _, view in views}
    storages, offset = {}, stream.tell()
    for key in keys[0].elements:
        if key not in sizes:
            raise InputError(f"{path} holds values outside any tensor. Save it again with a newer torch.")
        storages[key] = (partial(mapped, path), offset + 8)
        offset += 8 + sizes[key]
    require_length(path, offset, "its last tensor")
    return _checkpoint(path, views, others, storages)


def stored(view: View, storages: Storages) -> Stored:
    contents, offset = storages[str(view.storage)]
    item_bytes = DTYPES[view.dtype].size_bytes
    return Stored(contents, offset + view.offset * item_bytes, view.shape, item_bytes, view.strides)


def _checkpoint(path: Path, views: list[tuple[str, View]], others: list[str], storages: Storages) -> Checkpoint:
    first: dict[View, str] = {}
    tensors, pieces = [], {}
    for name, view in views:
        earliest = first.setdefault(view, name) if view.storage is not None and all(view.shape) else name
        tensors.append(Tensor(name, view.shape, view.dtype, tied_to=None if earliest == name else earliest))
        if view.storage is not None:
            pieces[name] = in_one_piece(tensors[-1], stored(view, storages))
    empty = next((name for name, view in views if view.storage is None), None)
    no_values = empty and f"{path} has no values for {empty}, which was saved from the meta device."
    return Checkpoint(checked_tree(str(path), tensors, left_out(others)), pieces, no_values, {"format": "pt"})


def _find_tensors(root: Any, opcodes: int, where: object) -> tuple[list[tuple[str, View]], list[str]]:
    """The tensors by name, and the names of the outermost values that hold none."""
    views: list[tuple[str, View]] = []
    seen: set[int] = set()
    visits_left = 4 * opcodes + 1000  # a pickle can refer to one list a billion times in a few bytes

    def visit(node: Any, path: tuple[str, ...]) -> list[str]:
        nonlocal visits_left
        visits_left -= 1
        if visits_left < 0 or len(path) > MAX_NESTING:
            raise InputError(
                f"{where}: its content repeats itself, or is nested past the limit of {MAX_NESTING} levels."
            )
        name, found = ".".join(path) or "tensor", len(views)
        maker = node.maker if isinstance(node, Object) else LIST
        if maker.name.startswith("_rebuild_") and maker.module.startswith("torch"):
            views.append((name, _view(node, f"{where}: {name}")))
            return []
        if maker not in (DICT, LIST) and maker.module != "collections":
            if id(node) in seen:  # objects may point back at their owners
                return []
            seen.add(id(node))
        others = [other for key, child in _children(node) for other in visit(child, (*path, key))]
        if len(views) == found:
            return [name]
        seen.discard(id(node))  # a shared module has its tensors under each of its names, as in a state dict
        return others

    others = visit(root, ())
    return views, others


def _children(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, tuple):
        yield from ((str(index), child) for index, child in enumerate(node))
    elif isinstance(node, Object):
        fields = node.fields()
        if "_modules" in fields:  # a whole module was saved
            members = (pair for key in _MODULE_FIELDS if key in fields for pair in fields[key].items)
            pairs = [pair for pair in members if pair[1] is not None]
        elif node.maker.name == "OrderedDict" and node.args:  # as Python 2 wrote it
            pairs = [tuple(pair.elements) if isinstance(pair, Object) else pair for pair in node.args[0].elements]
        else:
            fields.pop("_metadata", None)  # a state dict's version numbers
            pairs = [*node.items, *enumerate((*node.args, *node.elements)), *fields.items()]
        for index, (key, child) in enumerate(pairs):
            parts = key if isinstance(key, tuple) and 0 < len(key) <= MAX_NESTING else (key,)
            plain = all(isinstance(part, str | int | float) for part in parts)
            yield ".".join(map(str, parts)) if plain else str(index), child


def _view(node: Object, where: str) -> View:
    kind, args = node.maker.name.removeprefix("_rebuild_"), node.args
    if kind in ("parameter", "parameter_with_state"):
        return _view(args[0], where)
    if kind in ("from_type", "from_type_v2"):
        return _view(Object(args[0], args[2]), where)
    if kind == "meta_tensor_no_storage":
        return View(None, 0, _dtype(args[0], where), 0, require_shape(args[1], where), ())
    if kind not in ("tensor", "tensor_v2", "tensor_v3"):
        raise InputError(f"{where} is not a dense tensor ({kind}). Save it as one.")
    _, storage_type, key, _, length, *legacy_view = args[0].args
    flags = args[7 if kind == "tensor_v3" else 6 :]
    if any(legacy_view) or any(value for flag in flags if flag for _, value in flag.items):
        raise InputError(f"{where} was saved as a lazy or nested view. Save a clone of it.")
    dtype = _dtype(args[6] if kind == "tensor_v3" else storage_type, where)
    item_bytes = DTYPES[dtype].size_bytes
    offset, shape, strides = args[1], require_shape(args[2], where), tuple(args[3])
    if not all(type(number) is int and number >= 0 for number in (length, offset, *strides)):
        raise ValueError("a size is not a number")
    storage_bytes = length if storage_type.name == "UntypedStorage" else length * item_bytes
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and (last + 1) * item_bytes > storage_bytes:
        raise InputError(f"{where} reaches past the end of its stored values.")
    return View(key + "", storage_bytes, dtype, offset, shape, strides)


def _dtype(named: Any, where: str) -> str:
    dtype = dtype_named(named.name)
    if dtype is None:
        raise InputError(f"{where} has the dtype {named.name}, which we do not know.")
    return dtype
