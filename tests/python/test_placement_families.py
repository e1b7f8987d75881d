"""Families, formats, adapters and images on several devices and in the least memory, against one device."""

import json
import re
from functools import cache

import numpy as np
import pytest
import test_deepseek
import test_qwen4
import tiny_families
import tiny_gemma
import torch
from model_zoo import TOLERANCE, logits
from packed_files import awq, by_hand, modelopt_nvfp4
from safetensors.torch import save_file
from test_packed_formats import AWQ, GPTQ, in_activation_order
from test_vision import SHORT, check
from tiny_models import config_of, write_published
from tiny_vision import Seer

IDS = [3, 9, 27, 81, 5]
PACKED = {
    "desc_act": (GPTQ | {"desc_act": True}, in_activation_order),
    "zero_points": (AWQ | {"group_size": 32}, lambda _, weight: awq(weight, group=32, zeros=(6, 10))),
    "tensor_scales": ({"quant_method": "modelopt"}, lambda _, weight: modelopt_nvfp4(weight)),
}
# With so narrow an MLP, nothing overwrites one layer's chosen keys before the next layer chooses its own.
ONLY_ATTENTION = {"num_hidden_layers": 4, "layer_types": ["full_attention"] * 4, "intermediate_size": 32}
PUBLISHED = {
    "latent": (test_deepseek.CONFIGS["deepseek_v3"], test_deepseek.fill),
    "qwen4": (test_qwen4.CONFIGS["qwen4_exp"], test_qwen4.fill),
    "indexers": (test_qwen4.CONFIGS["qwen4"] | ONLY_ATTENTION, test_qwen4.fill),
    "gemma4": (tiny_gemma.CONFIGS["gemma4"],),
    "experts": (config_of("qwen3_moe", num_hidden_layers=4, num_experts=8, num_experts_per_tok=6),),
}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name) / "model"
        if name in PACKED:
            by_hand(make("experts"), folder, *PACKED[name])
            return folder
        if name in PUBLISHED:
            return write_published(folder, PUBLISHED[name][0], torch.float32, *PUBLISHED[name][1:])
        return tiny_families.write_model(folder, tiny_families.CONFIGS[name])

    return make


def distance_from_one(bitmill, model, device, *options, ids=IDS):
    one, other = (
        logits(bitmill, model, ids, "--chunk", 2, "-c", 32, "-t", 1, "--device", name, *options)
        for name in ("ref", device)
    )
    return np.linalg.norm(other - one) / np.linalg.norm(one)


def plan(bitmill, model, *options):
    return json.loads(bitmill("inspect", model, "--json", "-c", 32, *options))["placement"]


def least_budget(bitmill, model, suffices):
    low, high = 0, 4096
    while high - low > 16:
        middle = (low + high) // 2
        found = plan(bitmill, model, "--device", "sim", "--gpu-memory", f"{middle}K")
        low, high = (low, middle) if "holds" in found["summary"] and suffices(found) else (middle, high)
    return f"{high}K"


@pytest.mark.parametrize("name", ["gpt_oss", "nemotron_h_latent", "latent", "qwen4", "indexers", "gemma4", *PACKED])
def test_within_layers_and_by_layers(bitmill, zoo, name):
    for devices in ("ref,ref", "ref,ref,ref"):
        assert distance_from_one(bitmill, zoo(name), devices) < TOLERANCE["ref"]


def test_an_adapter_on_several_devices(bitmill, zoo, tmp_path):
    tensors = {}
    for module, outputs in (("self_attn.k_proj", 64), ("self_attn.o_proj", 128)):
        for end, shape in (("A", (4, 128)), ("B", (outputs, 4))):
            tensors[f"base_model.model.model.layers.2.{module}.lora_{end}.weight"] = torch.randn(shape) / 4
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 4}')
    for devices in ("ref,ref", "ref,ref,ref"):
        assert distance_from_one(bitmill, zoo("experts"), devices, "--lora", tmp_path) < TOLERANCE["ref"]


@pytest.mark.parametrize(("name", "devices"), [("gemma3", "ref,ref"), ("qwen3_vl", "ref,ref,ref")])
def test_an_image_on_several_devices(tmp_path, name, devices):
    """The prompt is long enough to end a program at each layer."""
    check(Seer(tmp_path, name), tmp_path, devices, parts=("ab" * 30, *SHORT[1:]), tolerance=TOLERANCE["ref"])


def test_latent_attention_lies_with_its_layer_alone(bitmill, zoo):
    held = re.findall(r"([\d.]+) MiB", plan(bitmill, zoo("latent"), "--device", "sim,sim")["summary"])
    whole = re.findall(r"([\d.]+) MiB", plan(bitmill, zoo("latent"), "--device", "sim")["summary"])
    assert sum(map(float, held)) < float(whole[0]) + 0.35  # the embedding twice, and rounding


@pytest.mark.parametrize("cached", [False, True])
def test_experts_in_activation_order_run_in_the_least_budget_that_is_planned(bitmill, zoo, cached):
    model = zoo("desc_act")
    budget = least_budget(bitmill, model, lambda found: not (cached and found["cpu_bytes"]))
    assert ("caches" in plan(bitmill, model, "--device", "sim", "--gpu-memory", budget)["summary"]) == cached
    error = distance_from_one(bitmill, model, "sim", "--gpu-memory", budget, ids=IDS[:2])
    assert error < TOLERANCE["sim" if cached else "cpu"]


def test_gemmas_table_for_each_layer_leaves_the_card_before_any_matrix(bitmill, zoo):
    whole = least_budget(bitmill, zoo("gemma4"), lambda found: not found["cpu_bytes"])
    summary = plan(bitmill, zoo("gemma4"), "--device", "sim", "--gpu-memory", f"{int(whole[:-1]) - 200}K")["summary"]
    assert "the CPU holds" in summary
    assert "of layer" not in summary
