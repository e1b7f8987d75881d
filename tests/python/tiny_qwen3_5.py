"""Small random Qwen3.5 and Qwen3-Next models in each kind of file."""

import re

import gguf
import numpy as np
from model_zoo import Example
from tiny_gguf import add_settings, add_tokenizer, architecture, finish_gguf, gguf_tensors, read_gguf
from tiny_mlx import decode_mlx, write_mlx
from tiny_models import COMMON, Oracle, randomize, read_weights, write_published, write_weights

LINEAR, FULL = "linear_attention", "full_attention"
ROPE = {"rope_type": "default", "rope_theta": 3000.0, "partial_rotary_factor": 0.25}
HYBRID = {key: value for key, value in COMMON.items() if key != "rope_theta"} | {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "full_attention_interval": 2,  # mlx-lm goes by this alone
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
CONFIGS = {
    "qwen3_5": HYBRID
    | {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "tie_word_embeddings": True},
    "qwen3_5_moe": HYBRID | EXPERTS | {"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"]},
    "qwen3_next": {key: value for key, value in HYBRID.items() if key != "rope_parameters"}
    | EXPERTS
    | {
        "model_type": "qwen3_next",
        "architectures": ["Qwen3NextForCausalLM"],
        "rope_theta": 3000.0,
        "partial_rotary_factor": 0.25,
        "shared_expert_intermediate_size": 128,  # unlike the others, so it has ops of its own
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
}
WRAPPED = "model.language_model."
MERGES = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def norm_offset(name):
    return np.float32(name.endswith("norm.weight") and "linear_attn" not in name)


def randomize_qwen(model):
    """Heads remember from one token to dozens. The embedding has unit size, as the layers' results do."""
    randomize(model)
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight.uniform_(-4, 1)
        elif name.endswith("embed_tokens.weight"):
            weight.normal_()
        weight.sub_(float(norm_offset(name)))


def write_multimodal(folder, config, weights):
    """As Qwen3.5 is published: beside a vision tower and a layer that predicts further tokens."""
    wrapped = {re.sub(r"^model\.", WRAPPED, name): array for name, array in weights.items()}
    wrapped |= {name: np.ones((2, 2), np.float32) for name in ("model.visual.pos_embed.weight", "mtp.fc.weight")}
    outer = {"model_type": config["model_type"].removesuffix("_text"), "text_config": config, "vision_config": {}}
    return write_weights(folder, outer | {"tie_word_embeddings": config["tie_word_embeddings"]}, wrapped)


def make_mlx(folder, source, config, weights, **scheme):
    prefix = "language_model." if config["model_type"] != "qwen3_next" else ""
    if prefix:
        fused = fuse_experts(weights)
        wrapped = write_multimodal(folder / "wrapped", config, fused)
        for file in source.glob("tokenizer*"):
            (wrapped / file.name).write_bytes(file.read_bytes())
        source = wrapped
    path = write_mlx(folder / "mlx", source, **scheme)
    stored = decode_mlx(path, [prefix + name for name in weights])
    return path, {name: stored[prefix + name].reshape(w.shape) - norm_offset(name) for name, w in weights.items()}


def fuse_experts(weights):
    """As Qwen3.5 is published, whichever way transformers has saved them."""
    fused = {name: array for name, array in weights.items() if not re.search(r"experts\.\d", name)}
    for block in {name.split("experts.")[0] + "experts." for name in weights.keys() - fused.keys()}:
        count = sum(name.startswith(block) for name in weights) // 3
        gate, up, down = (
            np.stack([weights[f"{block}{e}.{role}_proj.weight"] for e in range(count)])
            for role in ("gate", "up", "down")
        )
        fused |= {block + "gate_up_proj": np.concatenate([gate, up], 1), block + "down_proj": down}
    return fused


class GgufLayout:
    """What conversion does to each tensor. It reorders the numbers of the elements, so that it can be undone."""

    def __init__(self, config, weights, merged):
        self.config = config
        sizes = np.cumsum([0, *(array.size for array in weights.values())])
        self.numbers = {
            n: np.arange(a, b).reshape(weights[n].shape) for n, a, b in zip(weights, sizes, sizes[1:], strict=False)
        }
        self.total = sizes[-1]
        moved = dict(pair for name, numbers in self.numbers.items() for pair in self.move(name, numbers))
        self.tensors = gguf_tensors(config, moved)
        for name, (first, second) in MERGES.items() if merged else ():
            for layer in (i for i, kind in enumerate(config["layer_types"]) if kind == LINEAR):
                halves = [self.tensors.pop(f"blk.{layer}.{half}.weight") for half in (first, second)]
                self.tensors[f"blk.{layer}.{name}.weight"] = np.concatenate(halves)

    def move(self, name, numbers):
        key_heads, heads = self.config["linear_num_key_heads"], self.config["linear_num_value_heads"]
        key_dim, width = self.config["linear_key_head_dim"], heads * self.config["linear_value_head_dim"]
        name = name.replace("dt_bias", "dt_proj.bias")
        numbers = numbers.squeeze() if "conv1d" in name or "shared_expert_gate" in name else numbers
        if "in_proj_qkvz" in name:
            groups = numbers.reshape(key_heads, -1, numbers.shape[1])
            kinds = np.split(groups, np.cumsum([key_dim, key_dim, width // key_heads]), axis=1)
            q, k, v, z = (kind.reshape(-1, numbers.shape[1]) for kind in kinds)
            return [(name.replace("qkvz", "qkv"), np.concatenate([q, k, v])), (name.replace("qkvz", "z"), z)]
        if self.config["model_type"] != "qwen3_next" and "linear_attn" in name and "norm" not in name:
            axis = int("out_proj" in name)
            count = min(width, numbers.shape[axis])  # the value heads come last
            first = numbers.shape[axis] - count
            tiled = np.arange(count).reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).ravel()
            numbers = numbers.take(np.concatenate([np.arange(first), first + tiled]), axis)
        return [(name, numbers)]

    def encode(self, weights):
        values = [-np.exp(array) if "A_log" in name else array + norm_offset(name) for name, array in weights.items()]
        flat = np.concatenate([array.ravel() for array in values])
        return {name: flat[numbers] for name, numbers in self.tensors.items()}

    def decode(self, stored):
        flat = np.full(self.total, np.nan, np.float32)
        for name, numbers in self.tensors.items():
            flat[numbers] = stored[name].reshape(numbers.shape)
        values = {name: flat[numbers] for name, numbers in self.numbers.items()}
        return {
            name: np.log(-array) if "A_log" in name else array - norm_offset(name) for name, array in values.items()
        }


def write_qwen_gguf(path, config, tensors, mix, current=True):
    """Files from before `current` have no list of recurrent layers, and none that predicts further tokens."""
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture(config)])
    layers = config["num_hidden_layers"]
    add_settings(writer, config | {"rope_theta": ROPE["rope_theta"], "num_hidden_layers": layers + current})
    add_tokenizer(writer)
    writer.add_rope_dimension_count(config["head_dim"] // 4)
    writer.add_rope_dimension_sections([3, 3, 2, 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    if "num_experts" in config:
        writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    if current:
        writer.add_array(
            f"{writer.arch}.attention.recurrent_layers", [k == LINEAR for k in [*config["layer_types"], FULL]]
        )
        writer.add_nextn_predict_layers(1)
        tensors = tensors | {f"blk.{layers}.nextn.enorm.weight": np.ones(config["hidden_size"], np.float32)}
    else:
        writer.add_full_attention_interval(config["full_attention_interval"])
    finish_gguf(writer, tensors, mix)
    return path


def make_qwen(folder, family, kind, current=True, mlx_scheme=None, **changes):
    """`kind` is hf, mlx or a GGUF mix."""
    config = CONFIGS[family] | ({"hidden_size": 256} if kind == "Q4_K_M" else {}) | changes
    source = write_published(folder / "hf", config, fill=randomize_qwen)
    if kind == "hf":
        return Example(source, Oracle(source))
    weights = read_weights(source)
    if kind == "mlx":
        path, decoded = make_mlx(folder, source, config, weights, **(mlx_scheme or {}))
    else:
        layout = GgufLayout(config, weights, merged=current and family == "qwen3_5")
        path = write_qwen_gguf(folder / "model.gguf", config, layout.encode(weights), kind, current)
        decoded = layout.decode(read_gguf(path))
    return Example(path, Oracle(write_weights(folder / "decoded", config, decoded)))
