#!/usr/bin/env python3
"""Times two bitmill programs on the same GPU, on the rows that guard a release's speed.

    side_by_side.py OLD NEW MODELS [--only 30B] [--options "--device cuda:sm_80"]

Models that are missing from the folder MODELS are generated there, 40 GB in all. Prints tokens a second and their
ratio, and exits with 1 if a row of NEW is below 0.98 of OLD's.
"""

import argparse
import json
import shlex
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compare_gpu import Row, describe_card, listed, output_of

LEAST_RATIO = 0.98
DENSE, RECURRENT, EXPERTS = "llama-8b", "qwen3.8-27b", "qwen3-30b-a3b"
ROWS = {
    "8B decode": Row(DENSE, "decode", 128),
    "27B decode": Row(RECURRENT, "decode", 128),
    "30B decode": Row(EXPERTS, "decode", 128),
    **{f"8B batch {batch}": Row(DENSE, "decode", 64, batch, 128) for batch in (8, 32, 128)},
    "8B batch 32, deep": Row(DENSE, "decode", 64, 32, 4096),
    **{f"30B batch {batch}": Row(EXPERTS, "decode", 64, batch, 128) for batch in (8, 32, 128)},
    "8B prefill": Row(DENSE, "prefill", 4096),
    "8B long prefill": Row(DENSE, "prefill", 32768),
    "30B prefill": Row(EXPERTS, "prefill", 512),
}


def generate(shape: str, folder: Path, *cuts: object) -> Path:
    path = folder / f"{shape}-Q4_K_M.gguf"
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        output_of([sys.executable, Path(__file__).with_name("synth_gguf.py"), shape, "Q4_K_M", unfinished, *cuts])
        unfinished.rename(path)
    return path


def run(program: Path, model: Path, rows: list[Row], options: list[object]) -> dict[Row, float]:
    """The rows have one model and depth. `bench` times every length at every batch."""
    prompts, answers = ([row.tokens for row in rows if row.test == test] or [0] for test in ("prefill", "decode"))
    sizes = ["-p", listed(prompts), "-n", listed(answers), "-b", listed([row.batch for row in rows])]
    results = json.loads(output_of([program, "bench", model, "--json", *sizes, "-d", rows[0].depth, *options]))
    return {Row(rows[0].model, r["test"], r["tokens"], r["batch"], r["depth"]): r["tok_per_s"] for r in results}


def prepare(programs: list[Path], groups: list[list[Row]], models: Path, options: list[object]) -> None:
    """Generates the models, and meanwhile has all cores fill the cache of kernels, with four layers of each."""
    shapes = {rows[0].model for rows in groups}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(32) as pool:
        jobs = [pool.submit(generate, shape, models) for shape in shapes]
        cut = {shape: pool.submit(generate, shape, Path(folder), "--layers", 4) for shape in shapes}
        warm_ups = [
            pool.submit(run, program, cut[rows[0].model].result(), rows, [*options, "-r", 1])
            for rows in groups
            for program in programs
        ]
        for job in jobs:
            job.result()
        for warm_up in warm_ups:
            warm_up.result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--only", action="append", help="the rows whose names contain this; may be repeated")
    parser.add_argument("--options", default="", help="more for `bitmill bench`")
    parser.add_argument("-r", type=int, default=3, help="repetitions")
    args = parser.parse_args()
    names = {row: name for name, row in ROWS.items() if any(word in name for word in args.only or [""])}
    if not names:
        parser.error(f"--only matches none of: {'; '.join(ROWS)}")

    groups: dict[tuple[str, int], list[Row]] = defaultdict(list)
    for row in names:
        groups[row.model, row.depth].append(row)
    programs = [args.old.resolve(), args.new.resolve()]
    options: list[object] = [*shlex.split(args.options)]
    args.models.mkdir(parents=True, exist_ok=True)
    prepare(programs, list(groups.values()), args.models, options)

    print(f"{describe_card()}\n{'':20}{'old':>10}{'new':>10}{'ratio':>8}", flush=True)
    ratios = []
    for rows in groups.values():
        model = generate(rows[0].model, args.models)
        old, new = (run(program, model, rows, [*options, "-r", args.r]) for program in programs)
        for row in rows:
            ratios.append(new[row] / old[row])
            print(f"{names[row]:20}{old[row]:10,.0f}{new[row]:10,.0f}{ratios[-1]:8.3f}", flush=True)
    return 0 if min(ratios) >= LEAST_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
