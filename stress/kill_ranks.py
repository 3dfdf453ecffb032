"""Kills a rank at random moments, and checks that torchrun's restarts reach the uninterrupted result, bit for bit.

[STATE=fully-sharded] python stress/kill_ranks.py [KILLS]
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from safetensors.numpy import load_file

KILLS = int(sys.argv[1]) if sys.argv[1:] else 20


def launch(folder):
    folder.mkdir()
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", f"--max-restarts={KILLS}"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options,
        Path(__file__).with_name("job.py"),
        folder,
        str(48 * KILLS),
    ]
    with (folder / "log").open("w") as log:
        return subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, stdout=log, stderr=log)


def doing(folder, rank):
    """The rank's process id, and what it is at; empty while it is starting or writing that down."""
    path = folder / f"doing-{rank}"
    return path.read_text().split() if path.exists() else []


def weights(folder):
    """Not the files' bytes: safetensors writes a header's metadata in any order."""
    files = (folder / "model").glob("*.safetensors")
    return {name: tensor.tobytes() for file in files for name, tensor in load_file(file).items()}


with tempfile.TemporaryDirectory() as scratch:
    calm, rough = Path(scratch) / "calm", Path(scratch) / "rough"
    assert launch(calm).wait() == 0, (calm / "log").read_text()
    job, draw, gone, hits, slowest_s = launch(rough), random.Random(0), set(), Counter(), 0.0
    try:
        while hits.total() < KILLS:
            assert job.poll() is None, (rough / "log").read_text()
            time.sleep(draw.uniform(0, 0.8))
            ranks = [doing(rough, rank) for rank in range(2)]
            if all(len(rank) == 2 and rank[0] not in gone for rank in ranks):
                victim, activity = draw.choice(ranks)
                os.kill(int(victim), signal.SIGKILL)
                start_s = time.monotonic()
                while any(Path(f"/proc/{pid}").exists() for pid, _ in ranks):
                    time.sleep(0.01)
                slowest_s = max(slowest_s, time.monotonic() - start_s)
                gone |= {pid for pid, _ in ranks}
                hits[activity] += 1
        assert job.wait() == 0, (rough / "log").read_text()
    finally:
        job.terminate()
    assert weights(rough) == weights(calm) != {}
    print(f"Killed during {dict(hits)}. Both ranks were gone within {slowest_s:.1f} s, and the weights are bit-equal.")
