"""Fixtures that every Python test may use."""

import sys

import pytest
from program import BUILD, Program

sys.path.insert(0, str(BUILD / "python"))  # the package, as the build tree has it


@pytest.fixture(scope="session")
def bitmill():
    return Program()
