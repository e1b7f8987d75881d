"""Small tokenizers of every style, trained by `tokenizers` and `sentencepiece`, and texts that strain them."""

import functools
import io
import json
import random

import gguf
import pytest
import sentencepiece
from program import ROOT
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

PROSE = [
    "The miller's daughters weren't home; they'd gone, and I'M SURE she'll say we've LOST 1234567 sacks (3.14%)!",
    "def grindWheat(HTTPServer, n_2=0x1F):\n\tif n_2 >= 100:\n        return '/a/b'  # done?\r\n\r\n}\n/\n",
    "Café naïve Ångström İstanbul STRAẞE ΟΔΥΣΣΕΥΣ мельница",
    "Cafe\u0301 nai\u0308ve A\u030a q\u0323\u0307 q\u0307\u0323 \u1112\u1161\u11ab \u212b ﬁn ①Ⓐ🅰 ｆｕｌｌ ½ ٣٤٥٦",
    "水車小屋で小麦を挽く。방앗간, चक्की में गेहूँ, โรงสีข้าว, طاحونة «قمح»",
    "🌾👩‍🌾🇫🇷 a\u00a0b\u2003c\u3000d\u200be\u2028f\x85g\u180eh\x1ci \x00\x7f\ufffd\ue000 ▁marked ##tail",
]
EDGES = ["", " ", "\n", "x", " x", "x ", "  two  spaces  ", "\n\n x\t\n", "a" * 101, "unseen ᚠᚢᚦ𓀀 runes"]
BOS, EOS, UNKNOWN, TURN = "<s>", "</s>", "<unk>", "<|turn|>"
SPECIAL = [UNKNOWN, BOS, EOS, TURN]
MARKUP = f"{TURN}user\n hello{EOS} {BOS}{BOS}x <think>a</think> <|turn| <s"


def jumble(seed, pieces=1500):
    """Scraps of the prose and runs of one character, side by side in ways that no sentence has."""
    rng = random.Random(seed)
    source = " ".join(PROSE)
    starts = (rng.randrange(len(source)) for _ in range(pieces))
    return "".join(
        source[at] * rng.randint(1, 70) if at % 9 == 0 else source[at : at + rng.randint(1, 8)] for at in starts
    )


TEXTS = ["\n".join(PROSE), MARKUP, jumble(0), *EDGES]
CORPUS = [*PROSE, jumble(1)]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "llama-bpe": [CONTRACTIONS, LEAD + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", SPACES],
    "qwen2": [CONTRACTIONS, LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", SPACES],
    "qwen35": [CONTRACTIONS, LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", SPACES],
    "tekken": [f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACES],
    "gpt-4o": [
        f"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?",
        f"{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        SPACES,
    ],
    "kimi-k2": [
        r"[\p{Han}]+",
        f"{LEAD}(?:(?!\\p{{Han}}){UPPER})*(?:(?!\\p{{Han}}){LOWER})+{CONTRACTIONS}?",
        f"{LEAD}(?:(?!\\p{{Han}}){UPPER})+(?:(?!\\p{{Han}}){LOWER})*{CONTRACTIONS}?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        SPACES,
    ],
}
PATTERNS["laguna"] = PATTERNS["qwen2"]
BYTE_LEVEL = ["gpt-2", "smollm", *PATTERNS]  # as tokenizer.ggml.pre names them


def with_bos(tokenizer):
    bos = (BOS, tokenizer.token_to_id(BOS))
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[bos])
    return tokenizer


@functools.cache
def trained_bpe(byte_level):
    """Trained with no cuts into words, so that merges cross every boundary, and a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "max_token_length": 12, "show_progress": False}
    lines = CORPUS if byte_level else [line.replace(" ", "▁") for line in CORPUS]
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=2500, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def assemble(model, normalizer=None, pre_tokenizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    return tokenizer


def byte_level(name):
    adds_bos = name in ("llama-bpe", "tekken")
    steps = [pre_tokenizers.Digits(individual_digits=True)] if name == "smollm" else []
    if name == "laguna":
        steps.append(pre_tokenizers.Split(Regex(r"(?:\r?\n)+(?!\r?\n)"), "merged_with_next"))
    if name in PATTERNS:
        steps.append(pre_tokenizers.Split(Regex("|".join(PATTERNS[name])), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in PATTERNS))
    model = models.BPE(*trained_bpe(True), ignore_merges=adds_bos or name == "kimi-k2")
    tokenizer = assemble(model, normalizers.NFC() if "qwen" in name else None, pre_tokenizers.Sequence(steps))
    return with_bos(tokenizer) if adds_bos else tokenizer


def space_marked(normalizer=None, pre_tokenizer=None, byte_fallback=True, fuse_unk=True):
    """BPE over characters, as Llama 2, Mistral and Gemma have it."""
    vocab, merges = trained_bpe(False)
    vocab = vocab | {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    model = models.BPE(vocab, merges, unk_token=UNKNOWN, byte_fallback=byte_fallback, fuse_unk=fuse_unk)
    return with_bos(assemble(model, normalizer, pre_tokenizer))


def word_piece(lowercase):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    options = {"vocab_size": 900, "special_tokens": ["[UNK]", "[CLS]", "[SEP]", *SPECIAL], "show_progress": False}
    lines = [line.replace("▁", "") for line in CORPUS]  # GGUF cannot tell the piece "##▁m" from the piece "m"
    tokenizer.train_from_iterator(lines, trainers.WordPieceTrainer(**options))
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return tokenizer


def sentence_piece(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(line.replace("\0", "") for text in CORPUS for line in text.split("\n")),
        model_writer=model,
        model_type="bpe",
        vocab_size=1000,
        byte_fallback=True,
        normalization_rule_name="identity",
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def write_folder(folder, tokenizer, **config):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": BOS, "eos_token": EOS} | config))
    return folder


def write_vocabulary(path, keys, chat_template=None):
    """A GGUF file with no tensors. `keys` are those under tokenizer.ggml."""
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if name.endswith("_token_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"tokenizer.ggml.{name}", value, kind)
    if chat_template:
        writer.add_chat_template(chat_template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def gguf_keys(tokenizer, model, **more):
    """What llama.cpp's converter keeps of a tokenizer."""
    kinds = {id: 3 if token.special else 4 for id, token in tokenizer.get_added_tokens_decoder().items()}
    tokens = [tokenizer.id_to_token(id) for id in range(tokenizer.get_vocab_size())]
    keys = {"model": model, "tokens": tokens, "token_type": [kinds.get(id, 1) for id in range(len(tokens))]}
    if model == "bert":
        respelled = [text[2:] if text.startswith("##") else "▁" + text for text in tokens]
        return keys | {"tokens": [tokens[id] if id in kinds else text for id, text in enumerate(respelled)]} | more
    keys["merges"] = [" ".join(merge) for merge in json.loads(tokenizer.to_str())["model"]["merges"]]
    roles = {f"{role}_token_id": tokens.index(text) for role, text in (("bos", BOS), ("eos", EOS)) if text in tokens}
    return keys | roles | more


def tokenize(bitmill, model, text, *options, **run_options):
    return json.loads(bitmill("tokenize", model, "--file", "/dev/stdin", *options, stdin=text.encode(), **run_options))


def assert_same_ids(bitmill, model, tokenizer, texts=TEXTS):
    for text in texts:
        assert tokenize(bitmill, model, text) == tokenizer.encode(text).ids, text[:60]
    tokenizer.encode_special_tokens = True
    plain = tokenizer.encode(MARKUP, add_special_tokens=False).ids
    tokenizer.encode_special_tokens = False
    assert tokenize(bitmill, model, MARKUP, "--no-special") == plain


def outside_files(pattern):
    """Test parameters for public files that are kept outside the project, or one that skips."""
    folder = ROOT.parent / "shared" / "data"
    absent = pytest.param(None, marks=pytest.mark.skip(f"there is no {folder / pattern}"))
    return [pytest.param(path, id=path.name) for path in sorted(folder.glob(pattern))] or [absent]
