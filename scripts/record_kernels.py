"""Usage: record_kernels.py BITMILL FOLDER

Runs the self-test on an H100 or H200 in both forms at once, and for each that passes lists its kernels in
FOLDER/TARGET.txt. A kernel's name ends in the hash of its text, so kernel_status.py can tell which have changed since.
"""

import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

DEVICES = {"sm_90a": "cuda", "sm_80": "cuda:sm_80"}
# These have the 132 SMs that `bitmill kernels` assumes. Another card would have run kernels of other sizes.
CARDS = re.compile(r"\bH[12]00\b(?! PCIe)")


def kernel_names(program: str, target: str) -> list[str]:
    with tempfile.TemporaryDirectory() as kernels:
        subprocess.run([program, "kernels", "--target", target, "-o", kernels], check=True)
        return sorted(path.stem for path in Path(kernels).iterdir())


def record(program: str, target: str, folder: Path) -> bool:
    with ThreadPoolExecutor(1) as pool:
        names = pool.submit(kernel_names, program, target)
        command = [program, "selftest", "--device", DEVICES[target]]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        print(result.stdout, flush=True)
    if result.returncode != 0:
        return False
    device = result.stdout.splitlines()[0]
    if not CARDS.search(device) or "\nskipped " in result.stdout:
        print(f"error: {target} is recorded only when an H100 or H200 has run every case", file=sys.stderr)
        return False
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{target}.txt").write_text("\n".join([f"# {device}", *names.result(), ""]))
    return True


def main(program: str, folder: Path) -> int:
    with ThreadPoolExecutor(len(DEVICES)) as pool:
        passed = list(pool.map(lambda target: record(program, target, folder), DEVICES))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
