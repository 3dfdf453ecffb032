"""What a bare count of devices stands for on a machine with GPUs. Each is a mock with a name and a size."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from shardwright.core.errors import InputError
from shardwright.cost.device_catalogue import cluster_of, usable_bytes
from shardwright.torch.api import find_cluster
from shardwright.torch.calibrate import local_cluster
from shardwright.torch.profile import device_to_profile

GIB = 2**30
H100, H100_PCIE, A100 = ("NVIDIA H100 80GB HBM3", 79), ("NVIDIA H100 PCIe", 79), ("NVIDIA A100-SXM4-40GB", 39)
SLICE, L40 = ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 4.75), ("NVIDIA L40", 44)
RATES = {"fp32_flops_per_s": 4e13, "half_flops_per_s": 1.7e14, "memory_bytes_per_s": 7e11, "op_overhead_s": 5e-6}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Gives this machine an empty cache, and the GPUs with these names and GiB."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def install(*cards):
        gpus = [SimpleNamespace(name=name, total_memory=int(gib * GIB)) for name, gib in cards]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index=0: gpus[index])

    return install


@pytest.fixture
def timed(monkeypatch):
    """The cards that were timed. As on a real one, timing takes a while and never gives the same rates twice."""
    cards = []

    def time_card(where):
        cards.append(where)
        rates = RATES | {"fp32_flops_per_s": 4e13 + len(cards)}
        time.sleep(0.1)
        return rates

    monkeypatch.setattr(local_cluster, "time_card", time_card)
    return cards


def in_job(monkeypatch, ranks, on_this_machine):
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(on_this_machine))


def test_a_card_has_its_own_memory_and_form(machine):
    machine(*[("NVIDIA H100 PCIe", 78.5)] * 2)
    cluster = find_cluster(2)
    assert str(cluster) == "2xh100-pcie" and cluster.device(1).memory_bytes == usable_bytes(int(78.5 * GIB))
    assert cluster.link(0, 1).bytes_per_s <= 64e9
    machine(("NVIDIA GeForce RTX 4090", 47))  # refitted with twice the memory
    assert find_cluster(1).memory_bytes == usable_bytes(47 * GIB)


@pytest.mark.parametrize(
    ("product", "gib", "whole", "sevenths", "eighths"),
    [
        (*SLICE, "a100-40gb", 1, 1),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb+me", 9.5, "a100-80gb", 1, 1),
        ("NVIDIA A100 80GB PCIe MIG 3g.40gb", 39.25, "a100-pcie-80gb", 3, 4),
        ("NVIDIA A100-SXM4-40GB MIG 2c.3g.20gb", 19.6, "a100-40gb", 2, 4),
        ("NVIDIA H100 80GB HBM3 MIG 1g.20gb", 19.6, "h100", 1, 2),
    ],
)
def test_a_mig_slice_has_its_share_and_no_nvlink(machine, product, gib, whole, sevenths, eighths):
    machine((product, gib))
    cluster, card = find_cluster(1), cluster_of(1, whole).device(0)
    [part] = cluster.devices
    assert part.name.startswith(f"{whole}-mig-") and part.memory_bytes == usable_bytes(int(gib * GIB))
    for dtype in "fp32", "bf16":
        assert part.flops_per_s(dtype) == pytest.approx(card.flops_per_s(dtype) * sevenths / 7)
        assert part.peak_flops_per_s(dtype) == pytest.approx(card.peak_flops_per_s(dtype) * sevenths / 7)
    assert part.memory_bytes_per_s == pytest.approx(card.memory_bytes_per_s * eighths / 8)
    assert cluster.within_node.bytes_per_s <= 32e9


def test_the_cards_of_a_machine_may_differ(machine):
    machine(H100, (H100[0], 78.9), H100_PCIE, A100)
    cluster = find_cluster(4)
    assert str(cluster) == "2xh100 + 1xh100-pcie + 1xa100-40gb"
    assert cluster.device(0).memory_bytes == usable_bytes(int(78.9 * GIB))
    assert cluster.within_node == cluster_of(1, "h100-pcie").within_node
    assert find_cluster(2).within_node == cluster_of(1, "h100").within_node


def test_more_devices_than_cards_are_more_such_machines(machine):
    machine(*[H100] * 4)
    cluster = find_cluster(16)
    assert (str(cluster), cluster.devices_per_node) == ("16xh100", 4)
    for count in 0, 10**9:
        with pytest.raises(InputError, match="number of devices"):
            find_cluster(count)


def test_machines_whose_drivers_differ_find_one_cluster(machine, monkeypatch):
    in_job(monkeypatch, 4, 2)
    machine(*[(H100[0], 79.1)] * 2)
    first = find_cluster(4)
    machine(*[(H100[0], 79.3)] * 2)
    assert find_cluster(4) == first


def test_an_unknown_card_is_measured_once_for_all_ranks(machine, timed, monkeypatch):
    in_job(monkeypatch, 4, 4)
    machine(H100, L40, L40, L40)
    with ThreadPoolExecutor(4) as ranks:
        [cluster] = set(ranks.map(find_cluster, [4] * 4))
    assert timed == ["cuda:1"] and str(cluster) == "1xh100 + 3xNVIDIA L40"
    card = cluster.device(1)
    assert card.memory_bytes == usable_bytes(44 * GIB)
    assert card.flops_per_s("fp16") == card.peak_flops_per_s("bf16") == RATES["half_flops_per_s"]
    assert find_cluster(4) == cluster and len(timed) == 1


@pytest.mark.parametrize("damage", ["", "[]", "{}", '{"speed": 1}', '{"fp32_flops_per_s": "fast"}'])
def test_damaged_rates_are_measured_again(machine, timed, tmp_path, damage):
    machine(L40)
    find_cluster(1)
    [file] = tmp_path.rglob("*.json")
    file.write_text(damage)
    assert find_cluster(1) == find_cluster(1) and len(timed) == 2


def test_without_a_cache_only_a_lone_process_measures(machine, timed, tmp_path, monkeypatch):
    machine(L40, L40)
    (tmp_path / "shardwright").touch()  # where the folder would be
    assert find_cluster(2).device(0).half_flops_per_s == RATES["half_flops_per_s"]
    in_job(monkeypatch, 2, 2)
    with pytest.warns(UserWarning, match="was not measured.*Cannot write"):
        assert find_cluster(2) == find_cluster(2)
    assert len(timed) == 1


def test_machines_that_cannot_share_a_measurement_make_none(machine, timed, monkeypatch):
    machine(L40, L40)
    find_cluster(2)  # so this machine has rates, which the job's other machine lacks
    in_job(monkeypatch, 4, 2)
    with pytest.warns(UserWarning, match="Each machine.*shardwright calibrate"):
        [card] = find_cluster(4).devices
    assert card == replace(cluster_of(4, "t4").device(0), name=L40[0], memory_bytes=usable_bytes(44 * GIB))


def test_a_card_that_cannot_be_timed_is_still_planned_for(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # the process that times it finds no card
    machine(L40)
    with pytest.warns(UserWarning, match=r"NVIDIA L40 is not in the catalogue.*Timing it failed: \w+Error"):
        assert find_cluster(1).memory_bytes == usable_bytes(44 * GIB)
    assert not list(tmp_path.rglob("*.json"))


def test_the_timing_process_gives_a_devices_rates(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    card = cluster_of(1, "t4").device(0)
    found = local_cluster.measured_once(card, "cpu", alone=True)
    assert found.memory_bytes == card.memory_bytes and 1e8 < found.fp32_flops_per_s != card.fp32_flops_per_s
    assert found.fp16_flops_per_s is None and local_cluster.measured_once(card, "cpu", alone=True) == found


@pytest.mark.parametrize(("present", "other"), [(H100_PCIE, "h100"), (SLICE, "a100-40gb"), (L40, "l40s")])
def test_a_profile_is_of_the_card_that_is_planned_for(machine, timed, present, other):
    machine(present)
    assert device_to_profile(find_cluster(1)) == torch.device("cuda", 0)
    with pytest.raises(InputError, match="times this machine"):
        device_to_profile(cluster_of(1, other))
