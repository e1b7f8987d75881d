"""The most tokens a second that a card allows on a row of the scoreboard."""

import json
import re
from dataclasses import dataclass
from math import prod
from pathlib import Path

from compare_gpu import Row, output_of
from synth_shapes import SHAPES


@dataclass(frozen=True)
class Card:
    """Its speeds of a plain read and of cuBLAS."""

    gigabytes: float
    bf16_teraflops: float
    fp8_teraflops: float


def limit(card: Card, row: Row, program: Path, model: Path) -> float:
    """Each token takes the layers' matmuls, and a step of decode reads its weights and KV cache. Routers are even."""
    shape = next(shape for name, shape in SHAPES.items() if row.model.startswith(f"{name}-"))
    facts = json.loads(output_of([program, "inspect", model, "--json", "--device", "cpu"]))
    read = facts["memory"]["kv_bytes_per_token"] * row.batch * (row.depth + row.tokens / 2)
    teraseconds = 0.0
    for tensor in facts["tensors"]:
        name = tensor["name"]
        layer = re.search(r"\.(\d+)\.", name)
        is_draft_head = layer is not None and int(layer[1]) == shape.layers
        if is_draft_head or (re.search("token_embd|embed_tokens", name) and not shape.tied):
            continue
        share = shape.experts_used / shape.experts if "_exps" in name else 1
        read += (1 - (1 - share) ** row.batch) * tensor["bytes"]
        speed = card.fp8_teraflops if tensor["format"] == "FP8-A8" else card.bf16_teraflops
        teraseconds += 2 * share * prod(tensor["shape"]) / speed if layer else 0
    by_matmuls, by_memory = 1e12 / teraseconds, float(row.batch * card.gigabytes * 1e9 / read)
    return by_matmuls if row.test == "prefill" else min(by_matmuls, by_memory)
