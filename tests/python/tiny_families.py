"""Small random models of gpt-oss, Nemotron-H, LFM2, Laguna and Muse-Glimmer, with configs as they are published."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import COMMON, Oracle, json_copy, write_tokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

BASE = {key: value for key, value in COMMON.items() if key not in ("rope_theta", "rms_norm_eps")}
BASE |= {"pad_token_id": None, "intermediate_size": 64}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
FULL, SLIDING = "full_attention", "sliding_attention"


def model_of(model_type, name, **settings):
    return BASE | {"model_type": model_type, "architectures": [name]} | settings


NEMOTRON = model_of("nemotron_h", "NemotronHForCausalLM", head_dim=48, layer_norm_epsilon=1e-3)
NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16, "conv_kernel": 4}
NEMOTRON |= {"attention_bias": False, "mamba_proj_bias": False, "mlp_bias": False, "use_bias": False}
NEMOTRON |= {"use_conv_bias": True, "time_step_limit": [0.0, float("inf")], "chunk_size": 16}
NEMOTRON_MOE = NEMOTRON | {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3, "n_routed_experts": 8}
NEMOTRON_MOE |= {"num_experts_per_tok": 3, "n_group": 2, "topk_group": 1, "n_shared_experts": 1, "norm_topk_prob": True}
NEMOTRON_MOE |= {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 128, "routed_scaling_factor": 2.5}
LFM = {"norm_eps": 1e-3, "conv_bias": False, "conv_L_cache": 3, "tie_word_embeddings": True, "rope_theta": 3000.0}
LFM |= {"layer_types": ["conv", FULL, "conv"], "num_hidden_layers": 3}
MUSE_TEXT = BASE | {"model_type": "muse_glimmer_text", "head_dim": 48, "sliding_window": 9, "rms_norm_eps": 1e-3}
MUSE_TEXT |= {"layer_types": [SLIDING, FULL], "rope_parameters": {"rope_type": "default", "rope_theta": 3000.0}}
MUSE_TEXT |= {"qk_scale_factor": 1.7, "output_multiplier": 0.8, "final_logit_softcapping": 2.0}

CONFIGS = {
    "gpt_oss": model_of("gpt_oss", "GptOssForCausalLM", head_dim=48, num_local_experts=6, num_experts_per_tok=2)
    | {"sliding_window": 9, "rope_theta": 3000.0, "rope_scaling": YARN | {"truncate": False}, "rms_norm_eps": 1e-3},
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "M-*M", "num_hidden_layers": 4},
    "nemotron_h_moe": NEMOTRON_MOE,
    "nemotron_h_latent": NEMOTRON_MOE | {"moe_latent_size": 64, "n_group": 1},
    "lfm2": model_of("lfm2", "Lfm2ForCausalLM", **LFM, block_dim=128, block_ff_dim=256, block_multiple_of=64)
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0},
    "lfm2_moe": model_of("lfm2_moe", "Lfm2MoeForCausalLM", **LFM, num_experts=6, num_experts_per_tok=2)
    | {"num_dense_layers": 2, "moe_intermediate_size": 64, "use_expert_bias": True, "norm_topk_prob": True},
    "lfm3": model_of("lfm3", "Lfm3ForCausalLM", norm_eps=1e-3, conv_L_cache=7, head_dim=48, sliding_window=9)
    | {"layer_types": [SLIDING, "conv", FULL], "num_hidden_layers": 3}
    | {
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 100.0},
            FULL: {"rope_type": "proportional", "rope_theta": 3000.0, "partial_rotary_factor": 0.5},
        }
    },
    "laguna": model_of("laguna", "LagunaForCausalLM", head_dim=32, sliding_window=9, rms_norm_eps=1e-3, gating=True)
    | {"layer_types": [FULL, SLIDING], "mlp_layer_types": ["dense", "sparse"], "num_attention_heads_per_layer": [4, 6]}
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    | {
        "moe_routed_scaling_factor": 2.5,
        "rope_parameters": {
            FULL: YARN
            | {"rope_theta": 3000.0, "partial_rotary_factor": 0.5, "beta_fast": 8.0, "attention_factor": 1.1},
            SLIDING: {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0},
        },
    },
    "muse_glimmer": {
        "model_type": "muse_glimmer",
        "architectures": ["MuseGlimmerForConditionalGeneration"],
        "text_config": MUSE_TEXT,
        "vision_config": {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2},
        "out_hidden_size": 256,
        "projector_hidden_size": 64,
    },
}


def loader_of(config):
    multimodal = "vision_config" in config
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def randomize(model):
    """Every matrix has unit gain, and every vector varies about its initial value."""
    for name, weight in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):
            weight.normal_(-1, 1)
        elif weight.dim() == 1 or name.endswith("bias"):
            weight.add_(torch.randn_like(weight), alpha=0.1 if "correction" in name or "expert_bias" in name else 0.25)
        elif model.config.model_type == "gpt_oss" and name.endswith("_proj"):
            weight.normal_(0, (4 if "gate_up" in name else 0.1) * weight.shape[1] ** -0.5)  # so that the clamp matters
        else:
            weight.normal_(0, weight.shape[-1] ** -0.5)


def write_model(folder, config):
    torch.manual_seed(0)
    model = loader_of(config).from_config(transformers.AutoConfig.for_model(**json_copy(config)))
    randomize(model)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def with_mxfp4_experts(source, folder, decoded):
    """gpt-oss with random experts as it is published, in `folder`, and as transformers decodes those, in `decoded`."""
    config = json.loads((source / "config.json").read_text())
    packed, floats = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for name in [name for name in floats if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(2, blocks.shape[:-1], dtype=torch.uint8) + (123 if "gate_up" in name else 118)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    quantized = config | {"quantization_config": {"quant_method": "mxfp4"}}
    for path, weights, settings in ((folder, packed, quantized), (decoded, floats, config)):
        path.mkdir()
        save_file(weights, path / "model.safetensors")
        (path / "config.json").write_text(json.dumps(settings))
        write_tokenizer(path)
    return folder, decoded


class NearTies(torch.overrides.TorchFunctionMode):
    """The tokens for which a `topk` over experts, or over their groups, nearly chose otherwise."""

    def __init__(self):
        super().__init__()
        self.positions = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.topk and (count := result[0].shape[-1]) < args[0].shape[-1]:
            ranked = args[0].sort(descending=True).values
            close = ranked[:, count - 1] - ranked[:, count] < 0.03 * ranked[ranked.isfinite()].std()
            self.positions.update(close.nonzero().flatten().tolist())
        return result


class FamilyOracle(Oracle):
    def __init__(self, folder):
        loader = loader_of(json.loads((folder / "config.json").read_text()))
        self.model, report = loader.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"]
        assert not report["unexpected_keys"]

    def near_ties(self, ids):
        with NearTies() as ties:
            self.logits(ids)
        return sorted(ties.positions)
