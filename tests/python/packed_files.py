"""Quantizes a Hugging Face folder as each maker's tools do, and gives the weights that the result stands for.

compressed-tensors writes its own files. The other layouts are written here, bit by bit, from their descriptions.
"""

import json
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def packed(values, bits):
    """Along the last axis, into words, low bits first."""
    digits = (values.numpy().astype(np.uint8)[..., None] >> np.arange(bits)) & 1
    stream = np.packbits(digits.reshape(*values.shape[:-1], -1), axis=-1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(stream).view(np.int32))


def spread(scales, shape, rows, cols):
    return scales.float().repeat_interleave(rows, 0).repeat_interleave(cols, 1)[: shape[0], : shape[1]]


def integers(weight, bits, group, zeros):
    """Codes, zeros, scales and their meaning. `zeros` is a range to draw from, or None for the middle code."""
    rows, cols = weight.shape
    shape = (rows, -(-cols // group))
    zeros = torch.randint(*zeros, shape) if zeros else torch.full(shape, 1 << bits - 1)
    scales = ((torch.rand(shape) + 2) * weight.std() / (1 << bits - 1)).half()
    step, zero = (spread(array, weight.shape, 1, group) for array in (scales, zeros))
    codes = (weight / step + zero).round().clamp(0, (1 << bits) - 1)
    return codes, zeros, scales, (codes - zero) * step


def gptq(weight, bits=4, group=128, zeros=None, less_one=True, desc_act=None):
    """`desc_act` seeds the order in which the columns are dealt to the groups."""
    columns = torch.arange(weight.shape[1])
    if desc_act is not None:
        columns = torch.randperm(len(columns), generator=torch.Generator().manual_seed(desc_act))
    codes, zeros, scales, values = integers(weight[:, columns], bits, group, zeros)
    codes, values = codes[:, columns.argsort()], values[:, columns.argsort()]
    qzeros = packed(zeros.T, bits)
    if less_one:  # from the whole word where a word holds whole fields, as GPTQModel does
        qzeros = qzeros - packed(torch.ones_like(zeros.T), bits) if 32 % bits == 0 else packed(zeros.T - 1, bits)
    order = columns.argsort().int() // group
    arrays = {"qweight": packed(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": order}
    return arrays | {"bias": torch.zeros(len(weight), dtype=torch.half)}, values


def awq(weight, group=128, zeros=(0, 16)):
    codes, zeros, scales, values = integers(weight, 4, group, zeros)
    qweight, qzeros = (packed(array.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4) for array in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def fp8_blocks(weight, exponents=False):
    shape = [-(-size // 128) for size in weight.shape]
    scales = 2.0 ** torch.randint(-9, -6, shape) * (1 if exponents else torch.rand(shape) + 1)
    step = spread(scales, weight.shape, 128, 128)
    codes = (weight / step).clamp(-448, 448).to(torch.float8_e4m3fn)
    stored = (scales.log2() + 127).to(torch.uint8) if exponents else scales
    return {"weight": codes, "weight_scale_inv": stored}, codes.float() * step


def modelopt_nvfp4(weight):
    outer = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(-1) / 6 / outer).to(torch.float8_e4m3fn)
    step = spread(scales, weight.shape, 1, 16) * outer
    codes = ((weight / step)[..., None] - E2M1).abs().argmin(-1)
    arrays = {"weight": packed(codes, 4).view(torch.uint8), "weight_scale": scales, "weight_scale_2": outer}
    return arrays | {"input_scale": torch.tensor(1.0)}, E2M1[codes] * step


def write_folder(folder, config, arrays):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: array.contiguous() for name, array in arrays.items()}, folder / "model.safetensors")
    return folder


def by_hand(source, folder, section, quantize):
    """`quantize` gets a layer's name and weight. Gives all the weights, decoded."""
    torch.manual_seed(0)
    arrays = load_file(source / "model.safetensors")
    weights = {name: array.float() for name, array in arrays.items()}
    for name in [name for name in arrays if name.endswith("_proj.weight")]:
        layer, weights[name] = quantize(name, arrays.pop(name).float())
        arrays = {name.removesuffix("weight") + key: array for key, array in layer.items()} | arrays
    write_folder(folder, json.loads((source / "config.json").read_text()) | {"quantization_config": section}, arrays)
    return weights


def stacked_by_transformers(source, folder, block):
    """The experts as stacks, in FP8 as transformers rounds them. Gives all the weights, decoded."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    section = {"quant_method": "fp8", "weight_block_size": block}
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**section)))
    arrays, weights = dict(model.state_dict()), dict(model.state_dict())
    for name in [name for name in arrays if name.endswith("_proj")]:
        arrays |= quantizer.convert({name: [arrays[name]]})
        scales = arrays[f"{name}_scale_inv"]
        for axis in (1, 2):
            scales = scales.repeat_interleave(arrays[name].shape[axis] // scales.shape[axis], axis)
        weights[name] = arrays[name].float() * scales
        arrays[f"{name}_activation_scale"] = torch.ones(len(scales))
    write_folder(folder, json.loads((source / "config.json").read_text()) | {"quantization_config": section}, arrays)
    return weights


def calibrate(layer):
    """From each group's extremes. Gives the weights as compressed-tensors rounds and decodes them, in float32."""
    args, weight = layer.quantization_scheme.weights, layer.weight.data
    down, across = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
    groups = weight.reshape(down, len(weight) // down, across, -1)
    outer = None
    if hasattr(layer, "weight_global_scale"):
        outer = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), args, outer)
    layer.weight_scale.data = scale.to(layer.weight_scale.dtype).reshape(layer.weight_scale.shape)
    layer.weight_zero_point.data = zero.reshape(layer.weight_scale.shape)
    return fake_quantize(weight, layer.weight_scale.data, layer.weight_zero_point.data, args, outer)


def by_compressed_tensors(source, folder, presets):
    """`presets` maps the names of its schemes to their targets. Gives all the weights, decoded."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    weights = {name: array.clone() for name, array in model.state_dict().items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=dict(presets), ignore=["lm_head"]))
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            weights[f"{name}.weight"] = calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write_folder(folder, json.loads((source / "config.json").read_text()), model.state_dict())
    compressor.update_config(folder)
    return weights
