"""Nobody gets in, reads along or exhausts a server with default settings."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from chat_folder import write_chat_folder
from program import SANITIZED
from serving import CHAT, COMPLETIONS, Server, error_of, eventually, message, response_on, responses

SHORT = {"prompt": "Hello", "max_tokens": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_chat_folder(folder := tmp_path_factory.mktemp("guarded"))
    return folder


def send(server, host="localhost", method="POST", **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    data = message(COMPLETIONS, SHORT, lines).replace(b"localhost", host.encode(), 1)
    with server.connect(data.replace(b"POST", method.encode(), 1)) as connection:
        return response_on(connection)


def peak_mib(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1024


def test_web_pages_are_kept_out(model):
    with Server(model) as server:
        for host in "localhost:1", "127.0.0.1:1", "[::1]:1", "bitmill", "app.localhost", "host.docker.internal:1":
            assert send(server, host).status == 200
        for host in "other.example", "localhost.other.example:1", "127.0.0.1.other.example", "example.":
            assert send(server, host, Origin=f"http://{host}", Sec_Fetch_Site="same-origin").status == 403
            assert send(server, host).status == 403
        for origin in "https://other.example", "null", "http://localhost:3000", "http://localhost:1.other.example":
            assert send(server, "localhost:1", Origin=origin).status == 403
        assert send(server, "localhost:1", Origin="http://localhost:1").status == 200
        assert send(server, "bitmill", Origin="http://127.0.0.1:8000", Sec_Fetch_Site="same-origin").status == 200


def test_pages_and_hosts_can_be_let_in(model):
    with Server(model, "--cors", "https://app.example/", "--allow-host", "llm.example") as server:
        assert send(server, "llm.example:443").status == 200
        answer = send(server, Origin="https://app.example")
        assert (answer.status, answer.getheader("Access-Control-Allow-Origin")) == (200, "https://app.example")
        refusal = send(server, Origin="https://other.example")
        assert (refusal.status, refusal.getheader("Access-Control-Allow-Origin")) == (403, None)
    with Server(model, "--cors", "*", "--api-key", "a") as server:
        preflight = send(server, method="OPTIONS", Origin="app://x", Access_Control_Request_Headers="authorization")
        assert (preflight.status, preflight.getheader("Access-Control-Allow-Headers")) == (200, "authorization")
        assert send(server, Origin="app://x").status == 401
        assert send(server, "llm.example", Authorization="Bearer a").status == 200


def test_each_key_salt_and_cache_key_has_a_cache_of_its_own(model):
    with Server(model, "--api-key", "a", "--api-key", "b") as server:

        def cached(header, **fields):
            status, body = server.request(COMPLETIONS, SHORT | {"prompt": "private " * 12} | fields, header + "\r\n")
            assert status == 200
            return json.loads(body)["usage"]["prompt_tokens_details"]["cached_tokens"]

        scopes = [{}, {"cache_salt": "x"}, {"prompt_cache_key": "x"}, {"cache_salt": "x", "prompt_cache_key": "x"}]
        assert [cached(f"Authorization: Bearer {key}", **scope) for key in "ab" for scope in scopes] == [0] * 8
        assert all(cached(f"x-api-key: {key}", **scope) > 0 for key in "ab" for scope in scopes)


def test_another_models_name_is_logged_once(model):
    with Server(model) as server:
        for name in model.name, "gpt-4\n", "gpt-5":
            assert server.answer(COMPLETIONS, SHORT | {"model": name})["model"] == model.name
    assert [line.count("gpt-4") for line in server.log if line.startswith("note:")] == [1]


def test_bodies_in_flight_have_a_total(model):
    unfinished = message(COMPLETIONS, b" " * (16 << 20))[: -(8 << 10)]
    with Server(model) as server, ExitStack() as stack:
        for _ in range(100):  # what is only announced counts for nothing
            stack.enter_context(server.connect(unfinished[:200]))
        large = json.dumps(SHORT).encode().ljust(1 << 20)
        assert server.request(COMPLETIONS, large)[0] == 200
        with ExitStack() as uploads:
            for _ in range(16):
                uploads.enter_context(server.connect(unfinished))
            eventually(lambda: server.metrics()["body_bytes"] > 255 << 20)
            assert "bodies" in error_of(*server.request(COMPLETIONS, large), 429)[0]
            assert server.request(COMPLETIONS, SHORT)[0] == 200
        eventually(lambda: server.metrics()["body_bytes"] < 1 << 20)
        assert server.request(COMPLETIONS, large)[0] == 200


def test_schemas_that_wait_to_be_compiled_hold_up_no_other_request(model):
    def heavy(number):
        properties = {f"{number}-{i}": {"type": "integer"} for i in range(500)}
        return message(COMPLETIONS, SHORT | {"json_schema": {"type": "object", "properties": properties}})

    with Server(model) as server, ExitStack() as stack:
        for number in range(128):
            stack.enter_context(server.connect(heavy(number)))
        eventually(lambda: (now := server.metrics())["sequences_held"] + responses(now) == 128)
        assert server.request(COMPLETIONS, SHORT)[0] == 200
        huge = SHORT | {"json_schema": {"description": " " * (1 << 20)}}
        assert "limit of 1 MiB" in error_of(*server.request(COMPLETIONS, huge), 400)[0]
        assert server.metrics()["sequences_held"] > 32  # behind them, either would have found a handful


@pytest.mark.skipif(SANITIZED, reason="measures memory")
def test_many_logprobs_neither_fill_memory_nor_hold_up_others(model):
    request = {"messages": [{"role": "user", "content": "Hi"}], "n": 128, "logprobs": True, "top_logprobs": 20}
    request |= {"max_tokens": 500, "ignore_eos": True}
    with Server(model, "-c", 1 << 14, "--cache-tokens", 1 << 15) as server, ThreadPoolExecutor(1) as pool:
        before, answer, waits = peak_mib(server), pool.submit(server.request, CHAT, request), []
        while not answer.done():
            start = time.monotonic()
            assert server.request("/health")[0] == 200
            waits.append(time.monotonic() - start)
            with suppress(TimeoutError):
                answer.result(0.05)
        status, body = answer.result()
        assert (status, body.count(b'"top_logprobs"'), body.endswith(b"}}}")) == (200, 128 * 500, True)
        assert peak_mib(server) - before < len(body) / 2**20 * 0.6
        assert max(waits) < 2
        assert "stream" in error_of(*server.request(CHAT, request | {"max_tokens": 10_000}), 400)[0]
