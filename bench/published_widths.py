"""For check_widths.py: the config of a published model of each family, cut to a few layers.

Every width is the model's own. Only counts are cut, so that a check takes seconds: layers, the vocabulary, the rows of
n-gram tables, and the experts of the largest models. What a row leaves out is transformers' default for the family.
"""

from typing import Any

YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}

CONFIGS: dict[str, dict[str, Any]] = {
    "smollm3-3b": {"model_type": "smollm3", "num_hidden_layers": 4},
    "ministral3-8b": {
        "model_type": "ministral3",
        "num_hidden_layers": 2,
        # The published 16,384 would leave the scaling of queries unused.
        "rope_parameters": YARN
        | {"rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 1024, "llama_4_scaling_beta": 0.1},
    },
}
