"""Memory for gradients that is used again from step to step.

`zero_grad` frees the gradients. CUDA's allocator keeps such memory, but the CPU's hands large blocks back to the
system, and touching new pages takes about as long as the product that fills them.
"""

import weakref
from collections import defaultdict, deque
from typing import Any

import torch

SMALLEST_BYTES = 2**20


class GradientBuffers:
    def __init__(self) -> None:
        self.lent: dict[int, deque[tuple[Any, weakref.ref]]] = defaultdict(deque)  # by size: memory, and who has it now

    def tensors(self) -> list[torch.Tensor]:
        """All of the memory, whether it is lent or not."""
        return [torch.from_numpy(memory) for own in self.lent.values() for memory, _ in own]

    def like(self, weight: torch.Tensor) -> torch.Tensor:
        """Like `torch.empty_like`. Memory is lent again only once no tensor of the user's looks at it any more."""
        on_host = weight.untyped_storage().device.type == "cpu"  # a fake tensor only says that it is
        if not on_host or weight.nbytes < SMALLEST_BYTES or not weight.is_contiguous():
            return torch.empty_like(weight)
        lent = self.lent[weight.nbytes]
        free = next((at for at, (_, borrower) in enumerate(lent) if borrower() is None), None)
        if free is None:
            memory = torch.empty(weight.nbytes, dtype=torch.uint8, device="cpu").numpy()
        else:
            memory = lent[free][0]
            del lent[free]
        window = memory[:]  # the tensor's storage keeps this alive
        lent.append((memory, weakref.ref(window)))
        return torch.frombuffer(window, dtype=weight.dtype).view(weight.shape).detach()
