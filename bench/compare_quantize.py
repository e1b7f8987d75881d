"""Usage: compare_quantize.py BITMILL FOLDER FORMAT... [-t THREADS] [-r RUNS]

Quantizes a Hugging Face FOLDER with bitmill and with the format's makers, and prints a table of error, time and peak
memory. GGUF needs llama-quantize on PATH; both programs then start from one GGUF file of the folder's floats. MLX needs
the weights in one model.safetensors, under the names that mlx-lm gives them. Of several runs, the least cost counts.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np

ROWS = 64  # of each matrix, evenly spaced
# A child's peak memory starts at its parent's, so a small parent stands between.
MEASURE = """import os, sys, time
start = time.perf_counter()
_, status, used = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
sys.exit(status != 0)"""

Sample = dict[str, tuple[str, np.ndarray]]


def cost(command: list[str | Path], output: Path) -> list[float]:
    """Seconds by the clock, CPU seconds and peak MiB."""
    if output.is_dir():
        shutil.rmtree(output)
    output.unlink(missing_ok=True)
    os.sync()  # so that no run waits for the writes of the one before
    result = subprocess.run(
        [sys.executable, "-S", "-c", MEASURE, *command], capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return [float(figure) for figure in result.stdout.split()[-3:]]


def sample_gguf(bitmill: str, path: Path) -> Sample:
    """The gguf package decodes, but is slow to get past a vocabulary. Tensors end the file, in their list's order."""
    listed = json.loads(subprocess.check_output([bitmill, "inspect", path, "--json"]))["tensors"]
    data = np.memmap(path, mode="r")
    sample, start = {}, len(data)
    for tensor in reversed(listed):
        start -= -(-tensor["bytes"] // 32) * 32
        rows = data[start : start + tensor["bytes"]].reshape(int(np.prod(tensor["shape"][:-1])), -1)
        chosen = np.array(rows[:: max(len(rows) // ROWS, 1)])
        sample[tensor["name"]] = tensor["format"], gguf.dequantize(chosen, gguf.GGMLQuantizationType[tensor["format"]])
    return sample


def relative_error(pairs: list[tuple[np.ndarray, np.ndarray]]) -> float:
    return float(np.sqrt(sum(np.sum((a - b) ** 2) for a, b in pairs) / sum(np.sum(b**2) for _, b in pairs)))


def compare_gguf(args: argparse.Namespace, floats: Path, mix: str) -> str:
    ours, theirs = floats.with_name("ours.gguf"), floats.with_name("theirs.gguf")
    commands: dict[Path, list[str | Path]] = {
        ours: [args.bitmill, "quantize", floats, ours, "--format", mix, "-t", args.threads],
        theirs: ["llama-quantize", floats, theirs, mix, args.threads],
    }
    runs = [[cost(command, output) for output, command in commands.items()] for _ in range(args.runs)]
    seconds, cpu, memory = np.min(runs, axis=0).T
    exact, *samples = (sample_gguf(args.bitmill, path) for path in (floats, ours, theirs))
    kinds = {name: kind for name, (kind, _) in samples[0].items()}
    if kinds != {name: kind for name, (kind, _) in samples[1].items()}:
        sys.exit(f"the two programs chose different types for {mix}")
    errors = []
    for kind in sorted({kind for kind in kinds.values() if "Q" in kind}):
        names = [name for name in kinds if kinds[name] == kind]
        our, their = (relative_error([(sample[name][1], exact[name][1]) for name in names]) for sample in samples)
        errors.append(f"{kind} {our:.4f} ({our / their:.3f})")
    times = " | ".join(f"{pair[0]:.2f} ({pair[1]:.2f})" for pair in (seconds, cpu))
    return f"{', '.join(errors)} | {times} | {memory[0]:.0f} ({memory[1]:.0f})"


def compare_mlx(args: argparse.Namespace, output: Path, name: str) -> str:
    command = [args.bitmill, "quantize", args.folder, output, "--format", name, "-t", args.threads]
    seconds, cpu, memory = np.min([cost(command, output) for _ in range(args.runs)], axis=0)
    stored: dict[str, mx.array] = mx.load(str(output / "model.safetensors"))  # type: ignore[assignment]
    exact: dict[str, mx.array] = mx.load(str(args.folder / "model.safetensors"))  # type: ignore[assignment]
    bits = int(name.removeprefix("mlx-"))

    def decoded(packed: mx.array, scales: mx.array, biases: mx.array) -> np.ndarray:
        return np.array(mx.dequantize(packed, scales.astype(mx.float32), biases.astype(mx.float32), bits=bits))

    ours, theirs = [], []
    for layer in (key.removesuffix("scales") for key in stored if key.endswith(".scales")):
        step = max(exact[layer + "weight"].shape[0] // ROWS, 1)
        rows = exact[layer + "weight"][::step]
        wide = np.array(rows.astype(mx.float32))
        ours.append((decoded(*(stored[layer + part][::step] for part in ("weight", "scales", "biases"))), wide))
        theirs.append((decoded(*mx.quantize(rows, bits=bits)), wide))
    error = relative_error(ours)
    return f"{error:.4f} ({error / relative_error(theirs):.3f}) | {seconds:.2f} | {cpu:.2f} | {memory:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("bitmill")
    parser.add_argument("folder", type=Path)
    parser.add_argument("formats", nargs="+")
    parser.add_argument("-t", "--threads", default=str(os.cpu_count()))
    parser.add_argument("-r", "--runs", type=int, default=1)
    args = parser.parse_args()
    print("| Format | Error (over the peer's) | Seconds (the peer's) | CPU seconds | MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        floats = Path(scratch) / "floats.gguf"
        sizes = json.loads(subprocess.check_output([args.bitmill, "inspect", args.folder, "--json"]))["formats"]
        usual = max(sizes, key=lambda kind: sizes[kind]["bytes"])
        cost([args.bitmill, "quantize", args.folder, floats, "--format", usual], floats)
        for name in args.formats:
            is_mlx = name.startswith("mlx-")
            row = compare_mlx(args, floats.with_name(name), name) if is_mlx else compare_gguf(args, floats, name)
            print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
