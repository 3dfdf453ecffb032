"""Writes sharding rules as our rule file, as one spec for each parameter, or as a Python list."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from shardwright.core.files import format_json
from shardwright.core.param_tree import nest
from shardwright.core.partition_specs import Spec
from shardwright.core.sharding_rules import Rules
from shardwright.core.workload import require_choice
from shardwright.sharding.specs_to_rules import fold_specs

RuleForm = Literal["rules", "flat", "nested", "python"]


def form_of(to: str | None, output: Path | None) -> str:
    form = to or ("python" if output and output.suffix == ".py" else "rules")
    require_choice("--to", form, RuleForm)
    return form


def format_rules(rules: Rules, specs: Mapping[str, Spec], form: str) -> str:
    """`specs` is what the rules give. Written as rules or Python, per-parameter specs are folded into a few rules."""
    if form in ("flat", "nested"):
        return format_json(dict(specs) if form == "flat" else nest(specs.items())) + "\n"
    if rules.match == "specs":
        rules = replace(fold_specs(specs), by_segment=rules.by_segment)
    return rules.to_json() if form == "rules" else _python(rules)


def _python(rules: Rules) -> str:
    """The rules as Python source. Every name goes through `repr`, so none can become code."""
    by_segment = "RULES_BY_SEGMENT = True\n" if rules.by_segment else ""
    if rules.match == "tp_plan":
        axis = f"RULES_AXIS = {rules.axis!r}\n" if rules.axis else ""
        entries = "".join(f"    {name!r}: {style!r},\n" for name, style in rules.rules)
        return f"{axis}{by_segment}RULES = {{\n{entries}}}\n"

    def written(spec: Any) -> str:
        return repr(spec) if rules.match == "logical" or isinstance(spec, str) else f"P({', '.join(map(repr, spec))})"

    imports = "" if rules.match == "logical" else "from jax.sharding import PartitionSpec as P\n\n"
    entries = "".join(f"    ({pattern!r}, {written(spec)}),\n" for pattern, spec in rules.rules)
    return f"{imports}RULES_MATCH = {rules.match!r}\n{by_segment}RULES = [\n{entries}]\n"
