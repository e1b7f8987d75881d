"""For check_widths.py: the config of a published model of each family, cut to a few layers.

Every width is the model's own. Only counts are cut, so that a check takes seconds: layers, the vocabulary, the rows of
n-gram tables, and the experts of the largest models. What a row leaves out is transformers' default for the family.
"""

from typing import Any

YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}

FULL, SLIDING = "full_attention", "sliding_attention"
# The size of a chunk changes no result, and keeps the oracle's memory small.
NEMOTRON = {"model_type": "nemotron_h", "chunk_size": 64}
DEEPSEEK = {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32}
QWEN4 = {
    "num_hidden_layers": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}

CONFIGS: dict[str, dict[str, Any]] = {
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32},
    "nemotron-h-8b": NEMOTRON | {"hybrid_override_pattern": "M-*M"},
    "nemotron3-30b-a3b": NEMOTRON
    | {"hybrid_override_pattern": "M*ME", "hidden_size": 2688, "mamba_num_heads": 64, "num_key_value_heads": 2}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5}
    | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    "lfm2-1.2b": {"model_type": "lfm2", "hidden_size": 2048, "num_hidden_layers": 3, "full_attn_idxs": [1]},
    "lfm2-8b-a1b": {"model_type": "lfm2_moe", "num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"]},
    "lfm3-1.7b": {"model_type": "lfm3", "num_hidden_layers": 5},
    "laguna-xs.2": {
        "model_type": "laguna",
        "num_hidden_layers": 2,
        "layer_types": [FULL, SLIDING],
        "num_attention_heads_per_layer": [48, 64],
        "moe_routed_scaling_factor": 2.5,
    },
    "muse-glimmer-30b": {
        "model_type": "muse_glimmer",
        "text_config": {"num_hidden_layers": 2},
        "vision_config": {"num_hidden_layers": 1},
    },
    "deepseek-v3": DEEPSEEK
    | {"rope_parameters": YARN | {"rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}},
    "kimi-k2": DEEPSEEK
    | {"num_attention_heads": 64, "num_key_value_heads": 64, "n_group": 1, "topk_group": 1}
    | {"routed_scaling_factor": 2.827}
    | {
        "rope_parameters": YARN
        | {"rope_theta": 5e4, "factor": 32.0, "original_max_position_embeddings": 4096, "beta_fast": 1.0}
    },
    "glm-4.7-flash": {"model_type": "glm4_moe_lite", "num_hidden_layers": 3},
    "qwen3.8-flash-next": QWEN4
    | {"model_type": "qwen4_exp_text", "hidden_size": 2560, "num_attention_heads": 24, "linear_num_value_heads": 48}
    | {"num_experts": 32, "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
    | {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048}
    | {"indexer_compress_ratio": 4, "output_gate_type": "sigmoid", "ple_layer_ids": [2]}
    | {"ngram_vocab_size_base": 10000, "split_ngram_parts": 128},
    "qwen4": QWEN4 | {"model_type": "qwen4_text"},
    "smollm3-3b": {"model_type": "smollm3", "num_hidden_layers": 4},
    "ministral3-8b": {
        "model_type": "ministral3",
        "num_hidden_layers": 2,
        # The published 16,384 would leave the scaling of queries unused.
        "rope_parameters": YARN
        | {"rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 1024, "llama_4_scaling_beta": 0.1},
    },
}
