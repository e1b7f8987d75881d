"""Remembers what has passed on this machine, by a hash of everything that the check reads."""

import functools
import hashlib
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def output_of(command: list[str]) -> str:
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace", check=True).stdout


def project_files(*paths: str) -> list[str]:
    listed = output_of(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *paths])
    return sorted(file for file in listed.split("\0") if (ROOT / file).is_file())


def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def system_versions() -> str:
    """Stands for the compilers, and for every header and library that is not the project's."""
    return output_of([str(ROOT / "scripts/setup.sh"), "--versions"])


@functools.cache
def includes_of(path: Path) -> tuple[str, list[Path]]:
    """A file's digest, and each of the project's files that one of its includes could mean."""
    folders = [path.parent, ROOT, ROOT / "src", ROOT / "include", ROOT / "tests"]
    candidates = (folder / name for name in INCLUDE.findall(path.read_text()) for folder in folders)
    return digest_of(path), [candidate.resolve() for candidate in candidates if candidate.is_file()]


def key_of_source(source: Path, *facts: str) -> str:
    """Reading includes by pattern errs only towards too many, and costs nothing beside a run of the preprocessor."""
    seen, due = set(), [source]
    while due:
        if (path := due.pop()) not in seen:
            seen.add(path)
            due += includes_of(path)[1]
    lines = [system_versions(), *facts, *(f"{path} {includes_of(path)[0]}" for path in sorted(seen))]
    return hashlib.sha256("\n".join(lines).replace(str(ROOT), "").encode()).hexdigest()


def record_of(kind: str, key: str) -> Path:
    return Path.home() / ".cache" / "bitmill" / "passes" / kind / key


def has_passed(kind: str, key: str) -> bool:
    return record_of(kind, key).exists()


def record_pass(kind: str, key: str) -> None:
    record_of(kind, key).parent.mkdir(parents=True, exist_ok=True)
    record_of(kind, key).touch()
