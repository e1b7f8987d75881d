"""What `run` takes from a checkpoint's files when no option says otherwise, however those files were saved."""

import json
import shutil

import gguf
import pytest
from tiny_gguf import add_settings, add_tokenizer, finish_gguf, gguf_tensors
from tiny_models import TEMPLATE, config_of, read_weights, write_published

ANSWER = ("-n", 40, "--ignore-eos", "--seed", 5, "--device", "ref")
SETTINGS = {"temperature": 3.0, "top_k": 40, "top_p": 0.75, "min_p": 0.5}
FLAGS = {"temperature": "--temp", "top_k": "--top-k", "top_p": "--top-p", "min_p": "--min-p"}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_published(tmp_path_factory.mktemp("plain"), config_of("llama"))


def recommending(plain, folder, kind, settings):
    if kind == "hf":
        shutil.copytree(plain, folder / "model")
        (folder / "model/generation_config.json").write_text(json.dumps(settings | {"do_sample": True}, indent=1))
        return folder / "model"
    config, writer = config_of("llama"), gguf.GGUFWriter(folder / "model.gguf", "llama")
    add_settings(writer, config)
    add_tokenizer(writer)
    for name, value in settings.items():
        getattr(writer, f"add_sampling_{name.removesuffix('erature')}")(value)
    finish_gguf(writer, gguf_tensors(config, read_weights(plain)), "F32")
    return folder / "model.gguf"


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_sampling_is_the_publishers(bitmill, plain, tmp_path, kind, name):
    model = recommending(plain, tmp_path, kind, {name: SETTINGS[name]})

    def answer(settings):
        flags = [word for key, value in settings.items() for word in (FLAGS[key], value)]
        return bitmill("run", model, "-p", "hello", *ANSWER, *flags)

    assert answer({}) == answer(NEUTRAL | {name: SETTINGS[name]}) != answer(NEUTRAL)


@pytest.mark.parametrize(
    ("kind", "name", "value"), [("hf", "num_beams", 4), ("hf", "typical_p", 0.9), ("gguf", "mirostat", 2)]
)
def test_a_sampler_that_is_missing_is_refused_unless_the_caller_replaces_it(
    bitmill, plain, tmp_path, kind, name, value
):
    model = recommending(plain, tmp_path, kind, {name: value})
    refused = bitmill.run("run", model, "-p", "hello", *ANSWER)
    assert (refused.returncode, refused.stdout) == (1, b"")
    assert f"`{name}`, which is not implemented; give a temperature".encode() in refused.stderr
    replaced, expected = (bitmill("run", path, "-p", "hello", *ANSWER, "--temp", 1) for path in (model, plain))
    assert replaced == expected


def test_a_missing_rule_is_always_refused_and_a_missing_sampler_only_where_it_matters(bitmill, plain, tmp_path):
    model = recommending(plain, tmp_path, "hf", {"forced_bos_token_id": 7})
    refused = bitmill.run("run", model, "-p", "hello", *ANSWER, "--temp", 1)
    assert (refused.returncode, refused.stdout) == (1, b"")
    assert b"`forced_bos_token_id`, which is not implemented; remove" in refused.stderr
    (model / "generation_config.json").write_text('{"do_sample": false, "typical_p": 0.9}')
    assert bitmill("run", model, "-p", "hello", *ANSWER) == bitmill("run", plain, "-p", "hello", *ANSWER, "--temp", 0)


def test_the_context_is_cut_to_what_memory_allows_with_a_note(bitmill, plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config_of("llama", max_position_embeddings=2**30)))
    cut, whole = (bitmill.run("run", model, "-p", "hello", *ANSWER) for model in (folder, plain))
    assert (cut.returncode, cut.stdout) == (0, whole.stdout)
    assert b"note: " in cut.stderr
    assert b"context" in cut.stderr
    assert b"note: " not in whole.stderr


def test_byte_order_marks_crlf_and_odd_paths_change_no_answer(bitmill, plain, tmp_path):
    clean = recommending(plain, tmp_path, "hf", {"top_k": 3})
    (clean / "chat_template.jinja").write_text("{% if messages %}\nRules:\n{% endif %}\n" + TEMPLATE)
    odd = shutil.copytree(clean, tmp_path / "mon modèle 模型")
    for path in (*odd.glob("*.json"), odd / "chat_template.jinja"):
        path.write_text(path.read_text() + "\n" * (path.suffix == ".json"), encoding="utf-8-sig", newline="\r\n")
    expected = bitmill("run", clean, *ANSWER, stdin=b"one\n\ntwo\n")
    assert bitmill("run", odd, *ANSWER, stdin=b"\xef\xbb\xbfone\r\n\r\ntwo\r\n") == expected
    assert bitmill("run", odd, *ANSWER, "-p", "one\r\n\r\ntwo\r\n") != expected  # an argument is taken as it is
