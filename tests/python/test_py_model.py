"""bitmill.Model gives what the program does."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from chat_folder import CONTEXT, VOCAB, write_chat_folder
from package import bitmill, on_each_device
from program import Program

GREEDY = {"max_tokens": 24, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_chat_folder(path := tmp_path_factory.mktemp("chat"))
    return path


@pytest.fixture(scope="module")
def model(folder):
    return bitmill.Model(folder, device="cpu", threads=1)


def test_every_form_of_prompt(model, folder):
    def printed(*options):
        common = ["--temp", 0, "-n", 24, "--device", "cpu", "-t", 1]
        return Program()("run", folder, "-p", "Hi", *common, *options).rstrip("\n")

    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    expected = [printed(), printed("--raw"), printed("--raw"), printed("--system", "Be brief")]
    prompts = [("Hi", False), ("Hi", True), (np.array(model.tokenize("Hi")), False), (messages, False)]
    assert ["".join(model.generate(prompt, raw=raw, **GREEDY)).rstrip("\n") for prompt, raw in prompts] == expected
    assert len(set(expected)) == 3
    assert (model.device, model.context, model.vocab_size) == ("cpu", CONTEXT, VOCAB)
    assert model.detokenize(model.tokenize("héllo")) == "héllo"


def test_logits(model, folder, tmp_path):
    Program()("logits", folder, "--ids", "1,2,3", "-o", tmp_path / "out.npy", "--device", "cpu", "-t", 1)
    np.testing.assert_array_equal(model.logits([1, 2, 3]), np.load(tmp_path / "out.npy"))


@on_each_device
def test_a_model_on_each_device_agrees_with_the_reference(folder, device):
    model, reference = bitmill.Model(folder, device=device, threads=1), bitmill.Model(folder, device="ref")
    assert model.device.startswith(device)
    got, expected = model.logits([1, 2, 3]), reference.logits([1, 2, 3])
    assert np.linalg.norm(got - expected) < 1e-2 * np.linalg.norm(expected)
    answers = ["".join(one.generate("Hi", max_tokens=4, temperature=0)) for one in (model, reference)]
    assert answers[0] == answers[1] != ""


@pytest.mark.parametrize(("speculate", "has_guesses"), [("auto", True), (3, True), ("off", False)])
def test_speculate_takes_the_command_lines_words(folder, speculate, has_guesses):
    """A part is a step's text, so right guesses show as fewer parts."""
    messages, settings = [{"role": "user", "content": "ab" * 8}], {"regex": "(ab){30}", "temperature": 0}
    parts = []
    guessing = bitmill.Model(folder, device="cpu", threads=1, speculate=speculate)
    assert guessing.chat(messages, on_part=parts.append, **settings)["content"] == "ab" * 30
    assert (len(parts) < 60) == has_guesses


def test_embed(model, tmp_path):
    write_chat_folder(tmp_path)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    encoder = transformers.BertModel(transformers.BertConfig(vocab_size=VOCAB, **sizes), add_pooling_layer=False).eval()
    encoder.save_pretrained(tmp_path)
    texts = ["one", "and two"]
    with torch.no_grad():
        expected = [encoder(torch.tensor([model.tokenize(text)]))[0][0].mean(0).numpy() for text in texts]
    np.testing.assert_allclose(bitmill.Model(tmp_path, device="ref").embed(texts), expected, atol=1e-3)


def test_answers_may_be_interleaved_dropped_and_asked_from_threads(model):
    def answer(seed):
        return model.generate("Hi", seed=seed, temperature=1, max_tokens=40, ignore_end_tokens=True)

    expected = ["".join(answer(seed)) for seed in range(4)]
    assert len(set(expected)) == 4
    first, second = answer(0), answer(1)
    starts = next(first), next(second)
    assert [starts[0] + "".join(first), starts[1] + "".join(second)] == expected[:2]
    next(answer(2))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: "".join(answer(seed)), range(4))) == expected


def test_closing_an_answer_cancels_it():
    closed, verdicts = threading.Event(), []

    def run(on_text):
        verdicts.append(on_text("a"))
        closed.wait()
        verdicts.append(on_text("b"))

    pieces = bitmill._stream.stream(run, lambda: None)
    assert next(pieces) == "a"
    pieces.close()
    closed.set()
    for thread in threading.enumerate():
        if thread.name == "bitmill.generate":
            thread.join()
    assert verdicts[1] is False


def test_errors_and_callbacks(model, folder):
    def interrupt(*_):
        raise KeyboardInterrupt

    for error, message, call in [
        (OSError, "absent", lambda: bitmill.Model(folder / "absent.gguf")),
        (KeyboardInterrupt, None, lambda: bitmill.Model(folder, device="cpu", progress=interrupt)),
        (ValueError, "context", lambda: list(model.generate("x" * 2 * CONTEXT))),
        (ValueError, "temperature", lambda: list(model.generate("Hi", temperature=-1))),
        (TypeError, "not bytes", lambda: model.generate(b"Hi")),
        (TypeError, "not dict", lambda: model.generate({"role": "user", "content": "Hi"})),
        (TypeError, "not bytes", lambda: model.logits(b"Hi")),
        (TypeError, "'str' .* integer", lambda: model.generate(["Hi", "there"])),
        (TypeError, "list of dicts", lambda: model.chat("Hi")),
        (ValueError, "seed cannot be -1", lambda: model.generate("Hi", seed=-1)),
        (ValueError, "context is -1", lambda: bitmill.Model(folder, context=-1)),
        (ValueError, "not 'on'", lambda: bitmill.Model(folder, speculate="on")),
        (ValueError, str(VOCAB), lambda: model.logits([VOCAB])),
        (ValueError, "`mood`", lambda: model.generate([{"role": "user", "content": "Hi", "mood": "sad"}])),
        (NotImplementedError, "encoder", lambda: model.embed(["Hi"])),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.warns(UserWarning, match="trained for 128"):
        bitmill.Model(folder, device="cpu", threads=1, context=2 * CONTEXT)
