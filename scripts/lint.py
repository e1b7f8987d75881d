"""Usage: lint.py [PATH...]. Runs ruff, mypy, clang-format and clang-tidy on the project's files under each PATH.

clang-tidy takes seconds a file, most of them in the standard headers. So it reads several files as one, and its passes
are remembered, keyed by everything that it reads.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from passes import ROOT, digest_of, has_passed, key_of_source, output_of, project_files, record_pass
from source_groups import group_sources, join_sources, owner_of_line

TIDY = ["clang-tidy-22", "--quiet", "--extra-arg=-Wno-unknown-warning-option"]
FAULT = re.compile(r"^(\S+?):(\d+):\d+: error: ", re.MULTILINE)


def flags_of(entry: dict[str, str]) -> list[str]:
    """The compiler and its flags, without the files and the precompiled header, which only that compiler can read."""
    words = iter(shlex.split(entry["command"]))
    kept = []
    for word in words:
        if word in ("-o", "-c", "-include", "-Xclang"):
            next(words)
        else:
            kept.append(word)
    return kept


class Tidy:
    def __init__(self) -> None:
        entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
        self.flags = {Path(entry["file"]).resolve(): flags_of(entry) for entry in entries}
        self.setup = [*TIDY, output_of([TIDY[0], "--version"]), digest_of(ROOT / ".clang-tidy")]
        self.setup.append(digest_of(ROOT / "python/requirements.txt"))  # for nanobind's headers

    def command_of(self, file: str) -> list[str]:
        """What the build does not compile uses the public headers alone, unless it is a test."""
        compiler = ["cc", "-std=c11"] if file.endswith(".c") else ["c++", "-std=c++20"]
        inner = [f"-I{ROOT}/src"] if file.startswith("tests/") else []
        return self.flags.get(ROOT / file, [*compiler, "-Wall", "-Wextra", f"-I{ROOT}/include", *inner])

    def key_of(self, file: str) -> str:
        return key_of_source(ROOT / file, *self.setup, *self.command_of(file))

    def run(self, path: str, like: str) -> subprocess.CompletedProcess[str]:
        command = [*TIDY, f"--config-file={ROOT}/.clang-tidy", path, "--", *self.command_of(like)[1:]]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)

    def passes_alone(self, file: str) -> bool:
        result = self.run(file, file)
        if result.returncode != 0:
            print(result.stdout or result.stderr, end="", flush=True)
        return result.returncode == 0

    def suspects(self, files: list[str]) -> list[str]:
        """Reads them as one. A fault in a header, or one that stops the compiler, leaves them all in doubt."""
        paths = [ROOT / file for file in files]
        with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
            joined.write(join_sources(paths))
            joined.flush()
            result = self.run(joined.name, files[0])
        if result.returncode == 0:
            return []
        faults = FAULT.findall(result.stdout)
        if {path for path, _ in faults} != {joined.name} or "clang-diagnostic-error" in result.stdout:
            return files
        return sorted({files[owner_of_line(paths, int(line))] for _, line in faults})

    def passing(self, files: list[str]) -> list[str]:
        """Suspects are tried alone, since they may only have been in each other's way."""
        suspects = self.suspects(files) if len(files) > 1 else files
        return [file for file in files if file not in suspects or self.passes_alone(file)]

    def all_pass(self, files: list[str]) -> bool:
        keys = {file: self.key_of(file) for file in files}
        due = [file for file in files if not has_passed("tidy", keys[file])]
        groups = group_sources(due, ROOT, lambda file: tuple(self.command_of(file)))
        with ThreadPoolExecutor(int(os.environ.get("JOBS") or os.cpu_count() or 1)) as pool:
            for group in pool.map(self.passing, groups):
                for file in group:
                    record_pass("tidy", keys[file])
        return all(has_passed("tidy", keys[file]) for file in due)


def main(paths: list[str]) -> int:
    listed = project_files(*paths)

    def files(*suffixes: str) -> list[str]:
        return [file for file in listed if file.endswith(suffixes)]

    python = [sys.executable, "-m"]
    checks = {
        "ruff check": ([*python, "ruff", "check", "--quiet"], files(".py", ".pyi")),
        "ruff format": ([*python, "ruff", "format", "--quiet", "--diff"], files(".py", ".pyi")),
        "mypy": ([*python, "mypy"], [file for file in files(".py", ".pyi") if not file.startswith("tests/")]),
        "clang-format": (["clang-format-19", "--dry-run", "--Werror"], files(".c", ".cpp", ".h")),
    }
    failed = [
        name
        for name, (command, arguments) in checks.items()
        if arguments and subprocess.run(command + arguments, cwd=ROOT, check=False).returncode != 0
    ]
    if not Tidy().all_pass(files(".c", ".cpp")):
        failed.append("clang-tidy")
    print(f"lint failed: {', '.join(failed)}" if failed else f"lint passed on {len(listed)} files")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
