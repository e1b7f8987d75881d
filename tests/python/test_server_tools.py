"""Reasoning and tool calls through the official client, from models that are wired to recite one reply."""

import json
import os
from pathlib import Path

import pytest
from chat_folder import CALLING, write_reciter
from program import ROOT
from serving import Server

TEMPLATES = [ROOT.parent / "shared/data/templates", Path(os.environ.get("LLAMA_CPP_SOURCE", ""), "models/templates")]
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
ARGUMENTS = '{"zip": "8001", "days": 2}'
# A token has one successor, so a marker that comes again is spelled out.
HARMONY = "<|channel|> / analysis / <|message|> / Hm. / <|end|> / <|start|> / assistant<|channel|>commentary"
HARMONY += f" to=functions.weather  / <|constrain|> / json<|message|> / {ARGUMENTS} / <|call|> / <|return|>"
ATEM = " to=self / <|message|> / Hm. / <|eom|> / <|start|> / assistant to=weather<|message|> / <atem:function_calls>\n"
ATEM += '<atem:invoke name="weather">\n<atem:parameter name="zip">8001</atem:parameter>\n'
ATEM += '<atem:parameter name="days">2</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'
KEYED_CALL = "<tool_call> / weather\n<arg_key>zip</arg_key>\n<arg_value>8001</arg_value>\n"
KEYED_CALL += "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n / </tool_call>"
PYTHON_CALL = '<|tool_call_start|> / [weather(zip="8001", days=2)] / <|tool_call_end|>'
LISTED_CALL = f'<TOOLCALL>[{{"name": "weather", "arguments": {ARGUMENTS}}}]</TOOLCALL>'
TAUGHT_CALL = f'<tool_call> / \n{{"name": "weather", "arguments": {ARGUMENTS}}}\n / </tool_call>'
MISTRAL_CALL = f"[TOOL_CALLS] / weather / [ARGS] / {ARGUMENTS}"
KIMI_CALL = "<|tool_calls_section_begin|> / <|tool_call_begin|> / functions.weather:0 / <|tool_call_argument_begin|>"
KIMI_CALL += f" / {ARGUMENTS} / <|tool_call_end|> / <|tool_calls_section_end|>"
CASES = [
    (None, f"<think> / Hm. / </think> / I will look.\n / {JSON_CALL}", "Hm.", "I will look."),
    ("Qwen-Qwen3-0.6B", f"<think> / \nHm.\n / </think> / \n\n / {JSON_CALL}", "Hm.", None),
    ("NousResearch-Hermes-3-Llama-3.1-8B-tool_use", JSON_CALL, None, None),
    ("Qwen3-Coder", f"I will look.\n\n / {XML_CALL}", None, "I will look."),
    ("Qwen3.5-4B", f"Hm.\n / </think> / \n\n / {XML_CALL}", "Hm.", None),
    ("meta-llama-Llama-3.1-8B-Instruct", f"<|python_tag|> / {LLAMA_CALL}", None, None),
    ("meta-llama-Llama-3.2-3B-Instruct", LLAMA_CALL, None, None),
    ("google-gemma-4-31B-it", f"<|channel> / thought\nHm. / <channel|> / {GEMMA_CALL}", "Hm.", None),
    ("openai-gpt-oss-120b", HARMONY, "Hm.", None),
    ("muse-glimmer", ATEM, "Hm.", None),
    ("poolside-Laguna-XS.2", f"Hm. / </think> / {KEYED_CALL}", "Hm.", None),
    ("poolside-Laguna-S-2.1", f"Hm. / </think> / {KEYED_CALL}", "Hm.", None),
    ("GLM-4.7-Flash", "Hm. / </think> / " + KEYED_CALL.replace("\n", ""), "Hm.", None),
    ("moonshotai-Kimi-K2", KIMI_CALL, None, None),
    ("Kimi-K2-Thinking", f"<think> / Hm. / </think> / {KIMI_CALL}", "Hm.", None),
    ("LFM2.5-Instruct", f"{PYTHON_CALL} / I will look.", None, "I will look."),
    ("LFM2.5-8B-A1B", f"<think> / Hm. / </think> / {PYTHON_CALL}", "Hm.", None),
    ("LFM3", f"Hm. / </think> / {XML_CALL}", "Hm.", None),
    ("NVIDIA-Nemotron-Nano-v2", f"Hm. / </think> / {LISTED_CALL}", "Hm.", None),
    ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", f"Hm. / </think> / {XML_CALL}", "Hm.", None),
    ("unsloth-mistral-Devstral-Small-2507", MISTRAL_CALL, None, None),
    ("mistralai-Ministral-3-14B-Reasoning-2512", f"[THINK] / Hm. / [/THINK] / {MISTRAL_CALL}", "Hm.", None),
    ("HuggingFaceTB-SmolLM3-3B", f"<think> / Hm. / </think> / {TAUGHT_CALL}", "Hm.", None),
]


def published(template):
    paths = [folder / f"{template}.jinja" for folder in TEMPLATES]
    return next((path for path in paths if path.exists()), None) or pytest.skip(f"needs {paths[0]}")


def serve_reciter(folder, template, script):
    write_reciter(folder, script)
    (folder / "own.jinja").write_text(CALLING)
    path = published(template) if template else folder / "own.jinja"
    return Server(folder, "--template", path, "-c", 8192, "--parallel", 1)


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


CALLING_TURN = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm."}
CALLING_TURN |= {"tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": ARGUMENTS}}]}


@pytest.mark.parametrize(
    ("template", "parts"),
    [
        ("openai-gpt-oss-120b", ["Reasoning: low", "analysis<|message|>Hm.\n\nWait.<|end|>", "to=functions.weather"]),
        ("muse-glimmer", ["Reasoning strength: low.", "to=self<|message|>Hm.", '<atem:invoke name="weather">']),
        ("LFM2.5-Instruct", [f"Wait.{PYTHON_CALL.replace(' / ', '')}<|im_end|>"]),
    ],
)
def test_a_turn_with_a_call_comes_back_in_its_own_syntax(bitmill, tmp_path, template, parts):
    write_reciter(tmp_path, "Dry.")
    messages = [*QUESTION, CALLING_TURN, {"role": "tool", "tool_call_id": "1", "content": "Dry."}]
    undescribed = {"type": "function", "function": {"name": "weather", "parameters": FUNCTION["parameters"]}}
    request = json.dumps({"messages": messages, "tools": [undescribed], "reasoning_effort": "minimal"}).encode()
    prompt = bitmill("template", tmp_path, "--template", published(template), "--request", "/dev/stdin", stdin=request)
    assert [part for part in [*parts, "Wait.", "Dry."] if part not in prompt] == []
    assert "<tool_call>" not in prompt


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
