"""The outcome of `calibrate` in the terminal."""

from rich.console import Group, RenderableType

from shardwright.core.names import size_text
from shardwright.cost.calibration import Calibration
from shardwright.report.text import counted, plain, table


def render_calibration(result: Calibration) -> RenderableType:
    cluster = result.cluster
    rows = table("devices", "memory", "fp32", "bf16", "bandwidth", "small kernel", left=("devices",))
    for device in cluster.devices:
        rows.add_row(
            plain(f"{device.count}x{device.name}"),
            size_text(device.memory_bytes),
            _rate(device.fp32_flops_per_s, "FLOP"),
            _rate(device.half_flops_per_s, "FLOP"),
            _rate(device.memory_bytes_per_s, "B"),
            _microseconds(device.op_overhead_s),
        )
    lines = [
        f"In fp16, {device.name} does {_rate(device.fp16_flops_per_s, 'FLOP')}."
        for device in cluster.devices
        if device.fp16_flops_per_s is not None
    ]
    for name, words, why in (
        ("within_node", "Within a node", "no node has two ranks"),
        ("between_nodes", "Between nodes", "there is one node"),
    ):
        link = getattr(cluster, name)
        how = f"assumed, since {why}" if name in result.assumed else f"measured over {result.backend}"
        lines.append(f"{words}: {_rate(link.bytes_per_s, 'B')}, latency {_microseconds(link.latency_s)} ({how}).")
    if len(set(result.node_sizes)) > 1:
        lines.append(f"The nodes differ in size, so plans will take them as nodes of {cluster.devices_per_node}.")
    title = f"Measured on {cluster} in {counted(len(result.node_sizes), 'node')}, for each device:"
    return Group(plain(title, "bold"), rows, *map(plain, lines))


def _rate(per_s: float, unit: str) -> str:
    scale, prefix = next((each for each in ((1e12, "T"), (1e9, "G")) if per_s >= each[0]), (1e6, "M"))
    return f"{per_s / scale:,.4g} {prefix}{unit}/s"


def _microseconds(time_s: float) -> str:
    return f"{time_s * 1e6:,.1f} us"
