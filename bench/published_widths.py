"""For check_widths.py: the config of a published model of each family, cut to a few layers.

Every width is the model's own. Only counts are cut, so that a check takes seconds: layers, the vocabulary, the rows of
n-gram tables, and the experts of the largest models. What a row leaves out is transformers' default for the family.
"""

from typing import Any

YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}

FULL, SLIDING = "full_attention", "sliding_attention"
# The size of a chunk changes no result, and keeps the oracle's memory small.
NEMOTRON = {"model_type": "nemotron_h", "chunk_size": 64}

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
    "smollm3-3b": {"model_type": "smollm3", "num_hidden_layers": 4},
    "ministral3-8b": {
        "model_type": "ministral3",
        "num_hidden_layers": 2,
        # The published 16,384 would leave the scaling of queries unused.
        "rope_parameters": YARN
        | {"rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 1024, "llama_4_scaling_beta": 0.1},
    },
}
