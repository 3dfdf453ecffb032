"""Reading YAML within limits, and writing it. Only lists, mappings and plain values are ever built."""

import re
from collections.abc import Iterable
from typing import Any, ClassVar

import yaml

from shardwright.core.errors import InputError
from shardwright.core.files import MAX_NESTING, PathLike, read_small

MAX_YAML_BYTES = 8 * 2**20
MAX_YAML_VALUES = 500_000  # with every alias expanded

_TAG = "tag:yaml.org,2002:"
_NULL = re.compile(r"(~|null|Null|NULL|None|none|)$")  # people write specs as they do in Python
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_QUOTE = "Put the pattern in single quotes."
_ADVICE = {"alias": _QUOTE, "escape": _QUOTE, "flow": "Close each bracket, and put patterns in single quotes."}


class _Loader(_SafeLoader):
    """Names stay as they are written: `on`, `no` and `1e3` anywhere, and a number in a list or as a key."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {
        None: [
            (_TAG + "null", _NULL),
            (_TAG + "bool", re.compile(r"(true|True|TRUE|false|False|FALSE)$")),
            (_TAG + "int", re.compile(r"-?(0|[1-9][0-9]{0,17})$")),
            (_TAG + "merge", re.compile(r"<<$")),
        ]
    }

    def construct_sequence(self, node: Any, deep: bool = False) -> list[Any]:
        items = zip(node.value, super().construct_sequence(node, deep), strict=True)
        return [item.value if isinstance(value, int) else value for item, value in items]

    def flatten_mapping(self, node: Any) -> None:
        """Refuses a repeated key, and then applies `<<`, whose entries the mapping's own may replace."""
        own = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "a key must be text, so put it in single quotes", key.start_mark)
            if key.value in own:
                raise yaml.MarkedYAMLError(None, None, f"the name {key.value!r:.80} appears twice", key.start_mark)
            own.add(key.value)
            key.tag = key.tag if key.tag == _TAG + "merge" else _TAG + "str"
        super().flatten_mapping(node)
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


_Loader.add_constructor(_TAG + "python/tuple", _Loader.construct_yaml_seq)  # what `yaml.dump` writes for a pair
_TAGS = (None, "!", *(_TAG + name for name in ("str", "null", "seq", "map", "python/tuple")))


class _Dumper(yaml.SafeDumper):
    """Also quotes the words that only our loader takes for null."""


_Dumper.add_implicit_resolver(_TAG + "null", _NULL, None)


def read_yaml(path: PathLike) -> Any:
    data = read_small(path, MAX_YAML_BYTES)
    try:
        _require_plain(yaml.parse(data, _Loader))
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{path}, {_explained(error, data)}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not YAML text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None


def format_yaml(document: Any) -> str:
    """Lists of plain values stay on one line."""
    return yaml.dump(document, Dumper=_Dumper, default_flow_style=None, sort_keys=False, width=120)


def _require_plain(events: Iterable[Any]) -> None:
    """Refuses tags, deep nesting and aliases that multiply, before anything is built."""
    anchored: dict[str | None, tuple[int, int]] = {}  # the values and the levels that an alias stands for
    unclosed: list[tuple[str | None, int]] = []  # each collection's anchor, and the count of values before it
    deepest, values = [0], 0  # the deepest level that is reached in each of those
    for event in events:
        problem = None
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                problem = f"*{event.anchor:.40} is an alias, but no finished value has that anchor"
            size, levels = anchored.get(event.anchor, (0, 0))
            values, deepest[-1] = values + size, max(deepest[-1], len(unclosed) + levels)
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor], values = (1, 0), values + 1
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            deepest.append(len(unclosed))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), level = unclosed.pop(), deepest.pop()
            anchored[anchor], deepest[-1] = (values - before, level - len(unclosed)), max(deepest[-1], level)
        if (tag := getattr(event, "tag", None)) not in _TAGS:
            problem = f"the tag {str(tag).replace(_TAG, '!!'):.80} is not read, as no code is run. Write plain values"
        elif deepest[-1] > MAX_NESTING:
            problem = f"nested deeper than the limit of {MAX_NESTING} levels"
        elif values > MAX_YAML_VALUES:
            problem = f"more than the limit of {MAX_YAML_VALUES:,} values, counting what each anchor repeats"
        if problem:
            raise yaml.MarkedYAMLError(None, None, problem, event.start_mark)


def _explained(error: Any, data: bytes) -> str:
    mark = error.problem_mark
    cause = ", ".join(filter(None, (error.context, error.problem)))
    advice = next((advice for word, advice in _ADVICE.items() if word in cause), "")
    lines = data.decode(errors="replace").splitlines()[: mark.line + 1]
    if error.context and lines and lines[-1].lstrip(" ").startswith("\t"):
        advice = "YAML does not allow tabs there. Indent with spaces."
    elif lines and lines[-1].startswith("```"):
        advice = "Remove the Markdown fence around the text."
    elif any("\xa0" in line for line in lines[-2:]):
        advice = "A no-break space is on this line or the one above. Replace it with a plain space."
    return f"line {mark.line + 1}, column {mark.column + 1}: {cause}. {advice}".rstrip()
