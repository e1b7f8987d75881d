"""Each family in each kind of file, made on first use, with transformers' logits for the same decoded weights."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from tiny_gguf import decode_gguf, gguf_tensors, write_gguf
from tiny_mlx import decode_mlx, write_mlx
from tiny_models import Oracle, config_of, read_weights, write_published, write_weights

TOLERANCE = {"ref": 1e-3, "sim": 1e-2, "cuda": 1e-2, "metal": 1e-2, "cpu": 4e-2}
K_SIZES = {"hidden_size": 256}  # K formats need rows of 256

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
on_every_device = pytest.mark.parametrize("device", ["ref", "cpu", "sim", pytest.param("cuda", marks=needs_gpu)])


@dataclass
class Example:
    path: Path
    oracle: Oracle

    def error(self, bitmill, device, *options, length=None):
        """The relative L2 distance of the program's logits from the oracle's."""
        ids, expected = (part[:length] for part in self.oracle.example())
        actual = logits(bitmill, self.path, ids, "--device", device, *options)
        assert actual.dtype == np.float32
        assert actual.shape == expected.shape
        return distance(actual, expected)

    def check(self, bitmill, device, *options, length=None):
        assert self.error(bitmill, device, *options, length=length) < TOLERANCE[device.split(":")[0]]


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def logits(bitmill, model, ids, *options):
    output = model.parent / "logits.npy"
    bitmill("logits", model, "--ids", ",".join(map(str, ids)), "-o", output, *options)
    return np.load(output)


def download(repo, folder):
    """A published model, linked into `folder` so that nothing is written beside the cached files."""
    try:
        snapshot = snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="onnx/*")
    except OSError as error:
        pytest.skip(f"cannot download {repo}: {error}")
    (folder / "model").symlink_to(snapshot)
    return folder / "model"


def make_example(folder, family, kind, mlx_scheme=None, **changes):
    """`kind` is hf, mlx or a GGUF mix."""
    config = config_of(family, **(K_SIZES if kind == "Q4_K_M" else {}), **changes)
    source = write_published(folder / "hf", config)
    if kind == "hf":
        return Example(source, Oracle(source))
    weights = read_weights(source)
    if kind == "mlx":
        path = write_mlx(folder / "mlx", source, **(mlx_scheme or {}))
        decoded = decode_mlx(path, weights)
    else:
        path = write_gguf(folder / "model.gguf", config, gguf_tensors(config, weights), kind)
        decoded = decode_gguf(path, config, weights)
    return Example(path, Oracle(write_weights(folder / "decoded", config, decoded)))
