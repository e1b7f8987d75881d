"""The settings and tensors of published models, named as llama.cpp's converter names them. For synth_gguf.py."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

Value = str | int | float | list[str] | list[int] | list[bool]


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int  # of an expert, if there are any
    vocab: int
    tied: bool = False
    experts: int = 0
    experts_used: int = 0
    value_heads: int = 0  # of Gated DeltaNet


SHAPES = {
    "llama-8b": Shape("llama", 32, 4096, 32, 8, 128, 14336, 128256),
    "llama-70b": Shape("llama", 80, 8192, 64, 8, 128, 28672, 128256),
    "qwen2-1.5b": Shape("qwen2", 28, 1536, 12, 2, 128, 8960, 151936, tied=True),
    "qwen3-0.6b": Shape("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, tied=True),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, experts=128, experts_used=8),
    "qwen3.5-35b-a3b": Shape(
        "qwen35moe", 40, 2048, 16, 2, 256, 512, 248320, experts=256, experts_used=8, value_heads=32
    ),
    "qwen3-next-80b-a3b": Shape(  # its sizes, in the layout of Qwen3.5
        "qwen35moe", 48, 2048, 16, 2, 256, 512, 151936, experts=512, experts_used=10, value_heads=32
    ),
    "qwen3.8-27b": Shape("qwen35", 64, 5120, 24, 4, 256, 17408, 248320, value_heads=48),
    "glm-4.7-flash": Shape("deepseek2", 47, 2048, 20, 1, 576, 1536, 154880, experts=64, experts_used=4),
    "gemma4-26b-a4b": Shape("gemma4", 30, 2816, 16, 8, 256, 704, 262144, tied=True, experts=128, experts_used=8),
    "gpt-oss-20b": Shape("gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, experts=32, experts_used=4),
    "nemotron3-30b-a3b": Shape("nemotron_h_moe", 52, 2688, 32, 2, 128, 1856, 131072, experts=128, experts_used=6),
}

# Random branches at full gain pull every token's stream the same way, and a deep router then favours a few experts.
BRANCH_GAIN = 0.25

# Qwen3.5 and later
ATTENTION_INTERVAL, KEY_HEADS, DELTA_DIM, TAPS = 4, 16, 128, 4
# GLM-4.7-Flash
QUERY_RANK, LATENT, ROTARY_DIM, LATENT_HEAD_DIM, FIRST_FFN = 768, 512, 64, 256, 10240
# Gemma 4 26B-A4B
GLOBAL_INTERVAL, GLOBAL_KV_HEADS, GLOBAL_HEAD_DIM, DENSE_FFN = 6, 2, 512, 2112
# Nemotron 3 Nano: Mamba, experts or attention
NEMOTRON_PATTERN = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
MAMBA_HEADS, MAMBA_WIDTH, MAMBA_GROUPS, MAMBA_STATE = 64, 4096, 8, 128


@dataclass(frozen=True)
class Tensor:
    name: str
    dims: tuple[int, ...]  # K first
    deviation: float
    mean: float | tuple[float, ...] = 0  # only of a tensor that is not quantized
    quantized: bool = False


def matrix(name: str, *dims: int, gain: float = 1, quantized: bool = True) -> Tensor:
    return Tensor(f"{name}.weight", dims, gain * dims[0] ** -0.5, quantized=quantized)


def near(value: float, name: str, size: int) -> Tensor:
    return Tensor(name, (size,), abs(value) / 16, value)


def norm(name: str, size: int, gain: float = 1) -> Tensor:
    return near(gain, f"{name}.weight", size)


def mlp(s: Shape, suffix: str, width: int, *stack: int, gain: float = 1) -> Iterator[Tensor]:
    yield matrix(f"ffn_gate{suffix}", s.hidden, width, *stack)
    yield matrix(f"ffn_up{suffix}", s.hidden, width, *stack)
    yield matrix(f"ffn_down{suffix}", width, s.hidden, *stack, gain=gain)


def router(s: Shape) -> Tensor:
    return matrix("ffn_gate_inp", s.hidden, s.experts, quantized=False)


def llama_layer(s: Shape, _: int) -> Iterator[Tensor]:
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    yield from (norm("attn_norm", s.hidden), norm("ffn_norm", s.hidden))
    if s.arch.startswith("qwen3"):
        yield from (norm("attn_q_norm", s.head_dim), norm("attn_k_norm", s.head_dim))
    for name, outputs in (("attn_q", q), ("attn_k", kv), ("attn_v", kv)):
        yield matrix(name, s.hidden, outputs)
        if s.arch == "qwen2":
            yield Tensor(f"{name}.bias", (outputs,), outputs**-0.5)
    yield matrix("attn_output", q, s.hidden)
    yield from (router(s), *mlp(s, "_exps", s.ffn, s.experts)) if s.experts else mlp(s, "", s.ffn)


def llama_settings(s: Shape) -> dict[str, Value]:
    return {
        "context_length": 131072,
        "feed_forward_length": s.ffn * max(s.experts_used, 1),
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500000.0,
        "vocab_size": s.vocab,
    }


def draft_layers(s: Shape) -> int:
    """The MTP head, which is stored as one more layer."""
    return 1 if s.arch == "qwen35" else 0


def is_recurrent(s: Shape, layer: int) -> bool:
    return layer < s.layers and (layer + 1) % ATTENTION_INTERVAL != 0


def qwen35_layer(s: Shape, layer: int) -> Iterator[Tensor]:
    yield from (norm("attn_norm", s.hidden), norm("post_attention_norm", s.hidden))
    if is_recurrent(s, layer):
        width, channels = s.value_heads * DELTA_DIM, (2 * KEY_HEADS + s.value_heads) * DELTA_DIM
        yield from (matrix("attn_qkv", s.hidden, channels), matrix("attn_gate", s.hidden, width))
        yield from (matrix("ssm_beta", s.hidden, s.value_heads), matrix("ssm_alpha", s.hidden, s.value_heads))
        yield from (near(-1, "ssm_a", s.value_heads), near(-3, "ssm_dt.bias", s.value_heads))
        yield from (matrix("ssm_conv1d", TAPS, channels, quantized=False), norm("ssm_norm", DELTA_DIM))
        yield matrix("ssm_out", width, s.hidden, gain=BRANCH_GAIN)
    else:
        q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
        yield from (norm("attn_q_norm", s.head_dim), norm("attn_k_norm", s.head_dim))
        yield from (matrix("attn_q", s.hidden, 2 * q), matrix("attn_k", s.hidden, kv), matrix("attn_v", s.hidden, kv))
        yield matrix("attn_output", q, s.hidden, gain=BRANCH_GAIN)
    if s.experts:
        yield from (router(s), matrix("ffn_gate_inp_shexp", s.hidden, quantized=False))
        yield from (*mlp(s, "_exps", s.ffn, s.experts, gain=BRANCH_GAIN), *mlp(s, "_shexp", s.ffn, gain=BRANCH_GAIN))
    else:
        yield from mlp(s, "", s.ffn, gain=BRANCH_GAIN)
    if layer >= s.layers:
        yield matrix("nextn.eh_proj", 2 * s.hidden, s.hidden)
        yield from (norm(f"nextn.{name}", s.hidden) for name in ("enorm", "hnorm", "shared_head_norm"))


def qwen35_settings(s: Shape) -> dict[str, Value]:
    return {
        "context_length": 262144,
        "expert_shared_feed_forward_length" if s.experts else "feed_forward_length": s.ffn,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.recurrent_layers": [is_recurrent(s, i) for i in range(s.layers + draft_layers(s))],
        "full_attention_interval": ATTENTION_INTERVAL,
        "rope.freq_base": 1e7,
        "rope.dimension_count": s.head_dim // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": DELTA_DIM,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": s.value_heads,
        "ssm.inner_size": s.value_heads * DELTA_DIM,
    }


def deepseek_layer(s: Shape, layer: int) -> Iterator[Tensor]:
    width = s.heads * LATENT_HEAD_DIM
    yield from (norm("attn_norm", s.hidden), norm("ffn_norm", s.hidden))
    yield from (matrix("attn_q_a", s.hidden, QUERY_RANK), norm("attn_q_a_norm", QUERY_RANK))
    yield from (matrix("attn_kv_a_mqa", s.hidden, LATENT + ROTARY_DIM), norm("attn_kv_a_norm", LATENT))
    yield from (matrix("attn_q_b", QUERY_RANK, width), matrix("attn_v_b", LATENT, LATENT_HEAD_DIM, s.heads))
    yield matrix("attn_k_b", LATENT_HEAD_DIM - ROTARY_DIM, LATENT, s.heads)
    yield matrix("attn_output", width, s.hidden, gain=BRANCH_GAIN)
    if layer == 0:
        yield from mlp(s, "", FIRST_FFN, gain=BRANCH_GAIN)
    else:
        yield from (router(s), Tensor("exp_probs_b.bias", (s.experts,), 0.005))
        yield from (*mlp(s, "_exps", s.ffn, s.experts, gain=BRANCH_GAIN), *mlp(s, "_shexp", s.ffn, gain=BRANCH_GAIN))


def deepseek_settings(s: Shape) -> dict[str, Value]:
    return {
        "context_length": 202752,
        "vocab_size": s.vocab,
        "feed_forward_length": FIRST_FFN,
        "leading_dense_block_count": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.q_lora_rank": QUERY_RANK,
        "attention.kv_lora_rank": LATENT,
        "attention.value_length": LATENT,
        "attention.key_length_mla": LATENT_HEAD_DIM,
        "attention.value_length_mla": LATENT_HEAD_DIM,
        "rope.freq_base": 1e6,
        "rope.dimension_count": ROTARY_DIM,
        "expert_gating_func": 2,
        "expert_shared_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.8,
    }


def slides(s: Shape, layer: int) -> bool:
    return (layer + 1) % GLOBAL_INTERVAL != 0 and layer + 1 != s.layers


def gemma4_layer(s: Shape, layer: int) -> Iterator[Tensor]:
    kv_heads, dim = (s.kv_heads, s.head_dim) if slides(s, layer) else (GLOBAL_KV_HEADS, GLOBAL_HEAD_DIM)
    for name in ("attn_norm", "ffn_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
        yield norm(name, s.hidden)
    yield from (norm("post_attention_norm", s.hidden, BRANCH_GAIN), norm("post_ffw_norm", s.hidden, BRANCH_GAIN))
    # Scores are not scaled. These are wide enough that a token attends to few others, and not to their average.
    yield from (norm("attn_q_norm", dim), norm("attn_k_norm", dim, 4 * dim**-0.5))
    yield from (matrix("attn_q", s.hidden, s.heads * dim), matrix("attn_k", s.hidden, kv_heads * dim))
    if slides(s, layer):
        yield matrix("attn_v", s.hidden, kv_heads * dim)
    yield matrix("attn_output", s.heads * dim, s.hidden)
    yield from (*mlp(s, "", DENSE_FFN), router(s), near(s.hidden**0.5, "ffn_gate_inp.scale", s.hidden))
    yield matrix("ffn_gate_up_exps", s.hidden, 2 * s.ffn, s.experts)
    yield from (matrix("ffn_down_exps", s.ffn, s.hidden, s.experts), near(1, "ffn_down_exps.scale", s.experts))
    yield norm("layer_output_scale", 1)


def gemma4_settings(s: Shape) -> dict[str, Value]:
    pattern = [slides(s, i) for i in range(s.layers)]
    widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        "context_length": 262144,
        "feed_forward_length": DENSE_FFN,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.head_count_kv": [s.kv_heads if sliding else GLOBAL_KV_HEADS for sliding in pattern],
        "attention.shared_kv_layers": 0,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": pattern,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        **dict.fromkeys(widths, GLOBAL_HEAD_DIM),
        **{f"{key}_swa": s.head_dim for key in widths},
    }


def attention_matrices(s: Shape) -> Iterator[Tensor]:
    q, kv = s.heads * s.head_dim, s.kv_heads * s.head_dim
    yield from (matrix("attn_q", s.hidden, q), matrix("attn_k", s.hidden, kv), matrix("attn_v", s.hidden, kv))
    yield matrix("attn_output", q, s.hidden, gain=BRANCH_GAIN)


def gpt_oss_layer(s: Shape, _: int) -> Iterator[Tensor]:
    yield from (norm("attn_norm", s.hidden), norm("post_attention_norm", s.hidden), norm("attn_sinks", s.heads))
    for tensor in (*attention_matrices(s), router(s), *mlp(s, "_exps", s.ffn, s.experts, gain=BRANCH_GAIN)):
        yield from (tensor, Tensor(tensor.name.replace(".weight", ".bias"), tensor.dims[1:], 0.01))


def gpt_oss_settings(_: Shape) -> dict[str, Value]:
    return {
        "context_length": 131072,
        "feed_forward_length": 2880,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 150000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }


def nemotron_layer(s: Shape, layer: int) -> Iterator[Tensor]:
    yield norm("attn_norm", s.hidden)
    if NEMOTRON_PATTERN[layer] == "*":
        yield from attention_matrices(s)
    elif NEMOTRON_PATTERN[layer] == "E":
        yield from (router(s), Tensor("exp_probs_b.bias", (s.experts,), 0.005))
        for suffix, width, stack in (("_exps", s.ffn, (s.experts,)), ("_shexp", 2 * s.ffn, ())):
            yield matrix(f"ffn_up{suffix}", s.hidden, width, *stack)
            yield matrix(
                f"ffn_down{suffix}", width, s.hidden, *stack, gain=BRANCH_GAIN / 4
            )  # squares have a large mean
    else:
        channels = MAMBA_WIDTH + 2 * MAMBA_GROUPS * MAMBA_STATE
        yield matrix("ssm_in", s.hidden, MAMBA_WIDTH + channels + MAMBA_HEADS)
        yield from (matrix("ssm_conv1d", TAPS, channels, quantized=False), Tensor("ssm_conv1d.bias", (channels,), 0.01))
        yield from (Tensor("ssm_a", (1, MAMBA_HEADS), 0.1, -1), Tensor("ssm_d", (1, MAMBA_HEADS), 0.1, 1))
        yield near(-3, "ssm_dt.bias", MAMBA_HEADS)
        yield Tensor("ssm_norm.weight", (MAMBA_WIDTH // MAMBA_GROUPS, MAMBA_GROUPS), 0.1, 1)
        yield matrix("ssm_out", MAMBA_WIDTH, s.hidden, gain=BRANCH_GAIN)


def nemotron_settings(s: Shape) -> dict[str, Value]:
    pattern = NEMOTRON_PATTERN[: s.layers]
    return {
        "context_length": 262144,
        "feed_forward_length": [s.ffn if kind == "E" else 0 for kind in pattern],
        "attention.head_count_kv": [s.kv_heads if kind == "*" else 0 for kind in pattern],
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.layer_norm_epsilon": 1e-5,
        "expert_shared_count": 1,
        "expert_shared_feed_forward_length": 2 * s.ffn,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": MAMBA_STATE,
        "ssm.group_count": MAMBA_GROUPS,
        "ssm.time_step_rank": MAMBA_HEADS,
        "ssm.inner_size": MAMBA_WIDTH,
    }


FAMILIES: dict[str, tuple[Callable[[Shape, int], Iterator[Tensor]], Callable[[Shape], dict[str, Value]]]] = {
    "llama": (llama_layer, llama_settings),
    "qwen2": (llama_layer, llama_settings),
    "qwen3": (llama_layer, llama_settings),
    "qwen3moe": (llama_layer, llama_settings),
    "qwen35": (qwen35_layer, qwen35_settings),
    "qwen35moe": (qwen35_layer, qwen35_settings),
    "deepseek2": (deepseek_layer, deepseek_settings),
    "gemma4": (gemma4_layer, gemma4_settings),
    "gpt-oss": (gpt_oss_layer, gpt_oss_settings),
    "nemotron_h_moe": (nemotron_layer, nemotron_settings),
}


def tensors(s: Shape) -> Iterator[Tensor]:
    has_weak_branches = s.value_heads or s.arch in ("gpt-oss", "nemotron_h_moe", "deepseek2")
    yield matrix("token_embd", s.hidden, s.vocab, gain=s.hidden**0.5 if has_weak_branches else 1)
    yield norm("output_norm", s.hidden)
    if not s.tied:
        yield matrix("output", s.hidden, s.vocab)
    if s.arch == "gemma4":  # only a quarter of a global head's pairs turn
        pairs = GLOBAL_HEAD_DIM // 2
        yield Tensor("rope_freqs.weight", (pairs,), 0, tuple(1 if i < pairs // 4 else 1e30 for i in range(pairs)))
    layer_tensors, _ = FAMILIES[s.arch]
    for i in range(s.layers + draft_layers(s)):
        yield from (replace(tensor, name=f"blk.{i}.{tensor.name}") for tensor in layer_tensors(s, i))


def settings(s: Shape) -> dict[str, Value]:
    common: dict[str, Value] = {
        "block_count": s.layers + draft_layers(s),
        "embedding_length": s.hidden,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head_dim,
        "attention.value_length": s.head_dim,
        "rope.dimension_count": s.head_dim,
    }
    if s.experts:
        common |= {"expert_count": s.experts, "expert_used_count": s.experts_used, "expert_feed_forward_length": s.ffn}
    if draft_layers(s):
        common["nextn_predict_layers"] = draft_layers(s)
    _, own = FAMILIES[s.arch]
    return {f"{s.arch}.{key}": value for key, value in (common | own(s)).items()}
