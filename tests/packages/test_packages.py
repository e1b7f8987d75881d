"""The tarball, the wheel and `pip install git+file://` generate text, far from the checkout. `make packages` runs this.

It leaves the first two in dist/. pip's builds take from ccache nearly all that `make` compiled.
"""

import shutil
import sys
import venv
import zipfile

import pytest
from chat_folder import write_chat_folder
from packaging_tools import output_of, run
from program import ROOT, Program

DIST = ROOT / "dist"
RUN = ["-p", "Hi", "--temp", 0, "-n", 32, "--device", "cpu", "-t", 1]
GENERATE = """
import sys, bitmill, importlib.metadata, importlib.resources
assert bitmill.__file__.startswith(sys.prefix)
assert bitmill.__version__ == importlib.metadata.version("bitmill")
assert all((importlib.resources.files(bitmill) / name).is_file() for name in ("py.typed", "_native.pyi"))
print("".join(bitmill.Model(sys.argv[1], device="cpu", threads=1).generate("Hi", temperature=0, max_tokens=32)))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_chat_folder(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture(scope="module")
def answer(model):
    text = Program()("run", model, *RUN).rstrip("\n")
    assert text
    return text


def check_notices(notices, *more):
    wanted = ["boost", "cli11", "fmt", "kissfft", "libmd", "nlohmann", "picojson", "utf8proc", "xgrammar", *more]
    assert all("copyright" in notices[f"{name}.txt"].lower() for name in wanted)
    assert "Boost Software License" in notices["boost.txt"]


def check_pip_install(source, folder, model, answer):
    venv.create(folder, symlinks=True)
    output_of(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile", source)
    assert output_of(folder / "bin/python", "-c", GENERATE, model) == answer
    assert output_of(folder / "bin/bitmill", "run", model, *RUN) == answer


def test_the_tarball(tarball, prefix, model, answer):
    check_notices({path.name: path.read_text() for path in prefix.glob("share/doc/bitmill/licenses/*")})
    assert output_of(prefix / "bin/bitmill", "run", model, *RUN) == answer
    DIST.mkdir(exist_ok=True)
    shutil.copy(tarball, DIST)


def test_the_wheel(wheel, tmp_path, model, answer):
    assert ("-cp312-abi3-" in wheel.name) == (sys.version_info >= (3, 12))
    notices = zipfile.Path(wheel, f"bitmill-{wheel.name.split('-')[1]}.dist-info/licenses/")
    check_notices({path.name: path.read_text() for path in notices.iterdir()}, "nanobind", "robin_map")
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
