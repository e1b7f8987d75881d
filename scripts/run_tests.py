"""Usage: run_tests.py BUILD_DIR [PYTEST_ARG...]. Runs CTest beside pytest, and ends with one line of totals."""

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
ROUTINE = re.compile(r" *(Start +\d+: |\d+/\d+ Test +#.* Passed )")  # of CTest's lines


def verdict(case: ElementTree.Element) -> str:
    if case.find("failure") is not None or case.find("error") is not None:
        return "failed"
    skipped = case.find("skipped")
    if skipped is None:
        return "skipped" if case.get("status") == "disabled" else "passed"
    # CTest also reports a test that could not be started as skipped.
    return "failed" if case.get("status") == "notrun" and "SKIP" not in skipped.get("message", "") else "skipped"


def run_suite(command: list[str], report: Path, environment: dict[str, str], log: IO[str]) -> Counter[str]:
    report.unlink(missing_ok=True)
    status = subprocess.run(command, cwd=ROOT, env=environment, stdout=log, check=False).returncode
    counts = Counter(map(verdict, ElementTree.parse(report).iter("testcase"))) if report.exists() else Counter()
    if status != 0 and counts["failed"] == 0:
        counts["failed"] = 1  # the runner itself failed
    return counts


def main(build: Path, pytest_args: list[str]) -> int:
    # With one order of sets, pytest's workers collect the same tests.
    environment = {**os.environ, "BITMILL_BUILD_DIR": str(build), "PYTHONHASHSEED": "0"}
    jobs = str(min(os.cpu_count() or 1, 8))
    ctest_report, pytest_report = build / "ctest.xml", build / "pytest.xml"
    ctest = ["ctest", "--test-dir", str(build), "--parallel", jobs, "--timeout", "1800"]
    ctest += ["--output-on-failure", "--no-tests=error", "--output-junit", str(ctest_report)]
    pytest = [sys.executable, "-m", "pytest", "-q", "-n", jobs, "--dist", "loadfile", "--durations", "10"]
    pytest += [f"--junitxml={pytest_report}", *pytest_args]
    with tempfile.TemporaryFile("w+", errors="replace") as ctest_log, ThreadPoolExecutor(1) as pool:
        beside = pool.submit(run_suite, ctest, ctest_report, environment, ctest_log)
        counts = run_suite(pytest, pytest_report, environment, sys.stdout) + beside.result()
        ctest_log.seek(0)
        sys.stdout.writelines(line for line in ctest_log if not ROUTINE.match(line))
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
