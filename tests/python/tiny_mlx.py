"""A tiny model converted by mlx-lm, and such a folder's weights as MLX decodes them."""

import json
import re

import mlx.core as mx
import mlx_lm
import numpy as np

mx.disable_compile()  # on a CPU, each fused function costs a run of the C++ compiler

MIXTRAL_ROLES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def write_mlx(folder, source, **scheme):
    mlx_lm.convert(str(source), str(folder), quantize=True, **scheme)
    return folder


def decode_mlx(folder, names):
    """The folder's weights under the given Hugging Face names, with no rounding to the type of the scales."""
    stored = mx.load(str(folder / "model.safetensors"))
    schemes = json.loads((folder / "config.json").read_text())["quantization"]

    def decode(name):
        layer = name.removesuffix(".weight")
        if f"{layer}.scales" not in stored:
            return stored[name].astype(mx.float32)
        scheme = schemes.get(layer)
        scheme = scheme if isinstance(scheme, dict) else {key: schemes[key] for key in ("group_size", "bits", "mode")}
        scales = [stored[f"{layer}.scales"]]
        if f"{layer}.biases" in stored:
            scales = [array.astype(mx.float32) for array in (*scales, stored[f"{layer}.biases"])]
        return mx.dequantize(stored[name], *scales, **scheme, dtype=mx.float32)

    def weight(name):
        if fused := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            return mx.concatenate([decode(f"{fused[1]}.switch_glu.{r}_proj.weight") for r in fused[2].split("_")], 1)
        expert = re.fullmatch(r"(.*)\.experts\.(\d+)\.(\w+)\.weight", name)
        if not expert:
            return decode(name)
        return decode(f"{expert[1]}.switch_mlp.{MIXTRAL_ROLES.get(expert[3], expert[3])}.weight")[int(expert[2])]

    return {name: np.array(weight(name)) for name in names}
