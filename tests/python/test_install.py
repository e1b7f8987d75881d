"""What `cmake --install` gives: the examples build against it and run, and it needs and exports little."""

import os
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from chat_folder import write_chat_folder
from program import BUILD, ROOT


def output_of(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, timeout=300, check=False, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
    return result.stdout.decode()


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """It is moved, so that nothing can depend on where it was installed."""
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", BUILD, "--prefix", folder / "first", "--strip")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def library(prefix):
    (found,) = prefix.rglob("libbitmill.so")
    return found


@pytest.fixture(scope="module")
def examples(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    flags = [f"-DCMAKE_{language}_FLAGS=-Wall -Wextra -Wpedantic -Werror" for language in ("C", "CXX")]
    output_of("cmake", "-G", "Ninja", "-S", ROOT / "examples", "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}", *flags)
    output_of("cmake", "--build", folder)
    return folder


def test_the_matmul_examples(examples, tmp_path):
    assert output_of(examples / "matmul_c") == "500 -248\n"
    weights = write_chat_folder(tmp_path)["lm_head.weight"]
    for device in "auto", "sim":
        printed = output_of(examples / "matmul_cpp", tmp_path, "lm_head.weight", device)
        np.testing.assert_allclose(np.array(printed.split(), float), weights.sum(1), atol=1e-4)


@pytest.mark.parametrize("example", ["generate_c", "generate_cpp"])
def test_the_generate_examples_answer_as_the_program_does(prefix, examples, tmp_path, example):
    write_chat_folder(tmp_path)
    expected = output_of(prefix / "bin/bitmill", "run", tmp_path, "-p", "Hi", "--temp", 0, "-n", 64).rstrip("\n")
    assert expected
    assert output_of(examples / example, tmp_path, "Hi").rstrip("\n") == expected
    failed = subprocess.run([examples / example, tmp_path / "absent.gguf", "Hi"], capture_output=True, check=False)
    assert failed.returncode == 1
    assert re.fullmatch(r"error: .*absent\.gguf.*\n", failed.stderr.decode())


def test_the_kernel_example(examples, tmp_path):
    """It fails by itself if a result is wrong."""
    printed = output_of(examples / "kernel_cpp")
    assert ".entry normalize_rows(" in printed
    assert "// on sim:hopper, the largest error is" in printed
    if ptxas := shutil.which("ptxas"):
        (tmp_path / "kernel.ptx").write_text(printed)
        output_of(ptxas, "--gpu-name=sm_80", "--warning-as-error", "kernel.ptx", cwd=tmp_path)


def test_pkg_config_and_plain_c99(library, tmp_path):
    environment = {**os.environ, "PKG_CONFIG_PATH": library.parent / "pkgconfig", "LD_LIBRARY_PATH": library.parent}
    flags = shlex.split(output_of("pkg-config", "--cflags", "--libs", "bitmill", env=environment))
    output_of("cc", "-std=c99", "-pedantic-errors", ROOT / "examples/matmul.c", "-o", tmp_path / "matmul", *flags)
    assert output_of(tmp_path / "matmul", env=environment) == "500 -248\n"


def test_the_library_exports_what_the_headers_declare_and_no_more(prefix, library):
    exported = set(output_of("nm", "-DC", "--defined-only", "--format=just-symbols", library).splitlines())
    headers = {path.name: path.read_text() for path in (prefix / "include/bitmill").iterdir()}
    in_c = set(re.findall(r"BITMILL_API [^(;\n]*\b(bitmill_\w+)\(", headers.pop("bitmill.h")))
    in_cpp = set(re.findall(r"BITMILL_API (?:[\w:]+ (?=\w+\())?(\w+)", "".join(headers.values()))) - {"__attribute__"}
    assert in_c <= exported
    assert {
        re.sub(r"^(?:[a-z ]+ for )?bitmill::(?:kernel::)?(?:detail::)?(\w+).*", r"\1", symbol)
        for symbol in exported - in_c
    } == in_cpp


def test_the_notices_of_the_libraries_are_installed(prefix):
    notices = {path.stem: path.read_text().lower() for path in prefix.glob("share/doc/bitmill/licenses/*")}
    assert all("copyright" in notices[name] for name in ("boost", "cli11", "fmt", "libmd", "nlohmann", "utf8proc"))


def test_the_program_is_small_and_links_only_what_every_system_has(prefix, library):
    assert (prefix / "bin/bitmill").stat().st_size < 15_000_000
    allowed = {"c", "m", "dl", "pthread", "gcc_s", "stdc++", "pcre2-8"}
    if "libfmt.so.9" not in output_of("/sbin/ldconfig", "-p"):  # Only that version is built in.
        allowed.add("fmt")
    for binary in prefix / "bin/bitmill", library:
        needed = set(re.findall(r"NEEDED.*\[lib(.*?)\.so", output_of("readelf", "-d", binary)))
        assert {"c"} <= needed <= allowed
