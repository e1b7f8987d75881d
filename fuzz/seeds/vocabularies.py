"""Tokenizers of a few tokens with each kind of step, as tokenizer.json and as GGUF."""

import base64
import itertools
import struct
from collections.abc import Iterator, Mapping

from .common import bundle, literals
from .files import gguf_file

TEXT = "<s> a'S ab  abab\t12é\u0301 ﬁ小[CLS]\r\n<|im_end|>!".encode() + b"ab" * 26 + b"\xff"
TOKENS = ["[UNK]", "<s>", "</s>", "a", "b", "ab", "abab", "ba", "▁", "▁a", "Ġ", "Ġa", "##b", "<0x21>", "<|im_end|>"]
MERGES = ["b a", "a b", "ab ab", "▁ a", "Ġ a"]
REGEX = r"(?i:'s)|\p{L}+|\u0041{1,3}| ?[^\s\w]+|\s+(?!\S)|\W$"
# A trie of 256 nodes in which "b" has a value, the offset of "a".
CHARSMAP = (
    struct.pack("<257I", 1024, *({98: 98 | 1 << 8 | 1 << 10, 99: 1 << 31}.get(i, 0) for i in range(256))) + b"a\0"
)
NORMALIZERS: list[Mapping[str, object]] = [
    *({"type": name} for name in ("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents")),
    {"type": "Strip", "strip_left": True, "strip_right": True},
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    {"type": "Replace", "pattern": {"Regex": r"\s*"}, "content": "aa"},
    {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(CHARSMAP).decode()},
    {"type": "BertNormalizer", "lowercase": True, "strip_accents": None},
]
PRE_TOKENIZERS: list[Mapping[str, object]] = [
    *({"type": name} for name in ("Whitespace", "WhitespaceSplit", "BertPreTokenizer")),
    {"type": "ByteLevel", "add_prefix_space": True, "use_regex": False},
    {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True},
    {"type": "Split", "pattern": {"Regex": REGEX}, "behavior": "Isolated", "invert": False},
    {"type": "Digits", "individual_digits": True},
    {"type": "Punctuation", "behavior": "Contiguous"},
    {"type": "CharDelimiterSplit", "delimiter": "b"},
]
PROCESSORS: list[object] = [
    None,
    {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]},
    {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {}}, {"SpecialToken": {"id": "s"}}],
        "pair": [{"Sequence": {}}, {"SpecialToken": {"id": "s"}}, {"Sequence": {"type_id": 1}}],
        "special_tokens": {"s": {"ids": [1]}},
    },
]
SIDE_FILES: list[dict[str, object]] = [
    {},
    {"tokenizer_config.json": {"eos_token": {"content": "</s>"}, "added_tokens_decoder": {"20": {"content": "12"}}}},
    {"config.json": {"eos_token_id": 1, "bos_token_id": 1}, "generation_config.json": {"eos_token_id": [1, 2]}},
    {"tokenizer_config.json": {"bos_token": "<s>", "chat_template": [{"name": "default", "template": "x"}]}},
    {"special_tokens_map.json": {"bos_token": None}, "chat_template.json": {"chat_template": "x"}},
]


def seeds() -> Iterator[bytes]:
    vocab = {token: i for i, token in enumerate(TOKENS)}
    bpe = {"type": "BPE", "vocab": vocab, "unk_token": "[UNK]", "byte_fallback": True, "fuse_unk": True}
    models = [
        bpe | {"merges": MERGES},
        bpe | {"merges": [merge.split() for merge in MERGES], "ignore_merges": True},
        {"vocab": vocab, "unk_token": "[UNK]", "max_input_chars_per_word": 100},
        {"type": "Unigram", "unk_id": 0, "byte_fallback": True, "vocab": [[token, -1.5] for token in TOKENS]},
        bpe | {"merges": MERGES, "unk_token": None, "dropout": 0},
    ]
    added = [
        {"id": 1, "content": "<s>", "special": True, "rstrip": True},
        {"id": 16, "content": "é", "normalized": True, "lstrip": True, "single_word": False},
    ]
    for i in range(24):
        file = {
            "added_tokens": added,
            "normalizer": {"type": "Sequence", "normalizers": [NORMALIZERS[i % len(NORMALIZERS)]]},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [PRE_TOKENIZERS[i % len(PRE_TOKENIZERS)]]},
            "post_processor": PROCESSORS[i % len(PROCESSORS)],
            "model": models[i % len(models)],
        }
        yield bundle({"tokenizer.json": file, **SIDE_FILES[i % len(SIDE_FILES)], "text.txt": TEXT})

    common = {"tokens": TOKENS, "token_type": [2, 3, 4, *[1] * 9, 5, 6, 4], "bos_token_id": 1, "eos_token_id": 2}
    kinds: list[Mapping[str, object]] = [
        *({"model": "gpt2", "pre": name, "merges": MERGES} for name in ("gpt-2", "llama3", "qwen2")),
        {"model": "llama", "scores": [-float(i) for i in range(len(TOKENS))], "remove_extra_whitespaces": True},
        {"model": "gemma4", "merges": MERGES},
        {"model": "bert"},
        {"model": "t5", "scores": [-float(i) for i in range(len(TOKENS))], "precompiled_charsmap": list(CHARSMAP)},
    ]
    for kind, flags in itertools.product(kinds, ({}, {"add_space_prefix": True, "add_eos_token": True})):
        keys = {f"tokenizer.ggml.{name}": value for name, value in {**common, **kind, **flags}.items()}
        yield bundle({"open.gguf": gguf_file(keys | {"tokenizer.chat_template": "x"}), "text.txt": TEXT})


def words() -> list[str]:
    patterns = [".", "", "a*", "(a|ab)+$", "(?=a)", r"a\K", "(?<=a)", r"\b", r"(a)\1", r"\X", "(*ACCEPT)", "(?R)?a"]
    roles = [f"{role}_token_id" for role in ("unknown", "cls", "seperator", "eot")]
    found = literals("text/tokenizer/from_*.cpp", "text/settings.cpp")
    return [word for word in [*found, *TOKENS, *MERGES, *patterns, *roles] if word]
