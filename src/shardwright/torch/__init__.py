"""Plan and run a PyTorch model over several devices.

plan = swt.plan(model, example, devices="2xcpu")
split = swt.parallelize(model, plan)
loss = split.forward_backward(**batch)
"""

from importlib.util import find_spec

from shardwright.core.errors import MissingExtraError

if find_spec("torch") is None:
    raise MissingExtraError("torch", "torch")

from shardwright.torch.api import parallelize, plan
from shardwright.torch.parallel_model import Split

__all__ = ["Split", "parallelize", "plan"]
