#!/usr/bin/env python3
"""Write a PEFT adapter with random weights, for every projection of a dense model of synth_gguf.py.

synth_lora.py llama-8b OUT --rank 16
"""

import argparse
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from synth_shapes import SHAPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=[name for name, s in SHAPES.items() if s.arch in ("llama", "qwen2", "qwen3")])
    parser.add_argument("output", type=Path)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    s = SHAPES[args.shape]
    queries, keys = s.heads * s.head_dim, s.kv_heads * s.head_dim
    sizes = {"self_attn.q": (queries, s.hidden), "self_attn.k": (keys, s.hidden), "self_attn.v": (keys, s.hidden)}
    sizes |= {"self_attn.o": (s.hidden, queries), "mlp.down": (s.hidden, s.ffn)}
    sizes |= {"mlp.gate": (s.ffn, s.hidden), "mlp.up": (s.ffn, s.hidden)}
    random = np.random.default_rng(args.seed)
    tensors = {}
    for layer in range(s.layers):
        for name, (outputs, inputs) in sizes.items():
            module = f"base_model.model.model.layers.{layer}.{name}_proj"
            tensors[f"{module}.lora_A.weight"] = random.standard_normal((args.rank, inputs), np.float32) / inputs**0.5
            tensors[f"{module}.lora_B.weight"] = random.standard_normal((outputs, args.rank), np.float32) / 100
    args.output.mkdir(parents=True, exist_ok=True)
    save_file(tensors, args.output / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": args.rank, "lora_alpha": args.rank}
    (args.output / "adapter_config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main()
