"""Usage: lint.py [PATH...]. Runs ruff, mypy, clang-format and clang-tidy on the project's files under each PATH.

clang-tidy takes seconds a file, most of them in the standard headers. So it reads several files as one, and its passes
are remembered, keyed by everything that it reads.
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from source_groups import group_sources, join_sources

ROOT = Path(__file__).resolve().parents[1]
PASSES = Path.home() / ".cache" / "bitmill" / "tidy"
TIDY = ["clang-tidy-19", "--quiet", "--extra-arg=-Wno-unknown-warning-option"]


def output_of(command: list[str], folder: Path = ROOT) -> str:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


@functools.cache
def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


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

    def command_of(self, file: str) -> list[str]:
        """What the build does not compile uses the public headers alone."""
        compiler = ["cc", "-std=c11"] if file.endswith(".c") else ["c++", "-std=c++20"]
        return self.flags.get(ROOT / file, [*compiler, "-Wall", "-Wextra", f"-I{ROOT}/include"])

    def record_of(self, file: str) -> Path | None:
        """The file whose existence says that `file` passed. None if what it includes is unknown."""
        command = [*self.command_of(file), file]
        try:
            rule = output_of([*command, "-M"])
        except subprocess.CalledProcessError:
            return None
        sources = shlex.split(rule.replace("\\\n", " "))[1:]
        inputs = [*self.setup, *command, *(digest_of(ROOT / source) for source in sources)]
        return PASSES / hashlib.sha256("\n".join(inputs).replace(str(ROOT), "").encode()).hexdigest()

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
        with ThreadPoolExecutor(int(os.environ.get("JOBS") or os.cpu_count() or 1)) as pool:
            records = dict(zip(files, pool.map(self.record_of, files), strict=True))
            due = [file for file, record in records.items() if not (record and record.exists())]
            groups = group_sources(due, ROOT, lambda file: tuple(self.command_of(file)))
            passed = [file for group in pool.map(self.passing, groups) for file in group]
        PASSES.mkdir(parents=True, exist_ok=True)
        for record in filter(None, map(records.get, passed)):
            record.touch()
        return len(passed) == len(due)


def main(paths: list[str]) -> int:
    listed = output_of(["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *paths]).splitlines()

    def files(*suffixes: str) -> list[str]:
        return [file for file in listed if file.endswith(suffixes) and (ROOT / file).exists()]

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
