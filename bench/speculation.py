#!/usr/bin/env python3
"""How much faster `run` copies a passage from its prompt with n-gram speculation. Fails if the greedy text changes.

    speculation.py build/bitmill HuggingFaceTB/SmolLM2-135M-Instruct --device cpu -t 2

What follows the model goes to `run`. A speed is the median of what `run` reports for decoding, by the wall clock.
"""

import argparse
import re
import statistics
import subprocess
import sys

RUNS = 3
PROMPT = (
    "Repeat this text exactly, word for word:\n\n"
    "The lighthouse on the northern cape was built in 1871 from granite that was cut on the island itself. "
    "Its keeper climbed the ninety steps every evening to light the lamp, and wrote the weather in a green book. "
    "In winter the supply boat came only once a month, bringing flour, oil and letters from the mainland. "
    "When the last keeper retired, an electric lamp took over, and the house below became a small museum. "
    "Visitors can still read the green book, whose final entry describes a calm sea and a light wind from the west."
)


def answer(command: list[str]) -> tuple[bytes, float]:
    """The text, and its tokens a second."""
    result = subprocess.run(command, capture_output=True, check=False)
    notes = result.stderr.decode(errors="replace").strip()
    speed = re.search(r"new at ([\d.]+)/s", notes)
    if result.returncode != 0 or not speed:
        sys.exit(f"error: `run` reported no speed:\n{notes}")
    print(notes, file=sys.stderr)
    return result.stdout, float(speed[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bitmill")
    parser.add_argument("model")
    parser.add_argument("options", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    command = [args.bitmill, "run", args.model, "--temp", "0", "--deterministic", "-n", "128", "-p", PROMPT]
    # In turns, so that a change in the machine's load meets both alike.
    runs = [answer([*command, *args.options, "--speculate", guesses]) for guesses in ("0", "7") * RUNS]
    texts, speeds = zip(*runs, strict=True)
    if len(set(texts)) > 1:
        sys.exit("error: the text is not the same in every run")
    plain, guessed = statistics.median(speeds[::2]), statistics.median(speeds[1::2])
    print(texts[0].decode(errors="replace"))
    print(f"{plain:.1f} tokens/s plain, {guessed:.1f} with guesses: {guessed / plain:.2f} times as fast")


if __name__ == "__main__":
    main()
