"""Usage: lint.py [PATH...]. Runs ruff, mypy, clang-format and clang-tidy on the project's files under each PATH.

clang-tidy takes seconds a file, so its passes are remembered, keyed by everything that it reads.
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSES = Path.home() / ".cache" / "bitmill" / "tidy"
TIDY = ["clang-tidy-19", "-p", "build", "--quiet", "--extra-arg=-Wno-unknown-warning-option"]


def output_of(command: list[str], folder: Path = ROOT) -> str:
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout


@functools.cache
def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Tidy:
    def __init__(self) -> None:
        entries = json.loads((ROOT / "build" / "compile_commands.json").read_text())
        self.entries: dict[Path, dict[str, str]] = {Path(entry["file"]).resolve(): entry for entry in entries}
        self.setup = [*TIDY, output_of([TIDY[0], "--version"]), digest_of(ROOT / ".clang-tidy")]

    def record_of(self, file: str) -> Path | None:
        """The file whose existence says that `file` passed. None if what it includes is unknown."""
        entry = self.entries.get(ROOT / file)
        if entry is None:
            return None
        folder, command = Path(entry["directory"]), shlex.split(entry["command"])
        output = command.index("-o")
        try:
            rule = output_of([*command[:output], *command[output + 2 :], "-M"], folder)
        except subprocess.CalledProcessError:
            return None
        sources = shlex.split(rule.replace("\\\n", " "))[1:]
        inputs = [*self.setup, *command, *(digest_of(folder / source) for source in sources)]
        return PASSES / hashlib.sha256("\n".join(inputs).replace(str(ROOT), "").encode()).hexdigest()

    def passes(self, file: str) -> bool:
        record = self.record_of(file)
        if record and record.exists():
            return True
        result = subprocess.run([*TIDY, file], cwd=ROOT, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout or result.stderr, end="", flush=True)
        elif record:
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
        return result.returncode == 0


def main(paths: list[str]) -> int:
    listed = output_of(["git", "ls-files", "--cached", "--others", "--exclude-standard", "--", *paths]).splitlines()

    def files(*suffixes: str) -> list[str]:
        return [file for file in listed if file.endswith(suffixes) and (ROOT / file).exists()]

    python = [sys.executable, "-m"]
    checks = {
        "ruff check": ([*python, "ruff", "check", "--quiet"], files(".py")),
        "ruff format": ([*python, "ruff", "format", "--quiet", "--diff"], files(".py")),
        "mypy": ([*python, "mypy"], [file for file in files(".py") if not file.startswith("tests/")]),
        "clang-format": (["clang-format-19", "--dry-run", "--Werror"], files(".c", ".cpp", ".h")),
    }
    failed = [
        name
        for name, (command, arguments) in checks.items()
        if arguments and subprocess.run(command + arguments, cwd=ROOT, check=False).returncode != 0
    ]
    sources = files(".c", ".cpp")
    with ThreadPoolExecutor(int(os.environ.get("JOBS") or os.cpu_count() or 1)) as pool:
        if not all(list(pool.map(Tidy().passes, sources))):
            failed.append("clang-tidy")
    print(f"lint failed: {', '.join(failed)}" if failed else f"lint passed on {len(listed)} files")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
