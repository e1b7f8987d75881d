"""Models through the C interface give what the command line gives."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int32, c_size_t

import c_abi
import numpy as np
import pytest
from c_abi import Handle, StatusError, call, library
from chat_folder import CONTEXT, VOCAB, write_chat_folder
from tokenizers import Tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("chat")
    write_chat_folder(made)
    return made


def open_model(folder, **options):
    return Handle("model_open", str(folder), c_abi.model_options(**{"device": b"ref", **options}))


@pytest.fixture(scope="module")
def model(folder):
    return open_model(folder)


def array_from(function, *before, after=(), element=c_int32):
    array, count = ctypes.POINTER(element)(), c_size_t()
    call(function, *before, byref(array), byref(count), *after)
    values = array[: count.value]
    library().bitmill_free(array)
    return values


def ids(tokens):
    return (c_int32 * len(tokens))(*tokens), len(tokens)


def generate(model, prompt, **options):
    stop = c_int32(-1)
    return array_from(
        "generate", model, *ids(prompt), c_abi.generate_options(**options), after=[byref(stop)]
    ), stop.value


def test_the_budget_reaches_the_device(folder):
    with pytest.raises(StatusError, match="--gpu-memory"):
        open_model(folder, device=b"sim", gpu_memory=1000)


def test_text_and_tokens(folder, model):
    oracle, text = Tokenizer.from_file(str(folder / "tokenizer.json")), "a\0é<end>".encode()
    tokens = array_from("tokenize", model, text, len(text), 1)
    assert tokens == oracle.encode(text.decode()).ids
    plain = array_from("tokenize", model, text, len(text), 0)
    assert array_from("detokenize", model, *ids(plain), element=ctypes.c_char) == text
    assert array_from("tokenize", model, None, 0, 1) == []
    messages = (c_abi.Message * 2)((b"system", b"Be brief"), (b"user", b"Hi"))
    assert (
        array_from("chat_prompt", model, messages, 2)
        == oracle.encode("system: Be brief<end>user: Hi<end>assistant:").ids
    )


@pytest.mark.parametrize("options", [{}, {"quantize": "Q4_0"}])
def test_logits(bitmill, folder, tmp_path, options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    bitmill("logits", folder, "--device", "ref", "--ids", "5,200,7", "-o", tmp_path / "out.npy", *flags)
    model = open_model(folder, **{name: value.encode() for name, value in options.items()})
    assert library().bitmill_model_vocab_size(model) == VOCAB
    assert library().bitmill_model_context(model) == CONTEXT
    logits = np.zeros((3, VOCAB), np.float32)
    call("logits", model, *ids([5, 200, 7]), logits.ctypes)
    np.testing.assert_array_equal(logits, np.load(tmp_path / "out.npy"))


def test_sampling_streams_what_run_prints(bitmill, folder, model):
    pieces = []
    on_text = c_abi.TextCallback(lambda _, text, size: pieces.append(ctypes.string_at(text, size)) or 1)
    settings = {"temperature": 3, "top_k": 30, "top_p": 0.8, "min_p": 0.2, "seed": 9, "max_tokens": 40}
    generate(model, array_from("tokenize", model, "Hi", 2, 1), on_text=on_text, **settings)
    flags = ["--temp", 3, "--top-k", 30, "--top-p", 0.8, "--min-p", 0.2, "--seed", 9, "-n", 40]
    printed = bitmill("run", folder, "--device", "ref", "--raw", "-p", "Hi", *flags)
    assert len(pieces) > 10
    assert b"".join(pieces).decode().rstrip("\n") == printed.rstrip("\n")


def test_why_it_stops(folder, model):
    greedy = {"temperature": 0, "ignore_end_tokens": 1}
    tokens, stop = generate(model, [1, 2], max_tokens=5, **greedy)
    assert (len(tokens), stop) == (5, c_abi.MAX_TOKENS)
    assert generate(model, [1, 2], on_text=c_abi.TextCallback(lambda *_: 0), **greedy) == (tokens[:1], c_abi.CANCELLED)
    assert generate(open_model(folder, context=16), [1, 2], **greedy)[1] == c_abi.CONTEXT_FULL
    ends = (generate(model, [1, 2], temperature=100, seed=seed) for seed in range(100))
    assert next(tokens for tokens, stop in ends if stop == c_abi.END_TOKEN)[-1] == VOCAB - 1


def test_threads_take_turns(model):
    def answer(first):
        return generate(model, [first, 2, 3], temperature=0, max_tokens=20)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(8))) == list(map(answer, range(8)))


def test_failures_have_a_status_and_leave_no_result(folder, model):
    def status(action, *values, **options):
        with pytest.raises(StatusError) as error:
            action(*values, **options)
        return error.value.status

    assert status(open_model, folder / "absent.gguf") == c_abi.BAD_FILE
    assert status(open_model, folder, kv_type=b"int3") == c_abi.INVALID_ARGUMENT
    assert status(open_model, folder, threads=2**32) == c_abi.INVALID_ARGUMENT
    assert status(generate, model, [VOCAB]) == c_abi.INVALID_ARGUMENT
    assert status(generate, model, []) == c_abi.INVALID_ARGUMENT
    assert status(generate, model, [1], temperature=-2) == c_abi.INVALID_ARGUMENT
    assert status(generate, None, [1]) == c_abi.INVALID_ARGUMENT
    assert status(array_from, "chat_prompt", model, (c_abi.Message * 1)((b"user", None)), 1) == c_abi.INVALID_ARGUMENT
    text = c_char_p(b"stale")
    assert status(call, "detokenize", model, None, 3, byref(text), None) == c_abi.INVALID_ARGUMENT
    assert text.value is None
