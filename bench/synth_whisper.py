"""Writes a Whisper of a published shape with random weights and a made-up vocabulary, for timing. It needs no network.

Its positions are rigged so that it writes the same 100 tokens for any sound, and is sure of them. So every engine does
the same work, about that of 30 s of speech.
"""

import argparse
import itertools
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SHAPES = {"tiny": (384, 4, 80), "small": (768, 12, 80), "large-v3": (1280, 32, 128)}  # width, layers, bands
TEXT_TOKENS = 50257
TIMESTAMPS = 1501
TOKENS = 100
OPENING = 4  # the start, the language, the task, and no timestamps
FACTORIES: Any = transformers  # whose constructors have no types


def make_tokenizer() -> Tokenizer:
    """Bytes, words of four letters, and then Whisper's control tokens in their order."""
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(pieces, range(TEXT_TOKENS), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    languages = ["en", *(f"l{number}" for number in range(99))]
    after = ["translate", "transcribe", "startoflm", "startofprev", "nospeech", "notimestamps"]
    tokenizer.add_special_tokens([f"<|{name}|>" for name in ("endoftext", "startoftranscript", *languages, *after)])
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    width, layers, bands = SHAPES[args.shape]
    sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    sizes = {f"{half}_{name}": size for name, size in sizes.items() for half in ("encoder", "decoder")}
    tokenizer = make_tokenizer()
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], TEXT_TOKENS)
    ids["decoder_start_token_id"] = TEXT_TOKENS + 1
    vocabulary = tokenizer.get_vocab_size() + TIMESTAMPS
    config = FACTORIES.WhisperConfig(vocab_size=vocabulary, d_model=width, num_mel_bins=bands, **sizes, **ids)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model = FACTORIES.WhisperForConditionalGeneration(config)
        decoder = model.model.decoder
        decoder.embed_tokens.weight.normal_(0, 0.05)
        script = [*range(1000, 1000 + 467 * TOKENS, 467), TEXT_TOKENS]
        decoder.embed_positions.weight[OPENING - 1 : OPENING + TOKENS] = 1000 * decoder.embed_tokens.weight[script]
    model.generation_config = FACTORIES.GenerationConfig(
        max_length=config.max_target_positions,
        is_multilingual=True,
        lang_to_id={"<|en|>": tokenizer.token_to_id("<|en|>")},
        task_to_id={task: tokenizer.token_to_id(f"<|{task}|>") for task in ("translate", "transcribe")},
        no_timestamps_token_id=tokenizer.token_to_id("<|notimestamps|>"),
        **ids,
    )
    model.half().save_pretrained(args.out)
    tokenizer.save(str(args.out / "tokenizer.json"))
    FACTORIES.WhisperFeatureExtractor(bands).save_pretrained(args.out)


if __name__ == "__main__":
    main()
