"""Several models on one server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from chat_folder import write_reciter
from serving import CHAT, Server, error_of


@pytest.fixture
def models(tmp_path):
    for name in "abc":
        (tmp_path / name).mkdir()
        write_reciter(tmp_path / name, f"I am {name}")
    return [tmp_path / name for name in "abc"]


def serve(models, *options):
    return Server(models[0], "--parallel", 4, *options, *models[1:])


def request_for(name):
    return {"model": name, "messages": [{"role": "user", "content": "Who?"}], "temperature": 0}


def ask(server, name):
    return server.answer(CHAT, request_for(name))["choices"][0]["message"]["content"]


def loaded(server):
    return "".join(model["name"] for model in json.loads(server.request("/api/ps")[1])["models"])


def test_models_load_on_demand_and_the_least_recently_used_makes_room(models):
    with serve(models, "--max-loaded", 2) as server:
        assert [model["id"] for model in json.loads(server.request("/v1/models")[1])["data"]] == ["a", "b", "c"]
        seen = [(ask(server, name), loaded(server)) for name in "abac"]
        assert seen == [("I am a", "a"), ("I am b", "ab"), ("I am a", "ab"), ("I am c", "ac")]
        assert ask(server, None) == "I am a"
        assert "a, b, c" in error_of(*server.request(CHAT, request_for("d")), 404)[0]
        assert server.await_idle()["generated_tokens_total"] == 10


def test_requests_survive_the_swapping_of_their_models(models):
    names = "abc" * 20
    with serve(models, "--max-loaded", 1) as server, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(lambda name: ask(server, name), names)) == [f"I am {name}" for name in names]


def test_a_model_that_has_gone_bad_fails_only_its_own_requests(bitmill, models):
    with serve(models, "--max-loaded", 1) as server:
        (models[1] / "model.safetensors").write_bytes(b"")
        assert "b could not be loaded" in error_of(*server.request(CHAT, request_for("b")), 500)[0]
        assert (loaded(server), ask(server, "c")) == ("a", "I am c")
    assert bitmill.run("serve", *models, "--port", 0, timeout=60).returncode == 1
    assert "two models have the name a" in bitmill.error("serve", models[0], models[0])
    assert "one model" in bitmill.error("serve", *models, "--alias", "x", code=2)
