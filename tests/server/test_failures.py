"""Steps that fail. Only the program in serve_only/ has a device for that, so `make races` runs this."""

import json
import signal
from contextlib import ExitStack

import pytest
from chat_folder import write_chat_folder
from serving import COMPLETIONS, Server, error_of, message, response_on

ENDLESS = {"prompt": "Hello", "max_tokens": -1, "ignore_eos": True}


@pytest.fixture
def server(tmp_path):
    write_chat_folder(tmp_path)
    with Server(tmp_path, "-c", 1 << 16, "--parallel", 2, device="failing") as running:
        yield running


def errors_after(server, number):
    """Of a stream and a whole answer that run, and of one that waits."""
    with ExitStack() as stack:
        stream, *others = (
            stack.enter_context(server.connect(message(COMPLETIONS, ENDLESS | {"stream": i == 0}))) for i in range(3)
        )
        server.await_metrics({"sequences_running": 2, "sequences_waiting": 1})
        server.process.send_signal(number)
        last_event = json.loads(response_on(stream).read().rsplit(b"data: ", 1)[1])
        whole = [error_of(response.status, response.read(), 500)[0] for response in map(response_on, others)]
        return [last_event["error"]["message"], *whole]


def test_a_failed_step_ends_its_requests_and_the_server_goes_on(server):
    request = ENDLESS | {"max_tokens": 8, "temperature": 0}
    before = server.answer(COMPLETIONS, request)["choices"]
    assert errors_after(server, signal.SIGUSR1) == ["no memory left"] * 3
    server.await_idle()
    assert server.answer(COMPLETIONS, request)["choices"] == before


def test_a_broken_device_ends_the_requests_and_the_server(server):
    assert errors_after(server, signal.SIGUSR2) == ["the device is broken"] * 3
    assert server.wait() == 1
    assert server.log[-1] == "error: the device is broken\n"
