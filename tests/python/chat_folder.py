"""A random Llama of one layer with a tokenizer and a chat template, for tests of what surrounds a model."""

import itertools
import json
import re

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB, WIDTH, CONTEXT = 257, 64, 128
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant:"
CALLING = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {{ '<think></think>' if enable_thinking is false }}{% endif %}"
)


def write_chat_folder(folder):
    """Gives the weights."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": TEMPLATE}))
    config = {"model_type": "llama", "vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": CONTEXT}
    (folder / "config.json").write_text(json.dumps(config))

    shapes = {"model.embed_tokens": (VOCAB, WIDTH), "lm_head": (VOCAB, WIDTH), "model.norm": (WIDTH,)}
    shapes |= {f"model.layers.0.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    shapes |= {f"model.layers.0.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"model.layers.0.mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    random = np.random.default_rng(0)
    weights = {f"{name}.weight": random.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    return weights


def write_reciter(folder, script):
    """The layers do nothing, and each token predicts the next. Tokens that look like markers are control tokens.

    Where a token has two successors, the first is likelier by less than the presence penalty of the requests.
    """
    weights = {name: np.zeros_like(value) for name, value in write_chat_folder(folder).items()}
    tokens = script.split(" / ")
    ids = {token: VOCAB + i for i, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token, number in ids.items():
        special = bool(re.fullmatch(r"<\S+>", token))
        tokenizer["added_tokens"].append(
            tokenizer["added_tokens"][0] | {"id": number, "content": token, "special": special}
        )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": VOCAB + len(ids)}))

    axis = np.maximum(np.arange(VOCAB + len(ids)) - VOCAB + 1, 0)  # all that a prompt ends with share the first
    head = np.zeros((len(axis), WIDTH), np.float32)
    for step, (token, successor) in enumerate(itertools.pairwise([0, *map(ids.get, tokens), VOCAB - 1])):
        head[successor, axis[token]] = (30 - step / 2) / WIDTH**0.5
    weights |= {"model.embed_tokens.weight": np.eye(WIDTH, dtype=np.float32)[axis], "lm_head.weight": head}
    save_file(weights | {"model.norm.weight": np.ones(WIDTH, np.float32)}, folder / "model.safetensors")
