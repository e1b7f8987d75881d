"""What `quantize` writes for each family computes the source's logits: here, in mlx-lm and in llama.cpp."""

import json
import shutil
import subprocess
from functools import cache

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny_gemma
import tiny_qwen3_5
import torch
import transformers
from model_zoo import logits
from test_embed import CONFIG as BERT
from test_embed import LINES, expected_vectors, largest_error, write_modules
from test_gpt2 import CONFIG as GPT2
from test_models import LINEAR, LLAMA3, YARN
from tiny_gguf import gguf_tensors, read_gguf, write_gguf
from tiny_models import TOKENS, config_of, randomize, read_weights, write_random, write_tokenizer, write_weights

PROMPT = "Mills-grind,slowly;but:fine!"  # each character is a token
IDS = [TOKENS.index(character) for character in PROMPT]
PLAIN = {
    "llama": config_of("llama", rope_scaling=LLAMA3),
    "biased": config_of("llama", rope_scaling=LINEAR, attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    "mistral": config_of("mistral", head_dim=64),
    "mixtral": config_of("mixtral"),
    "qwen2": config_of("qwen2", intermediate_size=160),  # too narrow for groups of 64
    "qwen3": config_of("qwen3", rope_scaling=YARN),
    "qwen3_moe": config_of("qwen3_moe"),
    "gpt2": GPT2,
}
MODELS = {name: (config, randomize) for name, config in PLAIN.items()}
MODELS |= {name: (config, tiny_gemma.randomize_gemma) for name, config in tiny_gemma.CONFIGS.items()}
MODELS |= {name: (tiny_qwen3_5.CONFIGS[name], tiny_qwen3_5.randomize_qwen) for name in ("qwen3_5", "qwen3_5_moe")}
every_family = pytest.mark.parametrize("family", MODELS)
needs_llama_tools = pytest.mark.skipif(
    not (shutil.which("llama-debug") and shutil.which("llama-quantize")),
    reason="needs llama.cpp's llama-debug and llama-quantize on PATH",
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """In float32, with config.json as transformers 5 writes it, which mlx-lm would misread."""

    @cache
    def make(family):
        config, fill = MODELS[family]
        return write_random(tmp_path_factory.mktemp(family) / "hf", config, torch.float32, fill)

    return make


@pytest.fixture(scope="module", autouse=True)
def without_compiling():
    """MLX would run a C++ compiler for each activation."""
    mx.disable_compile()
    yield
    mx.enable_compile()


def quantized(bitmill, model, output, kind, *options):
    bitmill("quantize", model, output, "--format", kind, "-t", 1, *options)
    return output


def our_logits(bitmill, model):
    return logits(bitmill, model, IDS, "--device", "ref")


def errors(actual, expected):
    """One for each position."""
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def mlx_logits(folder):
    model, tokenizer = mlx_lm.load(str(folder))
    assert tokenizer.encode(PROMPT) == IDS
    return np.array(model(mx.array([IDS]))[0].astype(mx.float32))


def last_logits_in_llama_cpp(file):
    command = ["llama-debug", "-m", file, "-p", PROMPT, "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
    subprocess.run([*command, "--save-logits", "--logits-output-dir", file.parent], check=True)
    return np.fromfile(file.with_name(f"llamacpp-{file.stem}.bin"), np.float32)


def edited(model, folder, **changes):
    shutil.copytree(model, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | changes))
    return folder


@every_family
def test_gguf(bitmill, source, tmp_path, family):
    file = quantized(bitmill, source(family), tmp_path / "f32.gguf", "F32")
    assert errors(our_logits(bitmill, file), our_logits(bitmill, source(family))).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "mix"),
    [("llama", "Q4_K_M"), ("qwen2", "Q4_0"), ("mixtral", "Q3_K_L"), ("gpt2", "q5_k"), ("gemma4", "Q2_K")],
)
def test_a_mix_at_load_is_the_file_of_that_name(bitmill, source, tmp_path, family, mix):
    file = quantized(bitmill, source(family), tmp_path / "mix.gguf", mix)
    for model in (source(family), quantized(bitmill, source(family), tmp_path / "f32.gguf", "F32")):
        at_load = logits(bitmill, model, IDS, "--device", "ref", "--quantize", mix)
        assert errors(at_load, our_logits(bitmill, file)).max() < 1e-4
    bitmill("inspect", model, "--quantize", mix, "--tensor", "token_embd.weight", "-o", tmp_path / "table.npy")
    np.testing.assert_allclose(np.load(tmp_path / "table.npy"), read_gguf(file)["token_embd.weight"], atol=1e-6)
    assert "unknown mix" in bitmill.error("inspect", model, "--quantize", "Q4_K_L")


@pytest.mark.parametrize("family", ["biased", "mixtral", "qwen3_moe"])
def test_tensors_are_where_the_gguf_package_puts_them(bitmill, source, tmp_path, family):
    actual = read_gguf(quantized(bitmill, source(family), tmp_path / "f32.gguf", "F32"))
    expected = gguf_tensors(PLAIN[family], read_weights(source(family)))
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, name)


@needs_llama_tools
@every_family
def test_gguf_in_llama_cpp(bitmill, source, tmp_path, family):
    file = quantized(bitmill, source(family), tmp_path / "f32.gguf", "F32")
    last = last_logits_in_llama_cpp(file)
    assert errors(last, our_logits(bitmill, source(family))[-1]) < 5e-3  # its GELU is a table in f16


@needs_llama_tools
@every_family
def test_a_mix_in_llama_cpp(bitmill, source, tmp_path, family):
    """It aborts on a quantized tensor that it does not only multiply by."""
    floats = quantized(bitmill, source(family), tmp_path / "f32.gguf", "F32")
    subprocess.run(["llama-quantize", floats, tmp_path / "peer.gguf", "Q5_K_M", "1"], check=True)
    file = quantized(bitmill, source(family), tmp_path / "ours.gguf", "Q5_K_M")
    ours, peer = ({t.name: t.tensor_type for t in gguf.GGUFReader(f).tensors} for f in (file, tmp_path / "peer.gguf"))
    assert ours == peer
    # It rounds the activations to 8 bits.
    assert errors(last_logits_in_llama_cpp(file), our_logits(bitmill, file)[-1]) < 5e-2


@every_family
def test_mlx(bitmill, source, tmp_path, family):
    folder = tmp_path / "mlx"
    assert bitmill.run("quantize", source(family), folder, "--format", "mlx-8").stderr.startswith(b"wrote ")  # no note
    ours = our_logits(bitmill, folder)
    # The median, since rounding may settle a router's near tie the other way.
    assert 1e-3 < np.median(errors(ours, our_logits(bitmill, source(family)))) < 5e-2
    # mlx-lm rounds the factor of Gemma 3's embedding to bf16.
    assert errors(mlx_logits(folder), ours).max() < (5e-3 if family == "gemma3" else 1e-3)


@pytest.mark.parametrize(
    ("family", "changes", "setting"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("mistral", {"sliding_window": 4}, "sliding_window '4'"),
        ("mixtral", {"rope_scaling": LINEAR}, "rope_scaling"),
        ("qwen3_moe", {"rope_scaling": YARN}, "rope_scaling"),
        ("gemma3", {"final_logit_softcapping": 1.0}, "final_logit_softcapping"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
    ],
)
def test_what_mlx_lm_ignores_gets_a_note(bitmill, source, tmp_path, family, changes, setting):
    model, folder = edited(source(family), tmp_path / "hf", **changes), tmp_path / "mlx"
    notes = bitmill.run("quantize", model, folder, "--format", "mlx-8").stderr.decode()
    assert f"note: mlx-lm ignores this model's {setting}" in notes
    assert errors(mlx_logits(folder), our_logits(bitmill, folder)).max() > 1e-2  # or the note is out of date


@pytest.mark.parametrize("family", [*PLAIN, "gemma3"])
def test_mlx_from_gguf(bitmill, source, tmp_path, family):
    direct = quantized(bitmill, source(family), tmp_path / "direct", "mlx-4")
    file = quantized(bitmill, source(family), tmp_path / "f32.gguf", "F32")
    assert errors(mlx_logits(quantized(bitmill, file, tmp_path / "mlx", "mlx-4")), mlx_logits(direct)).max() < 1e-4


@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 128), (5, 64), (6, 32)])
def test_mlx_bits_and_groups(bitmill, tmp_path, bits, group):
    config = config_of("llama", intermediate_size=128)
    weights = read_weights(write_random(tmp_path / "hf", config))
    folder = quantized(bitmill, tmp_path / "hf", tmp_path / "mlx", f"MLX-{bits}", "--group", group)
    scheme = json.loads((folder / "config.json").read_text())["quantization"]
    assert scheme == {"group_size": group, "bits": bits, "mode": "affine"}
    stored = mx.load(str(folder / "model.safetensors"))
    assert {array.dtype for array in stored.values()} == {mx.uint32, mx.bfloat16}
    for name in (name.removesuffix("weight") for name, array in weights.items() if array.ndim == 2):
        exact = mx.array(weights[name + "weight"]).astype(mx.bfloat16)
        ours = [stored[name + part] for part in ("weight", "scales", "biases")]
        error, peer = (
            mx.linalg.norm((mx.dequantize(*arrays, **scheme) - exact).astype(mx.float32))
            for arrays in (ours, mx.quantize(exact, **scheme))
        )
        assert error <= 1.02 * peer


def test_fused_qkv_is_split(bitmill, source, tmp_path):
    config = PLAIN["biased"]
    tensors = gguf_tensors(config, read_weights(source("biased")))
    for layer in range(2):
        for part in ("weight", "bias"):
            three = [tensors.pop(f"blk.{layer}.attn_{role}.{part}") for role in "qkv"]
            tensors[f"blk.{layer}.attn_qkv.{part}"] = np.concatenate(three)
    folder = quantized(bitmill, write_gguf(tmp_path / "fused.gguf", config, tensors, "F32"), tmp_path / "mlx", "mlx-4")
    direct = quantized(bitmill, source("biased"), tmp_path / "direct", "mlx-4")
    assert errors(mlx_logits(folder), mlx_logits(direct)).max() < 1e-4


@pytest.mark.parametrize("kind", ["F32", "mlx-8"])
def test_only_the_text_model_of_a_multimodal_one(bitmill, source, tmp_path, kind):
    weights = {name.replace("model.", "model.language_model."): w for name, w in read_weights(source("gemma3")).items()}
    config = {"model_type": "gemma3", "text_config": tiny_gemma.CONFIGS["gemma3"], "vision_config": {}}
    wrapped = write_weights(tmp_path / "hf", config, weights | {"model.vision_tower.w.weight": np.ones(2, np.float32)})
    write_tokenizer(wrapped)
    assert b"vision_tower" in bitmill.run("quantize", wrapped, tmp_path / "out", "--format", kind).stderr
    plain = quantized(bitmill, source("gemma3"), tmp_path / "plain", kind)
    run = mlx_logits if kind == "mlx-8" else lambda model: our_logits(bitmill, model)
    np.testing.assert_array_equal(run(tmp_path / "out"), run(plain))


def test_bert(bitmill, tmp_path):
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.AutoConfig.for_model(**BERT))
    randomize(model)
    folder = tmp_path / "hf"
    model.save_pretrained(folder)
    write_tokenizer(folder)
    write_modules(folder, {"pooling_mode": "cls"}, "Normalize")
    file = quantized(bitmill, folder, tmp_path / "f32.gguf", "F32")
    output = bitmill("embed", file, "--file", "/dev/stdin", "--device", "ref", stdin="\n".join(LINES).encode())
    vectors = np.array([json.loads(line) for line in output.splitlines()])
    assert largest_error(vectors, expected_vectors(folder, LINES, "cls", normalize=True)) < 1e-4
    assert "'bert' cannot be converted" in bitmill.error("quantize", folder, tmp_path / "mlx", "--format", "mlx-4")


def test_a_window_that_gguf_lacks_cuts_the_context(bitmill, source, tmp_path):
    folder = edited(source("mistral"), tmp_path / "hf", sliding_window=32)
    assert b"note: " in bitmill.run("quantize", folder, tmp_path / "out", "--format", "F32").stderr
    assert json.loads(bitmill("inspect", tmp_path / "out", "--json"))["memory"]["context"] == 32


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"model_type": "falcon"}, "'falcon' is not supported; these are: bert, "),
        ("llama", {"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ("llama", {"rope_traditional": True}, "rope_traditional"),
        ("llama", {"num_key_value_heads": 4}, "has the shape"),
        ("qwen2", {"rope_scaling": LLAMA3}, "'llama3'"),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 8}}, "beta_fast"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma3", {"query_pre_attn_scalar": 50}, "attention scale"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_gguf_cannot_say_is_refused(bitmill, source, tmp_path, family, changes, cause):
    folder = edited(source(family), tmp_path / "hf", **changes)
    assert cause in bitmill.error("quantize", folder, tmp_path / "out", "--format", "Q8_0")


def test_what_mlx_cannot_take_from_gguf_is_refused(bitmill, source, tmp_path):
    gemma4 = quantized(bitmill, source("gemma4"), tmp_path / "gemma4.gguf", "F16")
    tensors = gguf_tensors(PLAIN["llama"], read_weights(source("llama")))
    jagged = tensors | {"rope_freqs.weight": np.arange(16, dtype=np.float32) % 3 + 2}
    for file, cause in [
        (gemma4, "'gemma4' cannot be converted from GGUF to MLX"),
        (write_gguf(tmp_path / "jagged.gguf", PLAIN["llama"], jagged, "F16"), "rope_freqs"),
    ]:
        assert cause in bitmill.error("quantize", file, tmp_path / "out", "--format", "mlx-4")
