"""EAGLE-3 drafts, against the same layer made of transformers' Llama modules."""

import json

import numpy as np
import pytest
import torch
from model_zoo import TOLERANCE, logits, needs_gpu
from safetensors.torch import load_file, save_file
from test_draft_head import answer
from tiny_models import VOCAB, Oracle, config_of, randomize, write_published
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding

IDS = np.random.default_rng(3).integers(VOCAB, size=12).tolist()
LAYER = config_of("llama", num_hidden_layers=1, rope_theta=500.0, architectures=["LlamaForCausalLMEagle3"])
HIDDEN = LAYER["hidden_size"]
TOKENS = [token for token in range(VOCAB) if token % 7 != 3]
# The config, what comes before the layer's tensors, and the layers whose inputs it reads.
FORMS = {
    "original": (LAYER, "midlayer.", [2, 3, 4]),
    "specforge": (LAYER | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}}, "midlayer.", [1, 3, 6]),
    "one_layer": (LAYER | {"eagle_aux_hidden_state_layer_ids": [4]}, "midlayer.", [4]),
    "speculators": (
        {"transformer_layer_config": LAYER, "norm_before_residual": True, "eagle_aux_hidden_state_layer_ids": [0, 5]},
        "layers.0.",
        [0, 5],
    ),
}


class Eagle(torch.nn.Module):
    def __init__(self, taps, norm_before_residual):
        super().__init__()
        config = LlamaConfig(**LAYER, attn_implementation="eager")
        self.norm_before_residual = norm_before_residual
        self.rotary = LlamaRotaryEmbedding(config)
        self.fc = torch.nn.Linear(taps * HIDDEN, HIDDEN, bias=False)
        self.lm_head = torch.nn.Linear(HIDDEN, len(TOKENS), bias=False)
        self.norm = LlamaRMSNorm(HIDDEN, config.rms_norm_eps)
        self.midlayer = LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = LlamaRMSNorm(HIDDEN, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, torch.nn.Linear(2 * HIDDEN, outputs, bias=False))
        randomize(self)

    def forward(self, embedded, features):
        """The features for the next guess."""
        layer, length = self.midlayer, features.shape[1]
        normed = layer.hidden_norm(features)
        both = torch.cat([layer.input_layernorm(embedded), normed], -1)
        mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
        attended = layer.self_attn(both, self.rotary(both, torch.arange(length)[None]), mask)[0]
        x = attended + (normed if self.norm_before_residual else features)
        return x + layer.mlp(layer.post_attention_layernorm(x))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_published(tmp_path_factory.mktemp("eagle") / "model", config_of("qwen3", num_hidden_layers=7))


@torch.no_grad()
def write_eagle(folder, model, form):
    """Returns its logits for `TOKENS` after each of `IDS` but the first."""
    config, prefix, taps = FORMS[form]
    head = Eagle(len(taps), config.get("norm_before_residual"))
    weights = {name.replace("midlayer.", prefix): weight for name, weight in head.state_dict().items()}
    folder.mkdir()
    save_file(weights | {"d2t": torch.tensor(TOKENS) - torch.arange(len(TOKENS))}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    inputs = Oracle(model).model(torch.tensor([IDS]), output_hidden_states=True).hidden_states
    features = head.fc(torch.cat([inputs[layer] for layer in taps], -1))
    return head.lm_head(head.norm(head(inputs[0][:, 1:], features[:, :-1])))[0].numpy()


@pytest.mark.parametrize(
    ("form", "device"),
    [*((form, "ref") for form in FORMS), ("original", "cpu"), pytest.param("original", "cuda", marks=needs_gpu)],
)
def test_logits(bitmill, model, tmp_path, form, device):
    expected = write_eagle(tmp_path / "head", model, form)
    actual = logits(bitmill, model, IDS, "--draft-head", "--draft", tmp_path / "head", "--device", device, "--chunk", 5)
    assert np.linalg.norm(actual[:, TOKENS] - expected) / np.linalg.norm(expected) < TOLERANCE[device]
    assert (np.delete(actual, TOKENS, axis=1) < -1e20).all()


def test_it_guesses_with_the_models_noise_and_changes_no_text(bitmill, model, tmp_path):
    write_eagle(tmp_path / "head", model, "original")
    text, right, _ = answer(bitmill, model, "--draft", tmp_path / "head")
    assert right > 10
    assert text == answer(bitmill, model, speculate="off")[0]


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"hidden_size": 64}, {}, "its hidden size is 64, and the model's is 128"),
        ({"vocab_size": 999}, {}, "it is for 999 tokens"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 7]}, {}, "layer 7, and the model has 7"),
        ({"eagle_aux_hidden_state_layer_ids": "all"}, {}, "must be a list"),
        ({}, {"d2t": torch.full([len(TOKENS)], 2**62)}, "d2t puts its token 0 outside"),
        ({}, {"d2t": torch.zeros(3, dtype=torch.int64)}, "no d2t of as many"),
        ({}, {"fc_norm.0.weight": torch.ones(3)}, "fc_norm.0.weight has no place"),
    ],
)
def test_one_that_does_not_fit_is_refused(bitmill, model, tmp_path, settings, tensors, cause):
    head = tmp_path / "head"
    write_eagle(head, model, "original")
    save_file(load_file(head / "model.safetensors") | tensors, head / "model.safetensors")
    (head / "config.json").write_text(json.dumps(LAYER | settings))
    assert cause in bitmill.error("run", model, "--draft", head, "-p", "hi")
