"""The official clients, with their default settings, against a trained model and a server with no options."""

import anthropic
import ollama
import pydantic
import pytest
from model_zoo import download
from serving import Server

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
FACT = [{"role": "user", "content": "Lyon is a city in France. Which country is Lyon in?"}]


class Place(pydantic.BaseModel):
    country: str = pydantic.Field(max_length=20)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = download("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("smol"))
    with Server(model) as running:
        yield running


def test_openai_responses(server):
    with server.client() as client:
        usual = {"model": "model", "temperature": 0}
        first = client.responses.create(input=QUESTION, max_output_tokens=16, **usual)
        assert "Paris" in first.output_text
        second = client.responses.create(
            input="Name that city again.", previous_response_id=first.id, max_output_tokens=16, **usual
        )
        assert "Paris" in second.output_text
        assert "France" in client.responses.parse(input=FACT, text_format=Place, **usual).output_parsed.country


def test_anthropic(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        usual = {"model": "model", "extra_body": {"temperature": 0}}
        with client.messages.stream(messages=QUESTION, max_tokens=12, **usual) as stream:
            assert "Paris" in "".join(stream.text_stream)
        tool = {"name": "look_up", "description": "Looks up a country", "input_schema": Place.model_json_schema()}
        reply = client.messages.create(messages=FACT, tools=[tool], tool_choice={"type": "any"}, max_tokens=60, **usual)
        assert (reply.stop_reason, reply.content[0].name) == ("tool_use", "look_up")
        assert "France" in Place(**reply.content[0].input).country


def test_ollama(server):
    client = ollama.Client(server.url)
    usual = {"model": client.list().models[0].model, "options": {"temperature": 0, "num_predict": 24}}
    assert "Paris" in "".join(part.message.content for part in client.chat(messages=QUESTION, stream=True, **usual))
    reply = client.chat(messages=FACT, format=Place.model_json_schema(), **usual)
    assert "France" in Place.model_validate_json(reply.message.content).country
