"""The sources against macOS's C and C++ headers, for arm64, with Zig's clang. `make metal` runs this.

The core is compiled to objects, and all the rest is checked. Nothing is linked: that would first build libc++.
"""

import os
import re
import shlex
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ziglang
from passes import digest_of, has_passed, key_of_source, record_pass
from program import BUILD, ROOT

ZIG = Path(ziglang.__file__).parent / "zig"
CORE = ("src/base/", "src/ops/", "src/gpu/msl/", "src/backends/metal/", "src/backends/cpu/")
# The host's copies of these are portable, or only declare functions.
LIBRARIES = ["fmt", "nlohmann", "CLI", "curl", "pcre2.h", "utf8proc.h", "sha1.h", "sha2.h", "boost"]
LIBRARIES += ["turbojpeg.h", "png.h", "pngconf.h", "pnglibconf.h", "webp"]
LIBRARIES += ["sndfile.h", "soxr.h", "zlib.h", "zconf.h", "kissfft"]
MACH_O_FOR_ARM64 = struct.pack("<II", 0xFEEDFACF, 0x0100000C)


@pytest.fixture(scope="module")
def clang(tmp_path_factory):
    """`zig c++` cannot stop after the syntax, so this takes its paths and macros and calls its clang directly."""
    folder = tmp_path_factory.mktemp("macos")
    for name in LIBRARIES:
        for path in [*Path("/usr/include").glob(name), *Path("/usr/include").glob(f"*-linux-gnu/{name}")][:1]:
            (folder / name).symlink_to(path)
    xgrammar = re.findall(r"-isystem (\S*xgrammar-[^\s\"]*)", (BUILD / "compile_commands.json").read_text())
    for path in {path for include in xgrammar for path in Path(include).iterdir()}:
        (folder / path.name).symlink_to(path)
    usual = re.findall(r"<[\w/.]+>", (ROOT / "cmake/Layers.cmake").read_text().split("target_precompile_headers")[1])
    (folder / "usual.h").write_text("".join(f"#include {header}\n" for header in usual))
    (folder / "empty.cpp").touch()
    probe = [ZIG, "c++", "-target", "aarch64-macos.13.3", "-v", "-E", folder / "empty.cpp"]
    log = subprocess.run(probe, capture_output=True, text=True, check=True).stderr
    words = shlex.split(next(line for line in log.splitlines() if " -cc1 " in line))
    command = [ZIG, "clang", "-target", "arm64-apple-macosx13.3", "-std=c++20", "-nostdinc", "-isystem", folder]
    command += [word for i, flag in enumerate(words) if flag in ("-isystem", "-D") for word in words[i : i + 2]]
    command += [f"-I{ROOT}", f"-I{ROOT}/src", f"-I{ROOT}/include", '-DBITMILL_VERSION="0"']
    command += [f"-I{BUILD}/src/server"]  # the chat page's files
    subprocess.run([*command, "-x", "c++-header", folder / "usual.h", "-o", folder / "usual.pch"], check=True)
    command += ["-include-pch", folder / "usual.pch"]
    return lambda *args: subprocess.run([*command, *args], capture_output=True, text=True, check=False)


def test_every_source_compiles(clang, tmp_path):
    rules = [digest_of(ROOT / name) for name in (__file__, "tests/metal/requirements.txt", "cmake/Layers.cmake")]

    def errors(source):
        name = str(source.relative_to(ROOT))
        key = key_of_source(source, *rules)
        if has_passed("macos", key):
            return ""
        output = tmp_path / (name.replace("/", "_") + ".o")
        result = clang(source, *(["-c", "-o", output] if name.startswith(CORE) else ["-fsyntax-only"]))
        if result.returncode != 0:
            return result.stderr
        assert not name.startswith(CORE) or output.read_bytes().startswith(MACH_O_FOR_ARM64)
        record_pass("macos", key)
        return ""

    sources = sorted(path for folder in ("src", "apps") for path in (ROOT / folder).rglob("*.cpp"))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = "".join(pool.map(errors, sources))
    assert not found, found
    assert all(any(source.is_relative_to(ROOT / folder) for source in sources) for folder in CORE)


def test_a_call_that_only_linux_has_is_noticed(clang, tmp_path):
    source = tmp_path / "linux.cpp"
    source.write_text("#include <sched.h>\nint core() { return sched_getcpu(); }\n")
    assert "undeclared identifier 'sched_getcpu'" in clang(source, "-fsyntax-only").stderr
