"""`bitmill embed` with BERT encoders, against transformers in float32."""

import json
import shutil

import gguf
import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from llama_cpp_tools import convert, needs_llama_cpp
from model_zoo import TOLERANCE, download, on_every_device
from tiny_gguf import add_tokenizer, finish_gguf, gguf_names, read_gguf
from tiny_mlx import decode_mlx
from tiny_models import VOCAB, config_of, randomize, read_weights, write_published, write_tokenizer, write_weights
from tokenizers import Tokenizer

CONFIG = {
    "model_type": "bert",
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 48,
    "layer_norm_eps": 1e-4,
}
LINES = ["a", "a line that is long enough for two pages", "é", "the end"]


def load(folder):
    return transformers.BertModel.from_pretrained(folder, dtype=torch.float32, add_pooling_layer=False)


@torch.no_grad()
def expected_vectors(folder, lines, pooling="mean", normalize=False):
    model, tokenizer = load(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    states = {line: model(torch.tensor([tokenizer.encode(line).ids])).last_hidden_state[0] for line in set(lines)}
    vectors = np.stack([states[line].mean(0) if pooling == "mean" else states[line][0] for line in lines])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if normalize else vectors


def largest_error(actual, expected):
    assert actual.shape == expected.shape
    return (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def write_modules(folder, pooling, *more):
    types = ["Transformer", "Pooling", *more]
    modules = [{"path": f"{i}_{name}", "type": f"sentence_transformers.models.{name}"} for i, name in enumerate(types)]
    modules = [module | {"name": str(i)} | ({} if i else {"path": ""}) for i, module in enumerate(modules)]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    model = transformers.BertModel(transformers.AutoConfig.for_model(**CONFIG), add_pooling_layer=False)
    randomize(model)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def text_file(tmp_path):
    def write(text):
        path = tmp_path / "mes données.txt"
        path.write_bytes(text.encode())
        return path

    return write


@pytest.fixture
def embed(bitmill, text_file):
    def run(model, lines, *options):
        output = bitmill("embed", model, "--file", text_file("".join(f"{line}\n" for line in lines)), *options)
        return np.array([json.loads(line) for line in output.splitlines()])

    return run


@on_every_device
def test_ragged_batch(embed, tiny, device):
    assert largest_error(embed(tiny, LINES, "--device", device), expected_vectors(tiny, LINES)) < TOLERANCE[device]


def test_more_rows_and_more_lines_than_a_step_takes(embed, tiny):
    lines = LINES * 15 + ["a", "b", "c"] * 90
    assert largest_error(embed(tiny, lines), expected_vectors(tiny, lines)) < TOLERANCE["cuda"]


@pytest.mark.parametrize(
    "pooling", [{"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, {"pooling_mode": "cls"}]
)
def test_cls_pooling_and_normalizing(embed, copy, pooling):
    write_modules(copy, pooling, "Normalize")
    expected = expected_vectors(copy, LINES, "cls", normalize=True)
    assert largest_error(embed(copy, LINES, "--device", "ref"), expected) < TOLERANCE["ref"]


def test_what_sentence_transformers_does_around_its_modules(bitmill, embed, copy, tmp_path):
    write_modules(copy, {"pooling_mode": "mean"})
    (copy / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    settings = {"prompts": {"query": "Q: ", "other": "x"}, "default_prompt_name": "query", "truncate_dim": 48}
    (copy / "config_sentence_transformers.json").write_text(json.dumps(settings))
    bitmill("quantize", copy, tmp_path / "model.gguf", "--format", "F32")
    expected = expected_vectors(copy, ["q: the école"])[:, :48]
    for model in (copy, tmp_path / "model.gguf"):
        assert largest_error(embed(model, ["The ÉCOLE"], "--device", "ref"), expected) < TOLERANCE["ref"]

    (copy / "1_Pooling/config.json").write_text('{"pooling_mode": "mean", "include_prompt": false}')
    assert "include_prompt" in bitmill("inspect", copy)
    (copy / "config_sentence_transformers.json").write_text(json.dumps(settings | {"default_prompt_name": "gone"}))
    assert "default_prompt_name" in bitmill("inspect", copy)


def test_names_of_the_original_checkpoints(embed, tiny, copy):
    def rename(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    write_weights(copy, CONFIG, {rename(name): array for name, array in read_weights(tiny).items()})
    assert np.array_equal(embed(copy, LINES), embed(tiny, LINES))


@pytest.mark.parametrize("device", ["ref", "cpu", "sim:apple"])
def test_mlx(embed, copy, tmp_path, device):
    """mlx-lm has no BERT. Other converters keep its names, and quantize each matrix that holds whole groups."""
    stored = mx.load(str(copy / "model.safetensors"))
    for name in [name for name, array in stored.items() if array.shape[1:] == (64,)]:
        parts = (name.replace(".weight", part) for part in (".weight", ".scales", ".biases"))
        stored |= dict(zip(parts, mx.quantize(stored[name], group_size=64, bits=4), strict=True))
    folder = shutil.copytree(copy, tmp_path / "mlx")
    mx.save_safetensors(str(folder / "model.safetensors"), stored)
    (folder / "config.json").write_text(
        json.dumps(CONFIG | {"quantization": {"group_size": 64, "bits": 4, "mode": "affine"}})
    )
    expected = expected_vectors(write_weights(copy, CONFIG, decode_mlx(folder, read_weights(copy))), LINES)
    assert largest_error(embed(folder, LINES, "--device", device), expected) < TOLERANCE[device.split(":")[0]]


@on_every_device
def test_gguf(embed, copy, tmp_path, device):
    weights, path = read_weights(copy), tmp_path / "model.gguf"
    names = gguf_names(gguf.MODEL_ARCH.BERT, CONFIG["num_hidden_layers"], weights)
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(CONFIG["num_hidden_layers"])
    writer.add_context_length(CONFIG["max_position_embeddings"])
    writer.add_embedding_length(CONFIG["hidden_size"])
    writer.add_feed_forward_length(CONFIG["intermediate_size"])
    writer.add_head_count(CONFIG["num_attention_heads"])
    writer.add_layer_norm_eps(CONFIG["layer_norm_eps"])
    writer.add_pooling_type(gguf.PoolingType.CLS)
    add_tokenizer(writer)
    finish_gguf(writer, {names[name]: array for name, array in weights.items()}, "Q8_0")
    stored = read_gguf(path)
    write_weights(copy, CONFIG, {name: stored[target] for name, target in names.items()})
    expected = expected_vectors(copy, LINES, "cls", normalize=True)
    assert largest_error(embed(path, LINES, "--device", device), expected) < TOLERANCE[device]


def test_byte_order_mark_and_crlf(bitmill, tiny, text_file):
    clean = bitmill("embed", tiny, "--file", text_file("one\ntwo\n"))
    assert clean.count("\n") == 2
    assert bitmill("embed", tiny, "--file", text_file("\ufeffone\r\ntwo")) == clean


def test_a_long_line_is_refused_not_cut(bitmill, tiny, text_file):
    assert "text 2 has 49 tokens" in bitmill.error("embed", tiny, "--file", text_file("a\n" + "b" * 49))
    late = bitmill.run("embed", tiny, "--file", text_file("a\n" * 99_999 + "b" * 49))
    assert (late.returncode, late.stdout) == (1, b"")
    assert b"text 100000 has 49 tokens" in late.stderr


def test_vectors_are_written_as_they_come(bitmill, tiny, copy, text_file):
    """So that they take no memory, and `| head` ends the work. Here only the last line has no finite vector."""
    weights = read_weights(copy)
    [token] = Tokenizer.from_file(str(copy / "tokenizer.json")).encode("z").ids
    weights["embeddings.word_embeddings.weight"][token] = np.nan
    write_weights(copy, CONFIG, weights)
    result = bitmill.run("embed", copy, "--device", "cpu", "-t", 1, "--file", text_file("a\n" * 20_000 + "z"))
    vectors = np.array([json.loads(line) for line in result.stdout.splitlines()])
    assert (result.returncode, len(vectors) > 10_000) == (1, True)
    assert largest_error(vectors, expected_vectors(tiny, ["a"] * len(vectors))) < TOLERANCE["cpu"]


@pytest.mark.parametrize(
    ("pooling", "module", "cause"),
    [({"pooling_mode_max_tokens": True}, "Normalize", "max_tokens"), ({"pooling_mode": "mean"}, "Dense", "Dense")],
)
def test_unsupported_modules(bitmill, copy, text_file, pooling, module, cause):
    write_modules(copy, pooling, module)
    assert cause in bitmill.error("embed", copy, "--file", text_file("a"))


@pytest.mark.parametrize("task", ["Sequence", "Token"])
def test_a_classifier_does_not_embed_nor_lose_its_head(bitmill, copy, tmp_path, text_file, task):
    config = transformers.AutoConfig.for_model(**CONFIG, id2label={0: "no", 1: "maybe", 2: "yes"})
    getattr(transformers, f"BertFor{task}Classification")(config).save_pretrained(copy)
    assert "classifier" in bitmill.error("embed", copy, "--file", text_file("a"))
    problem = json.loads(bitmill("inspect", copy, "--json"))["problem"]
    assert "classifier" in problem if task == "Token" else not problem
    file = tmp_path / "model.gguf"
    if task == "Token":
        assert "classifier" in bitmill.error("quantize", copy, file, "--format", "F32")
        return
    bitmill("quantize", copy, file, "--format", "F32")
    stored, weights, fields = read_gguf(file), read_weights(copy), gguf.GGUFReader(file).fields
    for ours, theirs in (("cls", "bert.pooler.dense"), ("cls.output", "classifier")):
        for part in (".weight", ".bias"):
            np.testing.assert_array_equal(stored[ours + part], weights[theirs + part])
    assert fields["bert.pooling_type"].contents() == gguf.PoolingType.RANK
    assert fields["bert.classifier.output_labels"].contents() == ["no", "maybe", "yes"]
    assert "classifier" in bitmill.error("embed", file, "--file", text_file("a"))


def test_the_wrong_kind_of_model(bitmill, tiny, tmp_path, text_file):
    for command in (("run", tiny, "-p", "hi"), ("logits", tiny, "--ids", 1, "-o", tmp_path / "x")):
        assert "can only embed" in bitmill.error(*command)
    assert b"can only embed" in bitmill.run("bench", tiny).stderr
    decoder = write_published(tmp_path / "llama", config_of("llama"))
    assert "only an encoder" in bitmill.error("embed", decoder, "--file", text_file("a"))


@pytest.mark.parametrize("kind", ["hf", pytest.param("gguf", marks=needs_llama_cpp)])
def test_published_model(embed, tmp_path, kind):
    folder = download("sentence-transformers/all-MiniLM-L6-v2", tmp_path)
    model = folder if kind == "hf" else convert(folder, tmp_path / "model.gguf")
    lines = ["The cat sits on the mat.", "", "Überraschung: naïve cafés cost $4.50", "A kitten rests on a rug. " * 9]
    assert largest_error(embed(model, lines), expected_vectors(folder, lines, normalize=True)) < TOLERANCE["cuda"]
