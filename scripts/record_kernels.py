"""Usage: record_kernels.py BITMILL FOLDER

Runs the self-test on an H100 in both forms, and for each that passes lists its kernels in FOLDER/TARGET.txt. A kernel's
name ends in the hash of its text, so the tests can tell which ones have changed since.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

DEVICES = {"sm_90a": "cuda", "sm_80": "cuda:sm_80"}


def record(program: str, target: str, folder: Path) -> bool:
    command = [program, "selftest", "--device", DEVICES[target]]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    print(result.stdout)
    if result.returncode != 0:
        return False
    device = result.stdout.splitlines()[0]
    # Another card would have run kernels of other sizes.
    if "H100" not in device or "\nskipped " in result.stdout:
        print(f"error: {target} is recorded only when an H100 has run every case", file=sys.stderr)
        return False
    with tempfile.TemporaryDirectory() as kernels:
        subprocess.run([program, "kernels", "--target", target, "-o", kernels], check=True)
        names = sorted(path.stem for path in Path(kernels).iterdir())
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{target}.txt").write_text("\n".join([f"# {device}", *names, ""]))
    return True


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    passed = [record(sys.argv[1], target, Path(sys.argv[2])) for target in DEVICES]
    sys.exit(0 if all(passed) else 1)
