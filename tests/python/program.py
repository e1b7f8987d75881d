"""Runs the built program the way a user's script does."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("BITMILL_BUILD_DIR", "build")
CACHES = [folder / "CMakeCache.txt" for folder in (BUILD, *BUILD.parents)]
SANITIZED = "-fsanitize" in next((cache.read_text() for cache in CACHES if cache.exists()), "")
# An NVIDIA driver reserves more addresses than any cap allows, so beside one only writable memory counts.
MEMORY = "-d" if Path("/dev/nvidiactl").exists() else "-v"
# Through a shell, since a `preexec_fn` would make each run copy this whole process. A sanitizer needs more of both.
CAPS = [] if SANITIZED else ["sh", "-c", f'ulimit {MEMORY} {2 * 10**9 // 1024} && ulimit -t 5 && exec "$0" "$@"']


class Program:
    path = BUILD / "bitmill"

    def run(self, *args, stdin=b"", timeout=300, capped=False, **options):
        """The finished process, with its output as bytes. If `capped`, it gets 2 GB and 5 s of processor time."""
        command = [*(CAPS if capped else []), self.path, *map(str, args)]
        return subprocess.run(command, input=stdin, capture_output=True, timeout=timeout, check=False, **options)

    def __call__(self, *args, **options):
        """The standard output of a run that must succeed."""
        result = self.run(*args, **options)
        assert result.returncode == 0, result.stderr.decode(errors="replace")
        return result.stdout.decode()

    def error(self, *args, code=1, **options):
        """The one line of a run that must fail, within the caps."""
        result = self.run(*args, capped=True, **options)
        lines = result.stderr.decode().splitlines()
        assert result.returncode == code, lines
        assert len(lines) == 1, lines
        assert lines[0].startswith("error: ")
        assert lines[0].isprintable()
        return lines[0]
