"""The official client against real models."""

import json
import struct
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from model_zoo import download, logits
from prometheus_client.parser import text_string_to_metric_families
from serving import Server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # how the client sees /v1/completions

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "Once upon a time, there was a little"
GREEDY = {"model": "smol/2", "temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return download("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("smol"))


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--alias", "smol/2", "--deterministic", "-c", 512) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with server.client() as opened:
        yield opened


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(messages=messages, **GREEDY | options)


def complete(client, prompt=STORY, **options):
    return client.completions.create(prompt=prompt, **GREEDY | options)


def ids_of(bitmill, model, text):
    return json.loads(bitmill("tokenize", model, "--file", "/dev/stdin", stdin=text.encode()))


def together(function, items):
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(function, items))


def test_a_chat_streamed_and_whole(client):
    whole = chat(client, max_tokens=30)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (
        "The capital of France is Paris.",
        "stop",
    )
    assert (whole.object, whole.model, whole.usage.completion_tokens) == ("chat.completion", "smol/2", 8)
    *chunks, last = chat(client, max_tokens=30, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * 7
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 7 + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.prompt_tokens + 8)

    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    longer = chat(client, parts, max_completion_tokens=10, extra_body={"ignore_eos": True})
    assert longer.choices[0].message.content.startswith(whole.choices[0].message.content)
    assert (longer.usage.total_tokens, longer.choices[0].finish_reason) == (whole.usage.prompt_tokens + 10, "length")


def test_a_stop_string_at_every_position(client):
    text = chat(client).choices[0].message.content

    def check(start):
        stop = text[start : start + 6]
        options = {"stop": [stop, text[: start + 1] + "#"], "logprobs": True}  # the second is only ever begun
        whole = chat(client, **options).choices[0]
        parts = [chunk.choices[0] for chunk in chat(client, stream=True, **options)]
        assert whole.message.content == "".join(part.delta.content or "" for part in parts) == text[: text.index(stop)]
        assert whole.finish_reason == parts[-1].finish_reason == "stop"
        assert whole.logprobs.content == [entry for part in parts for entry in part.logprobs.content]
        assert len("".join(entry.token for entry in whole.logprobs.content[:-1])) <= len(whole.message.content)

    together(check, range(len(text)))


def test_prompts_as_text_as_ids_and_in_lists(bitmill, model, client):
    ids = ids_of(bitmill, model, STORY)
    story, count = (complete(client, prompt, max_tokens=3).choices[0].text for prompt in (STORY, "1, 2,"))
    assert count == " 3,"
    assert complete(client, ids, max_tokens=3, echo=True).choices[0].text == STORY + story
    both = complete(client, [ids, ids_of(bitmill, model, "1, 2,")], max_tokens=3, n=2)
    assert [(choice.index, choice.text) for choice in both.choices] == list(enumerate([story, story, count, count]))
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (len(ids) + 5, 12)
    texts = ["", ""]
    for chunk in complete(client, [STORY, "1, 2,"], max_tokens=3, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [story, count]


def test_a_seed_repeats_and_choices_differ(client):
    def texts(**options):
        return [choice.text for choice in complete(client, temperature=1.5, n=3, **options).choices]

    first, again, other, unseeded, also_unseeded = together(lambda seed: texts(seed=seed), [7, 7, 70, None, -1])
    assert first == again
    assert len({*first, *other, *unseeded, *also_unseeded}) == 12
    greedy = complete(client).choices[0].text
    filters = [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}]
    assert together(lambda one: texts(extra_body=one), filters) == [[greedy] * 3] * 3


def test_logprobs_are_those_of_the_logits(bitmill, model, client):
    row = logits(bitmill, model, ids_of(bitmill, model, STORY), "--device", "cpu", "-t", 1)[-1].astype(np.float64)
    expected = np.sort(row - np.log(np.exp(row).sum()))[::-1][:5]
    choice = complete(client, logprobs=5, max_tokens=2).choices[0]
    assert np.allclose(list(choice.logprobs.top_logprobs[0].values()), expected, atol=0.05)
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset == [0, len(choice.logprobs.tokens[0])]
    entry = chat(client, logprobs=True, top_logprobs=3, max_tokens=1).choices[0].logprobs.content[0]
    assert (entry.token, bytes(entry.bytes), len(entry.top_logprobs)) == ("The", b"The", 3)
    assert entry.logprob == entry.top_logprobs[0].logprob > entry.top_logprobs[1].logprob


def test_bias_penalties_and_stop_tokens(bitmill, model, client):
    (cat,), (paris,) = ids_of(bitmill, model, " cat"), ids_of(bitmill, model, " Paris")
    assert complete(client, logit_bias={cat: 100}, max_tokens=3).choices[0].text == " cat cat cat"
    assert "Paris" not in chat(client, logit_bias={paris: -100}).choices[0].message.content
    assert chat(client, extra_body={"stop_token_ids": [paris]}).choices[0].message.content == "The capital of France is"
    penalties = [{}, {"repetition_penalty": 3}, {"repeat_penalty": 3}]
    plain, ours, theirs = together(lambda one: complete(client, "The cat sat. " * 3 + "The", extra_body=one), penalties)
    assert plain.choices[0].text == " cat sat. The cat sat. The"  # both as in transformers
    assert ours.choices[0].text.startswith(" dog")
    assert ours.choices == theirs.choices


def test_deterministic_alone_among_31_others_and_with_a_cached_prefix(model, server, client):
    def probe(client):
        result = complete(client, list(range(1000, 1070)), temperature=1, seed=5, logprobs=3)
        return result.choices[0], result.usage.prompt_tokens_details.cached_tokens

    with Server(model, "--deterministic", "-c", 512) as fresh, fresh.client() as alone:
        expected, cached = probe(alone)
        assert cached == 0
        again, cached = probe(alone)
        assert (again, cached > 0) == (expected, True)
    others = [[2000 + i] * (1 + i % 5) for i in range(31)]
    with complete(client, others, max_tokens=400, stream=True, extra_body={"ignore_eos": True}):
        server.await_metrics({"sequences_running": 31})
        assert probe(client) == (expected, 0)
        assert server.metrics()["sequences_running"] == 31
    server.await_idle()


def test_models_errors_and_metrics(server, client):
    assert [(entry.id, entry.max_model_len) for entry in client.models.list()] == [("smol/2", 512)]
    assert client.models.retrieve("smol/2").id == "smol/2"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.BadRequestError, match=r"600 tokens.*512 tokens") as raised:
        complete(client, " cat" * 600, stream=True)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "prompt")

    before = server.await_idle()
    complete(client, max_tokens=2)
    after = server.metrics()
    for name, step in {
        "generated_tokens_total": 2,
        "time_to_first_token_seconds_count": 1,
        "request_seconds_count": 1,
    }.items():
        assert after[name] - before[name] == step
    kinds = {
        family.name: family.type for family in text_string_to_metric_families(server.request("/metrics")[1].decode())
    }
    assert kinds["bitmill_time_per_token_seconds"] == "histogram"
    assert set(kinds.values()) == {"counter", "gauge", "histogram"}


def test_embeddings_equal_those_of_embed(bitmill, tmp_path):
    model = download("sentence-transformers/all-MiniLM-L6-v2", tmp_path)
    texts = ["A cat sat.", "Stocks fell sharply on Monday.", ""]
    lines = bitmill(
        "embed", model, "--file", "/dev/stdin", "--device", "cpu", "-t", 1, stdin="\n".join([*texts, ""]).encode()
    )
    expected = np.array([json.loads(line) for line in lines.splitlines()], np.float32)
    with Server(model, "--api-key", "sesame") as server, server.client("sesame") as client:

        def embed(inputs, **options):
            return [item.embedding for item in client.embeddings.create(model="", input=inputs, **options).data]

        assert np.array_equal(np.float32(embed(texts)), expected)
        assert np.array_equal(np.float32(embed(texts, encoding_format="float", dimensions=384)), expected)
        assert struct.unpack("<384f", b64decode(embed(texts, encoding_format="base64")[1], validate=True)) == tuple(
            expected[1]
        )
        ids = ids_of(bitmill, model, texts[0])
        many = client.embeddings.create(model="", input=[texts[0]] * 690 + [texts[1]])  # more than one turn
        assert np.allclose([item.embedding for item in many.data[-2:]], expected[:2], atol=1e-3)
        assert (many.data[-1].index, many.usage.prompt_tokens) == (690, 690 * len(ids) + 8)

        for inputs, options, word in [
            (["a", "a " * 600], {}, r"input\[1\].* 602 "),
            ("a", {"dimensions": 385}, "dimensions"),
            (ids, {}, "check_embedding_ctx_length=False"),
            ([ids], {}, "check_embedding_ctx_length=False"),
        ]:
            with pytest.raises(openai.BadRequestError, match=word):
                embed(inputs, **options)
        with pytest.raises(openai.BadRequestError, match="encoder"):
            complete(client)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
