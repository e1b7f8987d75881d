"""Small random Gemma 3 and Gemma 4 models in each kind of file."""

import gguf
import numpy as np
import torch
from model_zoo import Example
from tiny_gguf import add_settings, add_tokenizer, finish_gguf, gguf_names, read_gguf
from tiny_mlx import decode_mlx, write_mlx
from tiny_models import COMMON, VOCAB, Oracle, randomize, read_weights, write_published, write_weights

SLIDING, GLOBAL = "sliding_attention", "full_attention"
GEMMA = COMMON | {"head_dim": 32, "sliding_window": 9, "tie_word_embeddings": True, "pad_token_id": None}
GEMMA4 = {key: value for key, value in GEMMA.items() if key != "rope_theta"} | {
    "model_type": "gemma4_text",
    "architectures": ["Gemma4ForCausalLM"],
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCAB,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 200.0},
        GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 3000.0},
    },
}
CONFIGS = {
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 32,
        "rope_local_base_freq": 200.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, GLOBAL] * 2,
        "intermediate_size": 64,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 64,
    },
    "gemma4_moe": GEMMA4
    | {
        "layer_types": [SLIDING, GLOBAL],
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
}


def is_gemma3(config):
    return config["model_type"] == "gemma3_text"


def randomize_gemma(model):
    """Gemma 3 adds 1 to its norms, and Gemma 4 has weights do what other families do with constants."""
    randomize(model)
    for name, weight in model.state_dict().items():
        if model.config.model_type == "gemma3_text":
            weight.sub_(1 if "norm" in name else 0)
        elif "k_norm" in name:
            weight.mul_(len(weight) ** -0.5)
        elif name.endswith("router.scale"):
            weight.add_(1).mul_(len(weight) ** 0.5)
        elif name.endswith(("per_expert_scale", "layer_scalar")):
            weight.uniform_(0.5, 1.5)


class GemmaOracle(Oracle):
    USED_EXPERTS = "top_k_experts"

    def router_scores(self, ids):
        outputs = self.model.model(torch.tensor([ids]), output_router_logits=True).router_logits
        return [logs - logs.mean(-1, keepdim=True) for logs in map(torch.log, outputs)]


def add_gemma4_settings(writer, config):
    slides = [kind == SLIDING for kind in config["layer_types"]]
    shared, width = config["num_kv_shared_layers"], config["intermediate_size"]
    kv_heads = config["num_key_value_heads"]
    writer.add_feed_forward_length([width] * (len(slides) - shared) + [2 * width] * shared)
    writer.add_head_count_kv([kv_heads if s else config.get("num_global_key_value_heads", kv_heads) for s in slides])
    writer.add_sliding_window_pattern(slides)
    writer.add_shared_kv_layers(shared)
    writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"])
    writer.add_key_length(config["global_head_dim"])
    writer.add_key_length_swa(config["head_dim"])
    writer.add_rope_dimension_count(config["global_head_dim"])
    writer.add_rope_dimension_count_swa(config["head_dim"])
    writer.add_rope_freq_base_swa(config["rope_parameters"][SLIDING]["rope_theta"])
    writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    if config.get("enable_moe_block"):
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["top_k_experts"])


def names_in_gguf(config, names):
    family = gguf.MODEL_ARCH.GEMMA3 if is_gemma3(config) else gguf.MODEL_ARCH.GEMMA4
    scales = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
    whole = {name: name.removesuffix(".weight") + ".weight" for name in names}
    mapped = gguf_names(family, config["num_hidden_layers"], whole.values())
    targets = {name: mapped[whole[name]] for name in names}
    for layer in range(config["num_hidden_layers"] if config.get("enable_moe_block") else 0):
        targets |= {f"model.layers.{layer}.{name}": f"blk.{layer}.{target}" for name, target in scales.items()}
    return targets


def norm_offset(config, name):
    return np.float32(is_gemma3(config) and "norm" in name)


def write_gemma_gguf(path, config, weights, mix):
    targets = names_in_gguf(config, weights)
    tensors = {targets[name]: array + norm_offset(config, name) for name, array in weights.items()}
    writer = gguf.GGUFWriter(path, config["model_type"].removesuffix("_text"))
    add_settings(writer, {"rope_theta": 3000.0} | config)
    add_tokenizer(writer)
    writer.add_sliding_window(config["sliding_window"])
    if is_gemma3(config):
        writer.add_sliding_window_pattern(config["sliding_window_pattern"])
        writer.add_rope_freq_base_swa(config["rope_local_base_freq"])
    else:
        add_gemma4_settings(writer, config)
        pairs = config["global_head_dim"] // 2
        tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32)
    finish_gguf(writer, tensors, mix)
    return path


def make_gemma(folder, family, kind, **changes):
    """`kind` is hf, mlx or a GGUF mix."""
    config = CONFIGS[family] | ({"hidden_size": 256} if kind == "Q4_K_M" else {}) | changes
    source = write_published(folder / "hf", config, fill=randomize_gemma)
    if kind == "hf":
        return Example(source, GemmaOracle(source))
    weights = read_weights(source)
    if kind == "mlx":
        path = write_mlx(folder / "mlx", source)
        decoded = decode_mlx(path, weights)
    else:
        path = write_gemma_gguf(folder / "model.gguf", config, weights, kind)
        stored = read_gguf(path)
        decoded = {name: stored[at] - norm_offset(config, name) for name, at in names_in_gguf(config, weights).items()}
    return Example(path, GemmaOracle(write_weights(folder / "decoded", config, decoded)))
