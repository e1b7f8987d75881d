"""A tiny model as a GGUF file by llama.cpp's gguf package, and a GGUF file's weights as that package decodes them."""

import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tiny_models import END, SPECIAL, TEMPLATE, TOKENS

ARCHITECTURES = {
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "qwen3_next": gguf.MODEL_ARCH.QWEN3NEXT,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": gguf.MODEL_ARCH.QWEN35MOE,
}
EXPERT = re.compile(r"experts\.(\d+)\.")


def architecture(config):
    return ARCHITECTURES.get(config["model_type"], gguf.MODEL_ARCH.LLAMA)


def places(config, names):
    """For each Hugging Face name, the GGUF tensor and the expert within it."""
    table = gguf.get_tensor_name_map(architecture(config), config["num_hidden_layers"])
    for name in names:
        expert = EXPERT.search(name)
        stacked = EXPERT.sub("experts.", name)
        if re.search(r"\.w[123]\.", stacked):
            stacked = stacked.replace("model.", "").replace("block_sparse_moe", "feed_forward")
        yield name, table.get_name(stacked, try_suffixes=(".weight", ".bias")), expert and int(expert[1])


def row_order(config, name, rows):
    """Which Hugging Face row each GGUF row is. Llama files interleave the two halves of each head of Q and K."""
    order = np.arange(rows)
    if architecture(config) != gguf.MODEL_ARCH.LLAMA or not re.search(r"attn_[qk]\.", name):
        return order
    heads = config["num_attention_heads" if "attn_q" in name else "num_key_value_heads"]
    return order.reshape(heads, 2, -1).transpose(0, 2, 1).ravel()


def random_k_blocks(kind, shape, random):
    """The gguf package decodes K formats but cannot encode them, so these blocks are random, with unit gain."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    blocks = random.integers(256, size=(*shape[:-1], shape[-1] // 256, size), dtype=np.uint8)
    gain = shape[-1] ** -0.5
    if kind == Type.Q4_K:
        blocks[..., :4] = np.array([gain / 260, gain / 260 * 7.5], np.float16).view(np.uint8)
    else:
        blocks[..., -2:] = np.array([gain / 1370], np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def add_nvfp4(writer, name, shape, random):
    """Random blocks with unit gain, and a tensor scale for the matrix or each expert, as llama.cpp has them."""
    blocks = random.integers(256, size=(*shape[:-1], shape[-1] // 64, 36), dtype=np.uint8)
    blocks[..., :4] = random.integers(0x60, 0x70, size=blocks[..., :4].shape)  # 32 to 120
    scales = (random.uniform(0.5, 1.5, shape[:-2] or 1) * shape[-1] ** -0.5 / 210).astype(np.float32)
    writer.add_tensor(name, blocks.reshape(*shape[:-1], -1), raw_dtype=Type.NVFP4)
    writer.add_tensor(name.replace(".weight", ".scale"), scales)
    writer.add_tensor(name.replace(".weight", ".input_scale"), np.full_like(scales, 3))


def type_of(mix, name, array):
    if array.ndim == 1 or "ffn_gate_inp" in name or "ssm_conv1d" in name:
        return Type.F32
    if mix != "Q4_K_M":
        return Type[mix]
    wide = re.search(r"blk\.1\.(attn_v|ffn_down)|^output", name)
    if array.shape[-1] % 256 != 0:
        return Type.Q8_0 if wide else Type.Q5_0
    return Type.Q6_K if wide else Type.Q4_K


def add_settings(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if "head_dim" in config:
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
    if "num_experts_per_tok" in config:
        writer.add_expert_count(config.get("num_experts") or config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    if "moe_intermediate_size" in config:
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    scaling = config.get("rope_scaling", {})
    if scaling.get("rope_type") in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(scaling["rope_type"]))
        writer.add_rope_scaling_factor(scaling["factor"])
    if scaling.get("rope_type") == "yarn":
        writer.add_rope_scaling_orig_ctx_len(scaling["original_max_position_embeddings"])


def add_tokenizer(writer):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.CONTROL if t in SPECIAL else gguf.TokenType.NORMAL for t in TOKENS])
    writer.add_token_merges(["t h"])
    writer.add_eos_token_id(END)
    writer.add_chat_template(TEMPLATE)


def gguf_tensors(config, weights):
    grouped = {}
    for name, target, expert in places(config, weights):
        grouped.setdefault(target, {})[expert] = weights[name][row_order(config, target, len(weights[name]))]
    return {
        name: parts[None] if None in parts else np.stack([parts[e] for e in sorted(parts)])
        for name, parts in grouped.items()
    }


def write_gguf(path, config, tensors, mix, named=None, **writer_options):
    writer = gguf.GGUFWriter(path, named or gguf.MODEL_ARCH_NAMES[architecture(config)], **writer_options)
    add_settings(writer, config)
    add_tokenizer(writer)
    finish_gguf(writer, tensors, mix)
    return path


def finish_gguf(writer, tensors, mix):
    random = np.random.default_rng(0)
    for name, array in tensors.items():
        kind = type_of(mix, name, array)
        if kind == Type.NVFP4:
            add_nvfp4(writer, name, array.shape, random)
            continue
        is_k = kind in (Type.Q4_K, Type.Q6_K)
        data = random_k_blocks(kind, array.shape, random) if is_k else gguf.quantize(array, kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(path):
    tensors = gguf.GGUFReader(path).tensors
    arrays = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in tensors}
    for name in (t.name for t in tensors if t.tensor_type == Type.NVFP4):
        scales = arrays[name.replace(".weight", ".scale")]
        arrays[name] = arrays[name] * scales.reshape(*arrays[name].shape[:-2], 1, 1)
    return arrays


def gguf_names(family, layers, names):
    """For a family whose tensors map one to one."""
    table = gguf.get_tensor_name_map(family, layers)
    return {name: table.get_name(name, try_suffixes=(".weight", ".bias")) for name in names}


def decode_gguf(path, config, names):
    """The file's weights under the given Hugging Face names."""
    stored = read_gguf(path)
    weights = {}
    for name, target, expert in places(config, names):
        array = stored[target] if expert is None else stored[target][expert]
        weights[name] = array[np.argsort(row_order(config, target, len(array)))]
    return weights
