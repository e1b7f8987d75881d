"""Phi-3 against transformers in float32, on both sides of its original context."""

import json
import os
import subprocess
from functools import cache

import numpy as np
import pytest
import torch
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import TOLERANCE, Example, logits, on_every_device
from test_quantize_models import IDS, errors, last_logits_in_llama_cpp, mlx_logits, needs_llama_tools, quantized
from tiny_mlx import decode_mlx, write_mlx
from tiny_models import COMMON, LENGTH, Oracle, read_weights, write_published, write_random, write_weights

ORIGINAL = 24
FACTORS = {"short_factor": np.linspace(1, 2, 12).tolist(), "long_factor": np.linspace(1.5, 20, 12).tolist()}
PLAIN = COMMON | {"model_type": "phi3", "architectures": ["Phi3ForCausalLM"], "pad_token_id": None}
LONG = PLAIN | {
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": ORIGINAL,
    "rope_scaling": {"type": "longrope"} | FACTORS,
    "sliding_window": 1024,
}
CONFIGS = {
    "long": LONG,
    "window": PLAIN | {"sliding_window": 9, "tie_word_embeddings": True},
    "su": LONG | {"rope_scaling": {"type": "su", "attention_factor": 1.7} | FACTORS},
    "factor": LONG | {"rope_scaling": {"rope_type": "longrope", "factor": 3.0} | FACTORS},
}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    @cache
    def make(name):
        folder = write_published(tmp_path_factory.mktemp(name) / "hf", CONFIGS[name], torch.float32)
        return Example(folder, Oracle(folder))

    return make


def check_both_lengths(bitmill, example, device, *options):
    example.check(bitmill, device, "-c", LENGTH, *options)
    ids = example.oracle.example()[0][:ORIGINAL]
    expected = example.oracle.logits(ids)  # not the start of the longer sequence's, which takes the long factors
    actual = logits(bitmill, example.path, ids, "--device", device, *options)
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < TOLERANCE[device]


@on_every_device
def test_long_rope(bitmill, zoo, device):
    check_both_lengths(bitmill, zoo("long"), device)


@pytest.mark.parametrize("name", CONFIGS)
def test_settings_in_a_folder_and_in_gguf(bitmill, zoo, tmp_path, name):
    example = zoo(name)
    check_both_lengths(bitmill, example, "ref", "--chunk", 1)
    file = quantized(bitmill, example.path, tmp_path / "model.gguf", "F32")
    check_both_lengths(bitmill, Example(file, example.oracle), "ref")


def test_as_transformers_5_saves(bitmill, tmp_path):
    folder = write_random(tmp_path / "hf", LONG, torch.float32)
    check_both_lengths(bitmill, Example(folder, Oracle(folder)), "ref")


def test_the_short_factors_never_run_past_the_original_context(bitmill, zoo, tmp_path):
    path = zoo("long").path
    assert json.loads(bitmill("inspect", path, "--json"))["memory"]["context"] == ORIGINAL
    ids = ",".join(["1"] * (ORIGINAL + 1))
    assert "context" in bitmill.error("logits", path, "--ids", ids, "-o", tmp_path / "o.npy", "--device", "ref")


def test_converted_by_mlx_lm(bitmill, zoo, tmp_path):
    source = zoo("long").path
    folder = write_mlx(tmp_path / "mlx", source)
    decoded = write_weights(tmp_path / "decoded", LONG, decode_mlx(folder, read_weights(source)))
    check_both_lengths(bitmill, Example(folder, Oracle(decoded)), "ref")


@needs_llama_cpp
def test_converted_by_llama_cpp(bitmill, zoo, tmp_path):
    example = zoo("long")
    check_both_lengths(bitmill, Example(convert(example.path, tmp_path / "model.gguf"), example.oracle), "ref")


@needs_llama_cpp
def test_markers_of_the_published_vocabulary_swallow_spaces(bitmill):
    file = f"{os.environ['LLAMA_CPP_SOURCE']}/models/ggml-vocab-phi-3.gguf"
    text = "<|user|>\nHi there<|end|>\n<|assistant|>\n Yes<|endoftext|>\nNo"
    expected = subprocess.check_output(["llama-tokenize", "-m", file, "-p", text, "--ids", "--log-disable"])
    assert json.loads(bitmill("tokenize", file, "--file", "/dev/stdin", stdin=text.encode())) == json.loads(expected)


def test_our_folder_in_mlx_lm(bitmill, zoo, tmp_path):
    """It always takes the long factors, and a note says so."""
    file = quantized(bitmill, zoo("long").path, tmp_path / "model.gguf", "F32")
    for source in (zoo("long").path, file):
        folder = tmp_path / f"of {source.name}"
        assert b"short_factor" in bitmill.run("quantize", source, folder, "--format", "mlx-8").stderr
        assert errors(mlx_logits(folder), logits(bitmill, folder, IDS, "--device", "ref", "-c", LENGTH)).max() < 1e-3


@needs_llama_tools
def test_our_file_in_llama_cpp(bitmill, zoo, tmp_path):
    example = zoo("factor")
    file = quantized(bitmill, example.path, tmp_path / "model.gguf", "F32")
    assert errors(last_logits_in_llama_cpp(file), example.oracle.logits(IDS)[-1]) < 5e-3


@pytest.mark.parametrize(
    ("scaling", "cause"),
    [
        ({"type": "linear", "factor": 2.0}, "'linear'"),
        ({"type": "longrope"} | FACTORS | {"long_factor": [1.0]}, "long_factor"),
        ({"type": "longrope"} | FACTORS | {"short_factor": [0.0] * 12}, "short_factor"),
    ],
)
def test_refused_config(bitmill, zoo, tmp_path, scaling, cause):
    folder = write_weights(tmp_path / "model", LONG | {"rope_scaling": scaling}, read_weights(zoo("long").path))
    assert cause in bitmill.error("logits", folder, "--ids", 1, "-o", tmp_path / "logits.npy")
