"""The parameters and routes that clients of vLLM and llama-server send."""

import json

import numpy as np
import pytest
from chat_folder import VOCAB, write_chat_folder, write_reciter
from serving import CHAT, COMPLETIONS, Server, error_of

HELLO = {"messages": [{"role": "user", "content": "Hello"}], "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_chat_folder(folder := tmp_path_factory.mktemp("parameters"))
    return folder


@pytest.fixture(scope="module")
def server(model):
    with Server(model, device="ref") as running:
        yield running


def test_what_changes_nothing_is_accepted(server):
    neutral = {"store": True, "keep_alive": "5m", "verbosity": "low", "prompt_cache_retention": "24h", "typical_p": 1.0}
    neutral |= {
        "reasoning_effort": "high",
        "mirostat": 0,
        "mirostat_tau": 5,
        "length_penalty": 1,
        "cache_prompt": False,
    }
    plain, adorned = (server.answer(CHAT, HELLO | {"max_tokens": 8} | more)["choices"] for more in ({}, neutral))
    assert plain == adorned


@pytest.mark.parametrize(
    ("name", "neutral", "other"),
    [
        ("return_token_ids", False, True),
        ("include_reasoning", True, False),
        ("add_special_tokens", False, True),
        ("n_probs", 0, 3),
        ("reasoning_format", "auto", "none"),
        ("functions", [], [{"name": "f"}]),
        ("bad_words", [], ["x"]),
    ],
)
def test_what_is_not_implemented_is_refused_only_where_it_would_matter(server, name, neutral, other):
    request = HELLO | {"max_tokens": 4}
    assert server.answer(CHAT, request | {name: neutral})["choices"] == server.answer(CHAT, request)["choices"]
    assert error_of(*server.request(CHAT, request | {name: other}), 400)[1] == name


def test_a_penalty_sees_as_many_tokens_as_each_api_says(server, tmp_path):
    def from_openai(asked=server, **options):
        request = {"prompt": prompt, "max_tokens": 16, "temperature": 0, "repeat_penalty": 100} | options
        return asked.answer(COMPLETIONS, request)["choices"][0]["text"]

    def from_ollama(**options):
        options = {"num_predict": 16, "temperature": 0, "repeat_penalty": 100} | options
        return server.answer("/api/generate", {"prompt": prompt, "raw": True, "stream": False, "options": options})

    prompt = "".join(map(chr, range(32, 127)))
    texts = {window: from_openai(repeat_last_n=window) for window in (0, 64, -1)}
    assert len(set(texts.values())) == 3
    assert (from_openai(repeat_penalty=1), from_openai()) == (texts[0], texts[-1])
    assert (from_ollama()["response"], from_ollama(repeat_last_n=-1)["response"]) == (texts[64], texts[-1])

    write_chat_folder(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"penalty_last_n": 64}')
    with Server(tmp_path, device="ref") as other:
        assert (from_openai(other), from_openai(other, repeat_last_n=-1)) == (texts[64], texts[-1])


def test_a_seed_with_a_point_and_logprobs_as_false(server):
    request = {"prompt": "x", "temperature": 5, "max_tokens": 8}
    seven, spelled, eight = (
        server.answer(COMPLETIONS, request | more)["choices"]
        for more in ({"seed": 7}, {"seed": 7.0, "logprobs": False}, {"seed": 8})
    )
    assert seven == spelled != eight


@pytest.mark.parametrize("tokens", [0, 2])
def test_echo_gives_the_logprobs_of_the_prompt(bitmill, model, server, tmp_path, tokens):
    ids = server.answer("/tokenize", {"prompt": (text := "A prompt that is longer than one page of the cache.")})[
        "tokens"
    ]
    bitmill("logits", model, "--ids", ",".join(map(str, ids)), "-o", tmp_path / "logits.npy", "--device", "ref")
    logits = np.load(tmp_path / "logits.npy").astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(len(ids) - 1), ids[1:]]
    request = {"prompt": ids, "echo": True, "logprobs": 1, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    for _ in range(2):  # the second time it is in the cache
        answer = server.answer(COMPLETIONS, request)
        choice, logprobs = answer["choices"][0], answer["choices"][0]["logprobs"]
        assert (choice["text"][: len(text)], answer["usage"]["completion_tokens"]) == (text, tokens)
        assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
        assert len(logprobs["tokens"]) == len(ids) + tokens
        assert logprobs["text_offset"][: len(ids)] == list(range(len(ids)))
        np.testing.assert_allclose(logprobs["token_logprobs"][1 : len(ids)], expected, atol=1e-3)
    events = server.answer(COMPLETIONS, request | {"stream": True})
    assert [token for event in events for token in event["choices"][0]["logprobs"]["tokens"]] == logprobs["tokens"]


def test_tokenize_detokenize_and_truncation(server):
    ids = server.answer("/tokenize", {"prompt": "é<end>"})["tokens"]
    assert (len(ids), ids[-1], server.answer("/tokenize", {"content": "é<end>"})["tokens"]) == (3, VOCAB - 1, ids)
    assert server.answer("/detokenize", {"tokens": ids}) == {"prompt": "é<end>", "content": "é<end>"}
    described = json.loads(server.request("/tokenizer_info")[1])
    assert described["eos_token"] == "<end>"
    assert "messages" in described["chat_template"]
    usage = server.answer(CHAT, HELLO | {"max_tokens": 1})["usage"]
    assert server.answer("/tokenize", {"messages": HELLO["messages"]})["count"] == usage["prompt_tokens"]
    short = {"max_tokens": 4, "temperature": 0, "echo": True}
    cut = server.answer(COMPLETIONS, short | {"prompt": "x" * 500 + "tail", "truncate_prompt_tokens": 4})
    assert cut["choices"] == server.answer(COMPLETIONS, short | {"prompt": "tail"})["choices"]


def test_min_tokens_control_tokens_and_filling_in(tmp_path):
    write_reciter(tmp_path, "a1 / <|fim_prefix|> / <|fim_suffix|> / <|fim_middle|> / b1 / <|fim_pad|> / c1")
    with Server(tmp_path) as server:

        def complete(**request):
            answer = server.answer(COMPLETIONS, {"prompt": "x", "temperature": 0} | request)
            return answer["choices"][0]["text"], answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]

        assert complete() == ("a1b1c1", 1, 8)
        scoring = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}  # as lm-eval asks
        for request in {"prompt": "xc1"}, {"prompt": "xy", "stop": "a"}:  # the token that follows ends the answer
            assert len(server.answer(COMPLETIONS, scoring | request)["choices"][0]["logprobs"]["tokens"]) == 3
        assert complete(skip_special_tokens=False, max_tokens=2) == ("a1<|fim_prefix|>", 1, 2)
        assert complete(min_tokens=12)[2] > 12
        assert complete(suffix="<|fim_middle|>") == ("b1", 3 + 1 + len("<|fim_middle|>"), 2)
        assert (
            json.loads(server.request("/api/generate", {"prompt": "x", "suffix": "y", "stream": False})[1])["response"]
            == "b1"
        )
