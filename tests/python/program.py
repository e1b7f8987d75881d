"""Runs the built program the way a user's script does."""

import os
import resource
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("BITMILL_BUILD_DIR", "build")


class Program:
    path = BUILD / "bitmill"

    def run(self, *args, stdin=b"", timeout=300, **options):
        """The finished process, with its output as bytes."""
        command = [self.path, *map(str, args)]
        return subprocess.run(command, input=stdin, capture_output=True, timeout=timeout, check=False, **options)

    def __call__(self, *args, **options):
        """The standard output of a run that must succeed."""
        result = self.run(*args, **options)
        assert result.returncode == 0, result.stderr.decode(errors="replace")
        return result.stdout.decode()

    def error(self, *args, code=1, **options):
        """The one line of a run that must fail."""
        result = self.run(*args, **options)
        lines = result.stderr.decode().splitlines()
        assert result.returncode == code, lines
        assert len(lines) == 1, lines
        assert lines[0].startswith("error: ")
        assert lines[0].isprintable()
        return lines[0]


def within_caps():
    """For `preexec_fn`: 2 GB and 5 s of CPU time. A sanitizer needs more of both."""
    if "-fsanitize" not in (BUILD / "CMakeCache.txt").read_text():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
