"""The MTP heads of DeepSeek V3 and GLM-4.7-Flash against transformers."""

import numpy as np
import pytest
import torch
from model_zoo import TOLERANCE
from test_deepseek import CONFIGS, fill
from test_draft_head import IDS, Headed, answer, error
from tiny_models import Oracle, read_weights, write_published, write_tokenizer, write_weights
from transformers.modeling_layers import MtpLayer

LAYER = "model.layers.2."
NORMS = {"enorm": "enorm", "hnorm": "hnorm", "post_norm": "shared_head.norm"}


@torch.no_grad()
def make_headed(folder, config):
    bare = write_published(folder / "bare", config, torch.float32, fill)
    donor = write_published(folder / "layer", config | {"num_hidden_layers": 1, "first_k_dense_replace": 0}, fill=fill)
    model, layer = Oracle(bare).model, Oracle(donor).model.model
    head = MtpLayer(layer.config, type(layer.layers[0]), type(layer.norm), 0)
    head.mtp_block = layer.layers[0]
    weights = {name.removeprefix("model.layers.0."): w for name, w in read_weights(donor).items() if ".layers." in name}
    weights["eh_proj.weight"] = head.eh_proj.weight.numpy()
    weights["embed_tokens.weight"] = model.model.embed_tokens.weight.numpy()
    weights["shared_head.head.weight"] = model.lm_head.weight.numpy()
    for ours, published in NORMS.items():
        weights[f"{published}.weight"] = getattr(head, ours).weight.normal_(1, 0.25).numpy()
    weights = read_weights(bare) | {LAYER + name: np.copy(w) for name, w in weights.items()}
    path = write_weights(folder / "headed", config | {"num_nextn_predict_layers": 1}, weights)
    write_tokenizer(path)

    ids = torch.tensor([IDS])
    hidden = model.model(ids).last_hidden_state[:, :-1]
    positions = torch.arange(1, len(IDS))[None]
    mask = torch.full((len(IDS) - 1,) * 2, -torch.inf).triu(1)[None, None]
    output = head(
        model.model.embed_tokens(ids[:, 1:]), hidden, layer.rotary_emb(hidden, positions), mask, positions, None
    )
    return Headed(path, bare, model.lm_head(output)[0].numpy())


@pytest.mark.parametrize("family", CONFIGS)
def test_logits_and_text(bitmill, tmp_path, family):
    headed = make_headed(tmp_path, CONFIGS[family])
    assert error(bitmill, headed, headed.path, "--device", "ref", "--chunk", 7) < TOLERANCE["ref"]
    text, right, _ = answer(bitmill, headed.path)
    assert right > 10
    assert text == answer(bitmill, headed.bare, speculate="off")[0]
    assert text == answer(bitmill, headed.path, speculate=None)[0]  # so large a head soon rests
