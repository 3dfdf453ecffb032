"""Checks against the reference data in ../shared/data, which is not part of the repository."""

from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data():
    return Path(__file__).resolve().parents[2] / "shared" / "data"
