import io
import sys
import threading

from shardwright.report import progress


class Log(io.StringIO):
    def __init__(self):
        super().__init__()
        self.flushed = threading.Event()

    def flush(self):
        self.flushed.set()


def test_a_long_wait_is_named_once_and_as_text(monkeypatch):
    monkeypatch.setattr(progress, "LOG_PATIENCE_S", 0.001)
    monkeypatch.setattr(sys, "stderr", log := Log())
    with progress.announcing("Reading \x1b[2J") as say:
        assert log.flushed.wait(60)
        log.flushed.clear()
        say("Searching")
        assert log.flushed.wait(60)
    lines = [line.partition(" (")[0] for line in log.getvalue().splitlines()]
    assert lines == [r"shardwright: Reading \x1b[2J", "shardwright: Searching"]


def test_quick_work_says_nothing(capsys):
    with progress.announcing("Adding"):
        pass
    assert capsys.readouterr().err == ""


def test_only_the_first_rank_speaks(monkeypatch):
    monkeypatch.setattr(progress, "LOG_PATIENCE_S", 0.001)
    monkeypatch.setattr(sys, "stderr", log := Log())
    monkeypatch.setenv("RANK", "1")
    with progress.announcing("Waiting"):
        assert not log.flushed.wait(0.05)
