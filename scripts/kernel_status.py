"""Usage: kernel_status.py BITMILL [--require]

Counts the self-test's kernels that have passed on a GPU in their present form, and writes that into docs/checker.md.
With --require it writes nothing, and fails unless all have.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from record_kernels import DEVICES, kernel_names

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/checker.md"
TABLE = re.compile(r"(?<=<!-- written by scripts/kernel_status.py -->\n).*?(?=<!-- end -->)", re.DOTALL)


def record_of(target: str) -> list[str]:
    """The device, and then the kernels."""
    return (ROOT / "tests/hardware" / f"{target}.txt").read_text().splitlines()


def stale(target: str, names: Sequence[str]) -> list[str]:
    return sorted(set(names) - set(record_of(target)))


def row_of(target: str, names: Sequence[str]) -> str:
    card = record_of(target)[0].split(": ")[1].split(",")[0]
    return f"| `{target}` | {len(names):,} | {len(names) - len(stale(target, names)):,} | {card} |\n"


def require_fresh(kernels: Mapping[str, Sequence[str]]) -> None:
    if changed := [f"{target}/{name}" for target, names in kernels.items() for name in stale(target, names)]:
        sys.exit(
            f"error: {len(changed)} kernels have not passed on a GPU in this form, such as {changed[0]}; "
            "on an H100 or H200, run python3 scripts/record_kernels.py build/bitmill tests/hardware"
        )


def main(program: str, require: bool) -> None:
    kernels = {target: kernel_names(program, target) for target in DEVICES}
    if require:
        require_fresh(kernels)
        return
    table = "| Form | Kernels | Passed as they are now | On |\n|---|---:|---:|---|\n"
    table += "".join(row_of(target, names) for target, names in kernels.items())
    PAGE.write_text(TABLE.sub(table, PAGE.read_text()))
    print(table, end="")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["--require"]):
        sys.exit(__doc__)
    main(sys.argv[1], len(sys.argv) == 3)
