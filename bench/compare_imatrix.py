"""Quantizes a model with an importance matrix, here and in llama.cpp, and prints how far each result is from it.

    compare_imatrix.py build/bitmill MODEL-f16.gguf CALIBRATION.txt TEST.txt Q4_K_M IQ3_S ...

Each side measures its own matrix on the first text. The figure is the mean KL divergence from the float model over the
second, with the standard error of the difference. bitmill runs every file, so only the weights differ.
"""

import argparse
import json
import resource
import tempfile
from pathlib import Path

import numpy as np
from divergence import run
from numpy.typing import NDArray

Rows = NDArray[np.float32]


def cpu_seconds(*command: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    run(*command)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before


def log_probabilities(args: argparse.Namespace, model: Path, ids: list[int], folder: Path) -> Rows:
    run(
        args.bitmill, "logits", model, "--ids", ",".join(map(str, ids)), "-o", folder / "logits.npy", "-t", args.threads
    )
    logits = np.load(folder / "logits.npy")
    logits -= logits.max(axis=1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))


def compare(args: argparse.Namespace, folder: Path) -> None:
    ids = json.loads(run(args.bitmill, "tokenize", args.model, "--file", args.test))
    windows = [ids[first : first + args.window] for first in range(0, len(ids), args.window)]
    exact = [log_probabilities(args, args.model, window, folder) for window in windows]

    def divergences(model: Path) -> Rows:
        pairs = ((p, log_probabilities(args, model, window, folder)) for p, window in zip(exact, windows, strict=True))
        return np.concatenate([(np.exp(p) * (p - q)).sum(axis=1) for p, q in pairs])

    our_matrix, peer_matrix, ours, peer = (folder / f"{name}.gguf" for name in ("a", "b", "ours", "peer"))
    common = ["-f", args.calibration, "-c", args.window, "-t", args.threads]
    run(args.bitmill, "imatrix", args.model, *common, "-o", our_matrix)
    run("llama-imatrix", "-m", args.model, *common, "-o", peer_matrix, "--no-ppl")
    print(f"{len(ids)} tokens\n| Format | Size over the peer's | KL | The peer's | Ratio | CPU seconds | The peer's |")
    print("|---|---|---|---|---|---|---|")
    for mix in args.mixes:
        options = ["--format", mix, "--imatrix", our_matrix, "-t", args.threads]
        our_time = cpu_seconds(args.bitmill, "quantize", args.model, ours, *options)
        peer_time = cpu_seconds("llama-quantize", "--imatrix", peer_matrix, args.model, peer, mix, args.threads)
        a, b = divergences(ours), divergences(peer)
        error = np.std(a - b) / np.sqrt(len(a)) / b.mean()
        figures = f"{a.mean():.4f} | {b.mean():.4f} | {a.mean() / b.mean():.2f} ± {error:.2f}"
        size = ours.stat().st_size / peer.stat().st_size
        print(f"| {mix} | {size:.2f} | {figures} | {our_time:.1f} | {peer_time:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("bitmill", "model", "calibration", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("mixes", nargs="+")
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("-t", "--threads", type=int, default=2)
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
