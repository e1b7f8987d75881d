"""The tests' tiny models of every family, without their weights, which the fuzzer makes up."""

import json
import re
import struct
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import gguf

from .common import bundle, compact, literals
from .files import gguf_file, sized


def headers(model: Path) -> dict[str, object]:
    if model.is_file():
        return {"open.gguf": model.read_bytes()[: gguf.GGUFReader(model).data_offset]}
    data = (model / "model.safetensors").read_bytes()
    header = json.loads(data[8 : 8 + struct.unpack_from("<Q", data)[0]])
    return {"config.json": json.loads((model / "config.json").read_text()), "model.safetensors": sized(compact(header))}


def makers() -> Iterator[Callable[[Path], Any]]:
    import test_gpt2
    import test_models
    import test_phi3
    import tiny_gemma
    import tiny_qwen3_5
    from model_zoo import Example, make_example
    from tiny_models import FAMILIES, write_published

    small = {"num_hidden_layers": 1}
    scalings = {"llama": test_models.LLAMA3, "qwen2": test_models.YARN, "qwen3": test_models.LINEAR}
    for kind in ("hf", "Q8_0"):
        for family in FAMILIES:
            scaling = {"rope_scaling": scalings[family]} if family in scalings else {}
            yield partial(make_example, family=family, kind=kind, **small, **scaling)
        yield from (partial(tiny_gemma.make_gemma, family=family, kind=kind) for family in tiny_gemma.CONFIGS)
        layers = {"num_hidden_layers": 2, "layer_types": [tiny_qwen3_5.LINEAR, tiny_qwen3_5.FULL]}
        yield from (
            partial(tiny_qwen3_5.make_qwen, family=family, kind=kind, **layers) for family in tiny_qwen3_5.CONFIGS
        )
    yield partial(make_example, family="qwen3_moe", kind="mlx", **small)
    yield from (partial(test_gpt2.make_gpt2, kind=kind) for kind in ("hf", "gguf"))
    yield lambda folder: Example(write_published(folder, test_phi3.LONG | small), None)


def encoder_seeds(folder: Path) -> Iterator[bytes]:
    import transformers
    from test_embed import CONFIG
    from tiny_gguf import gguf_names

    model = transformers.BertModel(transformers.BertConfig.from_dict(CONFIG | {"num_hidden_layers": 1}), False)
    model.save_pretrained(folder)
    modules = [{"type": f"models.{name}", "path": "."} for name in ("Transformer", "Pooling", "Normalize")]
    for pooling in ({"pooling_mode": "cls"}, {"pooling_mode_mean_tokens": True}):
        yield bundle(
            headers(folder) | {"config.json": CONFIG | {"num_hidden_layers": 1} | pooling, "modules.json": modules}
        )

    shapes = {name: list(weight.shape) for name, weight in model.named_parameters()}
    tensors = {target: (0, shapes[name]) for name, target in gguf_names(gguf.MODEL_ARCH.BERT, 1, shapes).items()}
    sizes = {"block_count": 1, "pooling_type": 2, "attention.layer_norm_epsilon": 1e-4}
    sizes |= {"context_length": CONFIG["max_position_embeddings"], "embedding_length": CONFIG["hidden_size"]}
    sizes |= {"feed_forward_length": CONFIG["intermediate_size"], "attention.head_count": CONFIG["num_attention_heads"]}
    keys = {"general.architecture": "bert"} | {f"bert.{key}": value for key, value in sizes.items()}
    yield bundle({"open.gguf": gguf_file(keys, tensors).rstrip(b"\0") + bytes(8)})


def whisper_seed(folder: Path) -> bytes:
    import transformers

    library: Any = transformers
    half = {"layers": 1, "attention_heads": 1, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for name, size in half.items() for side in ("encoder", "decoder")}
    sizes |= dict.fromkeys(
        ["vocab_size", "d_model", "num_mel_bins", "max_source_positions", "max_target_positions"], 16
    )
    library.WhisperModel(library.WhisperConfig(pad_token_id=0, **sizes)).save_pretrained(folder)
    return bundle(headers(folder))


def head_seeds(folder: Path) -> Iterator[bytes]:
    """The target takes a draft to be for a model of as many layers."""
    import test_dflash
    import test_draft_head
    import test_eagle
    from safetensors.torch import save_file
    from tiny_gguf import gguf_names

    folder.mkdir()
    yield bundle(
        headers(
            test_draft_head.make_headed(folder, "qwen3_5", num_hidden_layers=1, layer_types=["full_attention"]).path
        )
    )

    # Made-up offsets would lead outside the vocabulary, so this head has every token.
    eagle = test_eagle.Eagle(1, False).state_dict()
    eagle["lm_head.weight"] = eagle["lm_head.weight"].new_zeros(test_eagle.VOCAB, test_eagle.HIDDEN)
    dflash = test_dflash.published(test_dflash.make_draft())
    taps = {"num_target_layers": 2} | test_dflash.with_dflash(target_layer_ids=[0, 0])
    for weights, config in (
        (eagle, test_eagle.FORMS["one_layer"][0] | {"eagle_aux_hidden_state_layer_ids": [0]}),
        (dflash, test_dflash.DRAFT | taps),
        (dflash, test_dflash.DRAFT | taps | test_dflash.FORMS["both_ways"][0]),
    ):
        save_file(weights, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config))
        yield bundle(headers(folder))

    shapes = {f"model.{name}": list(weight.shape) for name, weight in dflash.items()}
    names = gguf_names(gguf.MODEL_ARCH.QWEN3, 2, shapes)
    names |= {"model.fc.weight": "fc.weight", "model.hidden_norm.weight": "enc.output_norm.weight"}
    sizes = {"block_count": 2, "embedding_length": 128, "feed_forward_length": 192, "target_layers": [0, 1]}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2, "block_size": 6}
    sizes |= {"attention.sliding_window": 9, "attention.sliding_window_pattern": [True, False]}
    keys = {"general.architecture": "dflash", "tokenizer.ggml.mask_token_id": 7}
    keys |= {f"dflash.{key}": value for key, value in sizes.items()}
    tensors = {target: (0, shapes[name]) for name, target in names.items()}
    yield bundle({"open.gguf": gguf_file(keys, tensors).rstrip(b"\0") + bytes(8)})


def seeds() -> Iterator[bytes]:
    import test_retrieval
    import tiny_vision

    # A vocabulary would be most of a GGUF header, and nothing here reads it.
    no_vocabulary = mock.patch.multiple(gguf.GGUFWriter, add_token_list=mock.DEFAULT, add_token_types=mock.DEFAULT)
    with tempfile.TemporaryDirectory() as temporary, no_vocabulary:
        for number, make in enumerate(makers()):
            folder = Path(temporary, str(number))
            folder.mkdir()
            yield bundle(headers(make(folder).path))
        for family in test_retrieval.CONFIGS:
            yield bundle(headers(test_retrieval.write_model(Path(temporary, family), family)))
        for family in ("smolvlm", "qwen3_vl"):
            yield bundle(headers(tiny_vision.Seer(Path(temporary, family), family).path))
        yield whisper_seed(Path(temporary, "whisper"))
        yield from encoder_seeds(Path(temporary, "encoder"))
        yield from head_seeds(Path(temporary, "heads"))


def words() -> list[str]:
    found = literals("models/*.cpp", "models/families/*", "io/mlx.cpp")
    return [*found, *(part for word in found for part in re.split("[.,{}]", word) if part)]
