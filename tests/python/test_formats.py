"""Every format decodes as the gguf and mlx packages decode it, and encodes about as well as their makers do."""

import gguf
import mlx.core as mx
import numpy as np
import pytest
from stored import assert_same_weights, decoded, mlx_layer, write_gguf, write_mlx

GGUF_FORMATS = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4"]
GGUF_FORMATS += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ3_S"]
READ_ONLY_FORMATS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "TQ1_0", "TQ2_0", "NVFP4"]
SCALE_TYPES = {"f16": mx.float16, "bf16": mx.bfloat16, "f32": mx.float32}
MLX_FORMATS = {
    f"mlx-{bits}-g{group}-{name}": ({"bits": bits, "group_size": group}, dtype)
    for bits in (2, 3, 4, 5, 6, 8)
    for group in (32, 64, 128)
    for name, dtype in SCALE_TYPES.items()
}
MLX_FORMATS |= {f"mlx-{mode}": ({"mode": mode}, mx.float32) for mode in ("mxfp4", "nvfp4", "mxfp8")}
# The gguf package cannot write these. The errors are those of ggml 0.12's ggml_quantize_chunk on `weights`.
GGML_ERRORS = {"Q2_K": 0.32886, "Q3_K": 0.17185, "Q4_K": 0.08089, "Q5_K": 0.04110, "Q6_K": 0.02078}
GGML_ERRORS |= {"IQ4_NL": 0.08618, "IQ4_XS": 0.08693, "IQ3_S": 0.18405}


def random_blocks(kind, count):
    """Random bytes reach every code and scale, negative ones too. Blocks that hold NaN or infinity are left out."""
    blocks = np.random.default_rng(kind.value).integers(0, 256, (2 * count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(all="ignore"):
        return blocks[np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)][:count]


@pytest.mark.parametrize("name", GGUF_FORMATS + READ_ONLY_FORMATS)
def test_gguf_format_decodes_as_gguf_does(bitmill, tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    data = random_blocks(kind, 2 * 45 * (12 if "IQ" in name else 3))  # enough to meet each entry of a codebook
    if name == "NVFP4":
        data[:, :4] %= 0x7F  # its scales are positive numbers
    data = data.reshape(2, 45, -1)
    model = write_gguf(tmp_path / "m.gguf", {"pad": np.ones(3, np.float32), "w": (data, kind)})
    np.testing.assert_array_equal(decoded(bitmill, model, "w"), gguf.dequantize(data, kind), strict=True)


@pytest.mark.parametrize(("type_id", "values"), [(41, [-1, 1]), (42, [-1, 0, 1, 2])], ids=["Q1_0", "Q2_0"])
def test_formats_that_gguf_cannot_decode(bitmill, tmp_path, monkeypatch, type_id, values):
    """As ggml-quants.c defines them: an f16 scale, then 16 bytes of codes, lowest bits first."""
    bits = len(values) // 2
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, type_id, (128 // bits, 18))
    rng = np.random.default_rng(type_id)
    scales, codes = rng.standard_normal((10, 1)).astype(np.float16), rng.integers(0, 256, (10, 16), np.uint8)
    model = write_gguf(tmp_path / "m.gguf", {"w": (np.hstack([scales.view(np.uint8), codes]).reshape(5, -1), type_id)})
    weights = np.float32(values)[codes[:, :, None] >> np.arange(0, 8, bits) & (2**bits - 1)].reshape(10, -1) * scales
    np.testing.assert_array_equal(decoded(bitmill, model, "w"), weights.reshape(5, -1), strict=True)


@pytest.mark.parametrize("device", ["ref", "cpu", "sim"])
@pytest.mark.parametrize("name", ["TQ1_0", "F8_E4M3"])
def test_a_format_that_runs_as_another_keeps_every_weight(tmp_path, monkeypatch, name, device):
    from package import bitmill

    if name == "TQ1_0":
        kind = gguf.GGMLQuantizationType.TQ1_0
        data = random_blocks(kind, 40).reshape(20, -1)
        weights = gguf.dequantize(data, kind)
    else:
        kind = 43
        monkeypatch.setitem(gguf.GGML_QUANT_SIZES, kind, (1, 1))
        data = np.random.default_rng(kind).choice(np.setdiff1d(range(256), [127, 255]), (20, 128)).astype(np.uint8)
        weights = np.array(mx.from_fp8(mx.array(data), mx.float32))
    weight = bitmill.open(write_gguf(tmp_path / "m.gguf", {"w": (data, kind)}))["w"]
    np.testing.assert_array_equal(bitmill.dequantize(weight.to(device)), weights)


@pytest.mark.parametrize("name", MLX_FORMATS)
def test_mlx_format_decodes_as_mlx_does(bitmill, tmp_path, name):
    scheme, dtype = MLX_FORMATS[name]
    rng = np.random.default_rng(1)
    weights = rng.standard_normal((2, 17, 384)) * np.logspace(-3, 2, 17)[:, None]
    arrays, expected = mlx_layer("w", mx.array(weights.astype(np.float32)).astype(dtype), **scheme)
    model = write_mlx(tmp_path / "m", arrays, {"quantization": scheme})
    assert_same_weights(decoded(bitmill, model, "w.weight"), expected)
    assert f"\n{name} " in bitmill("inspect", model)


@pytest.fixture(scope="module")
def weights():
    """Heavy tails, like trained weights, and exact in every 16-bit type."""
    values = np.random.default_rng(7).standard_t(6, (64, 1024)).astype(np.float32) * 0.05
    return np.array(mx.array(values).astype(mx.bfloat16).astype(mx.float16).astype(mx.float32))


@pytest.fixture(scope="module")
def float_model(tmp_path_factory, weights):
    tensors = {"w": weights, "k576": weights[:, :576], "k40": weights[:, :40]}
    return write_gguf(tmp_path_factory.mktemp("float") / "m.gguf", tensors)


def error_of(approximation, weights):
    return np.linalg.norm(approximation - weights) / np.linalg.norm(weights)


def peer_error(name, weights):
    if name in GGML_ERRORS:
        return GGML_ERRORS[name]
    if name in MLX_FORMATS:
        scheme, dtype = MLX_FORMATS[name]
        return error_of(mlx_layer("w", mx.array(weights).astype(dtype), **scheme)[1], weights)
    kind = gguf.GGMLQuantizationType[name]
    return error_of(gguf.dequantize(gguf.quantize(weights, kind), kind), weights)


@pytest.mark.parametrize("name", [name for name in [*GGUF_FORMATS, *MLX_FORMATS] if name not in ("F32", "F16", "BF16")])
def test_encoder_is_as_accurate_as_the_peer(bitmill, float_model, weights, name):
    ratio = error_of(decoded(bitmill, float_model, "w", "--quantize", name), weights) / peer_error(name, weights)
    assert 0.5 < ratio <= 1.02


@pytest.mark.parametrize(
    ("tensor", "asked", "used"),
    [
        ("w", "q4_k_m", "Q4_K"),
        ("w", "mlx-4", "mlx-4-g64-f16"),
        ("k576", "Q4_K", "Q5_0"),
        ("k576", "Q6_K", "Q8_0"),
        ("k576", "mlx-3-g128", "mlx-3-g64-f16"),
        ("k40", "Q4_K", "F32"),
    ],
)
def test_format_names_and_fallbacks(bitmill, float_model, tensor, asked, used):
    results = [decoded(bitmill, float_model, tensor, "--quantize", name) for name in (asked, used)]
    np.testing.assert_array_equal(*results)


def test_a_format_that_is_only_read_is_not_written(bitmill, float_model):
    assert "runs IQ2_S weights but cannot make them" in bitmill.error("inspect", float_model, "--quantize", "iq2_s")


def test_the_tests_cover_every_named_format(bitmill, float_model):
    message = bitmill.error("inspect", float_model, "--quantize", "Q9")
    listed = message.split("; use ")[1].split(", or ")[0].split(", ")
    assert set(listed) == {name for name in [*GGUF_FORMATS, *MLX_FORMATS] if "-g" not in name}
