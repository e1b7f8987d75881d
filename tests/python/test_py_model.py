"""bitmill.Model gives what the program does."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from chat_folder import CONTEXT, VOCAB, write_chat_folder
from package import bitmill, on_each_device, run_script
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

    pieces = bitmill._model.stream(run)
    assert next(pieces) == "a"
    pieces.close()
    closed.set()
    for thread in threading.enumerate():
        if thread.name == "bitmill.generate":
            thread.join()
    assert verdicts[1] is False


def test_python_exits_with_an_answer_unread(folder):
    script = """import sys, bitmill
model = bitmill.Model(sys.argv[1], device="ref", context=10**6)
unread = model.generate("Hi", ignore_end_tokens=True)
print(bool(next(unread)))"""
    assert run_script(script, folder) == "True\n"


def test_errors_and_callbacks(model, folder):
    def interrupt(*_):
        raise KeyboardInterrupt

    for error, message, call in [
        (OSError, "absent", lambda: bitmill.Model(folder / "absent.gguf")),
        (KeyboardInterrupt, None, lambda: bitmill.Model(folder, device="cpu", progress=interrupt)),
        (ValueError, "context", lambda: list(model.generate("x" * 2 * CONTEXT))),
        (ValueError, "temperature", lambda: list(model.generate("Hi", temperature=-1))),
        (ValueError, str(VOCAB), lambda: model.logits([VOCAB])),
        (ValueError, "`mood`", lambda: model.generate([{"role": "user", "content": "Hi", "mood": "sad"}])),
        (NotImplementedError, "encoder", lambda: model.embed(["Hi"])),
    ]:
        with pytest.raises(error, match=message):
            call()
    with pytest.warns(UserWarning, match="trained for 128"):
        bitmill.Model(folder, device="cpu", threads=1, context=2 * CONTEXT)
