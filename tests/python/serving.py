"""Runs `bitmill serve` on a free port of the loopback, and talks to it without a client's retries."""

import http.client
import json
import re
import signal
import socket
import subprocess
import threading
import time
from urllib.parse import urlsplit

from program import Program

PATIENCE = 120  # seconds; only a failing test takes them
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
IN_USE = 'cache_pages{state="in_use"}'


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def message(path, request, headers=""):
    """A whole POST, for a bare socket."""
    body = request if isinstance(request, bytes) else json.dumps(request).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n{headers}\r\n".encode() + body


def response_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response


def events_of(body):
    *events, last = re.findall(r"data: (.*)\n\n", body.decode())
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


def error_of(status, body, expected):
    """The message and `param` of an error in OpenAI's shape."""
    assert status == expected, body
    error = json.loads(body)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error["message"], error["param"]


class Server:
    """As a context manager, it insists on a clean exit, which a sanitizer's report would spoil."""

    def __init__(self, model, *options, ready=True, device="cpu", **popen):
        command = [Program.path, "serve", model, "--port", 0, "--device", device, "-t", 1, *options]
        self.process = subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, **popen)
        self.log = []
        self.reader = threading.Thread(target=lambda: [self.log.append(line) for line in self.process.stderr])
        self.reader.start()
        self.url = self.await_log(r"listening on (\S+)")[1]
        self.address = urlsplit(self.url).hostname, urlsplit(self.url).port
        if ready:
            self.await_log("ready: ")

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        running = self.process.poll() is None
        self.process.send_signal(signal.SIGKILL if failure else signal.SIGTERM)
        code = self.wait()
        print(*self.log, sep="")
        assert failure or not running or code == 0

    def wait(self):
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self.reader.join()

    def await_log(self, pattern):
        eventually(lambda: re.search(pattern, "".join(self.log)) or not self.reader.is_alive())
        found = re.search(pattern, "".join(self.log))
        assert found, self.log
        return found

    def client(self, key="none"):
        import openai  # slow to import, and the sanitized runs do without it

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)

    def connect(self, data=b""):
        connection = socket.create_connection(self.address, timeout=PATIENCE)
        connection.sendall(data)
        return connection

    def request(self, path, request=None, headers=""):
        """The status and the body, of a GET if there is no request."""
        get = f"GET {path} HTTP/1.1\r\n{headers}\r\n".encode()
        with self.connect(get if request is None else message(path, request, headers)) as connection:
            response = response_on(connection)
            return response.status, response.read()

    def answer(self, path, request):
        """The response, or a stream's events."""
        status, body = self.request(path, request)
        assert status == 200, body
        return events_of(body) if request.get("stream") else json.loads(body)

    def metrics(self):
        lines = re.findall(r"^bitmill_(\S+) (\S+)$", self.request("/metrics")[1].decode(), re.MULTILINE)
        return {name: float(value) for name, value in lines}

    def await_metrics(self, expected):
        return eventually(lambda: (now := self.metrics()).items() >= expected.items() and now)

    def await_idle(self):
        return self.await_metrics({"sequences_held": 0, "sequences_running": 0, "sequences_waiting": 0, IN_USE: 0})


def responses(metrics, status=""):
    """Of the routes that generate."""
    return sum(n for name, n in metrics.items() if re.match(rf'responses_total.*completions",status="{status}', name))
