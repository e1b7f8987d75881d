"""A cut-off, corrupt or absurd file gets one line that names the cause, and exit 1, in bounded time and memory."""

import json
import os
import struct
import sys

import mlx.core as mx
import numpy as np
import pytest
from program import SANITIZED, Program
from stored import mlx_layer, write_gguf, write_mlx

U32, STRING, ARRAY = 4, 8, 9  # GGUF's value types
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def tensor(axes, kind=0, offset=0, name=b"w"):
    return text(name) + struct.pack(f"<I{len(axes)}QIQ", len(axes), *axes, kind, offset)


def safetensors(data=bytes(8), **changes):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes
    return text(json.dumps({"w": entry}).encode()) + data


IMPOSTORS = {
    "is empty": b"",
    "Git LFS pointer": LFS_POINTER,
    "HTML page": b"\n<!DOCTYPE html><html><body>502 Bad Gateway</body></html>",
    "PyTorch checkpoint": b"PK\x03\x04" + bytes(100),
}
BAD_GGUF = [
    ("not a GGUF file", b"something else entirely"),
    ("old GGML format", b"tjgg" + bytes(100)),
    ("version 1", header(version=1)),
    ("version 4", header(version=4)),
    ("big-endian", header(version=3 << 24)),
    ("tensors; the limit", header(tensors=2**63)),
    ("metadata keys; the limit", header(keys=2**40)),
    ("cut off", header(tensors=2**20)),
    ("bytes in a string", header(keys=1) + struct.pack("<Q", 2**64 - 1)),
    ("unknown type 13", header(keys=1) + key(b"k", 13, b"")),
    ("elements in an array", header(keys=1) + key(b"k", ARRAY, struct.pack("<IQ", U32, 2**62))),
    ("cut off", header(keys=1) + key(b"k", ARRAY, struct.pack("<IQ", STRING, 2**24))),
    ("nest deeper", header(keys=1) + key(b"k", ARRAY, struct.pack("<IQ", ARRAY, 1) * 100_000)),
    ("key \\x1b[2J appears twice", header(keys=2) + key(b"\x1b[2J", U32, bytes(4)) * 2),
    ("general.alignment is 0", header(keys=1) + key(b"general.alignment", U32, bytes(4))),
    ("general.alignment has the wrong type", header(keys=1) + key(b"general.alignment", STRING, text(b"32"))),
    ("one of 3 shards", header(keys=1) + key(b"split.count", U32, struct.pack("<I", 3))),
    ("10001 shards; the limit", header(keys=1) + key(b"split.count", U32, struct.pack("<I", 10_001))),
    ("4097 bytes in a string", header(1) + tensor([1], name=b"w" * 4097) + bytes(99)),
    ("axes for a tensor", header(1) + tensor([1] * 9)),
    ("elements along an axis", header(1) + tensor([2**64 - 1])),
    ("impossible shape", header(1) + tensor([2**32, 2**32])),
    ("impossible shape", header(1) + tensor([2**40, 2**40, 0])),
    ("Q4_K comes in blocks of 256", header(1) + tensor([100], kind=12) + bytes(999)),
    ("not aligned", header(1) + tensor([1], offset=1) + bytes(99)),
    ("bytes before a tensor", header(1) + tensor([1], offset=2**64 - 32) + bytes(99)),
    ("tensor w needs", header(1) + tensor([2**30]) + bytes(99)),
    ("tensor w twice", header(2) + tensor([1]) * 2 + bytes(99)),
    ("tensors v and w overlap", header(2) + tensor([9], name=b"v") + tensor([1], offset=32) + bytes(99)),
    ("tensor w is GGUF type 999", header(1) + tensor([1], kind=999) + bytes(99)),
    ("has no tensor w", header(1) + tensor([1], name=b"v") + bytes(99)),
]
BAD_SAFETENSORS = [
    ("not a GGUF or safetensors file", b"\xff" * 100),
    ("its header needs", struct.pack("<Q", 2**30) + b"{}"),
    ("not valid JSON", text(b'{"w": \xff')),
    ("not a JSON object", text(b"[]")),
    ("levels of JSON nesting", text(b"[" * 100_000)),
    ("JSON values", text(b"[" + b"0," * 2**22 + b"0]")),
    ("tensor w is malformed", text(b'{"w": 1}')),
    ("tensor w is malformed", safetensors(dtype=5)),
    ("not a list of sizes", safetensors(shape=[-2])),
    ("not a list of sizes", safetensors(shape=[1e300])),
    ("not a list of sizes", safetensors(data_offsets=[2**64 - 8, 2**64 - 1])),
    ("impossible shape", safetensors(shape=[2**32, 2**32])),
    ("9 axes", safetensors(shape=[1] * 9)),
    ("bad data_offsets", safetensors(data_offsets=[8, 0])),
    ("bad data_offsets", safetensors(data_offsets=[0])),
    ("F32 of shape [3] needs 12", safetensors(shape=[3])),
    ("tensor w needs", safetensors(data=bytes(7))),
    ("tensor w is F8_E4M3", safetensors(dtype="F8_E4M3", shape=[8])),
]
CASES = [("m.gguf", *case) for case in [*IMPOSTORS.items(), *BAD_GGUF]]
CASES += [("model.safetensors", *case) for case in [*IMPOSTORS.items(), *BAD_SAFETENSORS]]


@pytest.fixture
def refusal(bitmill, tmp_path):
    """The error from decoding a tensor, which must leave the earlier output as it was."""

    def run(model, name="w", *options):
        output = tmp_path / "out.npy"
        output.write_bytes(b"\x93NUMPY earlier")
        message = bitmill.error("inspect", model, "--tensor", name, "-o", output, *options)
        assert output.read_bytes() == b"\x93NUMPY earlier"
        return message

    return run


@pytest.mark.parametrize(("name", "cause", "content"), CASES, ids=[f"{name}: {cause}" for name, cause, _ in CASES])
def test_bad_file(refusal, tmp_path, name, cause, content):
    (tmp_path / name).write_bytes(content)
    message = refusal(tmp_path / name)
    assert cause in message
    assert name in message


@pytest.fixture(params=["gguf", "mlx"])
def good_file(request, tmp_path):
    if request.param == "gguf":
        return write_gguf(tmp_path / "m.gguf", {"w.weight": np.ones((2, 8), np.float32)}, keys={"k": ["a", "bc"]})
    arrays, _ = mlx_layer("w", mx.ones((1, 32)), bits=2, group_size=32)
    return write_mlx(tmp_path / "m", arrays, {"quantization": {"bits": 2, "group_size": 32}}) / "model.safetensors"


def test_cut_off_anywhere(refusal, good_file):
    whole = good_file.read_bytes()
    for size in range(len(whole) - 1, 3, -5):
        good_file.write_bytes(whole[:size])
        assert "cut off" in refusal(good_file)


def test_a_changed_byte_never_crashes(bitmill, good_file, tmp_path):
    whole = good_file.read_bytes()
    rng = np.random.default_rng(0)
    codes = set()
    for _ in range(100):
        changed = bytearray(whole)
        changed[rng.integers(len(whole))] = rng.choice([0, 1, ord("9"), 0x7F, 0x80, 0xFF])
        good_file.write_bytes(changed)
        arguments = ["inspect", good_file, "--tensor", "w.weight", "-o", tmp_path / "o.npy"]
        result = bitmill.run(*arguments, capped=True)
        assert result.stderr.count(b"\n") == result.returncode
        codes.add(result.returncode)
    assert codes == {0, 1}


def test_missing_and_misplaced_gguf_shards(refusal, tmp_path):
    write_gguf(tmp_path / "m.gguf", {name: np.ones(4, np.float32) for name in "uvw"}, split_max_tensors=1)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    second.unlink()
    assert "m-00002-of-00003.gguf is missing (shard 2 of 3)" in refusal(third)
    second.write_bytes(third.read_bytes())
    assert "is not shard 2 of 3" in refusal(first)


@pytest.mark.parametrize(
    ("cause", "files"),
    [
        ("holds no model", {}),
        ("holds no weights", {"config.json": b"{}", "pytorch_model.bin": b"PK"}),
        ("holds 2 GGUF models", {"a.gguf": header(), "b.gguf": header()}),
        ("config.json is not valid JSON", {"config.json": b'{"a": '}),
        ("config.json is not a JSON object", {"config.json": b"[]"}),
        ("config.json is a Git LFS pointer", {"config.json": LFS_POINTER}),
        ("quantization in config.json is malformed", {"config.json": b'{"quantization": {"bits": "four"}}'}),
        ("-1e+300 is not a whole number", {"config.json": b'{"quantization": {"bits": -1e300}}'}),
        ("00001-of-00002.safetensors is missing", {"model-00002-of-00002.safetensors": safetensors()}),
        ("tensor w twice", {"model.safetensors": safetensors(), "model-old.safetensors": safetensors()}),
        ("gone.safetensors is missing", {"model.safetensors.index.json": b'{"weight_map": {"w": "gone.safetensors"}}'}),
        ("outside its folder", {"model.safetensors.index.json": b'{"weight_map": {"w": "../x.safetensors"}}'}),
        ("outside its folder", {"model.safetensors.index.json": b'{"weight_map": {"w": "/x.safetensors"}}'}),
        ("index.json is malformed", {"model.safetensors.index.json": b"{}"}),
    ],
)
def test_bad_folder(refusal, tmp_path, cause, files):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("cause", "config", "dropped"),
    [
        ("does not match its arrays", {"quantization": {"bits": 8, "group_size": 64}}, None),
        ("does not match its arrays", {"quantization": {"mode": "mxfp4"}}, None),
        ("7 bits in groups of 64 by config.json, which is not supported", {"quantization": {"bits": 7}}, None),
        ("biases absent", {"quantization": {"bits": 4}}, "w.biases"),
        ("w.scales is missing", {"quantization": {"bits": 4}}, "w.scales"),
        ('quantized by "hqq"', {"quantization_config": {"quant_method": "hqq", "bits": 4}}, "w.weight"),
    ],
)
def test_bad_mlx_layer(refusal, tmp_path, cause, config, dropped):
    arrays, _ = mlx_layer("w", mx.ones((2, 128)), bits=4, group_size=64)
    arrays.pop(dropped, None)
    assert cause in refusal(write_mlx(tmp_path / "m", arrays, config), "w.weight")


def test_too_many_tensors_over_all_shards(refusal, tmp_path):
    empty = np.frombuffer(tensor([], name=b"four", kind=999), np.uint8)
    for number, count in enumerate([1, 2**20]):
        tensors = np.tile(empty, (count, 1))
        tensors[:, 8:12] = np.arange(count, dtype=np.uint32)[:, None].view(np.uint8)
        keys = key(b"split.count", U32, struct.pack("<I", 2)) + key(b"split.no", U32, struct.pack("<I", number))
        (tmp_path / f"m-0000{number + 1}-of-00002.gguf").write_bytes(
            header(count, 2) + keys + tensors.tobytes() + bytes(32)
        )
    assert "limit of 1048576 tensors" in refusal(tmp_path)


def test_json_that_is_too_large(refusal, tmp_path):
    (tmp_path / "config.json").write_text("{")
    os.truncate(tmp_path / "config.json", 2**27 + 1)
    assert "limit of 134217728 bytes of JSON" in refusal(tmp_path)


@pytest.mark.skipif(SANITIZED, reason="a sanitizer runs without the caps")
def test_the_caps_are_in_force():
    python = Program()
    python.path = sys.executable
    assert python.run("-Sc", "import mmap; mmap.mmap(-1, 2 * 10**9, mmap.MAP_PRIVATE)", capped=True).returncode == 1
    assert python("-Sc", "import resource as r; print(*r.getrlimit(r.RLIMIT_CPU))", capped=True) == "5 5\n"


def test_paths_that_are_no_file(refusal, tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent.gguf")
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "model.safetensors"])
def test_a_pipe_in_a_folder_is_not_waited_for(refusal, tmp_path, name):
    os.mkfifo(tmp_path / name)
    assert f"{name} is not a regular file" in refusal(tmp_path)


def test_tied_tensors_may_share_their_bytes(bitmill, tmp_path):
    (tmp_path / "m.gguf").write_bytes(header(2) + tensor([9], name=b"v") + tensor([9]) + bytes(99))
    assert json.loads(bitmill("inspect", tmp_path / "m.gguf", "--json"))["parameters"] == 18


@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN or infinity"), (1e30, "too large for Q4_K")])
def test_weights_that_cannot_be_quantized(refusal, tmp_path, value, cause):
    model = write_gguf(tmp_path / "m.gguf", {"w": np.full((2, 256), value, np.float32)})
    assert cause in refusal(model, "w", "--quantize", "Q4_K")


def test_an_array_replaces_only_an_earlier_array(bitmill, good_file, tmp_path):
    command = ["inspect", good_file, "--tensor", "w.weight", "-o"]
    (tmp_path / "notes").write_text("precious")
    (tmp_path / "link.npy").symlink_to("notes")
    for name in ("notes", "link.npy"):
        assert "is not a .npy file" in bitmill.error(*command, tmp_path / name)
    assert (tmp_path / "notes").read_text() == "precious"
    np.save(tmp_path / "earlier.npy", np.zeros(1))
    bitmill(*command, tmp_path / "earlier.npy")
    assert bitmill.run(*command, "/dev/stdout").stdout == (tmp_path / "earlier.npy").read_bytes()
    assert np.load(tmp_path / "earlier.npy").size > 1


def test_the_output_never_replaces_the_model(bitmill, good_file):
    whole = good_file.read_bytes()
    for model in (good_file, good_file.parent):
        assert "is not a .npy file" in bitmill.error("inspect", model, "--tensor", "w.weight", "-o", good_file)
    assert good_file.read_bytes() == whole
