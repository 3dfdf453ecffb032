"""Writes docs/schemas from the classes that read the files."""

import json
from pathlib import Path
from typing import get_args

from pydantic import TypeAdapter

from shardwright.core.cluster import Cluster
from shardwright.core.files import format_json
from shardwright.core.plan import FORMAT, Plan
from shardwright.core.sharding_rules import Dialect

STRINGS = {"type": "array", "items": {"type": "string"}}
RULES = {
    "title": "Rules",
    "type": "object",
    "required": ["match", "rules"],
    "properties": {
        "format": {"const": 1},
        "match": {"enum": list(get_args(Dialect))},
        "axis": {"type": "string", "description": "The mesh axis of a tp_plan"},
        "by_segment": {"type": "boolean", "description": "Whether a fused dimension is split piece by piece"},
        "rules": {
            "type": "array",
            "items": {
                "type": "array",
                "minItems": 2,
                "maxItems": 2,
                "prefixItems": [
                    {"description": "The pattern", "anyOf": [{"type": "string"}, STRINGS]},
                    {
                        "description": "Mesh axes for each dimension, a style, or a spec as text",
                        "type": ["array", "string", "null"],
                        "items": {"anyOf": [{"type": ["string", "null"]}, STRINGS]},
                    },
                ],
            },
        },
    },
}


def current():
    plan = TypeAdapter(Plan).json_schema()
    plan["properties"] = {"format": {"const": FORMAT}, "pp": {"type": "integer"}, **plan["properties"]}
    plan["required"].insert(0, "format")
    schemas = {"plan": plan, "cluster": TypeAdapter(Cluster).json_schema(), "rules": RULES}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {name: json.loads(json.dumps(dialect | schema)) for name, schema in schemas.items()}


if __name__ == "__main__":
    for name, schema in current().items():
        (Path(__file__).parents[1] / "docs" / "schemas" / f"{name}.json").write_text(format_json(schema) + "\n")
