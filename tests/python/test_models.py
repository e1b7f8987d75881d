"""Logits of every family, from every kind of file, on every device, against transformers in float32."""

import json
import re
import shutil
import subprocess
from functools import cache

import mlx.core as mx
import numpy as np
import pytest
import torch
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import K_SIZES, Example, logits, make_example, on_every_device
from tiny_gguf import decode_gguf, gguf_tensors, write_gguf
from tiny_models import FAMILIES, Oracle, config_of, read_weights, write_published, write_random, write_weights

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 3.0}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return cache(lambda family, kind: make_example(tmp_path_factory.mktemp(family), family, kind))


@pytest.mark.parametrize("kind", ["hf", "mlx", "Q4_K_M"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mistral"])
@on_every_device
def test_family(bitmill, zoo, family, kind, device):
    zoo(family, kind).check(bitmill, device)


@pytest.mark.parametrize("chunk", [1, 7])
@pytest.mark.parametrize(("family", "kind"), [("qwen2", "mlx"), ("qwen3_moe", "mlx")])
@on_every_device
def test_prompt_in_chunks(bitmill, zoo, family, kind, chunk, device):
    zoo(family, kind).check(bitmill, device, "--chunk", chunk)


@pytest.mark.parametrize("family", ["llama", "qwen3", "mixtral"])
@on_every_device
def test_decoding_k_formats(bitmill, zoo, family, device):
    zoo(family, "Q4_K_M").check(bitmill, device, "--chunk", 1, length=4 if device == "sim" else None)


@on_every_device
def test_nvfp4_takes_its_tensor_scales(bitmill, zoo, device):
    zoo("qwen3_moe", "NVFP4").check(bitmill, device)


@pytest.mark.parametrize("chunk", [0, 1])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_sm_80_kernels(bitmill, zoo, family, chunk):
    zoo(family, "mlx").check(bitmill, "sim:rtx", "--chunk", chunk, length=4 if chunk else None)


@pytest.mark.parametrize("chunk", [0, 1])
@on_every_device
def test_8_bit_cache(bitmill, zoo, device, chunk):
    example = zoo("llama", "hf")
    options = (bitmill, device, "--chunk", chunk)
    length = 6 if chunk and device == "sim" else None
    error = example.error(*options, "--kv-type", "int8", length=length)
    assert error < 2e-2
    if device != "ref":  # which keeps every cache in f32
        assert error > 2 * example.error(*options, length=length)


@on_every_device
def test_a_run_repeats_bit_for_bit(bitmill, zoo, device):
    runs = [logits(bitmill, zoo("mixtral", "mlx").path, range(5), "--device", device, "-t", t) for t in (1, 2)]
    assert np.array_equal(*runs)


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("llama", "hf", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
        ("llama", "hf", {"rope_scaling": LINEAR, "attention_bias": True, "mlp_bias": True}),
        ("llama", "F16", {"rope_scaling": LINEAR, "attention_bias": True, "head_dim": 48}),
        ("qwen3", "hf", {"rope_scaling": YARN}),
        ("qwen2", "Q8_0", {"rope_scaling": YARN}),
        ("qwen2", "hf", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}}),
        ("mistral", "hf", {"sliding_window": 9}),
        ("mistral", "mlx", {"sliding_window": 9}),
        ("mistral", "Q4_0", {}),
        ("mixtral", "hf", {"sliding_window": 17}),
        ("qwen2", "hf", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("qwen2", "BF16", {"use_sliding_window": False, "sliding_window": 9}),
        ("qwen3_moe", "hf", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_moe", "hf", {"decoder_sparse_step": 2}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_settings(bitmill, tmp_path, family, kind, changes):
    example = make_example(tmp_path, family, kind, **changes)
    example.check(bitmill, "ref")
    example.check(bitmill, "ref", "--chunk", 1)
    example.check(bitmill, "cpu", "--chunk", 11)


@pytest.mark.parametrize(
    "scheme",
    [
        {"q_bits": 3, "q_group_size": 32, "dtype": "float16"},
        {"q_bits": 8, "q_group_size": 128, "dtype": "float32"},  # leaves out the layers with rows of 192
        {"q_mode": "mxfp4"},
        {"quant_predicate": lambda path, _: "up_proj" not in path or {"group_size": 32, "bits": 6}},
    ],
    ids=["3-bit", "partly", "mxfp4", "gate-unlike-up"],
)
def test_mlx_schemes(bitmill, tmp_path, scheme):
    example = make_example(tmp_path, "llama", "mlx", scheme)
    for name in ("ref", "cpu"):
        example.check(bitmill, name)
    example.check(bitmill, "sim", length=3)


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {"rope_scaling": LLAMA3}, {"max_shard_size": "300KB"}),
        ("llama", {"rope_scaling": LINEAR}, {}),
        ("qwen3", {"rope_scaling": YARN}, {}),
        ("qwen3_moe", {}, {"save_original_format": False}),
        ("mixtral", {}, {"save_original_format": False}),
    ],
    ids=["sharded", "linear", "yarn", "fused-qwen3_moe", "fused-mixtral"],
)
def test_as_transformers_5_saves(bitmill, tmp_path, family, changes, options):
    folder = write_random(tmp_path / "hf", config_of(family, **changes), torch.float32, **options)
    assert "rope_theta" not in json.loads((folder / "config.json").read_text())
    Example(folder, Oracle(folder)).check(bitmill, "ref")


def test_gguf_with_llama3_divisors_in_shards(bitmill, tmp_path):
    config = config_of("llama", rope_scaling=LLAMA3)
    source = write_published(tmp_path / "hf", config)
    oracle = Oracle(source)
    plain = config["rope_theta"] ** -np.linspace(0, 1, 16, endpoint=False)
    divisors = (plain / oracle.model.model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    tensors = gguf_tensors(config, read_weights(source)) | {"rope_freqs.weight": divisors}
    write_gguf(tmp_path / "mon modèle.gguf", config, tensors, "F32", split_max_tensors=8)
    Example(tmp_path / "mon modèle-00002-of-00003.gguf", oracle).check(bitmill, "ref")


def test_old_mixtral_gguf_with_a_tensor_for_each_expert(bitmill, zoo, tmp_path):
    example, config = zoo("mixtral", "hf"), config_of("mixtral")
    tensors = gguf_tensors(config, read_weights(example.path))
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{e}"): matrix for e, matrix in enumerate(tensors.pop(name))}
    Example(write_gguf(tmp_path / "model.gguf", config, tensors, "F32"), example.oracle).check(bitmill, "ref")


@pytest.mark.parametrize("place", ["experts.{e}.{role}", "experts.{roles}", "switch_mlp.{roles}"])
def test_mlx_experts_one_by_one_or_fused(bitmill, zoo, tmp_path, place):
    example = zoo("qwen3_moe", "mlx")
    folder = shutil.copytree(example.path, tmp_path / "model", ignore=shutil.ignore_patterns("model.*"))
    pieces = {}
    for name, array in sorted(mx.load(str(example.path / "model.safetensors")).items()):  # gate before up
        found = re.fullmatch(r"(.*)switch_mlp\.(\w+)(_proj\.\w+)", name)
        if not found:
            pieces[name] = [array]
            continue
        for e, part in enumerate(array if "{e}" in place else [array]):
            middle = place.format(e=e, role=found[2], roles="down" if found[2] == "down" else "gate_up")
            pieces.setdefault(found[1] + middle + found[3], []).append(part)
    stored = {name: mx.concatenate(parts, 1) if len(parts) > 1 else parts[0] for name, parts in pieces.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), stored)
    assert np.array_equal(*(logits(bitmill, path, range(9), "--device", "ref") for path in (folder, example.path)))


def test_a_head_of_its_own_although_the_config_ties_it(bitmill, zoo, tmp_path):
    config, weights = config_of("llama", tie_word_embeddings=True), read_weights(zoo("llama", "hf").path)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    copied = write_weights(tmp_path / "copied", config, weights)
    weights["lm_head.weight"][-1] += 1  # as after training one new token
    own = write_weights(tmp_path / "own", config, weights)
    oracle = Oracle(own)
    Example(own, oracle).check(bitmill, "ref")
    bitmill("quantize", own, tmp_path / "own.gguf", "--format", "F32")
    Example(tmp_path / "own.gguf", oracle).check(bitmill, "ref")
    sizes = [json.loads(bitmill("inspect", model, "--json"))["memory"]["weight_bytes"] for model in (own, copied)]
    assert sizes[0] - sizes[1] == weights["lm_head.weight"].nbytes


def test_quantizing_at_load(bitmill, zoo):
    example = zoo("llama", "hf")
    exact, fine, coarse = (
        example.error(bitmill, "ref", *options) for options in ([], ["--quantize", "Q8_0"], ["--quantize", "mlx-4"])
    )
    assert exact < fine / 4
    assert fine < 4e-2 < coarse < 0.5


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_converted_and_quantized_by_llama_cpp(bitmill, tmp_path, family):
    config = config_of(
        family, **K_SIZES, **{"llama": {"rope_scaling": LLAMA3}, "qwen3": {"rope_scaling": YARN}}.get(family, {})
    )
    source = write_published(tmp_path / "hf", config)
    wide, path = convert(source, tmp_path / "f32.gguf"), tmp_path / "model.gguf"
    subprocess.run(["llama-quantize", wide, path, "Q4_K_M"], check=True)
    Example(wide, Oracle(source)).check(bitmill, "ref")
    decoded = write_weights(tmp_path / "decoded", config, decode_gguf(path, config, read_weights(source)))
    example = Example(path, Oracle(decoded))
    for name in ("ref", "cpu", "sim"):
        example.check(bitmill, name)
