"""A tokenizer, template or request that cannot be used is refused by name, in bounded time and memory."""

import json
import os

import pytest
import vocabularies as v

BPE = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]}
KEYS = {"model": "gpt2", "pre": "qwen2", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
HELLO = {"messages": [{"role": "user", "content": "hello"}]}


def split(pattern):
    return {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}}}


def normalizers(*steps):
    return {"normalizer": {"type": "Sequence", "normalizers": steps}}


def pre_tokenizers(*steps):
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}


def replace_a(content):
    return {"type": "Replace", "pattern": {"String": "a"}, "content": content}


def framing(items, ids):
    single, tokens = [{"SpecialToken": {"id": "s"}}] * items, {"s": {"ids": [0] * ids}}
    return {"post_processor": {"type": "TemplateProcessing", "single": single, "special_tokens": tokens}}


def tokenize_error(bitmill, model):
    return bitmill.error("tokenize", model, "--file", "/dev/stdin", stdin=b"a" * 100 + b"b!")


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ('model "WordLevel"', {"model": {"type": "WordLevel", "vocab": {}}}),
        ("has no unknown token", {"model": {"type": "Unigram", "vocab": []}}),
        ("a score for each token", {"model": {"type": "Unigram", "vocab": [["a", "b"]]}}),
        ("at most 256 bytes", {"model": {"type": "Unigram", "unk_id": 0, "vocab": [["a" * 257, 0]]}}),
        ('normalizer "Nmt"', {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Nmt"}]}}),
        ("is not base64", {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "?"}}),
        ("charsmap is damaged", {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "CAAAAAAAAAA="}}),
        ("charsmap is damaged", {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "BAAAAAAAAAA="}}),
        ('pre-tokenizer "UnicodeScripts"', {"pre_tokenizer": {"type": "UnicodeScripts"}}),
        ('post-processor "Other"', {"post_processor": {"type": "Other"}}),
        ('"dropout"', {"model": BPE | {"dropout": 0.1}}),
        ('"continuing_subword_prefix"', {"model": BPE | {"continuing_subword_prefix": "##"}}),
        ("is malformed", {"model": BPE | {"vocab": 3}}),
        ("is malformed", {"added_tokens": [{"content": "x"}]}),
        ("expected a token id", {"model": BPE | {"vocab": {"a": "0"}}}),
        ("expected ']'", {"model": BPE | {"merges": [["a", "b", "a"]]}}),
        ("lacks `vocab` or `merges`", {"model": BPE | {"merges": None}}),
        ("token id -1", {"model": BPE | {"vocab": {"a": -1}}}),
        ("token id 1099511627776", {"added_tokens": [{"id": 2**40, "content": "x"}]}),
        ("1e+300 is not a whole number", {"added_tokens": [{"id": 1e300, "content": "x"}]}),
        ("not a whole number", {"post_processor": {"type": "BertProcessing", "cls": ["c", 1e300], "sep": ["s", 0]}}),
        ("not a whole number", {"model": {"type": "WordPiece", "vocab": {}, "max_input_chars_per_word": -1e300}}),
        ("not in the vocabulary", {"model": BPE | {"merges": ["b a"]}}),
        ("not two tokens", {"model": BPE | {"merges": ["ab"]}}),
        ("no unknown token", {"model": {"type": "WordPiece", "vocab": {"a": 0}}}),
        ("token 9 does not exist", {"post_processor": {"type": "BertProcessing", "cls": ["c", 9], "sep": ["s", 0]}}),
        ("cannot use the tokenizer's pattern", split("(a")),
        ("intersects character classes", split("[a-z&&[^b]]")),
        ("a + after a count", split(r"\p{N}{1,3}+")),
        ("pattern fails on this text", split("(a|aa)+$")),
        ("over 64 times as long", normalizers(*[replace_a("aa")] * 60)),
        ("over 64 times as long", normalizers(replace_a("a" * 60), replace_a("a" * 10**6))),
        ("over 64 times as long", pre_tokenizers(*[{"type": "ByteLevel", "use_regex": False}] * 60)),
        ("256 normalizers", normalizers(*[{"type": "NFC"}] * 257)),
        ("256 pre-tokenizers", pre_tokenizers(*[{"type": "Digits"}] * 10**5)),
        ("4096 tokens around a text", framing(10**5, 10**5)),
    ],
)
def test_bad_tokenizer_json(bitmill, tmp_path, cause, changes):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": BPE} | changes))
    assert cause in tokenize_error(bitmill, tmp_path)


@pytest.mark.parametrize(
    ("cause", "old", "new"),
    [
        ("is an HTML page", b"{", b"<html>"),
        ("line 5", b'"a"', b'"\xff"'),
        ("line 5", b'"a"', b'"\t"'),
        ("line 6", b'"b"', b'"\\ud800"'),
        ("line 8", b"2", b"2,"),
        ("line 13", b"null", b"nil"),
    ],
)
def test_damaged_tokenizer_json(bitmill, tmp_path, cause, old, new):
    whole = json.dumps({"model": BPE, "normalizer": None}, indent=1).encode()
    (tmp_path / "tokenizer.json").write_bytes(whole.replace(old, new, 1))
    assert cause in tokenize_error(bitmill, tmp_path)


def test_tokenizer_json_cut_off_anywhere(bitmill, tmp_path):
    whole = json.dumps({"decoder": ["\\"], "model": BPE | {"merges": [["a", "b"]]}})
    for size in range(1, len(whole), 2):
        (tmp_path / "tokenizer.json").write_text(whole[:size])
        assert "tokenizer.json is not valid JSON" in tokenize_error(bitmill, tmp_path)


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ('pre-tokenizer "brand-new"', {"pre": "brand-new"}),
        ("tokenizer.ggml.pre is missing", {"pre": None}),
        ('tokenizer "rwkv"', {"model": "rwkv"}),
        ("holds no tokenizer", {"model": None}),
        ("tokens is missing", {"tokens": None}),
        ("tokens has the wrong type", {"tokens": [1, 2]}),
        ("merges is missing", {"merges": None}),
        ("token_type has 1 entries for 3 tokens", {"token_type": [1]}),
        ("scores has 0 entries for 3 tokens", {"model": "llama"}),
        ("has 1000000 bytes; the limit", {"model": "llama", "tokens": ["a" * 10**6], "scores": [0.0]}),
    ],
)
def test_bad_gguf_vocabulary(bitmill, tmp_path, cause, changes):
    keys = {name: value for name, value in (KEYS | changes).items() if value is not None}
    message = tokenize_error(bitmill, v.write_vocabulary(tmp_path / "v.gguf", keys))
    assert cause in message
    assert "v.gguf" in message


def test_an_end_token_that_no_integer_holds(bitmill, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": BPE}))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1.0, 1e300]}')
    assert "generation_config.json is malformed: 1e+300" in tokenize_error(bitmill, tmp_path)


def test_a_tokenizer_beyond_the_limits_of_json(bitmill, tmp_path):
    file = tmp_path / "tokenizer.json"
    file.write_text('{"model": {"type": "BPE", "vocab": {' + '"":0,' * 2**22 + '"a":1}}}')
    assert "limit of 4194304 JSON values" in tokenize_error(bitmill, tmp_path)
    file.write_text(json.dumps({"model": BPE}))
    os.truncate(file, 2**27 + 1)
    assert "limit of 134217728 bytes of JSON" in tokenize_error(bitmill, tmp_path)


def test_a_text_that_never_ends(bitmill, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": BPE}))
    assert "limit of 512 MiB" in bitmill.error("tokenize", tmp_path, "--file", "/dev/zero")


def test_a_folder_without_tokenizer_json(bitmill, tmp_path):
    (tmp_path / "vocab.txt").write_text("a\n")
    assert "no tokenizer.json" in tokenize_error(bitmill, tmp_path)


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_pipe_in_a_folder_is_not_waited_for(bitmill, tmp_path, name):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": BPE}))
    os.mkfifo(tmp_path / name)
    message = bitmill.error("template", tmp_path, "--request", "/dev/stdin", stdin=json.dumps(HELLO).encode())
    assert f"{name} is not a regular file" in message


@pytest.fixture
def template_error(bitmill, tmp_path):
    def run(source, request=HELLO):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
        body = request if isinstance(request, bytes) else json.dumps(request).encode()
        return bitmill.error("template", tmp_path, "--request", "/dev/stdin", stdin=body)

    return run


def repeated(statement):
    return "{% set n = namespace(x='x') %}{% for i in range(99999) %}" + statement + "{% endfor %}"


BAD_TEMPLATES = [
    ("has no chat template", None),
    ("line 2: no system role", "\n{{ raise_exception('no system role') }}"),
    ("line 3: 'absent' is undefined", "a\nb\n{{ absent.x }}"),
    ("tag 'include' is not supported", "{% include 'other' %}"),
    ("filter 'wordwrap' is not supported", "{{ 'x' | wordwrap }}"),
    ("test 'prime' is not supported", "{{ 7 is prime }}"),
    ("recursive loops", "{% for x in [] recursive %}{% endfor %}"),
    ("expected 'endif'", "{% if true %}"),
    ("tag is not closed", "{{ 1"),
    ("string is not closed", "{{ 'x }}"),
    ("limit of 1 MiB", "x" * (2**20 + 1)),
    ("nested more than 100", "{{ " + "(" * 10**5 + " }}"),
    ("nested more than 100", "{% if true %}" * 10**4),
    ("nested more than 100", "{{ " + "-" * 10**5 + "1 }}"),
    ("a chain of more than 500", "{{ 1" + " + 1" * 10**5 + " }}"),
    ("calls are nested", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"),
    ("value is nested", repeated("{% set n.x = [n.x] %}")),
    ("limit of 64 MiB", repeated("{% set n.x = n.x + n.x %}")),
    ("limit of 64 MiB", repeated("{% set n.x = [n.x, n.x] %}")),
    ("limit of 64 MiB", "{% set x = 'x' * 10000 %}" + repeated("{{ x }}")),
    ("limit of 64 MiB", "{{ 'x' * 10 ** 18 }}"),
    ("limit of 100000 items", "{{ range(10 ** 12) }}"),
    ("too large", "{{ 9 ** 9 ** 9 ** 9 }}"),
    ("steps", repeated("{% for j in range(99999) %}{% endfor %}")),
    ("steps", "{% set x = 'x' * 10 ** 7 %}" + repeated("{{ 'y' in x }}")),
    ("limit of 2 s", "{{ (['a'] * 99999) | join(attribute='0.' * 99999 ~ '0') }}"),
]


@pytest.mark.parametrize(("cause", "source"), BAD_TEMPLATES, ids=[cause for cause, _ in BAD_TEMPLATES])
def test_bad_template(template_error, cause, source):
    assert cause in template_error(source)


def calling(calls):
    return {"messages": [{"role": "assistant", "tool_calls": calls}]}


@pytest.mark.parametrize(
    ("cause", "body"),
    [
        ("must be a JSON object", b""),
        ("not valid JSON", b'{"messages": '),
        ("levels of JSON nesting", b'{"a":' * 200),
        ("too many keys", HELLO | {"chat_template_kwargs": dict.fromkeys(range(20_002), 0)}),
        ("`messages` must be a list", {"messages": "hello"}),
        ("one message or more", {"messages": []}),
        ("`messages[0].role` is missing", {"messages": [{"content": "hello"}]}),
        ("`tools` must be a list", HELLO | {"tools": {}}),
        ("`chat_template_kwargs` must be an object", HELLO | {"chat_template_kwargs": []}),
        ("tool_calls` must be a list", calling("f")),
        ("not UTF-8", json.dumps(HELLO).encode("utf-16")),
    ],
)
def test_bad_request(template_error, cause, body):
    assert cause in template_error("{{ messages }}", body)
