"""What `--devices COUNTxKIND` stands for."""

from dataclasses import replace

import pytest
import torch

import shardwright.torch as swt
from shardwright.core.errors import InputError
from shardwright.cost import device_catalogue, processors
from shardwright.cost.device_catalogue import cluster_of, kind_of, parse_cluster
from shardwright.cost.gpu_data_sheets import CARDS


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("4x4090", "4xrtx4090"),
        ("4x RTX 4090", "4xrtx4090"),
        ("4 \N{MULTIPLICATION SIGN} NVIDIA GeForce RTX 4090", "4xrtx4090"),
        ("8x2080 Ti", "8xrtx2080ti"),
        ("8xA100 40GB", "8xa100-40gb"),
        ("8xa100", "8xa100-80gb"),
        ("8xa10040gb", "8xa100-40gb"),
        ("8xA100-SXM4-80GB", "8xa100-80gb"),
        ("8xa100-40gb-pcie", "8xa100-pcie-40gb"),
        ("8xv100", "8xv100-32gb"),
        ("8xh100-80gb", "8xh100"),
        ("8xH100 SXM", "8xh100"),
        ("8xH100 PCIe", "8xh100-pcie"),
        ("2xh100nvl", "2xh100-nvl"),
        ("2xRTX A6000", "2xa6000"),
        ("2xrtx-6000-ada", "2xrtx6000ada"),
        ("2x5090", "2xrtx5090"),
        ("1xgh200-96gb", "1xgh200"),
        *((f"2x{kind}", f"2x{kind}") for kind in CARDS),
    ],
)
def test_a_card_is_known_as_people_spell_it(typed, meant):
    assert str(parse_cluster(typed)) == meant


@pytest.mark.parametrize("typed", ["4xrtx4080", "8xh200 nvl", "2xl40", "2xrtx", "2xa10", "2xrtx6000", "8xh100-40gb"])
def test_another_card_is_not_taken_for_a_known_one(typed):
    with pytest.raises(InputError, match="Unknown device"):
        parse_cluster(typed)


@pytest.mark.parametrize(
    ("product", "gib", "kind"),
    [
        ("Tesla T4", 14.6, "t4"),
        ("Tesla V100-SXM2-16GB", 15.8, "v100-16gb"),
        ("Tesla V100-PCIE-16GB", 15.8, "v100-pcie-16gb"),
        ("NVIDIA A100-PCIE-40GB", 39.4, "a100-pcie-40gb"),
        ("NVIDIA A100 80GB PCIe", 79.2, "a100-pcie-80gb"),
        ("NVIDIA A10G", 22, "a10g"),
        ("NVIDIA A40", 44.4, "a40"),
        ("NVIDIA RTX A6000", 47.5, "a6000"),
        ("NVIDIA RTX 6000 Ada Generation", 47.5, "rtx6000ada"),
        ("NVIDIA GeForce RTX 5090", 31.4, "rtx5090"),
        ("NVIDIA H100 80GB HBM3", 79.1, "h100"),
        ("NVIDIA H100", 95, "h100-96gb"),
        ("NVIDIA H100 PCIe", 79.1, "h100-pcie"),
        ("NVIDIA H100 NVL", 93.1, "h100-nvl"),
        ("NVIDIA H200", 139.8, "h200"),
        ("NVIDIA GH200 480GB", 94.5, "gh200"),
        ("NVIDIA GH200 144G HBM3e", 142.5, "gh200-144gb"),
        ("NVIDIA A10", 22, None),
        ("NVIDIA A40-8Q", 8, None),
        ("NVIDIA RTX A4000", 15.7, None),
        ("NVIDIA T400 4GB", 3.8, None),
        ("NVIDIA L40", 44.4, None),
        ("Quadro RTX 6000", 23.6, None),
        ("NVIDIA GeForce RTX 3090 Ti", 23.6, None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 15.6, None),
        ("NVIDIA GeForce RTX 4090 D", 23.6, None),
        ("Tesla V100S-PCIE-32GB", 31.7, None),
        ("NVIDIA A100-SXM-64GB", 63.4, None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 4.75, None),
        ("NVIDIA H200 NVL", 139.8, None),
        ("NVIDIA GB200", 184, None),
    ],
)
def test_a_product_is_its_own_kind_or_none(product, gib, kind):
    assert kind_of(product, int(gib * 2**30)) == kind


@pytest.mark.parametrize(
    ("kind", "dtype", "best_share"),
    [("a100", "bf16", 0.87), ("h100", "bf16", 0.8), ("b200", "bf16", 0.78), ("t4", "fp16", 0.37)],
)
def test_a_rate_is_just_within_the_best_measured_product(kind, dtype, best_share):
    device = cluster_of(1, kind).device(0)
    assert best_share - 0.01 < device.flops_per_s(dtype) / device.peak_flops_per_s(dtype) <= best_share


@pytest.mark.parametrize("kind", CARDS)
def test_mfu_is_counted_against_the_data_sheet(kind):
    device, card = cluster_of(1, kind).device(0), CARDS[kind]
    for dtype, peak_tflops in ("fp32", card.fp32_tflops), ("bf16", card.half_tflops), ("fp16", card.half_tflops):
        assert device.peak_flops_per_s(dtype) == pytest.approx(max(peak_tflops * 1e12, device.flops_per_s(dtype)))
        assert device.flops_per_s(dtype) < 1.2 * peak_tflops * 1e12  # some cards boost past their data sheets


def test_a_card_that_beats_its_data_sheet_is_its_own_peak():
    device = replace(cluster_of(1, "rtx4090").device(0), shares_of_peak=(1.1, 1.08))
    assert [device.peak_flops_per_s(dtype) / device.flops_per_s(dtype) for dtype in ("fp32", "bf16")] == [1, 1]


@pytest.mark.parametrize(("kind", "gains"), [("t4", False), ("v100", False), ("rtx2080ti", False), ("a10g", True)])
def test_bf16_gains_only_on_bf16_tensor_cores(kind, gains):
    model, example = torch.nn.Linear(4096, 4096, device="meta"), {"x": torch.ones(4096, 4096)}
    fp32, bf16 = (
        swt.plan(model, example, devices=f"1x{kind}", loss=lambda model, x: model(x).mean(), precision=precision)
        for precision in ("fp32", "bf16")
    )
    assert (bf16.estimate.step_s < fp32.estimate.step_s) == gains


@pytest.mark.parametrize(("flags", "slow"), [("avx avx2", True), ("avx2 avx512_bf16", False)])
def test_bf16_is_slow_on_a_cpu_without_its_instructions(monkeypatch, tmp_path, flags, slow):
    (tmp_path / "cpuinfo").write_text(f"flags : {flags}\n")
    monkeypatch.setattr(processors, "CPU_INFO", tmp_path / "cpuinfo")
    device = parse_cluster("1xcpu").device(0)
    assert (device.half_flops_per_s < device.fp32_flops_per_s / 5) == slow


def test_processes_share_a_containers_memory_and_not_its_hosts(monkeypatch, tmp_path):
    monkeypatch.setattr(device_catalogue, "MEMORY_LIMIT", tmp_path / "memory.max")
    (tmp_path / "memory.max").write_text("1000\n")
    assert parse_cluster("2xcpu").device(0).memory_bytes == 500
    (tmp_path / "memory.max").write_text("max\n")
    assert parse_cluster("2xcpu").device(0).memory_bytes > 2**20
