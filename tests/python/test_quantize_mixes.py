"""From GGUF to GGUF: which type each tensor gets, and that everything else stays."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
from stored import write_gguf

MIXES = [
    "Q2_K",
    "Q3_K_S",
    "Q3_K_M",
    "Q3_K_L",
    "IQ3_S",
    "IQ3_M",
    "IQ4_XS",
    "IQ4_NL",
    "Q4_0",
    "Q4_1",
    "Q4_K_S",
    "Q4_K_M",
    "Q5_0",
    "Q5_1",
]
MIXES += ["Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0", "F16", "BF16", "F32"]
SHAPES = {
    "plain": {},
    "narrow": {"width": 96, "tied": True, "kv_heads": 1},
    "odd": {"width": 40},
    "experts": {"experts": 8, "layers": 8},
    "deep": {"layers": 80, "kv_heads": 1},
}


def write_llama(path, layers=16, width=256, kv_heads=4, experts=0, tied=False):
    """The choices go by names and row lengths, so two rows stand for each matrix."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(64)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(256)
    writer.add_head_count(4)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(min(experts, 2))
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(2)
    names = ["attn_q", "attn_k", "attn_v", "attn_output", "attn_norm"]
    names += ["ffn_gate_inp", "ffn_up_exps", "ffn_down_exps"] if experts else ["ffn_up", "ffn_down"]
    random = np.random.default_rng(0)
    for name in ["token_embd", *([] if tied else ["output"]), *(f"blk.{i}.{n}" for i in range(layers) for n in names)]:
        shape = (width,) if "norm" in name else (experts, 2, width) if "exps" in name else (2, width)
        writer.add_tensor(f"{name}.weight", random.standard_normal(shape, np.float32) / 16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(bitmill, model, mix):
    bitmill("quantize", model, model.with_name("out.gguf"), "--format", mix, "-t", 1)
    return gguf.GGUFReader(model.with_name("out.gguf"))


def types_of(reader):
    return {tensor.name.removesuffix(".weight"): tensor.tensor_type.name for tensor in reader.tensors}


def distance(reader, source):
    exact = {tensor.name: tensor.data for tensor in source.tensors}
    return np.sqrt(sum(np.sum((gguf.dequantize(t.data, t.tensor_type) - exact[t.name]) ** 2) for t in reader.tensors))


@pytest.mark.parametrize(
    ("shape", "mix", "expected"),
    [
        ("plain", "q4_k", {"token_embd": "Q4_K", "output": "Q6_K", "blk.0.attn_q": "Q4_K", "blk.0.attn_norm": "F32"}),
        (
            "plain",
            "Q4_K_M",
            {f"blk.{i}.attn_v": "Q6_K" if i in (0, 1, 4, 7, 10, 13, 14, 15) else "Q4_K" for i in range(16)},
        ),
        ("plain", "Q3_K_M", {"blk.0.ffn_down": "Q5_K", "blk.1.ffn_down": "Q4_K", "blk.1.attn_v": "Q5_K"}),
        ("plain", "Q2_K", {"blk.3.attn_v": "Q3_K", "blk.3.attn_output": "Q3_K", "blk.3.ffn_up": "Q2_K"}),
        ("plain", "Q8_0", {"output": "Q8_0"}),
        ("narrow", "Q2_K", {"token_embd": "Q8_0", "blk.3.attn_v": "Q5_0", "blk.3.ffn_up": "Q4_0"}),
        ("narrow", "IQ4_XS", {"blk.3.attn_v": "Q5_1", "blk.3.ffn_up": "IQ4_NL"}),
        ("odd", "Q4_K_M", {"output": "F16", "blk.0.attn_q": "F16"}),
        ("experts", "Q4_K_M", {"blk.1.attn_k": "Q8_0", "blk.1.ffn_gate_inp": "F32", "blk.0.ffn_down_exps": "Q6_K"}),
    ],
)
def test_choices(bitmill, tmp_path, shape, mix, expected):
    assert (
        expected.items() <= types_of(quantized(bitmill, write_llama(tmp_path / "m.gguf", **SHAPES[shape]), mix)).items()
    )


def test_every_mix_decodes_and_names_itself(bitmill, tmp_path):
    model = write_llama(tmp_path / "m.gguf", layers=1)
    assert ", ".join(MIXES) in bitmill.error("quantize", model, tmp_path / "out", "--format", "Q9")
    source = gguf.GGUFReader(model)
    size = np.sqrt(sum(np.sum(tensor.data**2) for tensor in source.tensors))
    for mix in MIXES:
        reader = quantized(bitmill, model, mix)
        assert gguf.LlamaFileType(reader.fields["general.file_type"].contents()).name.endswith(f"_{mix}")
        bits = 8 if "F" in mix else int(mix.lstrip("IQ")[0])
        assert distance(reader, source) / size < 1.5 * 2**-bits


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama-quantize on PATH")
@pytest.mark.parametrize("shape", ["plain", "narrow", "experts", "deep"])
def test_against_llama_quantize(bitmill, tmp_path, shape):
    model = write_llama(tmp_path / "m.gguf", **SHAPES[shape])
    source = gguf.GGUFReader(model)
    for mix in ["Q2_K", "Q3_K_M", "Q4_K_M", "IQ4_XS"] if shape == "deep" else MIXES[:-1]:
        subprocess.run(["llama-quantize", model, tmp_path / "peer.gguf", mix, "1"], check=True, capture_output=True)
        ours, peer = quantized(bitmill, model, mix), gguf.GGUFReader(tmp_path / "peer.gguf")
        assert types_of(ours) == types_of(peer), mix
        assert distance(ours, source) <= 1.02 * distance(peer, source), mix


def test_any_architecture_keeps_its_keys_and_other_tensors(bitmill, tmp_path):
    matrix = np.random.default_rng(0).standard_normal((3, 4, 64)).astype(np.float16)
    kept = {"table.weight": np.arange(64, dtype=np.int32).reshape(2, 32), "blk.0.ssm_conv1d.weight": matrix}
    kept |= {"w.bias": matrix, "scalar": np.ones(1, np.float32)}
    keys = {"texts": ["a", "", "é"], "nested": [[1, 2], [3]], "flags": [True, False], "reals": [0.5]}
    write_gguf(tmp_path / "m.gguf", kept | {"w.weight": matrix}, keys=keys, split_max_tensors=2)
    write_gguf(tmp_path / "aligned.gguf", kept | {"w.weight": matrix}, alignment=256, keys=keys)
    for model in (tmp_path / "m-00002-of-00003.gguf", tmp_path / "aligned.gguf"):
        reader = quantized(bitmill, model, "Q8_0")
        added = {"general.architecture", "general.file_type", "general.quantization_version"}
        assert {name for name in reader.fields if not name.startswith("GGUF.")} == keys.keys() | added
        for name in keys:
            before = gguf.GGUFReader(tmp_path / "aligned.gguf").fields[name]
            assert [bytes(part) for part in reader.fields[name].parts] == [bytes(part) for part in before.parts]
        tensors = {tensor.name: tensor for tensor in reader.tensors}
        for name, array in kept.items():
            np.testing.assert_array_equal(tensors[name].data, array, strict=True)
        np.testing.assert_allclose(
            gguf.dequantize(tensors["w.weight"].data, gguf.GGMLQuantizationType.Q8_0), matrix, atol=0.02
        )
    assert "overwrite the input" in bitmill.error(
        "quantize",
        model.with_name("m-00001-of-00003.gguf"),
        model.with_name("m-00003-of-00003.gguf"),
        "--format",
        "Q8_0",
    )
