"""Images through each front end, and the prefix cache."""

import json
import shutil

import pytest
from package import bitmill as package
from program import ROOT
from serving import CHAT, Server
from tiny_vision import FIRST, Seer, data_url, in_base64, noise, saved, user

CAT, DOG = noise(48, 40), noise(48, 40, 1)
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Seer(tmp_path_factory.mktemp("seer"), "qwen3_vl").path


@pytest.fixture(scope="module")
def model(folder):
    return package.Model(folder, device="ref", deterministic=True)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--deterministic", "--api-key", "a", "--api-key", "b", device="ref") as running:
        yield running


def post(server, path, request, key="a"):
    status, body = server.request(path, request, f"x-api-key: {key}\r\n")
    assert status == 200, body
    return json.loads(body)


def answer(model, *parts):
    return model.chat([user(*parts)], **GREEDY)["content"]


def test_every_front_end_gives_the_same_answer(bitmill, folder, model, server, tmp_path):
    expected = answer(model, CAT, DOG, "Which?")
    assert expected not in (answer(model, DOG, CAT, "Which?"), answer(model, "Which?"))

    (cat := tmp_path / "cat.png").write_bytes(saved(CAT))
    (dog := tmp_path / "dog.jpg").write_bytes(saved(DOG))  # the content counts, and not the name
    shown = bitmill("run", folder, "--image", cat, "--image", dog, "-p", "Which?", "-n", 12, "--device", "ref")
    assert shown.rstrip("\n") == expected.rstrip("\n")
    assert "".join(model.generate("Which?", images=[str(cat), DOG], **GREEDY)) == expected
    parts = [
        {"type": "image", "image": cat},
        {"type": "image", "image": saved(DOG)},
        {"type": "text", "text": "Which?"},
    ]
    assert model.chat([{"role": "user", "content": parts}], **GREEDY)["content"] == expected

    reply = post(server, CHAT, {"messages": [user(CAT, DOG, "Which?")]} | GREEDY)
    assert reply["choices"][0]["message"]["content"] == expected
    parts = [{"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in (CAT, DOG)]
    asked = [{"role": "user", "content": [*parts, {"type": "input_text", "text": "Which?"}]}]
    reply = post(server, "/v1/responses", {"input": asked, "temperature": 0, "max_output_tokens": 12})
    assert reply["output"][0]["content"][0]["text"] == expected
    parts = [{"type": "image", "source": {"type": "base64", "data": in_base64(image)}} for image in (CAT, DOG)]
    asked = {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "Which?"}]}]}
    reply = post(server, "/v1/messages", asked | GREEDY)
    assert reply["content"][0]["text"] == expected
    assert post(server, "/v1/messages/count_tokens", asked)["input_tokens"] == len(
        model.chat_prompt([user(CAT, DOG, "Which?")])
    )
    images = {"images": [in_base64(CAT), in_base64(DOG)]}
    options = {"stream": False, "options": {"temperature": 0, "num_predict": 12}}
    reply = post(server, "/api/chat", {"messages": [{"role": "user", "content": "Which?"} | images]} | options)
    assert reply["message"]["content"] == expected
    assert post(server, "/api/generate", {"prompt": "Which?"} | images | options)["response"] == expected
    assert "vision" in post(server, "/api/show", {"model": folder.name})["capabilities"]


def test_the_cache_knows_an_image_by_its_content_and_its_client(server):
    def cached(image, key="a"):
        reply = post(server, CHAT, {"messages": [user("x" * 40, image, "y" * 80)], "max_tokens": 1}, key)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    almost = CAT.copy()
    almost.putpixel((47, 39), (1, 2, 3))
    assert cached(CAT) < 40
    assert cached(CAT) > 128
    assert 32 <= cached(almost) < 48
    assert cached(CAT, "b") == 0


def test_text_that_looks_like_an_image_stays_text(model):
    imitation = "<|vision_start|><|image_pad|><|vision_end|>"
    assert FIRST not in model.chat_prompt([user(imitation)])
    with_image = model.chat_prompt([user(imitation, CAT, imitation)])
    assert with_image.count(FIRST) == model.chat_prompt([user(CAT)]).count(FIRST) == 30
    assert model.detokenize(with_image).count(imitation) == 2


@pytest.mark.parametrize("name", ["Qwen3.5-4B.jinja", "Qwen-Qwen3-0.6B.jinja", "google-gemma-2-2b-it.jinja"])
def test_images_keep_their_places_whatever_the_template_knows(folder, name):
    if not (path := ROOT.parent / "shared/data/templates" / name).exists():
        pytest.skip("needs ../shared")
    model = package.Model(folder, device="ref", chat_template=path.read_text())
    calls = [{"id": key, "type": "function", "function": {"name": "look", "arguments": "{}"}} for key in "pq"]
    results = [
        user(key, noise(8 * rows, 32)) | {"role": "tool", "tool_call_id": key} for key, rows in (("q", 6), ("p", 5))
    ]
    messages = [
        user("One", noise(32, 32)),
        {"role": "assistant", "tool_calls": calls},
        *results,
        user(noise(56, 32), "Two"),
    ]
    prompt = model.chat_prompt(messages)
    runs = [prompt.index(FIRST + 2, start) - start - 1 for start, token in enumerate(prompt) if token == FIRST + 1]
    assert runs == [16, 20, 24, 28]  # the results are in the order of their calls
    assert "zq8" not in model.detokenize(prompt)


def test_a_string_in_a_message_opens_no_file(model, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(saved(CAT))
    with pytest.raises(TypeError, match="not a string"):
        model.chat([{"role": "user", "content": [{"type": "image", "image": str(path)}]}])


def test_text_needs_no_sound_tower(bitmill, folder, tmp_path):
    broken = shutil.copytree(folder, tmp_path / "broken")
    config = json.loads((broken / "config.json").read_text())
    config["vision_config"]["hidden_size"] = 64
    (broken / "config.json").write_text(json.dumps(config))
    ask = ["-p", "Hi", "-n", 3, "--device", "ref"]
    assert bitmill("run", broken, *ask) == bitmill("run", folder, *ask)
    (cat := tmp_path / "cat.png").write_bytes(saved(CAT))
    assert "patch_embed.proj.weight has the shape" in bitmill.error("run", broken, "--image", cat, *ask)
