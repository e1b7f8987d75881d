"""Small random models of each family as Hugging Face folders, and what transformers computes for them."""

import json
from functools import cache

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # on models this small, more threads only wait for each other

SPECIAL = ["<|start|>", "<|end|>"]
TOKENS = sorted(pre_tokenizers.ByteLevel.alphabet()) + SPECIAL + ["th"]
END = TOKENS.index("<|end|>")
VOCAB = 288  # more rows than tokens, as in real models
LENGTH = 40  # two pages of the cache, and more rows than the streaming matmul takes
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|start|>assistant\n"

COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 3000.0,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": END,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {"tie_word_embeddings": True, "num_key_value_heads": 1},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
}


def config_of(family, **changes):
    architecture = type(transformers.AutoConfig.for_model(family)).__name__.replace("Config", "ForCausalLM")
    return {"model_type": family, "architectures": [architecture]} | COMMON | FAMILIES[family] | changes


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(TOKENS)}, [("t", "h")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def randomize(model):
    """Every layer has unit gain and every norm and bias is random, so that a mistake anywhere moves the logits."""
    for name, weight in model.named_parameters():
        if weight.dim() <= 1:
            weight.data.normal_(1 if "norm" in name.lower() or "ln_" in name else 0, 0.25)
        else:
            weight.data.normal_(0, weight.shape[-1] ** -0.5)


def write_random(folder, config, dtype=torch.bfloat16, fill=randomize, **save_options):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**json_copy(config)))
    fill(model)
    model.to(dtype).save_pretrained(folder, **save_options)
    write_tokenizer(folder)
    return folder


def json_copy(value):
    return json.loads(json.dumps(value))


def write_published(folder, config, dtype=torch.bfloat16, fill=randomize):
    """With config.json as published models have it, from before transformers 5 moved the RoPE settings."""
    write_random(folder, config, dtype, fill)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read_weights(folder):
    return {name: tensor.float().numpy() for name, tensor in load_file(folder / "model.safetensors").items()}


def write_weights(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: torch.tensor(array) for name, array in weights.items()}, folder / "model.safetensors")
    return folder


class Oracle:
    """transformers in float32 on the weights in a folder."""

    USED_EXPERTS = "num_experts_per_tok"

    def __init__(self, folder):
        self.model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"]
        assert not report["unexpected_keys"]

    @torch.no_grad()
    def logits(self, ids):
        return self.model(torch.tensor([list(ids)])).logits[0].numpy()

    def router_scores(self, ids):
        return self.model(torch.tensor([ids]), output_router_logits=True).router_logits

    @torch.no_grad()
    def near_ties(self, ids):
        """The positions at which a router almost picks another expert."""
        used = getattr(self.model.config, self.USED_EXPERTS, None)
        if used is None:
            return []
        scores = torch.stack(self.router_scores(ids))
        ranked = scores.sort(descending=True).values
        close = ((ranked[..., used - 1] - ranked[..., used]) < 0.12 * scores.std()).any(dim=0)
        return close.nonzero().flatten().tolist()

    @cache  # noqa: B019
    def example(self):
        """Random ids and their logits. Rounding may settle a near tie either way, so such ids are drawn again."""
        random = np.random.default_rng(1)
        ids = random.integers(VOCAB, size=LENGTH).tolist()
        for _ in range(2000):
            positions = self.near_ties(ids)
            if not positions:
                return ids, self.logits(ids)
            for position in positions:
                ids[position] = int(random.integers(VOCAB))
        raise AssertionError("the routers tie on every token")
