"""`imatrix` and `quantize --imatrix`: the sums, llama.cpp's files in both directions, and refusals."""

import shutil
import struct
import subprocess
from functools import cache

import gguf
import numpy as np
import pytest
import tiny_qwen3_5
import torch
from model_zoo import on_every_device
from stored import write_gguf
from test_quantize_mixes import types_of, write_llama
from tiny_models import config_of, randomize, write_random

TEXT = "Mills-grind,slowly;but:fine!Water,wind&steam/drive_wheels+gears."  # 64 characters, and each is a token
WINDOW = 32
MODELS = {
    "qwen3_moe": (config_of("qwen3_moe"), randomize),
    "qwen3_5_moe": (tiny_qwen3_5.CONFIGS["qwen3_5_moe"], tiny_qwen3_5.randomize_qwen),
}
needs_llama_imatrix = pytest.mark.skipif(not shutil.which("llama-imatrix"), reason="needs llama.cpp's programs on PATH")


def arrays_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


@pytest.fixture(scope="module")
def example(bitmill, tmp_path_factory):
    """A folder with the model as `hf` and `f32.gguf`, the text, and llama-imatrix's result."""

    @cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        config, fill = MODELS[family]
        write_random(folder / "hf", config, torch.float32, fill)
        bitmill("quantize", folder / "hf", folder / "f32.gguf", "--format", "F32")
        (folder / "text").write_text(TEXT)
        options = ["-c", str(WINDOW), "-b", str(WINDOW), "-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"]
        command = ["llama-imatrix", "-m", "f32.gguf", "-f", "text", "-o", "peer.gguf", "--no-ppl", *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return folder

    return make


def measure(bitmill, folder, model, output, device="ref"):
    bitmill("imatrix", folder / model, "-f", folder / "text", "-o", output, "-c", WINDOW, "--device", device)
    return arrays_of(output)


@needs_llama_imatrix
@pytest.mark.parametrize("model", ["hf", "f32.gguf"])
@pytest.mark.parametrize("family", MODELS)
def test_the_sums_are_those_of_llama_imatrix(bitmill, example, tmp_path, family, model):
    ours = measure(bitmill, example(family), model, tmp_path / "ours.gguf")
    peer = arrays_of(example(family) / "peer.gguf")
    assert any("_exps" in name for name in peer)
    for name, expected in peer.items():
        np.testing.assert_allclose(
            ours[name], expected, rtol=2e-3, atol=1e-4 * expected.max(), err_msg=name, strict=True
        )


@needs_llama_imatrix
@on_every_device
def test_every_device_counts_each_token_once(bitmill, example, tmp_path, device):
    ours = measure(bitmill, example("qwen3_moe"), "hf", tmp_path / "ours.gguf", device)
    assert ours["blk.1.attn_q.weight.counts"].sum() == len(TEXT)
    assert ours["blk.1.ffn_down_exps.weight.counts"].sum() == 3 * len(TEXT)
    name = "blk.0.attn_output.weight.in_sum2"
    np.testing.assert_allclose(ours[name], arrays_of(example("qwen3_moe") / "peer.gguf")[name], rtol=1e-2)


@needs_llama_imatrix
def test_each_program_reads_the_others_file(bitmill, example, tmp_path):
    folder = example("qwen3_moe")
    measure(bitmill, folder, "hf", tmp_path / "ours.gguf")
    command = ["llama-quantize", "--imatrix", "ours.gguf", folder / "f32.gguf", "theirs.gguf", "Q4_0", "1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    bitmill("quantize", folder / "hf", tmp_path / "out.gguf", "--format", "Q4_0", "--imatrix", folder / "peer.gguf")
    for name in ("theirs.gguf", "out.gguf"):
        assert gguf.GGUFReader(tmp_path / name).fields["quantize.imatrix.chunks_count"].contents() == 2


def write_imatrix(path, sums):
    tensors = {f"{name}.in_sum2": values for name, values in sums.items()}
    tensors |= {f"{name}.counts": np.ones((len(values), 1), np.float32) for name, values in sums.items()}
    keys = {"imatrix.datasets": ["text"]}
    return write_gguf(path, tensors, keys=keys)


def write_dat(path, sums):
    entries = (
        struct.pack("<i", len(name)) + name.encode() + struct.pack("<ii", 1, values.size) + values.tobytes()
        for name, values in sums.items()
    )
    path.write_bytes(struct.pack("<i", len(sums)) + b"".join(entries) + struct.pack("<ii4s", 1, 4, b"text"))
    return path


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A model, and sums that differ for each of its columns and experts as widely as a real model's."""
    model = write_llama(tmp_path_factory.mktemp("experts") / "m.gguf", layers=8, experts=4)
    random = np.random.default_rng(1)
    matrices = {name: array for name, array in arrays_of(model).items() if name.startswith("blk") and array.ndim > 1}
    return model, {
        name: np.float32(random.lognormal(0, 1.5, (len(array) if array.ndim == 3 else 1, 256)))
        for name, array in matrices.items()
    }


def weighted_error(path, model, sums):
    exact = arrays_of(model)
    return sum(
        np.sum((gguf.dequantize(t.data, t.tensor_type) - exact[t.name]) ** 2 * sums[t.name][:, None])
        for t in gguf.GGUFReader(path).tensors
        if t.name in sums
    )


@needs_llama_imatrix
@pytest.mark.parametrize("mix", ["Q2_K", "Q3_K_S", "Q4_K_S", "Q5_K_S", "Q6_K", "IQ4_XS", "IQ4_NL", "IQ3_S", "Q4_0"])
def test_important_columns_get_less_error_than_from_llama_quantize(bitmill, experts, tmp_path, mix):
    model, sums = experts
    ours, plain, peer = (tmp_path / name for name in ("ours.gguf", "plain.gguf", "peer.gguf"))
    imatrix = write_dat(tmp_path / "imatrix.dat", sums)
    bitmill("quantize", model, ours, "--format", mix, "--imatrix", imatrix)
    bitmill("quantize", model, plain, "--format", mix)
    subprocess.run(["llama-quantize", "--imatrix", imatrix, model, peer, mix, "1"], check=True, capture_output=True)
    assert types_of(gguf.GGUFReader(ours)) == types_of(gguf.GGUFReader(peer))
    assert weighted_error(ours, model, sums) <= weighted_error(peer, model, sums)
    assert weighted_error(ours, model, sums) < 0.9 * weighted_error(plain, model, sums)


def test_both_kinds_of_file_and_any_threads_give_the_same_weights(bitmill, experts, tmp_path):
    model, sums = experts
    sums = {name: values * np.float32(0 if name == "blk.0.attn_q.weight" else 1e30) for name, values in sums.items()}
    del sums["blk.7.attn_k.weight"]
    results = []
    for threads, write in enumerate((write_imatrix, write_dat), 1):
        options = ["--format", "Q4_K_M", "--imatrix", write(tmp_path / f"imatrix{threads}", sums), "-t", threads]
        assert (
            b"has nothing for blk.7.attn_k.weight" in bitmill.run("quantize", model, tmp_path / "out", *options).stderr
        )
        results.append(arrays_of(tmp_path / "out"))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize(
    ("sums", "cause"),
    [
        ({"blk.0.attn_q.weight": np.ones((1, 128))}, "128 values for blk.0.attn_q.weight, which needs 256"),
        ({"blk.0.ffn_up_exps.weight": np.ones((1, 256))}, "which needs 1024"),
        ({"blk.9.attn_q.weight": np.ones((1, 256))}, "of another model: this one has no blk.9.attn_q.weight"),
        ({"blk.0.attn_q.weight": np.full((1, 256), np.nan)}, "blk.0.attn_q.weight has a sum or a count that is"),
        ({"blk.0.attn_q.weight": -np.ones((1, 256))}, "negative"),
    ],
)
@pytest.mark.parametrize("write", [write_imatrix, write_dat])
def test_a_bad_matrix_is_named_with_its_cause(bitmill, experts, tmp_path, write, sums, cause):
    imatrix = write(tmp_path / "imatrix", {name: np.float32(values) for name, values in sums.items()})
    assert cause in bitmill.error("quantize", experts[0], tmp_path / "out", "--format", "Q4_0", "--imatrix", imatrix)
    assert not (tmp_path / "out").exists()


def test_other_files_are_neither_read_nor_replaced(bitmill, experts, tmp_path):
    model, sums = experts
    before = model.read_bytes()
    (tmp_path / "text").write_text(TEXT)
    (tmp_path / "cut").write_bytes(write_dat(tmp_path / "whole", sums).read_bytes()[:1000])

    def quantize(imatrix, kind="Q4_0"):
        return bitmill.error("quantize", model, tmp_path / "out", "--format", kind, "--imatrix", imatrix)

    assert "is not an importance matrix" in quantize(model)
    assert "is not an importance matrix" in quantize(tmp_path / "text")
    assert "cut" in quantize(tmp_path / "cut").removeprefix(f"error: {tmp_path / 'cut'}")
    assert "only GGUF" in quantize(tmp_path / "whole", "mlx-4")
    assert "is not an importance matrix" in bitmill.error("imatrix", model, "-f", tmp_path / "text", "-o", model)
    assert model.read_bytes() == before
