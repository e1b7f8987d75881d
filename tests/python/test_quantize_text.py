"""`quantize` carries a model's tokenizer, chat templates and sampling to GGUF, and from there to an MLX folder."""

import json

import gguf
import numpy as np
import pytest
from chat_folder import WIDTH, write_chat_folder
from safetensors.numpy import save_file
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from vocabularies import (
    BYTE_LEVEL,
    EOS,
    MARKUP,
    PROSE,
    TEXTS,
    TURN,
    assemble,
    assert_same_ids,
    byte_level,
    jumble,
    outside_files,
    space_marked,
    tokenize,
    trained_bpe,
    word_piece,
    write_folder,
)

SAMPLES = ["\n".join(PROSE), MARKUP, jumble(0)]


def write_model(folder, rows):
    folder.mkdir()
    weights = write_chat_folder(folder)
    del weights["lm_head.weight"]
    save_file(weights | {"model.embed_tokens.weight": np.ones((rows, WIDTH), np.float32)}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": rows}))
    return folder


def model_with(tmp_path, tokenizer, spare_rows=7, **config):
    return write_folder(write_model(tmp_path / "hf", tokenizer.get_vocab_size() + spare_rows), tokenizer, **config)


def quantized(bitmill, source, kind):
    bitmill("quantize", source, source.parent / kind, "--format", kind)
    return source.parent / kind


def assert_round_trip(bitmill, file, tokenizer):
    assert_same_ids(bitmill, file, tokenizer, SAMPLES)
    again = Tokenizer.from_file(str(quantized(bitmill, file, "mlx-4") / "tokenizer.json"))
    for text in TEXTS:
        assert again.encode(text).ids == tokenizer.encode(text).ids
    assert again.decode(again.encode(PROSE[1]).ids) == PROSE[1]


def stored_string(key, value):
    return key.encode() + (8).to_bytes(4, "little") + len(value).to_bytes(8, "little") + value.encode()


# Kimi has no tokenizer.json, and Laguna is written only from GGUF files.
@pytest.mark.parametrize("name", [name for name in BYTE_LEVEL if name not in ("kimi-k2", "laguna")])
def test_byte_level(bitmill, tmp_path, name):
    tokenizer = byte_level(name)
    file = quantized(bitmill, model_with(tmp_path, tokenizer), "F16")
    assert stored_string("tokenizer.ggml.pre", name) in file.read_bytes()
    assert_round_trip(bitmill, file, tokenizer)


def test_how_added_tokens_treat_the_text_around_them(bitmill, tmp_path):
    tokenizer = byte_level("qwen2")
    tokenizer.add_special_tokens([AddedToken("<L>", lstrip=True), AddedToken("<R>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("WORD", single_word=True, normalized=False)])
    text = "a  <L>  b  <R> \n c WORD xWORDy"
    file = quantized(bitmill, model_with(tmp_path, tokenizer), "F16")
    for model in (file, quantized(bitmill, file, "mlx-4")):
        assert tokenize(bitmill, model, text) == tokenizer.encode(text).ids


def test_a_normalizer_that_the_name_does_not_imply(bitmill, tmp_path):
    tokenizer = byte_level("qwen2")
    tokenizer.normalizer = None
    assert_round_trip(bitmill, quantized(bitmill, model_with(tmp_path, tokenizer), "F16"), tokenizer)


@pytest.mark.parametrize("prefix", [[], [normalizers.Prepend("▁")]], ids=["gemma", "llama"])
def test_sentence_piece(bitmill, tmp_path, prefix):
    tokenizer = space_marked(normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")]))
    file = quantized(bitmill, model_with(tmp_path, tokenizer), "F16")
    assert stored_string("tokenizer.ggml.model", "llama") in file.read_bytes()
    assert_round_trip(bitmill, file, tokenizer)


def test_merges_that_no_scores_give(bitmill, tmp_path):
    """By scores, "ab" and "c" would join, since "abc" is a token."""
    tokenizer = space_marked(normalizers.Replace(" ", "▁"))
    vocab = json.loads(tokenizer.to_str())["model"]["vocab"]
    vocab |= {text: len(vocab) + 2 + i for i, text in enumerate(["ᚠ", "ᚢ", "ᚦ", "ᚠᚢ", "ᚢᚦ", "ᚠᚢᚦ"])}
    vocab |= {text: tokenizer.token_to_id(text) for text in ("<think>", "</think>")}
    merges = [*trained_bpe(False)[1], ("ᚠ", "ᚢ"), ("ᚢ", "ᚦ"), ("ᚠ", "ᚢᚦ")]
    tokenizer.model = models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True)
    file = quantized(bitmill, model_with(tmp_path, tokenizer), "F16")
    assert stored_string("tokenizer.ggml.model", "gemma4") in file.read_bytes()
    assert_round_trip(bitmill, file, tokenizer)


@pytest.mark.parametrize("lowercase", [True, False])
def test_word_piece(bitmill, tmp_path, lowercase):
    tokenizer = word_piece(lowercase)
    texts = [text.replace("▁", "") for text in SAMPLES]
    assert_same_ids(bitmill, quantized(bitmill, model_with(tmp_path, tokenizer), "F16"), tokenizer, texts)


@pytest.mark.parametrize("vocabulary", outside_files("vocab/ggml-vocab-llama-spm.gguf"))
def test_published_scores_become_merges_and_scores_again(bitmill, tmp_path, vocabulary):
    folder = write_model(tmp_path / "hf", 32000)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    bare = gguf.GGUFReader(quantized(bitmill, folder, "F32"))
    writer = gguf.GGUFWriter(tmp_path / "joined.gguf", "llama")
    for reader, prefix in ((bare, "llama."), (gguf.GGUFReader(vocabulary), "tokenizer.")):
        for name, field in reader.fields.items():
            if name.startswith(prefix):
                writer.add_key_value(name, field.contents(), *field.types)
    for tensor in bare.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    for path in quantized(bitmill, tmp_path / "joined.gguf", "mlx-4").glob("tokenizer*"):
        path.rename(folder / path.name)
    text = vocabulary.with_suffix(".gguf.inp").read_text() + "".join(f"x{' ' * n}" for n in range(40)) + jumble(0)
    expected = tokenize(bitmill, vocabulary, text)
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids == expected
    assert tokenize(bitmill, quantized(bitmill, folder, "F16"), text) == expected


BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)


@pytest.mark.parametrize(
    ("normalizer", "steps", "whole_words", "cause"),
    [
        (None, [pre_tokenizers.Split(Regex(r"\p{L}+|\p{N}{1,2}"), "isolated"), BYTES], False, "p{N}{1,2}"),
        (None, [pre_tokenizers.Digits(individual_digits=False), WORDS], False, "Digits"),
        (None, [pre_tokenizers.ByteLevel(add_prefix_space=True)], False, "add_prefix_space"),
        (None, [WORDS], True, "ignore_merges on"),
        (normalizers.Lowercase(), [WORDS], False, "Lowercase"),
        (None, [pre_tokenizers.Whitespace()], False, "Whitespace"),
    ],
)
def test_steps_without_a_name_are_refused(bitmill, tmp_path, normalizer, steps, whole_words, cause):
    model = models.BPE(*trained_bpe(True), ignore_merges=whole_words)
    folder = model_with(tmp_path, assemble(model, normalizer, pre_tokenizers.Sequence(steps)))
    assert cause in bitmill.error("quantize", folder, tmp_path / "out", "--format", "Q8_0")


def test_tokens_without_a_row(bitmill, tmp_path):
    folder = model_with(tmp_path, byte_level("gpt-2"), spare_rows=-2)
    result = bitmill.run("quantize", folder, tmp_path / "out", "--format", "Q8_0")
    assert result.returncode == 0
    assert b"note: left out the added tokens" in result.stderr
    (tmp_path / "short").mkdir()
    folder = model_with(tmp_path / "short", byte_level("gpt-2"), spare_rows=-3)
    assert "its embedding only" in bitmill.error("quantize", folder, tmp_path / "out", "--format", "Q8_0")


@pytest.mark.parametrize("kind", ["Q8_0", "mlx-4"])
def test_no_tokenizer(bitmill, tmp_path, kind):
    folder = write_model(tmp_path / "hf", 32)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    result = bitmill.run("quantize", folder, tmp_path / "out", "--format", kind)
    assert result.returncode == 0
    assert b"note: the model has no tokenizer" in result.stderr


def test_templates_end_tokens_and_sampling(bitmill, tmp_path):
    tokenizer = byte_level("llama-bpe")
    templates = {"default": "{{ bos_token }}plain", "tool_use": "tools{{ eos_token }}"}
    templates = {name: source + "{{ messages[0].content }}" for name, source in templates.items()}
    folder = model_with(tmp_path, tokenizer, chat_template=[{"name": n, "template": t} for n, t in templates.items()])
    ends = [tokenizer.token_to_id(text) for text in (EOS, TURN)]
    generation = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "eos_token_id": ends}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    file = quantized(bitmill, folder, "F16")

    fields = gguf.GGUFReader(file).fields
    assert len(fields["tokenizer.ggml.tokens"].data) == tokenizer.get_vocab_size() + 7
    assert [fields[f"tokenizer.ggml.{role}_token_id"].contents() for role in ("eos", "eot")] == ends
    sampling = {name.split(".")[-1]: field.contents() for name, field in fields.items() if ".sampling." in name}
    assert sampling == pytest.approx({"temp": 0.6, "top_k": 20, "top_p": 0.95})
    mlx = quantized(bitmill, file, "mlx-4")
    assert json.loads((mlx / "generation_config.json").read_text()) == generation

    request = {"messages": [{"role": "user", "content": "hi"}]}
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]}
    for model in (file, mlx):
        for body, expected in ((request, "<s>plainhi"), (request | tools, "tools</s>hi")):
            assert bitmill("template", model, "--request", "/dev/stdin", stdin=json.dumps(body).encode()) == expected
