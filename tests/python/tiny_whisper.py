"""A small random Whisper, real speech, and files that hold it."""

import io
import struct
from pathlib import Path

import pytest
import soundfile
import torch
import transformers
from tiny_models import randomize
from tokenizers import Tokenizer, models, pre_tokenizers

RATE = 16000
BOOK = sorted(Path("/usr/share/pocketsphinx/test/data/librivox").glob("*.wav"))
CONTROL = "endoftext startoftranscript en de translate transcribe startoflm startofprev nospeech notimestamps"
END, START, ENGLISH, GERMAN, TRANSLATE, _, _, PREVIOUS, NO_SPEECH, NO_TIMESTAMPS = range(256, 266)
CONTEXT = 20

needs_speech = pytest.mark.skipif(not BOOK, reason="needs the speech of Debian's pocketsphinx-testdata")


def speech(number):
    return soundfile.read(BOOK[number], dtype="float32")[0]


def encoded(samples, rate=RATE, format="WAV", subtype=None, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=format, **options)
    return file.getvalue()


def piped(wav, size=b"\xff" * 4):
    """As a recorder leaves it that could not go back to write the sizes."""
    return wav[:4] + size + wav[8:40] + size + wav[44:]


def ogg_pages(file):
    while file:
        size = 27 + file[26] + sum(file[27 : 27 + file[26]])
        yield file[:size]
        file = file[size:]


def recorded(ogg, stamp=lambda samples: samples, ends=False):
    """With other stamps on the pages of sound and, as Android's recorder leaves it, with no mark on the last."""
    pages = [bytearray(page) for page in ogg_pages(ogg)]
    for page in pages:
        page[5] &= 7 if ends else 3
        if (samples := struct.unpack_from("<q", page, 6)[0]) > 0:
            struct.pack_into("<q", page, 6, stamp(samples))
        checksum, page[22:26] = 0, bytes(4)
        for byte in page:
            checksum ^= byte << 24
            for _ in range(8):
                checksum = checksum << 1 ^ (0x104C11DB7 if checksum >> 31 else 0)
        struct.pack_into("<I", page, 22, checksum)
    return b"".join(pages)


def write_whisper(folder):
    """Random, with windows of one second and the 128 bands of large-v3."""
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 96}
    sizes = {f"{half}_{name}": size for name, size in sizes.items() for half in ("encoder", "decoder")}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], END) | {"decoder_start_token_id": START}
    lengths = {"max_source_positions": 50, "max_target_positions": CONTEXT}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(vocab_size=320, d_model=64, num_mel_bins=128, **sizes, **ids, **lengths)
    oracle = transformers.WhisperForConditionalGeneration(config).eval()
    randomize(oracle)
    for convolution in (oracle.model.encoder.conv1, oracle.model.encoder.conv2):
        convolution.weight.data /= 8
    oracle.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"suppress_tokens": [5], "begin_suppress_tokens": [256]}')
    tokenizer = Tokenizer(
        models.BPE({token: i for i, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.add_special_tokens([f"<|{name}|>" for name in CONTROL.split()])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, oracle, tokenizer
