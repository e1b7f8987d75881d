"""Reasoning and tool calls through the official client, from models that are wired to recite one reply."""

import json

import pytest
from chat_folder import CALLING, write_reciter
from program import ROOT
from serving import Server

TEMPLATES = ROOT.parent / "shared/data/templates"
PROPERTIES = {"zip": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "How long"}}
FUNCTION = {"name": "weather", "description": "A forecast", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
QUESTION = [{"role": "user", "content": "Rain?"}]

# Each is the template, the reply's tokens between slashes that have a space on both sides, its reasoning and content.
JSON_CALL = '<tool_call> / \n{"name": "weather", / "arguments": {"zip": "8001", "days": 2}}\n / </tool_call>'
XML_CALL = (
    "<tool_call> / \n<function=weather>\n<parameter=zip>\n8001\n</par / ameter>\n<parameter=days>\n2\n</parameter>"
)
XML_CALL += " / \n</function>\n / </tool_call>"
GEMMA_CALL = '<|tool_call> / call:weather{days:2,zip: / <|"|> / 8001 / <|"|> / }  / <tool_call|>'
LLAMA_CALL = '{"name": "weather", / "parameters": {"zip": "8001", "days": 2}}'
CASES = [
    (None, f"<think> / Hm. / </think> / I will look.\n / {JSON_CALL}", "Hm.", "I will look."),
    ("Qwen-Qwen3-0.6B", f"<think> / \nHm.\n / </think> / \n\n / {JSON_CALL}", "Hm.", None),
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", JSON_CALL, None, None),
    ("Qwen3-Coder", f"I will look.\n\n / {XML_CALL}", None, "I will look."),
    ("Qwen3.5-4B", f"Hm.\n / </think> / \n\n / {XML_CALL}", "Hm.", None),
    ("meta-llama-Llama-3.1-8B-Instruct", f"<|python_tag|> / {LLAMA_CALL}", None, None),
    ("meta-llama-Llama-3.2-3B-Instruct", LLAMA_CALL, None, None),
    ("google-gemma-4-31B-it", f"<|channel> / thought\nHm. / <channel|> / {GEMMA_CALL}", "Hm.", None),
]


def serve_reciter(folder, template, script):
    write_reciter(folder, script)
    (folder / "own.jinja").write_text(CALLING)
    path = TEMPLATES / f"{template}.jinja" if template else folder / "own.jinja"
    if not path.exists():
        pytest.skip(f"needs {path}")
    return Server(folder, "--template", path, "-c", 4096, "--parallel", 1)


def ask(client, messages=QUESTION, **options):
    """One choice, which the client's own assembly of the stream must agree with."""
    request = {"model": "", "messages": messages, "tools": TOOLS, "temperature": 0, "presence_penalty": 2} | options
    whole = client.chat.completions.create(**request).choices[0]
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(stream=True, **request):
        state.handle_chunk(chunk)
    assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
    return whole


def summary(choice):
    reply = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in reply.tool_calls or []]
    return getattr(reply, "reasoning_content", None), reply.content or None, calls, choice.finish_reason


@pytest.mark.parametrize(("template", "script", "reasoning", "content"), CASES, ids=[case[0] for case in CASES])
def test_a_call_and_its_result(tmp_path, template, script, reasoning, content):
    with serve_reciter(tmp_path, template, script) as server, server.client() as client:
        choice = ask(client, extra_body={"chat_template_kwargs": {"enable_thinking": True}})
        assert summary(choice) == (reasoning, content, [("weather", {"zip": "8001", "days": 2})], "tool_calls")
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Dry." * 25}
        first, second = (
            client.chat.completions.create(model="", messages=messages, tools=TOOLS, max_tokens=1).usage.prompt_tokens
            for messages in (QUESTION, [*QUESTION, choice.message, result])
        )
        assert second > first + 100


def test_several_calls_one_call_and_none(tmp_path):
    first, second = (f'<tool_call>{{"name": "{name}"}}</tool_call> ' for name in "ab")
    with serve_reciter(tmp_path, None, f"{first} / {second}") as server, server.client() as client:
        both = ask(client)
        assert summary(both) == (None, None, [("a", {}), ("b", {})], "tool_calls")
        assert len({call.id for call in both.message.tool_calls}) == 2
        assert summary(ask(client, parallel_tool_calls=False)) == (None, None, [("a", {})], "tool_calls")
        assert summary(ask(client, max_tokens=1)) == (None, None, [("a", {})], "length")
        assert summary(ask(client, tool_choice="none")) == (None, first + second, [], "stop")


def test_reasoning_can_be_turned_off(tmp_path):
    with serve_reciter(tmp_path, "Qwen3.5-4B", "Dry.") as server, server.client() as client:
        assert summary(ask(client))[:2] == ("Dry.", None)
        assert summary(ask(client, reasoning_effort="none"))[:2] == (None, "Dry.")
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        developer = {"role": "developer", "content": "Be brief."}  # a role that this template refuses
        assert summary(ask(client, [developer, *QUESTION], extra_body=off))[:2] == (None, "Dry.")
