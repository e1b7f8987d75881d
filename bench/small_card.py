#!/usr/bin/env python3
"""Time mixtures that are larger than the card, beside llama.cpp, and watch the card's memory with nvidia-smi.

    small_card.py build/bitmill --llama llama-batched-bench --folder /scratch

It makes qwen3-30b-a3b with even routers for 10 GiB, skews those until about 80% hit, and then makes a mixture of over
60 GB for 24 GiB. Each result is printed as it comes, with its target; the exit status is 1 unless all are met. What
would pass `--seconds` is left out, and counts as missed. The folder needs 61 GB and the host 70 GB, and nothing else
may use the card. `--tiny` tries the script itself, on the CPU.
"""

import argparse
import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from synth_gguf import ALIGNMENT, byte_size, router_gains, typed_tensors, write
from synth_shapes import SHAPES, Shape

QUERY = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
SMALL_MIB, LARGE_MIB = 10 << 10, 24 << 10
PEER_OVERHEAD_MIB = 900  # a first guess at llama.cpp's context and buffers
SKEW = 1.9  # with which 52 slots of 128 hold 80% of the choices


def sizes_of(shape: Shape, mix: str) -> dict[str, int]:
    """The bytes of each tensor in the file, in their order there."""
    return {t.name: -(-byte_size(t.dims, kind) // ALIGNMENT) * ALIGNMENT for t, kind in typed_tensors(shape, mix)}


def skew_routers(path: Path, shape: Shape, mix: str) -> None:
    """In place, which is much quicker than a new file."""
    sizes = sizes_of(shape, mix)
    offset = path.stat().st_size - sum(sizes.values())
    for name, size in sizes.items():
        if name.endswith("ffn_gate_inp.weight"):
            router = np.memmap(path, np.float32, "r+", offset, (shape.experts * shape.hidden,))
            router *= router_gains(shape, SKEW)
            router.flush()
        offset += size


class Trial:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.model = args, folder / "model.gguf"
        self.deadline = time.monotonic() + args.seconds
        self.prompt, self.tokens = (16, 4) if args.tiny else (4096, 128)
        self.shape = self.cut(SHAPES["qwen3-30b-a3b"])
        self.even_decode = float("nan")
        self.missed = False

    def cut(self, shape: Shape) -> Shape:
        return replace(shape, layers=2, experts=16, vocab=512) if self.args.tiny else shape

    def report(self, what: str, value: float, least: float = 0, most: float = float("inf")) -> None:
        met = least <= value <= most
        target = f"at least {least:g}" if least else f"at most {most:g}" if most < float("inf") else ""
        verdict = f"  ({target}: {'met' if met else 'MISSED'})" if target else ""
        print(f"{what}: {value:.1f}{verdict}", flush=True)
        self.missed |= not met

    def watched(self, *words: object) -> tuple[str, float]:
        """The command's output, and the most MiB that it added to the card, which is NaN without one."""
        command, timeout = [str(word) for word in words], self.deadline - time.monotonic()
        if self.args.tiny:
            return subprocess.check_output(command, timeout=timeout, text=True), float("nan")
        before = int(subprocess.check_output(QUERY))
        with subprocess.Popen([*QUERY, "--loop-ms=100"], stdout=subprocess.PIPE, text=True) as monitor:
            try:
                output = subprocess.check_output(command, timeout=timeout, text=True)
            finally:
                monitor.terminate()
            return output, max(map(int, monitor.communicate()[0].split())) - before

    def bitmill(self, label: str, budget: int, **targets: float) -> float:
        """Times the tests that `targets` names, and gives the last one's speed. Sampling varies the tokens."""
        options = ["--device", "cpu" if self.args.tiny else "cuda", "--gpu-memory", f"{budget}M", "--temp", 1]
        sizes = ["-p", self.prompt if "prefill" in targets else 0, "-n", self.tokens, "-r", 3]
        output, peak = self.watched(self.args.bitmill, "bench", self.model, "--json", *options, *sizes)
        rows = json.loads(output)
        for row in rows:
            hits = f", {row['expert_hit_rate']:.0%} hit" if "expert_hit_rate" in row else ""
            self.report(f"{label}, {row['test']}{hits}, tokens/s", row["tok_per_s"], targets[row["test"]])
        self.report(f"{label}, MiB of the card", peak, most=budget)
        return float(rows[-1]["tok_per_s"])

    def even(self) -> None:
        write(str(self.model), self.shape, "Q4_K_M", seed=0, skew=0)
        self.even_decode = self.bitmill("even routers", SMALL_MIB, prefill=12000, decode=80)

    def llama(self, options: str) -> tuple[float, float]:
        """Its speed, and the MiB by which it passes the budget. The first of its two runs fills any cache."""
        common = ["-fa", "on", "-ngl", 999, "-c", 512, "-npp", 16, "-ntg", self.tokens, "-npl", "1,1"]
        program = [self.args.llama, "--output-format", "jsonl", "-t", len(os.sched_getaffinity(0))]
        output, peak = self.watched(*program, "-m", self.model, *common, *shlex.split(options))
        speed = max(json.loads(line)["speed_tg"] for line in output.splitlines() if line.startswith("{"))
        self.report(f"llama.cpp {options}, {peak:.0f} MiB, decode, tokens/s", speed)
        return speed, float(np.nan_to_num(peak - SMALL_MIB))

    def peer(self) -> None:
        """With some layers' experts on the CPU, and with its cache. A setting that passes the budget is cut to fit."""
        sizes = sizes_of(self.shape, "Q4_K_M")
        experts_mib = sum(size for name, size in sizes.items() if "_exps" in name) / 2**20
        room_mib = min(experts_mib, SMALL_MIB - PEER_OVERHEAD_MIB - (sum(sizes.values()) / 2**20 - experts_mib))
        shares = [] if self.args.tiny else self.args.cpu_share  # its cache needs a GPU
        cache = "-cmoe --load-mode none --moe-cache-mib {mib} --moe-cache-cpu-share "
        speeds = []
        for setting in ["-ncmoe {layers}", *(f"{cache}{share}" for share in shares), *self.args.peer]:
            for cut_mib in (0, 256, 512, 1024):
                mib = int(room_mib - cut_mib)
                layers = math.ceil(self.shape.layers * (1 - mib / experts_mib))
                speed, excess = self.llama(setting.format(layers=layers, mib=mib))
                if excess <= 0:
                    break
            speeds.append(speed if excess <= 0 else math.nan)
        self.report("decode over llama.cpp's best", self.even_decode / float(np.max(speeds)), least=2)

    def skewed(self) -> None:
        skew_routers(self.model, self.shape, "Q4_K_M")
        self.bitmill("skewed routers", SMALL_MIB, decode=180)

    def large(self) -> None:
        shape = self.cut(replace(SHAPES["qwen3-next-80b-a3b"], layers=45))
        write(str(self.model), shape, "Q6_K", seed=0, skew=0)
        self.report("large mixture, GB", self.model.stat().st_size / 1e9, least=60)
        self.bitmill("large mixture", LARGE_MIB, decode=0)

    def run(self, part: Callable[[], None], least_seconds: float) -> None:
        """`least_seconds` covers the making of its file, which cannot be cut short."""
        try:
            if time.monotonic() + least_seconds > self.deadline:
                raise TimeoutError("no time is left")
            part()
        except (OSError, subprocess.SubprocessError) as error:
            print(f"{part.__name__}: NOT MEASURED: {error}", flush=True)
            self.missed = True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bitmill")
    parser.add_argument("--llama", default="llama-batched-bench", help="since llama-bench has no cache of experts")
    parser.add_argument("--cpu-share", type=float, nargs="*", default=[0, 0.4, 0.7], help="of llama.cpp's misses")
    parser.add_argument("--peer", action="append", default=[], help="another setting: --peer='-ncmoe {layers} -t 8'")
    parser.add_argument("--folder", help="where the models are made, one at a time")
    parser.add_argument("--seconds", type=float, default=350)
    parser.add_argument("--no-large", action="store_true", help="leave out the mixture of 60 GB")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        trial = Trial(args, Path(folder))
        for part, least_seconds in ((trial.even, 0), (trial.peer, 0), (trial.skewed, 0), (trial.large, 90)):
            if part != trial.large or not args.no_large:
                trial.run(part, least_seconds)
    return int(trial.missed)


if __name__ == "__main__":
    sys.exit(main())
