"""GPTQ, AutoRound, AWQ, compressed-tensors, FP8, NVFP4 and recoded GGUF types: values, logits and refusals."""

import json
import pickle
import re
import subprocess
import sys
from zlib import crc32

import gguf
import numpy as np
import pytest
import tiny_gguf
import torch
from model_zoo import Example, logits, make_example, on_every_device
from packed_files import (
    awq,
    by_compressed_tensors,
    by_hand,
    fp8_blocks,
    gptq,
    modelopt_nvfp4,
    stacked_by_transformers,
    write_folder,
)
from program import ROOT
from safetensors import safe_open
from safetensors.torch import load_file
from stored import assert_same_weights, decoded
from tiny_models import Oracle, config_of, read_weights, write_published, write_weights

GPTQ = {"quant_method": "gptq", "group_size": 128}
AWQ = {"quant_method": "awq", "version": "GEMM", "group_size": 128}
E4M3 = {"type": "float", "num_bits": 8}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
TENSORS = {"quant_method": "compressed-tensors"}
REORDERED = {"num_bits": 4, "group_size": 128, "actorder": "group"}
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}


def auto_round(packing):
    return {"quant_method": "auto-round", "packing_format": packing}


def one_layer(folder, section, arrays):
    return write_folder(folder / "m", {"quantization_config": section}, {f"w.{k}": v for k, v in arrays.items()})


def random_weight(cols=384):
    torch.manual_seed(0)
    return torch.randn(160, cols)  # a block of 128 rows, and part of another


def format_of(bitmill, model, name):
    tensors = json.loads(bitmill("inspect", model, "--json", "--device", "ref"))["tensors"]
    return next(tensor["format"] for tensor in tensors if tensor["name"] == name)


@pytest.mark.parametrize(
    ("section", "quantize", "options", "expected"),
    [
        *[(GPTQ, gptq, {"bits": bits}, f"int{bits}-g128-f16") for bits in (2, 3, 4, 8)],
        *[(GPTQ, gptq, {"bits": bits, "zeros": (0, 1 << bits)}, f"uint{bits}-g128-f16") for bits in (2, 4, 8)],
        (GPTQ, gptq, {"bits": 3, "zeros": (1, 8)}, "uint3-g128-f16"),
        (GPTQ, gptq, {"group": 32}, "int4-g32-f16"),
        (GPTQ, gptq, {"group": 32, "zeros": (0, 16), "desc_act": 1}, "uint4-g32-f16"),
        (GPTQ, gptq, {"bits": 3, "desc_act": 2}, "int3-g128-f16"),
        (GPTQ, gptq, {"bits": 8, "cols": 320, "desc_act": 3}, "int8-g64-f16"),
        (GPTQ, gptq, {"cols": 320}, "int4-g64-f16"),  # whose last group is short
        (GPTQ | {"group_size": -1, "desc_act": True}, gptq, {"group": 384}, "int4-g128-f16"),
        (
            GPTQ | {"checkpoint_format": "gptq_v2"},
            gptq,
            {"bits": 3, "zeros": (0, 8), "less_one": False},
            "uint3-g128-f16",
        ),
        (auto_round("auto_round:auto_gptq"), gptq, {}, "int4-g128-f16"),
        (auto_round("auto_round:gptq"), gptq, {}, "int4-g128-f16"),
        ({"quant_method": "auto-round"}, gptq, {}, "int4-g128-f16"),
        (auto_round("auto_round:awq"), awq, {}, "uint4-g128-f16"),
        (auto_round("auto_round"), gptq, {"less_one": False}, "int4-g128-f16"),
        (auto_round("auto_round:auto_awq"), awq, {"zeros": None}, "int4-g128-f16"),
        (AWQ, awq, {"group": 64}, "uint4-g64-f16"),
        (FP8, fp8_blocks, {}, "FP8"),
        (FP8, fp8_blocks, {"exponents": True}, "FP8"),
        (FP8 | {"activation_scheme": "dynamic"}, fp8_blocks, {}, "FP8-A8"),
        (FP8 | {"quant_method": "modelopt", "quant_algo": "FP8"}, fp8_blocks, {}, "FP8-A8"),
        (FP8 | {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, fp8_blocks, {}, "FP8"),
        (TENSORS | {"config_groups": {"a": {"weights": E4M3, "input_activations": E4M3}}}, fp8_blocks, {}, "FP8-A8"),
        (TENSORS | {"config_groups": {"a": {"weights": E4M3, "input_activations": None}}}, fp8_blocks, {}, "FP8"),
        ({"quant_method": "modelopt"}, modelopt_nvfp4, {}, "mlx-nvfp4"),
    ],
)
def test_a_layer_decodes_to_its_weights(bitmill, tmp_path, section, quantize, options, expected):
    options = dict(options)
    arrays, values = quantize(random_weight(options.pop("cols", 384)), **options)
    model = one_layer(tmp_path, section, arrays)
    assert format_of(bitmill, model, "w.weight") == expected
    assert_same_weights(decoded(bitmill, model, "w.weight"), values.numpy())


@pytest.mark.parametrize("path", sorted((ROOT / "tests/makers").glob("*.safetensors")), ids=lambda path: path.stem)
def test_a_layer_that_its_makers_tool_wrote(bitmill, tmp_path, path):
    """The tools round the weights that they decode to f16."""
    with safe_open(path, "pt") as file:
        section = json.loads(file.metadata()["quantization_config"])
    arrays = load_file(path)
    x, y = arrays.pop("x").numpy(), arrays.pop("y").numpy()
    weight = decoded(bitmill, write_folder(tmp_path / "m", {"quantization_config": section}, arrays), "w.weight")
    assert np.linalg.norm(x @ weight.T - y) < 2**-10 * np.linalg.norm(y)


@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize("zeros", [None, (0, 16)])
def test_a_layer_takes_at_most_8_percent_more_than_in_the_file(bitmill, tmp_path, group, zeros):
    arrays, _ = awq(random_weight(), group, zeros)
    report = json.loads(bitmill("inspect", one_layer(tmp_path, AWQ, arrays), "--json", "--device", "ref"))
    assert report["bytes"] <= 1.08 * sum(array.nbytes for array in arrays.values())


def test_compressed_tensors_in_activation_order(bitmill, tmp_path):
    arrays, values = gptq(random_weight(), desc_act=1)
    renamed = {
        "weight_packed": arrays["qweight"].T,
        "weight_scale": arrays["scales"].T,
        "weight_g_idx": arrays["g_idx"],
    }
    model = one_layer(tmp_path, TENSORS, renamed | {"weight_shape": torch.tensor(values.shape)})
    np.testing.assert_array_equal(decoded(bitmill, model, "w.weight"), values.numpy())


def test_compressed_tensors_whose_last_group_is_short(bitmill, tmp_path):
    arrays, values = as_words(random_weight(192))
    section = TENSORS | {"config_groups": {"a": {"weights": REORDERED | {"actorder": "weight"}}}}
    model = one_layer(tmp_path, section, arrays)
    np.testing.assert_array_equal(decoded(bitmill, model, "w.weight"), values.numpy())


def test_a_tensor_that_is_read_in_pieces(bitmill, tmp_path):
    """`inspect` takes four million weights at a time, so here its pieces start within one of AWQ's words."""
    torch.manual_seed(0)
    arrays, values = awq(torch.randn(1040, 4096))
    np.testing.assert_array_equal(decoded(bitmill, one_layer(tmp_path, AWQ, arrays), "w.weight"), values.numpy())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_published(tmp_path_factory.mktemp("llama"), config_of("llama", **SIZES), torch.float32)


def example_of(source, folder, weights):
    config = json.loads((source / "config.json").read_text())
    floats = write_weights(folder.parent / "floats", config, {name: array.numpy() for name, array in weights.items()})
    return Example(folder, Oracle(floats))


@pytest.mark.parametrize(
    "preset",
    [
        "W4A16",
        "W4A16_ASYM",
        "W3A16",
        "W8A16",
        "W8A8",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "NVFP4A16",
        "MXFP4A16",
        "MXFP8A16",
    ],
)
def test_what_compressed_tensors_writes(bitmill, llama, tmp_path, preset):
    weights = by_compressed_tensors(llama, tmp_path / "m", {preset: ["Linear"]})
    name = "model.layers.0.mlp.down_proj.weight"
    assert_same_weights(decoded(bitmill, tmp_path / "m", name), weights[name].numpy())
    example_of(llama, tmp_path / "m", weights).check(bitmill, "ref")


def in_activation_order(name, weight):
    """Layers that share an input share its order, and each expert has its own. K stays float, beside Q and V."""
    if "k_proj" in name:
        return {"weight": weight}, weight
    return gptq(weight, group=32, desc_act=crc32(re.sub(r"([qv]|gate|up)_proj", "", name).encode()))


@pytest.fixture(scope="module", params=["compressed-tensors", "gptq", "desc_act", "awq", "modelopt", "stacked"])
def mixed(request, llama, tmp_path_factory):
    """Checkpoints whose layers differ in bits or in kind, most of them with experts."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "compressed-tensors":
        presets = {"FP8_DYNAMIC": ["re:.*[qk]_proj"], "W4A16": ["re:.*[vo]_proj"], "NVFP4A16": ["re:.*mlp.*_proj"]}
        return example_of(llama, folder / "m", by_compressed_tensors(llama, folder / "m", presets))
    config = config_of("qwen3_moe", **SIZES, moe_intermediate_size=128)
    source = write_published(folder / "source", config, torch.float32)
    if request.param == "stacked":
        return example_of(source, folder / "m", stacked_by_transformers(source, folder / "m", [64, 128]))
    section, quantize = {
        "desc_act": (GPTQ | {"desc_act": True}, in_activation_order),
        "gptq": (GPTQ, lambda name, weight: gptq(weight, bits=8 if "v_proj" in name else 4)),
        "awq": (AWQ, lambda _, weight: awq(weight, zeros=(6, 10))),
        "modelopt": (
            {"quant_method": "modelopt"},
            lambda name, w: (modelopt_nvfp4 if "mlp" in name else fp8_blocks)(w),
        ),
    }[request.param]
    return example_of(source, folder / "m", by_hand(source, folder / "m", section, quantize))


@on_every_device
def test_logits(bitmill, mixed, device):
    mixed.check(bitmill, device, length=12)


def test_a_model_in_tq1_0(bitmill, tmp_path):
    example = make_example(tmp_path, "qwen3_moe", "TQ1_0", **SIZES, moe_intermediate_size=256, head_dim=64)
    for device in ("ref", "cpu", "sim"):
        example.check(bitmill, device, length=12)


def test_a_gguf_model_in_e4m3_takes_its_tensor_scales(bitmill, llama, tmp_path, monkeypatch):
    config = json.loads((llama / "config.json").read_text())
    tensors = tiny_gguf.gguf_tensors(config, read_weights(llama))
    rounded = dict(tensors)

    def add_e4m3(writer, name, _shape, _random):
        scale = np.abs(tensors[name]).max() / np.float32(448)
        codes = torch.tensor(tensors[name] / scale).to(torch.float8_e4m3fn)
        rounded[name] = codes.float().numpy() * scale
        writer.add_tensor(name, codes.view(torch.uint8).numpy(), raw_dtype=43)
        writer.add_tensor(name.replace(".weight", ".scale"), np.float32([scale]))

    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, 43, (1, 1))  # the package has yet to learn the type
    monkeypatch.setattr(tiny_gguf, "add_nvfp4", add_e4m3)
    tiny_gguf.write_gguf(tmp_path / "e4m3.gguf", config, tensors, "NVFP4")
    tiny_gguf.write_gguf(tmp_path / "f32.gguf", config, rounded, "F32")
    actual, expected = (
        logits(bitmill, tmp_path / f"{name}.gguf", [1, 2], "--device", "ref") for name in ("e4m3", "f32")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_tied_head_that_is_stored_and_quantized(bitmill, llama, tmp_path):
    """The loader compares it with the embedding, which has to unpack both."""
    arrays = load_file(llama / "model.safetensors")
    table, _ = gptq(arrays.pop("model.embed_tokens.weight"))
    del arrays["lm_head.weight"]
    arrays |= {f"{name}.{key}": table[key].clone() for name in ("model.embed_tokens", "lm_head") for key in table}
    config = json.loads((llama / "config.json").read_text()) | {"quantization_config": GPTQ}
    folders = [
        write_folder(tmp_path / f"{tied}", config | {"tie_word_embeddings": tied}, arrays) for tied in (True, False)
    ]
    np.testing.assert_array_equal(*(logits(bitmill, folder, [1, 2], "--device", "ref") for folder in folders))


def test_layers_that_share_an_input_must_share_its_order(bitmill, llama, tmp_path):
    by_hand(llama, tmp_path / "m", GPTQ, lambda name, weight: gptq(weight, desc_act=crc32(name.encode())))
    message = bitmill.error("logits", tmp_path / "m", "--ids", 1, "-o", tmp_path / "out.npy", "--device", "ref")
    assert "q_proj.weight: the layers that share its input have different g_idx" in message


@pytest.mark.parametrize("device", ["ref", "cpu", "sim"])
@pytest.mark.parametrize("desc_act", [None, 1])
def test_the_library_gives_a_layer_as_a_weight(tmp_path, device, desc_act):
    from package import bitmill

    arrays, values = gptq(random_weight(), desc_act=desc_act)
    weight = pickle.loads(pickle.dumps(bitmill.open(one_layer(tmp_path, GPTQ, arrays))["w.weight"])).to(device)
    np.testing.assert_array_equal(bitmill.dequantize(weight), values.numpy())
    np.testing.assert_array_equal(bitmill.embed(np.int32([7, 2]), weight), values.numpy()[[7, 2]])
    x, gain = torch.randn(3, 384).half(), torch.rand(384)
    expected = torch.nn.functional.rms_norm(x.float(), [384], gain, 1e-5) @ values.T
    both = bitmill.matmul(x.numpy(), bitmill.join([weight, weight]), norm_weight=gain.numpy())
    assert np.linalg.norm(both[:, 160:] - expected.numpy()) < 1e-2 * expected.norm()


def changing(name, change):
    return lambda arrays: {key: change(array) if key == name else array for key, array in arrays.items()}


def as_words(weight):
    arrays, values = gptq(weight)
    return {"weight_packed": arrays["qweight"].T, "weight_scale": arrays["scales"].T}, values


def without(name):
    return lambda arrays: {key: array for key, array in arrays.items() if key != name}


@pytest.mark.parametrize(
    ("section", "quantize", "damage", "cause"),
    [
        ({"quant_method": "finch"}, gptq, dict, 'is quantized by "finch", which is not supported'),
        (None, gptq, dict, "no quantization_config"),
        (GPTQ | {"checkpoint_format": "marlin"}, gptq, dict, 'checkpoint_format "marlin"'),
        (AWQ | {"version": "gemv"}, awq, dict, 'version "gemv"'),
        (TENSORS | {"transform_config": {"config_groups": {"u": {}}}}, fp8_blocks, dict, "rotated (transform_config)"),
        (TENSORS | {"format": "marlin-24"}, fp8_blocks, dict, 'format "marlin-24"'),
        (GPTQ, gptq, without("scales"), "its scales is missing"),
        (GPTQ, gptq, changing("scales", lambda array: array[:, 1:]), "its scales is F16 [3, 159]"),
        (GPTQ, gptq, changing("scales", lambda array: array * np.nan), "has the scale nan"),
        (GPTQ, gptq, changing("qzeros", lambda array: array[1:]), "its qzeros is I32 [2, 20]"),
        (GPTQ, gptq, changing("g_idx", lambda order: order + 1), "a g_idx of 3 for column 256, but only 3 groups"),
        (GPTQ, gptq, changing("g_idx", lambda order: order - 1), "a g_idx of -1"),
        (GPTQ, gptq, changing("g_idx", lambda order: order // 2), "a g_idx with more than 128 columns in group 0"),
        (GPTQ | {"desc_act": True}, gptq, without("g_idx"), "its g_idx is missing"),
        (TENSORS | {"config_groups": {"a": {"weights": REORDERED}}}, as_words, dict, "its weight_g_idx is missing"),
        (TENSORS, lambda weight: ({"weight": weight.to(torch.int8)}, weight), dict, "its weight_scale is missing"),
        (FP8, modelopt_nvfp4, without("weight_scale"), "its weight_scale is missing"),
        ({"quant_method": "finch"}, modelopt_nvfp4, without("weight_scale"), 'is quantized by "finch"'),
        (GPTQ, lambda weight: gptq(weight, group=16), dict, "groups of 16, which is not supported"),
        (AWQ, awq, changing("qweight", lambda array: array[:, 1:]), "does not fit"),
        (FP8, fp8_blocks, without("weight_scale_inv"), "its weight_scale is missing"),
        (FP8, fp8_blocks, changing("weight_scale_inv", lambda array: array.T), "its weight_scale_inv is F32 [3, 2]"),
        (FP8, modelopt_nvfp4, lambda arrays: arrays | {"pre_quant_scale": torch.ones(384)}, "with a pre_quant_scale"),
        (auto_round("auto_round") | {"spinquant_config": {"r3": True}}, gptq, dict, "rotated (spinquant_config)"),
        (auto_round("auto_round") | {"extra_config": {"w": {"data_type": "mx_int"}}}, gptq, dict, '"mx_int"'),
        (FP8, modelopt_nvfp4, without("weight_scale_2"), "its weight_scale_2 is missing"),
        (FP8, modelopt_nvfp4, changing("weight_scale_2", torch.zeros_like), "the global scale 0"),
    ],
)
def test_a_bad_layer_is_named_with_its_cause(bitmill, tmp_path, section, quantize, damage, cause):
    model = one_layer(tmp_path, section, damage(quantize(random_weight())[0]))
    message = bitmill.error("inspect", model, "--tensor", "w.weight", "-o", tmp_path / "out.npy")
    assert "tensor w.weight" in message
    assert cause in message


def test_a_bad_stack_with_a_second_array_of_codes(bitmill, tmp_path):
    arrays = {"down_proj": torch.zeros(8, 512, 512).to(torch.float8_e4m3fn)}
    arrays |= {"down_proj_packed": torch.zeros(1, 256).byte(), "down_proj_scale": torch.zeros(1, 16).byte()}
    message = bitmill.error(
        "inspect", one_layer(tmp_path, FP8, arrays), "--tensor", "w.down_proj", "-o", tmp_path / "o"
    )
    assert "w.down_proj is quantized, but has more than one array of codes" in message


def test_floats_that_expect_a_rotation_do_not_run(bitmill, llama, tmp_path, monkeypatch):
    config, arrays = json.loads((llama / "config.json").read_text()), load_file(llama / "model.safetensors")
    write_folder(tmp_path / "a", config | {"quantization_config": TENSORS | {"transform_config": [1]}}, arrays)
    (write_folder(tmp_path / "b", config, arrays) / "hadamard_packing.json").write_text("{}")
    write_header = gguf.GGUFWriter.write_header_to_file
    mark = lambda writer: (writer.add_uint32("prism.hadamard.version", 1), write_header(writer))  # noqa: E731
    monkeypatch.setattr(gguf.GGUFWriter, "write_header_to_file", mark)
    tiny_gguf.write_gguf(tmp_path / "c", config, tiny_gguf.gguf_tensors(config, read_weights(llama)), "F32")
    for name in "abc":
        assert "rotat" in bitmill.error("logits", tmp_path / name, "--ids", 1, "-o", tmp_path / "out.npy")


def test_the_scales_of_a_quantized_cache_change_nothing(bitmill, llama, tmp_path):
    config, arrays = json.loads((llama / "config.json").read_text()), load_file(llama / "model.safetensors")
    names = ["k_scale", "v_zero_point", "k_proj.k_bias", "v_proj.v_scale"]
    arrays |= {f"model.layers.0.self_attn.{name}": torch.ones(1) / 2 for name in names}
    write_folder(tmp_path / "a", config | {"quantization_config": TENSORS}, arrays)
    scales = {f"blk.0.attn_{name}.{name}_scale": np.float32([0.5]) for name in "kv"}
    tiny_gguf.write_gguf(tmp_path / "b", config, tiny_gguf.gguf_tensors(config, read_weights(llama)) | scales, "F32")
    expected = logits(bitmill, llama, [1, 2], "--device", "ref")
    for name in "ab":
        np.testing.assert_allclose(logits(bitmill, tmp_path / name, [1, 2], "--device", "ref"), expected, atol=1e-4)


@pytest.mark.parametrize(("kind", "expected"), [("gptq", "int4-g128-f16"), ("fp8", "FP8-A8"), ("nvfp4", "mlx-nvfp4")])
def test_a_synthetic_folder_runs(bitmill, tmp_path, kind, expected):
    cuts = ["--layers", "1", "--vocab", "512"]
    subprocess.run([sys.executable, ROOT / "bench/synth_hf.py", "qwen3-0.6b", kind, tmp_path / "m", *cuts], check=True)
    assert format_of(bitmill, tmp_path / "m", "model.layers.0.mlp.up_proj.weight") == expected
    assert 0.5 < logits(bitmill, tmp_path / "m", [5, 300, 17], "--device", "cpu").std() < 3
