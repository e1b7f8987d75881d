#!/usr/bin/env python3
"""Trains a small Qwen3.5 on this project's source, then an MTP head for it, and reports the head's real acceptance.

    train_draft_head.py build/bitmill FOLDER [--devices cpu,cuda]

Training takes about half a minute on a GPU, and is skipped if FOLDER exists. The prompts come from tests/, which it
does not train on. Fails if a guess changes the text.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

ROOT = Path(__file__).resolve().parents[1]
VOCAB, HIDDEN, LENGTH, BATCH = 2048, 256, 128, 128
CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 3 * HIDDEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "max_position_embeddings": LENGTH,
}


def make_model(layer_types: list[str]) -> Any:
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", num_hidden_layers=len(layer_types), layer_types=layer_types, **CONFIG
    )
    loader: Any = transformers.AutoModelForCausalLM
    return loader.from_config(config)


class Head(torch.nn.Module):
    """Its parameters have the names that published checkpoints give them."""

    def __init__(self) -> None:
        super().__init__()
        self.body = make_model(["full_attention"]).get_submodule("model")
        norm = type(self.body.get_submodule("norm"))
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(HIDDEN), norm(HIDDEN)
        self.fc = torch.nn.Linear(2 * HIDDEN, HIDDEN, bias=False)

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        both = torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1)
        output: torch.Tensor = self.body(inputs_embeds=self.fc(both), use_cache=False).last_hidden_state
        return output

    def published(self) -> dict[str, torch.Tensor]:
        weights = self.state_dict().items()
        return {"mtp." + name.removeprefix("body."): w.cpu() for name, w in weights if "embed_tokens" not in name}


def fit(
    module: torch.nn.Module, loss_of: Callable[[torch.Tensor], torch.Tensor], text: torch.Tensor, steps: int
) -> None:
    optimizer: Any = torch.optim.AdamW(module.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, pct_start=0.1)
    for _ in range(steps):
        loss = loss_of(text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH)])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
        optimizer.step()
        schedule.step()
    print(f"loss {loss.item():.2f} after {steps} steps")


def train(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sources = [path.read_text() for path in sorted((ROOT / "src").rglob("*.cpp"))]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(sources, trainers.BpeTrainer(vocab_size=VOCAB, initial_alphabet=alphabet))
    text = torch.tensor([token for encoded in tokenizer.encode_batch(sources) for token in encoded.ids], device=device)

    model = make_model(["linear_attention", "full_attention", "full_attention", "full_attention"]).to(device)
    fit(model, lambda ids: model(ids, labels=ids, use_cache=False).loss, text, steps)
    model.requires_grad_(False)
    body, embed, output = (model.get_submodule(name) for name in ("model", "model.embed_tokens", "lm_head"))
    head = Head().to(device)

    def disagreement(ids: torch.Tensor) -> torch.Tensor:
        hidden = body(ids, use_cache=False).last_hidden_state
        guessed = output(head(embed(ids[:, 1:]), hidden[:, :-1]))
        return torch.nn.functional.cross_entropy(guessed.flatten(0, 1), output(hidden[:, 1:]).softmax(-1).flatten(0, 1))

    fit(head, disagreement, text, steps)
    model.save_pretrained(folder)
    save_file(load_file(folder / "model.safetensors") | head.published(), folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))


def measure(command: list[str]) -> None:
    prompts = [path.read_text()[400:520] for path in sorted((ROOT / "tests/engine").glob("*_test.cpp"))[:4]]
    for temperature in ("0", "1"):
        texts = set()
        for guesses in ("off", "1", "3"):
            options = ["--temp", temperature, "--seed", "1", "-n", "64", "--deterministic", "--speculate", guesses]
            runs = [subprocess.run([*command, *options, "-p", p], capture_output=True, check=True) for p in prompts]
            texts.add(tuple(run.stdout for run in runs))
            counts = [found for run in runs for found in re.findall(rb"(\d+) of (\d+) guesses", run.stderr)]
            right, made = (sum(int(pair[i]) for pair in counts) for i in (0, 1))
            if made:
                print(f"{command[-1]}, temperature {temperature}, {guesses} a step: {right} of {made} right")
        if len(texts) > 1:
            sys.exit("error: the text is not the same in every run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bitmill")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=200, help="for the model, and again for the head")
    parser.add_argument("--devices", default="cpu")
    args = parser.parse_args()
    if not args.folder.exists():
        train(args.folder, args.steps)
    for device in args.devices.split(","):
        measure([args.bitmill, "run", str(args.folder), "--raw", "--ignore-eos", "--device", device])


if __name__ == "__main__":
    main()
