"""Qwen3.5 and Qwen3-Next against transformers in float32."""

import json
from functools import cache

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import TOLERANCE, Example, logits, needs_gpu
from serving import CHAT, Server
from tiny_models import VOCAB, Oracle, read_weights, write_published, write_random, write_weights
from tiny_qwen3_5 import (
    CONFIGS,
    FULL,
    LINEAR,
    ROPE,
    GgufLayout,
    fuse_experts,
    make_qwen,
    randomize_qwen,
    write_multimodal,
    write_qwen_gguf,
)
from tokenizers import Tokenizer


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return cache(lambda family, kind: make_qwen(tmp_path_factory.mktemp(family), family, kind))


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", ["hf", "mlx", "Q4_K_M"])
@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("device", ["ref", "cpu", pytest.param("cuda", marks=needs_gpu)])
def test_whole_in_chunks_and_token_by_token(bitmill, zoo, family, kind, device):
    for chunk in (0, 7, 1):
        zoo(family, kind).check(bitmill, device, "--chunk", chunk)


@pytest.mark.parametrize(("chunk", "length"), [(0, 20), (3, 7), (1, 5)])
@pytest.mark.parametrize(("family", "kind"), [("qwen3_5", "hf"), ("qwen3_5_moe", "Q4_K_M"), ("qwen3_next", "mlx")])
def test_in_the_checker(bitmill, zoo, family, kind, chunk, length):
    zoo(family, kind).check(bitmill, "sim", "--chunk", chunk, length=length)


def test_apple_kernels(bitmill, zoo):
    zoo("qwen3_5_moe", "mlx").check(bitmill, "sim:apple", "--chunk", 3, length=7)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_text_model_within_a_multimodal_one(bitmill, zoo, tmp_path, family):
    example = zoo(family, "hf")
    folder = write_multimodal(tmp_path / "model", CONFIGS[family], fuse_experts(read_weights(example.path)))
    Example(folder, example.oracle).check(bitmill, "ref")


@pytest.mark.parametrize("family", CONFIGS)
def test_as_transformers_5_saves(bitmill, tmp_path, family):
    folder = write_random(tmp_path / "hf", CONFIGS[family], torch.float32, randomize_qwen, save_original_format=False)
    Example(folder, Oracle(folder)).check(bitmill, "ref")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", {"attention_bias": True, "linear_conv_kernel_dim": 2, "layer_types": [FULL, LINEAR, FULL]}),
        ("qwen3_5", {"linear_num_value_heads": 2, "linear_value_head_dim": 48, "layer_types": None}),
        ("qwen3_5", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        (
            "qwen3_5",
            {"rope_parameters": ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
        ),
        ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [1], "linear_key_head_dim": 16}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_settings(bitmill, tmp_path, family, changes):
    example = make_qwen(tmp_path, family, "hf", **changes)
    example.check(bitmill, "ref")
    example.check(bitmill, "cpu", "--chunk", 11)


def test_gguf_from_an_earlier_converter(bitmill, tmp_path):
    make_qwen(tmp_path, "qwen3_5", "Q8_0", current=False, linear_value_head_dim=16).check(bitmill, "ref")


def test_first_qwen3_next_gguf_files_with_rows_as_published(bitmill, zoo, tmp_path):
    example, config = zoo("qwen3_next", "hf"), CONFIGS["qwen3_next"]
    weights = read_weights(example.path)
    tensors = GgufLayout(config, weights, merged=False).encode(weights)
    for layer in (0, 2):
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        tensors[f"blk.{layer}.ssm_in.weight"] = weights[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
    Example(write_qwen_gguf(tmp_path / "model.gguf", config, tensors, "F32"), example.oracle).check(bitmill, "ref")


def test_gguf_with_q_k_and_v_in_one_tensor(bitmill, zoo, tmp_path):
    example, config = zoo("qwen3_5", "hf"), CONFIGS["qwen3_5"]
    weights = read_weights(example.path)
    tensors = GgufLayout(config, weights, merged=False).encode(weights)
    tensors["blk.1.attn_qkv.weight"] = np.concatenate([tensors.pop(f"blk.1.attn_{part}.weight") for part in "qkv"])
    Example(write_qwen_gguf(tmp_path / "model.gguf", config, tensors, "F32"), example.oracle).check(bitmill, "ref")


def test_mlx_with_formats_that_cannot_be_joined(bitmill, tmp_path):
    def scheme(path, _):
        return "in_proj_a" not in path and ("shared_expert" not in path or {"group_size": 32, "bits": 8})

    example = make_qwen(tmp_path, "qwen3_5_moe", "mlx", mlx_scheme={"quant_predicate": scheme})
    example.check(bitmill, "ref")
    example.check(bitmill, "cpu", "--chunk", 1)
    example.check(bitmill, "sim", "--chunk", 1, length=2)


@pytest.mark.parametrize("family", CONFIGS)
def test_mlx_lm_reads_its_folder_the_same_way(bitmill, zoo, family):
    example = zoo(family, "mlx")
    ids, _ = example.oracle.example()
    model, _ = mlx_lm.load(str(example.path))
    model.set_dtype(mx.float32)
    expected = np.array(model(mx.array([ids[:12]]))[0])
    assert distance(logits(bitmill, example.path, ids[:12], "--device", "ref"), expected) < TOLERANCE["ref"]


@needs_llama_cpp
@pytest.mark.parametrize("family", CONFIGS)
def test_converted_by_llama_cpp(bitmill, zoo, tmp_path, family):
    example = zoo(family, "hf")
    Example(convert(example.path, tmp_path / "model.gguf", "--no-mtp"), example.oracle).check(bitmill, "ref")


@pytest.mark.parametrize(("device", "length"), [("cpu", 700), pytest.param("cuda", 2300, marks=needs_gpu)])
def test_a_prompt_of_several_steps(bitmill, zoo, device, length):
    example = zoo("qwen3_5", "hf")
    ids = np.random.default_rng(2).integers(VOCAB, size=length).tolist()
    expected = example.oracle.logits(ids)
    errors = np.linalg.norm(logits(bitmill, example.path, ids, "--device", device, "-c", 4096) - expected, axis=1)
    assert (errors / np.linalg.norm(expected, axis=1)).max() < TOLERANCE[device]


@pytest.mark.parametrize("device", ["ref", pytest.param("cuda", marks=needs_gpu)])
def test_greedy_text(bitmill, tmp_path, device):
    """Steps that need no logits must still update the last layer's state."""
    folder = write_published(tmp_path / "hf", CONFIGS["qwen3_5"] | {"tie_word_embeddings": False}, fill=randomize_qwen)
    oracle, tokenizer = Oracle(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = "".join(np.random.default_rng(3).choice(list("abcdefgxyz"), 130))
    ids = tokenizer.encode(prompt).ids
    for _ in range(6):
        ids.append(int(oracle.logits(ids)[-1, : tokenizer.get_vocab_size()].argmax()))
    options = ("--raw", "-p", prompt, "-n", 6, "--temp", 0, "--ignore-eos", "--device", device)
    assert bitmill("run", folder, *options) == tokenizer.decode(ids[-6:])


def test_conversations_that_outnumber_the_slots_keep_their_histories(zoo, tmp_path):
    """As in Qwen's own template, an answer in the history lacks the reasoning that its prompt opened."""
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: <think></think>{% endif %}"
    )
    chats = [[{"role": "user", "content": f"{i} " + "question " * 30}] for i in range(8)]
    sent = [0] * len(chats)
    with Server(zoo("qwen3_5", "hf").path, "--parallel", 4, "-c", 1024, "--template", template) as server:
        for _ in range(3):
            for i, chat in enumerate(chats):
                usage = server.answer(CHAT, {"messages": chat, "max_tokens": 4})["usage"]
                assert usage["prompt_tokens_details"]["cached_tokens"] >= 0.9 * sent[i]
                sent[i] = usage["prompt_tokens"]
                chat += [{"role": "assistant", "content": "yes"}, {"role": "user", "content": "and then?"}]


def test_bench_keeps_the_states_of_a_batch(bitmill, zoo):
    options = ("-p", 0, "-n", 64, "-d", "100,128", "-b", "1,4", "-r", 2, "--json", "--device", "cpu", "-t", 1)
    assert len(json.loads(bitmill("bench", zoo("qwen3_5", "hf").path, *options))) == 4


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": [LINEAR, "sliding_attention", LINEAR]},
        {"linear_key_head_dim": 24},
        {"linear_value_head_dim": 512},
        {"linear_num_key_heads": 4},
        {"linear_conv_kernel_dim": 9},
        {"hidden_act": "gelu"},
        {"shared_expert_intermediate_size": 0},
    ],
    ids=str,
)
def test_refused_config(bitmill, zoo, tmp_path, changes):
    weights = read_weights(zoo("qwen3_5_moe", "hf").path)
    folder = write_weights(tmp_path / "model", CONFIGS["qwen3_5_moe"] | changes, weights)
    assert next(iter(changes)) in bitmill.error("logits", folder, "--ids", 1, "-o", tmp_path / "logits.npy")
