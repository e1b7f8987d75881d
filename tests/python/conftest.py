"""Fixtures that every Python test may use."""

import fcntl
import os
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
    run = tmp_path_factory.getbasetemp()
    folder = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / request.param
    with folder.with_suffix(".lock").open("w") as lock:  # the first worker writes them for all
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            bitmill("kernels", "--target", request.param, "-o", folder.with_suffix(".part"))
            folder.with_suffix(".part").rename(folder)
    return request.param, sorted(folder.glob("*.ptx"))
