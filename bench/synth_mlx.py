"""Write a full-size MLX folder with a real model's shapes and random weights, for speed runs.

    synth_mlx.py llama-8b llama-8b-mlx4 [--bits 4] [--group 64]

Needs numpy alone and runs at disk speed. Weights have zero mean and unit gain, so activations stay finite.
The folder has no tokenizer: use it with `bitmill bench` and `bitmill logits`.
"""

import argparse
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

POOL_BYTES = 64 << 20
ELEMENT_BYTES = {"U32": 4, "F16": 2}


def shape(family: str, layers: int, hidden: int, heads: int, ffn: int, vocab: int, tied: bool) -> dict[str, object]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
    }


CONFIGS = {
    "llama-8b": shape("llama", layers=32, hidden=4096, heads=32, ffn=14336, vocab=128256, tied=False),
    "qwen3-0.6b": shape("qwen3", layers=28, hidden=1024, heads=16, ffn=3072, vocab=151936, tied=True),
}


@dataclass(frozen=True)
class Entry:
    """A tensor. Its elements are `typical` times factors near 1, or random bits if that is None."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    typical: float | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * ELEMENT_BYTES[self.dtype]


def entries(config: dict[str, object], bits: int, group: int) -> Iterator[Entry]:
    def number(key: str) -> int:
        return int(str(config[key]))

    def matrix(name: str, rows: int, cols: int) -> Iterator[Entry]:
        scale = math.sqrt(12 / (4**bits - 1) / cols)  # uniform codes then give weights a deviation of 1/sqrt(cols)
        yield Entry(f"{name}.weight", "U32", (rows, cols * bits // 32))
        yield Entry(f"{name}.scales", "F16", (rows, cols // group), scale)
        yield Entry(f"{name}.biases", "F16", (rows, cols // group), -scale * (2**bits - 1) / 2)

    def norm(name: str, width: int) -> Entry:
        return Entry(f"{name}.weight", "F16", (width,), 1.0)

    hidden, ffn, head = number("hidden_size"), number("intermediate_size"), number("head_dim")
    q, kv = number("num_attention_heads") * head, number("num_key_value_heads") * head
    yield from matrix("model.embed_tokens", number("vocab_size"), hidden)
    for layer in range(number("num_hidden_layers")):
        prefix = f"model.layers.{layer}"
        yield norm(f"{prefix}.input_layernorm", hidden)
        yield norm(f"{prefix}.post_attention_layernorm", hidden)
        if config["model_type"] == "qwen3":
            yield norm(f"{prefix}.self_attn.q_norm", head)
            yield norm(f"{prefix}.self_attn.k_norm", head)
        for role, rows, cols in (("q", q, hidden), ("k", kv, hidden), ("v", kv, hidden), ("o", hidden, q)):
            yield from matrix(f"{prefix}.self_attn.{role}_proj", rows, cols)
        for role, rows, cols in (("gate", ffn, hidden), ("up", ffn, hidden), ("down", hidden, ffn)):
            yield from matrix(f"{prefix}.mlp.{role}_proj", rows, cols)
    yield norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        yield from matrix("lm_head", number("vocab_size"), hidden)


def header(tensors: list[Entry]) -> bytes:
    table: dict[str, object] = {"__metadata__": {"format": "mlx"}}
    offset = 0
    for entry in tensors:
        table[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [offset, offset + entry.size]}
        offset += entry.size
    text = json.dumps(table).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def write_weights(path: Path, tensors: list[Entry], seed: int) -> None:
    rng = np.random.default_rng(seed)
    pool = memoryview(rng.bytes(POOL_BYTES))
    # Every float tensor starts at the same factor, so that each bias centres the codes of its own scale.
    factors = 1 + rng.standard_normal(65521, np.float32) / 16
    with path.open("wb") as file:
        file.write(header(tensors))
        for entry in tensors:
            if entry.typical is not None:
                file.write(np.resize((factors * entry.typical).astype(np.float16), entry.shape).tobytes())
                continue
            left = entry.size
            while left:
                start = int(rng.integers(POOL_BYTES // 2))
                left -= file.write(pool[start : start + left])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=CONFIGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bits", type=int, choices=(2, 3, 4, 5, 6, 8), default=4)
    parser.add_argument("--group", type=int, choices=(32, 64, 128), default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    config = CONFIGS[args.shape] | {"quantization": {"group_size": args.group, "bits": args.bits, "mode": "affine"}}
    tensors = list(entries(config, args.bits, args.group))
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    write_weights(args.folder / "model.safetensors", tensors, args.seed)
    read = sum(e.size for e in tensors if config["tie_word_embeddings"] or "embed_tokens" not in e.name)
    print(f"{args.shape} mlx-{args.bits}: {read} weight bytes per decode step")


if __name__ == "__main__":
    main()
