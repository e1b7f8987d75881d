"""Measures bitmill beside builds of llama-bench on the CPU, and prints Markdown rows of tokens/s.

    compare_cpu.py MODEL... -t 2 --peer llama.cpp=A/llama-bench --peer "ik=B/llama-bench -fa 1 -rtr 1"

The programs take turns, so that all meet the same noise, and each keeps its best sample. Commands that share a name
count as one peer. The ratio is to the fastest peer.
"""

import argparse
import json
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

Rates = dict[str, float]  # by "prefill" and "decode"


def json_of(command: list[object]) -> list[dict[str, object]]:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"error: {' '.join(words)} failed:\n{result.stderr[-1000:]}")
    rows: list[dict[str, object]] = json.JSONDecoder().raw_decode(result.stdout[result.stdout.index("[\n") :])[0]
    return rows


def run_bitmill(program: str, model: Path, options: list[object]) -> Rates:
    rows = json_of([program, "bench", model, "--json", *options])
    return {str(row["test"]): float(str(row["tok_per_s"])) for row in rows}


def run_peer(command: str, model: Path, options: list[object]) -> Rates:
    rows = json_of([*shlex.split(command), "-m", model, "-o", "json", *options])
    return {"decode" if row["n_gen"] else "prefill": float(str(row["avg_ts"])) for row in rows}


def measure(model: Path, args: argparse.Namespace) -> dict[str, Rates]:
    """For each test, the best rate of each program."""
    options = ["-t", args.threads, "-p", args.p, "-n", args.n, "-r", 1, *(["-d", args.d] if args.d else [])]
    best: dict[str, Rates] = defaultdict(dict)
    for _round in range(args.rounds):
        runs = [("bitmill", run_bitmill(args.bitmill, model, [*options, "--device", args.device]))]
        for name, _, command in (peer.partition("=") for peer in args.peer if model.suffix == ".gguf"):
            runs.append((name, run_peer(command, model, options)))
        for name, rates in runs:
            for test, rate in rates.items():
                best[test][name] = max(rate, best[test].get(name, 0))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--bitmill", default="build/bitmill")
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--device", default="cpu", help="such as cpu:avx2")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-p", type=int, default=512, help="tokens of prefill")
    parser.add_argument("-n", type=int, default=32, help="tokens to decode")
    parser.add_argument("-d", type=int, default=0, help="tokens already in the cache")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    peers = list(dict.fromkeys(peer.partition("=")[0] for peer in args.peer))
    print("| " + " | ".join(["Model", "Test", "bitmill", *peers, "Ratio"]) + " |")
    print("|---|---|" + "---:|" * (len(peers) + 2))
    for model in args.models:
        for test, rates in measure(model, args).items():
            theirs = [rates[name] for name in peers if name in rates]
            cells = [f"{rates[name]:.1f}" if name in rates else "" for name in ["bitmill", *peers]]
            ratio = f"{rates['bitmill'] / max(theirs):.2f}" if theirs else ""
            print("| " + " | ".join([model.name.removesuffix(".gguf"), test, *cells, ratio]) + " |", flush=True)


if __name__ == "__main__":
    main()
