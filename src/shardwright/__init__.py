"""Split a model over devices, predict what that costs, and prove that it trains like the unsplit model.

Nothing here imports a framework. `shardwright.torch` plans and runs PyTorch models, and `shardwright.jax` applies
sharding rules in JAX.
"""

from shardwright.api import check, convert, inspect, shard
from shardwright.core.check_findings import Check, Finding
from shardwright.core.errors import CaptureError, InputError, RankError, ShardwrightError
from shardwright.core.param_tree import ParamTree
from shardwright.core.sharding_rules import Rules
from shardwright.report.notebook import Plan

__all__ = [
    "CaptureError",
    "Check",
    "Finding",
    "InputError",
    "ParamTree",
    "Plan",
    "RankError",
    "Rules",
    "ShardwrightError",
    "check",
    "convert",
    "inspect",
    "shard",
]
