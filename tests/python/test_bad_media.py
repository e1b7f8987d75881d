"""Sounds and images that are damaged or odd. Nothing here needs the Python package, so the sanitizers run it too."""

import json
import struct

import numpy as np
import pytest
from serving import CHAT, Server, error_of
from tiny_vision import SIDE, Seer, noise, png, saved, user, write_embedder
from tiny_whisper import RATE, encoded, ogg_pages, piped, recorded, write_whisper

HISS = np.random.default_rng(0).normal(0, 0.01, 40 * RATE)  # which never reaches the model
WAV, FLAC, MP3, OGG, AIFF, RF64 = (encoded(HISS, format=kind) for kind in ("WAV", "FLAC", "MP3", "OGG", "AIFF", "RF64"))
SECOND = {kind: encoded(HISS[:RATE], format=kind) for kind in ("WAV", "FLAC", "MP3", "OGG")}
OPUS = encoded(HISS[: 3 * RATE], format="OGG", subtype="OPUS")
PAGES = list(ogg_pages(OPUS))
PICTURE = np.random.default_rng(1).bytes(60_000)


def id3(size):
    return b"ID3\4\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + PICTURE[:size]


def silent_mp3(*bit_rates):
    """Frames of 36 ms, with no first one that counts them."""
    codes = {32: 0x48, 160: 0xE8}
    return b"".join(bytes([0xFF, 0xF3, codes[rate], 0xC0]).ljust(rate * 9 // 2, b"\0") for rate in bit_rates)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))[0]


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    write_embedder(path := tmp_path_factory.mktemp("siglip"), "siglip")
    return path


ODD_SOUNDS = {
    "wav, piped": (piped(WAV), 40),
    "wav, piped with sizes of zero": (piped(WAV, bytes(4)), 40),
    "wav, with a picture after it": (WAV + b"id3 " + struct.pack("<I", 50_010) + id3(50_000), 40),
    "wav, with an odd chunk": (WAV[:36] + b"note\3\0\0\0abc\0" + WAV[36:], 40),
    "wav, with a wrong outer size": (WAV[:4] + struct.pack("<I", 2 * len(WAV)) + WAV[8:], 40),
    "wav, big-endian": (encoded(HISS, endian="BIG"), 40),
    "rf64": (RF64, 40),
    "aiff": (AIFF, 40),
    "flac, between tags": (id3(999) + FLAC + b"TAG" + bytes(125), 40),
    "flac, piped": (FLAC[:22] + bytes(4) + FLAC[26:], 40),
    "ogg, with a tag": (OGG + id3(50_000), 40),
    "ogg, with no mark on its last page": (recorded(SECOND["OGG"]), 1),
    "opus": (OPUS, 3),
    "opus, stamped too early": (recorded(OPUS, lambda samples: samples - 99, ends=True), 3),
    "opus, stamped at its own rate and padded": (recorded(OPUS, lambda samples: samples // 3, ends=True), 3),
    "opus, padded as Android records it": (recorded(OPUS, lambda samples: samples - 960), 3),
    "mp3, after two tags and zeros": (id3(50_000) + id3(9) + bytes(999) + MP3, 40),
    "mp3, with a picture after it": (MP3 + b"APETAGEX" + PICTURE, 40),
    "mp3, joined": (MP3 + b"TAG" + bytes(125) + id3(999) + SECOND["MP3"], 41.2),
    "mp3, uncounted with a large first frame": (silent_mp3(160, *[32] * 999), 36),
    "mp3, uncounted with a few small frames": (silent_mp3(*[160] * 960, *[32] * 40), 36),
    "mp3, uncounted and ending within a frame": (silent_mp3(*[32] * 1001)[:-9], 36),
}


@pytest.mark.parametrize("name", ODD_SOUNDS)
def test_an_odd_sound_is_heard_to_its_end(bitmill, whisper, tmp_path, name):
    file, seconds = ODD_SOUNDS[name]
    (path := tmp_path / "sound").write_bytes(file)
    result = json.loads(bitmill("transcribe", whisper, path, "--format", "json", "--device", "cpu", "-t", 1))
    packet = 0.02 if name.startswith("opus") and "padded" in name else 0  # such stamps do not tell where it ends
    assert result["duration"] == pytest.approx(seconds, abs=0.1 if "mp3" in name else packet)


def test_the_stamps_of_opus_change_no_sample(bitmill, whisper, tmp_path):
    syllables = HISS[: 3 * RATE] * np.repeat([1, 30] * 6, RATE // 4)
    clean = encoded(syllables, format="OGG", subtype="OPUS")
    heard = []
    for file in clean, recorded(clean, lambda samples: samples - 99, ends=True):
        (path := tmp_path / "sound").write_bytes(file)
        heard.append(json.loads(bitmill("transcribe", whisper, path, "--format", "json", "--device", "cpu", "-t", 1)))
    assert heard[0]["segments"]
    assert heard[0] == heard[1]


def cut(whole):
    return whole[: len(whole) * 2 // 3]


CUT, JOINED, UNKNOWN = "is cut off or damaged", "as joined files do", "is not WAV, FLAC, MP3 or Ogg"
BAD_SOUNDS = {
    "wav, cut": (cut(WAV), CUT),
    "wav, cut with no outer size": (cut(WAV[:4] + bytes(4) + WAV[8:]), CUT),
    "wav, cut from 3 GB": (piped(WAV, struct.pack("<I", 3 * 10**9)), CUT),
    "wav, big-endian and cut": (cut(encoded(HISS, endian="BIG")), CUT),
    "rf64, cut": (cut(RF64), CUT),
    "aiff, cut": (cut(AIFF), CUT),
    "flac, cut": (cut(FLAC), CUT),
    "ogg, cut": (cut(OGG), CUT),
    "opus, without a page": (b"".join(PAGES[:3] + PAGES[4:]), CUT),
    "opus, with a changed byte": (OPUS[:-1] + bytes([OPUS[-1] ^ 1]), CUT),
    "opus, unmarked and joined": (recorded(OPUS) + OPUS, JOINED),
    "mp3, in pieces between a video's": ((silent_mp3(32, 32, 32) + b"video" + silent_mp3(32) + b"video") * 99, CUT),
    "mp4, with MP3 frames": (b"\0\0\0\x08ftyp\0\0\0\0mdat" + silent_mp3(*[32] * 99), "but an M4A, MP4 or MOV file"),
    "webm": (b"\x1a\x45\xdf\xa3" + PICTURE, "but a WebM or Matroska file"),
    "mp3, cut": (cut(MP3), CUT),
    "mp3, cut after two tags": (id3(99) + id3(9) + cut(MP3), CUT),
    "mp3, joined and cut": (MP3 + cut(SECOND["MP3"]), CUT),
    "mp3, uncounted with a hole": (silent_mp3(*[32] * 99) + bytes(9999) + silent_mp3(*[32] * 99), CUT),
    "wav, with a stale size": (piped(WAV, struct.pack("<I", 20 * RATE)), JOINED),
    "wav, joined": (WAV + SECOND["WAV"], JOINED),
    "flac, joined": (FLAC + SECOND["FLAC"], JOINED),
    "ogg, joined": (OGG + SECOND["OGG"], JOINED),
    "mp3, joined to another rate": (MP3 + encoded(HISS[:RATE], 44100, "MP3"), JOINED),
    "caf, cut": (cut(encoded(HISS, format="CAF")), UNKNOWN),
    "html": (b"<!doctype html>" * 99, UNKNOWN),
    "empty": (b"", "is empty"),
    "no samples": (encoded(np.zeros(0)), "holds no sound"),
    "nan": (encoded(np.full(999, np.nan), subtype="FLOAT"), "NaN"),
    "slow": (encoded(np.zeros(99), 100), "has 100 samples a second"),
    "long": (FLAC[:22] + struct.pack(">I", 50_000 * RATE) + FLAC[26:], "the limit is 43200 s"),
}


@pytest.mark.parametrize("name", BAD_SOUNDS)
def test_a_bad_sound_is_named_with_its_cause(bitmill, whisper, tmp_path, name):
    file, cause = BAD_SOUNDS[name]
    (path := tmp_path / "sound.mp3").write_bytes(file)
    assert cause in bitmill.error("transcribe", whisper, path, "--device", "cpu", "-t", 1)


def test_what_whisper_cannot_do(bitmill, whisper, tmp_path):
    (path := tmp_path / "sound.wav").write_bytes(SECOND["WAV"])
    assert "one of the codes: en de" in bitmill.error("transcribe", whisper, path, "--language", "Elvish")
    assert "on one device" in bitmill.error("transcribe", whisper, path, "--device", "sim,sim")
    assert "can only transcribe" in bitmill.error("logits", whisper, "--ids", 1, "-o", tmp_path / "x")
    assert not json.loads(bitmill("inspect", whisper, "--json"))["problem"]


JPEG = saved(noise(SIDE, SIDE), "JPEG")


def with_trailer(jpeg, *blocks):
    """As Samsung's phones end a file."""
    backs = [sum(map(len, blocks[i:])) for i in range(len(blocks))]
    entries = b"".join(struct.pack("<HHII", 0, 1, back, len(block)) for back, block in zip(backs, blocks, strict=True))
    directory = b"SEFH" + struct.pack("<II", 106, len(blocks)) + entries
    return jpeg + b"".join(blocks) + directory + struct.pack("<I", len(directory)) + b"SEFT"


ODD_PHOTOS = {
    "a trailer": with_trailer(JPEG, b"time", PICTURE),
    "a trailer in place of its end, as a panorama": with_trailer(JPEG[:-2], b"time", PICTURE),
    "a trailer that leads nowhere": with_trailer(b"", PICTURE).replace(PICTURE, JPEG),
    "Adobe's code for four channels": JPEG[:2] + b"\xff\xee\0\x0eAdobe\0d\0\0\0\0\2" + JPEG[20:],
}


@pytest.mark.parametrize("name", ODD_PHOTOS)
def test_an_odd_photo_is_the_same_as_a_clean_one(bitmill, siglip, tmp_path, name):
    (tmp_path / "odd").write_bytes(ODD_PHOTOS[name])
    options = ["--device", "ref", "--image", tmp_path / "odd", "--image", "/dev/stdin"]
    odd, clean = bitmill("embed", siglip, *options, stdin=JPEG).splitlines()
    assert odd == clean


def test_many_images_keep_their_order_and_a_bad_one_is_named(bitmill, siglip, tmp_path):
    options = []
    for i in range(70):
        (tmp_path / f"{i}.png").write_bytes(saved(noise(SIDE, SIDE, i % 3)))
        options += ["--image", tmp_path / f"{i}.png"]
    vectors = bitmill("embed", siglip, "--device", "ref", *options).splitlines()
    assert len(set(vectors)) == 3
    assert vectors == (vectors[:3] * 24)[:70]
    (tmp_path / "68.png").write_bytes(png(SIDE, SIDE, 8, 0, [b"\0" * SIDE]))
    assert "68.png cannot be decoded" in bitmill.error("embed", siglip, "--device", "ref", *options)
    (tmp_path / "68.png").write_bytes(b"")
    result = bitmill.run("embed", siglip, "--device", "ref", *options)
    assert (result.returncode, result.stdout) == (1, b"")


BAD_IMAGES = {
    "is empty": b"",
    "is not a JPEG, PNG or WebP file": b"Not found\n",
    "is an HTML, SVG or XML file": b"<!doctype html>",
    "is a GIF file": saved(noise(SIDE, SIDE, mode="L"), "GIF"),
    "is an animation": saved(noise(SIDE, SIDE), "WEBP", save_all=True, append_images=[noise(SIDE, SIDE, mode="L")]),
    "is cut off": JPEG[:-100],
    "premature end of data segment": JPEG[:-100] + JPEG[-2:],
    "Corrupt JPEG data": with_trailer(JPEG[:-100], PICTURE),
    "60000 x 60000 pixels, and the limit is 134217728": png(60000, 60000, 8, 2, []),
    "cannot hold 10000 x 10000 pixels": png(10000, 10000, 8, 2, []),
    "at most 200 times the other": png(1, 201, 8, 0, [b"\0"] * 201),
    "Not enough image data": png(SIDE, SIDE, 8, 0, [b"\0" * SIDE]),
}


@pytest.mark.parametrize("cause", BAD_IMAGES)
def test_a_bad_image_is_named_with_its_cause(bitmill, siglip, tmp_path, cause):
    (path := tmp_path / "photo.jpg").write_bytes(BAD_IMAGES[cause])
    assert cause in bitmill.error("embed", siglip, "--image", path, "--device", "ref")


def test_the_server_takes_only_data_and_a_bad_image_fails_alone(tmp_path):
    cat, dog = noise(48, 40), noise(48, 40, 1)
    (path := tmp_path / "cat.png").write_bytes(saved(cat))
    with Server(Seer(tmp_path / "model", "qwen3_vl").path, device="ref") as server:

        def refusal(*content):
            return error_of(*server.request(CHAT, {"messages": [{"role": "user", "content": list(content)}]}), 400)[0]

        for url in (f"{server.url}/health", path.as_uri(), str(path)):
            assert "must be a data: URL" in refusal({"type": "image_url", "image_url": {"url": url}})
            assert "no address is opened" in refusal({"type": "image", "source": {"type": "url", "url": url}})
        assert "base64" in refusal({"type": "image_url", "image_url": {"url": "data:image/png;base64,@@"}})
        assert "image 2 is cut off" in refusal(*user(cat, saved(cat)[:-20])["content"])
        assert "image 1 cannot be decoded" in refusal(*user(saved(cat)[:90] + saved(dog)[90:])["content"])
        assert "101 images; the limit is 100" in refusal(*user(noise(1, 1))["content"] * 101)
        assert "prompt is too long" in refusal(*user(cat)["content"] * 20)
        assert server.answer(CHAT, {"messages": [user(cat)], "max_tokens": 1})["usage"]["completion_tokens"] == 1
