"""Write a full-size Hugging Face folder in a datacentre format, with a real model's shapes and random weights.

    synth_hf.py llama-8b gptq llama-8b-gptq

fp8 has blocks of 128 x 128, nvfp4 is ModelOpt's, and gptq is symmetric, with 4 bits in groups of 128. The embedding and
the head stay 16-bit floats, as in published checkpoints. Needs numpy alone. Weights have unit gain, so activations stay
finite. The folder has no tokenizer: use it with `bitmill bench` and `bitmill logits`.
"""

import argparse
import json
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from synth_mlx import CONFIGS, entries

POOL = 1 << 22  # random elements that a tensor repeats
TYPES = {"U8": "u1", "F8_E4M3": "u1", "F16": "<f2", "F32": "<f4", "I32": "<i4"}
SECTIONS: dict[str, dict[str, object]] = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
}


@dataclass(frozen=True)
class Array:
    name: str
    dtype: str
    shape: tuple[int, ...]
    draw: Callable[[int], ArrayLike]  # that many elements

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(TYPES[self.dtype]).itemsize


def linear(kind: str, name: str, rows: int, cols: int, rng: np.random.Generator) -> Iterator[Array]:
    def scales(deviation: float) -> Callable[[int], ArrayLike]:
        """For codes of that deviation."""
        return lambda n: (1 + rng.standard_normal(n, np.float32) / 16) / (deviation * math.sqrt(cols))

    def codes(low: int, high: int, n: int) -> np.ndarray:
        return rng.integers(low, high, n, np.uint8)

    if kind == "fp8":  # magnitudes from 0.25 to 3.75, of either sign
        yield Array(f"{name}.weight", "F8_E4M3", (rows, cols), lambda n: codes(0x28, 0x48, n) | codes(0, 2, n) << 7)
        yield Array(f"{name}.weight_scale_inv", "F32", (rows // 128, cols // 128), scales(1.63))
    elif kind == "nvfp4":  # scales from 0.875 to 1.125
        yield Array(f"{name}.weight", "U8", (rows, cols // 2), lambda n: codes(0, 256, n))
        yield Array(f"{name}.weight_scale", "F8_E4M3", (rows, cols // 16), lambda n: codes(0x36, 0x3A, n))
        yield Array(f"{name}.weight_scale_2", "F32", (), scales(2.93))
        yield Array(f"{name}.input_scale", "F32", (), np.ones)
    else:  # codes from 1 to 15, about the zero of 8, which is stored as 7
        yield Array(
            f"{name}.qweight",
            "I32",
            (cols // 8, rows),
            lambda n: (codes(1, 16, 4 * n) | codes(1, 16, 4 * n) << 4).view("<i4"),
        )
        yield Array(f"{name}.qzeros", "I32", (cols // 128, rows // 8), lambda n: np.full(n, 0x77777777))
        yield Array(f"{name}.scales", "F16", (cols // 128, rows), scales(4.32))
        yield Array(f"{name}.g_idx", "I32", (cols,), lambda n: np.arange(n) // 128)


def arrays(config: dict[str, object], kind: str, rng: np.random.Generator) -> Iterator[Array]:
    def normal(mean: float, deviation: float) -> Callable[[int], ArrayLike]:
        return lambda n: mean + deviation * rng.standard_normal(n, np.float32)

    for entry in entries(config, bits=32, group=32):  # at 32 bits, a packed matrix has its own shape
        if len(entry.shape) == 1:
            yield Array(entry.name, "F16", entry.shape, normal(1, 1 / 16))
        elif entry.name.endswith("_proj.weight"):
            yield from linear(kind, entry.name.removesuffix(".weight"), entry.shape[0], entry.shape[1], rng)
        elif entry.name.endswith(".weight"):
            yield Array(entry.name, "F16", entry.shape, normal(0, entry.shape[1] ** -0.5))


def write_weights(path: Path, tensors: list[Array]) -> None:
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for array in tensors:
        table[array.name] = {"dtype": array.dtype, "shape": array.shape, "data_offsets": [offset, offset + array.size]}
        offset += array.size
    text = json.dumps(table).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for array in tensors:
            count = min(math.prod(array.shape), POOL - 3)  # an odd period, so that no two rows are alike
            pool = np.asarray(array.draw(count)).astype(TYPES[array.dtype]).tobytes()
            for done in range(0, array.size, len(pool)):
                file.write(pool[: array.size - done])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=CONFIGS)
    parser.add_argument("kind", choices=SECTIONS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--vocab", type=int, help="fewer than the model has")
    args = parser.parse_args()

    cuts = {key: value for key, value in [("num_hidden_layers", args.layers), ("vocab_size", args.vocab)] if value}
    config = CONFIGS[args.shape] | cuts | {"quantization_config": SECTIONS[args.kind]}
    tensors = list(arrays(config, args.kind, np.random.default_rng(args.seed)))
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    write_weights(args.folder / "model.safetensors", tensors)
    read = sum(a.size for a in tensors if config["tie_word_embeddings"] or "embed_tokens" not in a.name)
    print(f"{args.shape} {args.kind}: {read} weight bytes per decode step")


if __name__ == "__main__":
    main()
