"""Embedders beyond BERT, and rerankers, against sentence-transformers in float32."""

import ctypes
import functools
import json
import random

import c_abi
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from huggingface_hub import hf_hub_download
from model_zoo import TOLERANCE, download, needs_gpu
from serving import Server, error_of
from test_embed import largest_error, write_modules
from tiny_models import COMMON, randomize, write_tokenizer
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from vocabularies import TEXTS, tokenize, write_folder, write_vocabulary

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SMALL = {"vocab_size": 288, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
ENCODER = SMALL | {"num_attention_heads": 2, "max_position_embeddings": 162, "layer_norm_eps": 1e-4}
DECODER = COMMON | SMALL | {"head_dim": 32, "pad_token_id": None}
CONFIGS = {
    "xlm-roberta": ENCODER | {"type_vocab_size": 1},
    "mpnet": ENCODER,
    "qwen3": DECODER,
    "gemma3_text": DECODER
    | {"use_bidirectional_attention": True, "sliding_window": 12, "query_pre_attn_scalar": 32}
    | {"layer_types": ["sliding_attention", "full_attention"]},
}
POOLING = {"xlm-roberta": "cls", "mpnet": "mean", "qwen3": "lasttoken", "gemma3_text": "mean"}
LINES = ["a", "the mill grinds slowly, but it grinds fine " * 3 + "and then it stops", "ﬁne é"]
QUERY = "Why is the sky blue?"
DOCUMENTS = [
    "Bread is made of flour.",
    "Air scatters blue light more than red.",
    "The sky is blue. " * 200,
    "Blue jeans",
]


def published_tokenizer():
    try:
        return Tokenizer.from_file(hf_hub_download(MULTILINGUAL, "tokenizer.json"))
    except OSError as error:
        pytest.skip(f"cannot download {MULTILINGUAL}: {error}")


def write_unigram(folder):
    pieces = [*"▁abcdefghijklmnopqrstuvwxyz,", "▁the", "ind", "fi"]
    vocabulary = [(name, 0) for name in ("<s>", "<pad>", "</s>", "<unk>")] + [(piece, -3) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(vocabulary, 3))
    tokenizer.add_special_tokens(["<s>", "<pad>", "</s>", "<unk>"])
    tokenizer.normalizer = normalizers.Precompiled(charsmap())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    write_folder(
        folder,
        tokenizer,
        tokenizer_class="PreTrainedTokenizerFast",
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
    )


@functools.cache
def charsmap():
    from sentencepiece import sentencepiece_model_pb2

    spec = sentencepiece_model_pb2.NormalizerSpec()
    spec.ParseFromString(sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_normalizer_spec())
    return spec.precompiled_charsmap


def write_model(folder, family, kind=transformers.AutoModel, **changes):
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **CONFIGS[family], **changes))
    randomize(model)
    if family == "mpnet":
        model.base_model.encoder.relative_attention_bias.weight.data.normal_()
    model.save_pretrained(folder)
    if family in ("xlm-roberta", "mpnet"):
        write_unigram(folder)
        return folder
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = ("<|end|>", tokenizer.token_to_id("<|end|>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <|end|>", special_tokens=[end])
    write_folder(
        folder,
        tokenizer,
        tokenizer_class="PreTrainedTokenizerFast",
        pad_token="<|end|>",
        eos_token="<|end|>",
        bos_token=None,
    )
    return folder


@pytest.fixture(scope="module", params=CONFIGS)
def embedder(request, tmp_path_factory):
    """A folder, and the library's model of it."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    family = request.param
    folder = write_model(tmp_path_factory.mktemp("embedder"), family)
    dense = [Dense(64, 96, False, torch.nn.Identity()), Dense(96, 48)] if family == "gemma3_text" else []
    pooling = {"embedding_dimension": 64, "pooling_mode": POOLING[family]}
    write_modules(folder, pooling, *["Dense"] * len(dense), "Normalize")
    for number, layer in enumerate(dense, 2):
        (folder / f"{number}_Dense").mkdir()
        layer.save(str(folder / f"{number}_Dense"))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 155}')
    return folder, SentenceTransformer(str(folder), device="cpu")


@pytest.fixture
def run_on(bitmill, tmp_path):
    def run(lines, *command):
        (tmp_path / "lines.txt").write_text("".join(f"{line}\n" for line in lines))
        return np.array([json.loads(line) for line in bitmill(*command, "-f", tmp_path / "lines.txt").splitlines()])

    return run


def test_embedders(bitmill, run_on, embedder, tmp_path):
    folder, library = embedder
    expected = library.encode(LINES)
    for device in ("ref", "cpu", "sim", "sim:apple"):
        actual = run_on(LINES, "embed", folder, "--device", device)
        assert largest_error(actual, expected) < TOLERANCE["ref" if device == "ref" else "sim"], device

    bitmill("quantize", folder, tmp_path / "model.gguf", "--format", "F32")
    long = [*LINES, LINES[1] * 2]
    cut = library.encode(long, truncate_dim=20, normalize_embeddings=True)
    for model in (folder, tmp_path / "model.gguf"):
        actual = run_on(long, "embed", model, "--device", "ref", "--truncate", "--dimensions", 20)
        assert largest_error(actual, cut) < TOLERANCE["ref"], model
    assert (
        largest_error(run_on(LINES, "embed", folder, "--device", "cpu", "--quantize", "Q8_0"), expected)
        < TOLERANCE["cpu"]
    )
    assert "cannot keep 65" in bitmill.error("embed", folder, "-f", tmp_path / "lines.txt", "--dimensions", 65)
    assert "cannot rerank" in bitmill.error("rerank", folder, "-f", tmp_path / "lines.txt", "-q", "a")


@needs_gpu
def test_embedders_on_a_gpu(run_on, embedder):
    folder, library = embedder
    assert largest_error(run_on(LINES, "embed", folder, "--device", "cuda"), library.encode(LINES)) < TOLERANCE["cuda"]


@pytest.mark.parametrize("family", ["xlm-roberta", "mpnet"])
def test_a_reranker_cuts_pairs_as_the_library_does(bitmill, run_on, tmp_path, family):
    from sentence_transformers import CrossEncoder

    folder = write_model(tmp_path / "model", family, transformers.AutoModelForSequenceClassification, num_labels=1)
    library = CrossEncoder(str(folder), device="cpu", max_length=41, activation_fn=torch.nn.Identity())
    bitmill("quantize", folder, tmp_path / "model.gguf", "--format", "F32")
    documents = [LINES[1][:length] for length in (1, 18, 19, 30, 90)]
    for query in documents[::2]:
        expected = library.predict([(query, document) for document in documents])
        for model in (folder, tmp_path / "model.gguf"):
            actual = run_on(documents, "rerank", model, "-q", query, "--device", "ref", "--truncate", "-c", 41)
            np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_a_published_reranker_from_every_runner(bitmill, run_on, tmp_path):
    from package import bitmill as package
    from sentence_transformers import CrossEncoder

    folder = download("cross-encoder/ms-marco-MiniLM-L6-v2", tmp_path)
    expected = CrossEncoder(str(folder), device="cpu").predict([(QUERY, document) for document in DOCUMENTS])
    scores = run_on(DOCUMENTS, "rerank", folder, "-q", QUERY, "--truncate", "--device", "cpu")
    np.testing.assert_allclose(scores, expected, atol=2e-2)
    assert "text 3 has 1009 tokens" in bitmill.error("rerank", folder, "-q", QUERY, "-f", tmp_path / "lines.txt")

    short, logits = DOCUMENTS[:2], scores[:2]
    np.testing.assert_allclose(package.Model(folder, device="cpu").rerank(QUERY, short), logits, atol=1e-3)
    model, out = c_abi.Handle("model_open", str(folder), c_abi.model_options(device=b"cpu")), (ctypes.c_float * 2)()
    c_abi.call("rerank", model, QUERY, (ctypes.c_char_p * 2)(*map(str.encode, short)), 2, None, out)
    np.testing.assert_allclose(out, logits, atol=1e-3)

    with Server(folder) as server:
        request = {"query": QUERY, "documents": [short[0], {"text": short[1]}], "return_documents": True}
        best, other = server.answer("/v1/rerank", request)["results"]
        assert (best["index"], other["index"], best["document"]) == (1, 0, {"text": short[1]})
        np.testing.assert_allclose(
            [other["relevance_score"], best["relevance_score"]], 1 / (1 + np.exp(-logits)), rtol=1e-3
        )
        assert len(server.answer("/v1/rerank", request | {"top_n": 1})["results"]) == 1
        for changes, field in (
            ({"documents": DOCUMENTS}, "documents[2]"),
            ({"documents": []}, "documents"),
            ({"query": 1}, "query"),
        ):
            assert error_of(*server.request("/v1/rerank", request | changes), 400)[1] == field
        assert (
            server.answer("/v2/rerank", request | {"documents": DOCUMENTS[2:], "truncate_prompt_tokens": 20})["usage"][
                "total_tokens"
            ]
            == 20 + 11
        )
        assert "reranker" in error_of(*server.request("/v1/embeddings", {"input": "a"}), 400)[0]


def test_the_published_unigram_tokenizer(bitmill, tmp_path):
    tokenizer = published_tokenizer()
    tokenizer.no_truncation()
    draw = random.Random(0)
    blocks = [(0x1, 0x250), (0x300, 0x370), (0x900, 0x980), (0x2000, 0x2200), (0x3040, 0x3400), (0xFB00, 0xFFF0)]
    noise = "".join(chr(draw.randrange(*draw.choice(blocks))) + draw.choice(["", "", " ", "e"]) for _ in range(3000))
    text = " ".join([*TEXTS, noise])
    assert tokenize(bitmill, write_folder(tmp_path, tokenizer), text) == tokenizer.encode(text).ids
    # The library would take these for the pieces that they also are.
    assert min(tokenize(bitmill, tmp_path, "<s> a</s><pad>", "--no-special")) > 3


def test_unigram_in_gguf_as_sentencepiece_cuts_it(bitmill, tmp_path):
    options = {"model_prefix": tmp_path / "pieces", "vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([*LINES, *DOCUMENTS]), num_threads=1, **options)
    model = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces.model"))
    ids = range(model.vocab_size())
    keys = {
        "model": "t5",
        "tokens": [model.id_to_piece(id) for id in ids],
        "scores": [model.get_score(id) for id in ids],
        "token_type": [2 if model.is_unknown(id) else 3 if model.is_control(id) else 1 for id in ids],
        "precompiled_charsmap": list(charsmap()),
        "remove_extra_whitespaces": True,
    }
    text = "  The ﬁne  mill\tgrinds 小麦 ｓlowly "
    assert tokenize(bitmill, write_vocabulary(tmp_path / "v.gguf", keys), text, "--no-special") == model.encode(text)
