#!/usr/bin/env python3
"""Load an OpenAI-compatible server with clients that each send their next request when the last has ended.

    serve_load.py http://127.0.0.1:8080 --clients 1,32

Works with `bitmill serve` and llama-server. Prompts are distinct random token ids, so no prefix is cached, and answers
are streamed from /v1/completions and run to their full length. Prints a line of JSON for each number of clients.

During a run a client only notes when bytes arrive, and parses them afterwards, so one process keeps up with a GPU.
`client_cpu` is the share of a core that it took: near 1, the figures are this script's limit and not the server's.
"""

import argparse
import asyncio
import bisect
import http.client
import itertools
import json
import math
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

FIRST_ID = 256  # lower ids are often bytes or control tokens
EVENT = re.compile(rb"data: (\{.*)\r?\n")
# Random weights wander through it without coming to an end, and meet each kind of mask.
FIELDS = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}, "kind": {"enum": ["cat", "dog"]}}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
ENDLESS_SCHEMA = {"type": "array", "items": RECORD, "minItems": 50}


class LoadError(Exception):
    pass


@dataclass(frozen=True)
class Server:
    host: str
    port: int
    headers: dict[str, str]

    def get(self, path: str) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection(self.host, self.port, timeout=30)
        try:
            connection.request("GET", path, headers=self.headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def await_health(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                state = f"status {self.get('/health')[0]}"
            except OSError as error:
                state = str(error)
            if state == "status 200":
                return
            if time.monotonic() > deadline:
                raise LoadError(f"the server is not ready after {seconds:g} s: {state}")
            time.sleep(0.2)

    def own_fields(self) -> dict[str, object]:
        """llama-server fails a stream at a stray byte, which random weights write, so it is kept from drawing one.

        That costs it little: its `ignore_eos` is a logit bias already.
        """
        status, body = self.get("/v1/models")
        if status != 200:
            raise LoadError(f"/v1/models gave {status}: {body.decode(errors='replace')}")
        model = json.loads(body)["data"][0]
        bias = {"logit_bias": dict.fromkeys(range(FIRST_ID), -100)} if model.get("owned_by") == "llamacpp" else {}
        return {"model": model["id"], **bias}

    def message(self, request: dict[str, object]) -> bytes:
        body = json.dumps(request)
        headers = self.headers | {"Host": f"{self.host}:{self.port}", "Content-Type": "application/json"}
        headers |= {"Content-Length": str(len(body)), "Connection": "close"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST /v1/completions HTTP/1.1\r\n{lines}\r\n{body}".encode()


class Recording(asyncio.BufferedProtocol):
    """One response, with the time at which each part of it came."""

    buffer = memoryview(bytearray(1 << 16))

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.data = bytearray()
        self.ends: list[int] = []
        self.times: list[float] = []

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.times.append(time.perf_counter())
        self.data += self.buffer[:nbytes]
        self.ends.append(len(self.data))

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)

    def events(self) -> Iterator[tuple[float, bytes]]:
        """Both servers put whole events into a chunk, so the chunks' framing need not be read."""
        if not re.match(rb"HTTP/1\.. 200", self.data):
            raise LoadError(f"a request failed: {self.data[:1000].decode(errors='replace') or 'no response'}")
        for found in EVENT.finditer(self.data):
            yield self.times[bisect.bisect_left(self.ends, found.end())], bytes(found[1])


@dataclass(frozen=True)
class Answer:
    start: float
    times: list[float]  # of its events: one a token, unless the server holds back part of a character
    tokens: int
    cached: int

    @staticmethod
    def read(recording: Recording, expected: int) -> "Answer":
        """Tokens are counted by the server, since one may have no text."""
        times = []
        usage: dict[str, Any] = {}
        for moment, text in recording.events():
            event = json.loads(text.decode(errors="replace"))
            if "error" in event:
                raise LoadError(f"a stream failed: {event['error']}")
            usage = event.get("usage") or usage
            if event.get("choices"):
                times.append(moment)
        if usage.get("completion_tokens") != expected or not times:
            raise LoadError(
                f"an answer has {usage.get('completion_tokens')} of {expected} tokens; is the context too short?"
            )
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return Answer(recording.start, times[:expected], expected, cached)

    def seconds_per_token(self) -> float:
        return (self.times[-1] - self.times[0]) / (self.tokens - 1)


async def run_clients(server: Server, messages: list[list[bytes]]) -> list[Recording]:
    async def client(own: list[bytes]) -> list[Recording]:
        recordings = []
        for message in own:
            recordings.append(Recording())
            connect = asyncio.get_running_loop().create_connection
            transport, recording = await connect(lambda: recordings[-1], server.host, server.port)
            transport.write(message)
            await recording.closed
        return recordings

    return [recording for own in await asyncio.gather(*map(client, messages)) for recording in own]


def spread_ms(seconds: list[float]) -> dict[str, float]:
    """The 99th percentile is by nearest rank: the largest of fewer than 100 values."""
    ordered = sorted(seconds) or [0.0]
    p99 = ordered[math.ceil(0.99 * len(ordered)) - 1]
    return {"median": round(1000 * statistics.median(ordered), 3), "p99": round(1000 * p99, 3)}


def summarize(answers: list[Answer]) -> dict[str, object]:
    seconds = max(answer.times[-1] for answer in answers) - min(answer.start for answer in answers)
    tokens = sum(answer.tokens for answer in answers)
    per_token = [answer.seconds_per_token() for answer in answers]
    typical = statistics.median(per_token)
    return {
        "requests": len(answers),
        "output_tokens": tokens,
        "cached_tokens": sum(answer.cached for answer in answers),
        "seconds": round(seconds, 3),
        "output_tok_per_s": round(tokens / seconds, 1),
        "decode_tok_per_s": round(1 / typical, 1) if typical > 0 else None,
        "first_token_ms": spread_ms([answer.times[0] - answer.start for answer in answers]),
        "per_token_ms": spread_ms(per_token),
        "gap_ms": spread_ms([b - a for answer in answers for a, b in itertools.pairwise(answer.times)]),
    }


def measure(
    server: Server, args: argparse.Namespace, clients: int, rounds: int, rng: random.Random
) -> dict[str, object]:
    request = server.own_fields() | {"max_tokens": args.tokens, "temperature": args.temp, "ignore_eos": True}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    if args.constrained:
        request |= {"json_schema": ENDLESS_SCHEMA, "ignore_eos": False}

    def message() -> bytes:
        return server.message(request | {"prompt": rng.choices(range(FIRST_ID, args.vocab), k=args.prompt)})

    messages = [[message() for _ in range(rounds)] for _ in range(clients)]
    wall, cpu = time.perf_counter(), time.process_time()
    recordings = asyncio.run(run_clients(server, messages))
    share = (time.process_time() - cpu) / (time.perf_counter() - wall)
    summary = summarize([Answer.read(recording, args.tokens) for recording in recordings])
    return {"clients": clients, "prompt": args.prompt, "tokens": args.tokens, **summary, "client_cpu": round(share, 2)}


def counts(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="http://HOST:PORT")
    parser.add_argument("--clients", type=counts, default=[1, 32], help="a list of loads (default: 1,32)")
    parser.add_argument("--rounds", type=int, default=8, help="timed requests from each client (default: 8)")
    parser.add_argument("--warm-up", type=int, default=2, help="untimed ones before them (default: 2)")
    parser.add_argument("--prompt", type=int, default=512, help="tokens in (default: 512)")
    parser.add_argument("--tokens", type=int, default=128, help="tokens out (default: 128)")
    parser.add_argument("--constrained", action="store_true", help="hold the answers to a JSON schema")
    parser.add_argument("--temp", type=float, default=0.0, help="default: 0, which is greedy, as in `bitmill bench`")
    parser.add_argument("--vocab", type=int, default=32000, help="prompts use ids below this (default: 32000)")
    parser.add_argument("--seed", type=int, help="repeats the prompts, which a running server may have cached")
    parser.add_argument("--wait", type=float, default=300, help="seconds to wait for /health (default: 300)")
    parser.add_argument("--api-key", default=os.environ.get("BITMILL_API_KEY"), help="default: $BITMILL_API_KEY")
    args = parser.parse_args()
    url = urlsplit(args.url)
    if url.scheme != "http" or not url.hostname:
        parser.error("the URL must be http://HOST:PORT")
    if min(*args.clients, args.rounds, args.prompt, args.tokens - 1, args.vocab - FIRST_ID) < 1:
        parser.error(f"counts must be at least 1, --tokens at least 2, and --vocab above {FIRST_ID}")
    server = Server(url.hostname, url.port or 80, {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {})
    rng = random.Random(args.seed)
    try:
        server.await_health(args.wait)
        for clients in args.clients:
            if args.warm_up > 0:
                measure(server, args, clients, args.warm_up, rng)
            print(json.dumps(measure(server, args, clients, args.rounds, rng)), flush=True)
    except (LoadError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
