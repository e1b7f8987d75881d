"""The files of bench/synth_gguf.py, cut down to a few layers."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
from program import ROOT


@pytest.mark.parametrize(
    ("shape", "mix", "layers", "types"),
    [
        (
            "qwen3.5-35b-a3b",
            "Q4_K_M",
            4,
            {"0.attn_qkv": "Q4_K", "2.attn_qkv": "Q6_K", "3.attn_v": "Q6_K", "3.ffn_down_shexp": "Q6_K"},
        ),
        ("glm-4.7-flash", "Q4_K_M", 2, {"0.attn_k_b": "Q5_0", "1.attn_v_b": "Q4_K"}),
        ("qwen3.8-27b", "Q4_K_M", 1, {"0.attn_qkv": "Q4_K", "1.attn_v": "Q6_K", "1.nextn.eh_proj": "Q4_K"}),
        ("qwen3-0.6b", "IQ3_S", 1, {"0.attn_q": "IQ3_S", "0.attn_v": "Q4_K"}),
        ("qwen3-0.6b", "IQ2_XXS", 8, {"0.ffn_down": "Q2_K", "1.ffn_down": "IQ2_XXS", "1.attn_v": "Q4_K"}),
        ("gpt-oss-20b", "MXFP4", 1, {"0.attn_q": "Q8_0", "0.ffn_up_exps": "MXFP4"}),
        ("nemotron3-30b-a3b", "Q4_K_M", 6, {"0.ssm_in": "Q5_0", "0.ssm_out": "Q4_K", "1.ffn_up_exps": "Q5_0"}),
        (
            "gemma4-26b-a4b",
            "Q4_K_M",
            2,
            {"0.ffn_gate_up_exps": "Q4_K", "0.ffn_down_exps": "Q5_0", "1.ffn_down": "Q8_0"},
        ),
    ],
)
def test_a_file_has_the_mix_of_types_and_runs(bitmill, tmp_path, shape, mix, layers, types):
    path, output = tmp_path / "model.gguf", tmp_path / "logits.npy"
    cuts = [
        "--layers",
        str(layers),
        "--vocab",
        "512",
        *(["--experts", "9"] if "-a" in shape else ["--experts", "4"] if "oss" in shape or "glm" in shape else []),
    ]
    subprocess.run([sys.executable, ROOT / "bench/synth_gguf.py", shape, mix, path, *cuts], check=True)
    stored = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert {name: stored[f"blk.{name}.weight"] for name in types} == types
    bitmill("logits", path, "--ids", "5,300,17", "-o", output, "--device", "cpu")
    path.unlink()
    assert 0.5 < np.load(output).std() < 3
