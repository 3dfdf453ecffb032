"""Reads shapes as people paste them: a line for each tensor or a printed tree, amid other terminal output."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardwright.core.dtypes import dtype_named
from shardwright.core.errors import InputError
from shardwright.core.files import parse_json
from shardwright.core.names import fold
from shardwright.core.param_tree import MAX_NAME_LENGTH, MAX_PATH_LENGTH, ParamTree, Tensor, checked_tree
from shardwright.formats.shape_trees import SHAPE, parse_printed, sizes_in, tensors_in

_SLICE = re.compile("\0(.+?)\0\1.*?( \\(DT_.*)", re.DOTALL)
_OPENS_TREE = re.compile(r"""\s*(?:(?:\w*[Dd]ict\w*|State)\(|\{|\[\s*(?:$|[{(\[]\s*["']))""")
_CLOSES_TREE = re.compile(r"[^$#%>].*[\])}]|[\])}]")
_DECORATION = re.compile(r"\x1b\[[0-9;]*[mK]|^Out ?\[[0-9]+\]: ?|Parameter containing:", re.MULTILINE)
_ROOT = re.compile(r"[\w-]+[./](?![\w.]*\()")  # but not the start of a call that was typed at a prompt
_HEADING = re.compile(r"([\w.-]+):")
_OUR_TABLE = re.compile(r"shape +dtype +values +size")
_GAP = r"[\s:,;|=]*(?:->\s*)?"
_TENSOR = re.compile(
    rf"""[|"'`(\s]*(?P<name>[./]?[\w\0][^\s"'`,;|=]*?(?::[0-9]+)?)["'`]?(?=[\s:,;|=])(?>{_GAP})"""
    rf"""(?:\(?(?P<before>[A-Za-z][\w.]*+)\)?(?>{_GAP}))??["'`]?(?P<shape>{SHAPE})["'`]?(?P<rest>[\w\s.:,;|=()'"<>]*)""",
    re.IGNORECASE,
)
_SHAPE_FIRST = re.compile(rf"(?P<shape>{SHAPE})[\s,;|]+(?P<name>\w[\w./-]*)")
# The head of a log line, from absl or from `logging`'s usual format.
_LOGGER = re.compile(r"[IWE][0-9]{4} [0-9:.]+ +[0-9]+ \S+\] +|[0-9][0-9:., -]+(?:\S+ - )?(?:INFO|DEBUG) - ")
# An abstract array as JAX prints it, and a dtype that is labelled before the shape.
_STRUCT = re.compile(r"\b(?:ShapeDtypeStruct|ShapedArray)\((.*)\)$")
_DTYPE_FIRST = re.compile(r"(?<=\s)dtype[=:] ?([\w.]++)[,\s]+(?:shape|size)[=:]")
_ANOTHER = re.compile(r"\s(?!torch\.)[A-Za-z_]\w*+\.[\w.]++:?\s+\([0-9]")
# What a logger, a counter, a bullet or a label puts before a name.
_PREAMBLE = re.compile(
    r"(?:(?:\[[\w :.,-]+\]:?\s|[0-9][0-9:.,/T-]*\)?\s|[-*]\s|(?:INFO|DEBUG)(?::[\w.]+:|[:\s])|<tf\.Variable\s"
    r"|(?i:tensor|layer|name|key|param|parameter|variable)(?:[_ ]name)?\s*[:=])\s*)++"
)
# JAX's ['a'][0].b, and the ('a', 'b') of a flattened dict.
_KEY_PATH = re.compile(r"""\.?\w*(?:\[(?:'[^'\s]+'|[0-9]+)\](?:\.\w+)*)+(?=[\s:])|\((?:'[^'\s]+',? ?)+\)(?=[\s:])""")
_LOOKS_LIKE_TENSOR = re.compile(
    r"(?i:\(DT_|torch\.Size|^tensor(_name)?:)|^<tf\.Variable"
    r"|^[./]?\w[\w-]*[./][\w./-]*[A-Za-z][\s:]+([\[(]|[0-9]+ ?x ?[0-9])"
    r"|^\w[\w-]*+[./][\w./-]++:?\s+([\w.=]++[,\s]*+){1,3}[\[(](shape=\()?[0-9]+\s*[,x\])]"
    r"|^[A-Za-z_][\w./-]*+[\s:]+([\[(][0-9]+, ?[0-9?]|(b?float|u?int|fp)[0-9]\w*+\s*[\[(])"
    r"|^(?![A-Z][A-Za-z]*\b)[A-Za-z_][\w./-]*[\s:]+[\[(]\s*(([-?0-9]+|None)\s*([,x\])]|$)|$)"
)
# A word that can only be meant as a dtype, whether or not we know it.
_DTYPE = r"(?:(?:torch|j?np|tf)\.)?(?:(?:b?float|q?u?int|complex|bf|nf|fp)[0-9]\w*|DT_\w+)"
_TRAILING_DTYPE = re.compile(rf"(?<![\w.])({_DTYPE})|\bdtype[=:] ?(?!None)([\w.]+)")
_TOTAL = re.compile(
    r"\W*(?:(?:total|number of)(?![a-z -]*trainable)[a-z ]*(?:param|value)[a-z ]*[:=]?|total:)\s*"
    r"([0-9][0-9,_]{0,30})\s*(?:param[a-z]*|values)?\s*(?:\(.*\))?",
    re.IGNORECASE,
)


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
    first = next((at for at, line in enumerate(lines) if _OPENS_TREE.match(line) or _tensor_on(line.strip())), None)
    if first is None or not _OPENS_TREE.match(lines[first]):
        return _read_lines(lines, where, [])
    closing = (at for at in reversed(range(first, len(lines))) if _CLOSES_TREE.fullmatch(lines[at].strip()))
    last = next(closing, len(lines) - 1)
    tensors = list(tensors_in(_parse_tree("\n".join(lines[first : last + 1]).strip(), where, first + 1), where))
    return _read_lines([*lines[:first], *[""] * (last + 1 - first), *lines[last + 1 :]], where, tensors)


def _parse_tree(text: str, where: str, first_line: int) -> Any:
    is_json = re.match(r'[\s{\[]*"', text) and not re.search(r'"\s*[:,]\s*(\(|[A-Za-z_.]+\()', text)
    return parse_json("\n" * (first_line - 1) + text, where) if is_json else parse_printed(text, where, first_line)


def _read_lines(lines: Sequence[str], where: str, tensors: list[Tensor]) -> ParamTree:
    listed, slices, others = _sort_lines(lines, where)
    totals = {number: total for number, line in others.items() if (total := _total_on(line)) is not None}
    noise = {number: line for number, line in others.items() if number not in totals}
    _require_harmless(noise, tensors + listed, where)
    tensors = tensors + listed + [_joined(parts, where) for parts in slices.values()]
    if not tensors:
        raise InputError(
            f"{where} is not a checkpoint, and lists no tensor such as `model/wte (DT_FLOAT) [50257,1600]`."
        )
    tree = checked_tree(where, tensors)
    notes = [f"{name} is listed in {len(parts)} parts, which were joined." for name, parts in slices.items()]
    for number, stated in totals.items():
        if stated != tree.values:
            notes += [
                f"Line {number} states a total of {stated:,} values, but the tensors listed have {tree.values:,}."
            ]
    if noise:
        notes.append(f"Lines that list no tensor were passed over: {fold(map(str, noise))[0].strip('{}'):.60}.")
    return replace(tree, notes=tuple(notes))


def _sort_lines(lines: Sequence[str], where: str) -> tuple[list[Tensor], dict[str, list[Tensor]], dict[int, str]]:
    """Returns the whole tensors, the slices of those that are listed only in slices, and the other lines by number."""
    tensors: list[Tensor] = []
    first_line: dict[str, int] = {}
    slices: dict[str, list[Tensor]] = defaultdict(list)
    others: dict[int, str] = {}
    headings: list[tuple[int, int, str]] = []  # of an indented outline: each one's depth, line number and name
    for number, indented in enumerate(lines, 1):
        line, depth = indented.strip(), len(indented) - len(indented.lstrip())
        headings = [heading for heading in headings if heading[0] < depth or not line]
        part = _SLICE.fullmatch(line[: 2 * MAX_NAME_LENGTH])
        tensor = _tensor_on(part[1] + part[2] if part else line)
        if tensor and part:
            slices[tensor.name].append(tensor)
        elif tensor:
            if headings and len(tensor.path) == 1:
                tensor = tensor._replace(name="/".join([*(name for *_, name in headings), tensor.name]))
                for _, used, _ in headings:
                    others.pop(used, None)
            if first_line.setdefault(tensor.name, number) != number:
                raise InputError(f"{where}, line {number}: {tensor.name} is already on line {first_line[tensor.name]}.")
            tensors.append(tensor)
        elif _OUR_TABLE.fullmatch(line):
            raise InputError(f"{where}, line {number}: this table is for people. Save it with --to flat instead.")
        elif line:
            others[number] = line
            if (heading := _HEADING.fullmatch(line)) and len(headings) <= MAX_PATH_LENGTH:
                headings.append((depth, number, heading[1]))
    return tensors, {name: parts for name, parts in slices.items() if name not in first_line}, others


def _require_harmless(noise: dict[int, str], tensors: Sequence[Tensor], where: str) -> None:
    """Refuses a skipped line that looks like a tensor, or that begins like their names and so was cut short."""
    roots = {root[0] for tensor in tensors if (root := _ROOT.match(tensor.name))} if noise else set()
    for number, line in noise.items():
        if _looks_like_tensor(line) or ((root := _ROOT.match(line)) and root[0] in roots):
            raise InputError(
                f"{where}, line {number}: {line!r:.100} looks like a tensor, but is not a name, a dtype and a shape "
                "that we can read."
            )


def _joined(parts: Sequence[Tensor], where: str) -> Tensor:
    """Joins a tensor's slices. A listing does not place them, so equal ones are taken to divide dimension 0."""
    columns = list(zip(*(part.shape for part in parts), strict=True))
    uneven = [dim for dim, sizes in enumerate(columns) if len(set(sizes)) > 1] or [0]
    if len(uneven) > 1:
        raise InputError(f"{where}: the parts of {parts[0].name} do not show its shape. Inspect the .index file.")
    shape = tuple(sum(sizes) if dim in uneven else sizes[0] for dim, sizes in enumerate(columns))
    return parts[0]._replace(shape=shape)


def _tensor_on(line: str) -> Tensor | None:
    if len(line) >= 2 * MAX_NAME_LENGTH:
        return None
    line = _STRUCT.sub(r"\1", _DTYPE_FIRST.sub(r"\1", _without_logger(line)))
    preamble = _PREAMBLE.match(line)
    return (preamble and _parse(line[preamble.end() :])) or _parse(line)


def _total_on(line: str) -> int | None:
    found = _TOTAL.fullmatch(_without_logger(line[:200]))
    return int(re.sub("[,_]", "", found[1])) if found else None


def _looks_like_tensor(line: str) -> bool:
    line = _without_logger(line[:MAX_NAME_LENGTH])
    return bool(_LOOKS_LIKE_TENSOR.search(line) or re.match(rf'{_DTYPE}[\s,;|"]+{SHAPE}', line))


def _without_logger(line: str) -> str:
    return line[head.end() :] if (head := _LOGGER.match(line)) else line


def _parse(line: str) -> Tensor | None:
    if (keys := _KEY_PATH.match(line)) and "'" in keys[0]:
        quoted_or_bare = re.findall(r"'([^']+)'|(\w+)", keys[0])
        line = "/".join(map("".join, quoted_or_bare)) + line[keys.end() :]
    swapped = _SHAPE_FIRST.fullmatch(line)
    if swapped and not re.fullmatch(r"\[[0-9]+\]", swapped["shape"]):  # the shell numbers a job so: `[1] 4242`
        line = f"{swapped['name']} {swapped['shape']}"
    found = _TENSOR.fullmatch(line)
    if not found or _ANOTHER.search(found["rest"]) or re.fullmatch(_DTYPE, found["name"]):
        return None
    stated = found["before"] if (found["before"] or "").lower() not in ("shape", "size") else None
    if stated and not dtype_named(stated):
        return None
    words = (dtype_named(word) for word in re.findall(r"[A-Za-z][\w.]*", found["rest"]))
    dtype = dtype_named(stated) if stated else next(filter(None, words), None)
    if not dtype and (unknown := _TRAILING_DTYPE.search(found["rest"])):
        dtype = unknown[1] or unknown[2]  # for `checked_tree` to refuse by name
    titled = re.fullmatch("[A-Z][a-z]+|[A-Z]{2,}", found["name"])  # as in `Layers (12)`, or the prompt `In [3]:`
    prose = titled and not dtype and not re.search("Size|,", found["shape"])
    opened, closed = found["rest"].count("("), found["rest"].count(")")
    if prose or not closed - 1 <= opened <= closed:  # a printed pair closes one more than it opens
        return None
    return Tensor(found["name"], sizes_in(found["shape"]), dtype)
