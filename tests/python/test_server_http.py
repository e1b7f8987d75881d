"""The server's limits, queue, disconnects and shutdown, on a tiny random model."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import ExitStack, closing

import pytest
from chat_folder import write_chat_folder
from mock_hub import REPO, MockHub
from program import ROOT
from serving import (
    CHAT,
    COMPLETIONS,
    IN_USE,
    PATIENCE,
    Server,
    error_of,
    events_of,
    eventually,
    message,
    response_on,
    responses,
)

CONTEXT = 1 << 17  # which takes the tiny model minutes to fill
SHORT = {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": -1}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
TOOL = {"type": "function", "function": {"name": "now"}}
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_chat_folder(folder)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "-c", CONTEXT, "--parallel", 1, "--max-queue", 2, "--max-body", 1) as running:
        yield running


def refusal(server, path, request, status=400):
    return error_of(*server.request(path, request), status)


def test_bad_json_gets_a_400(server):
    deep = b'{"prompt": ' + b"[" * 100_000
    for body in (b"", b"{", b"[1]", b"<html>", b'{"prompt": "\xff"}', b'{"prompt": "a", "top_p": NaN}', deep):
        assert "JSON" in refusal(server, COMPLETIONS, body)[0]
    assert server.request(COMPLETIONS, b"\xef\xbb\xbf" + json.dumps(SHORT).encode())[0] == 200
    assert "128 levels" in refusal(server, CHAT, deep)[0]


def test_bad_parameters_are_named(server):
    either = {"temperature": "hot", "top_p": 1.5, "top_k": 1.5, "n": 0, "max_tokens": 0, "seed": 2**64, "stream": 1}
    either |= {"stop": 5, "logit_bias": {"257": 1}, "frequency_penalty": 3, "stop_token_ids": [-1], "best_of": 2}
    either |= {"typical_p": 0.5, "grammar": 1, "min_tokens": -1, "unheard_of": 1}
    completions = {"prompt": [257], "logprobs": 21, "suffix": "end", "messages": [], "n": 4}
    chat = {"messages": [], "top_logprobs": 2, "tools": 1, "tool_choice": "required", "echo": True}
    chat |= {"reasoning_effort": 3, "functions": [TOOL["function"]], "chat_template_kwargs": 1}
    for path, request, faults in (COMPLETIONS, SHORT, completions), (CHAT, HELLO, chat):
        for name, value in [*either.items(), *faults.items()]:
            text, param = refusal(server, path, request | {name: value})
            assert param == name
            assert f"`{name}`" in text
    for prompt in (None, "", [], 7):
        assert refusal(server, COMPLETIONS, {"prompt": prompt})[1] == "prompt"
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {}}]}
    for change, name in [
        ({"messages": [image]}, "messages[0].content[0].image_url.url"),
        ({"messages": [{"role": "robot", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "Hi", "images": ["aGk="]}]}, "messages"),
        ({"stream_options": {"usage": True}}, "stream_options.usage"),
    ]:
        assert refusal(server, CHAT, HELLO | change)[1] == name
    assert "encoder" in refusal(server, "/v1/embeddings", {"input": "Hi"})[0]
    harmless = {"user": "me", "model": "any", "response_format": {"type": "text"}, "grammar": None, "top_k": -1}
    assert server.answer(CHAT, HELLO | harmless | {"tools": [TOOL], "tool_choice": "none"})["choices"]


def test_bad_lengths_come_with_the_counts(model):
    with Server(model, "-c", 64) as server:
        for length in (64, 1000):
            text, param = refusal(server, COMPLETIONS, {"prompt": [1] * length, "stream": True})
            assert (param, f"{length} tokens" in text, "64 tokens" in text) == ("prompt", True, True)
        assert refusal(server, CHAT, {"messages": [{"role": "user", "content": "x" * 64}]})[1] == "messages"
        assert all(words in text for words in ("prompt is too long", "exceeds the context window"))  # for LangChain
        answer = server.answer(COMPLETIONS, SHORT | {"prompt": [1] * 63})
        assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", 64)


def test_bad_http_gets_its_status(server):
    def status_of(data):
        with server.connect(data) as connection:
            response = response_on(connection)
            error_of(response.status, response.read(), response.status)
            return response.status

    chunked = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert "1048576 bytes" in refusal(server, COMPLETIONS, b" " * (8 << 20), 413)[0]
    assert status_of(chunked + (b"10000\r\n" + b" " * 65536 + b"\r\n") * 17) == 413
    assert status_of(b"GET /health HTTP/1.1\r\nX: " + b"x" * 100_000 + b"\r\n\r\n") == 431
    assert status_of(chunked + b"1;" + b"x" * 100_000) == 431
    assert status_of(b"\x16\x03\x01 hello\r\n\r\n") == 400
    assert status_of(b"GET /v2/nothing HTTP/1.1\r\n\r\n") == 404
    assert status_of(b"GET /v1/completions HTTP/1.1\r\n\r\n") == 405
    at_the_limit = json.dumps(SHORT).encode().ljust(1 << 20)
    assert server.request(COMPLETIONS, at_the_limit)[0] == 200


def test_the_forms_of_http_that_clients_and_proxies_use(server):
    body = json.dumps(SHORT | {"stream": True}).encode()
    head = b"POST /v1/completions?x=1 HTTP/1.1\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n"
    with server.connect(head) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n")
        assert len(events_of(response_on(connection).read())) == 4
        # The same connection goes on, with requests that do not wait for the answers.
        connection.sendall(message(COMPLETIONS, SHORT) + b"HEAD /health HTTP/1.1\r\nConnection: close\r\n\r\n")
        rest = connection.makefile("rb").read()
        assert (rest.count(b"HTTP/1.1 200 OK"), rest[-4:]) == (2, b"\r\n\r\n")
    with server.connect(message(COMPLETIONS, body).replace(b"HTTP/1.1", b"HTTP/1.0")) as connection:
        response = response_on(connection)
        assert not response.chunked
        assert len(events_of(response.read())) == 4


def test_streamed_equals_unstreamed_when_tokens_are_stray_bytes(server):
    request = {"prompt": "Hello", "max_tokens": 300, "ignore_eos": True, "seed": 1, "temperature": 5, "logprobs": 0}
    whole = server.answer(COMPLETIONS, request)["choices"][0]
    parts = [event["choices"][0] for event in server.answer(COMPLETIONS, request | {"stream": True})]
    assert len(parts) == 300
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert "\ufffd" in whole["text"]
    assert any(ord(character) > 127 and character != "\ufffd" for character in whole["text"])
    assert [token for part in parts for token in part["logprobs"]["tokens"]] == whole["logprobs"]["tokens"]


@pytest.mark.parametrize(("frequency", "presence"), [(0.5, 0), (0, 0.5)])
def test_penalties_change_the_draw_and_not_the_logprobs(server, frequency, presence):
    request = SHORT | {"max_tokens": 200, "temperature": 0, "logprobs": 20}
    request |= {"frequency_penalty": frequency, "presence_penalty": presence}
    logprobs = server.answer(COMPLETIONS, request)["choices"][0]["logprobs"]
    seen, changed = Counter(), 0
    for token, top in zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True):
        scores = {key: value - frequency * seen[key] - presence * (key in seen) for key, value in top.items()}
        assert scores[token] > max(scores.values()) - 1e-4
        changed += top[token] < max(top.values())
        seen[token] += 1
    assert changed > 0


@pytest.mark.parametrize("kind", ["n-grams", "draft"])
def test_speculation_changes_no_answer(model, kind):
    request = SHORT | {"max_tokens": 100, "temperature": 0, "n": 2}
    request |= {"logit_bias": {"64": 100, "65": 100}} if kind == "n-grams" else {}  # two letters soon repeat
    answers = []
    for options in ["--speculate", "off"], ["--speculate", 4] if kind == "n-grams" else ["--draft", model]:
        with Server(model, "--deterministic", "--parallel", 2, *options) as server:
            whole = server.answer(COMPLETIONS, request)["choices"]
            stop = whole[0]["text"][:50]  # while the engine runs several tokens ahead
            events = server.answer(COMPLETIONS, request | {"stop": stop, "stream": True, "logprobs": 1})
            answers.append((whole, [event["choices"] for event in events if event["choices"][0]["index"] == 1]))
            assert (server.await_idle()["accepted_tokens_total"] > 0) == ("off" not in options)
    assert answers[0] == answers[1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled_whether_queued_in_prefill_or_in_decode(server, stream):
    before = server.await_idle()
    with server.connect(message(COMPLETIONS, ENDLESS | {"prompt": [7] * (CONTEXT - 9), "stream": stream})):
        eventually(lambda: server.metrics()[IN_USE] > 0)
        with server.connect(message(COMPLETIONS, ENDLESS | {"stream": stream})):
            server.await_metrics({"sequences_running": 1, "sequences_waiting": 1})
        server.await_metrics({"sequences_running": 1, "sequences_waiting": 0, "sequences_held": 1})
    generated = server.await_idle()["generated_tokens_total"]
    assert generated == before["generated_tokens_total"]
    with server.connect(message(COMPLETIONS, ENDLESS | {"stream": stream})):
        eventually(lambda: server.metrics()["generated_tokens_total"] > generated)
    after = server.await_idle()
    assert after["generated_tokens_total"] - generated < CONTEXT / 4
    assert responses(after, 499) - responses(before, 499) == 3


def test_a_full_queue_gets_a_429_and_health_still_answers(server):
    server.await_idle()
    with ExitStack() as stack:
        first = stack.enter_context(server.connect(message(COMPLETIONS, ENDLESS)))
        server.await_metrics({"sequences_running": 1})
        waiting = stack.enter_context(server.connect(message(COMPLETIONS, SHORT)))
        server.await_metrics({"sequences_waiting": 1})
        assert "at most 3" in refusal(server, COMPLETIONS, SHORT | {"n": 2}, 429)[0]
        stack.enter_context(server.connect(message(COMPLETIONS, SHORT)))
        server.await_metrics({"sequences_waiting": 2})
        with server.connect(message(CHAT, HELLO)) as refused:
            response = response_on(refused)
            assert (response.status, response.getheader("Retry-After")) == (429, "1")
        assert server.request("/health") == (200, b'{"status":"ok"}')
        first.close()
        assert response_on(waiting).status == 200


def test_bad_keys_get_a_401_and_no_text_is_logged(model):
    with Server(model, "--log-requests", env=os.environ | {"BITMILL_API_KEY": "sesame"}) as server:
        assert server.address[0] == "127.0.0.1"
        assert server.request("/health")[0] == 200
        for value in ("", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame"):
            for path, request in (COMPLETIONS, SHORT), ("/v1/models", None), ("/metrics", None):
                error_of(*server.request(path, request, f"Authorization: {value}\r\n"), 401)
        key = "Authorization: bearer sesame\r\n"
        assert server.request(COMPLETIONS, SHORT | {"prompt": "private"}, key)[0] == 200
        assert server.request(COMPLETIONS, b'{"private', key)[0] == 400
        assert server.request("/private", None, key)[0] == 404
    log = "".join(server.log)
    assert "200 /v1/completions: 7 prompt tokens, 4 new" in log
    assert "private" not in log
    assert "sesam" not in log


def test_bad_starts_are_one_clear_error(bitmill, model, server):
    assert "empty" in bitmill.error("serve", model, "--api-key", "", code=2)
    assert f"port {server.address[1]}" in bitmill.error("serve", model, "--port", server.address[1])
    result = bitmill.run("serve", model / "none.gguf", "--port", 0)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(b"error: ")


def test_health_is_503_until_the_model_is_ready(model, tmp_path):
    released = threading.Event()
    with closing(MockHub()) as hub:
        hub.files = {path.name: path.read_bytes() for path in model.iterdir()}
        hub.faults["api"].append(lambda handler: released.wait(PATIENCE) and handler.api())
        kept = {name: value for name, value in os.environ.items() if name.endswith("SAN_OPTIONS")}
        env = kept | {"HF_ENDPOINT": hub.urls["api"], "HF_HOME": str(tmp_path)}
        with Server(REPO, ready=False, env=env) as server:
            assert "loading" in refusal(server, "/health", None, 503)[0]
            refusal(server, COMPLETIONS, SHORT, 503)
            released.set()
            server.await_log("ready: ")
            assert server.request("/health")[0] == 200
            assert server.answer(COMPLETIONS, SHORT)["model"] == REPO


def test_idle_and_slow_clients_are_closed(model):
    with Server(model, "--idle-timeout", 1, "-c", CONTEXT, "--parallel", 2) as server:
        running = server.connect(message(COMPLETIONS, ENDLESS))
        slow = [server.connect(data) for data in (b"", b"GET /hea", message(COMPLETIONS, SHORT)[:-1])]
        with closing(socket.socket()) as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            deaf.connect(server.address)
            deaf.sendall(
                message(CHAT, HELLO | ENDLESS | {"prompt": None, "stream": True, "logprobs": True, "top_logprobs": 20})
            )
            assert [connection.recv(1) for connection in slow] == [b""] * 3
            eventually(lambda: responses(server.metrics(), 499) == 1)
        # A client that waits for its answer is not idle.
        server.await_metrics({"sequences_running": 1, "connections": 2})
        for connection in [running, *slow]:
            connection.close()


def test_idle_connections_cannot_crowd_out_the_others(model):
    few_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))}
    with Server(model, "-c", CONTEXT, "--parallel", 2, **few_files) as server, ExitStack() as stack:
        stack.enter_context(server.connect(message(COMPLETIONS, ENDLESS)))
        server.await_metrics({"sequences_running": 1})
        idle = [stack.enter_context(server.connect(b"GET /")) for _ in range(200)]
        assert server.answer(COMPLETIONS, SHORT)["usage"]["completion_tokens"] == 4
        assert server.metrics()["sequences_running"] == 1
        assert idle[0].recv(1) == b""


def test_sigterm_finishes_running_and_queued_requests(model):
    with Server(model, "-c", CONTEXT, "--parallel", 1) as server, ExitStack() as stack:
        idle = stack.enter_context(server.connect(HEALTH))
        response_on(idle).read()
        running = stack.enter_context(server.connect(message(COMPLETIONS, ENDLESS | {"stream": True})))
        server.await_metrics({"sequences_running": 1})
        queued = [
            stack.enter_context(server.connect(message(COMPLETIONS, SHORT | {"stream": s}))) for s in (True, False)
        ]
        server.await_metrics({"sequences_waiting": 2})
        server.process.send_signal(signal.SIGTERM)
        server.await_log("stopping")
        assert idle.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            server.connect()
        generated = len(running.recv(1 << 24))
        while generated > 0:  # at least as much again
            generated -= len(data := running.recv(1 << 16))
            assert data
        running.close()
        assert len(events_of(response_on(queued[0]).read())) == 4
        assert json.load(response_on(queued[1]))["usage"]["completion_tokens"] == 4
        assert server.wait() == 0


def test_a_second_signal_ends_requests_with_an_error(model):
    with Server(model, "-c", CONTEXT, "--parallel", 2) as server, ExitStack() as stack:
        whole, stream = (
            stack.enter_context(server.connect(message(COMPLETIONS, ENDLESS | {"stream": s}))) for s in (False, True)
        )
        server.await_metrics({"sequences_running": 2})
        server.process.send_signal(signal.SIGINT)
        server.await_log("stopping")
        server.process.send_signal(signal.SIGINT)
        response = response_on(whole)
        error_of(response.status, response.read(), 503)
        assert "error" in json.loads(response_on(stream).read().rsplit(b"data: ", 1)[1])
        assert server.wait() == 0


def test_the_load_script_counts_and_times_every_token(model):
    with Server(model, "--parallel", 4) as server:
        command = [sys.executable, ROOT / "bench/serve_load.py", server.url, "--clients", "4", "--rounds", "3"]
        command += ["--prompt", "20", "--tokens", "30", "--vocab", "257"]
        result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        assert (result["requests"], result["output_tokens"]) == (12, 360)
        assert server.await_idle()["generated_tokens_total"] == (8 + 12) * 30  # two rounds warm up
        assert 0 < result["first_token_ms"]["median"] <= result["first_token_ms"]["p99"] <= 1000 * result["seconds"] + 1
        too_long = subprocess.run([*command, "--tokens", "200"], capture_output=True, check=False)
        assert (too_long.returncode, b"of 200 tokens" in too_long.stderr) == (1, True)
