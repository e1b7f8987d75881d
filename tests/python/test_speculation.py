"""`run --speculate` and `run --draft`, with a real model and with each kind of layer."""

import re

import pytest
import test_draft_head
import tiny_families
from chat_folder import write_chat_folder
from model_zoo import download
from tiny_models import config_of, write_published

PASSAGE = (
    "The lighthouse on the northern cape was built in 1871 from granite that was cut on the island itself. "
    "Its keeper climbed the ninety steps every evening to light the lamp, and wrote the weather in a green book. "
    "In winter the supply boat came only once a month, bringing flour, oil and letters from the mainland."
)
COPY = f"Repeat this text exactly, word for word:\n\n{PASSAGE}"


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    return download("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("smollm"))


def answer(bitmill, model, *options):
    """The text, its tokens, and how many of them were guessed."""
    result = bitmill.run("run", model, "-p", COPY, "--deterministic", "-t", 1, *options)
    assert result.returncode == 0, result.stderr
    guessed = re.search(rb"(\d+) of \d+ guesses", result.stderr)
    return result.stdout, int(re.search(rb"(\d+) new", result.stderr)[1]), int(guessed[1]) if guessed else 0


def test_ngrams_guess_most_of_a_copy_and_leave_greedy_text_unchanged(bitmill, smollm):
    options = ("--temp", 0, "-n", 48)
    text, tokens, guessed = answer(bitmill, smollm, *options, "--speculate", 7)
    assert (text, tokens, 0) == answer(bitmill, smollm, *options, "--speculate", "off")
    assert guessed > tokens / 2
    by_default, _, guessed = answer(bitmill, smollm, *options)
    assert by_default == text
    assert guessed > tokens / 3


def test_a_draft_model_leaves_sampled_text_unchanged(bitmill, smollm):
    options = ("--temp", 1, "--seed", 3, "-n", 11, "--ignore-eos")
    text, tokens, guessed = answer(bitmill, smollm, *options, "--draft", smollm)
    assert (text, tokens, 0) == answer(bitmill, smollm, *options, "--speculate", "off")
    assert guessed >= 4


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_published(tmp_path_factory.mktemp("llama") / "hf", config_of("llama"))


# Windows, Mamba 2 and short convolutions, each with experts. The tests of heads have DeltaNet and latent attention.
@pytest.mark.parametrize("kind", ["gpt_oss", "nemotron_h_moe", "lfm2_moe"])
def test_right_and_wrong_guesses_change_no_text(bitmill, llama, tmp_path, kind):
    model = tiny_families.write_model(tmp_path / "hf", tiny_families.CONFIGS[kind])
    text, right, notes = test_draft_head.answer(bitmill, model, "--draft", llama)
    assert 5 < right < int(re.search(r"of (\d+) guesses", notes)[1]) - 5
    assert text == test_draft_head.answer(bitmill, model, speculate="off")[0]


def test_a_draft_with_another_vocabulary_is_refused(bitmill, smollm, tmp_path):
    write_chat_folder(tmp_path)
    assert "another vocabulary" in bitmill.error("run", smollm, "--draft", tmp_path, "-p", "hello")
