"""Whisper against transformers: the published whisper-tiny on real speech, and a random model on every back end."""

import ctypes
import json
import re
from concurrent.futures import ThreadPoolExecutor

import c_abi
import numpy as np
import pytest
import scipy.signal
import torch
import transformers
from model_zoo import TOLERANCE, download, needs_gpu
from package import bitmill as package
from serving import Server, error_of
from tiny_whisper import (
    BOOK,
    CONTEXT,
    END,
    GERMAN,
    NO_SPEECH,
    NO_TIMESTAMPS,
    PREVIOUS,
    RATE,
    START,
    TRANSLATE,
    encoded,
    needs_speech,
    piped,
    speech,
    write_whisper,
)

pytestmark = needs_speech


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return download("openai/whisper-tiny", tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def model(tiny):
    return package.Model(tiny, device="cpu", threads=1)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("random"))


@pytest.mark.parametrize(
    "kind", ["ref", "cpu", "sim", "sim:apple", "gguf", "Q8_0", pytest.param("cuda", marks=needs_gpu)]
)
def test_every_back_end(bitmill, small, tmp_path, kind):
    """Whatever it writes, transformers must find it as likely."""
    folder, oracle, tokenizer = small
    options = {"gguf": {"device": "ref"}, "Q8_0": {"device": "cpu", "quantize": "Q8_0"}}.get(kind, {"device": kind})
    if kind == "gguf":
        bitmill("quantize", folder, folder := tmp_path / "model.gguf", "--format", "F32")
    samples = speech(1)[8000:22000]
    result = package.Model(folder, threads=1, **options).transcribe(
        samples, language="DE-ch", translate=True, prompt="Hi", temperature=0.9
    )
    [segment] = result["segments"]

    opening = [PREVIOUS, *tokenizer.encode(" Hi").ids, START, GERMAN, TRANSLATE, NO_TIMESTAMPS]
    features = transformers.WhisperFeatureExtractor(128, chunk_length=1)(
        samples, sampling_rate=RATE, return_tensors="pt"
    )
    ids = [*opening, *segment["tokens"], END][:CONTEXT]
    with torch.no_grad():
        logits = oracle(features.input_features, decoder_input_ids=torch.tensor([ids])).logits[0]
    allowed = logits[len(opening) - 1 : -1, : END + 1].clone()
    allowed[:, 5] = allowed[0, END] = -torch.inf
    total = allowed.log_softmax(-1)[range(len(allowed)), ids[len(opening) :]].sum().item()
    tolerance = TOLERANCE[options["device"].split(":")[0]]
    assert segment["avg_logprob"] == pytest.approx(total / (len(segment["tokens"]) + 1), abs=tolerance)
    assert segment["no_speech_prob"] == pytest.approx(
        logits[opening.index(START)].softmax(-1)[NO_SPEECH].item(), rel=tolerance
    )


def test_real_speech_short_and_long(bitmill, tiny, tmp_path):
    oracle = transformers.WhisperForConditionalGeneration.from_pretrained(tiny)
    processor = transformers.WhisperProcessor.from_pretrained(tiny)
    [ids] = oracle.generate(processor(speech(0), sampling_rate=RATE, return_tensors="pt").input_features)
    assert (
        bitmill("transcribe", tiny, BOOK[0], "--device", "cpu")
        == processor.decode(ids, skip_special_tokens=True).strip() + "\n"
    )

    long = np.concatenate([speech(i) for i in (0, 1, 2, 3, 4, 2, 0)])
    (tmp_path / "un été.wav").write_bytes(encoded(long))
    inputs = processor(
        long, sampling_rate=RATE, return_tensors="pt", truncation=False, padding="longest", return_attention_mask=True
    )
    [expected] = oracle.generate(**inputs, return_timestamps=True, return_segments=True)["segments"]
    result = json.loads(bitmill("transcribe", tiny, tmp_path / "un été.wav", "--format", "json", "--device", "cpu"))
    assert (result["language"], result["duration"]) == ("en", len(long) / RATE)
    assert [segment["tokens"] for segment in result["segments"]] == [
        [id for id in one["tokens"].tolist() if id < 50257] for one in expected
    ]
    ends = [min(one["end"].item(), result["duration"]) for one in expected]
    assert [segment["end"] for segment in result["segments"]] == pytest.approx(ends)


def test_ordinary_files(model):
    samples = speech(1)

    def at(rate, *gains):
        return scipy.signal.resample_poly(samples, rate, RATE)[:, None] * gains, rate

    clean = model.transcribe(samples)["text"]
    assert "young man" in clean
    files = {
        "stereo floats": encoded(*at(96000, 0, 2), subtype="FLOAT"),
        "opposite phases": encoded(*at(48000, 1, -1)),
        "24 bits": encoded(*at(44100, 1, 1, 1, 1, 1, 1), "FLAC", "PCM_24"),
        "MP3": b"ID3\4\0\0\0\0\0\x10" + bytes(16) + encoded(*at(44100, 1, 1), "MP3"),
        "Vorbis": encoded(*at(48000, 1), "OGG"),
        "piped": piped(encoded(samples)),
    }
    assert {name: model.transcribe(file)["text"] for name, file in files.items()} == dict.fromkeys(files, clean)
    assert "young man" in model.transcribe(encoded(*at(8000, 1)))["text"]


@pytest.mark.parametrize("name", ["num_beams", "no_repeat_ngram_size", "repetition_penalty"])
def test_a_rule_that_whisper_lacks_is_refused(tmp_path, name):
    folder = write_whisper(tmp_path)[0]
    (folder / "generation_config.json").write_text(json.dumps({name: 2}))
    with pytest.raises(NotImplementedError, match=f"`{name}` is not implemented for Whisper"):
        package.Model(folder, device="ref")


def test_silence_gives_no_text(model):
    noise = np.random.default_rng(0).normal(0, 0.01, 40 * RATE)
    hum = 0.1 * np.sin(np.arange(5 * RATE) * 2 * np.pi * 50 / RATE)
    for samples in (
        np.zeros(70 * RATE),
        np.zeros(RATE // 2),
        np.ones(3),
        noise,
        noise[: 61 * RATE // 2],
        hum + noise[: len(hum)],
    ):
        assert model.transcribe(samples)["segments"] == []
    fading = noise[: 8 * RATE] * np.minimum(np.arange(8 * RATE) / RATE, 1)
    for samples in (noise[: RATE // 2], np.pad(noise[: 5 * RATE], 4 * RATE), fading):
        assert model.transcribe(samples)["segments"] == []
    [segment] = model.transcribe(np.concatenate([np.zeros(60 * RATE), speech(1)]))["segments"]
    assert (segment["start"] >= 60, "young man" in segment["text"]) == (True, True)


def test_requests_share_steps_and_keep_their_own_text(small):
    folder = small[0]
    files = [encoded(speech(i)[: (i + 1) * 9000]) for i in range(5)]
    alone = package.Model(folder, device="cpu", threads=1, deterministic=True)
    expected = [alone.transcribe(file, timestamps=True) for file in files]
    with Server(folder, "--deterministic", "--parallel", 3) as server, ThreadPoolExecutor(5) as pool:
        create = server.client().audio.transcriptions.with_raw_response.create
        results = pool.map(lambda file: create(model="m", file=("a.wav", file), response_format="verbose_json"), files)
        assert [json.loads(result.text) for result in results] == expected


def test_the_audio_routes_and_c(tiny):
    with Server(tiny) as server:
        audio = server.client().audio
        text = audio.transcriptions.create(model="whisper-1", file=BOOK[1], language="en", temperature=0).text
        assert "young man" in text
        srt = audio.translations.create(model="whisper-1", file=BOOK[1], response_format="srt")
        assert re.fullmatch(r"1\n00:00:00,\d{3} --> 00:00:02,\d{3}\n.*young man.*\n\n", srt)

        def refusal(*parts, end=b"--b--"):
            body = b"".join(b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n' % part for part in parts)
            return error_of(
                *server.request(
                    "/v1/audio/transcriptions", body + end, "Content-Type: multipart/form-data; boundary=b\r\n"
                ),
                400,
            )

        sound = (b"file", BOOK[1].read_bytes())
        for name, value in [
            ("temperature", "2"),
            ("response_format", "doc"),
            ("stream", "true"),
            ("other", "1"),
            ("file", "x"),
        ]:
            assert refusal(sound, (name.encode(), value.encode()))[1] == name
        assert refusal(sound, (b"timestamp_granularities[]", b"word"))[1] == "timestamp_granularities"
        assert refusal((b"model", b"m"))[1] == refusal((b"file", sound[1][:9999]))[1] == "file"
        assert "cut off" in refusal(sound, end=b"")[0]
        assert (
            "multipart/form-data"
            in error_of(*server.request("/v1/audio/transcriptions", {"file": "/etc/hosts"}), 400)[0]
        )
        assert "can only transcribe" in error_of(*server.request("/v1/completions", {"prompt": "a"}), 400)[0]

    handle, out = (
        c_abi.Handle("model_open", str(tiny), c_abi.model_options(device=b"cpu", threads=1)),
        ctypes.c_char_p(),
    )
    options = c_abi.growing(
        language=ctypes.c_char_p, prompt=ctypes.c_char_p, format=ctypes.c_char_p, translate=ctypes.c_int64
    )
    c_abi.call("transcribe", handle, sound[1], len(sound[1]), options(format=b"vtt"), ctypes.byref(out))
    assert re.fullmatch(r"WEBVTT\n\n00:00:00\.\d{3} --> 00:00:02\.\d{3}\n.*young man.*\n\n", out.value.decode())
    c_abi.library().bitmill_free(out)
