"""Writes a Whisper of a published shape with random weights, for timing.

Its positions are rigged so that it writes the same 100 tokens for any sound, and is sure of them. So every engine does
the same work, about that of 30 s of speech.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

SHAPES = {"small": (768, 12, 80), "large-v3": (1280, 32, 128)}  # width, layers, bands
TOKENS = 100
OPENING = 4  # the start, the language, the task, and no timestamps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--like", default="openai/whisper-tiny", help="gives the tokenizer and the generation settings")
    args = parser.parse_args()
    width, layers, bands = SHAPES[args.shape]
    sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    sizes = {f"{half}_{name}": size for name, size in sizes.items() for half in ("encoder", "decoder")}
    library: Any = transformers
    config = library.WhisperConfig.from_pretrained(args.like, d_model=width, num_mel_bins=bands, **sizes)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model = library.WhisperForConditionalGeneration(config)
        decoder = model.model.decoder
        decoder.embed_tokens.weight.normal_(0, 0.05)
        script = [*range(1000, 1000 + 37 * TOKENS, 37), config.eos_token_id]
        decoder.embed_positions.weight[OPENING - 1 : OPENING + TOKENS] = 1000 * decoder.embed_tokens.weight[script]
    model.generation_config = library.GenerationConfig.from_pretrained(args.like)
    model.half().save_pretrained(args.out)
    library.AutoTokenizer.from_pretrained(args.like).save_pretrained(args.out)
    (args.out / "preprocessor_config.json").write_text(
        json.dumps({"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": bands})
    )


if __name__ == "__main__":
    main()
