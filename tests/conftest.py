import pytest
from hypothesis import HealthCheck, settings
from workers import Workers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One of pytest's processes runs all the tests that have ranks, so that the ranks start only once."""
    for item in items:
        if "workers" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("ranks"))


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
