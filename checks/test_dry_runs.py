import pytest

from shardwright.cli.planning import Flags, plan_from_flags
from shardwright.torch.capture import capture
from shardwright.torch.verify.dry.run import dry_run

WORK = {"devices": "64xh100", "batch": 256, "seq": 4096, "precision": "bf16"}
# All three kinds of parallelism. The pins only save the time of the search.
PINS = {"pp": 16, "tp": 2, "state": "sharded", "microbatch": 1, "schedule": "1f1b", "split": "even"}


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


def test_lora_of_llama_8b_fits_one_24_gb_card(data):
    """torchtune measures 16.2 GiB for this. A plan recomputes only what it must, and so fills the card."""
    model = str(data / "models" / "llama-3.1-8b.json")
    flags = Flags("1xrtx4090", batch=2, seq=2048, precision="bf16-true", lora=8)
    plan = plan_from_flags(model, flags, print)
    assert plan.estimate.fits
    result = dry_run(model, plan, 0, print)
    print(result.to_dict())
    assert result.passed, result.error
    assert result.peak_bytes == pytest.approx(result.predicted_bytes, rel=0.05)
