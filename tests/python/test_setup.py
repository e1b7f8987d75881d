"""scripts/setup.sh on a Mac that lacks everything, played by a folder of small scripts."""

import shutil
import subprocess

from program import ROOT

# Apple's command line tools bring a compiler and libcurl.
COMPILER = "grep -q curl/curl.h"


def run_setup(folder, **programs):
    for name in ["cat", "dirname", "grep"]:
        (folder / name).symlink_to(shutil.which(name))
    for name, body in {"uname": "echo Darwin", "c++": COMPILER, **programs}.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    command = [shutil.which("bash"), ROOT / "scripts/setup.sh", "build"]
    return subprocess.run(command, env={"PATH": folder, "HOME": folder}, capture_output=True, text=True, check=False)


def test_homebrew_gets_its_own_names(tmp_path):
    result = run_setup(tmp_path, brew='echo "$@" > "$HOME/asked"')
    assert result.returncode == 0, result.stderr
    verb, *names = (tmp_path / "asked").read_text().split()
    assert verb == "install"
    assert {"cmake", "ninja", "pkgconf", "fmt", "nlohmann-json", "cli11", "pcre2", "utf8proc"} <= set(names)


def test_without_homebrew_the_command_is_named(tmp_path):
    result = run_setup(tmp_path)
    assert result.returncode == 1
    assert "brew install cmake ninja" in result.stderr
