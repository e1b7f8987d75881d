"""Token ids equal those of `tokenizers` and `sentencepiece`, from tokenizer.json and from GGUF."""

import base64
import json
import os
import struct
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
import vocabularies as v
from llama_cpp_tools import needs_llama_cpp
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from vocabularies import assert_same_ids, gguf_keys, outside_files, tokenize, write_folder, write_vocabulary

MARK_SPACES = normalizers.Replace(" ", "▁")


@pytest.mark.parametrize("name", v.BYTE_LEVEL)
def test_byte_level_bpe(bitmill, tmp_path, name):
    tokenizer = v.byte_level(name)
    assert_same_ids(bitmill, write_folder(tmp_path, tokenizer), tokenizer)
    assert_same_ids(bitmill, write_vocabulary(tmp_path / "v.gguf", gguf_keys(tokenizer, "gpt2", pre=name)), tokenizer)


def test_tiktoken_ranks(bitmill, tmp_path):
    """The oracle has a merge for each way to cut a token in two, in the order of the ranks."""
    spelled = bytes_to_unicode()
    unspelled = {character: byte for byte, character in spelled.items()}
    ranks = {
        token: rank
        for rank, token in enumerate(t for t in sorted(v.trained_bpe(True)[0], key=len) if t not in v.SPECIAL)
    }
    merges = [(t[:i], t[i:]) for t in ranks for i in range(1, len(t)) if t[:i] in ranks and t[i:] in ranks]
    oracle = v.assemble(models.BPE(ranks, merges, ignore_merges=True), None, v.byte_level("kimi-k2").pre_tokenizer)
    lines = (b"%s %d\r\n" % (base64.b64encode(bytes(map(unspelled.get, t))), rank) for t, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {id: {"content": t.content, "special": t.special} for id, t in oracle.get_added_tokens_decoder().items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert_same_ids(bitmill, tmp_path, oracle)
    (tmp_path / "tiktoken.model").write_text("YQ== 1\n")
    assert "rank 0" in bitmill.error("tokenize", tmp_path, "--file", tmp_path / "tiktoken.model")


def test_the_texts_tell_the_pre_tokenizers_apart():
    ids = {tuple(v.byte_level(name).encode(v.TEXTS[0], add_special_tokens=False).ids) for name in v.BYTE_LEVEL}
    assert len(ids) == len(v.BYTE_LEVEL)


SPACE_MARKED = {
    "llama 2": {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES])},
    "mistral": {"pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="first", split=False)},
    "gemma": {"normalizer": MARK_SPACES, "pre_tokenizer": pre_tokenizers.Split(" ", "merged_with_previous")},
    "words": {"pre_tokenizer": pre_tokenizers.Metaspace(), "byte_fallback": False},
    "unfused": {
        "pre_tokenizer": pre_tokenizers.Metaspace(prepend_scheme="never"),
        "byte_fallback": False,
        "fuse_unk": False,
    },
}


@pytest.mark.parametrize("name", SPACE_MARKED)
def test_bpe_over_characters(bitmill, tmp_path, name):
    tokenizer = v.space_marked(**SPACE_MARKED[name])
    assert_same_ids(bitmill, write_folder(tmp_path, tokenizer), tokenizer)


def test_gemma4_gguf_adds_a_bos_whatever_it_says(bitmill, tmp_path):
    tokenizer = v.space_marked(**SPACE_MARKED["gemma"])
    keys = gguf_keys(tokenizer, "gemma4", add_bos_token=False)
    assert_same_ids(bitmill, write_vocabulary(tmp_path / "v.gguf", keys), tokenizer)


@pytest.mark.parametrize(("prefix", "squeeze"), [(True, False), (False, False), (True, True)])
def test_sentence_piece_gguf(bitmill, tmp_path, prefix, squeeze):
    model = v.sentence_piece(add_dummy_prefix=prefix, remove_extra_whitespaces=squeeze)
    ids = range(model.vocab_size())
    keys = {
        "model": "llama",
        "tokens": [model.id_to_piece(id) for id in ids],
        "scores": [model.get_score(id) for id in ids],
        "token_type": [2 if model.is_unknown(id) else 3 if model.is_control(id) else 1 for id in ids],
        "add_space_prefix": prefix,
        "remove_extra_whitespaces": squeeze,
    }
    path = write_vocabulary(tmp_path / "v.gguf", keys)
    for text in v.TEXTS:
        assert tokenize(bitmill, path, text, "--no-special") == model.encode(text), text[:60]
    assert tokenize(bitmill, path, "mill</s>") == model.encode("mill", add_bos=True, add_eos=True)


@pytest.mark.parametrize("lowercase", [True, False])
def test_word_piece(bitmill, tmp_path, lowercase):
    tokenizer = v.word_piece(lowercase)
    assert_same_ids(bitmill, write_folder(tmp_path, tokenizer), tokenizer)
    assert_same_ids(bitmill, write_vocabulary(tmp_path / "v.gguf", gguf_keys(tokenizer, "bert")), tokenizer)


BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
STEPS = [
    *(getattr(normalizers, name)() for name in ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Strip"]),
    normalizers.Strip(left=False),
    normalizers.Replace(Regex(r"\s{2,}|\d$"), "_"),
    normalizers.BertNormalizer(clean_text=False, handle_chinese_chars=False, strip_accents=True, lowercase=False),
    *(pre_tokenizers.Split(Regex(r"[aeiou\s]"), how, invert) for how in BEHAVIORS for invert in (False, True)),
    pre_tokenizers.Split(Regex(r"[\u4e00-\u9fa5]+|\w\W"), "isolated"),
    pre_tokenizers.Digits(),
    pre_tokenizers.Punctuation("contiguous"),
    pre_tokenizers.Whitespace(),
    pre_tokenizers.WhitespaceSplit(),
    pre_tokenizers.CharDelimiterSplit("e"),
    pre_tokenizers.ByteLevel(add_prefix_space=True),
]


@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_each_normalizer_and_pre_tokenizer(bitmill, tmp_path, step):
    tokenizer = v.space_marked(**{"normalizer" if isinstance(step, normalizers.Normalizer) else "pre_tokenizer": step})
    assert_same_ids(bitmill, write_folder(tmp_path, tokenizer), tokenizer, [*v.TEXTS[:3], "  x  "])


def test_added_tokens(bitmill, tmp_path):
    tokenizer = v.byte_level("gpt-2")
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_special_tokens([AddedToken("<L>", lstrip=True), AddedToken("<R>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("Grist", single_word=True), "<a>", "<a><b>", "<b><c>", "two words"])
    text = "x \t<L> y <R>\n z<R> <L><l> GRIST, grists _grist égrist Ⓐgrist \u200dgrist <A><b><c> <a><c> two words"
    assert_same_ids(bitmill, write_folder(tmp_path, tokenizer), tokenizer, [text])


def test_a_token_that_only_the_config_adds(bitmill, tmp_path):
    tokenizer = v.byte_level("qwen2")
    later = {str(tokenizer.get_vocab_size()): {"content": "<|later|>", "special": True}}
    write_folder(tmp_path, tokenizer, added_tokens_decoder=later)
    tokenizer.add_special_tokens(["<|later|>"])
    assert_same_ids(bitmill, tmp_path, tokenizer, ["a<|later|>b"])


def test_never_truncates_or_pads(bitmill, tmp_path):
    tokenizer = v.word_piece(lowercase=True)
    expected = [tokenizer.encode(text).ids for text in ("x", v.PROSE[0])]
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    assert [tokenize(bitmill, write_folder(tmp_path, tokenizer), text) for text in ("x", v.PROSE[0])] == expected


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_byte_order_marks_crlf_and_odd_paths(bitmill, tmp_path, newline):
    tokenizer = v.byte_level("llama-bpe")
    folder = write_folder(tmp_path / "mon modèle", tokenizer)
    text = "one\n\ntwo\n"
    (folder / "un été.txt").write_text(text)
    for path in folder.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline=newline)
    ids = json.loads(bitmill("tokenize", folder, "--file", folder / "un été.txt"))
    assert ids == tokenizer.encode(text.replace("\n", newline)).ids


@pytest.mark.parametrize("style", [{"separators": (",", ":")}, {"indent": "\t", "sort_keys": True}])
def test_tokenizer_json_as_another_writer_leaves_it(bitmill, tmp_path, style):
    """Escaped characters, surrogate pairs, merges as single strings, and keys in another order."""
    tokenizer = v.space_marked(**SPACE_MARKED["llama 2"])
    tokenizer.add_tokens(['"model": {"vocab": [\\'])
    tree = json.loads(tokenizer.to_str())
    tree["model"]["merges"] = [" ".join(merge) for merge in tree["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tree, **style))
    assert_same_ids(bitmill, tmp_path, tokenizer, v.TEXTS[:3])


@pytest.mark.parametrize(
    "data", [b"a\xffb", b"\xc0\x80", b"\xed\xa0\x80", b"\xf0\x9f\x8ce", b"\xf4\x90\x80\x80", b"\xe2\x82"]
)
def test_what_python_would_not_read_as_utf8_is_an_error(bitmill, tmp_path, data):
    folder = write_folder(tmp_path, v.byte_level("qwen2"))
    assert "not UTF-8" in bitmill.error("tokenize", folder, "--file", "/dev/stdin", stdin=data)


LONG_RUN_STYLES = {
    "qwen2": lambda: v.byte_level("qwen2"),
    "tekken": lambda: v.byte_level("tekken"),
    "llama 2": lambda: v.space_marked(**SPACE_MARKED["llama 2"]),
    "bert": lambda: v.word_piece(lowercase=True),
}


@pytest.mark.parametrize("style", LONG_RUN_STYLES)
def test_a_megabyte_of_one_character_takes_little_time(bitmill, tmp_path, style):
    """Quadratic time would overrun the cap a hundredfold. A shorter run shows that long words merge rightly."""
    tokenizer = LONG_RUN_STYLES[style]()
    write_folder(tmp_path, tokenizer)
    units = ["e", "E", " ", "\n", "1", " \n", "\u0307\u0323"]
    ids = tokenize(bitmill, tmp_path, ".".join(unit * (10**6 // len(unit.encode())) for unit in units), capped=True)
    assert len(ids) >= len(units) if style == "bert" else len(ids) > 10**6 // 12  # there, a long word is one unknown
    assert_same_ids(bitmill, tmp_path, tokenizer, [".".join(unit * 1001 for unit in units)])


def stored_cases(path):
    separator = "\n__ggml_vocab_test__\n"  # which may or may not follow the last case
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    return [(text, [int(id) for id in line.split()]) for text, line in zip(texts, lines, strict=True)]


@pytest.mark.parametrize("path", outside_files("vocab/*.gguf"))
def test_llama_cpp_vocabulary(bitmill, path):
    for text, ids in stored_cases(path):
        assert tokenize(bitmill, path, text, "--no-special") == ids, text


def without_nfc(path, copy):
    """A vocabulary file, with a key in front of its others that turns NFC off."""
    data, name = path.read_bytes(), b"tokenizer.ggml.normalizer.nfc"
    (count,) = struct.unpack_from("<Q", data, 16)
    copy.write_bytes(data[:16] + struct.pack(f"<QQ{len(name)}sI?", count + 1, len(name), name, 7, False) + data[24:])
    return copy


@needs_llama_cpp
def test_every_vocabulary_in_llama_cpps_source(bitmill, tmp_path):
    """Its Qwen3.5 file does not declare the NFC of that model's tokenizer.json, and its ids are those without it."""
    paths = [out.with_suffix("") for out in Path(os.environ["LLAMA_CPP_SOURCE"]).glob("models/*.gguf.out")]
    assert paths
    for path in paths:
        model = without_nfc(path, tmp_path / "v.gguf") if "qwen35" in path.name else path
        for text, ids in stored_cases(path):
            assert tokenize(bitmill, model, text, "--no-special") == ids, (path.name, text)


def llama_cpp_ids(path, text):
    options = ["--stdin", "--ids", "--no-bos", "--no-escape", "--no-parse-special", "--log-disable"]
    result = subprocess.run(
        ["llama-tokenize", "-m", path, *options], input=text.encode(), capture_output=True, check=True
    )
    return json.loads(result.stdout)


@needs_llama_cpp
@pytest.mark.parametrize("name", ["deepseek-llm", "deepseek-v3", "falcon", "bloom", "viking"])
def test_pre_tokenizers_that_only_llama_cpp_defines(bitmill, tmp_path, name):
    path = write_vocabulary(tmp_path / "v.gguf", gguf_keys(v.byte_level("gpt-2"), "gpt2", pre=name))
    for text in (*v.PROSE, v.jumble(0)):
        if name == "deepseek-llm":  # its ranges hold these spaces, which llama.cpp replaces before it matches
            text = text.translate(dict.fromkeys((0x2003, 0x2028, 0x3000)))
        assert tokenize(bitmill, path, text, "--no-special") == llama_cpp_ids(path, text), text[:60]


def test_a_gguf_file_may_say_whether_to_compose_accents(bitmill, tmp_path):
    tokenizer = v.byte_level("qwen35")
    composed = tokenizer.encode(v.PROSE[3]).ids
    tokenizer.normalizer = None
    keys = gguf_keys(tokenizer, "gpt2", pre="qwen35") | {"normalizer.nfc": False}
    actual = tokenize(bitmill, write_vocabulary(tmp_path / "v.gguf", keys), v.PROSE[3])
    assert actual == tokenizer.encode(v.PROSE[3]).ids != composed


@pytest.mark.parametrize(
    ("repo", "model", "keys"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2", {"pre": "smollm"}),
        ("openai-community/gpt2", "gpt2", {"pre": "gpt-2"}),
        ("sentence-transformers/all-MiniLM-L6-v2", "bert", {}),
    ],
)
def test_published_tokenizer(bitmill, tmp_path, repo, model, keys):
    try:
        path = huggingface_hub.try_to_load_from_cache(repo, "tokenizer.json")
        path = path or huggingface_hub.hf_hub_download(repo, "tokenizer.json")
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"cannot download {repo}: {type(error).__name__}")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    texts = ["<|im_start|>[SEP] <|endoftext|>".join(v.TEXTS)]
    assert_same_ids(bitmill, path, tokenizer, texts)
    assert_same_ids(
        bitmill, write_vocabulary(tmp_path / "v.gguf", gguf_keys(tokenizer, model, **keys)), tokenizer, texts
    )
