"""What must hold for each family, with the program's plainest run of the same model as the oracle."""

import json
import re
import shutil
from functools import cache, partial

import numpy as np
import pytest
import test_deepseek
import test_gpt2
import test_llama_kin
import test_phi3
import test_qwen4
import tiny_families
import tiny_qwen3_5
import torch
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import TOLERANCE, distance, logits
from safetensors.torch import load_file, save_file
from serving import COMPLETIONS, Server
from tiny_models import config_of, randomize, write_published

IDS = list(range(40, 52))


def writers(configs, fill=randomize):
    write = partial(write_published, dtype=torch.float32, fill=fill)
    return {name: partial(write, config=config) for name, config in configs.items()}


RECENT = {name: partial(tiny_families.write_model, config=config) for name, config in tiny_families.CONFIGS.items()}
RECENT |= writers(test_deepseek.CONFIGS, test_deepseek.fill) | writers(test_qwen4.CONFIGS, test_qwen4.fill)
RECENT |= writers(test_llama_kin.CONFIGS)
WRITERS = RECENT | writers(tiny_qwen3_5.CONFIGS, tiny_qwen3_5.randomize_qwen)
WRITERS |= writers({"llama": config_of("llama"), "phi3": test_phi3.PLAIN, "gpt2": test_gpt2.CONFIG})


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return cache(lambda family: WRITERS[family](tmp_path_factory.mktemp(family) / "hf"))


def with_weights(source, folder, weights):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", RECENT)
def test_batches_the_prefix_cache_and_guesses_change_nothing(zoo, tmp_path, family):
    """The draft is the model with a head that lacks every third token, so that guesses are both right and wrong."""
    start = np.random.default_rng(3).integers(256, size=70).tolist()
    prompts = [[*start, 1], [*start, 2, 3, 4], start[:9]]
    request = {"max_tokens": 10, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    model = zoo(family)
    weights = load_file(model / "model.safetensors")
    head = weights.get("lm_head.weight", weights.get("model.embed_tokens.weight")).clone()
    head[::3] = 0
    guessing = {name: weight for name, weight in weights.items() if ".ple." not in name} | {"lm_head.weight": head}
    draft = with_weights(model, tmp_path / "draft", guessing)
    if family == "qwen4_exp":  # a draft can have no n-gram table, so the model's is made faint
        (draft / "config.json").write_text(json.dumps(test_qwen4.CONFIGS[family] | {"ple_layer_ids": []}))
        faint = {name: 0.1 * w for name, w in weights.items() if re.search(r"ple\.(value_proj|conv1d)", name)}
        model = with_weights(model, tmp_path / "model", weights | faint)
    with Server(model, "--speculate", "off", "-c", 256, device="ref") as server:
        alone = [server.answer(COMPLETIONS, request | {"prompt": ids, "cache_salt": str(len(ids))}) for ids in prompts]
    with Server(model, "--draft", draft, "--speculate", 3, "--parallel", 4, "-c", 256, device="ref") as server:
        server.answer(COMPLETIONS, request | {"prompt": start})
        together = server.answer(COMPLETIONS, request | {"prompt": prompts})
        counts = server.await_idle()
    assert together["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64
    assert 0 < counts["accepted_tokens_total"] < counts["drafted_tokens_total"]
    for choice, own in zip(together["choices"], alone, strict=True):
        expected = own["choices"][0]["logprobs"]
        assert choice["logprobs"]["tokens"] == expected["tokens"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected["token_logprobs"], abs=1e-4)


# Each family whose GGUF files reorder, split or join matrices, and those that an adapter cannot change there.
REARRANGED = {
    "llama": [],
    "smollm3": [],
    "ministral3": [],
    "muse_glimmer": [],
    "nemotron_h_latent": [],
    "phi3": [],
    "gpt2": [],
    "qwen3_5": [],
    "qwen3_next": ["in_proj_qkvz"],
    "qwen4_exp": ["index_qk_proj"],
    "deepseek_v3": ["kv_b_proj"],
}


@needs_llama_cpp
@pytest.mark.parametrize("family", REARRANGED)
def test_an_adapter_on_a_gguf_file_is_the_adapter_merged_or_is_refused(bitmill, zoo, tmp_path, family):
    folder = zoo(family)
    gguf = convert(folder, tmp_path / "model.gguf", *(["--no-mtp"] if "qwen" in family else []))
    weights = load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    updates = {}
    for name, weight in weights.items():
        if (
            weight.dim() == 2
            and re.search(r"\.\d+\..*weight$", name)
            and not re.search(r"vision|experts\.\d|ngram", name)
        ):
            outputs, inputs = weight.T.shape if family == "gpt2" else weight.shape
            updates[name.removesuffix(".weight")] = torch.randn(4, inputs) / inputs**0.5, torch.randn(outputs, 4) / 5

    def adapter_of(modules):
        (path := tmp_path / "adapter").mkdir(exist_ok=True)
        halves = {f"{m}.lora_{half}": t for m in modules for half, t in zip("AB", updates[m], strict=True)}
        save_file(
            {f"base_model.model.{name}.weight": t for name, t in halves.items()}, path / "adapter_model.safetensors"
        )
        (path / "adapter_config.json").write_text('{"lora_alpha": 4}')
        return path

    for refused in REARRANGED[family]:
        modules = [module for module in updates if module.endswith(refused)]
        assert refused in bitmill.error("run", gguf, "--lora", adapter_of(modules), "-p", "a", "--device", "ref")
        updates = {module: update for module, update in updates.items() if module not in modules}
    for module, (a, b) in updates.items():
        weights[f"{module}.weight"] += (b @ a).T if family == "gpt2" else b @ a
    merged = logits(bitmill, with_weights(folder, tmp_path / "merged", weights), IDS, "--device", "ref")
    assert distance(logits(bitmill, gguf, IDS, "--device", "ref"), merged) > 0.1
    for model in (folder, gguf):
        adapted = logits(bitmill, model, IDS, "--device", "ref", "--lora", adapter_of(updates))
        assert distance(adapted, merged) < TOLERANCE["ref"]
