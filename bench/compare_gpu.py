"""The scoreboard's rows for an NVIDIA GPU, and how bitmill and llama.cpp are run on them."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    model: str
    test: str
    tokens: int
    batch: int = 1
    depth: int = 0

    @property
    def case(self) -> str:
        if self.test == "prefill":
            return f"prefill {self.tokens:,}"
        if self.batch > 1:
            return f"decode, batch {self.batch}"
        return f"decode at depth {self.depth:,}" if self.depth else "decode"


LLAMA, LLAMA_Q6, EXPERTS = "llama-8b-Q4_K_M.gguf", "llama-8b-Q6_K.gguf", "qwen3-30b-a3b-Q4_K_M.gguf"
RECENT = [
    "gemma4-26b-a4b-Q4_K_M.gguf",
    "qwen3.5-35b-a3b-Q4_K_M.gguf",
    "gpt-oss-20b-MXFP4.gguf",
    "glm-4.7-flash-Q4_K_M.gguf",
    "nemotron3-30b-a3b-Q4_K_M.gguf",
]
FORMATS = [
    "llama-8b-IQ3_S.gguf",
    "llama-8b-IQ2_XXS.gguf",
    "llama-8b-gptq",
    "llama-8b-nvfp4",
    "llama-8b-fp8",
    "qwen3.8-27b-UD-Q4_K_M.gguf",
]
DECODED = [LLAMA, LLAMA_Q6, "llama-8b-mlx-4", "qwen2-1.5b-Q4_K_M.gguf", "qwen3-0.6b-Q4_K_M.gguf", EXPERTS]
ROWS = [
    *(Row(model, "decode", 128) for model in DECODED + RECENT + FORMATS),
    Row(LLAMA, "decode", 128, depth=16384),
    *(Row(model, "decode", 64, batch, 128) for model in (LLAMA, EXPERTS) for batch in (8, 32, 128)),
    *(Row(model, "prefill", 512) for model in (LLAMA, *RECENT)),
    *(Row(model, "prefill", 4096) for model in (LLAMA, LLAMA_Q6, EXPERTS, *RECENT, *FORMATS)),
]

PEER_THREADS = 4  # its idle threads spin, and would slow the one that drives the GPU

Rates = dict[Row, float]


def output_of(command: list[object]) -> str:
    words = [str(word) for word in command]
    environment = {"GGML_CUDA_GRAPH_OPT": "1", **os.environ}
    result = subprocess.run(words, capture_output=True, text=True, env=environment, check=False)
    if result.returncode != 0:
        sys.exit(f"error: {' '.join(words)} failed:\n{result.stderr[-1000:]}")
    return result.stdout


def listed(numbers: list[int]) -> str:
    return ",".join(str(number) for number in sorted(set(numbers)))


def lengths(rows: list[Row]) -> list[object]:
    """The options that both programs spell alike. The rows of a group differ only in tokens or in batch."""
    wanted, skipped = ("-p", "-n") if rows[0].test == "prefill" else ("-n", "-p")
    return [wanted, listed([row.tokens for row in rows]), skipped, 0, "-d", rows[0].depth]


def run_bitmill(program: Path, model: Path, rows: list[Row], repetitions: int) -> Rates:
    options = [*lengths(rows), "-b", listed([row.batch for row in rows]), "-r", repetitions]
    results = json.loads(output_of([program, "bench", model, "--device", "cuda", "--json", *options]))
    return {Row(model.name, r["test"], r["tokens"], r["batch"], r["depth"]): r["tok_per_s"] for r in results}


def run_llama_bench(program: Path, model: Path, rows: list[Row], repetitions: int) -> Rates:
    step = ["-b", 4096, "-ub", 4096] if rows[0].test == "prefill" else []
    options = [*lengths(rows), "-fa", 1, "-t", PEER_THREADS, *step, "-r", repetitions]
    results = json.loads(output_of([program, "-m", model, "-o", "json", *options]))
    rates = {r["n_prompt"] + r["n_gen"]: max(r["samples_ts"]) for r in results}
    return {row: rates[row.tokens] for row in rows}


def run_batched_bench(program: Path, model: Path, rows: list[Row]) -> Rates:
    batches = [row.batch for row in rows]
    options = ["-npp", rows[0].depth, "-ntg", rows[0].tokens, "-npl", listed(batches), "-fa", "on", "-t", PEER_THREADS]
    context = max(batches) * 2 * (rows[0].depth + rows[0].tokens)
    lines = output_of([program, "-m", model, "-c", context, "--output-format", "jsonl", *options]).splitlines()
    rates = {r["pl"]: r["speed_tg"] for r in (json.loads(line) for line in lines if line.startswith("{"))}
    return {row: rates[row.batch] for row in rows}


def run_peers(programs: list[Path], model: Path, rows: list[Row], repetitions: int) -> Rates:
    if model.suffix != ".gguf" or not programs:
        return {}
    if rows[0].batch > 1:
        return run_batched_bench(programs[0].with_name("llama-batched-bench"), model, rows)
    builds = programs if rows[0].test == "prefill" else programs[:1]  # they share their kernels for one row
    runs = [run_llama_bench(program, model, rows, repetitions) for program in builds]
    return {row: max(run[row] for run in runs) for row in rows}


def describe_card() -> str:
    name, driver = output_of(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]).split(", ")[:2]
    return f"{name}, driver {driver.split()[0]}"


def measure(
    rows: list[Row], models: Path, bitmill: Path, peers: list[Path], repetitions: int
) -> Iterator[tuple[Row, float, float | None]]:
    """Each row with bitmill's rate, and the best of the builds of llama-bench."""
    groups: dict[tuple[str, str, int], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.model, row.test, row.depth].append(row)
    for group in groups.values():
        model = models / group[0].model
        ours = run_bitmill(bitmill, model, group, repetitions)
        theirs = run_peers(peers, model, group, repetitions)
        for row in group:
            yield row, ours[row], theirs.get(row)
