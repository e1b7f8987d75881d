"""DeepSeek V3 and GLM-4.7-Flash against transformers in float32, from each kind of file."""

import json
from functools import cache

import mlx.core as mx
import numpy as np
import pytest
import torch
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import Example, on_every_device
from tie_oracle import TieOracle
from tiny_mlx import decode_mlx, write_mlx
from tiny_models import COMMON, randomize, read_weights, write_published, write_weights

LATENT = COMMON | {"num_key_value_heads": 4, "q_lora_rank": 64, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32}
LATENT |= {"v_head_dim": 48, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT |= {"first_k_dense_replace": 1, "n_shared_experts": 1, "norm_topk_prob": True, "topk_method": "noaux_tc"}
YARN = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
CONFIGS = {
    "deepseek_v3": LATENT
    | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "kv_lora_rank": 128}
    | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "rope_scaling": YARN},
    "glm4_moe_lite": LATENT
    | {"model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"], "kv_lora_rank": 64}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8},
}
HALVES = ("embed_q", "unembed_out")
every_family = pytest.mark.parametrize("family", CONFIGS)


def fill(model):
    randomize(model)
    for name, bias in model.state_dict().items():
        if "correction" in name:
            bias.normal_(0, 0.2)


def example(folder, config):
    return Example(folder, TieOracle(write_published(folder, config, torch.float32, fill)))


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return cache(lambda family: example(tmp_path_factory.mktemp(family) / "hf", CONFIGS[family]))


@on_every_device
def test_folder(bitmill, zoo, device):
    zoo("deepseek_v3").check(bitmill, device, length=10 if device == "sim" else None)
    zoo("deepseek_v3").check(bitmill, device, "--chunk", 1, length=2 if device == "sim" else None)


@pytest.mark.parametrize(("device", "length"), [("ref", None), ("cpu", None), ("sim:apple", 3)])
def test_glm(bitmill, zoo, device, length):
    zoo("glm4_moe_lite").check(bitmill, device, length=length)


def test_without_a_latent_for_queries_and_with_other_rotations(bitmill, tmp_path):
    changes = {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "n_shared_experts": 2}
    changes |= {"rope_scaling": YARN | {"mscale_all_dim": 0.7}, "norm_topk_prob": False}
    example(tmp_path / "hf", CONFIGS["deepseek_v3"] | changes).check(bitmill, "ref")


def test_kimi_within_its_multimodal_folder_and_beside_a_draft_layer(bitmill, zoo, tmp_path):
    weights = read_weights(zoo("deepseek_v3").path) | {"model.layers.2.eh_proj.weight": np.ones((2, 2), np.float32)}
    text = CONFIGS["deepseek_v3"] | {"model_type": "kimi_k2", "num_nextn_predict_layers": 1}
    wrapped = {f"language_model.{name}": array for name, array in weights.items()}
    folder = write_weights(tmp_path / "kimi", {"model_type": "kimi_k25", "text_config": text}, wrapped)
    Example(folder, zoo("deepseek_v3").oracle).check(bitmill, "ref")


@needs_llama_cpp
@every_family
def test_converted_by_llama_cpp(bitmill, zoo, tmp_path, family):
    Example(convert(zoo(family).path, tmp_path / "model.gguf"), zoo(family).oracle).check(bitmill, "ref")


@pytest.mark.parametrize(("family", "split"), [("deepseek_v3", True), ("deepseek_v3", False), ("glm4_moe_lite", True)])
def test_mlx(bitmill, zoo, tmp_path, family, split):
    """mlx-lm splits kv_b_proj. Older folders keep it whole, and its quantized keys are then transposed at load."""
    config, source = CONFIGS[family], zoo(family).path
    folder = write_mlx(tmp_path / "mlx", source, q_group_size=32)
    weights, file = read_weights(source), str(folder / "model.safetensors")
    joined = [name for name in weights if "kv_b_proj" in name]
    if split:
        decoded = decode_mlx(folder, weights.keys() - joined)
        for name in joined:
            keys, values = decode_mlx(folder, [name.replace("kv_b_proj", half) for half in HALVES]).values()
            decoded[name] = np.concatenate([keys.swapaxes(1, 2), values], 1).reshape(weights[name].shape).copy()
    else:
        stored = {name: array for name, array in mx.load(file).items() if name.split(".")[-2] not in HALVES}
        for name in joined:
            parts = zip(("weight", "scales", "biases"), mx.quantize(mx.array(weights[name]), 32, 4), strict=True)
            stored |= {name.replace("weight", end): part for end, part in parts}
        mx.eval(stored)
        mx.save_safetensors(file, stored)
        decoded = decode_mlx(folder, weights)
    Example(folder, TieOracle(write_weights(tmp_path / "decoded", config, decoded))).check(bitmill, "ref")


def test_the_cache_holds_the_latent_alone(bitmill, zoo):
    report = json.dumps(json.loads(bitmill("inspect", zoo("deepseek_v3").path, "--json", "--device", "cpu")))
    assert f'"kv_bytes_per_token": {2 * ((128 + 32) * 2 + 4)},' in report  # with its scale
    assert "int8" in bitmill.error(
        "logits", zoo("deepseek_v3").path, "--ids", 1, "-o", "/dev/null", "--kv-type", "int8"
    )


@pytest.mark.parametrize(
    "changes",
    [{"kv_lora_rank": 1024}, {"qk_rope_head_dim": 16}, {"topk_method": "greedy"}, {"scoring_func": "softmax"}],
    ids=str,
)
def test_refused_config(bitmill, zoo, tmp_path, changes):
    folder = write_weights(tmp_path / "model", CONFIGS["deepseek_v3"] | changes, read_weights(zoo("deepseek_v3").path))
    assert next(iter(changes)) in bitmill.error("logits", folder, "--ids", 1, "-o", tmp_path / "logits.npy")
