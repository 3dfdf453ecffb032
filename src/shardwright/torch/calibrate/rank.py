"""One rank of `calibrate`."""

import os
from collections.abc import Callable
from dataclasses import asdict
from itertools import groupby
from typing import Any

import torch

from shardwright.core.calibration import Calibration
from shardwright.core.errors import RankError
from shardwright.cost.calibration import assemble
from shardwright.pipeline.process_groups import Connections
from shardwright.torch.calibrate.devices import measure_device
from shardwright.torch.calibrate.links import measure_link, pairs_between, pairs_within
from shardwright.torch.launcher import report_progress, serve
from shardwright.torch.runtime.ranks import Ranks

TIMEOUT_S = 300


def calibrate_job(progress: Callable[[str], None]) -> Calibration:
    """Every rank of the job calls this, and gets the same result. A node is what one torchrun has started."""
    device, card = torch.device("cpu"), None
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
        card = str(torch.cuda.get_device_properties(device).uuid)
    progress("Waiting for the other ranks")
    ranks = Ranks(device, None, TIMEOUT_S)
    with ranks.connected():
        places = ranks.share(place := (os.environ.get("GROUP_RANK"), card))
    if len({other is None for _, other in places}) > 1:
        raise RankError("Some ranks have a GPU and some have none. A cluster is all cpu or all cuda.")
    nodes = [list(node) for _, node in groupby(ranks.everyone, lambda rank: places[rank][0])]
    with ranks.connected():
        ranks.connect(Connections.chain(ranks.size))
        devices = ranks.share(measure_device(device, places.count(place), ranks, progress))
        progress("Timing the links")
        within, between = measure_link(pairs_within(nodes), ranks), measure_link(pairs_between(nodes), ranks)
    return assemble([[devices[rank] for rank in node] for node in nodes], within, between, ranks.backend)


def main() -> dict[str, Any]:
    return asdict(calibrate_job(report_progress))


if __name__ == "__main__":
    serve(main)
