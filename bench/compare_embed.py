"""Embedding models beside sentence-transformers on the same device: how far their vectors agree, and their speed.

The texts are the paragraphs of this project's docs, and a few sentences in other scripts. A model is a name, a folder,
or one of `SHAPES`: a BERT of that shape with random weights, which needs no network. On a GPU both sides run in f16.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bitmill
import numpy as np
import sentence_transformers
import tokenizers
import torch
import transformers

FOREIGN = ["Die Mühle mahlt langsam.", "水車はゆっくり回る。", "Мельница мелет медленно.", "चक्की धीरे चलती है।"]
SHAPES = {"mini": (384, 6, 12), "base": (768, 12, 12), "large": (1024, 24, 16)}  # width, layers, heads
FACTORIES: Any = transformers  # whose constructors have no types


def write_random_bert(shape: str, texts: list[str], folder: Path) -> None:
    width, layers, heads = SHAPES[shape]
    learner = tokenizers.BertWordPieceTokenizer()
    learner.train_from_iterator(texts, min_frequency=1, show_progress=False)
    FACTORIES.BertTokenizer(learner.get_vocab(), model_max_length=512).save_pretrained(folder)
    torch.manual_seed(0)
    FACTORIES.BertModel(
        FACTORIES.BertConfig(
            hidden_size=width, num_hidden_layers=layers, num_attention_heads=heads, intermediate_size=4 * width
        )
    ).save_pretrained(folder)


def compare(model: str, texts: list[str], args: argparse.Namespace) -> None:
    on_gpu = args.device == "cuda"
    quantize = args.quantize or ("F16" if on_gpu else None)
    ours = bitmill.Model(model, device=args.device, threads=args.threads, quantize=quantize)
    theirs: Any = sentence_transformers.SentenceTransformer(model, device="cuda" if on_gpu else "cpu")
    exact = np.asarray(theirs.encode(texts[: args.checked]))
    if on_gpu:
        theirs.half()

    vectors = ours.embed(texts[: args.checked], truncate=True)
    cosines = (vectors * exact).sum(1) / np.linalg.norm(vectors, axis=1) / np.linalg.norm(exact, axis=1)
    print(f"  lowest cosine of {len(vectors)} to the library's in float32: {cosines.min():.6f}")
    engines: dict[str, Callable[[], object]] = {
        "bitmill": lambda: ours.embed(texts, truncate=True),
        "sentence-transformers": lambda: theirs.encode(texts, batch_size=args.batch or (128 if on_gpu else 32)),
    }
    seconds: dict[str, list[float]] = {}
    for _ in range(args.rounds):  # in turns, so that a change in the machine's load meets both
        for name, run in engines.items():
            start = time.perf_counter()
            run()
            seconds.setdefault(name, []).append(time.perf_counter() - start)
    for name, times in seconds.items():
        ratio = min(times) / min(seconds["bitmill"])
        print(f"  {name}: {len(texts) / min(times):.1f} texts/s, in {ratio:.2f} times bitmill's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", default="cpu", choices=["ref", "cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--quantize")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--checked", type=int, default=64, help="the texts whose vectors are compared")
    parser.add_argument("--batch", type=int, help="the library's; by default its own 32, and 128 on a GPU")
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts")
    parser.add_argument("--docs", type=Path, default=Path(__file__).resolve().parents[1] / "docs")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    paragraphs = [text.strip() for page in sorted(args.docs.glob("*.md")) for text in page.read_text().split("\n\n")]
    texts = ((FOREIGN + paragraphs) * args.texts)[: args.texts]
    for model in args.models:
        print(model)
        with tempfile.TemporaryDirectory() as folder:
            if model in SHAPES:
                write_random_bert(model, FOREIGN + paragraphs, Path(folder))
            compare(folder if model in SHAPES else model, texts, args)


if __name__ == "__main__":
    main()
