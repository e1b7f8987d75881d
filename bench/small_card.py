#!/usr/bin/env python3
"""Time a model within a budget of the card's memory, beside llama.cpp, and watch that memory with nvidia-smi.

    small_card.py build/bitmill MODEL.gguf --gpu-memory 10G --peer "llama-bench -fa 1 -ncmoe 24"

Nothing else may use the card meanwhile. Each peer is a llama-bench command; give it the fewest layers on the CPU with
which it stays in the budget.
"""

import argparse
import json
import shlex
import subprocess

QUERY = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


def watched(command: list[str]) -> tuple[str, int]:
    """The command's output, and the most MiB that it added to the card."""
    before = int(subprocess.check_output(QUERY))
    with subprocess.Popen([*QUERY, "--loop-ms=50"], stdout=subprocess.PIPE, text=True) as monitor:
        try:
            output = subprocess.check_output(command, text=True)
        finally:
            monitor.terminate()
        return output, max(map(int, monitor.communicate()[0].split())) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bitmill")
    parser.add_argument("model")
    parser.add_argument("--gpu-memory", required=True)
    parser.add_argument("--options", default="", help="more of bitmill's, such as '--temp 1'")
    parser.add_argument("--peer", action="append", default=[])
    parser.add_argument("-p", default="4096")
    parser.add_argument("-n", default="128")
    parser.add_argument("-r", default="3")
    args = parser.parse_args()
    sizes = ["-p", args.p, "-n", args.n, "-r", args.r]
    own = [args.bitmill, "bench", args.model, "--json", "--gpu-memory", args.gpu_memory, *shlex.split(args.options)]
    output, peak = watched(own + sizes)
    for row in json.loads(output):
        hits = row.get("expert_hit_rate", 1)
        print(f"bitmill {row['test']}: {row['tok_per_s']:.1f} tokens/s, {hits:.0%} hit, {peak} MiB")
    for peer in args.peer:
        output, peak = watched([*shlex.split(peer), "-m", args.model, "-o", "json", *sizes])
        for row in json.loads(output):
            print(
                f"{peer} {'decode' if row['n_gen'] else 'prefill'}: {max(row['samples_ts']):.1f} tokens/s, {peak} MiB"
            )


if __name__ == "__main__":
    main()
