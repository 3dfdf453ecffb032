"""Split a model over devices, predict what that costs, and prove that it trains like the unsplit model.

Nothing here imports a framework. `shardwright.torch` plans and runs PyTorch models.
"""

from shardwright.core.errors import CaptureError, InputError, RankError, ShardwrightError
from shardwright.core.plan import Plan

__all__ = ["CaptureError", "InputError", "Plan", "RankError", "ShardwrightError"]
