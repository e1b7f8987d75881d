"""Qwen3.5 and Gemma 4 in the quantized layouts that they are published in, against transformers."""

import re
from zlib import crc32

import pytest
import tiny_gemma
import tiny_qwen3_5
import torch
from model_zoo import Example
from packed_files import awq, fp8_blocks, gptq, modelopt_nvfp4, write_folder
from tiny_models import Oracle, read_weights, write_published, write_weights

FAMILIES = {
    "qwen3_5": (tiny_qwen3_5.CONFIGS["qwen3_5"], tiny_qwen3_5.randomize_qwen, Oracle),
    "qwen3_5_moe": (tiny_qwen3_5.CONFIGS["qwen3_5_moe"], tiny_qwen3_5.randomize_qwen, Oracle),
    "gemma4": (tiny_gemma.CONFIGS["gemma4"], tiny_gemma.randomize_gemma, tiny_gemma.GemmaOracle),
    "gemma4_moe": (tiny_gemma.CONFIGS["gemma4_moe"], tiny_gemma.randomize_gemma, tiny_gemma.GemmaOracle),
}
QUANTIZED = re.compile(r"(_proj|in_proj_qkv|in_proj_z|per_layer_input_gate|per_layer_projection)\.weight")
EXPERT = re.compile(r"(.*experts\.)(\d+)\.(gate|up|down)_proj\.weight(.*)")


def int4(_name, weight):
    arrays, values = gptq(weight, group=32, zeros=(6, 10), less_one=False)
    zeros = arrays["qzeros"].T
    return {
        "weight_packed": arrays["qweight"].T,
        "weight_scale": arrays["scales"].T,
        "weight_zero_point": zeros,
    }, values


def nvfp4_and_fp8(name, weight):
    if "attn" in name:
        return fp8_blocks(weight)
    arrays, values = modelopt_nvfp4(weight)
    outer = (1 / arrays["weight_scale_2"]).reshape(1)
    return {
        "weight_packed": arrays["weight"],
        "weight_scale": arrays["weight_scale"],
        "weight_global_scale": outer,
    }, values


def experts_that_differ(name, weight):
    options = [{"bits": 3, "group": 64}, {"zeros": (6, 10), "group": 32}, {"bits": 8, "group": 64}]
    arrays, values = gptq(weight, **options[crc32(name.encode()) % 3 if "experts." in name else 0])
    if "experts.1." in name:
        arrays["scales"] = arrays["scales"].float()
    return arrays, values


TENSORS = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 32}}}}
LAYOUTS = {
    "fp8": ({"quant_method": "fp8"}, lambda _, weight: fp8_blocks(weight)),
    "awq": ({"quant_method": "awq"}, lambda _, weight: awq(weight, 32, (6, 10))),
    "auto-round": ({"quant_method": "auto-round"}, lambda _, weight: gptq(weight, group=32)),
    "modelopt": ({"quant_method": "modelopt"}, lambda _, weight: modelopt_nvfp4(weight)),
    "int4": (TENSORS, int4),
    "nvfp4": (TENSORS, nvfp4_and_fp8),
    "differing": ({"quant_method": "gptq"}, experts_that_differ),
}


def one_by_one(weights):
    for name, array in weights.items():
        block, _, role = name.rpartition("experts.")
        if role not in ("gate_up_proj", "down_proj"):
            yield name, torch.tensor(array)
            continue
        roles = ["down"] if role == "down_proj" else ["gate", "up"]
        for e, expert in enumerate(torch.tensor(array)):
            for own, half in zip(roles, expert.chunk(len(roles)), strict=True):
                yield f"{block}experts.{e}.{own}_proj.weight", half


def stacked(arrays):
    stacks, others = {}, {name: array for name, array in arrays.items() if not EXPERT.match(name)}
    for name in arrays.keys() - others.keys():
        block, expert, role, suffix = EXPERT.match(name).groups()
        stack = stacks.setdefault(f"{block}{'down' if role == 'down' else 'gate_up'}_proj{suffix}", {})
        stack[int(expert), role] = arrays[name]
    for name, pieces in stacks.items():
        whole = torch.cat([pieces[key] for key in sorted(pieces)])
        others[name] = whole.unflatten(0, (max(pieces)[0] + 1, -1))
    return others


def under_moe(arrays):
    return {name.replace(".experts.", ".moe.experts."): array for name, array in arrays.items()}


def example_in(folder, family, section, quantize, arrange=dict):
    config, fill, oracle = FAMILIES[family]
    source = write_published(folder / "source", config, torch.float32, fill)
    weights, arrays = dict(one_by_one(read_weights(source))), {}
    for name, weight in weights.items():
        layer = {"weight": weight}
        if QUANTIZED.search(name):
            layer, weights[name] = quantize(name, weight)
        stem = re.sub(r"^model\.", "model.language_model.", name)
        arrays |= {re.sub("weight$", key, stem): array.clone() for key, array in layer.items()}
    outer = {"model_type": config["model_type"].removesuffix("_text"), "text_config": config, "vision_config": {}}
    outer |= {"tie_word_embeddings": config["tie_word_embeddings"], "quantization_config": section}
    floats = tiny_qwen3_5.fuse_experts({name: array.numpy() for name, array in weights.items()})
    model = write_folder(folder / "m", outer, arrange(arrays))
    return Example(model, oracle(write_weights(folder / "floats", config, floats)))


@pytest.mark.parametrize(
    ("family", "layout", "arrange"),
    [
        *[("qwen3_5", layout, dict) for layout in ("fp8", "nvfp4", "awq", "auto-round")],
        *[("qwen3_5_moe", layout, dict) for layout in ("fp8", "modelopt", "auto-round", "differing")],
        ("qwen3_5_moe", "nvfp4", stacked),
        ("gemma4", "int4", dict),
        ("gemma4_moe", "auto-round", dict),
        ("gemma4_moe", "int4", stacked),
        ("gemma4_moe", "modelopt", under_moe),
    ],
)
def test_logits(bitmill, tmp_path, family, layout, arrange):
    example = example_in(tmp_path, family, *LAYOUTS[layout], arrange)
    for device in ("ref", "cpu"):
        example.check(bitmill, device, length=12)


def float_expert(name, weight):
    return ({"weight": weight}, weight) if "experts.2." in name else int4(name, weight)


def without_a_scale(arrays):
    return {name: array[1:] if name.endswith("down_proj_scale") else array for name, array in stacked(arrays).items()}


@pytest.mark.parametrize(
    ("quantize", "arrange", "cause"),
    [
        (float_expert, dict, "experts.0.gate_proj.weight is uint4-g32-f16, and the same layer's expert 2 is F32"),
        (int4, without_a_scale, "down_proj_scale is F16 [3, 128, 2], which does not fit its stack of 4 experts"),
    ],
)
def test_bad_experts_are_named(bitmill, tmp_path, quantize, arrange, cause):
    model = example_in(tmp_path, "gemma4_moe", TENSORS, quantize, arrange).path
    assert cause in bitmill.error("logits", model, "--ids", 1, "-o", tmp_path / "out.npy", "--device", "ref")
