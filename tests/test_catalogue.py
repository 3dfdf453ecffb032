"""What `--devices COUNTxKIND` stands for."""

import pytest

from shardwright.core.errors import InputError
from shardwright.cost import catalogue
from shardwright.cost.catalogue import CARDS, parse_cluster


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("4x4090", "4xrtx4090"),
        ("4x RTX 4090", "4xrtx4090"),
        ("4 \N{MULTIPLICATION SIGN} NVIDIA GeForce RTX 4090", "4xrtx4090"),
        ("8x2080 Ti", "8xrtx2080ti"),
        ("8xA100 40GB", "8xa100-40gb"),
        *((f"2x{kind}", f"2x{kind}") for kind in CARDS),
    ],
)
def test_a_card_is_known_as_people_spell_it(typed, meant):
    assert str(parse_cluster(typed)) == meant


@pytest.mark.parametrize("typed", ["4xrtx4080", "8xh100 pcie", "2xl40", "2xrtx"])
def test_another_card_is_not_taken_for_a_known_one(typed):
    with pytest.raises(InputError, match="Unknown device"):
        parse_cluster(typed)


@pytest.mark.parametrize(("flags", "slow"), [("avx avx2", True), ("avx2 avx512_bf16", False)])
def test_bf16_is_slow_on_a_cpu_without_its_instructions(monkeypatch, tmp_path, flags, slow):
    (tmp_path / "cpuinfo").write_text(f"flags : {flags}\n")
    monkeypatch.setattr(catalogue, "CPU_INFO", tmp_path / "cpuinfo")
    device = parse_cluster("1xcpu").device(0)
    assert (device.half_flops_per_s < device.fp32_flops_per_s / 5) == slow


def test_processes_share_a_containers_memory_and_not_its_hosts(monkeypatch, tmp_path):
    monkeypatch.setattr(catalogue, "MEMORY_LIMIT", tmp_path / "memory.max")
    (tmp_path / "memory.max").write_text("1000\n")
    assert parse_cluster("2xcpu").device(0).memory_bytes == 500
    (tmp_path / "memory.max").write_text("max\n")
    assert parse_cluster("2xcpu").device(0).memory_bytes > 2**20
