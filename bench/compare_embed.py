"""An embedding model beside sentence-transformers on the same device: how far their vectors agree, and their speed.

The texts are the paragraphs of this project's docs, and a few sentences in other scripts.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bitmill
import numpy as np
import sentence_transformers
import torch

FOREIGN = ["Die Mühle mahlt langsam.", "水車はゆっくり回る。", "Мельница мелет медленно.", "चक्की धीरे चलती है।"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu", choices=["ref", "cpu", "cuda"])
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--docs", type=Path, default=Path(__file__).resolve().parents[1] / "docs")
    args = parser.parse_args()
    paragraphs = [text for page in sorted(args.docs.glob("*.md")) for text in page.read_text().split("\n\n")]
    texts = ((FOREIGN + [text.strip() for text in paragraphs]) * args.texts)[: args.texts]
    on_gpu = args.device == "cuda"
    ours = bitmill.Model(args.model, device=args.device, threads=torch.get_num_threads())
    theirs: Any = sentence_transformers.SentenceTransformer(args.model, device="cuda" if on_gpu else "cpu")
    exact = np.asarray(theirs.encode(texts[:64]))
    if on_gpu:
        theirs.half()

    vectors = ours.embed(texts[:64], truncate=True)
    cosines = (vectors * exact).sum(1) / np.linalg.norm(vectors, axis=1) / np.linalg.norm(exact, axis=1)
    print(f"lowest cosine of {len(vectors)} to the library's in float32: {cosines.min():.6f}")
    if args.device == "ref":
        return
    engines: dict[str, Callable[[], object]] = {
        "bitmill": lambda: ours.embed(texts, truncate=True),
        "sentence-transformers": lambda: theirs.encode(texts, batch_size=128 if on_gpu else 32),
    }
    for name, run in engines.items():
        seconds = []
        for _ in range(2):  # the first compiles kernels
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        print(f"{name}: {len(texts) / min(seconds):.0f} texts/s")


if __name__ == "__main__":
    main()
