"""What released versions wrote opens whole. tests/fixtures/write.py made the files, with those versions' builds."""

import json

import numpy as np
import pytest
import torch
from package import bitmill as package
from program import ROOT
from stored_data import OUTPUTS, contents_of

RELEASES = sorted(ROOT.glob("tests/fixtures/[0-9]*"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def assert_close(actual, expected):
    """Within what docs/api.md allows `ref`."""
    assert actual.shape == expected.shape
    assert np.linalg.norm(np.asarray(actual) - expected) <= 1e-5 * np.linalg.norm(expected)


def test_the_first_release_with_stored_formats_is_here():
    assert "0.2.0" in [folder.name for folder in RELEASES]


@each_release
@pytest.mark.parametrize("name", OUTPUTS)
def test_what_quantize_wrote(bitmill, tmp_path, release, name):
    facts, logits = contents_of(bitmill, release / name, tmp_path)
    assert facts == json.loads((release / f"{name}.json").read_text())
    assert_close(logits, np.load(release / f"{name}.logits.npy"))


@each_release
@pytest.mark.parametrize("file", ["state_dict.pt", "layers.pt"])
def test_what_pytorch_saved(release, file):
    from bitmill.torch import Linear

    if file == "layers.pt":
        layers = torch.load(release / file, weights_only=False)
    else:
        shapes = {"gguf": 4, "mlx": 4, "joined": 8, "gated": 4}
        blank = {name: package.quantize(torch.zeros(rows, 256), "Q8_0") for name, rows in shapes.items()}
        layers = torch.nn.ModuleDict({n: Linear(w, torch.zeros(4) if n == "gguf" else None) for n, w in blank.items()})
        layers.load_state_dict(torch.load(release / file))
    expected = np.load(release / "layers.npz")
    x = torch.from_numpy(expected["x"])
    assert [layer.weight.format for layer in layers.values()] == ["Q4_K", "mlx-4-g64-f16", "Q4_K+Q6_K", "mlx-4-g64-f16"]
    for name, layer in layers.items():
        assert_close(package.matmul(x, layer.weight.to("ref"), bias=layer.bias), expected[name])
        assert torch.equal(layer(x), package.matmul(x, layer.weight, bias=layer.bias))
    for name in ("gguf", "mlx"):
        np.testing.assert_array_equal(package.dequantize(layers[name].weight.to("ref")), expected[f"{name}.weight"])
