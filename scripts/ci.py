"""Usage: ci.py [--all] [STAGE...]. Runs the stages of CI, each a target of the Makefile, and names those that failed.

A heavy stage is left out if it has passed on this machine with the very same inputs. No commit is compared with
another, so a fresh clone, a long branch and a rebase need no special care, and a new machine runs everything.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch

from passes import ROOT, digest_of, has_passed, output_of, project_files, record_pass, system_versions

PROSE = ["*.md", "docs/*", "tests/hardware/*", "scripts/lint.py", ".clang-*"]
GPU = ["src/gpu/*", *(f"src/backends/{name}/*" for name in ("gpu", "cuda", "metal", "sim"))]
UPPER = ["src/api/*", "src/session/*", "src/grammar/*", "src/server/*", "src/engine/*", "src/convert/*", "apps/*"]
CLIENTS = ["python/*", "examples/*", "bench/*"]
PYTHON_TESTS = ["tests/python/test_*"]
CPP_TESTS = ["tests/*_test.cpp"]
# What each heavy stage does not read. All else counts, so a new folder does too, and so does every CMakeLists.txt.
UNREAD = {
    "packages": [*PROSE, *PYTHON_TESTS, *CPP_TESTS, "fuzz/*"],
    "metal": [*PROSE, *CLIENTS, *PYTHON_TESTS, *CPP_TESTS, "fuzz/*"],
    "sanitize": [*PROSE, "fuzz/*", "examples/*"],
    "races": [*PROSE, *CLIENTS, *GPU, "fuzz/*", "tests/ops/*_test.cpp", "tests/checker/*", "tests/metal/*"],
    "arm": [*PROSE, *CLIENTS, *GPU, *UPPER, "src/io/*", "src/text/*", "src/models/*", "fuzz/*", "tests/python/*"],
    "fuzz": [*PROSE, *CLIENTS, *GPU, *CPP_TESTS, "src/backends/*", "src/session/*", "src/api/*"],
}
# The two lanes fill each other's idle cores. The stages that use build/ share one.
FIRST = "test"
LANES = [["lint", "packages", "metal"], ["sanitize", "races", "fuzz", "arm"]]


def inputs_of(stage: str, files: list[str]) -> list[str]:
    return [
        file
        for file in files
        if file.endswith("CMakeLists.txt") or not any(fnmatch(file, pattern) for pattern in UNREAD[stage])
    ]


def key_of(stage: str) -> str:
    files = inputs_of(stage, project_files())
    facts = [stage, system_versions(), str((ROOT.parent / "shared").exists())]
    facts += [f"{file} {os.access(ROOT / file, os.X_OK)} {digest_of(ROOT / file)}" for file in files]
    if stage == "packages":  # which also installs the last commit
        facts.append(output_of(["git", "diff", "HEAD", "--", *files]))
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()


def run_stage(stage: str, always: bool) -> bool:
    key = key_of(stage) if stage in UNREAD else None
    if key and not always and has_passed("stages", key):
        print(f"== make {stage} has passed here with these inputs", flush=True)
        return True
    start = time.monotonic()
    print(f"== make {stage}", flush=True)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        output = None if stage == FIRST else log  # so that two lanes do not mix their lines
        passed = subprocess.run(["make", stage], cwd=ROOT, stdout=output, stderr=output, check=False).returncode == 0
        log.seek(0)
        verdict = "passed" if passed else "FAILED"
        print(f"{log.read()}== make {stage} {verdict} in {time.monotonic() - start:.0f} s", flush=True)
    if passed and key and key == key_of(stage):  # not if a file changed meanwhile
        record_pass("stages", key)
    return passed


def main() -> int:
    stages = [FIRST, *LANES[0], *LANES[1]]
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("stages", nargs="*", default=stages)
    parser.add_argument("--all", action="store_true", help="also run what has passed before")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(stages):
        parser.error(f"there is no stage {unknown.pop()}; these are: {', '.join(stages)}")

    def failures_of(lane: list[str]) -> list[str]:
        return [stage for stage in lane if stage in options.stages and not run_stage(stage, options.all)]

    failed = failures_of([FIRST])
    with ThreadPoolExecutor(len(LANES)) as pool:
        failed += [stage for failures in pool.map(failures_of, LANES) for stage in failures]
    if failed:
        print(f"failed: {' '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
