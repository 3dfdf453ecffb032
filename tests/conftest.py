import os
import sys

import pytest
from hypothesis import HealthCheck, settings
from workers import Workers, hide_the_processor

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
hide_the_processor()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run the split models on this machine's GPUs.")


def pytest_configure(config):
    """It goes through the environment, which the ranks inherit."""
    if config.getoption("--gpu"):
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # TF32 is coarser than the tolerances
        # A plan for any GPU runs on any other. With one kind, everybody tests the same plans.
        os.environ["SHARDWRIGHT_TEST_KIND"] = "h100"
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError(f"torch {torch.__version__} sees no GPU.")


def pytest_report_header(config):
    if not config.getoption("--gpu"):
        return []
    import torch

    cards = torch.cuda.device_count()
    return [
        f"GPUs: {cards} x {torch.cuda.get_device_name()}, torch {torch.__version__}. Tests have up to 4 ranks.",
        f"Those with up to {cards} use NCCL. In the others, ranks share cards and use gloo.",
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One of pytest's processes runs all the tests that have ranks, so that the ranks start only once."""
    for item in items:
        if "workers" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("ranks"))


@pytest.fixture(autouse=True)
def torch_is_left_as_it_was():
    yield
    assert "torch" not in sys.modules or not sys.modules["torch"].compiler.is_compiling()


@pytest.fixture(scope="session")
def workers(tmp_path_factory):
    pool = Workers(tmp_path_factory.mktemp("stores"))
    yield pool
    pool.stop()


@pytest.fixture
def timings(tmp_path, monkeypatch):
    """The folder of an empty cache for `--profile`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "shardwright" / "timings"


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns the exit code, stdout and stderr."""
    from shardwright.cli import app

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            app([str(argument) for argument in arguments], prog_name="shardwright")
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def no_enumeration(monkeypatch):
    """The planner tries every layout of a graph that is small enough for brute force, and never of a real model."""
    monkeypatch.setattr("shardwright.search.local_search.LocalSearch._all_layouts_if_few", lambda *_: ())
