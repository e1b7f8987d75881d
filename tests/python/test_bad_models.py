"""A model or a request that cannot run gets one line that names the cause, and exit 1."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from tiny_gguf import gguf_tensors, write_gguf
from tiny_models import VOCAB, config_of, read_weights, write_published, write_tokenizer, write_weights

CONFIG = config_of("qwen3_moe", mlp_only_layers=[0])
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return write_published(tmp_path_factory.mktemp("good"), CONFIG)


@pytest.fixture
def refusal(bitmill, tmp_path):
    """The error of `logits`, which must leave an earlier output as it was."""

    def run(model, *options, ids="1,2"):
        output = tmp_path / "logits.npy"
        output.write_bytes(b"\x93NUMPY earlier")
        line = bitmill.error("logits", model, "--ids", ids, "-o", output, "-t", 1, *options)
        assert output.read_bytes() == b"\x93NUMPY earlier"
        return line

    return run


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "'mamba' is not supported"),
        ({"model_type": None}, "model_type"),
        ({"hidden_size": 256}, "shape"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": VOCAB + 1}, "embed_tokens"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "model.layers.2"),
        ({"num_hidden_layers": -1}, "num_hidden_layers"),
        ({"head_dim": 20}, "head_dim"),
        ({"num_experts": 2**40}, "num_experts"),
        ({"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"is_causal": False}, "is_causal"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "factor"),
    ],
    ids=str,
)
def test_config(good, refusal, tmp_path, changes, cause):
    folder = shutil.copytree(good, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("name", "array"),
    [
        (UP, None),
        (UP, np.zeros((128, 192), np.float32)),
        (UP, np.zeros((192, 128), np.int64)),
        ("lm_head.weight", None),
        ("score.weight", np.zeros((1, 128), np.float32)),
        ("model.layers.1.mlp.experts.5.down_proj.weight", None),
        ("model.layers.1.mlp.shared_expert.up_proj.weight", np.zeros((8, 128), np.float32)),
    ],
    ids=["missing", "transposed", "integers", "no-head", "classifier", "no-expert", "unknown"],
)
def test_tensor(good, refusal, tmp_path, name, array):
    weights = {key: value for key, value in (read_weights(good) | {name: array}).items() if value is not None}
    assert name in refusal(write_weights(tmp_path / "model", CONFIG, weights))


def test_gguf(refusal, tmp_path):
    config = config_of("llama")
    tensors = gguf_tensors(config, read_weights(write_published(tmp_path / "hf", config)))
    path = tmp_path / "model.gguf"
    assert "'rwkv6' is not supported" in refusal(write_gguf(path, config, tensors, "F16", named="rwkv6"))
    tensors["blk.0.attn_k.weight"] = tensors["blk.0.attn_k.weight"][:-1]
    assert "blk.0.attn_k.weight has the shape" in refusal(write_gguf(path, config, tensors, "F16"))
    path.write_bytes(path.read_bytes()[:-1000])
    assert "cut off" in refusal(path)


def test_cut_off_safetensors(good, refusal, tmp_path):
    file = shutil.copytree(good, tmp_path / "model") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    assert "cut off" in refusal(file.parent)


@pytest.mark.parametrize("token", [VOCAB, -1, 2**32 + 1])
def test_token_out_of_range(good, refusal, token):
    assert f"token id {token} is out of range" in refusal(good, ids=f"1,{token}")


def test_prompt_longer_than_the_context(bitmill, good, refusal):
    assert "has 5 tokens, but the context holds 4" in refusal(good, "-c", 4, ids="1,2,3,4,5")
    assert "has 600 tokens, but the context holds 512" in bitmill.error("run", good, "--raw", "-p", "x" * 600)


@pytest.mark.parametrize("device", ["ref", "cpu", "sim"])
def test_too_little_memory(good, refusal, device):
    line = refusal(good, "-c", 2**30, "--device", device)
    assert "GiB of KV cache" in line
    assert "would fit" in line


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no NVIDIA GPU")
def test_no_driver_is_no_fallback(good, refusal):
    assert "driver" in refusal(good, "--device", "cuda")


@pytest.mark.parametrize("option", ["--device", "--quantize"])
def test_unknown_name(good, refusal, option):
    assert "Q9_Z" in refusal(good, option, "Q9_Z")


def test_no_tokenizer(bitmill, good, tmp_path):
    folder = shutil.copytree(good, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "tokenizer" in bitmill.error("run", folder, "-p", "hi")


def test_nothing_to_work_on(bitmill, good, tmp_path):
    assert "no tokens" in bitmill.error("run", good, "--raw", "-p", "")
    (tmp_path / "text").write_text("x")
    assert "at least 2" in bitmill.error("perplexity", good, "--file", tmp_path / "text")


@pytest.mark.parametrize("options", [("--temp", -1), ("--top-p", 2), ("-n", "many"), ("--raw", "--system", "x")])
def test_command_line(bitmill, good, options):
    assert options[0] in bitmill.error("run", good, "-p", "hi", *options, code=2)


@pytest.mark.parametrize("outside", ["../pooling", "a/../../pooling", "{}/pooling"])
def test_a_module_outside_the_folder(bitmill, tmp_path, outside):
    folder = tmp_path / "model"
    bert = transformers.BertConfig(vocab_size=8, hidden_size=32, num_hidden_layers=1, num_attention_heads=1)
    transformers.BertModel(bert).save_pretrained(folder)
    write_tokenizer(folder)
    (tmp_path / "pooling").mkdir()
    (tmp_path / "pooling/config.json").write_text('{"pooling_mode": "mean"}')
    (folder / "modules.json").write_text(json.dumps([{"type": "m.Pooling", "path": outside.format(tmp_path)}]))
    assert "outside its folder" in bitmill.error("embed", folder, "--file", "/dev/stdin", stdin=b"a")
