"""Whisper beside other engines on the same device: its speed, its word errors, and whether its texts are theirs.

The speech is that of Debian's pocketsphinx-testdata: ten clips with transcripts, joined in a seeded order. A model of
synth_whisper.py writes the same for any sound, so `--window` needs no speech, and no library for sound.
"""

import argparse
import random
import re
import time
import wave
from pathlib import Path

import bitmill
import numpy as np
import torch
from huggingface_hub import snapshot_download
from whisper_peers import PEERS, RATE, Engine, Samples, Setup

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


def bursts() -> Samples:
    """A window of noise that comes and goes, since bitmill would skip an even one as silence."""
    noise = np.random.default_rng(0).normal(0, 0.1, 30 * RATE)
    return np.asarray(noise * np.sin(np.arange(len(noise)) * 2 / RATE) ** 2, np.float32)


def race(engines: dict[str, Engine], samples: Samples, truth: str, rounds: int) -> None:
    """They take turns, so that a change in the machine's load meets all of them."""
    best = dict.fromkeys(engines, np.inf)
    texts = {}
    for _ in range(rounds):
        for name, run in engines.items():
            start = time.perf_counter()
            texts[name] = run(samples)
            best[name] = min(best[name], time.perf_counter() - start)
    for name, text in texts.items():
        errors = f", {word_error_rate(text, truth):.2f}% wrong" if truth else ""
        print(
            f"{name}: {len(samples) / RATE:.0f} s in {best[name]:.3f} s, {best[name] / best['bitmill']:.2f} times "
            f"bitmill's; {len(text.split())} words{errors}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--peers", nargs="*", default=["transformers"], choices=PEERS)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--int8", action="store_true", help="Q8_0, or the peer's int8; transformers has none")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/pocketsphinx/test/data"))
    parser.add_argument("--clips", type=int, default=10, help="that are also transcribed one by one")
    parser.add_argument("--seconds", type=float, default=600, help="of the joined clips, at least")
    parser.add_argument("--window", action="store_true", help="only time 30 s of noise")
    parser.add_argument("--rounds", type=int, default=3, help="of which the fastest counts")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    folder = Path(args.model)
    if not folder.exists():
        folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    ours = bitmill.Model(folder, device=args.device, quantize="Q8_0" if args.int8 else None, threads=args.threads)
    engines: dict[str, Engine] = {"bitmill": lambda samples: ours.transcribe(samples)["text"]}
    engines |= {name: PEERS[name](Setup(folder, args.device, args.threads, args.int8)) for name in args.peers}
    if args.window:
        return race(engines, bursts(), "", args.rounds)
    all_clips = clips(args.data)
    texts = {name: [run(samples) for samples, _ in all_clips[: args.clips]] for name, run in engines.items()}
    for name in args.peers if args.clips else []:
        same = sum(a == b for a, b in zip(texts["bitmill"], texts[name], strict=True))
        print(f"{name}: bitmill's text for {same} of {len(texts[name])} clips")
    return race(engines, *joined(all_clips, args.seconds), args.rounds)


if __name__ == "__main__":
    main()
