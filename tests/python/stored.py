"""Writes small checkpoints with the gguf and mlx packages, and reads tensors back through `inspect`."""

import json

import gguf
import mlx.core as mx
import numpy as np


def write_gguf(path, tensors, alignment=None, keys=None, **options):
    """A tensor is an array, or (its blocks as bytes, their type)."""
    writer = gguf.GGUFWriter(path, "none", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, values in (keys or {}).items():
        writer.add_array(key, values)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def mlx_layer(name, weights, **scheme):
    """The arrays of one quantized layer, and the weights that MLX decodes them to in float32."""
    packed, scales, *biases = mx.quantize(weights, **scheme)
    arrays = dict(zip((f"{name}.weight", f"{name}.scales", f"{name}.biases"), (packed, scales, *biases), strict=False))
    wide = [array.astype(mx.float32) for array in (scales, *biases)] if biases else [scales]
    return arrays, np.array(mx.dequantize(packed, *wide, **scheme, dtype=mx.float32))


def write_mlx(folder, arrays, config=None, name="model.safetensors"):
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / name), arrays)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def decoded(bitmill, model, name, *options):
    output = model.parent / "decoded.npy"
    bitmill("inspect", model, "--tensor", name, "-o", output, *options)
    return np.load(output)


def assert_same_weights(actual, expected):
    """Equal but for one float32 rounding of the product, which a fused multiply-add leaves out."""
    assert actual.dtype == np.float32
    assert actual.shape == expected.shape
    assert np.isfinite(expected).all()
    row_peak = np.abs(expected).max(axis=-1, keepdims=True)
    assert (np.abs(actual - expected) <= 2**-22 * row_peak).all()
