"""gpt-oss, Nemotron-H, LFM2, Laguna and Muse-Glimmer against transformers in float32, from each kind of file."""

import re
import shutil
from functools import cache

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import transformers
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import TOLERANCE, Example, logits, on_every_device
from safetensors.torch import load_file, save_file
from tiny_families import CONFIGS, FamilyOracle, with_mxfp4_experts, write_model
from tiny_mlx import write_mlx
from tiny_models import json_copy, read_weights, write_weights

KINDS = [*CONFIGS, "gpt_oss_mxfp4"]


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    @cache
    def make(kind):
        root = tmp_path_factory.mktemp(kind)
        if kind == "gpt_oss_mxfp4":
            folder, decoded = with_mxfp4_experts(make("gpt_oss").path, root / "hf", root / "decoded")
            return Example(folder, FamilyOracle(decoded))
        folder = write_model(root / "hf", CONFIGS[kind])
        return Example(folder, FamilyOracle(folder))

    return make


@pytest.mark.parametrize("kind", KINDS)
@on_every_device
def test_whole_and_token_by_token(bitmill, zoo, kind, device):
    zoo(kind).check(bitmill, device, length=12 if device == "sim" else None)
    zoo(kind).check(bitmill, device, "--chunk", 1, length=2 if device == "sim" else None)


@pytest.mark.parametrize("kind", ["gpt_oss_mxfp4", "nemotron_h_moe", "lfm3"])
def test_apple_kernels(bitmill, zoo, kind):
    zoo(kind).check(bitmill, "sim:apple", "--chunk", 3, length=4)


@needs_llama_cpp
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("gpt_oss", "nemotron_h_moe")])
def test_converted_by_llama_cpp(bitmill, zoo, tmp_path, kind):
    Example(convert(zoo(kind).path, tmp_path / "model.gguf"), zoo(kind).oracle).check(bitmill, "ref")


# mlx-lm has no LFM3, and reads gpt-oss only in MXFP4.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("gpt_oss", "lfm3")])
def test_converted_by_mlx_lm(bitmill, zoo, tmp_path, kind):
    """It ignores two settings of YaRN, and does not expect Muse's tower under transformers' names."""
    source = shutil.copytree(zoo(kind).path, tmp_path / "hf")
    ignored = r', "(truncate|attention_factor)": [\w.]+'
    (source / "config.json").write_text(re.sub(ignored, "", (source / "config.json").read_text()))
    weights = load_file(source / "model.safetensors")
    save_file({name: weights[name].clone() for name in weights if "vision" not in name}, tmp_path / "text")
    (tmp_path / "text").replace(source / "model.safetensors")
    folder = write_mlx(tmp_path / "mlx", source, q_bits=8)
    ids = zoo(kind).oracle.example()[0][:12]
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    expected = np.array(model(mx.array([ids]))[0])
    error = np.linalg.norm(logits(bitmill, folder, ids, "--device", "ref") - expected) / np.linalg.norm(expected)
    assert error < TOLERANCE["ref"]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt_oss", {"swiglu_limit": 2.0, "rope_scaling": CONFIGS["gpt_oss"]["rope_scaling"] | {"truncate": True}}),
        ("nemotron_h_moe", {"norm_topk_prob": False, "moe_shared_expert_intermediate_size": 64, "use_bias": True}),
        ("nemotron_h", {"time_step_limit": [0.0, 1e20]}),
        ("lfm2_moe", {"use_expert_bias": False, "conv_bias": True, "routed_scaling_factor": 1.5}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}),
        ("laguna", {"gating": "per-element", "moe_router_logit_softcapping": 0.7}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_settings_as_transformers_saves_them(bitmill, tmp_path, kind, changes):
    folder = write_model(tmp_path / "hf", CONFIGS[kind] | changes)
    transformers.AutoConfig.for_model(**json_copy(CONFIGS[kind] | changes)).save_pretrained(folder)
    Example(folder, FamilyOracle(folder)).check(bitmill, "ref", "--chunk", 7)


def test_lfm3_with_no_base_for_its_sliding_layers(bitmill, tmp_path):
    rope = CONFIGS["lfm3"]["rope_parameters"] | {"sliding_attention": {"rope_type": "default"}}
    folder = write_model(tmp_path / "hf", CONFIGS["lfm3"] | {"rope_parameters": rope})
    Example(folder, FamilyOracle(folder)).check(bitmill, "ref")


@pytest.mark.parametrize(
    ("kind", "wrapper", "key", "old_root", "root"),
    [
        ("lfm2", "lfm2_vl", "text_config", "model.", "model.language_model."),
        ("nemotron_h", "nemotron_h_omni", "text_config", "", "language_model."),
        ("nemotron_h_moe", "NemotronH_Nano_Omni_Reasoning_V3", "llm_config", "", "language_model."),
    ],
)
def test_text_model_within_a_multimodal_one(bitmill, zoo, tmp_path, kind, wrapper, key, old_root, root):
    weights = {root + name.removeprefix(old_root): array for name, array in read_weights(zoo(kind).path).items()}
    config = {"model_type": wrapper, key: CONFIGS[kind], "vision_config": {"model_type": "other"}}
    folder = write_weights(tmp_path / "model", config, weights)
    Example(folder, zoo(kind).oracle).check(bitmill, "ref")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("gpt_oss", {"rope_parameters": None, "rope_scaling": None}),
        ("nemotron_h", {"time_step_limit": [0.001, 100.0]}),
        ("nemotron_h", {"num_hidden_layers": 3, "layers_block_type": ["mamba", "mlp", "attention", "mamba"]}),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}),
        ("nemotron_h", {"mamba_head_dim": 24}),
        ("nemotron_h", {"ssm_state_size": 512}),
        ("nemotron_h_moe", {"n_group": 3}),
        ("lfm2", {"conv_L_cache": 17}),
        ("lfm3", {"rope_parameters": None}),
        ("laguna", {"norm_topk_prob": False}),
        ("laguna", {"moe_apply_router_weight_on_input": True}),
        ("laguna", {"moe_router_score_func": "sqrtsoftplus"}),
    ],
    ids=str,
)
def test_refused_config(bitmill, zoo, tmp_path, kind, changes):
    folder = write_weights(tmp_path / "model", CONFIGS[kind] | changes, read_weights(zoo(kind).path))
    assert next(iter(changes)) in bitmill.error("logits", folder, "--ids", 1, "-o", tmp_path / "logits.npy")
