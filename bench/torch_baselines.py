"""Times PyTorch on the shapes of ops_bench, by the same method and in the same columns.

Needs a CUDA build of PyTorch. Each figure is the median wall-clock time of a CUDA graph that goes through enough
copies of the operands to flush the L2 cache.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable

import torch

LAYER = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # N and K of an 8B Llama's matmuls
COLD_BYTES = 200e6
SAMPLE_SECONDS = 0.01
SAMPLES = 7
INT4_GROUP = 64

Launch = Callable[[], object]
Multiply = Callable[[torch.Tensor], torch.Tensor]


def copies_for(size: float) -> int:
    return math.ceil(COLD_BYTES / size)


def seconds_per_launch(launches: list[Launch], rounds: int) -> float:
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # Libraries choose kernels and allocate on first use, which a capture forbids.
        launches[0]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for launch in launches * rounds:
            launch()

    def timed(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / runs

    timed(1)
    runs = math.ceil(SAMPLE_SECONDS / timed(1))
    return statistics.median(timed(runs) for _ in range(SAMPLES)) / (len(launches) * rounds)


def report(name: str, launches: list[Launch], size: float, flops: float = 0) -> None:
    rounds = 1 if flops > 1e11 else math.ceil(16 / len(launches))
    seconds = seconds_per_launch(launches, rounds)
    rates = f"{size / seconds * 1e-9:8.1f} GB/s {flops / seconds * 1e-12:8.3f} TFLOP/s"
    print(f"{name:<60} {seconds * 1e6:10.2f} us {rates}", flush=True)


def dense(n: int, k: int, dtype: torch.dtype) -> Multiply:
    weight = torch.randn(n, k, device="cuda", dtype=dtype) / math.sqrt(k)
    return lambda x: torch.nn.functional.linear(x, weight)


def int4(n: int, k: int, dtype: torch.dtype) -> Multiply:
    codes = torch.randint(256, (n, k // 2), device="cuda", dtype=torch.uint8)
    packed = torch.ops.aten._convert_weight_to_int4pack(codes, 8)
    scales_and_zeros = torch.randn(k // INT4_GROUP, n, 2, device="cuda", dtype=dtype) / math.sqrt(k)
    return lambda x: torch.ops.aten._weight_int4pack_mm(x, packed, INT4_GROUP, scales_and_zeros)


KERNELS = {  # maker, type of the activations, bytes a weight
    "int4": (int4, torch.bfloat16, 0.5 + 4 / INT4_GROUP),
    "bf16": (dense, torch.bfloat16, 2.0),
    "f32": (dense, torch.float32, 4.0),
}


def time_matmuls(name: str, kernel: str, rows: int, shapes: list[tuple[int, int]]) -> None:
    make, dtype, weight_bytes = KERNELS[kernel]
    weights = sum(n * k for n, k in shapes)
    inputs = [torch.randn(rows, k, device="cuda", dtype=dtype) for _, k in shapes]

    def one_copy() -> Launch:
        multiplies = [make(n, k, dtype) for n, k in shapes]
        return lambda: [multiply(x) for multiply, x in zip(multiplies, inputs, strict=True)]

    size = weights * weight_bytes + sum(rows * (n + k) for n, k in shapes) * dtype.itemsize
    report(name, [one_copy() for _ in range(copies_for(weights * weight_bytes))], size, 2 * rows * weights)


def time_memory(megabytes: int) -> None:
    size = megabytes * 2**20
    source = torch.randn(size // 4, device="cuda")
    target = torch.empty_like(source)
    report(f"read {megabytes} MiB (sum)", [source.sum], size)
    report(f"copy {megabytes} MiB", [lambda: target.copy_(source)], 2 * size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 4096])
    parser.add_argument("--kernels", nargs="+", choices=list(KERNELS), default=list(KERNELS))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("error: this PyTorch sees no CUDA device")
    torch.set_float32_matmul_precision("highest")  # no TF32
    print(f"# PyTorch {torch.__version__}: {torch.cuda.get_device_name()}")
    for megabytes in (256, 2048):
        time_memory(megabytes)
    for kernel in args.kernels:
        time_matmuls(f"matmul {kernel} 1 28672 4096", kernel, 1, [(28672, 4096)])
        for rows in args.rows:
            time_matmuls(f"layer {kernel} {rows}", kernel, rows, LAYER)


if __name__ == "__main__":
    main()
