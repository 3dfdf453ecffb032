"""A call that only some ranks make."""

import io
import time
from contextlib import redirect_stderr
from unittest import mock

import pytest
import torch.distributed as dist
from oracle import planned_once
from test_runtime import Tied, tokens

import shardwright.torch as swt
from shardwright import RankError
from shardwright.torch.runtime import object_all_gather


def come_late(late, folder):
    """What each rank prints in `parallelize` and in a save, when one rank comes only after another has spoken."""
    model, printed = Tied(), []
    plan = planned_once(model, tokens())

    def slowly(call):
        spoken = folder / f"spoken {len(printed)}"

        class Stream(io.StringIO):
            def write(self, text):
                if f"for rank {late} (" in text:
                    spoken.touch()
                return super().write(text)

        deadline_s = time.monotonic() + 30
        while dist.get_rank() == late and not spoken.exists() and time.monotonic() < deadline_s:
            time.sleep(0.02)
        with redirect_stderr(Stream()) as stream:
            result = call()
        printed.append(stream.getvalue())
        return result

    with mock.patch.multiple(object_all_gather, QUIET_S=0.1, PATIENCE_S=0.3):
        split = slowly(lambda: swt.parallelize(model, plan))
        slowly(lambda: split.save_pretrained(folder / "model"))
    return printed


@pytest.mark.parametrize(("late", "speaker"), [(0, 1), (2, 0)])
def test_a_long_wait_names_the_call_and_the_late_rank_and_then_goes_on(workers, tmp_path, late, speaker):
    joining, saving = workers.run(3, come_late, late, tmp_path)[speaker]
    assert f"rank {speaker} has been waiting in parallelize for rank {late} (" in joining
    assert f"rank {speaker} has been waiting in save_pretrained for rank {late} (" in saving
    assert list((tmp_path / "model").glob("*.safetensors"))


def test_the_first_line_comes_within_a_minute():
    assert object_all_gather.QUIET_S + object_all_gather.PATIENCE_S < 60


def save_alone(folder):
    model = Tied()
    split = swt.parallelize(model, planned_once(model, tokens()))
    dist.barrier()
    if split.rank == 0:
        with pytest.raises(RankError, match="Rank 0 called save_pretrained, and lost touch with rank 1, which ended"):
            split.save_pretrained(folder)
    else:
        split._ranks.groups.hang_up()  # as the end of its process would


def test_waiting_for_a_rank_that_has_ended_raises_with_the_call(workers, tmp_path):
    workers.run(2, save_alone, tmp_path)
