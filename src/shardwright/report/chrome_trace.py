"""A timeline in the Chrome trace format, which ui.perfetto.dev opens."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from shardwright.core.timeline import PASSES, Timeline


def trace_json(timeline: Timeline, origin: str) -> str:
    """A `predicted` or `measured` trace. Each device is a process, with its work first and its transfers below."""
    events = ",\n".join(json.dumps(event, separators=(",", ":")) for event in _events(timeline, origin))
    return f'{{"displayTimeUnit":"ms","otherData":{json.dumps({"origin": origin})},"traceEvents":[\n{events}\n]}}\n'


def _events(timeline: Timeline, origin: str) -> Iterator[dict[str, Any]]:
    lanes_free_s: dict[int, list[float]] = defaultdict(list)  # slices on one track must not overlap
    for device, kind, stage, microbatch, start_s, end_s in sorted(timeline, key=lambda span: span.start_s):
        lanes, lane = lanes_free_s[device], 0
        if kind == "transfer":
            lane = next((at for at in range(1, len(lanes)) if lanes[at] <= start_s), max(len(lanes), 1))
        for new in range(len(lanes), lane + 1):
            lanes.append(0.0)
            track = "receives" if new else "work"
            yield {"ph": "M", "name": "thread_name", "pid": device, "tid": new, "args": {"name": track}}
        lanes[lane] = end_s
        start_ns, end_ns = round(start_s * 1e9), round(end_s * 1e9)
        yield {
            "ph": "X",
            "name": f"{kind[0].upper()}{microbatch} stage {stage}" if kind in PASSES else kind,
            "cat": kind,
            "pid": device,
            "tid": lane,
            "ts": start_ns / 1e3,
            "dur": max(end_ns - start_ns - 1, 0) / 1e3,  # so that rounding never makes neighbours overlap
            "args": {"stage": stage, "microbatch": microbatch} if stage >= 0 else {},
        }
    for device in sorted(lanes_free_s):
        yield {"ph": "M", "name": "process_name", "pid": device, "args": {"name": f"device {device} ({origin})"}}
