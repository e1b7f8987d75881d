"""GPT-2 against transformers in float32."""

from functools import cache

import gguf
import numpy as np
import pytest
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import TOLERANCE, Example, download, logits, on_every_device
from tiny_gguf import add_tokenizer, finish_gguf, gguf_names, read_gguf
from tiny_mlx import decode_mlx, write_mlx
from tiny_models import END, VOCAB, Oracle, read_weights, write_published, write_weights

CONFIG = {
    "model_type": "gpt2",
    "architectures": ["GPT2LMHeadModel"],
    "vocab_size": VOCAB,
    "n_embd": 64,
    "n_layer": 2,
    "n_head": 2,
    "n_positions": 48,
    "n_ctx": 48,
    "layer_norm_epsilon": 1e-3,
    "bos_token_id": END,
    "eos_token_id": END,
}


def turned(weights):
    """Between the Conv1D layout of Hugging Face files and the usual one."""
    return {name: np.ascontiguousarray(array.T) if ".c_" in name else array for name, array in weights.items()}


def convert_to_gguf(path, weights):
    """Returns the weights as they decode."""
    names = gguf_names(gguf.MODEL_ARCH.GPT2, CONFIG["n_layer"], weights)
    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(CONFIG["n_layer"])
    writer.add_context_length(CONFIG["n_positions"])
    writer.add_embedding_length(CONFIG["n_embd"])
    writer.add_feed_forward_length(4 * CONFIG["n_embd"])
    writer.add_head_count(CONFIG["n_head"])
    writer.add_layer_norm_eps(CONFIG["layer_norm_epsilon"])
    add_tokenizer(writer)
    finish_gguf(writer, {names[name]: array for name, array in turned(weights).items()}, "Q8_0")
    stored = read_gguf(path)
    return turned({name: stored[target] for name, target in names.items()})


def make_gpt2(folder, kind):
    source = write_published(folder / "hf", CONFIG)
    if kind == "hf":
        return Example(source, Oracle(source))
    weights = read_weights(source)
    if kind == "gguf":
        path = folder / "model.gguf"
        decoded = convert_to_gguf(path, weights)
    else:  # mlx-lm reads only the published names, which have no prefix
        bare = {name.removeprefix("transformer."): array for name, array in weights.items()}
        path = write_mlx(folder / "mlx", write_weights(source, CONFIG, bare))
        stored = decode_mlx(path, ["model." + name for name in bare])
        decoded = turned(dict(zip(weights, stored.values(), strict=True)))
    return Example(path, Oracle(write_weights(folder / "decoded", CONFIG, decoded)))


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return cache(lambda kind: make_gpt2(tmp_path_factory.mktemp("gpt2"), kind))


@pytest.mark.parametrize("kind", ["hf", "mlx", "gguf"])
@on_every_device
def test_logits(bitmill, zoo, kind, device):
    zoo(kind).check(bitmill, device, length=12 if device == "sim" else None)
    zoo(kind).check(bitmill, device, "--chunk", 1, length=2 if device == "sim" else None)


def test_apple_kernels(bitmill, zoo):
    zoo("mlx").check(bitmill, "sim:apple", "--chunk", 10, length=11)


@needs_llama_cpp
def test_converted_by_llama_cpp(bitmill, zoo, tmp_path):
    Example(convert(zoo("hf").path, tmp_path / "model.gguf"), zoo("hf").oracle).check(bitmill, "ref")


def test_settings(bitmill, tmp_path):
    changes = {"n_inner": 96, "activation_function": "silu", "scale_attn_by_inverse_layer_idx": True}
    folder = write_published(tmp_path / "hf", CONFIG | changes)
    Example(folder, Oracle(folder)).check(bitmill, "ref")


def test_quantizing_turned_matrices(bitmill, zoo):
    assert TOLERANCE["ref"] < zoo("hf").error(bitmill, "ref", "--quantize", "Q8_0") < 4e-2


def test_the_context_ends_with_the_positions(bitmill, zoo):
    assert "48 learned positions" in bitmill.error("run", zoo("hf").path, "-p", "hi", "-c", 49)


def test_published_model(bitmill, tmp_path):
    folder = download("openai-community/gpt2", tmp_path)
    ids = [464, 412, 733, 417, 8765, 318, 287, 262, 1748, 286]  # The Eiffel Tower is in the city of
    expected = Oracle(folder).logits(ids)
    # GPT-2's logits share an offset of about -100, which would hide an error in what matters.
    spread = np.linalg.norm(expected - expected.mean(axis=1, keepdims=True))
    assert np.linalg.norm(logits(bitmill, folder, ids) - expected) / spread < TOLERANCE["cuda"]
