"""LoRA adapters that peft wrote, against peft's own logits."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import peft
import pytest
import test_gpt2
import test_phi3
import torch
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import TOLERANCE, distance, logits, make_example, on_every_device
from safetensors.torch import load_file, save_file
from serving import COMPLETIONS, Server, error_of, eventually
from tiny_models import TOKENS, Oracle, config_of, randomize, write_published
from tiny_qwen3_5 import CONFIGS, randomize_qwen

IDS = np.random.default_rng(2).integers(256, size=12).tolist()
MODELS = {
    "llama": config_of("llama"),
    "qwen2": config_of("qwen2"),  # with biases
    "phi3": test_phi3.PLAIN,  # fused matrices
    "gpt2": test_gpt2.CONFIG,  # transposed ones
    "qwen3_5": CONFIGS["qwen3_5"],  # rows that are sorted at load, and that GGUF moves
}


def write_adapter(folder, oracle, seed=0, **settings):
    """Gives its logits, which are far from the model's own."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 6, "lora_alpha": 9, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(oracle.model), config).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.2)
    model.save_pretrained(folder, save_embedding_layers=False)
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0].numpy()
    assert distance(oracle.logits(IDS), expected) > 0.1
    return expected


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    @cache
    def make(name):
        fill = randomize_qwen if name == "qwen3_5" else randomize
        folder = write_published(tmp_path_factory.mktemp(name) / "hf", MODELS[name], torch.float32, fill)
        adapter, oracle = folder.with_name("adapter"), Oracle(folder)
        return folder, adapter, write_adapter(adapter, oracle, fan_in_fan_out=name == "gpt2"), oracle

    return make


def check(bitmill, model, adapter, expected, *options, device="ref"):
    actual = logits(bitmill, model, IDS, "--device", device, "--lora", adapter, *options)
    assert distance(actual, expected) < TOLERANCE[device]


@pytest.mark.parametrize("name", MODELS)
def test_each_layout_of_weights(bitmill, zoo, name):
    check(bitmill, *zoo(name)[:3])


@on_every_device
def test_quantized_weights(bitmill, tmp_path, device):
    example = make_example(tmp_path, "llama", "Q4_K_M")
    expected = write_adapter(tmp_path / "adapter", example.oracle)
    for chunk in (0, 5, 1):
        check(bitmill, example.path, tmp_path / "adapter", expected, "--chunk", chunk, device=device)


@needs_llama_cpp
def test_a_gguf_adapter_fits_either_kind_of_model(bitmill, zoo, tmp_path):
    folder, adapter, expected, _ = zoo("llama")
    model = convert(folder, tmp_path / "model.gguf")
    converted = convert(adapter, tmp_path / "lora.gguf", "--base", folder, script="convert_lora_to_gguf.py")
    check(bitmill, model, converted, expected)
    check(bitmill, folder, converted, expected)
    assert "an adapter for llama" in bitmill.error("run", zoo("qwen2")[0], "--lora", converted, "-p", "a")
    assert "not a LoRA adapter" in bitmill.error("run", folder, "--lora", model, "-p", "a")


def test_a_shared_expert_keeps_its_gate(bitmill, tmp_path):
    """peft would take these names for the routed experts too, so the oracle has the update merged."""
    folder = write_published(tmp_path / "hf", CONFIGS["qwen3_next"], torch.float32, randomize_qwen)
    oracle, tensors = Oracle(folder), {}
    for name, weight in oracle.model.named_parameters():
        if ".shared_expert." in name or "in_proj_qkvz" in name:
            a, b = torch.randn(4, weight.shape[1]) / weight.shape[1] ** 0.5, torch.randn(weight.shape[0], 4) / 4
            weight.data += b @ a
            module = "base_model.model." + name.removesuffix(".weight")
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 4}')
    check(bitmill, folder, tmp_path, oracle.logits(IDS))


def test_ranks_and_scales_by_module(bitmill, zoo, tmp_path):
    folder, _, _, oracle = zoo("llama")
    settings = {"target_modules": ["v_proj", "up_proj", "o_proj"], "use_rslora": True}
    settings |= {"rank_pattern": {"v_proj": 37}, "alpha_pattern": {"1.mlp.up_proj": 2}}
    check(bitmill, folder, tmp_path, write_adapter(tmp_path, oracle, **settings))


def test_requests_for_different_adapters_share_a_batch(zoo, tmp_path):
    folder, first, first_logits, oracle = zoo("llama")
    expected = {"adapter": first_logits, "hf": oracle.logits(IDS)}
    expected["other"] = write_adapter(tmp_path, oracle, seed=1, r=9, target_modules=["q_proj", "down_proj"])
    options = ("--lora", first, "--lora", f"other={tmp_path}", "--speculate", "off")
    with Server(folder, *options, "--deterministic", device="ref") as server:
        listed = json.loads(server.request("/v1/models")[1])["data"]
        assert [model["id"] for model in listed] == ["adapter", "other", "hf"]

        def ask(name, **more):
            request = {"model": name, "prompt": IDS, "temperature": 0, "ignore_eos": True, "logprobs": 0}
            return server.answer(COMPLETIONS, request | {"max_tokens": 60} | more)["choices"][0]["logprobs"]

        def ask_in_shared_steps():
            before = server.await_idle()["steps_total"]
            with ThreadPoolExecutor(3) as pool:
                answers = dict(zip(expected, pool.map(ask, expected), strict=True))
            return server.metrics()["steps_total"] - before < 120 and answers

        together = eventually(ask_in_shared_steps)  # on a busy machine one may end before the next has arrived
        for name, own in expected.items():
            assert ask(name) == together[name]  # and the cache has kept each one's prompt apart
            logprobs = torch.tensor(own[:, : len(TOKENS)]).log_softmax(-1)
            assert together[name]["token_logprobs"][0] == pytest.approx(logprobs[-1].max().item(), abs=2e-3)
            scored = ask(name, echo=True, max_tokens=0)["token_logprobs"][1:]
            assert scored == pytest.approx(logprobs[range(len(IDS) - 1), IDS[1:]].tolist(), abs=5e-3)
        assert ask(None) == together["adapter"]
        assert "adapter, other, hf" in error_of(*server.request(COMPLETIONS, {"model": "x", "prompt": "a"}), 404)[0]


def test_python(zoo):
    import bitmill

    folder, adapter, expected, _ = zoo("llama")
    plain, model = bitmill.Model(folder, device="ref"), bitmill.Model(folder, device="ref", lora=adapter)
    assert distance(np.asarray(model.logits(IDS)), expected) < TOLERANCE["ref"]

    def text(which, **options):
        return "".join(which.generate(IDS, temperature=0, max_tokens=12, ignore_end_tokens=True, **options))

    assert text(model) == text(model, lora="adapter") != text(model, lora="") == text(plain)
    with pytest.raises(ValueError, match="no adapter named x"):
        text(model, lora="x")


A = "base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"
B = A.replace("lora_A", "lora_B")


@pytest.mark.parametrize(
    ("settings", "tensors", "words"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"alpha_pattern": {".*_proj": 1}}, {}, "alpha_pattern"),
        ({"lora_alpha": "x"}, {}, "adapter_config.json"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(2, 2)}, "lm_head.weight is not half"),
        ({}, {B: None}, "no tensor " + B),
        ({}, {B: torch.ones(192, 5)}, "one rank"),
        ({}, {B: torch.ones(190, 6)}, "trained on another model"),
        ({}, {A: torch.full((6, 128), torch.nan)}, "NaN"),
        ({}, {A.replace(".0.", ".2."): torch.ones(6, 128), B.replace(".0.", ".2."): torch.ones(192, 6)}, "layers.2"),
    ],
)
def test_bad_adapters_are_refused_by_name(bitmill, zoo, tmp_path, settings, tensors, words):
    folder, adapter, _, _ = zoo("llama")
    shutil.copytree(adapter, tmp_path, dirs_exist_ok=True)
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    changed = load_file(adapter / weights.name) | tensors
    save_file({name: tensor for name, tensor in changed.items() if tensor is not None}, weights)
    assert words in bitmill.error("run", folder, "--lora", tmp_path, "-p", "a", "--device", "ref")
