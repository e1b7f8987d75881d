"""Qwen3.8-Flash-Next and Qwen4 against transformers in float32, with a sparse budget far shorter than the prompt."""

from functools import cache

import mlx.core as mx
import numpy as np
import pytest
import torch
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import TOLERANCE, Example, logits, on_every_device
from safetensors.numpy import load_file
from safetensors.torch import save_file
from serving import CHAT, Server
from tie_oracle import TieOracle
from tiny_models import END, randomize, write_published, write_weights
from tiny_qwen3_5 import EXPERTS, HYBRID
from tokenizers import Tokenizer

STREAMS = HYBRID | {"hc_count": 3, "hc_lowrank": 32, "indexer_n_heads": 8, "indexer_kv_heads": 1}
STREAMS |= {"indexer_head_dim": 32, "indexer_budget": 8, "indexer_compress_ratio": 4}
NGRAMS = EXPERTS | {"ple_layer_ids": [3], "ple_embed_dim": 128, "ple_conv_kernel_size": 4, "ngram_size": 3}
NGRAMS |= {"heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 4, "output_gate_type": "sigmoid"}
CONFIGS = {
    "qwen4_exp": STREAMS | NGRAMS | {"model_type": "qwen4_exp_text", "architectures": ["Qwen4ExpForCausalLM"]},
    "qwen4": STREAMS
    | {"model_type": "qwen4_text", "architectures": ["Qwen4ForCausalLM"], "indexer_head_dim": 64}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 3000.0}},  # so the whole head turns
}


def fill(model):
    randomize(model)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-4, 1)
        elif name.endswith(("embed_tokens.weight", "ngram_embedding.weight")):
            weight.data.normal_()
        elif "norm" in name and "linear_attn" not in name:
            weight.data.sub_(1)


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    @cache
    def make(family):
        folder = write_published(tmp_path_factory.mktemp(family) / "hf", CONFIGS[family], torch.float32, fill)
        return Example(folder, TieOracle(folder))

    return make


@pytest.fixture(scope="module")
def flash(zoo):
    return zoo("qwen4_exp")


@on_every_device
def test_folder(bitmill, flash, device):
    flash.check(bitmill, device, length=20 if device == "sim" else None)
    flash.check(bitmill, device, "--chunk", 1, length=2 if device == "sim" else None)


def test_dense_qwen4(bitmill, zoo):
    zoo("qwen4").check(bitmill, "ref", "--chunk", 7)


def test_the_budget_matters(bitmill, flash, tmp_path):
    weights = load_file(flash.path / "model.safetensors")
    dense = write_weights(tmp_path / "dense", CONFIGS["qwen4_exp"] | {"indexer_budget": 64}, weights)
    assert Example(dense, flash.oracle).error(bitmill, "ref") > 10 * TOLERANCE["ref"]


def test_ngrams_start_again_after_an_end_token(bitmill, flash):
    ids = [5, 6, END, 7, 8, END, END, 9]
    np.testing.assert_allclose(
        logits(bitmill, flash.path, ids, "--device", "ref", "--chunk", 3), flash.oracle.logits(ids), atol=1e-3
    )


def test_qwen4_moe_as_mlx_vlm_stores_it(bitmill, flash, tmp_path):
    """In a multimodal folder, with the filters' axes swapped and the shards renamed and quantized."""
    plain, stored = load_file(flash.path / "model.safetensors"), {}
    for name, array in plain.items():
        own = "language_model." + name.replace("shard_", "shards.")
        stored[own] = mx.array(array.swapaxes(1, 2) if "conv1d" in name else array)
        if "shard_" in name:
            parts = mx.quantize(stored[own], group_size=32, bits=4)
            stored |= {
                own.replace("weight", end): part
                for end, part in zip(("weight", "scales", "biases"), parts, strict=True)
            }
            plain[name] = np.array(mx.dequantize(*parts, group_size=32, bits=4))
    assert any("shards.3.scales" in name for name in stored)
    config = {"model_type": "qwen4_moe", "text_config": CONFIGS["qwen4_exp"] | {"model_type": "qwen4_moe_text"}}
    folder = write_weights(tmp_path / "mlx", config | {"quantization": {"group_size": 32, "bits": 4}}, {})
    mx.save_safetensors(str(folder / "model.safetensors"), stored)
    Example(folder, TieOracle(write_weights(tmp_path / "decoded", CONFIGS["qwen4_exp"], plain))).check(bitmill, "ref")


def test_a_table_in_fp8_with_one_scale(bitmill, flash, tmp_path):
    plain, stored = load_file(flash.path / "model.safetensors"), {}
    for name, array in plain.items():
        stored[name] = torch.tensor(array)
        if "shard_" in name:
            stored[name] = (stored[name] * 8).to(torch.float8_e4m3fn)
            stored[name.split("shard_")[0] + "weight_scale"] = torch.tensor([1 / 8])
            plain[name] = stored[name].float().numpy() / 8
    folder = write_weights(tmp_path / "fp8", CONFIGS["qwen4_exp"], {})
    save_file(stored, folder / "model.safetensors")
    Example(folder, TieOracle(write_weights(tmp_path / "decoded", CONFIGS["qwen4_exp"], plain))).check(bitmill, "ref")


@needs_llama_cpp
def test_converted_by_llama_cpp(bitmill, flash, tmp_path):
    Example(convert(flash.path, tmp_path / "model.gguf", "--no-mtp"), flash.oracle).check(bitmill, "ref")


@pytest.mark.parametrize(("device", "tokens", "options"), [("ref", 12, ["--speculate", 3]), ("sim", 3, [])])
def test_greedy_text(bitmill, flash, device, tokens, options):
    """The host must know each token before its step, and a wrong guess must leave no trace."""
    tokenizer = Tokenizer.from_file(str(flash.path / "tokenizer.json"))
    prompt = "abcabdabc" * (tokens // 3)
    ids = tokenizer.encode(prompt).ids
    for _ in range(tokens):
        ids.append(int(flash.oracle.logits(ids)[-1, : tokenizer.get_vocab_size()].argmax()))
    options = [*options, "--raw", "-p", prompt, "-n", tokens, "--temp", 0, "--ignore-eos", "--device", device]
    assert bitmill("run", flash.path, *options) == tokenizer.decode(ids[-tokens:])


def test_a_cached_prefix_gives_the_same_answer(flash):
    request = {"messages": [{"role": "user", "content": "question " * 9}], "max_tokens": 6, "temperature": 0}
    with Server(flash.path, "--device", "ref", "-c", 256) as server:
        first, second = (server.answer(CHAT, request) for _ in range(2))
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > 64
    assert second["choices"] == first["choices"]


@pytest.mark.parametrize(
    "changes",
    [
        {"indexer_kv_heads": 2},
        {"indexer_compress_ratio": 3},
        {"indexer_head_dim": 48},
        {"ple_layer_ids": [1, 3]},
        {"ple_layer_ids": [4]},
        {"output_gate_type": "tanh"},
    ],
    ids=str,
)
def test_refused_config(bitmill, flash, tmp_path, changes):
    folder = write_weights(
        tmp_path / "model", CONFIGS["qwen4_exp"] | changes, load_file(flash.path / "model.safetensors")
    )
    assert next(iter(changes)) in bitmill.error("logits", folder, "--ids", 1, "-o", tmp_path / "logits.npy")
