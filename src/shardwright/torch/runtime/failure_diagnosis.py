"""Tells a rank's own failure from the loss of another rank, and says what caused it."""

import re

import torch.distributed as dist

from shardwright.core.errors import RankError, summary

# All of NCCL's results but `ncclRemoteError`. A timeout or an abort names none.
_OWN_NCCL_RESULT = re.compile(r"nccl(UnhandledCudaError|SystemError|InternalError|InvalidArgument|InvalidUsage)")
_NCCL_CAUSE = re.compile(r"^nccl\w+: .*|(?<=^Last error:)\s*.+", re.MULTILINE)
_OUT_OF_MEMORY = re.compile(r"out of memory|Failed to CUDA calloc")


class LostPeerError(RankError):
    """A transfer failed, and we know whose."""


def is_lost_touch(error: BaseException) -> bool:
    """Whether the fault lies with another rank, or with the way to it."""
    if isinstance(error, dist.DistError):
        return not _OWN_NCCL_RESULT.search(str(error))
    return "gloo/transport" in str(error)


def cause(error: BaseException) -> str:
    """The error in one line. NCCL's begin with a place in torch's source, and end with what went wrong."""
    lines = _NCCL_CAUSE.findall(str(error)) if isinstance(error, dist.DistError) else []
    if not lines:
        return summary(error)
    text = f"{type(error).__name__}: " + " ".join(line.strip().rstrip(".") + "." for line in lines)
    if _OUT_OF_MEMORY.search(text):
        return f"{text} The GPU has no memory left for NCCL's buffers, which lie outside torch's allocator."
    return text
