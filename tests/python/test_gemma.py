"""Gemma 3 and Gemma 4 against transformers in float32, on prompts longer than their window."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import TOLERANCE, Example, logits, needs_gpu, on_every_device
from tiny_gemma import CONFIGS, GemmaOracle, make_gemma, randomize_gemma
from tiny_models import VOCAB, read_weights, write_published, write_random, write_weights
from tokenizers import Tokenizer


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return cache(lambda family, kind: make_gemma(tmp_path_factory.mktemp(family), family, kind))


@pytest.mark.parametrize("kind", ["hf", "mlx"])
@pytest.mark.parametrize("family", CONFIGS)
def test_safetensors(bitmill, zoo, family, kind):
    zoo(family, kind).check(bitmill, "ref")
    zoo(family, kind).check(bitmill, "cpu", "--chunk", 7)


@pytest.mark.parametrize("chunk", [0, 1])
@pytest.mark.parametrize("family", CONFIGS)
@on_every_device
def test_gguf(bitmill, zoo, family, device, chunk):
    length = (3 if chunk else 12) if device == "sim" else None
    zoo(family, "Q4_K_M").check(bitmill, device, "--chunk", chunk, length=length)


@pytest.mark.parametrize("family", CONFIGS)
def test_apple_kernels(bitmill, zoo, family):
    zoo(family, "mlx").check(bitmill, "sim:apple", "--chunk", 10, length=11)


@pytest.mark.parametrize("family", CONFIGS)
def test_as_transformers_5_saves(bitmill, tmp_path, family):
    config = CONFIGS[family] | ({"query_pre_attn_scalar": 20} if family == "gemma3" else {})
    folder = write_random(tmp_path / "hf", config, torch.float32, randomize_gemma)
    assert not {"rope_theta", "global_head_dim"} & set(json.loads((folder / "config.json").read_text()))
    Example(folder, GemmaOracle(folder)).check(bitmill, "ref")


def test_unified(bitmill, tmp_path):
    config = CONFIGS["gemma4"] | {"model_type": "gemma4_unified_text"}
    del config["hidden_size_per_layer_input"]
    folder = write_published(tmp_path / "hf", config, fill=randomize_gemma)
    Example(folder, GemmaOracle(folder)).check(bitmill, "ref")


def test_defaults_that_published_configs_rely_on(bitmill, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 6, "sliding_window": 9}
    config = {"model_type": "gemma3_text", "vocab_size": VOCAB} | sizes
    folder = write_published(tmp_path / "hf", config, fill=randomize_gemma)
    Example(folder, GemmaOracle(folder)).check(bitmill, "ref")


def test_attention_scale_of_the_27b_gguf(bitmill, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 62, "head_dim": 16}
    make_gemma(tmp_path, "gemma3", "F32", **sizes, query_pre_attn_scalar=32 // 4).check(bitmill, "ref", length=12)


@needs_llama_cpp
@pytest.mark.parametrize("family", CONFIGS)
def test_converted_by_llama_cpp(bitmill, tmp_path, family):
    changes = {"num_hidden_layers": 6, "sliding_window_pattern": 6} if family == "gemma3" else {}
    example = make_gemma(tmp_path, family, "hf", **changes)
    actual = logits(bitmill, convert(example.path, tmp_path / "model.gguf"), range(30), "--device", "ref")
    expected = example.oracle.logits(range(30))[:, : actual.shape[1]]  # the converter drops rows that have no token
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < TOLERANCE["ref"]


@pytest.mark.parametrize("root", ["language_model.model.", "model.language_model."])
@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_text_model_within_a_multimodal_one(bitmill, zoo, tmp_path, family, root):
    example = zoo(family, "hf")
    weights = {root + name.removeprefix("model."): array for name, array in read_weights(example.path).items()}
    weights["vision_tower.encoder.layers.0.mlp.fc1.weight"] = np.ones((2, 2), np.float32)
    if family == "gemma4":  # published files keep these in the layers that share a cache
        weights[root + "layers.3.self_attn.k_proj.weight"] = np.ones((128, 128), np.float32)
    text = {key: value for key, value in CONFIGS[family].items() if key not in ("vocab_size", "tie_word_embeddings")}
    config = {"model_type": family, "text_config": text, "vision_config": {"hidden_size": 2}}
    Example(write_weights(tmp_path / "model", config, weights), example.oracle).check(bitmill, "ref")


@pytest.mark.parametrize(("device", "length"), [("cpu", 700), pytest.param("cuda", 2300, marks=needs_gpu)])
def test_a_prompt_that_wraps_the_windows_cache(bitmill, zoo, device, length):
    example = zoo("gemma4", "hf")
    ids = np.random.default_rng(2).integers(VOCAB, size=length).tolist()
    expected = example.oracle.logits(ids)
    errors = np.linalg.norm(logits(bitmill, example.path, ids, "--device", device, "-c", 4096) - expected, axis=1)
    assert (errors / np.linalg.norm(expected, axis=1)).max() < TOLERANCE[device]


def test_greedy_text_after_a_prompt_of_several_steps(bitmill, zoo):
    """Such steps skip the layers that share a cache, and the last keeps one row of the per-layer inputs."""
    example = zoo("gemma4", "hf")
    prompt = "".join(np.random.default_rng(3).choice(list("abcdefgxyz"), 150))
    tokenizer = Tokenizer.from_file(str(example.path / "tokenizer.json"))
    ids = tokenizer.encode(prompt).ids
    for _ in range(4):
        ids.append(int(example.oracle.logits(ids)[-1, : tokenizer.get_vocab_size()].argmax()))
    options = ("--raw", "-p", prompt, "-n", 4, "--temp", 0, "--ignore-eos", "--device", "ref")
    assert bitmill("run", example.path, *options) == tokenizer.decode(ids[-4:])


def test_bench_at_a_depth_that_the_ring_loses(bitmill, zoo):
    options = ("-p", 700, "-d", 20, "-n", 0, "-r", 1, "--json", "--device", "cpu")
    (row,) = json.loads(bitmill("bench", zoo("gemma3", "hf").path, *options))
    assert (row["tokens"], row["depth"]) == (700, 20)


def test_inspect_counts_a_window_once(bitmill, zoo):
    memory = json.loads(bitmill("inspect", zoo("gemma4", "hf").path, "--json", "--device", "cpu"))["memory"]
    # Two heads of K and V in f16, with their scales; two of four layers
    assert memory["kv_bytes"] == 2 * (9 * (4 * 32 + 8) + 512 * (4 * 64 + 8))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {"use_bidirectional_attention": True, "model_type": "gemma3"}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"num_kv_shared_layers": 4}),
        ("gemma4", {"rope_parameters": None}),
        ("gemma4", {"hidden_size_per_layer_input": -1}),
    ],
    ids=str,
)
def test_refused_config(bitmill, zoo, tmp_path, family, changes):
    folder = write_weights(tmp_path / "model", CONFIGS[family] | changes, read_weights(zoo(family, "hf").path))
    assert next(iter(changes)) in bitmill.error("logits", folder, "--ids", 1, "-o", tmp_path / "logits.npy")
