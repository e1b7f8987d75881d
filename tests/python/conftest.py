"""Fixtures that every Python test may use."""

import pytest
from program import Program


@pytest.fixture(scope="session")
def bitmill():
    return Program()
