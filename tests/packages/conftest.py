"""The two packages, each built once."""

import sys
import tarfile

import pytest
from packaging_tools import output_of
from program import BUILD, ROOT


@pytest.fixture(scope="session")
def tarball(tmp_path_factory):
    output_of("cpack", "-B", folder := tmp_path_factory.mktemp("tarball"), cwd=BUILD)
    (path,) = folder.glob("*.tar.gz")
    return path


@pytest.fixture(scope="session")
def prefix(tarball, tmp_path_factory):
    with tarfile.open(tarball) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("unpacked"), filter="data")
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder, ROOT)
    (path,) = folder.glob("*.whl")
    return path
