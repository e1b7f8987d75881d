"""Fixtures that every Python test may use."""

import sys

import pytest
from program import BUILD, Program

sys.path.insert(0, str(BUILD / "python"))  # the package, as the build tree has it


@pytest.fixture(scope="session")
def bitmill():
    return Program()


@pytest.fixture(scope="session", params=["sm_80", "sm_90a"])
def catalogue(request, bitmill, tmp_path_factory):
    """A target, and the files of the PTX that the self-test's cases make for it."""
    folder = tmp_path_factory.mktemp(request.param)
    bitmill("kernels", "--target", request.param, "-o", folder)
    return request.param, sorted(folder.glob("*.ptx"))
