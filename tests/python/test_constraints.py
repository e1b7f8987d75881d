"""A random model, which follows no instruction, writes only what its constraint allows, from every runner."""

import ctypes
import json
import re

import c_abi
import jsonschema
import pytest
from chat_folder import write_chat_folder
from package import bitmill as package
from serving import CHAT, COMPLETIONS, Server, error_of

PROPERTIES = {"n": {"type": "integer", "minimum": 3, "maximum": 9}, "grain": {"enum": ["rye", "épeautre"]}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}
REGEX, GRAMMAR = r"[0-9]{3}-(é|xy)", 'root ::= [0-9] [0-9] [0-9] "-" tail\ntail ::= "é" | "xy"\n'
MESSAGES = [{"role": "user", "content": "Hi"}]
FUNCTIONS = [{"name": name, "parameters": SCHEMA} for name in ("grind", "sift")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_chat_folder(folder := tmp_path_factory.mktemp("constrained"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    return folder


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--parallel", 4, "--speculate", 3) as running:
        yield running


def choices(server, **request):
    return server.answer(CHAT, {"messages": MESSAGES, "n": 6, "seed": 1, "temperature": 3} | request)["choices"]


def test_every_dialect_follows_a_schema(server):
    form = {"type": "json_schema", "name": "sack", "schema": SCHEMA}
    texts = [one["message"]["content"] for one in choices(server, response_format=form | {"json_schema": form})]
    assert len(set(texts)) > 1
    finished = [*MESSAGES, {"role": "assistant", "content": "Rye."}]
    texts.append(choices(server, messages=finished, json_schema=SCHEMA)[0]["message"]["content"])
    texts.append(
        server.answer("/v1/responses", {"input": "Hi", "text": {"format": form}})["output"][0]["content"][0]["text"]
    )
    texts.append(
        server.answer("/v1/messages", {"messages": MESSAGES, "output_config": {"format": form}})["content"][0]["text"]
    )
    texts.append(server.answer("/api/generate", {"prompt": "Hi", "format": SCHEMA, "stream": False})["response"])
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
    any_object = choices(server, response_format={"type": "json_object"}, max_tokens=30)
    assert all(one["message"]["content"].lstrip().startswith("{") for one in any_object)
    assert any('"' in one["message"]["content"] for one in any_object)


def test_a_regex_and_a_grammar_from_every_runner(bitmill, model, server, tmp_path):
    (tmp_path / "g.gbnf").write_text(GRAMMAR, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA, indent=1), encoding="utf-8-sig", newline="\r\n")
    run = ("run", model, "-p", "Hi", "--device", "cpu", "-t", 1)
    in_python, message = package.Model(model, device="ref"), ctypes.c_char_p()
    in_c = c_abi.Handle("model_open", str(model), c_abi.model_options(device=b"ref"))
    options = c_abi.generate_options(regex=REGEX.encode())
    c_abi.call("chat", in_c, json.dumps({"messages": MESSAGES}), options, ctypes.byref(message), None)
    texts = [
        json.loads(message.value)["content"],
        "".join(in_python.generate("Hi", regex=REGEX)),
        in_python.chat(MESSAGES, grammar=GRAMMAR)["content"],
        bitmill(*run, "--regex", REGEX),
        bitmill(*run, "--grammar", tmp_path / "g.gbnf"),
        choices(server, grammar=GRAMMAR)[0]["message"]["content"],
        server.answer(COMPLETIONS, {"prompt": "Hi", "structured_outputs": {"regex": REGEX}})["choices"][0]["text"],
    ]
    c_abi.library().bitmill_free(message)
    assert [text for text in texts if not re.fullmatch(REGEX, text)] == []
    for text in (
        bitmill(*run, "--json-schema", tmp_path / "s.json"),
        "".join(in_python.generate("Hi", json_schema=SCHEMA)),
    ):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_list_of_choices_is_taken_literally(server):
    options = ["a.*(b", "x|y", "[é]\\d{2}\n", "^$"]
    for request in {"structured_outputs": {"choice": options}}, {"guided_choice": options}:
        assert {one["message"]["content"] for one in choices(server, n=64, temperature=50, **request)} == set(options)


@pytest.mark.parametrize("named", [False, True])
def test_a_required_call_from_a_template_that_knows_no_tools(server, named):
    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    choice = {"type": "function", "function": {"name": "sift"}} if named else "required"
    for one in choices(server, tools=tools, tool_choice=choice, parallel_tool_calls=False):
        (call,) = one["message"]["tool_calls"]
        assert (one["finish_reason"], call["function"]["name"] in ("sift", named or "grind")) == ("tool_calls", True)
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


def test_what_cannot_be_enforced_is_refused_by_name(server):
    for request, word in [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": SCHEMA, "grammar": GRAMMAR}, "only one"),
        ({"json_schema": SCHEMA, "response_format": {"type": "json_object"}}, "contradicts"),
        ({"tools": [{"function": FUNCTIONS[0]}], "tool_choice": {"type": "function", "name": "bake"}}, "bake"),
    ]:
        assert word in error_of(*server.request(CHAT, {"messages": MESSAGES} | request), 400)[0]
