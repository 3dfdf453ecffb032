"""Devices and the links between them."""

from dataclasses import dataclass, replace
from math import gcd
from typing import Literal

from shardwright.core.errors import InputError

MAX_DEVICES = 2**20
Arithmetic = Literal["fp32", "fp16", "bf16"]


def _require_positive(**figures: float) -> None:
    for name, figure in figures.items():
        if not 0 < figure < float("inf"):
            raise InputError(f"{name} must be positive, not {figure}.")


@dataclass(frozen=True)
class Device:
    """`count` identical devices. The rates are what ops sustain, not a data sheet's peaks."""

    name: str
    count: int
    platform: Literal["cpu", "cuda"]
    memory_bytes: int
    fp32_flops_per_s: float
    half_flops_per_s: float  # in bf16, and in fp16 unless that has a rate of its own
    memory_bytes_per_s: float
    op_overhead_s: float
    threads: int = 1  # of a `cpu` device
    shares_of_peak: tuple[float, float] = (1.0, 1.0)  # what the fp32 and half rates are of the data sheet's
    fp16_flops_per_s: float | None = None  # of a card whose tensor cores take fp16 and not bf16

    def __post_init__(self) -> None:
        _require_positive(**{name: value for name, value in vars(self).items() if isinstance(value, int | float)})
        _require_positive(shares_of_peak=min(self.shares_of_peak))

    def flops_per_s(self, dtype: Arithmetic) -> float:
        if dtype == "fp16" and self.fp16_flops_per_s is not None:
            return self.fp16_flops_per_s
        return self.fp32_flops_per_s if dtype == "fp32" else self.half_flops_per_s

    def peak_flops_per_s(self, dtype: Arithmetic) -> float:
        """The rate that MFU is counted against: the data sheet's, or the device's own if that is higher."""
        fp32_share, half_share = self.shares_of_peak
        published = self.fp32_flops_per_s / fp32_share if dtype == "fp32" else self.half_flops_per_s / half_share
        return max(published, self.flops_per_s(dtype))


@dataclass(frozen=True)
class Link:
    bytes_per_s: float
    latency_s: float

    def __post_init__(self) -> None:
        _require_positive(**vars(self))


@dataclass(frozen=True)
class Cluster:
    devices: tuple[Device, ...]
    devices_per_node: int
    within_node: Link
    between_nodes: Link

    def __post_init__(self) -> None:
        _require_positive(devices=self.size, devices_per_node=self.devices_per_node)
        if self.size > MAX_DEVICES:
            raise InputError(f"{self.size} devices are more than the limit of {MAX_DEVICES}.")
        if len({device.platform for device in self.devices}) > 1:
            raise InputError("A cluster is all cpu or all cuda.")

    def __str__(self) -> str:
        return " + ".join(f"{device.count}x{device.name}" for device in self.devices)

    @property
    def size(self) -> int:
        return sum(device.count for device in self.devices)

    @property
    def memory_bytes(self) -> int:
        return sum(device.count * device.memory_bytes for device in self.devices)

    @property
    def platform(self) -> Literal["cpu", "cuda"]:
        return self.devices[0].platform

    def device(self, index: int) -> Device:
        for device in self.devices:
            if index < device.count:
                return device
            index -= device.count
        raise IndexError(index)

    def along_pipeline(self, width: int) -> "Cluster":
        """One device for each place along the pipeline. It stands for `width` neighbours along the other axes."""
        if any(device.count % width for device in self.devices):
            raise InputError(f"dp x cp x tp = {width} does not divide {self} into equal parts.")
        devices = tuple(replace(device, count=device.count // width) for device in self.devices)
        return replace(self, devices=devices, devices_per_node=max(self.devices_per_node // width, 1))

    def link_among(self, members: int, apart: int = 1) -> Link:
        """For collectives in groups of so many devices, each `apart` from the next.

        Each of a group's members in a node has its own way out of it, and a ring for each of them uses them all.
        """
        if self.size <= self.devices_per_node or self.devices_per_node % (members * apart) == 0:
            return self.within_node
        ways_out = gcd(max(self.devices_per_node // apart, 1), members)
        bytes_per_s = min(self.within_node.bytes_per_s, ways_out * self.between_nodes.bytes_per_s)
        return Link(bytes_per_s, self.between_nodes.latency_s)

    def all_to_all_link(self, members: int, apart: int = 1) -> Link:
        """Likewise for an all-to-all, in which each device sends what leaves its node through its own way out."""
        if members == 1 or self.link_among(members, apart) == self.within_node:
            return self.within_node
        leaving = members - gcd(max(self.devices_per_node // apart, 1), members)
        bytes_per_s = self.between_nodes.bytes_per_s * (members - 1) / max(leaving, 1)
        return Link(min(self.within_node.bytes_per_s, bytes_per_s), self.between_nodes.latency_s)

    def link(self, *devices: int) -> Link:
        """The slowest link that traffic among these devices crosses."""
        nodes = {device // self.devices_per_node for device in devices}
        return self.within_node if len(nodes) == 1 else self.between_nodes
