"""Stored tensors as torch's. Our own readers do the reading, since they never run a pickle."""

import numpy as np
import torch

from shardwright.core.param_tree import Tensor
from shardwright.formats.checkpoint import Checkpoint, Window


def read_tensor(checkpoint: Checkpoint, tensor: Tensor, window: Window | None = None) -> torch.Tensor:
    bits = np.array(checkpoint.read(tensor, window), order="C")
    dtype = getattr(torch, str(tensor.dtype))
    if not bits.size:
        return torch.empty(bits.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(bits.reshape(-1).view(np.uint8)).view(dtype).view(bits.shape)
