"""One line of a listing: a tensor, a stated total, or something that only looks like a tensor."""

import re

from shardwright.core.dtypes import dtype_named
from shardwright.core.param_tree import MAX_NAME_LENGTH, Tensor
from shardwright.formats.shape_trees import SHAPE, sizes_in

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


def tensor_on(line: str) -> Tensor | None:
    if len(line) >= 2 * MAX_NAME_LENGTH:
        return None
    line = _STRUCT.sub(r"\1", _DTYPE_FIRST.sub(r"\1", _without_logger(line)))
    preamble = _PREAMBLE.match(line)
    return (preamble and _parse(line[preamble.end() :])) or _parse(line)


def total_on(line: str) -> int | None:
    found = _TOTAL.fullmatch(_without_logger(line[:200]))
    return int(re.sub("[,_]", "", found[1])) if found else None


def looks_like_tensor(line: str) -> bool:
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
    # A title such as `Layers (12)`, or the prompt `In [3]:`.
    prose = (
        re.fullmatch("[A-Z][a-z]+|[A-Z]{2,}", found["name"]) and not dtype and not re.search("Size|,", found["shape"])
    )
    opened, closed = found["rest"].count("("), found["rest"].count(")")
    if prose or not closed - 1 <= opened <= closed:  # a printed pair closes one more than it opens
        return None
    return Tensor(found["name"], sizes_in(found["shape"]), dtype)
