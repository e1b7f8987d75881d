"""Usage: speculation.py BITMILL [OPTION...]. The CPU time that `run` takes to copy a passage, with and without guesses.

The options go to `run`, after SmolLM2-135M-Instruct and one thread. A run that stops at its first token gives the time
of loading and of the prompt, which is taken off.
"""

import resource
import statistics
import subprocess
import sys

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = 3
PROMPT = (
    "Repeat this text exactly, word for word:\n\n"
    "The lighthouse on the northern cape was built in 1871 from granite that was cut on the island itself. "
    "Its keeper climbed the ninety steps every evening to light the lamp, and wrote the weather in a green book. "
    "In winter the supply boat came only once a month, bringing flour, oil and letters from the mainland. "
    "When the last keeper retired, an electric lamp took over, and the house below became a small museum. "
    "Visitors can still read the green book, whose final entry describes a calm sea and a light wind from the west."
)


def timed(command: list[str]) -> tuple[float, subprocess.CompletedProcess[str]]:
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before, result


def main(program: str, *options: str) -> None:
    command = [program, "run", MODEL, "--device", "cpu", "-t", "1", "--temp", "0", "--deterministic", "-p", PROMPT]
    variants = {"start": ["-n", "1"], "plain": ["-n", "128"], "guessed": ["-n", "128", "--speculate", "7"]}
    runs = [{name: timed([*command, *options, *extra]) for name, extra in variants.items()} for _ in range(RUNS)]
    start, plain, guessed = (statistics.median(run[name][0] for run in runs) for name in variants)
    last = {name: result for name, (_, result) in runs[-1].items()}
    if last["plain"].stdout != last["guessed"].stdout:
        sys.exit("error: guessing changed the text")
    print(last["guessed"].stdout, last["guessed"].stderr.strip(), sep="\n")
    print(f"start {start:.2f} s; decoding {plain - start:.2f} s plain, {guessed - start:.2f} s with guesses: ", end="")
    print(f"{(plain - start) / (guessed - start):.2f} times as fast")


if __name__ == "__main__":
    main(*sys.argv[1:])
