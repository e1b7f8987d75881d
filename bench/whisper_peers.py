"""Other engines for Whisper, each given a Hugging Face folder and set to do the work that bitmill does.

That is greedy decoding of English, with no sight of the window before, and with timestamps if the sound is longer than
a window. whisper.cpp comes from the package `pywhispercpp`, and faster-whisper from the package of that name.
"""

import json
import struct
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from numpy.typing import NDArray
from safetensors.numpy import load_file

RATE = 16000
Samples = NDArray[np.float32]
Engine = Callable[[Samples], str]
FACTORIES: Any = transformers  # whose from_pretrained has no types

GGML_NAMES = {  # in this order
    "model.": "",
    "layers": "blocks",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "attn_layer_norm": "attn_ln",
    "final_layer_norm": "mlp_ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


@dataclass
class Setup:
    folder: Path
    device: str
    threads: int
    int8: bool


def is_long(samples: Samples) -> bool:
    return len(samples) > 30 * RATE


def with_transformers(setup: Setup) -> Engine:
    dtype = torch.float16 if setup.device == "cuda" else torch.float32
    network = FACTORIES.WhisperForConditionalGeneration.from_pretrained(setup.folder, dtype=dtype).to(setup.device)
    extractor = FACTORIES.WhisperFeatureExtractor.from_pretrained(setup.folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(setup.folder / "tokenizer.json"))
    language = {"language": "en", "task": "transcribe"} if network.generation_config.is_multilingual else {}

    def transcribe(samples: Samples) -> str:
        padding = {"truncation": False, "padding": "longest", "return_attention_mask": True} if is_long(samples) else {}
        inputs = extractor(samples, sampling_rate=RATE, return_tensors="pt", device=setup.device, **padding)
        [ids] = network.generate(**inputs.to(setup.device, dtype), return_timestamps=is_long(samples), **language)
        return str(tokenizer.decode([token for token in ids.tolist() if token < network.config.eos_token_id])).strip()

    return transcribe


def with_faster_whisper(setup: Setup) -> Engine:
    import ctranslate2
    import faster_whisper

    with tempfile.TemporaryDirectory() as converted:
        files = ["tokenizer.json", "preprocessor_config.json"]
        ctranslate2.converters.TransformersConverter(str(setup.folder), copy_files=files).convert(converted, force=True)
        precision = "int8" if setup.int8 else "float16" if setup.device == "cuda" else "float32"
        model = faster_whisper.WhisperModel(converted, setup.device, compute_type=precision, cpu_threads=setup.threads)

    def transcribe(samples: Samples) -> str:
        greedy = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
        segments, _ = model.transcribe(samples, "en", without_timestamps=not is_long(samples), **greedy)
        return "".join(segment.text for segment in segments).strip()

    return transcribe


def write_ggml(setup: Setup, path: Path) -> None:
    """whisper.cpp's own kind of file: the sizes, the mel filters, the text tokens' bytes, and then each tensor."""
    import gguf

    config = json.loads((setup.folder / "config.json").read_text())
    filters = FACTORIES.WhisperFeatureExtractor.from_pretrained(setup.folder).mel_filters.T
    tokenizer = tokenizers.Tokenizer.from_file(str(setup.folder / "tokenizer.json"))
    byte_of = {letter: byte for byte, letter in gguf.vocab.bytes_to_unicode().items()}
    sizes = [config["vocab_size"]]
    for half, length in (("encoder", "max_source_positions"), ("decoder", "max_target_positions")):
        sizes += [config[length], config["d_model"], config[f"{half}_attention_heads"], config[f"{half}_layers"]]
    file_type = 2007 if setup.int8 else 1  # the thousands are the version of the quantized blocks
    types = gguf.GGMLQuantizationType
    with path.open("wb") as file:
        file.write(b"lmgg" + struct.pack("<13i", *sizes, len(filters), file_type, *filters.shape))
        file.write(filters.astype(np.float32).tobytes() + struct.pack("<i", config["eos_token_id"]))
        for token in range(config["eos_token_id"]):
            piece = bytes(byte_of[letter] for letter in tokenizer.id_to_token(token) or "")
            file.write(struct.pack("<i", len(piece)) + piece)
        for stored_name, stored in load_file(setup.folder / "model.safetensors").items():
            name = stored_name
            for old, new in GGML_NAMES.items():
                name = name.replace(old, new)
            kind = types.Q8_0 if setup.int8 and stored.ndim == 2 else types.F16
            kind = types.F32 if stored.ndim == 1 or "positional" in name else kind
            shape = (1, *stored.shape) if "conv" in name and stored.ndim == 1 else stored.shape[::-1]
            file.write(struct.pack(f"<{3 + len(shape)}i", len(shape), len(name), kind, *shape) + name.encode())
            file.write(gguf.quantize(stored.astype(np.float32), kind).tobytes())


def with_whisper_cpp(setup: Setup) -> Engine:
    from pywhispercpp.model import Model

    with tempfile.NamedTemporaryFile() as converted:
        write_ggml(setup, Path(converted.name))
        greedy = {"n_max_text_ctx": 0, "temperature_inc": 0, "greedy": {"best_of": 1}, "language": "en"}
        model = Model(converted.name, redirect_whispercpp_logs_to=None, n_threads=setup.threads, **greedy)

    def transcribe(samples: Samples) -> str:
        segments = model.transcribe(samples, no_timestamps=not is_long(samples), print_progress=False)
        return " ".join(segment.text for segment in segments)

    return transcribe


PEERS = {"transformers": with_transformers, "faster-whisper": with_faster_whisper, "whisper.cpp": with_whisper_cpp}
