"""Sharding rules in the dialects that people already use, and our rule file."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from shardwright.core.errors import InputError, suggestion
from shardwright.core.files import MAX_NESTING, PathLike, format_json, is_yaml, read_json, write_text
from shardwright.core.param_tree import MAX_NAME_LENGTH, loose_key
from shardwright.core.partition_specs import is_partition_spec, names_in, parse_axes, parse_fsdp, parse_spec

Dialect = Literal["window", "search", "fullmatch", "logical", "tp_plan", "specs"]

# The dimension of a weight that each of transformers' styles splits, and that of a bias.
TP_STYLES: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(("colwise", "colwise_rep", "colwise_gather_output", "local_colwise", "packed_colwise"), (-2, -1)),
    "unit_colwise": (-2, -1),
    **dict.fromkeys(("rowwise", "rowwise_rep", "rowwise_split_input", "local_rowwise", "packed_rowwise"), (-1, None)),
    "unit_rowwise": (-1, None),
    "embedding_rowwise": (0, None),
    "embedding_colwise": (-1, None),
    "grouped_gemm": (0, 0),
    **dict.fromkeys(("replicate", "replicated_with_grad_allreduce", "sequence_parallel", "gather"), (None, None)),
    **dict.fromkeys(("local", "local_params", "all_reduce", "mla_kv_a_proj", "moe_tp_experts"), (None, None)),
    **dict.fromkeys(("moe_identity_expert", "ep_router", "ep_dispatch_experts"), (None, None)),
}


class Rule(NamedTuple):
    pattern: Any  # regexes for a window; a regex; a logical axis; a module's name; a parameter's name
    spec: Any  # a Spec, but mesh axes for a logical axis, a style in a tp_plan, and big_vision's fsdp as text


@dataclass(frozen=True)
class Rules:
    """An ordered list of rules. docs/sharding.md says how each dialect matches."""

    match: Dialect
    rules: tuple[Rule, ...]
    axis: str | None = None  # the mesh axis of a tp_plan; by default the mesh's only model axis
    by_segment: bool = False  # whether a fused dimension is meant to be split piece by piece: q, k and v each
    # A MaxText config's axes, which have size 1 unless the mesh has them. They are no part of our rule file.
    mesh_axes: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.rules)

    def __str__(self) -> str:
        return self.to_json().rstrip()

    @staticmethod
    def from_windows(rules: Iterable[Any]) -> "Rules":
        """T5X: `(("attention", "(q|k|v)", "kernel"), P(None, "model"))`."""
        return Rules.of(rules, "window")

    @staticmethod
    def from_search(rules: Iterable[Any]) -> "Rules":
        """EasyLM: `("attention/wq/kernel", P("fsdp", "mp"))`, found anywhere in the path."""
        return Rules.of(rules, "search")

    @staticmethod
    def from_fullmatch(rules: Iterable[Any]) -> "Rules":
        """big_vision and Keras: a regex for the whole path. What no rule matches is replicated."""
        return Rules.of(rules, "fullmatch")

    @staticmethod
    def from_logical(rules: Iterable[Any]) -> "Rules":
        """Flax: `("embed", "fsdp")`, for tensors whose dimensions have names."""
        return Rules.of(rules, "logical")

    @staticmethod
    def from_tp_plan(plan: Mapping[str, str], axis: str | None = None) -> "Rules":
        """transformers: `{"layers.*.mlp.up_proj": "colwise"}`."""
        return Rules.of(plan, "tp_plan", axis)

    @staticmethod
    def from_specs(specs: Mapping[Any, Any]) -> "Rules":
        """One spec for each parameter, flat or nested."""
        return Rules.of(specs, "specs")

    @staticmethod
    def of(rules: Any, match: str | None = None, axis: str | None = None) -> "Rules":
        """Rules from any of those forms, or from a rule file's content. Without `match`, the form decides."""
        if isinstance(rules, Rules):
            same = match in (None, rules.match)
            return rules if same else replace(Rules.of(rules.rules, match), by_segment=rules.by_segment)
        by_segment = isinstance(rules, Mapping) and rules.get("by_segment") is True
        mesh_axes: tuple[str, ...] = ()
        if isinstance(rules, Mapping) and "logical_axis_rules" in rules:  # a MaxText config
            mesh_axes = names_in(parse_axes(rules.get("mesh_axes")))
            rules, match = rules["logical_axis_rules"], match or "logical"
        elif isinstance(rules, Mapping) and _is_rule_file(rules):
            _check_header(rules)
            rules, match, axis = rules.get("rules"), match or rules.get("match"), axis or rules.get("axis")
        if isinstance(rules, str) or not isinstance(rules, Iterable):
            raise InputError(f"Expected a list of (pattern, spec) pairs or a dict of specs, not {rules!r:.60}.")
        pairs = list(_flatten(rules, ()) if isinstance(rules, Mapping) else map(_as_pair, rules))
        for number, pair in enumerate(pairs, 1):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise InputError(f"Rule {number} is not a (pattern, spec) pair: {pair!r:.60}.")
        dialect: Any = _guess(pairs, isinstance(rules, Mapping)) if match is None else str(match).strip().lower()
        if dialect not in get_args(Dialect):
            raise InputError(f"match cannot be {dialect!r:.40}. Use one of {', '.join(get_args(Dialect))}.")
        if not isinstance(axis, str | None):
            raise InputError(f"axis must be the name of a mesh axis, not {axis!r:.40}.")
        parsed = tuple(_parse(dialect, number, *pair) for number, pair in enumerate(pairs, 1))
        if dialect in ("specs", "tp_plan"):
            _require_distinct(parsed)
        return Rules(dialect, parsed, axis, by_segment, mesh_axes)

    @staticmethod
    def load(path: PathLike, match: str | None = None) -> "Rules":
        """Reads a rule file, per-parameter specs or a MaxText config, as JSON or YAML. No code from it is run."""
        document = _read_yaml(path) if is_yaml(path) else read_json(path)
        try:
            return Rules.of(document, match)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def to_json(self) -> str:
        options = {name: value for name in ("axis", "by_segment") if (value := getattr(self, name))}
        return format_json({"match": self.match, **options, "rules": self.rules}) + "\n"

    def save(self, path: PathLike) -> None:
        """Writes our rule file, as YAML if it is named so, replacing `path` atomically."""
        write_rule_file(path, self.to_json())


def write_rule_file(path: PathLike, json_text: str) -> None:
    """Writes rules or specs, as YAML if the file is named so."""
    if is_yaml(path):
        from shardwright.core.yaml_files import format_yaml

        write_text(path, format_yaml(json.loads(json_text)))
    else:
        write_text(path, json_text)


def _read_yaml(path: PathLike) -> Any:
    from shardwright.core.maxtext_config import is_maxtext_config, with_rules_in_force
    from shardwright.core.yaml_files import read_yaml  # slow to import, and most rules are JSON

    document = read_yaml(path)
    maxtext = is_maxtext_config(document) and not _is_rule_file(document)
    return with_rules_in_force(document, Path(path)) if maxtext else document


def _is_rule_file(document: Mapping[Any, Any]) -> bool:
    """Whether a mapping is our rule file, as opposed to specs by name or a tp_plan."""
    only_ours = "rules" in document and set(document) <= {"format", "match", "axis", "by_segment", "rules"}
    return only_ours or isinstance(document.get("match"), str) or isinstance(document.get("rules"), list)


def _check_header(document: Mapping[Any, Any]) -> None:
    if document.get("format", 1) != 1:
        raise InputError(f"The rules have format {document['format']!r:.20}. Upgrade Shardwright.")
    if not isinstance(document.get("by_segment"), bool | None):
        raise InputError(f"by_segment must be true or false, not {document['by_segment']!r:.20}.")
    for key, value in () if "match" in document else document.items():
        if isinstance(value, str) and value in get_args(Dialect):  # guessing the dialect would overrule it
            raise InputError(f'The key that names the dialect is "match", not {key!r:.40}.')


def _flatten(node: Mapping[Any, Any], above: tuple[str, ...]) -> Iterator[tuple[Any, Any]]:
    if len(above) > MAX_NESTING:
        raise InputError(f"The specs are nested deeper than the limit of {MAX_NESTING} levels.")
    for key, value in node.items():
        path = (*above, *map(str, key)) if isinstance(key, tuple) else (*above, str(key))
        if isinstance(value, str):
            yield "/".join(path), value
            continue
        if isinstance(value, list | tuple) and any(map(_is_subtree, value)):
            value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
        if isinstance(value, Mapping) and "partition_spec" not in value:
            yield from _flatten(value, path)
        else:
            yield "/".join(path), value["partition_spec"] if isinstance(value, Mapping) else value


def _as_pair(rule: Any) -> Any:
    """In YAML, a pair is also written `- embed: fsdp`."""
    return next(iter(rule.items())) if isinstance(rule, Mapping) and len(rule) == 1 else rule


def _is_subtree(item: Any) -> bool:
    """Whether a list that holds this is a list of layers, and not a spec."""
    items = item if isinstance(item, list | tuple) else ()
    return any(isinstance(one, Mapping) or is_partition_spec(getattr(one, "spec", one)) for one in (item, *items))


def _guess(pairs: list[Any], mapping: bool) -> Dialect:
    if mapping:
        return "tp_plan" if any(isinstance(spec, str) and spec in TP_STYLES for _, spec in pairs) else "specs"
    if any(isinstance(pattern, list | tuple) for pattern, _ in pairs):
        return "window"
    words = all(isinstance(name, str) and name.isidentifier() and not is_partition_spec(spec) for name, spec in pairs)
    placed = any(spec == "replicate" or (isinstance(spec, list | tuple) and None in spec) for _, spec in pairs)
    if words and not placed and any(isinstance(spec, str) and spec.isidentifier() for _, spec in pairs):
        return "logical"
    return "fullmatch" if any(spec == "replicate" or _is_fsdp(spec) for _, spec in pairs) else "search"


def _is_fsdp(spec: Any) -> bool:
    return isinstance(spec, str) and spec.startswith("fsdp(")


def _parse(dialect: Dialect, number: int, pattern: Any, spec: Any) -> Rule:
    try:
        if dialect == "window":
            parts = pattern if isinstance(pattern, list | tuple) and pattern else [pattern]
            return Rule(tuple(map(_regex, parts)), parse_spec(spec))
        if dialect == "fullmatch" and _is_fsdp(spec) and parse_fsdp(spec):
            return Rule(_regex(pattern), spec)
        if dialect in ("search", "fullmatch"):
            return Rule(_regex(pattern), parse_spec(spec))
        if not isinstance(pattern, str):
            raise InputError("the pattern must be a string.")
        if dialect == "tp_plan" and not (isinstance(spec, str) and spec in TP_STYLES):
            raise InputError(f"{spec!r:.40} is not a style that we know.{suggestion(str(spec)[:40], TP_STYLES)}")
        return Rule(
            pattern, spec if dialect == "tp_plan" else parse_axes(spec) if dialect == "logical" else parse_spec(spec)
        )
    except InputError as error:
        raise InputError(f"Rule {number} ({pattern!r:.100}): {error}") from None


def _regex(pattern: Any) -> str:
    if isinstance(pattern, re.Pattern):
        needs_flag = pattern.flags & re.IGNORECASE and "(?i" not in pattern.pattern
        pattern = "(?i)" + pattern.pattern if needs_flag else pattern.pattern
    if not isinstance(pattern, str) or len(pattern) > 64 * MAX_NAME_LENGTH:
        raise InputError(f"a pattern must be a regex of at most {64 * MAX_NAME_LENGTH} characters.")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{pattern!r:.60} is not a valid regex: {error}.") from None
    return pattern


def _require_distinct(rules: tuple[Rule, ...]) -> None:
    first: dict[Any, int] = {}
    for number, rule in enumerate(rules, 1):
        earlier = first.setdefault(loose_key(rule.pattern), number)
        if earlier != number:
            raise InputError(f"Rules {earlier} and {number} are both for {rule.pattern}.")
