import json
import os
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from rich.console import Console

from shardwright.core.cluster import Link
from shardwright.core.graph import Work
from shardwright.cost.calibration import assemble, link_of, with_rate
from shardwright.cost.device_catalogue import cluster_of, kind_of, parse_cluster
from shardwright.cost.gpu_data_sheets import CARDS
from shardwright.cost.time import computing_s, transfer_s
from shardwright.report.calibration import render_calibration
from shardwright.torch.calibrate.device_benchmark import _products_to_time
from shardwright.torch.calibrate.link_benchmark import pairs_between, pairs_within

H100, A100, CPU = (cluster_of(1, kind).device(0) for kind in ("h100", "a100", "cpu"))
FAST, SLOW = Link(4e11, 1e-5), Link(4e10, 2e-5)


def slower(device, factor):
    return replace(device, fp32_flops_per_s=device.fp32_flops_per_s / factor)


@pytest.mark.parametrize("device", [H100, CPU], ids=["gpu", "cpu"])
@pytest.mark.parametrize(
    ("rate", "work"),
    [
        ("fp32_flops_per_s", Work(2 * 4096**3, 12 * 4096**2, 1)),
        ("half_flops_per_s", Work(2 * 4096**3, 6 * 4096**2, 1, "bf16")),
        ("memory_bytes_per_s", Work(0, 2**28, 1)),
    ],
)
def test_a_rate_is_what_the_time_model_takes_it_for(device, rate, work):
    found = with_rate(replace(device, **{rate: 1.0}), rate, work, computing_s(work, device))
    assert getattr(found, rate) == pytest.approx(getattr(device, rate), rel=1e-4)


def test_a_link_is_what_the_time_model_takes_it_for():
    found = link_of(transfer_s(0, 1, SLOW), transfer_s(2**26, 1, SLOW), 2**26)
    assert vars(found) == pytest.approx(vars(SLOW))


def test_noise_is_one_entry_and_unequal_devices_are_several():
    nodes = [[H100, slower(H100, 1.1)], [slower(H100, 0.97), H100], [A100, A100], [A100, slower(A100, 2)]]
    result = assemble(nodes, FAST, SLOW, "nccl")
    assert str(result.cluster) == "4xh100 + 3xa100-80gb + 1xa100-80gb"
    assert (result.cluster.devices_per_node, result.cluster.between_nodes, result.assumed) == (2, SLOW, ())
    assert str(assemble([[CPU, slower(CPU, 2)]], FAST, None, "gloo").cluster) == "2xcpu"


def test_what_was_not_measured_is_said_to_be_assumed():
    one_node = assemble([[H100] * 2], FAST, None, "nccl")
    assert one_node.assumed == ("between_nodes",)
    assert one_node.cluster.between_nodes == cluster_of(1, "h100").between_nodes
    assert assemble([[H100], [H100]], None, SLOW, "nccl").assumed == ("within_node",)


@pytest.mark.parametrize(("capability", "more"), [((7, 5), [torch.float16]), ((8, 0), [])])
def test_fp16_is_timed_apart_before_ampere(monkeypatch, capability, more):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert list(_products_to_time(torch.device("cuda", 0), None).values()) == [torch.float32, torch.bfloat16, *more]


def test_a_rate_for_fp16_is_pooled_and_shown(capsys):
    cards = [replace(cluster_of(1, "t4").device(0), fp16_flops_per_s=rate) for rate in (2.2e13, 2.4e13)]
    Console(width=120).print(render_calibration(assemble([cards], FAST, None, "nccl")))
    assert "In fp16, t4 does 23 TFLOP/s." in capsys.readouterr().out


def test_unequal_nodes_never_make_a_slow_link_fast():
    assert assemble([[H100] * 4, [H100] * 6], FAST, SLOW, "nccl").cluster.link(3, 4) == SLOW


def test_neighbours_are_paired_and_nobody_twice_at_once():
    nodes = [[0, 1, 2], [3, 4, 5], [6, 7]]
    assert pairs_within(nodes) == [[(0, 1), (3, 4), (6, 7)], [(1, 2), (4, 5)]]
    assert pairs_between(nodes) == [[(0, 3), (1, 4), (2, 5)], [(3, 6), (4, 7)]]


def test_the_b200_is_recognised():
    assert "b200" in CARDS and kind_of("NVIDIA B200", 178 * 2**30) == "b200"


def test_alone_it_writes_a_cluster_file(cli, tmp_path):
    code, out, _ = cli("calibrate", "--devices", 2, "-o", tmp_path / "cluster.json")
    assert code == 0 and "Measured on" in out and "assumed, since there is one node" in out
    cluster = parse_cluster(str(tmp_path / "cluster.json"))
    assert (cluster.size, cluster.devices_per_node) == (2, 2)


def test_two_nodes(tmp_path):
    """Each rank gets the environment that a torchrun of its own would give it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    job = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    job["GLOO_SOCKET_IFNAME"] = job["NCCL_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "shardwright", "calibrate", "--json", "-o", tmp_path / f"{rank}.json"],
            env=job | {"RANK": rank, "GROUP_RANK": rank, "LOCAL_RANK": "0"},
            stdout=subprocess.PIPE,
        )
        for rank in "01"
    ]
    first, second = (rank.communicate()[0] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0] and not second and not (tmp_path / "1.json").exists()
    assert json.loads(first) == json.loads((tmp_path / "0.json").read_text())
    assert json.loads(first)["calibration"] == {"backend": "gloo", "node_sizes": [1, 1], "assumed": ["within_node"]}


def test_bad_input_is_refused_before_measuring(cli, tmp_path):
    for arguments in ("--devices", 0), ("--devices", 65), ("-o", tmp_path / "absent" / "cluster.json"):
        code, _, error = cli("calibrate", *arguments)
        assert code == 2 and error.startswith("error:")
