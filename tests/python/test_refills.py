"""A warp that refills its own ring has used every word that it loaded, or the bulk copy could overtake the load.

The order is ptxas's to choose and the checker cannot see it, so this reads the machine code.
"""

import hashlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from passes import has_passed, record_pass
from test_assembly import PTXAS

NVDISASM = shutil.which("nvdisasm") or shutil.which("nvdisasm", path="/usr/local/cuda/bin")
pytestmark = pytest.mark.skipif(None in (PTXAS, NVDISASM), reason="ptxas or nvdisasm is not installed")

INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(?:@!?U?P\d+ )?\s*([\w.]+)(.*);")
REFILL = """.version 8.0
.target sm_90a
.address_size 64
.visible .entry refill(.param .u64 address) {{
  .shared .align 16 .b8 ring[32];
  .reg .b32 word;
  .reg .b64 at;
  ld.param.u64 at, [address];
  ld.volatile.shared.b32 word, [ring];
  {}
  bar.warp.sync -1;
  cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [ring], [at], 16, [ring + 16];
  st.volatile.global.b32 [at + 16], word;
}}"""


def loads_in_flight(path):
    """At any bulk copy. Shared loads land in order. One of sums that the warp stores back is not from its ring."""
    cubin = path.with_suffix(".refill")
    subprocess.run([PTXAS, "--gpu-name=sm_90a", "--output-file", cubin, path], check=True)
    code = INSTRUCTION.findall(subprocess.check_output([NVDISASM, "-c", cubin], text=True).replace(".reuse", ""))
    assert any(name.startswith("UBLKCP") for name, _ in code)
    sums = [operands[: operands.index("]") + 1].strip() for name, operands in code if name == "STS.128"]
    pending, overtaken = [], []
    for name, operands in code:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        read = set(registers if name.startswith("ST") else registers[1:])
        if "MMA" in name:
            read = {first + i for first in read for i in range(4)}
        landed = max((i + 1 for i, (loaded, _) in enumerate(pending) if loaded & read), default=0)
        pending = [] if name.startswith(("BAR", "SYNCS.PHASECHK")) else pending[landed:]
        if name.startswith("LDS") and registers and not any(address in operands for address in sums):
            count = 4 if ".128" in name else 2 if ".64" in name else 1
            pending.append(({registers[0] + i for i in range(count)}, f"{path.name}: {name}{operands}"))
        if name.startswith("UBLKCP"):
            overtaken += [line for _, line in pending]
    return overtaken


@pytest.mark.parametrize("catalogue", ["sm_90a"], indirect=True)
def test_no_copy_can_overtake_a_load(catalogue):
    paths = [path for path in catalogue[1] if path.name.startswith(("batch_matmul", "streaming_matmul"))]
    assert len(paths) > 100
    rules = hashlib.sha256(subprocess.check_output([PTXAS, "--version"]) + Path(__file__).read_bytes()).hexdigest()
    kind = f"refills/{rules[:16]}"

    def check(path):
        lines = loads_in_flight(path)
        if not lines:
            record_pass(kind, path.stem)
        return lines

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        due = [path for path in paths if not has_passed(kind, path.stem)]
        found = [line for lines in pool.map(check, due) for line in lines]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(("use", "expected"), [("", 1), ("st.volatile.shared.b32 [ring + 24], word;", 0)])
def test_an_unused_load_is_noticed(tmp_path, use, expected):
    (tmp_path / "refill.ptx").write_text(REFILL.format(use))
    assert len(loads_in_flight(tmp_path / "refill.ptx")) == expected
