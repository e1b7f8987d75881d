"""The tarball, the wheel and `pip install git+file://` generate text, far from the checkout. `make packages` runs this.

It leaves the first two in dist/. pip's builds take from ccache nearly all that `make` compiled.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import venv

import pytest
from chat_folder import write_chat_folder
from program import BUILD, ROOT, Program

DIST = ROOT / "dist"
RUN = ["-p", "Hi", "--temp", 0, "-n", 32, "--device", "cpu", "-t", 1]
GENERATE = """
import sys, bitmill, importlib.metadata, importlib.resources
assert bitmill.__file__.startswith(sys.prefix)
assert bitmill.__version__ == importlib.metadata.version("bitmill")
assert all((importlib.resources.files(bitmill) / name).is_file() for name in ("py.typed", "_native.pyi"))
print("".join(bitmill.Model(sys.argv[1], device="cpu", threads=1).generate("Hi", temperature=0, max_tokens=32)))
"""
# pip would take Python's name for the compiler, which ccache counts as another compiler than CMake's choice.
ENVIRONMENT = {"CXX": "c++", **{name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}


def run(*command, cwd="/", **variables):
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, check=False
    )


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
    return result.stdout.decode().rstrip("\n")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_chat_folder(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def answer(model):
    text = Program()("run", model, *RUN).rstrip("\n")
    assert text
    return text


def check_pip_install(source, folder, model, answer):
    venv.create(folder, symlinks=True)
    output_of(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile", source)
    assert output_of(folder / "bin/python", "-c", GENERATE, model) == answer
    assert output_of(folder / "bin/bitmill", "run", model, *RUN) == answer


def test_the_tarball(tmp_path, model, answer):
    output_of("cpack", "-B", tmp_path, cwd=BUILD)
    (tarball,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(tarball) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    (prefix,) = (tmp_path / "unpacked").iterdir()
    assert output_of(prefix / "bin/bitmill", "run", model, *RUN) == answer
    output_of("cmake", "-G", "Ninja", "-S", ROOT / "examples", "-B", tmp_path / "out", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path / "out", "--target", "matmul_c")
    assert output_of(tmp_path / "out/matmul_c") == "500 -248"
    DIST.mkdir(exist_ok=True)
    shutil.copy(tarball, DIST)


def test_the_wheel(tmp_path, model, answer):
    output_of(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert ("-cp312-abi3-" in wheel.name) == (sys.version_info >= (3, 12))
    check_pip_install(wheel, tmp_path / "venv", model, answer)
    DIST.mkdir(exist_ok=True)
    shutil.copy(wheel, DIST)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a clone")
def test_the_last_commit_by_its_git_url(tmp_path, model, answer):
    check_pip_install(f"git+{ROOT.as_uri()}", tmp_path, model, answer)


def test_pip_names_the_system_packages_that_are_missing(tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text("#!/bin/sh\n! grep -q -e fmt/ -e pcre2\n")  # finds every header but two
    compiler.chmod(0o755)
    options = ["--no-deps", "--no-build-isolation", "-w", tmp_path, f"--config-settings=build-dir={tmp_path}/build"]
    result = run(sys.executable, "-m", "pip", "wheel", *options, ROOT, CXX=compiler)
    assert result.returncode != 0
    wanted = "brew install fmt pcre2" if sys.platform == "darwin" else "apt-get install libfmt-dev libpcre2-dev"
    assert wanted in " ".join((result.stdout + result.stderr).decode().split())
