"""Every kernel of the self-test's cases goes through ptxas, which alone knows what the PTX will cost."""

import hashlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from passes import has_passed, record_pass

PTXAS = shutil.which("ptxas") or shutil.which("ptxas", path="/usr/local/cuda/bin")
pytestmark = pytest.mark.skipif(PTXAS is None, reason="ptxas is not installed")

# C75xx says that wgmma was serialised or setmaxnreg ignored, and is only an info line.
COMPLAINT = re.compile(r"\b[1-9]\d* bytes (spill|stack)|\bC75\d\d\b|ptxas.*\b(warning|error|fatal)\b")


def complaints(path, target):
    command = [PTXAS, "--verbose", f"--gpu-name={target}", "--output-file", path.with_suffix(".cubin"), path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    lines = [line.strip() for line in result.stderr.splitlines() if COMPLAINT.search(line)]
    if result.returncode != 0:
        lines.append(f"exit {result.returncode}")
    return [f"{path.name}: {line}" for line in lines]


def complaints_of_many(paths, target):
    """Starting ptxas takes as long as a small kernel, so they go in as one module, and singly only if that fails."""
    parts = [path.read_text().split(".visible .entry ") for path in paths]
    module = paths[0].with_suffix(".many")
    module.write_text(parts[0][0] + "".join(f".visible .entry k{i}_{body}" for i, (_, body) in enumerate(parts)))
    together = complaints(module, target)
    return together and together + [line for path in paths for line in complaints(path, target)]


def test_kernels_assemble_cleanly(catalogue):
    target, paths = catalogue
    families = {path.name.split("-")[0] for path in paths}
    assert {"streaming_matmul", "tiled_matmul", "file_matvec", "decode_attention", "flash_attention"} <= families
    # A kernel's name holds the hash of its text, so one that this ptxas has passed under these rules need not go again.
    rules = hashlib.sha256(subprocess.check_output([PTXAS, "--version"]) + Path(__file__).read_bytes()).hexdigest()
    kind = f"ptxas/{target}-{rules[:16]}"
    due = [path for path in paths if not has_passed(kind, path.stem)]

    def assemble(batch):
        lines = complaints_of_many(batch, target)
        for path in [] if lines else batch:
            record_pass(kind, path.stem)
        return lines

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        batches = [due[first : first + 20] for first in range(0, len(due), 20)]
        found = [line for lines in pool.map(assemble, batches) for line in lines]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("pattern", "replacement", "expected"),
    [
        (r"setmaxnreg[^;]*;", "", "bytes spill"),
        (r"wgmma\.fence[^;]*;", "", "C75"),
        (r"wgmma\.fence", "wgmma.hedge", "error"),
    ],
)
def test_a_damaged_kernel_is_noticed(bitmill, tmp_path, pattern, replacement, expected):
    bitmill("kernels", "--target", "sm_90a", "-o", tmp_path, "--filter", "attention/prefill/,d128/f32/norms/")
    path = next(tmp_path.glob("flash_attention_wgmma-*.ptx"))
    path.write_text(re.sub(pattern, replacement, path.read_text()))
    found = complaints_of_many(sorted(tmp_path.glob("*.ptx")), "sm_90a")
    assert any(line.startswith(path.name) and expected in line for line in found)
