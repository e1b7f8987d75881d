"""Writes this folder's files: one random layer as each of the makers' own tools saves it. Needs auto-round and
nvidia-modelopt, which the tests do not.

A file has the layer's arrays as `w.*`, its `quantization_config` and the tool's version as metadata, and in `y` the
product of `x` with the weights as that tool decodes them.
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

LAYER = "model.layers.0.self_attn.k_proj"
AUTO_ROUND = {
    "auto-round": ("auto_round", {}),
    "auto-round-2-bit": ("auto_round", {"bits": 2, "sym": False}),
    "auto-round-3-bit": ("auto_round", {"bits": 3}),
    "auto-round-mxfp4": ("auto_round", {"scheme": "MXFP4"}),
    "auto-round-fp8": ("auto_round", {"scheme": "FP8_BLOCK"}),
    "gptq": ("auto_gptq", {"sym": False}),
    "awq": ("auto_awq", {"sym": False}),
}
MODELOPT = {
    "modelopt-nvfp4": "NVFP4_DEFAULT_CFG",
    "modelopt-fp8": "FP8_DEFAULT_CFG",
    "modelopt-fp8-blocks": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
}


def random_model(rows):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 256, "head_dim": 32}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=rows // 32)
    config.architectures = ["LlamaForCausalLM"]
    return transformers.LlamaForCausalLM(config).to(torch.float16).eval()


def save(name, tool, folder, weight):
    folder = next(Path(folder).rglob("config.json")).parent
    stored = {key: array for file in folder.glob("*.safetensors") for key, array in load_file(file).items()}
    arrays = {key.replace(LAYER, "w"): array for key, array in stored.items() if key.startswith(LAYER)}
    x = torch.randn(4, weight.shape[1])
    section = json.loads((folder / "config.json").read_text())["quantization_config"]
    metadata = {"quantization_config": json.dumps(section), "tool": f"{tool} {version(tool)}"}
    save_file(arrays | {"x": x, "y": x @ weight.float().T}, Path(__file__).with_name(f"{name}.safetensors"), metadata)


def by_auto_round(name, packing, options, folder):
    """Its `fake` format has the rounded weights as floats."""
    from auto_round import AutoRound

    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    random_model(32).save_pretrained(folder / "source")
    for kind in (packing, "fake"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "source")
        rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, device_map="cpu", **options)
        rounder.quantize_and_save(str(folder / kind), format=kind)
    floats = {key: array for file in folder.glob("fake/**/*.safetensors") for key, array in load_file(file).items()}
    save(name, "auto-round", folder / packing, floats[f"{LAYER}.weight"])


def by_modelopt(name, preset, folder):
    torch.jit.script = lambda function: function  # which it still expects of PyTorch
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = random_model(256 if "blocks" in name else 32)
    quantization.quantize(model, getattr(quantization, preset), lambda _: None)
    layer = model.get_submodule(LAYER)
    weight = None if "nvfp4" in name else layer.weight_quantizer(layer.weight)
    export_hf_checkpoint(model, export_dir=folder)
    if weight is None:  # whose rounding runs only on a GPU
        packed = NVFP4QTensor((32, 256), torch.float32, layer.weight)
        weight = packed.dequantize(scale=layer.weight_scale, double_scale=layer.weight_scale_2, block_sizes={-1: 16})
    save(name, "nvidia-modelopt", folder, weight)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name, preset in MODELOPT.items():
        with tempfile.TemporaryDirectory() as folder:
            by_modelopt(name, preset, Path(folder))
    for name, (packing, options) in AUTO_ROUND.items():
        with tempfile.TemporaryDirectory() as folder:
            by_auto_round(name, packing, options, Path(folder))
