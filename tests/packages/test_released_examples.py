"""What the docs and examples/ of 0.2.0 show, taken from that commit, works with today's tarball and wheel.

A tiny model stands under each name that they use. Without a GPU, the one example in C++ that needs it is only built,
and Python's gets "cpu" for "cuda".
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from chat_folder import write_chat_folder
from packaging_tools import ENVIRONMENT, output_of, run
from program import ROOT

RELEASE = "29824f7"
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a path that exists wins over a hub name
pytestmark = pytest.mark.skipif(
    run("git", "cat-file", "-e", RELEASE, cwd=ROOT).returncode != 0, reason="this clone lacks the release's commit"
)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    output_of("git", "archive", "-o", folder / "all.tar", RELEASE, "README.md", "docs", "examples", cwd=ROOT)
    output_of("tar", "xf", "all.tar", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def home(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / HUB_NAME).mkdir(parents=True)
    np.save(folder / "sums.npy", write_chat_folder(folder / HUB_NAME)["lm_head.weight"].sum(1))
    config = folder / HUB_NAME / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 4400}))  # for bench
    output_of(prefix / "bin/bitmill", "quantize", HUB_NAME, "f16.gguf", "--format", "F16", cwd=folder)
    for name in ("model.gguf", "model-f16.gguf", "MODEL"):
        shutil.copy(folder / "f16.gguf", folder / name)
    (folder / "build").symlink_to(prefix / "bin")
    return folder


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_the_example_programs(release, prefix, home):
    output_of("cmake", "-G", "Ninja", "-S", "examples", "-B", "out", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=release)
    output_of("cmake", "--build", out := release / "out")
    assert output_of(out / "matmul_c") == "500 -248"
    sums = output_of(out / "matmul_cpp", HUB_NAME, "lm_head.weight", "cpu", cwd=home)
    np.testing.assert_allclose(np.array(sums.split(), float), np.load(home / "sums.npy"), atol=1e-4)
    answer = output_of("build/bitmill", "run", "model.gguf", "-p", "Hi", "--temp", 0, "-n", 64, cwd=home)
    assert answer
    for example in ("generate_c", "generate_cpp"):
        assert output_of(out / example, "model.gguf", "Hi", cwd=home) == answer
    assert "the largest error is" in output_of(out / "kernel_cpp")


def test_the_command_lines(release, prefix, home):
    pages = [release / "README.md", *sorted(release.glob("docs/*.md"))]
    lines = [line for page in pages for block in blocks(page, "sh") for line in block.splitlines()]
    commands = {tuple(shlex.split(line, comments=True)) for line in lines if re.match("(build/)?bitmill ", line)}
    (request,) = [shlex.split(line) for line in lines if line.startswith("curl ")]
    assert {words[1] for words in commands} == {"run", "serve", "quantize", "bench", "selftest"}
    path = {"PATH": f"{prefix}/bin:{ENVIRONMENT['PATH']}", "no_proxy": "127.0.0.1"}
    for words in sorted(commands):
        if words[1] != "serve":
            printed = output_of(*words, cwd=home, stdin=b"" if "-p" in words else b"Hi", **path)
            assert (home / words[3]).exists() if words[1] == "quantize" else printed, words
            continue
        with subprocess.Popen(words, cwd=home, env=ENVIRONMENT | path) as server:
            try:
                deadline = time.monotonic() + 60
                while b'"choices"' not in (reply := run(*request, **path).stdout):
                    assert server.poll() is None, words
                    assert time.monotonic() < deadline, reply
                    time.sleep(0.1)
            finally:
                server.terminate()
        assert json.loads(reply)["choices"][0]["message"]["role"] == "assistant"


def test_the_snippets_in_cpp(release, prefix, tmp_path):
    (matmul,) = blocks(release / "docs/api.md", "cpp")
    (kernel,) = blocks(release / "docs/kernels.md", "cpp")
    (head, body), (definition, launch) = (text.rsplit("\n\n", 1) for text in (matmul, kernel))
    (tmp_path / "main.cpp").write_text(f"""{head}
void on_a_gpu(void* stream, void* x, void* y, int64_t rows) {{\n{body}}}
{definition}
int main() {{
  const Context context("sim");
  const uint32_t n = 3;
  float values[] = {{1, 2, 3}};
  const auto memory = context.allocate(sizeof values);
  float* x = static_cast<float*>(static_cast<void*>(memory.get()));
  context.upload(x, values, sizeof values);
  {launch}
  context.download(values, x, sizeof values);
  return values[0] == 2 && values[2] == 6 ? 0 : 1;
}}""")
    (library,) = prefix.rglob("libbitmill.so")
    flags = output_of("pkg-config", "--cflags", "--libs", "bitmill", PKG_CONFIG_PATH=library.parent / "pkgconfig")
    output_of("c++", "-std=c++20", "main.cpp", *shlex.split(flags), cwd=tmp_path)
    output_of(tmp_path / "a.out", LD_LIBRARY_PATH=library.parent)


def test_the_snippets_in_python(release, wheel, home, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    first, second = blocks(release / "docs/python.md", "python")
    between = "model, bias = torch.nn.Sequential(torch.nn.Linear(256, 8)), None\n"
    checks = f"""
assert bitmill.__file__.startswith({str(tmp_path)!r})
assert y.shape == (4, 64) and piece and model[0].weight.format == "Q4_K" and layer.weight is w
"""
    source = first + between + second + checks
    if not Path("/dev/nvidiactl").exists():
        source = source.replace('"cuda"', '"cpu"')
    assert output_of(sys.executable, "-c", source, cwd=home, PYTHONPATH=tmp_path)
