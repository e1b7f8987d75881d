"""`quantize` writes its output whole or not at all, in bounded memory, and harms nothing else."""

import json
import math
import os
import resource
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import gguf
import numpy as np
import pytest
from chat_folder import write_chat_folder
from program import BUILD
from safetensors.numpy import save_file
from stored import write_gguf

both_kinds = pytest.mark.parametrize("kind", ["Q6_K", "mlx-4"])
needs_proc = pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's /proc")


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    write_chat_folder(tmp_path / "model")
    return tmp_path / "model"


def write_hollow_model(folder, vocab):
    """A Llama that is nearly all embedding, in a sparse file of zeros."""
    shapes = {"embed_tokens": [vocab, 256], "norm": [256]}
    shapes |= {f"layers.0.{name}_layernorm": [256] for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": [256, 256] for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": [256, 256] for name in ("gate", "up", "down")}
    header, size = {}, 0
    for name, shape in shapes.items():
        end = size + 2 * math.prod(shape)
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + size)
    config = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 4}))
    return folder


@both_kinds
def test_a_full_disk_leaves_nothing(bitmill, model, tmp_path, kind):
    if kind == "Q6_K":
        (tmp_path / "out").write_text("GGUF, an earlier result")
    before = contents(tmp_path)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    message = bitmill.error("quantize", model, tmp_path / "out", "--format", kind, preexec_fn=limit)
    assert "cannot write" in message
    assert "File too large" in message
    assert contents(tmp_path) == before


@needs_proc
@both_kinds
@pytest.mark.parametrize(("blow", "code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 1)])
def test_a_kill_leaves_nothing(bitmill, tmp_path, kind, blow, code):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no unnamed files")
    model = write_hollow_model(tmp_path / "model", 1 << 21)
    command = [bitmill.path, "quantize", model, tmp_path / "out", "--format", kind, "-t", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while process.poll() is None and int(Path(f"/proc/{process.pid}/io").read_text().split()[3]) < 1 << 20:
            time.sleep(0.01)  # until it has written a megabyte
        process.send_signal(blow)
        assert process.wait() == code
    assert list(tmp_path.iterdir()) == [model]


@needs_proc
@pytest.mark.parametrize("command", ["quantize", "logits"])
def test_a_model_that_is_cut_while_it_is_read(bitmill, tmp_path, command):
    model = write_hollow_model(tmp_path / "model", 1 << 19)
    weights, output = model / "model.safetensors", tmp_path / "out"
    options = [output, "--format", "Q8_0"]
    if command == "logits":
        options = ["--ids", "1", "-o", output, "--device", "cpu", "--quantize", "Q8_0"]
    with subprocess.Popen([bitmill.path, command, model, *options, "-t", "1"], stderr=subprocess.PIPE) as process:
        while str(weights) not in Path(f"/proc/{process.pid}/maps").read_text():
            assert process.poll() is None
            time.sleep(0.001)
        os.truncate(weights, 0)
        lines = process.communicate()[1].decode().splitlines()
    assert process.returncode == 1
    assert len(lines) == 1
    assert lines[0].startswith(f"error: {weights} was cut")
    assert not output.exists()


@pytest.mark.skipif("-fsanitize" in (BUILD / "CMakeCache.txt").read_text(), reason="a sanitizer keeps freed memory")
@needs_proc
def test_memory_stays_far_below_the_largest_tensor(bitmill, tmp_path):
    model = write_hollow_model(tmp_path / "model", 1 << 18)  # 128 MiB
    # A child's peak starts at its parent's, so a small parent stands between.
    peak = "import os, sys; print(os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], {}), 0)[2].ru_maxrss)"
    command = [bitmill.path, "quantize", model, tmp_path / "out", "--format", "Q8_0", "-t", "2"]
    kibibytes = int(subprocess.check_output([sys.executable, "-S", "-c", peak, *command]))
    assert (tmp_path / "out").stat().st_size > 64 << 20
    assert kibibytes < 40 << 10


@both_kinds
def test_threads_do_not_change_the_bytes(bitmill, model, tmp_path, kind):
    for threads in (1, 3):
        (tmp_path / str(threads)).mkdir()
        assert not bitmill("quantize", model, tmp_path / str(threads) / "out", "--format", kind, "-t", threads)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")


def test_the_input_is_never_overwritten(bitmill, model, tmp_path):
    file = tmp_path / "f16.gguf"
    bitmill("quantize", model, file, "--format", "F16")
    (tmp_path / "soft").symlink_to(file)
    (tmp_path / "hard").hardlink_to(file)
    (tmp_path / "alias").symlink_to(model)
    before = contents(tmp_path)
    pairs = [(file, tmp_path / name) for name in ("f16.gguf", "soft", "hard", "model/../f16.gguf")]
    pairs += [(model, tmp_path / "alias" / name) for name in ("", "model.safetensors")]
    for source, output in [*pairs, (tmp_path / "soft", file)]:
        for kind in ("Q8_0", "mlx-4"):
            assert "overwrite the input" in bitmill.error("quantize", source, output, "--format", kind)
    assert "GGUF" in bitmill.error("quantize", model, model / "config.json", "--format", "Q8_0")
    assert contents(tmp_path) == before


def test_only_an_earlier_result_of_the_same_model_is_replaced(bitmill, model, tmp_path):
    other = write_gguf(tmp_path / "other.gguf", {"w.weight": np.ones((2, 32), np.float32)})
    before = other.read_bytes()
    assert "another model" in bitmill.error("quantize", model, other, "--format", "Q8_0")
    assert other.read_bytes() == before
    for kind in ("F16", "Q8_0"):
        bitmill("quantize", model, tmp_path / "out", "--format", kind)
        assert kind in json.loads(bitmill("inspect", tmp_path / "out", "--json"))["formats"]


def test_a_model_that_cannot_be_opened_is_not_taken_for_a_damaged_one(bitmill, model, tmp_path):
    write_gguf(tmp_path / "m.gguf", {name: np.ones((2, 32), np.float32) for name in "ab"}, split_max_tensors=1)
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    (tmp_path / "later.gguf").write_bytes(b"GGUF\4\0\0\0" + bytes(99))
    before = contents(tmp_path)
    for name in "m-00001-of-00002.gguf", "later.gguf":
        assert "another model" in bitmill.error("quantize", model, tmp_path / name, "--format", "Q8_0")
    assert contents(tmp_path) == before


def test_what_lies_at_the_output(bitmill, model, tmp_path):
    folder, file, link = tmp_path / "folder", tmp_path / "folder" / "notes", tmp_path / "link"
    folder.mkdir()
    file.write_text("precious")
    link.symlink_to(file)
    os.mkfifo(tmp_path / "pipe")
    before = contents(tmp_path)
    for output, kind, cause in [
        (folder, "mlx-4", "not an empty folder"),
        (file, "mlx-4", "not an empty folder"),
        (file, "Q8_0", "not a GGUF file"),
        (link, "Q8_0", "not a GGUF file"),
        (folder, "Q8_0", "not a regular file"),
        (tmp_path / "pipe", "Q8_0", "not a regular file"),
        (tmp_path / "absent" / "out", "Q8_0", "No such file"),
        (tmp_path / "absent" / "out", "mlx-4", "No such file"),
    ]:
        assert cause in bitmill.error("quantize", model, output, "--format", kind)
    assert contents(tmp_path) == before

    file.write_text("GGUF, an earlier result")
    bitmill("quantize", model, link, "--format", "Q8_0")
    assert link.is_symlink()
    assert file.read_bytes().startswith(b"GGUF")
    file.unlink()
    bitmill("quantize", model, ".", "--format", "mlx-4", cwd=folder)
    names = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    assert sorted(path.name for path in folder.iterdir()) == names


@pytest.mark.parametrize(
    ("name", "value", "kind", "cause"),
    [
        ("mlp.down_proj", np.nan, "Q8_0", "blk.0.ffn_down.weight: cannot quantize: row 5 holds NaN or infinity"),
        ("mlp.down_proj", -np.inf, "mlx-4", "down_proj.weight: cannot quantize: row 5 holds NaN or infinity"),
        ("input_layernorm", np.nan, "Q8_0", "blk.0.attn_norm.weight: cannot quantize: row 0 holds NaN"),
        ("mlp.up_proj", 1e5, "F16", "blk.0.ffn_up.weight: a weight in row 5 is too large for F16"),
        ("mlp.up_proj", 1e30, "Q4_0", "too large for Q4_0"),
    ],
)
def test_weights_that_cannot_be_stored(bitmill, model, tmp_path, name, value, kind, cause):
    weights = write_chat_folder(model)
    weights[f"model.layers.0.{name}.weight"][5] = value
    save_file(weights, model / "model.safetensors")
    assert cause in bitmill.error("quantize", model, tmp_path / "out", "--format", kind)
    assert list(tmp_path.iterdir()) == [model]


def test_a_matrix_that_would_vanish_is_refused(bitmill, model, tmp_path):
    weights = write_chat_folder(model)
    weights["model.layers.0.mlp.up_proj.weight"] *= 2.0**-20
    save_file(weights, model / "model.safetensors")
    message = bitmill.error("quantize", model, tmp_path / "out", "--format", "Q8_0")
    assert "blk.0.ffn_up.weight: no weight is above" in message
    assert list(tmp_path.iterdir()) == [model]


@both_kinds
def test_quantized_input_is_refused(bitmill, model, tmp_path, kind):
    bitmill("quantize", model, tmp_path / "once", "--format", kind)
    undecoded = (np.zeros((2, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)
    for source in (tmp_path / "once", write_gguf(tmp_path / "iq2.gguf", {"w.weight": undecoded})):
        assert "already quantized" in bitmill.error("quantize", source, tmp_path / "twice", "--format", kind)


def test_bad_command_lines(bitmill, model, tmp_path):
    def error(*options, code=1):
        return bitmill.error("quantize", model, tmp_path / "out", *options, code=code)

    assert "--format" in error(code=2)
    assert "Q4_K_M" in error("--format", "Q9")
    assert "unknown format" in error("--format", "mlx-7")
    assert "32, 64 or 128" in error("--format", "mlx-4", "--group", 48)
    assert "only MLX" in error("--format", "Q8_0", "--group", 64)
    assert list(tmp_path.iterdir()) == [model]
