"""`template`, `run`, `serve`, C and Python ask a model in the same way, and read its answer in the same way."""

import ctypes
import json

import c_abi
import pytest
from chat_folder import CALLING, write_chat_folder, write_reciter
from package import bitmill as package
from serving import CHAT, Server

TOOLS = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}]
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What <end> time is it?"}]
CALL = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
HISTORY = [
    *QUESTION,
    {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": text} for text in ("Noon", "UTC")]},
    {"role": "developer", "content": "In words."},
    {"role": "assistant", "content": "It is"},
]
pytestmark = pytest.mark.filterwarnings("ignore:the model was trained")

MODEL = ("--device", "ref", "-c", 512)


def with_calls(folder):
    (folder / "chat_template.jinja").write_text(CALLING)
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    return folder


def from_c(folder, request, stop=None, **settings):
    model = c_abi.Handle("model_open", str(folder), c_abi.model_options(device=b"ref", context=512))
    stops, message = (ctypes.c_char_p * 2)(stop and stop.encode()), ctypes.c_char_p()
    options = c_abi.generate_options(stop=stops, **settings)
    c_abi.call("chat", model, json.dumps(request), options, ctypes.byref(message), None)
    parsed = json.loads(message.value)
    c_abi.library().bitmill_free(message)
    return parsed


def from_run(bitmill, folder, *options):
    asked = ["--system", QUESTION[0]["content"], "-p", QUESTION[1]["content"], "--tools", folder / "tools.json"]
    result = bitmill.run("run", folder, *MODEL, *asked, "--temp", 0, *options)
    assert result.returncode == 0, result.stderr
    return result.stdout.decode(), result.stderr.decode()


def test_one_conversation_makes_one_prompt(bitmill, tmp_path):
    write_chat_folder(tmp_path)
    model = package.Model(folder := with_calls(tmp_path), device="ref", context=512)
    settings = {"max_tokens": 24, "temperature": 0, "repetition_penalty": 1.5}
    answers = set()
    with Server(folder, "-c", 512, device="ref") as server:
        for messages in HISTORY, QUESTION:
            prompting = {"tools": TOOLS, "reasoning_effort": "none"}
            request = {"messages": messages, **prompting}
            ids = json.loads(
                bitmill("template", folder, "--ids", "--request", "/dev/stdin", stdin=json.dumps(request).encode())
            )
            assert model.chat_prompt(messages, **prompting) == ids
            answers.add(expected := "".join(model.generate(ids, **settings)))  # which depends on every token

            served = server.answer(CHAT, request | settings)
            assert served["usage"]["prompt_tokens"] == len(ids)
            assert served["choices"][0]["message"]["content"] == expected
            assert model.chat(messages, **prompting, **settings)["content"] == expected
            assert from_c(folder, request, **settings)["content"] == expected
    printed, notes = from_run(bitmill, folder, "-n", 24, "--reasoning-effort", "none", "--repetition-penalty", 1.5)
    assert (printed, f" {len(ids)} prompt tokens" in notes, len(answers)) == (expected, True, 2)


@pytest.mark.parametrize(("stop", "content", "calls"), [(None, "I will look.", ["now"]), ("look", "I will ", [])])
def test_reasoning_calls_and_stop_strings_reach_every_runner(bitmill, tmp_path, stop, content, calls):
    write_reciter(
        tmp_path, '<think> / Go look. / </think> / I will look. / <tool_call> / {"name": "now"} / </tool_call>'
    )
    folder, request, parts = with_calls(tmp_path), {"messages": QUESTION, "tools": TOOLS}, []
    model = package.Model(folder, device="ref", context=512)
    with Server(folder, "-c", 512) as server:
        served = server.answer(CHAT, request | {"temperature": 0, "stop": stop})["choices"][0]["message"]
    in_python = model.chat(**request, temperature=0, stop=stop, on_part=parts.append)
    for message in served, in_python, from_c(folder, request, stop, temperature=0):
        assert (message["reasoning_content"], message["content"]) == ("Go look.", content)
        assert [call["function"]["name"] for call in message.get("tool_calls", [])] == calls
    assert "".join(part["content"] for part in parts) == content
    printed, notes = from_run(bitmill, folder, *(["--stop", stop] if stop else []))
    text, *lines = printed.splitlines()
    assert (text, "Go look.\n" in notes) == (content, True)
    assert [json.loads(line)["tool_calls"][0]["function"]["name"] for line in lines] == calls
