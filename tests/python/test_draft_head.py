"""Draft heads of Qwen3.5 and Qwen3-Next: their logits against transformers, where they are found, and bad ones."""

import re
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from llama_cpp_tools import convert, needs_llama_cpp
from mock_hub import REPO, MockHub
from model_zoo import TOLERANCE, logits, needs_gpu
from tiny_models import VOCAB, Oracle, read_weights, write_published, write_tokenizer, write_weights
from tiny_qwen3_5 import CONFIGS, FULL, LINEAR, randomize_qwen
from transformers.modeling_layers import MtpLayer

IDS = np.random.default_rng(3).integers(VOCAB, size=40).tolist()
UNTIED = {"tie_word_embeddings": False}  # a random model that is tied only repeats its last token
NORMS = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}


@dataclass
class Headed:
    """A folder with a head, the same without, and the head's logits for `IDS` by transformers."""

    path: Path
    bare: Path
    expected: np.ndarray


@torch.no_grad()
def make_headed(folder, family, **changes):
    config = CONFIGS[family] | {"mtp_num_hidden_layers": 1} | UNTIED | changes
    bare = write_published(folder / "bare", config, fill=randomize_qwen)
    donor = write_published(
        folder / "layer", config | {"num_hidden_layers": 1, "layer_types": [FULL]}, fill=randomize_qwen
    )
    model, layer = Oracle(bare).model, Oracle(donor).model.model
    head = MtpLayer(layer.config, type(layer.layers[0]), type(layer.norm), 0)
    head.mtp_block = layer.layers[0]
    weights = {name.replace("model.", "mtp."): w for name, w in read_weights(donor).items() if ".layers." in name}
    weights["mtp.fc.weight"] = head.eh_proj.weight.numpy()
    for ours, published in NORMS.items():
        weights[f"mtp.{published}.weight"] = getattr(head, ours).weight.normal_(0, 0.25).numpy()
    path = write_weights(folder / "headed", config, read_weights(bare) | weights)
    write_tokenizer(path)

    ids = torch.tensor([IDS])
    hidden = model.model(ids).last_hidden_state[:, :-1]
    positions = torch.arange(1, len(IDS))[None]
    rotation = layer.rotary_emb(hidden, positions if family == "qwen3_next" else positions.expand(3, 1, -1))
    mask = torch.full((len(IDS) - 1,) * 2, -torch.inf).triu(1)[None, None]
    output = head(model.model.embed_tokens(ids[:, 1:]), hidden, rotation, mask, positions, None)
    return Headed(path, bare, model.lm_head(output)[0].numpy())


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return cache(lambda family="qwen3_5": make_headed(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def published(headed, tmp_path_factory):
    """A model and its head in two files, as llama.cpp's converter makes them."""
    folder = tmp_path_factory.mktemp("published")
    model = convert(headed().path, folder / "m-F32.gguf", "--no-mtp")
    return model, convert(headed().path, folder / "mtp-m-F32.gguf", "--mtp")


def error(bitmill, example, model, *options):
    actual = logits(bitmill, model, IDS, "--draft-head", *options)
    return np.linalg.norm(actual - example.expected) / np.linalg.norm(example.expected)


def answer(bitmill, model, *options, speculate=3, temperature=2, device="cpu"):
    """The text, the number of right guesses, and the notes. A random head is right often, by the shared noise."""
    settings = (
        "--temp",
        temperature,
        "--seed",
        1,
        "-n",
        40,
        "--ignore-eos",
        "--deterministic",
        "--device",
        device,
        "-t",
        1,
    )
    result = bitmill.run(
        "run", model, "-p", "hello", *settings, *options, *(("--speculate", speculate) if speculate else ())
    )
    assert result.returncode == 0, result.stderr
    guessed = re.search(rb"(\d+) of \d+ guesses", result.stderr)
    return result.stdout, int(guessed[1]) if guessed else 0, result.stderr.decode()


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("device", ["ref", "cpu", pytest.param("cuda", marks=needs_gpu)])
def test_logits_whole_and_in_chunks(bitmill, headed, family, device):
    for chunk in (0, 3):
        assert (
            error(bitmill, headed(family), headed(family).path, "--device", device, "--chunk", chunk)
            < TOLERANCE[device]
        )


@pytest.mark.parametrize("family", CONFIGS)
def test_it_changes_no_text(bitmill, headed, family):
    text, right, _ = answer(bitmill, headed(family).path)
    assert right > 10
    assert (text, 0) == answer(bitmill, headed(family).path, speculate="off")[:2]


@pytest.mark.parametrize("devices", ["ref,ref", "ref,ref,ref"])
def test_it_guesses_the_same_on_several_devices(bitmill, headed, devices):
    path = headed("qwen3_5_moe").path
    assert answer(bitmill, path, device=devices)[:2] == answer(bitmill, path, device="ref")[:2]


def test_it_is_used_by_default_where_it_is_small_beside_the_model(bitmill, tmp_path):
    deep = make_headed(
        tmp_path, "qwen3_5", num_hidden_layers=10, layer_types=[LINEAR, FULL] * 5, tie_word_embeddings=True
    )
    text, right, _ = answer(bitmill, deep.path, speculate=None, temperature=30)
    assert right > 5
    assert (text, 0) == answer(bitmill, deep.bare, speculate=None, temperature=30)[:2]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_quantize_keeps_it(bitmill, headed, tmp_path, family):
    bitmill("quantize", headed(family).path, tmp_path / "first.gguf", "--format", "F32")
    bitmill("quantize", tmp_path / "first.gguf", tmp_path / "second.gguf", "--format", "F32")
    assert error(bitmill, headed(family), tmp_path / "second.gguf", "--device", "ref") < TOLERANCE["ref"]


@needs_llama_cpp
def test_a_file_beside_the_model_is_found(bitmill, headed, published):
    assert error(bitmill, headed(), published[0], "--device", "ref") < TOLERANCE["ref"]


@needs_llama_cpp
def test_a_hub_name_fetches_it_once(bitmill, published, tmp_path, monkeypatch):
    hub = MockHub()
    hub.files = {"m-Q8_0.gguf": published[0].read_bytes(), "MTP/m-MTP-Q8_0.gguf": published[1].read_bytes()}
    hub.files |= {"MTP/m-MTP-BF16.gguf": b"larger", "mtp-other-Q8_0.gguf": b"of another model"}
    hub.adopt(monkeypatch, tmp_path / "hf")
    try:
        bitmill("pull", REPO)
        hub.requests.clear()
        assert answer(bitmill, REPO)[1] > 10
        assert not hub.requests
    finally:
        hub.close()


@needs_llama_cpp
def test_a_broken_one_is_left_out_unless_it_is_named(bitmill, published, tmp_path):
    model = shutil.copy(published[0], tmp_path)
    text, right, _ = answer(bitmill, model, "--draft", published[1])
    assert right > 10
    cut = tmp_path / published[1].name
    cut.write_bytes(published[1].read_bytes()[:-1000])
    same, _, notes = answer(bitmill, model)
    assert same == text
    assert f"running without the draft head: {cut}" in notes
    assert cut.name in bitmill.error("run", model, "--draft", cut, "-p", "hello")


@needs_llama_cpp
def test_one_of_another_model_is_refused(bitmill, headed, published, tmp_path):
    assert "its architecture is qwen35" in bitmill.error(
        "run", headed("qwen3_next").bare, "--draft", published[1], "-p", "a"
    )
    wider = write_published(tmp_path / "wider", CONFIGS["qwen3_5"] | {"hidden_size": 160})
    assert "its hidden size is 128, and the model's is 160" in bitmill.error(
        "run", wider, "--draft", published[1], "-p", "a"
    )


def test_a_damaged_one_inside_is_left_out(bitmill, headed, tmp_path):
    weights = read_weights(headed().path)
    folder = write_weights(
        tmp_path / "m", CONFIGS["qwen3_5"], weights | {"mtp.fc.weight": weights["mtp.fc.weight"][:9]}
    )
    write_tokenizer(folder)
    text, _, notes = answer(bitmill, folder)
    assert text == answer(bitmill, headed().bare)[0]
    assert "mtp.fc.weight has the shape" in notes
    assert "has no draft head" in bitmill.error(
        "logits", headed().bare, "--ids", "1,2", "--draft-head", "-o", tmp_path / "a"
    )
