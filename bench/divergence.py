"""Prints the mean KL divergence from `ref` of bitmill's devices and of llama.cpp, on one GGUF file and one text.

    divergence.py MODEL.gguf TEXT --bitmill build/bitmill --llama-perplexity PATH --device cuda

The text needs two windows of tokens or more. llama.cpp saves only the second half of each window, and only logits
within 16 of a row's largest, so every side is measured on those rows and with that floor. A CPU build of
llama.cpp with BLAS multiplies large batches in f32; LLAMA_ARG_UBATCH=16 makes it use its int8 kernels.
"""

import argparse
import json
import struct
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.float64]
FLOOR = 16


def run(*command: object) -> str:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"error: {command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def read_saved_windows(path: Path) -> list[tuple[list[int], Rows]]:
    """The ids of each window, and the logits that llama-perplexity saved for it."""
    data = path.read_bytes() if path.exists() else b""
    if len(data) < 20:
        raise SystemExit("error: llama-perplexity saved no logits; use a longer text or a shorter --window")
    window, vocab, count = struct.unpack_from("<3i", data, 8)
    ids = np.frombuffer(data, "<i4", count * window, 20).reshape(count, window)
    row = np.dtype([("step", "<f4"), ("lowest", "<f4"), ("codes", "<u2", vocab + vocab % 2)])
    rows = np.frombuffer(data, row, offset=20 + ids.nbytes).reshape(count, -1)
    return [
        (ids[i].tolist(), rows[i]["codes"][:, :vocab] * rows[i]["step"][:, None].astype(np.float64))
        for i in range(count)
    ]


def log_probabilities(logits: Rows) -> Rows:
    shifted = np.maximum(logits - logits.max(axis=1, keepdims=True), -FLOOR)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def divergences(reference: Rows, other: Rows) -> list[float]:
    p, q = log_probabilities(reference), log_probabilities(other)
    return list((np.exp(p) * (p - q)).sum(axis=1))


def measure(args: argparse.Namespace, folder: Path) -> dict[str, list[float]]:
    saved, output, empty = folder / "peer", folder / "logits.npy", folder / "empty"
    sizes = ("-c", args.window, "-b", args.window)
    run(args.llama_perplexity, "-m", args.model, "-f", args.text, *sizes, "--kl-divergence-base", saved)
    empty.touch()
    start = json.loads(run(args.bitmill, "tokenize", args.model, "--file", empty))[:1]  # the BOS, if there is one

    def logits(ids: list[int], device: str) -> Rows:
        listed = ",".join(map(str, start + ids[len(start) :]))
        run(args.bitmill, "logits", args.model, "--ids", listed, "-o", output, "--device", device)
        return np.asarray(np.load(output)[len(ids) // 2 : -1], np.float64)

    results: dict[str, list[float]] = defaultdict(list)
    for ids, peer in read_saved_windows(saved):
        reference = logits(ids, "ref")
        results["llama.cpp"] += divergences(reference, peer)
        for device in args.device or ["auto"]:
            results[f"bitmill {device}"] += divergences(reference, logits(ids, device))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--bitmill", default="build/bitmill")
    parser.add_argument("--llama-perplexity", required=True)
    parser.add_argument("--device", action="append", help="may be given several times")
    parser.add_argument("--window", type=int, default=256)
    with tempfile.TemporaryDirectory() as folder:
        for name, values in measure(parser.parse_args(), Path(folder)).items():
            print(f"{name}: mean KL divergence {np.mean(values):.2e} over {len(values)} tokens")


if __name__ == "__main__":
    main()
