import pytest

from shardwright.cli.planning import Flags, plan_from_flags
from shardwright.torch.capture import capture
from shardwright.torch.verify.dry.run import dry_run

WORK = {"devices": "64xh100", "batch": 256, "seq": 4096, "precision": "bf16"}
# All three kinds of parallelism. The pins only save the time of the search.
PINS = {"pp": 16, "tp": 2, "state": "sharded", "microbatch": 1, "schedule": "1f1b", "split": "even"}


@pytest.mark.exhaustive
def test_ranks_of_llama_70b_execute_within_a_tenth_of_their_predicted_memory(data, monkeypatch):
    programs = []

    def capture_once(*args, **kwargs):
        """Every rank would capture the same program, which takes longer than its steps."""
        programs[:] = programs or [capture(*args, **kwargs)]
        return programs[0]

    monkeypatch.setattr("shardwright.torch.parallel_model.capture", capture_once)
    model = str(data / "models" / "llama-3.1-70b.json")
    plan = plan_from_flags(model, Flags(**WORK, **PINS), print)
    for rank in 0, 32, 63:
        result = dry_run(model, plan, rank, print)
        print(result.to_dict())
        assert result.passed, result.error
        assert result.peak_bytes == pytest.approx(result.predicted_bytes, rel=0.1)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("8b", Flags("8xh100", batch=16, seq=8192, precision="bf16", dp=8)),
        ("8b", Flags("4xrtx4090", batch=16, seq=2048, precision="bf16-true", optimizer="adamw-fused")),
        ("8b", Flags("1xrtx4090", batch=2, seq=2048, precision="bf16-true", lora=8)),
        ("70b", Flags("8xa100-40gb", batch=16, seq=2048, precision="bf16-true", lora=16, dp=8)),
    ],
)
def test_published_recipes_for_llama_fit_within_a_twentieth_of_their_predicted_memory(data, name, flags):
    """They are torchtitan's and torchtune's. A plan recomputes only what it must, and so fills the card."""
    model = str(data / "models" / f"llama-3.1-{name}.json")
    plan = plan_from_flags(model, flags, print)
    assert plan.estimate.fits
    result = dry_run(model, plan, 0, print)
    print(result.to_dict())
    assert result.passed, result.error
    assert result.peak_bytes == pytest.approx(result.predicted_bytes, rel=0.05)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama-3.1-8b", Flags("8xh100", batch=2, seq=32768, precision="bf16", tp=2, cp=4)),
        ("qwen3-30b-a3b", Flags("8xh100", batch=32, seq=4096, precision="bf16-true", dp=8, ep=8, microbatch=2)),
    ],
)
def test_long_rows_and_experts_stay_within_their_predicted_memory(data, name, flags):
    """A dry run routes evenly, and so leaves the allowance for uneven routing unused."""
    model = str(data / "models" / f"{name}.json")
    result = dry_run(model, plan_from_flags(model, flags, print), 3, print)
    print(result.to_dict())
    assert result.passed, result.error
    assert 0.85 < result.peak_bytes / result.predicted_bytes < 1.05
