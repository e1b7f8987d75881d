"""Measures every row of the scoreboard beside the peers, and rewrites the docs' table and chart from the figures.

    scoreboard.py MODELS --gpu-peer A/llama-bench --gpu-peer B/llama-bench \\
        --cpu-peer llama.cpp=C/llama-bench --cpu-peer "ik_llama.cpp=D/llama-bench -rtr 1" \\
        --versions "llama.cpp b9222" --card 4436 780 1360

Models that are missing from the folder MODELS are generated there, 170 GB in all. GPU rows are measured if a GPU peer
is given and CPU rows if a CPU peer is; the other kind keeps its figures. With neither, only the docs are rewritten.
A peer's figure is the best of its builds. Batches use the llama-batched-bench beside the first GPU peer.
"""

import argparse
import datetime
import json
import platform
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import compare_cpu
import compare_gpu
import limits
import publish
from compare_gpu import output_of
from publish import Figure, Run

BENCH = Path(__file__).resolve().parent
CPU_MODEL = "qwen2-1.5b-Q4_K_M.gguf"
CPU_THREADS = 2


def generate(path: Path) -> None:
    if path.exists():
        return
    unfinished = path.with_name(f"unfinished-{path.name}")
    if path.suffix == ".gguf":
        shape, mix = re.split(r"-(?=[A-Z])", path.stem, maxsplit=1)
        output_of([sys.executable, BENCH / "synth_gguf.py", shape, mix, unfinished])
    elif path.name.endswith("-mlx-4"):
        output_of([sys.executable, BENCH / "synth_mlx.py", path.name.removesuffix("-mlx-4"), unfinished])
    else:
        output_of([sys.executable, BENCH / "synth_hf.py", *path.name.rsplit("-", 1), unfinished])
    unfinished.rename(path)


def describe_processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{CPU_THREADS} cores of {named[1] if named else platform.processor()}"


def gpu_figures(args: argparse.Namespace) -> Iterator[Figure]:
    rows = [row for row in compare_gpu.ROWS if re.search(args.only, row.model)]
    if not rows:
        sys.exit(f"error: no model of the scoreboard matches {args.only}")
    with ThreadPoolExecutor() as pool:
        list(pool.map(generate, {args.models / row.model for row in rows}))
    for row, ours, theirs in compare_gpu.measure(rows, args.models, args.bitmill, args.gpu_peer, args.r):
        peers = {"llama.cpp": round(theirs, 1)} if theirs else {}
        limit = round(limits.limit(limits.Card(*args.card), row, args.bitmill, args.models / row.model))
        name = row.model.removesuffix(".gguf")
        yield {"case": row.case, "model": name, "bitmill": round(ours, 1), "peers": peers, "limit": limit}


def cpu_figures(args: argparse.Namespace) -> Iterator[Figure]:
    generate(args.models / CPU_MODEL)
    options = argparse.Namespace(
        bitmill=args.bitmill, peer=args.cpu_peer, device="cpu", threads=CPU_THREADS, p=512, n=32, d=0, rounds=args.r
    )
    for test, rates in compare_cpu.measure(args.models / CPU_MODEL, options).items():
        peers = {name: round(rate, 2) for name, rate in rates.items()}
        case = "prefill 512" if test == "prefill" else test
        yield {"case": case, "model": CPU_MODEL.removesuffix(".gguf"), "bitmill": peers.pop("bitmill"), "peers": peers}


def run(args: argparse.Namespace, hardware: str, figures: Iterator[Figure]) -> Run:
    commit = args.commit or output_of(["git", "-C", BENCH, "describe", "--always", "--dirty"]).strip()
    today = datetime.date.today().isoformat()
    result: Run = {"hardware": hardware, "commit": commit, "date": today, "versions": args.versions, "figures": []}
    for figure in figures:
        print(json.dumps(figure), file=sys.stderr, flush=True)
        result["figures"].append(figure)
    return result


def joined(earlier: Run, later: Run) -> Run:
    measured = {figure["model"] for figure in later["figures"]}
    later["figures"][:0] = [figure for figure in earlier["figures"] if figure["model"] not in measured]
    return later


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="?")
    parser.add_argument("--bitmill", type=Path, default=BENCH.parent / "build" / "bitmill")
    parser.add_argument("--gpu-peer", type=Path, action="append", default=[], metavar="LLAMA_BENCH")
    parser.add_argument("--cpu-peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--only", default="", metavar="REGEX", help="the GPU rows of these models, for a run in parts")
    parser.add_argument("--afresh", action="store_true", help="with --only: drop the other models' rows")
    parser.add_argument("--card", type=float, nargs=3, help="its GB/s in a read, and TFLOP/s in bf16 and in FP8")
    parser.add_argument("--versions", help="of the peers, in words")
    parser.add_argument("--commit", help="of the bitmill program; by default this checkout's")
    parser.add_argument("-r", type=int, default=3, help="repetitions")
    parser.add_argument("--docs", type=Path, default=BENCH.parent / "docs")
    args = parser.parse_args()
    if (args.gpu_peer or args.cpu_peer) and not (args.models and args.versions):
        parser.error("measuring needs MODELS and --versions")
    if args.only and not args.commit:
        parser.error("--only needs --commit, by which the parts of a run are known")
    if args.gpu_peer and not args.card:
        parser.error("the GPU's limits need --card")

    path = args.docs / "scoreboard.json"
    runs: dict[str, Run] = json.loads(path.read_text()) if path.exists() else {}
    if args.models:
        args.models.mkdir(parents=True, exist_ok=True)
    if args.gpu_peer:
        earlier = runs.get("GPU") if args.only and not args.afresh else None
        if earlier and (earlier["commit"], earlier["versions"]) != (args.commit, args.versions):
            parser.error("the recorded rows are of another commit or other peers; give the first part --afresh")
        card = compare_gpu.describe_card()
        if earlier and earlier["hardware"] != card:
            parser.error(f"the recorded rows are from an {earlier['hardware']}; give the first part --afresh")
        latest = run(args, card, gpu_figures(args))
        runs["GPU"] = joined(earlier, latest) if earlier else latest
    if args.cpu_peer:
        runs["CPU"] = run(args, describe_processor(), cpu_figures(args))
    path.write_text(json.dumps(runs, indent=1) + "\n")
    publish.rewrite(args.docs, runs)


if __name__ == "__main__":
    main()
