"""Rank processes that stay alive between tests, since importing torch takes longer than most tests do."""

import multiprocessing
import os
import sys
import traceback
from itertools import count
from pathlib import Path

import pytest
from traffic import blocked, note_calls

from shardwright.cost import processors

PATIENCE_S = 240


def hide_the_processor():
    """What the planner chooses depends on the CPU's rates. All machines test the choices for one without AVX-512."""
    processors.CPU_INFO = Path(os.devnull)


def serve(connection):
    hide_the_processor()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    calls = note_calls()
    while job := connection.recv():
        store, rank, size, function, args = job
        os.environ["LOCAL_RANK"] = str(rank)
        calls.clear()
        # On GPUs too: a split makes its own groups, with NCCL if each rank has a card.
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
        try:
            reply = True, (function(*args), calls.copy())
            assert not torch.compiler.is_compiling(), "optimizers would now round differently on this rank"
            dist.barrier()
        except BaseException:
            reply = False, traceback.format_exc()
        dist.destroy_process_group()
        connection.send(reply)


class Workers:
    def __init__(self, folder):
        self.stores = (folder / str(number) for number in count())
        self.processes = []

    def run(self, size, function, *args):
        """Calls a module-level function on `size` ranks, and returns what each returned.

        It fails if their calls could deadlock over NCCL.
        """
        context = multiprocessing.get_context("spawn")
        while len(self.processes) < size:
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self.processes.append((process, ours))
        store = next(self.stores)
        pending = {connection: rank for rank, (_, connection) in enumerate(self.processes[:size])}
        for connection, rank in pending.items():
            connection.send((store, rank, size, function, args))
        results = {}
        while pending:
            ready = multiprocessing.connection.wait(pending, PATIENCE_S)
            succeeded, value = ready[0].recv() if ready else (False, "it hangs")
            if not succeeded:
                self.stop()
                pytest.fail(f"rank {pending[ready[0]] if ready else min(pending.values())}: {value}", pytrace=False)
            results[pending.pop(ready[0])] = value
        values, calls = zip(*(results[rank] for rank in range(size)), strict=True)
        if stuck := blocked(calls):
            pytest.fail(f"Over NCCL these ranks could wait for ever: {stuck}", pytrace=False)
        return list(values)

    def stop(self):
        for process, _ in self.processes:
            process.kill()
            process.join()
        self.processes = []
