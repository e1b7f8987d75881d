"""What the Responses API keeps of a conversation, and for whom."""

import json

import pytest
from chat_folder import write_reciter
from serving import Server, error_of

RESPONSES = "/v1/responses"
QUESTION = {"role": "user", "content": "Who?"}
# The template leaves it out, so it takes room in the store and none in the context. Nine are over the store's limit.
BULK = [{"type": "reasoning", "summary": [{"text": "x" * (15 << 20)}]}, {"role": "assistant", "content": "A"}, QUESTION]


@pytest.fixture
def server(tmp_path):
    write_reciter(tmp_path, "I am /  a model.")
    with Server(tmp_path, "-c", 1024, "--api-key", "a", "--api-key", "b") as running:
        yield running


def send(server, key="a", **request):
    return server.request(RESPONSES, {"input": "And?", "temperature": 0} | request, f"x-api-key: {key}\r\n")


def ask(server, **request):
    status, body = send(server, **request)
    assert status == 200, body
    return json.loads(body)


def test_a_long_conversation_is_kept_once(server):
    bystander, last = ask(server), ask(server, input=BULK)
    lengths = []
    for _ in range(9):
        last = ask(server, previous_response_id=last["id"])
        lengths.append(last["usage"]["input_tokens"])
    turn = len("user: And?") + len("assistant: ") + 4
    assert lengths == list(range(lengths[0], lengths[0] + 9 * turn, turn))
    assert ask(server, previous_response_id=bystander["id"])["status"] == "completed"


def test_the_conversation_used_longest_ago_makes_room(server):
    idle, first = ask(server), ask(server)
    second = ask(server, previous_response_id=first["id"])
    lengths = set()
    for _ in range(9):
        ask(server, input=BULK)
        lengths.add(ask(server, previous_response_id=second["id"], store=False)["usage"]["input_tokens"])
    assert len(lengths) == 1
    assert "still stored" in error_of(*send(server, previous_response_id=idle["id"]), 400)[0]


def test_an_answer_that_the_client_began_is_stored_as_one_message(server):
    begun = ask(server, input=[QUESTION, {"role": "assistant", "content": "Well, "}], max_output_tokens=1)
    assert (begun["status"], begun["output"][0]["status"]) == ("incomplete", "incomplete")
    resent = ask(server, input=[QUESTION, {"role": "assistant", "content": "Well, I am"}, QUESTION])
    stored = ask(server, input=[QUESTION], previous_response_id=begun["id"])
    assert stored["usage"]["input_tokens"] == resent["usage"]["input_tokens"]


def test_a_reference_names_a_stored_item_of_the_same_key_once(server):
    kept, unkept = ask(server), ask(server, store=False)
    item = kept["output"][0]
    expected = ask(server, input=[QUESTION, item, QUESTION])["usage"]["input_tokens"]
    assert ask(server, input=[QUESTION, {"id": item["id"]}, QUESTION])["usage"]["input_tokens"] == expected
    for key, ids, cause in (
        ("b", [item["id"]], "still stored"),
        ("a", [unkept["output"][0]["id"]], "still stored"),
        ("a", [kept["id"]], "still stored"),
        ("a", [item["id"]] * 2, "second time"),
    ):
        references = [{"type": "item_reference", "id": id} for id in ids]
        assert cause in error_of(*send(server, key, input=[*references, QUESTION]), 400)[0]
    assert "still stored" in error_of(*send(server, previous_response_id=item["id"]), 400)[0]
