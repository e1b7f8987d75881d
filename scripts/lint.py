"""Usage: lint.py [PATH...]. Runs ruff, mypy, clang-format and clang-tidy on the project's files under each PATH.

clang-tidy takes seconds a file, most of them in the standard headers. So it reads several files as one, and its passes
are remembered, keyed by everything that it reads.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from passes import ROOT, digest_of, has_passed, key_of_source, output_of, project_files, record_pass
from source_groups import group_sources, join_sources

TIDY = ["clang-tidy-19", "--quiet", "--extra-arg=-Wno-unknown-warning-option"]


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

    def pass_together(self, files: list[str]) -> bool:
        with tempfile.NamedTemporaryFile("w", suffix=".cpp") as joined:
            joined.write(join_sources([ROOT / file for file in files]))
            joined.flush()
            return self.run(joined.name, files[0]).returncode == 0

    def passing(self, files: list[str]) -> list[str]:
        """Files that fail together are tried alone, since they may only have been in each other's way."""
        if len(files) > 1 and self.pass_together(files):
            return files
        return [file for file in files if self.passes_alone(file)]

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
