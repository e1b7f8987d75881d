"""The files of bench/synth_gguf.py, cut down to a few layers."""

import subprocess
import sys

import gguf
import numpy as np
import pytest
from program import ROOT


@pytest.mark.parametrize(
    ("shape", "layers", "types"),
    [
        (
            "qwen3.5-35b-a3b",
            4,
            {"0.attn_qkv": "Q4_K", "2.attn_qkv": "Q6_K", "3.attn_v": "Q6_K", "3.ffn_down_shexp": "Q6_K"},
        ),
        ("qwen3.8-27b", 1, {"0.attn_qkv": "Q4_K", "1.attn_v": "Q6_K", "1.nextn.eh_proj": "Q4_K"}),
        ("gemma4-26b-a4b", 2, {"0.ffn_gate_up_exps": "Q4_K", "0.ffn_down_exps": "Q5_0", "1.ffn_down": "Q8_0"}),
    ],
)
def test_a_file_has_the_mix_of_types_and_runs(bitmill, tmp_path, shape, layers, types):
    path, output = tmp_path / "model.gguf", tmp_path / "logits.npy"
    cuts = ["--layers", str(layers), "--vocab", "512", *([] if shape == "qwen3.8-27b" else ["--experts", "9"])]
    subprocess.run([sys.executable, ROOT / "bench/synth_gguf.py", shape, "Q4_K_M", path, *cuts], check=True)
    stored = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert {name: stored[f"blk.{name}.weight"] for name in types} == types
    bitmill("logits", path, "--ids", "5,300,17", "-o", output, "--device", "cpu")
    path.unlink()
    assert 0.5 < np.load(output).std() < 3
