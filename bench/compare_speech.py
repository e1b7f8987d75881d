"""Whisper beside transformers: word errors on real speech, or speed on the same device.

The speech is that of Debian's pocketsphinx-testdata: ten clips with transcripts, joined in a seeded order.
"""

import argparse
import random
import re
import time
import timeit
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import bitmill
import numpy as np
import torch
import transformers
from numpy.typing import NDArray

RATE = 16000
Samples = NDArray[np.float32]
SPELLINGS = {"mr": "mister", "4": "four", "5": "five", "7": "seven", "8": "eight", "10": "ten"}


def clips(folder: Path) -> list[tuple[Samples, str]]:
    found = []
    for transcripts in (folder / "librivox/transcription", folder / "cards/cards.transcription"):
        for text, name in re.findall(r"<s>(.*)</s> \((.*)\)", transcripts.read_text()):
            with wave.open(str(transcripts.with_name(f"{name}.wav"))) as file:
                samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
            found.append(((samples / 32768).astype(np.float32), text))
    return found


def joined(all_clips: list[tuple[Samples, str]], seconds: float) -> tuple[Samples, str]:
    draw = random.Random(0)
    chosen: list[tuple[Samples, str]] = []
    while sum(len(samples) for samples, _ in chosen) < seconds * RATE:
        chosen += draw.sample(all_clips, len(all_clips))
    return np.concatenate([samples for samples, _ in chosen]), " ".join(text for _, text in chosen)


def word_error_rate(text: str, truth: str) -> float:
    heard, said = ([SPELLINGS.get(word, word) for word in re.findall(r"\w+", one.lower())] for one in (text, truth))
    distances = list(range(len(heard) + 1))
    for i, word in enumerate(said, 1):
        before, distances = distances, [i]
        for j, other in enumerate(heard, 1):
            distances.append(min(before[j] + 1, distances[-1] + 1, before[j - 1] + (word != other)))
    return 100 * distances[-1] / len(said)


def peer(model: str, device: str) -> Callable[[Samples], str]:
    dtype = torch.float16 if device == "cuda" else torch.float32
    library: Any = transformers
    network = library.WhisperForConditionalGeneration.from_pretrained(model, dtype=dtype)
    processor = library.WhisperProcessor.from_pretrained(model)
    network.to(device)

    def transcribe(samples: Samples) -> str:
        is_long = len(samples) > 30 * RATE
        padding = {"truncation": False, "padding": "longest", "return_attention_mask": True} if is_long else {}
        inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", **padding).to(device, dtype)
        ids = network.generate(**inputs, return_timestamps=is_long)
        return str(processor.decode(ids[0], skip_special_tokens=True)).strip()

    return transcribe


def time_window(engines: dict[str, Callable[[Samples], str]], samples: Samples) -> None:
    for name, run in engines.items():
        words = len(run(samples).split())  # which also compiles the kernels
        seconds = min(timeit.repeat(partial(run, samples), number=1, repeat=2))
        print(f"{name}: {words} words in {1000 * seconds:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/pocketsphinx/test/data"))
    parser.add_argument("--clips", type=int, default=10)
    parser.add_argument("--quantize")
    parser.add_argument("--window", action="store_true", help="only time 30 s, as for a model of synth_whisper.py")
    args = parser.parse_args()
    ours = bitmill.Model(args.model, device=args.device, quantize=args.quantize, threads=torch.get_num_threads())
    engines: dict[str, Callable[[Samples], str]] = {
        "bitmill": lambda samples: ours.transcribe(samples)["text"],
        "transformers": peer(args.model, args.device),
    }
    all_clips = clips(args.data)[: args.clips]
    if args.window:
        return time_window(engines, joined(all_clips, 30)[0][: 30 * RATE])
    mine, theirs = ([run(samples) for samples, _ in all_clips] for run in engines.values())
    print(f"the same text for {sum(a == b for a, b in zip(mine, theirs, strict=True))} of {len(all_clips)} clips")
    long, truth = joined(all_clips, args.seconds)
    for name, run in engines.items():
        start = time.perf_counter()
        text = run(long)
        taken = time.perf_counter() - start
        print(f"{name}: {len(long) / RATE:.0f} s in {taken:.2f} s, {word_error_rate(text, truth):.2f}% of words wrong")


if __name__ == "__main__":
    main()
