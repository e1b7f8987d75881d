"""DFlash drafts, against the same network in transformers, which has it as Muse-Glimmer's assistant."""

import json
import shutil

import numpy as np
import pytest
import torch
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import TOLERANCE, logits, needs_gpu
from safetensors.torch import load_file, save_file
from test_draft_head import UNTIED, answer
from tiny_models import VOCAB, Oracle, config_of, randomize, read_weights, write_published
from tiny_qwen3_5 import CONFIGS, FULL, LINEAR, randomize_qwen
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel

BLOCK, MASK, WINDOW, TAPS = 6, VOCAB - 2, 9, [0, 2]
IDS = np.random.default_rng(3).integers(VOCAB, size=40).tolist()
SLIDING = {"layer_types": ["sliding_attention", FULL], "sliding_window": WINDOW, "use_sliding_window": True}
DRAFT = config_of("qwen3", head_dim=32, rope_theta=500.0, architectures=["DFlashDraftModel"]) | {
    "block_size": BLOCK,
    "num_target_layers": 4,
    "dflash_config": {"mask_token_id": MASK, "target_layer_ids": TAPS},
}
# What the config adds, and for each layer its window and whether it is causal.
FORMS = {
    "full": ({}, [(None, False), (None, False)]),
    "sliding": (SLIDING, [(WINDOW, True), (None, False)]),
    "both_ways": (SLIDING | {"is_causal": False}, [(WINDOW, False), (None, False)]),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = CONFIGS["qwen3_5"] | UNTIED | {"num_hidden_layers": 4, "layer_types": [LINEAR, FULL] * 2}
    return write_published(tmp_path_factory.mktemp("dflash") / "model", config, fill=randomize_qwen)


def mask_of(first, end, window, causal):
    behind = torch.arange(first, end)[:, None] - torch.arange(end)
    hidden = (behind.abs() >= (window or end)) | ((behind < 0) & causal)
    return torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf)[None, None]


def make_draft():
    sizes = {key: DRAFT[key] for key in DRAFT if key.startswith(("hidden", "inter", "num_", "head", "rms", "rope"))}
    config = MuseGlimmerAssistantConfig(**sizes, layer_types=SLIDING["layer_types"], target_layer_ids=TAPS)
    config._attn_implementation = "eager"
    torch.manual_seed(0)
    draft = MuseGlimmerAssistantModel(config).eval()
    randomize(draft)
    return draft


def published(draft):
    """Its weights, under the names that DFlash's makers give them."""
    weights = draft.state_dict()
    return {name.removeprefix("encoder.").replace("output_norm_enc", "hidden_norm"): weights[name] for name in weights}


@torch.no_grad()
def write_dflash(folder, model, form="full"):
    """Returns the logits of its blocks, one after another, on `IDS` but the last."""
    settings, kinds = FORMS[form]
    draft = make_draft()
    folder.mkdir()
    save_file(published(draft), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(DRAFT | settings))

    target = Oracle(model).model
    outputs = target(torch.tensor([IDS]), output_hidden_states=True).hidden_states[1:]
    stream = torch.cat([outputs[layer] for layer in TAPS], -1)
    rows = []
    for first in range(0, len(IDS) - 1, BLOCK):
        end = min(first + BLOCK, len(IDS) - 1)
        block = target.get_input_embeddings()(torch.tensor([[IDS[first]] + [MASK] * (end - first - 1)]))
        masks = {name: mask_of(first, end, *kind) for name, kind in zip(draft.config.layer_types, kinds, strict=True)}
        rows.append(target.lm_head(draft(block, stream[:, :first], masks, use_cache=False).last_hidden_state)[0])
    return torch.cat(rows).numpy()


def error(bitmill, model, draft, expected, device="ref"):
    actual = logits(bitmill, model, IDS, "--draft-head", "--draft", draft, "--device", device)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def draft(model):
    return model.with_name("draft"), write_dflash(model.with_name("draft"), model)


@pytest.mark.parametrize(
    ("form", "device"),
    [
        *((form, "ref") for form in FORMS),
        ("sliding", "cpu"),
        ("sliding", "ref,ref"),
        ("sliding", "ref,ref,ref"),
        pytest.param("sliding", "cuda", marks=needs_gpu),
    ],
)
def test_logits(bitmill, model, tmp_path, form, device):
    expected = write_dflash(tmp_path / "draft", model, form)
    assert error(bitmill, model, tmp_path / "draft", expected, device) < TOLERANCE[device.split(",")[0]]


@needs_llama_cpp
def test_converted_by_llama_cpp(bitmill, model, tmp_path):
    """There a block sees all of itself, unless the file says otherwise."""
    write_dflash(tmp_path / "draft", model, "sliding")
    path = convert(tmp_path / "draft", tmp_path / "draft.gguf", "--target-model-dir", model)
    assert error(bitmill, model, path, write_dflash(tmp_path / "same", model, "both_ways")) < TOLERANCE["ref"]


def test_it_guesses_with_the_models_noise_and_changes_no_text(bitmill, model, draft):
    text, right, _ = answer(bitmill, model, "--draft", draft[0], speculate=15)
    assert right > 10
    assert text == answer(bitmill, model, speculate="off")[0]


def test_beside_an_adapter(bitmill, model, draft, tmp_path):
    name = "base_model.model.model.layers.1.self_attn.o_proj.lora_{}.weight"
    save_file(
        {
            name.format("A"): torch.eye(4, read_weights(model)["model.layers.1.self_attn.o_proj.weight"].shape[1]),
            name.format("B"): torch.eye(128, 4),
        },
        tmp_path / "adapter_model.safetensors",
    )
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 200}')
    text, right, _ = answer(bitmill, model, "--lora", tmp_path, "--draft", draft[0])
    assert right > 5
    assert text == answer(bitmill, model, "--lora", tmp_path, speculate="off")[0]
    assert text != answer(bitmill, model, speculate="off")[0]


def with_dflash(**changes):
    return {"dflash_config": DRAFT["dflash_config"] | changes}


@pytest.mark.parametrize(
    ("settings", "tensor", "cause"),
    [
        ({"hidden_size": 64}, None, "its hidden size is 64, and the model's is 128"),
        ({"vocab_size": 999}, None, "it is for 999 tokens, and the model has 288"),
        ({"num_target_layers": 36}, None, "it is for 36 layers, and the model has 4"),
        (with_dflash(target_layer_ids=[0, 3]), None, "the input of layer 4, and the model has 4"),
        (with_dflash(target_layer_ids=[0]), None, "fc.weight has the shape"),
        (with_dflash(target_layer_ids=[0.5, 1]), None, "target_layer_ids must be a list"),
        (with_dflash(target_layer_ids=None), None, "target_layer_ids must be a list"),
        (with_dflash(mask_token_id=VOCAB), None, "its mask token is 288"),
        (with_dflash(mask_token_id=None), None, "mask_token_id is missing"),
        (with_dflash(attention_value_scale=0.5), None, "attention_value_scale is '0.5', which is not supported"),
        ({"block_size": 1}, None, "no place for a guess"),
        ({"dflash_config": None}, None, "not a qwen3 with a dflash_config"),
        ({}, "markov_head.markov_w1.weight", "markov_w1.weight has no place"),
        ({}, "layers.1.attention_conv.base_kernel", "base_kernel has no place"),
        ({}, "layers.2.input_layernorm.weight", "layers.2.input_layernorm.weight has no place"),
    ],
)
def test_one_that_does_not_fit_is_refused(bitmill, model, draft, tmp_path, settings, tensor, cause):
    folder = shutil.copytree(draft[0], tmp_path / "draft")
    (folder / "config.json").write_text(json.dumps(DRAFT | settings))
    if tensor:
        save_file(load_file(draft[0] / "model.safetensors") | {tensor: torch.ones(3)}, folder / "model.safetensors")
    assert cause in bitmill.error("run", model, "--draft", folder, "-p", "hi")


def test_it_is_no_model(bitmill, draft):
    assert "as its --draft" in bitmill.error("run", draft[0], "-p", "hi")
