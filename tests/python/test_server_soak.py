"""2,000 mixed requests from 64 clients on a cache that is far too small. `make races` runs it under ThreadSanitizer."""

import asyncio
import json
import random
import re
from collections import Counter
from pathlib import Path

from chat_folder import write_chat_folder
from program import Program
from serving import CHAT, COMPLETIONS, PATIENCE, Server, error_of, events_of, message, responses

CLIENTS, REQUESTS, SETTLING = 64, 2000, 500
CONTEXT, CACHE = 256, 512
BAD = [b"{", b'{"prompt": [999]}', b'{"prompt": "a", "grammar": "x"}', json.dumps({"prompt": [1] * CONTEXT}).encode()]


def draw_request(draw):
    """Prompts share their starts, and each request recurs, so that answers can be compared."""
    text = "".join(random.Random(draw.randrange(4)).choices("abcdefgh ", k=draw.randrange(1, 180)))
    request = {"max_tokens": draw.randrange(1, 60), "seed": draw.randrange(9), "temperature": draw.choice([0, 3])}
    request |= draw.choice(
        [{}, {}, {"n": 3}, {"stop": list("abcdefgh")}, {"presence_penalty": 1, "logit_bias": {"9": 3}}]
    )
    if draw.random() < 0.5:
        return CHAT, request | {"messages": [{"role": "user", "content": text}], "logprobs": draw.random() < 0.3}
    return COMPLETIONS, request | {"prompt": draw.choice([text, [text, "z"]]), "logprobs": draw.choice([None, 2])}


def texts_of(parts):
    texts, finished = {}, set()
    for choice in (choice for part in parts for choice in part["choices"]):
        reply = choice.get("delta", choice.get("message", {}))
        texts[choice["index"]] = texts.get(choice["index"], "") + choice.get("text", reply.get("content", ""))
        finished |= {choice["index"]} if choice["finish_reason"] else set()
    assert finished == set(texts)
    return texts


class Soak:
    def __init__(self, server):
        self.server = server
        self.requests = [draw_request(random.Random(seed)) for seed in range(200)]
        self.answers = {}
        self.outcomes = Counter()

    async def exchange(self, data, leave_after=None):
        reader, writer = await asyncio.open_connection(*self.server.address)
        try:
            writer.write(data)
            if leave_after is not None:
                return await reader.readexactly(leave_after)
            head, body = (await reader.read()).split(b"\r\n\r\n", 1)
            return int(head.split()[1]), body
        finally:
            writer.close()

    async def one(self, draw):
        kind = draw.choices(["whole", "stream", "leave", "bad"], [4, 4, 2, 1])[0]
        number = draw.randrange(len(self.requests))
        path, request = self.requests[number]
        if kind == "leave":  # at once, after the headers, or after a few tokens; a 429 is too short for the last
            after = draw.choice([0, 0, 10, 900])
            endless = request | {"stream": after > 0, "ignore_eos": True, "max_tokens": -1}
            try:
                await self.exchange(message(path, endless, "Connection: close\r\n"), after)
            except asyncio.IncompleteReadError as short:
                assert short.partial.startswith(b"HTTP/1.1 429") or b"[DONE]" in short.partial
            return "left"
        body = draw.choice(BAD) if kind == "bad" else request | {"stream": kind == "stream"}
        status, body = await self.exchange(message(path, body, "Connection: close\r\n"))
        if status == 429 or kind == "bad":
            error_of(status, body, 429 if status == 429 else 400)
            await asyncio.sleep(0.1 if status == 429 else 0)
            return status
        assert status == 200, body
        texts = texts_of(events_of(body) if kind == "stream" else [json.loads(body)])
        assert texts == self.answers.setdefault(number, texts)
        return status

    async def run(self, numbers):
        async def client():
            for number in numbers:
                outcome = await asyncio.wait_for(self.one(random.Random(number)), PATIENCE)
                self.outcomes[outcome] += 1

        await asyncio.gather(*(client() for _ in range(CLIENTS)))


def resident_mib(server):
    """0 where it cannot be told: without /proc, and under a sanitizer, which keeps a history."""
    status = Path(f"/proc/{server.process.pid}/status")
    if not status.exists() or b"san_init" in Program.path.read_bytes():
        return 0
    return int(re.search(r"VmRSS:\s*(\d+)", status.read_text())[1]) / 1024


def test_every_request_is_answered_or_cancelled_and_nothing_leaks(tmp_path):
    write_chat_folder(tmp_path)
    options = ["-c", CONTEXT, "--cache-tokens", CACHE, "--parallel", 8, "--max-queue", 96, "--deterministic"]
    with Server(tmp_path, *options) as server:
        pages = server.metrics()['cache_pages{state="free"}']
        assert pages == CACHE / 32
        soak = Soak(server)
        asyncio.run(soak.run(iter(range(SETTLING))))
        settled = resident_mib(server)
        asyncio.run(soak.run(iter(range(SETTLING, REQUESTS))))
        server.await_metrics({"connections": 1})
        metrics = server.await_idle()
        print(soak.outcomes, metrics, f"{settled:.1f} MiB, then {resident_mib(server):.1f}")

        assert responses(metrics) == soak.outcomes.total() == REQUESTS
        assert responses(metrics, 5) == 0
        assert metrics['cache_pages{state="free"}'] + metrics['cache_pages{state="cached"}'] == pages
        assert resident_mib(server) - settled < 2
        # The mix did reach what it is meant to.
        assert soak.outcomes[200] > REQUESTS / 2
        assert min(soak.outcomes[400], responses(metrics, 499)) > REQUESTS / 20
        assert min(metrics["preemptions_total"], metrics["cached_tokens_total"]) > 0
