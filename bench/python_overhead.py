"""Usage: python_overhead.py CALL_COST [cuda|cpu]. What a matmul from PyTorch costs the host, over the C++ API.

CALL_COST is the program of that name (`ninja -C build call_cost`), which times the same matmul in the same way.
Fails if Python adds 10 microseconds or more.
"""

import subprocess
import sys
import time
from collections.abc import Callable

import bitmill
import bitmill.torch
import torch

ROWS, COLS, BATCHES, CALLS = 32, 256, 300, 100
LIMIT = 10


def microseconds(call: Callable[[], object], x: torch.Tensor) -> float:
    means = []
    for _ in range(BATCHES):
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        means.append((time.perf_counter() - start) / CALLS * 1e6)
        bitmill.synchronize(x)
    return min(means)


def main(call_cost: str, device: str = "cuda") -> int:
    base = float(subprocess.run([call_cost, device], capture_output=True, check=True).stdout)
    bitmill.set_threads(1)
    w = bitmill.Weight("Q8_0", (ROWS, COLS), bytes(ROWS * COLS // 32 * 34), device=device)
    x, y, dense = (torch.zeros(shape, device=device) for shape in [(1, COLS), (1, ROWS), (ROWS, COLS)])
    layer = bitmill.torch.Linear(w)
    times = {
        "bitmill.matmul(x, w, out=y)": microseconds(lambda: bitmill.matmul(x, w, out=y), x),
        "bitmill.matmul(x, w)": microseconds(lambda: bitmill.matmul(x, w), x),
        "bitmill.torch.Linear": microseconds(lambda: layer(x), x),
        "torch.nn.functional.linear": microseconds(lambda: torch.nn.functional.linear(x, dense), x),
    }
    print(f"{'C++ matmul on ' + device:30}{base:6.2f} us")
    for name, taken in times.items():
        print(f"{name:30}{taken:6.2f} us {taken - base:+6.2f}")
    return int(times["bitmill.matmul(x, w)"] - base >= LIMIT)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
