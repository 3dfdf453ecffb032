"""Shapes as people paste them: a line for each tensor, or a printed tree, with whatever else the terminal showed."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardwright.core.dtypes import dtype_named
from shardwright.core.errors import InputError
from shardwright.core.files import parse_json
from shardwright.core.names import fold
from shardwright.core.tree import MAX_NAME_LENGTH, ParamTree, Tensor, checked_tree, path_of
from shardwright.formats.shape_trees import SHAPE, parse_printed, sizes_in, tensors_in

_GAP = r"[\s:,;|=]*(?:->\s*)?"
_TENSOR = re.compile(
    rf"""(?:tensor:\s*)?[|"'(]*\s*(?P<name>[\w\0][^\s"',;|=]*?(?::[0-9]+)?)["']?(?=[\s:,;|=]){_GAP}"""
    rf"""(?:\(?(?P<before>[A-Za-z][\w.]*)\)?{_GAP})??["']?(?P<shape>{SHAPE})["']?(?P<rest>[\w\s.:,;|=()'"]*)""",
    re.IGNORECASE,
)
_LOOKS_LIKE_TENSOR = re.compile(
    r"\(DT_|torch\.Size|^tensor(_name)?:|^\w[\w-]*[./][\w./-]*[A-Za-z][\s:]+[\[(]", re.IGNORECASE
)
_TOTAL = re.compile(r"\W*total[a-z ]*(?:param|value)[a-z ]*[:=]?\s*([0-9][0-9,_]{0,30})\s*", re.IGNORECASE)
_SLICE = re.compile("\0(.+?)\0\1.*?( \\(DT_.*)", re.DOTALL)
_OPENS_TREE = re.compile(r"""\s*(?:(?:\w*[Dd]ict\w*|State)\(|\{|\[\s*(?:$|[{(\[]\s*["']))""")
_ANSI_STYLE = re.compile("\x1b\\[[0-9;]*[mK]")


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
    lines = re.split("\r\n|\r|\n", _ANSI_STYLE.sub("", text))
    first = next(
        (index for index, line in enumerate(lines) if _OPENS_TREE.match(line) or _parse_line(line.strip())), None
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


def _parse_line(line: str) -> Tensor | None:
    found = _TENSOR.fullmatch(line) if len(line) < 2 * MAX_NAME_LENGTH else None
    if not found:
        return None
    stated = found["before"] if (found["before"] or "").lower() not in ("shape", "size") else None
    if stated and not dtype_named(stated):
        return None
    words = (dtype_named(word) for word in re.findall(r"[A-Za-z][\w.]*", found["rest"]))
    dtype = dtype_named(stated) if stated else next(filter(None, words), None)
    plain_word = re.fullmatch("[A-Z][a-z]*|[A-Z]+", found["name"]) and not dtype and "Size" not in found["shape"]
    return (
        None
        if plain_word or found["rest"].count("(") != found["rest"].rstrip("),").count(")")
        else Tensor(found["name"], sizes_in(found["shape"]), dtype)
    )


def _read_lines(lines: Sequence[str], where: str, tensors: list[Tensor]) -> ParamTree:
    first_line: dict[str, int] = {}
    slices: dict[str, list[Tensor]] = defaultdict(list)
    noise: dict[int, str] = {}
    totals = []
    for number, line in enumerate((line.strip() for line in lines), 1):
        part = _SLICE.fullmatch(line)
        tensor = _parse_line(part[1] + part[2] if part else line)
        if tensor and part:
            slices[tensor.name].append(tensor)
        elif tensor:
            if first_line.setdefault(tensor.name, number) != number:
                raise InputError(f"{where}, line {number}: {tensor.name} is already on line {first_line[tensor.name]}.")
            tensors.append(tensor)
        elif total := _TOTAL.fullmatch(line[:200]):
            totals.append((number, int(re.sub("[,_]", "", total[1]))))
        elif line:
            noise[number] = line
    roots = {tensor.path[0] for tensor in tensors} if noise else set()
    for number, line in noise.items():
        word = line.split(maxsplit=1)[0][:MAX_NAME_LENGTH]
        if _LOOKS_LIKE_TENSOR.search(line[:MAX_NAME_LENGTH]) or (len(path_of(word)) > 1 and path_of(word)[0] in roots):
            raise InputError(
                f"{where}, line {number}: {line!r:.100} looks like a tensor, but is not a name, a dtype and a shape "
                "that we can read."
            )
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


def _joined(parts: Sequence[Tensor], where: str) -> Tensor:
    """A listing does not say where a part lies. Parts that are all alike are taken to divide the first dimension."""
    columns = list(zip(*(part.shape for part in parts), strict=True))
    uneven = [dim for dim, sizes in enumerate(columns) if len(set(sizes)) > 1] or [0]
    if len(uneven) > 1:
        raise InputError(f"{where}: the parts of {parts[0].name} do not show its shape. Inspect the .index file.")
    return parts[0]._replace(
        shape=tuple(sum(sizes) if dim in uneven else sizes[0] for dim, sizes in enumerate(columns))
    )
