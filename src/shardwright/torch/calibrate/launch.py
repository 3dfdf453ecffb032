"""Runs `calibrate` in the ranks of a torchrun job, or in local ranks that it starts for the purpose."""

import os
from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch

from shardwright.core.errors import InputError, RankError
from shardwright.cost.calibration import Calibration, assemble
from shardwright.cost.device_catalogue import cluster_of, usable_cores
from shardwright.pipeline.process_groups import Connections
from shardwright.report.text import counted
from shardwright.torch.calibrate.device_benchmark import measure_device
from shardwright.torch.calibrate.link_benchmark import measure_link, pairs_between, pairs_within
from shardwright.torch.launcher import MAX_RANKS, report_progress, run_ranks
from shardwright.torch.runtime.rank_coordination import Ranks

TIMEOUT_S = 300


def calibrate_locally(count: int | None, progress: Callable[[str], None]) -> Calibration:
    """Starts `count` ranks: by default one for each GPU or, on a CPU, two to four, since a link takes two."""
    if count is None:
        count = torch.cuda.device_count() if torch.cuda.is_available() else min(max(usable_cores(), 2), 4)
    if not 1 <= count <= MAX_RANKS:
        raise InputError(f"calibrate starts from 1 to {MAX_RANKS} ranks on this machine, not {count}.")
    threads = 1 if torch.cuda.is_available() else cluster_of(count, "cpu").device(0).threads
    progress(f"Starting {counted(count, 'process', 'processes')}")
    return run_ranks(partial(calibrate_job, report_progress), count, threads, progress)[0]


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
        ranks.connect(Connections.chain(ranks.mesh))
        devices = ranks.share(measure_device(device, places.count(place), ranks, progress))
        progress("Timing the links")
        within, between = measure_link(pairs_within(nodes), ranks), measure_link(pairs_between(nodes), ranks)
    return assemble([[devices[rank] for rank in node] for node in nodes], within, between, ranks.backend)
