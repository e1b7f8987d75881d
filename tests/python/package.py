"""The Python package under test, and the devices that PyTorch can feed it on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

bitmill = pytest.importorskip("bitmill", reason="the build has no Python package")
bitmill.set_threads(2)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
MATMUL_ERROR = {"cpu": 1e-2, "cuda": 1e-3}  # docs/api.md, for quantized weights


def weight_of(quantized, device):
    """From a `c_abi.Quantized`, whose values owe nothing to bitmill's decoders."""
    arrays = {name: array.contiguous().view(torch.uint8).numpy() for name, array in quantized.arrays.items()}
    return bitmill.Weight(quantized.format_name, quantized.shape, **arrays, device=device)


def run_script(source, *args):
    environment = {**os.environ, "PYTHONPATH": str(Path(bitmill.__file__).parents[1])}
    command = [sys.executable, "-c", source, *map(str, args)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout
