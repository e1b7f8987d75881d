"""Usage: tokenizer_speed.py BITMILL TOKENIZER_JSON TEXT_FILE. Times `bitmill tokenize` beside `tokenizers`.

Times are CPU seconds on one thread, the least of three runs, without loading the tokenizer. Ours include reading the
text and printing the ids.
"""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer

MEGABYTE = 10**6
RUNS = 3


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_bitmill(program: str, model: str, text: str) -> tuple[float, bytes]:
    command = [program, "tokenize", model, "--file", "/dev/stdin"]
    seconds = []
    for _ in range(RUNS):
        start = children_seconds()
        output = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
        seconds.append(children_seconds() - start)
    return min(seconds), output


def run_peer(tokenizer: Tokenizer, text: str) -> tuple[float, list[int]]:
    seconds = []
    for _ in range(RUNS):
        start = time.process_time()
        (encoding,) = tokenizer.encode_batch_fast([text])  # its fastest call: no offsets
        seconds.append(time.process_time() - start)
    return min(seconds), encoding.ids


def main(program: str, model: str, text_file: str) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = Tokenizer.from_file(model)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    loading = run_bitmill(program, model, "")[0]
    print(f"loading {loading:.3f}\n{'text':<10}{'1 MB':>8}{'10 MB':>8}{'tokenizers, 1 MB':>18}")
    for name, unit in {"file": Path(text_file).read_text(), "letter": "a", "space": " ", "newline": "\n"}.items():
        text = (unit.encode() * (MEGABYTE // len(unit) + 1))[:MEGABYTE].decode(errors="ignore")
        ours, output = run_bitmill(program, model, text)
        theirs, ids = run_peer(tokenizer, text)
        if json.loads(output) != ids:
            sys.exit(f"error: the ids of the {name} text differ")
        tenfold = run_bitmill(program, model, text * 10)[0]
        print(f"{name:<10}{ours - loading:>8.3f}{tenfold - loading:>8.3f}{theirs:>18.3f}")


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
