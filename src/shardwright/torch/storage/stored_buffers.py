"""Every rank keeps all the buffers. One device reads each, so that no host downloads a file for a buffer alone."""

from collections.abc import Collection, Iterator

from shardwright.torch.runtime.broadcasts import relay
from shardwright.torch.runtime.local_weights import Weights


def reading_devices(weights: Weights) -> dict[str, int]:
    """For each buffer, the device that holds the first parameter of the innermost module around it."""
    first_within: dict[str, int] = {}
    for name, devices in weights.devices.items():
        for module in _modules_around(name):
            first_within.setdefault(module, min(devices))
    return {
        name: next((first_within[module] for module in _modules_around(name) if module in first_within), 0)
        for name, slot in weights.slots.items()
        if slot.kind == "buffer"
    }


def spread_buffers(weights: Weights, read: Collection[str]) -> None:
    """Sends the buffers that were read to the other devices of each pipeline. Every rank must call this."""
    for name, device in reading_devices(weights).items():
        if name in read:
            relay(weights.ranks, weights.slots[name].get(), device)


def _modules_around(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name
