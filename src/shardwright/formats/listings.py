"""Shapes as people paste them: a line for each tensor, or a printed tree, with whatever else the terminal showed."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardwright.core.errors import InputError
from shardwright.core.files import parse_json
from shardwright.core.names import fold
from shardwright.core.param_tree import MAX_NAME_LENGTH, MAX_PATH_LENGTH, ParamTree, Tensor, checked_tree
from shardwright.formats.listing_lines import looks_like_tensor, tensor_on, total_on
from shardwright.formats.shape_trees import parse_printed, tensors_in

_SLICE = re.compile("\0(.+?)\0\1.*?( \\(DT_.*)", re.DOTALL)
_OPENS_TREE = re.compile(r"""\s*(?:(?:\w*[Dd]ict\w*|State)\(|\{|\[\s*(?:$|[{(\[]\s*["']))""")
_DECORATION = re.compile(r"\x1b\[[0-9;]*[mK]|^Out ?\[[0-9]+\]: ?|Parameter containing:", re.MULTILINE)
_ROOT = re.compile(r"[\w-]+[./](?![\w.]*\()")  # but not the start of a call that was typed at a prompt
_HEADING = re.compile(r"([\w.-]+):")
_OUR_TABLE = re.compile(r"shape +dtype +values +size")


def read_listing(data: bytes, where: str) -> ParamTree:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{where} is neither a checkpoint that we know nor UTF-8 text (see byte {error.start:,}). "
            "If it is a listing, save it as UTF-8."
        ) from None
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{where} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    lines = re.split("\r\n|\r|\n", _DECORATION.sub("", text))
    first = next(
        (index for index, line in enumerate(lines) if _OPENS_TREE.match(line) or tensor_on(line.strip())), None
    )
    if first is None or not _OPENS_TREE.match(lines[first]):
        return _read_lines(lines, where, [])
    closing = (
        index
        for index in reversed(range(first, len(lines)))
        if re.fullmatch(r"[^$#%>].*[\])}]|[\])}]", lines[index].strip())
    )
    last = next(closing, len(lines) - 1)
    tensors = list(tensors_in(_parse_tree("\n".join(lines[first : last + 1]).strip(), where, first + 1), where))
    return _read_lines([*lines[:first], *[""] * (last + 1 - first), *lines[last + 1 :]], where, tensors)


def _parse_tree(text: str, where: str, first_line: int) -> Any:
    is_json = re.match(r'[\s{\[]*"', text) and not re.search(r'"\s*[:,]\s*(\(|[A-Za-z_.]+\()', text)
    return parse_json("\n" * (first_line - 1) + text, where) if is_json else parse_printed(text, where, first_line)


def _read_lines(lines: Sequence[str], where: str, tensors: list[Tensor]) -> ParamTree:
    first_line: dict[str, int] = {}
    slices: dict[str, list[Tensor]] = defaultdict(list)
    noise: dict[int, str] = {}
    totals = []
    headings: list[tuple[int, int, str]] = []  # of an indented outline: each one's depth, line number and name
    for number, indented in enumerate(lines, 1):
        line, depth = indented.strip(), len(indented) - len(indented.lstrip())
        while line and headings and headings[-1][0] >= depth:
            headings.pop()
        part = _SLICE.fullmatch(line[: 2 * MAX_NAME_LENGTH])
        tensor = tensor_on(part[1] + part[2] if part else line)
        if tensor and part:
            slices[tensor.name].append(tensor)
        elif tensor:
            if headings and len(tensor.path) == 1:
                tensor = tensor._replace(name="/".join([*(name for *_, name in headings), tensor.name]))
                for _, used, _ in headings:
                    noise.pop(used, None)
            if first_line.setdefault(tensor.name, number) != number:
                raise InputError(f"{where}, line {number}: {tensor.name} is already on line {first_line[tensor.name]}.")
            tensors.append(tensor)
        elif (total := total_on(line)) is not None:
            totals.append((number, total))
        elif line:
            noise[number] = line
            if _OUR_TABLE.fullmatch(line):
                raise InputError(f"{where}, line {number}: this table is for people. Save it with --to flat instead.")
            if (heading := _HEADING.fullmatch(line)) and len(headings) <= MAX_PATH_LENGTH:
                headings.append((depth, number, heading[1]))
    _require_harmless(noise, tensors, where)
    notes = [
        f"{name} is listed in {len(parts)} parts, which were joined."
        for name, parts in slices.items()
        if name not in first_line
    ]
    tensors += [_joined(parts, where) for name, parts in slices.items() if name not in first_line]
    if not tensors:
        raise InputError(
            f"{where} is not a checkpoint, and lists no tensor such as `model/wte (DT_FLOAT) [50257,1600]`."
        )
    tree = checked_tree(where, tensors)
    for number, stated in totals:
        if stated != tree.values:
            notes.append(
                f"Line {number} states a total of {stated:,} values, but the tensors listed have {tree.values:,}."
            )
    if noise:
        notes.append(f"Lines that list no tensor were passed over: {fold(map(str, noise))[0].strip('{}'):.60}.")
    return replace(tree, notes=tuple(notes))


def _require_harmless(noise: dict[int, str], tensors: Sequence[Tensor], where: str) -> None:
    """A line that begins as the tensors' names do is one that was cut short."""
    roots = {root[0] for tensor in tensors if (root := _ROOT.match(tensor.name))} if noise else set()
    for number, line in noise.items():
        if looks_like_tensor(line) or ((root := _ROOT.match(line)) and root[0] in roots):
            raise InputError(
                f"{where}, line {number}: {line!r:.100} looks like a tensor, but is not a name, a dtype and a shape "
                "that we can read."
            )


def _joined(parts: Sequence[Tensor], where: str) -> Tensor:
    """A listing does not say where a part lies. Parts that are all alike are taken to divide the first dimension."""
    columns = list(zip(*(part.shape for part in parts), strict=True))
    uneven = [dim for dim, sizes in enumerate(columns) if len(set(sizes)) > 1] or [0]
    if len(uneven) > 1:
        raise InputError(f"{where}: the parts of {parts[0].name} do not show its shape. Inspect the .index file.")
    return parts[0]._replace(
        shape=tuple(sum(sizes) if dim in uneven else sizes[0] for dim, sizes in enumerate(columns))
    )
