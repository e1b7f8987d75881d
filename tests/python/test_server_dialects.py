"""The Responses, Anthropic and Ollama APIs through their official clients, on a model that recites one reply."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import openai
import pytest
from chat_folder import CALLING, write_reciter
from serving import CHAT, COMPLETIONS, PATIENCE, Server, error_of, message, response_on

SCRIPT = "<think> / Hm. / </think> / I will /  look. / "
SCRIPT += '<tool_call> / {"name": "weather", "arguments": {"zip": "8001"}} / </tool_call>'
SCHEMA = {"type": "object", "properties": {"zip": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "A forecast", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Rain?"}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"zip": "8001"}'}}
HISTORY = [
    SYSTEM,
    QUESTION,
    {"role": "assistant", "reasoning_content": "Hm.", "content": "I will look.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Dry."},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_reciter(folder := tmp_path_factory.mktemp("dialects"), SCRIPT)
    (folder / "chat_template.jinja").write_text(CALLING)
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    with Server(folder, "--alias", "m", "-c", 512, "--api-key", "a", "--api-key", "b") as running:
        yield running


@pytest.fixture(scope="module")
def history_tokens(server):
    """Of the conversation as a chat completion. With one token a byte, that shows what reached the model."""
    status, body = server.request(CHAT, {"messages": HISTORY, "tools": TOOLS, "max_tokens": 1}, "x-api-key: a\r\n")
    assert status == 200, body
    return json.loads(body)["usage"]["prompt_tokens"]


def strict(client):
    """Has it check every response and event against its own types."""
    client._strict_response_validation = True
    return client


def items_of(response):
    reasoning, said, call = response.output
    return reasoning.content[0].text, said.content[0].text, call.name, json.loads(call.arguments), response.status


def test_responses(server, history_tokens):
    client = strict(server.client("a"))
    request = {"model": "m", "instructions": "Be brief.", "tools": [{"type": "function", "strict": False, **FUNCTION}]}
    whole = client.responses.create(input="Rain?", **request)
    with client.responses.stream(input="Rain?", **request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert items_of(whole) == items_of(streamed) == ("Hm.", "I will look.", "weather", {"zip": "8001"}, "completed")
    assert [event.delta for event in events if event.type == "response.output_text.delta"] == ["I will", " look."]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (whole.usage.output_tokens, whole.usage.output_tokens_details.reasoning_tokens) == (9, 2)

    result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": "Dry."}
    stored = client.responses.create(input=[result], previous_response_id=whole.id, max_output_tokens=1, **request)
    resent = client.responses.create(input=[QUESTION, *whole.output, result], store=False, **request)
    assert stored.usage.input_tokens == resent.usage.input_tokens == history_tokens
    assert (stored.status, stored.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    for asker, id in (client, resent.id), (server.client("b"), whole.id):
        with pytest.raises(openai.BadRequestError, match="no response that is still stored"):
            asker.responses.create(model="m", input="And?", previous_response_id=id)
    with pytest.raises(openai.BadRequestError, match="256 bytes"):
        client.responses.create(model="m", input="Hi", tools=[{"type": "namespace", "name": "x" * 257, "tools": []}])
    with pytest.raises(openai.BadRequestError, match=r"tools\[0\].type"):
        client.responses.create(model="m", input="Hi", tools=[{"type": "file_search", "vector_store_ids": []}])


def blocks_of(reply):
    thinking, text, call = reply.content
    return thinking.thinking, text.text, call.name, call.input, reply.stop_reason, reply.usage.output_tokens


def test_anthropic(server, history_tokens):
    client = strict(anthropic.Anthropic(base_url=server.url, api_key="a", max_retries=0, timeout=PATIENCE))
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be brief.")]
    request = {"model": "m", "system": system, "thinking": {"type": "adaptive"}}
    request["tools"] = [{"name": "weather", "description": "A forecast", "input_schema": SCHEMA}]
    whole = client.messages.create(messages=[QUESTION], max_tokens=99, **request)
    with client.messages.stream(messages=[QUESTION], max_tokens=99, **request) as stream:
        assert list(stream.text_stream) == ["I will", " look."]
        streamed = stream.get_final_message()
    assert blocks_of(whole) == blocks_of(streamed) == ("Hm.", "I will look.", "weather", {"zip": "8001"}, "tool_use", 9)
    assert streamed.usage.cache_read_input_tokens > 0

    result = {"type": "tool_result", "tool_use_id": whole.content[2].id, "content": [{"type": "text", "text": "Dry."}]}
    messages = [QUESTION, {"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
    cut = client.messages.create(messages=messages, max_tokens=1, **request)
    assert cut.usage.input_tokens + cut.usage.cache_read_input_tokens == history_tokens
    assert client.messages.count_tokens(messages=messages, **request).input_tokens == history_tokens
    stopped = client.messages.create(messages=[QUESTION], max_tokens=99, stop_sequences=["look", "Hm"], **request)
    assert (cut.stop_reason, stopped.stop_reason, stopped.stop_sequence) == ("max_tokens", "stop_sequence", "look")

    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as raised:
        client.messages.create(model="m", messages=[{"role": "user", "content": "x" * 600}], max_tokens=1)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        client.with_options(api_key="c").messages.create(model="m", messages=[QUESTION], max_tokens=1)


def test_ollama(server, history_tokens):
    client = ollama.Client(server.url, headers={"Authorization": "Bearer a"})
    request = {"model": "m:latest", "tools": TOOLS, "keep_alive": "5m"}
    whole = client.chat(messages=[SYSTEM, QUESTION], options={"num_ctx": 4096, "mirostat": 0}, **request)
    parts = list(client.chat(messages=[SYSTEM, QUESTION], stream=True, **request))
    for messages in [whole.message], [part.message for part in parts]:
        calls = [(call.function.name, call.function.arguments) for one in messages for call in one.tool_calls or []]
        texts = ["".join(getattr(one, key) or "" for one in messages) for key in ("thinking", "content")]
        assert (texts, calls) == (["Hm.", "I will look."], [("weather", {"zip": "8001"})])
    assert (whole.done_reason, whole.eval_count, parts[-1].eval_count, parts[-2].done) == ("stop", 9, 9, False)

    messages = [SYSTEM, QUESTION, whole.message, {"role": "tool", "tool_name": "weather", "content": "Dry."}]
    cut = client.chat(messages=messages, options={"num_predict": 1}, **request)
    assert (cut.done_reason, cut.prompt_eval_count) == ("length", history_tokens)
    assert client.generate("m", "Rain?", options={"stop": [" look"]}).response == "I will"
    assert client.generate("m", "Rain?", raw=True, options={"num_predict": 2}).prompt_eval_count == 5
    assert client.chat("m", [{"role": "system", "content": ""}, QUESTION]).done
    assert client.generate("m").done_reason == "load"

    assert [model.model for model in client.list().models] == [model.model for model in client.ps().models] == ["m"]
    shown = client.show("m")
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (["completion", "tools", "thinking"], 512)
    with pytest.raises(ollama.ResponseError, match=r"`options\.mirostat`") as raised:
        client.chat("m", [QUESTION], options={"mirostat": 2})
    assert raised.value.status_code == 400


def test_an_unknown_route_has_the_error_of_its_dialect(server):
    with pytest.raises(ollama.ResponseError) as raised:
        ollama.Client(server.url, headers={"Authorization": "Bearer a"}).pull("m")
    assert (raised.value.status_code, raised.value.error) == (404, "there is no route /api/pull")
    status, body = server.request("/v1/messages/batches", {}, "x-api-key: a\r\n")
    assert (status, json.loads(body)["type"], json.loads(body)["error"]["type"]) == (404, "error", "not_found_error")
    assert "no route" in error_of(*server.request("/v1/files", {}, "x-api-key: a\r\n"), 404)[0]


def test_a_document_is_its_text_in_a_turn_and_in_a_result(server):
    def tokens(block):
        call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
        turns = [("user", [block]), ("assistant", [call]), ("user", [result])]
        return client.messages.count_tokens(model="m", messages=[{"role": r, "content": c} for r, c in turns])

    client = anthropic.Anthropic(base_url=server.url, api_key="a", max_retries=0, timeout=PATIENCE)
    expected = tokens({"type": "text", "text": "Title\nDry."})
    for source in {"type": "text", "data": "Dry."}, {"type": "content", "content": [{"type": "text", "text": "Dry."}]}:
        assert tokens({"type": "document", "title": "Title", "source": source}) == expected
    with pytest.raises(anthropic.BadRequestError, match="no PDF"):
        tokens({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ""}})


def test_a_whole_reply_has_the_blocks_of_its_stream_and_comes_back_as_one_turn(tmp_path):
    write_reciter(tmp_path, SCRIPT + " / Wait.")
    (tmp_path / "chat_template.jinja").write_text(CALLING)
    (tmp_path / "generation_config.json").write_text('{"do_sample": false}')
    with Server(tmp_path, "-c", 512) as server, server.client() as client:
        request = {"model": "m", "tools": [{"type": "function", **FUNCTION}]}
        whole = client.responses.create(input="Rain?", **request)
        streamed = list(client.responses.create(input="Rain?", stream=True, **request))[-1].response
        for response in whole, streamed:
            assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "message"]
        turn = HISTORY[2] | {"content": "I will look.\nWait."}
        chat = server.answer(CHAT, {"messages": [QUESTION, turn, HISTORY[3]], "tools": TOOLS, "max_tokens": 1})
        result = {"type": "function_call_output", "call_id": streamed.output[2].call_id, "output": "Dry."}
        references = [{"type": "item_reference", "id": item.id} for item in streamed.output]
        for rest in (
            {"input": [result], "previous_response_id": streamed.id},
            {"input": [QUESTION, *streamed.output, result]},
            {"input": [QUESTION, *references, result]},  # as Vercel's AI SDK sends it
        ):
            assert client.responses.create(**request, **rest).usage.input_tokens == chat["usage"]["prompt_tokens"]

        request = {"messages": [QUESTION], "tools": [{"name": "weather"}], "thinking": {"type": "adaptive"}}
        blocks = server.answer("/v1/messages", request)["content"]
        assert [block["type"] for block in blocks] == ["thinking", "text", "tool_use", "text"]


def test_streams_that_wait_get_signs_of_life_which_their_clients_pass_over(tmp_path):
    def from_chat():
        chunks = server.client().chat.completions.create(messages=[QUESTION], stream=True, **asked)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    def from_responses():
        with strict(server.client()).responses.stream(input="Rain?", **asked) as stream:
            assert [event.type for event in stream].count("response.created") == 1
            return stream.get_final_response().output_text

    def from_anthropic():
        client = strict(anthropic.Anthropic(base_url=server.url, api_key="a", max_retries=0, timeout=PATIENCE))
        with client.messages.stream(messages=[QUESTION], max_tokens=9, model="m") as stream:
            return stream.get_final_text()

    def from_ollama():
        return "".join(part.message.content for part in ollama.Client(server.url).chat("m", [QUESTION], stream=True))

    write_reciter(tmp_path, "Dry / .")
    (tmp_path / "generation_config.json").write_text('{"do_sample": false}')
    asked, endless = {"model": "m"}, {"prompt": "x", "max_tokens": -1, "ignore_eos": True}
    signs = {
        CHAT: ({"messages": [QUESTION]}, b": keep-alive"),
        "/v1/responses": ({"input": "Rain?"}, b"event: response.created"),
        "/v1/messages": ({"messages": [QUESTION], "max_tokens": 9}, b"event: ping"),
        "/api/chat": ({"messages": [QUESTION]}, b'"content":""},"done":false'),
    }
    with Server(tmp_path, "--parallel", 1, "-c", 1 << 17, "--idle-timeout", 2) as server, ThreadPoolExecutor(4) as pool:
        with server.connect(message(COMPLETIONS, endless)):
            server.await_metrics({"sequences_running": 1})
            texts = [pool.submit(ask) for ask in (from_chat, from_responses, from_anthropic, from_ollama)]
            server.await_metrics({"sequences_waiting": 4})
            later = [server.connect(message(path, body | {"stream": True})) for path, (body, _) in signs.items()]
            for connection, (_, sign) in zip(later, signs.values(), strict=True):
                with connection:
                    assert sign in response_on(connection).readline()
        assert [text.result() for text in texts] == ["Dry."] * 4
