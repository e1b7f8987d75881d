"""What `run`, `perplexity` and `bench` print."""

import json
import math
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest
import torch
import transformers
from model_zoo import TOLERANCE, download, logits, make_example, on_every_device
from tiny_models import END, TOKENS, Oracle

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "the thin thread that ties these things together is rather thorny"
SAMPLED = ("--temp", 1, "-n", 24, "--ignore-eos", "-p", "hello")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_example(tmp_path_factory.mktemp("tiny"), "llama", "hf")


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny.path)


def greedy(oracle, prompt, count):
    """The answer's ids, and the smallest lead that any of them had."""
    ids, lead = list(prompt), math.inf
    for _ in range(count):
        scores = oracle.logits(ids)[-1, : len(TOKENS)]
        ids.append(int(scores.argmax()))
        lead = min(lead, np.diff(np.sort(scores)[-2:])[0])
    return ids[len(prompt) :], lead


@pytest.fixture(scope="module")
def clear_case(tiny, tokenizer):
    """A prompt whose first five tokens win by more than any device's rounding."""
    for prompt in map(str, range(10, 1000)):
        ids, lead = greedy(tiny.oracle, tokenizer(prompt).input_ids, 5)
        if lead > 0.2 and END not in ids and len(set(ids)) == 5:
            return prompt, ids
    raise AssertionError("no prompt has a clear answer")


@on_every_device
def test_run_writes_the_greedy_text_alone(bitmill, tiny, tokenizer, clear_case, device):
    prompt, ids = clear_case
    answer = bitmill("run", tiny.path, "--raw", "-p", prompt, "--temp", 0, "-n", 5, "--device", device)
    assert answer == tokenizer.decode(ids, skip_special_tokens=True)


def test_run_uses_the_template_on_standard_input(bitmill, tiny, tokenizer):
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi there"}]
    ids, _ = greedy(tiny.oracle, tokenizer.apply_chat_template(messages, return_dict=False), 8)
    options = ("--system", "be brief", "--temp", 0, "-n", 8, "--ignore-eos", "--device", "ref")
    assert bitmill("run", tiny.path, *options, stdin=b"hi there") == tokenizer.decode(ids, skip_special_tokens=True)


def test_run_stops_at_an_end_token_of_the_generation_config(bitmill, tiny, tokenizer, clear_case, tmp_path):
    prompt, ids = clear_case
    folder = shutil.copytree(tiny.path, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids[3]], "do_sample": False}))
    assert bitmill("run", folder, "--raw", "-p", prompt) == tokenizer.decode(ids[:3], skip_special_tokens=True)


def test_a_seed_repeats_an_answer(bitmill, tiny):
    first, again, other = (bitmill("run", tiny.path, *SAMPLED, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("narrow", [("--top-k", 1), ("--top-p", 1e-6), ("--min-p", 1)])
def test_the_narrowest_filters_are_greedy(bitmill, tiny, narrow):
    assert bitmill("run", tiny.path, *SAMPLED, *narrow) == bitmill("run", tiny.path, *SAMPLED, "--temp", 0)


def test_a_full_context_ends_the_answer_with_a_note(bitmill, tiny):
    result = bitmill.run("run", tiny.path, "--raw", "-p", "hello", "-c", 12, "--ignore-eos")
    assert result.returncode == 0
    assert b"context of 12 tokens is full" in result.stderr
    assert b" 7 new" in result.stderr


def test_ctrl_c_ends_an_answer_without_a_signal(bitmill, tiny):
    command = [bitmill.path, "run", tiny.path, "-p", "hi", "--ignore-eos", "-c", "100000", "--device", "ref"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        try:
            _, notes = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0
    assert int(re.search(rb"(\d+) new", notes)[1]) < 50000


@pytest.mark.parametrize("context", [512, 16])
def test_perplexity(bitmill, tiny, tokenizer, tmp_path, context):
    ids = tokenizer(TEXT).input_ids
    windows = [ids[:-1][first : first + context] for first in range(0, len(ids) - 1, context)]
    scores = np.concatenate([tiny.oracle.logits(window) for window in windows])
    expected = torch.nn.functional.cross_entropy(torch.tensor(scores), torch.tensor(ids[1:])).exp().item()
    (tmp_path / "text").write_text(TEXT)
    output = bitmill("perplexity", tiny.path, "--file", tmp_path / "text", "-c", context, "--json", "--device", "ref")
    assert json.loads(output) == {"perplexity": pytest.approx(expected, rel=1e-3), "tokens": len(ids) - 1}


@on_every_device
def test_bench_needs_no_tokenizer(bitmill, tiny, tmp_path, device):
    folder = shutil.copytree(tiny.path, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    options = ("-p", "0,3", "-n", 2, "-b", "1,2", "-d", 2, "-r", 1, "--json", "--device", device)
    rows = json.loads(bitmill("bench", folder, *options))
    assert all(row.pop("tok_per_s") > 0 and row.pop("device").startswith(device) for row in rows)
    tests = [("prefill", 3), ("decode", 2)]
    assert rows == [{"test": test, "tokens": n, "batch": batch, "depth": 2} for test, n in tests for batch in (1, 2)]


@pytest.mark.parametrize(("accept", "expected"), [(0, 1), (1, 33 / 9)])
def test_bench_with_an_assumed_acceptance_says_so(bitmill, tiny, accept, expected):
    options = ("-p", 0, "-n", 33, "-b", 2, "-r", 1, "--json", "--device", "cpu", "--accept", accept)
    result = bitmill.run("bench", tiny.path, *options, "--speculate", 3)
    (row,) = json.loads(result.stdout)
    assert row["tokens_per_step"] == pytest.approx(expected, abs=1e-3)  # the first step has nothing to guess from
    assert row["assumed_acceptance"] == accept
    assert b"not a real acceptance" in result.stderr
    (row,) = json.loads(bitmill("bench", tiny.path, *options))
    assert (row["tokens_per_step"] > 2) == bool(accept)


def test_bench_compares_with_no_guesses(bitmill, tiny):
    options = ("-p", 0, "-n", 4, "-b", "1,2", "-r", 1, "--device", "cpu", "--compare")
    header, *rows = (line.split() for line in bitmill("bench", tiny.path, *options, "--accept", 0).splitlines())
    assert len(rows) == 2
    for row in (dict(zip(header, row, strict=True)) for row in rows):
        assert float(row["ratio"]) == pytest.approx(float(row["tokens/s"]) / float(row["plain"]), rel=0.1, abs=0.01)
    assert "--compare needs" in bitmill.run("bench", tiny.path, *options).stderr.decode()


def test_the_model_of_make_run(bitmill, tmp_path):
    folder = download(SMOLLM, tmp_path)
    question = "What is the capital of France?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = Oracle(folder).logits(ids)
    actual = logits(bitmill, folder, ids)
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < TOLERANCE["cuda"]  # no int8 with bf16 weights
    assert "Paris" in bitmill("run", SMOLLM, "-p", question, "--temp", 0, "-n", 12)
