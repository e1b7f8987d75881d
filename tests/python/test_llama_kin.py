"""Families that depart from Llama in one point, against transformers in float32, from each kind of file."""

from functools import cache

import pytest
import torch
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import Example, on_every_device
from safetensors.torch import save_file
from test_quantize_models import (
    IDS,
    errors,
    last_logits_in_llama_cpp,
    mlx_logits,
    needs_llama_tools,
    our_logits,
    quantized,
)
from tiny_mlx import decode_mlx, write_mlx
from tiny_models import COMMON, Oracle, read_weights, write_published, write_weights

BASE = COMMON | {"pad_token_id": None}
ROPE = {"rope_type": "yarn", "rope_theta": 3000.0, "factor": 64.0, "original_max_position_embeddings": 8}
ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
CONFIGS = {
    "smollm3": BASE | {"model_type": "smollm3", "architectures": ["SmolLM3ForCausalLM"], "num_hidden_layers": 4},
    "ministral3": {key: value for key, value in BASE.items() if key != "rope_theta"}
    | {"model_type": "ministral3", "architectures": ["Ministral3ForCausalLM"], "head_dim": 48, "rope_parameters": ROPE},
}
every_family = pytest.mark.parametrize("family", CONFIGS)


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    @cache
    def make(family):
        folder = write_published(tmp_path_factory.mktemp(family) / "hf", CONFIGS[family], torch.float32)
        return Example(folder, Oracle(folder))

    return make


@every_family
@on_every_device
def test_folder(bitmill, zoo, family, device):
    zoo(family).check(bitmill, device, length=20 if device == "sim" else None)
    zoo(family).check(bitmill, device, "--chunk", 1, length=2 if device == "sim" else None)


@every_family
def test_mlx_both_ways(bitmill, zoo, tmp_path, family):
    source = zoo(family).path
    theirs = write_mlx(tmp_path / "theirs", source)
    decoded = write_weights(tmp_path / "decoded", CONFIGS[family], decode_mlx(theirs, read_weights(source)))
    Example(theirs, Oracle(decoded)).check(bitmill, "ref")
    ours = quantized(bitmill, source, tmp_path / "ours", "mlx-8")
    assert errors(mlx_logits(ours), our_logits(bitmill, ours)).max() < 1e-3


@needs_llama_cpp
@needs_llama_tools
@every_family
def test_gguf_both_ways(bitmill, zoo, tmp_path, family):
    example = zoo(family)
    ours = quantized(bitmill, example.path, tmp_path / "ours.gguf", "F32")
    for file in (ours, convert(example.path, tmp_path / "theirs.gguf")):
        Example(file, example.oracle).check(bitmill, "ref")
    assert errors(last_logits_in_llama_cpp(ours), example.oracle.logits(IDS)[-1]) < 5e-3


@needs_llama_cpp
def test_smollm3_gguf_with_its_own_layers(bitmill, tmp_path):
    folder = write_published(tmp_path / "hf", CONFIGS["smollm3"] | {"no_rope_layers": [1, 0, 1, 1]}, torch.float32)
    Example(convert(folder, tmp_path / "model.gguf"), Oracle(folder)).check(bitmill, "ref")


def test_smollm3_with_its_own_layers_and_a_window(bitmill, zoo, tmp_path):
    changes = {"no_rope_layers": [1, 0, 1, 1], "use_sliding_window": True, "sliding_window": 9}
    folder = write_weights(tmp_path / "hf", CONFIGS["smollm3"] | changes, read_weights(zoo("smollm3").path))
    Example(folder, Oracle(folder)).check(bitmill, "ref")
    assert "no_rope_layers" in bitmill.error("quantize", folder, tmp_path / "out", "--format", "Q8_0")


def test_ministral3_on_apple_kernels_and_within_its_original_context(bitmill, zoo):
    zoo("ministral3").check(bitmill, "sim:apple", length=10)
    zoo("ministral3").check(bitmill, "ref", "-c", 8, length=8)


@pytest.mark.parametrize(
    "text",
    [
        CONFIGS["ministral3"],
        CONFIGS["ministral3"] | {"rope_parameters": ROPE | {"mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0}},
        CONFIGS["ministral3"] | {"sliding_window": 9},
        BASE | {"model_type": "mistral", "head_dim": 48, "sliding_window": None},
    ],
    ids=["ministral3", "devstral", "window", "mistral"],
)
def test_text_model_within_mistral3(bitmill, zoo, tmp_path, text):
    weights = read_weights(zoo("ministral3").path)
    wrapped = {f"language_model.{name}": array for name, array in weights.items()}
    folder = write_weights(tmp_path / "wrapped", {"model_type": "mistral3", "text_config": text}, wrapped)
    Example(folder, Oracle(write_weights(tmp_path / "plain", text, weights))).check(bitmill, "ref")


def test_devstral_in_fp8_with_one_scale_for_each_matrix(bitmill, zoo, tmp_path):
    config, weights, stored = CONFIGS["ministral3"], read_weights(zoo("ministral3").path), {}
    for name, array in weights.items():
        tensor = stored[f"language_model.{name}"] = torch.tensor(array)
        if name.endswith("_proj.weight"):
            scale, stem = (tensor.abs().max() / 400).bfloat16(), f"language_model.{name.removesuffix('weight')}"
            codes = (tensor / scale).to(torch.float8_e4m3fn)
            stored |= {f"{stem}weight": codes, f"{stem}weight_scale_inv": scale, f"{stem}activation_scale": 2 * scale}
            weights[name] = (codes.float() * scale.float()).numpy()
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    wrapped = {"model_type": "mistral3", "text_config": config, "quantization_config": scheme}
    folder = write_weights(tmp_path / "fp8", wrapped, {})
    save_file(stored, folder / "model.safetensors")
    Example(folder, Oracle(write_weights(tmp_path / "decoded", config, weights))).check(bitmill, "ref")


@pytest.mark.parametrize(
    ("changes", "cause"), [({"model_type": "mistral4"}, "mistral4"), ({"is_causal": False}, "is_causal")]
)
def test_other_text_models_within_mistral3(bitmill, tmp_path, changes, cause):
    config = {"model_type": "mistral3", "text_config": CONFIGS["ministral3"] | changes}
    assert cause in bitmill("inspect", write_weights(tmp_path / "model", config, {"w": [1.0]}))
