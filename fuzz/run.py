"""Usage: run.py BUILD_DIR [-s SECONDS] [-j JOBS] [TARGET...]. Writes seeds and dictionaries, and runs the fuzzers.

Without -s, each gets a fixed count of runs from its seeds alone. With it, each goes on from what earlier runs kept in
BUILD_DIR/corpus. An input that fails is saved under BUILD_DIR/findings; `BUILD_DIR/fuzz/fuzz_TARGET FILE` repeats it.
"""

import argparse
import contextlib
import hashlib
import io
import logging
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seeds import TARGETS

# The peak of resident memory starts from this script's, with PyTorch in it.
LIMITS = ["-timeout=10", "-rss_limit_mb=3000", "-malloc_limit_mb=256", "-print_funcs=0"]
# A small quarantine still catches a use after free within one run, and spares the page faults of a large one.
SANITIZERS = {
    "ASAN_OPTIONS": "quarantine_size_mb=16:malloc_context_size=2:allow_addr2line=1",
    "UBSAN_OPTIONS": "print_stacktrace=1:allow_addr2line=1",
}


def prepare(build: Path, name: str) -> None:
    folder = build / "seeds" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for seed in TARGETS[name].seeds():
        (folder / hashlib.sha256(seed).hexdigest()[:16]).write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()[:60]) for word in sorted(set(TARGETS[name].words())))
    folder.with_suffix(".dict").write_text("".join(f'"{word}"\n' for word in escaped))


def fuzz(build: Path, name: str, seconds: int | None) -> tuple[bool, str]:
    """Whether it passed, and what to print."""
    seeds, log = build / "seeds" / name, build / f"{name}.log"
    corpus = build / ("corpus" if seconds else "short") / name
    if not seconds:
        shutil.rmtree(corpus, ignore_errors=True)
    for folder in (corpus, build / "findings"):
        folder.mkdir(parents=True, exist_ok=True)
    length = [f"-max_total_time={seconds}"] if seconds else ["-seed=1", f"-runs={TARGETS[name].short_runs}"]
    command = [f"{build}/fuzz/fuzz_{name}", str(corpus), str(seeds), f"-dict={seeds}.dict", *length, *LIMITS]
    command += [f"-max_len={TARGETS[name].longest}", f"-artifact_prefix={build}/findings/{name}-", "-reload=0"]
    memory_disk = {"TMPDIR": "/dev/shm"} if os.access("/dev/shm", os.W_OK) else {}
    with log.open("w") as output:
        process = subprocess.Popen(command, stderr=output, env=SANITIZERS | memory_disk | dict(os.environ))
        _, status, usage = os.wait4(process.pid, 0)
    text = log.read_text(errors="replace")
    progress = list(re.finditer(r"^#(\d+)\t\w+ +cov: (\d+).*", text, re.MULTILINE))
    runs, edges = progress[-1].groups() if progress else (0, 0)
    figures = f"{runs} runs, {edges} edges, {usage.ru_utime + usage.ru_stime:.0f} s of CPU"
    if status == 0 and progress:
        return True, f"{name}: passed, {figures}"
    return False, f"{text[progress[-1].end() if progress else 0 :]}\n{name}: FAILED, {figures}"


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    parser.add_argument("-s", "--seconds", type=int)
    parser.add_argument("-j", "--jobs", type=int, default=os.cpu_count())
    options = parser.parse_intermixed_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()}; these are: {', '.join(TARGETS)}")
    logging.disable(logging.WARNING)
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = []
        for name in options.targets:
            with contextlib.redirect_stdout(io.StringIO()):  # the converters that make seeds are talkative
                prepare(options.build, name)
            runs.append(pool.submit(fuzz, options.build, name, options.seconds))
        for run in runs:
            print(run.result()[1], flush=True)
    return 0 if all(run.result()[0] for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main())
