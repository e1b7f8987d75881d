"""The Python package's weights: from files, from floats and from pickles."""

import ast
import gc
import pickle
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from package import bitmill
from stored import write_gguf

Q5_0 = gguf.GGMLQuantizationType.Q5_0
VALUES = np.random.default_rng(0).standard_normal((3, 16, 256), np.float32)


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def test_a_gguf_file(tmp_path):
    blocks = gguf.quants.quantize(VALUES, Q5_0)
    writer = gguf.GGUFWriter(tmp_path / "w.gguf", "llama")
    writer.add_tensor("stack", blocks, raw_dtype=Q5_0)
    writer.add_tensor("matrix", blocks[1], raw_dtype=Q5_0)
    writer.add_tensor("vector", VALUES[0, 0])
    for write in writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close:
        write()
    file = bitmill.open(tmp_path / "w.gguf")
    assert {name: w.shape for name, w in file.items()} == {
        "stack": (3, 16, 256),
        "matrix": (16, 256),
        "vector": (1, 256),
    }
    assert "other" not in file
    with pytest.raises(KeyError):
        file["other"]
    stack, w = file["stack"], file["matrix"]
    del file
    gc.collect()  # The weights keep the mapping.
    expected = gguf.quants.dequantize(blocks, Q5_0)
    assert (w.format, w.device, w.to("ref").device) == ("Q5_0", "cpu", "ref")
    assert distance(bitmill.dequantize(stack.expert(2)), expected[2]) < 1e-6
    assert distance(bitmill.dequantize(pickle.loads(pickle.dumps(stack))), expected) < 1e-6
    assert distance(bitmill.matmul(VALUES[0], w.to("ref")), VALUES[0] @ expected[1].T) < 1e-5


@pytest.mark.parametrize(("format_name", "limit"), [("F16", 1e-3), ("Q8_0", 1e-2), ("Q4_K", 0.1), ("mlx-4", 0.1)])
def test_quantize(format_name, limit):
    w = bitmill.quantize(VALUES, format_name)
    assert w.shape == VALUES.shape
    assert limit / 10 < distance(bitmill.dequantize(w), VALUES) < limit
    narrow = torch.from_numpy(VALUES[0]).bfloat16()
    decoded = [bitmill.dequantize(bitmill.quantize(source, format_name)) for source in (narrow, narrow.float())]
    np.testing.assert_array_equal(*decoded)


def test_a_stored_state_keeps_opening():
    """As the first version with a Python package wrote it."""
    none = torch.zeros(0, dtype=torch.uint8)
    part = {"format": "F32", "experts": 1, "rows": 1, "cols": 2, "scales": none, "biases": none, "scale": 2.0}
    state = {"parts": [{**part, "codes": torch.tensor([3.0, 4.0]).view(torch.uint8)}], "gate_up": False}
    layer = bitmill.torch.Linear.from_linear(torch.nn.Linear(2, 1), "F16")
    layer.load_state_dict({"bias": torch.tensor([0.5]), "_extra_state": state})
    assert layer(torch.tensor([1.0, 10.0])).tolist() == [86.5]


def test_the_stub_names_what_the_module_has():
    def declared(node):
        named = [getattr(child, "target", child) for child in node.body]
        names = {getattr(child, "name", None) or getattr(child, "id", "_") for child in named}
        return {name for name in names if not name.startswith("_")}

    def present(thing):
        return {name for name in dir(thing) if not name.startswith("_")}

    stub = ast.parse(Path(bitmill.__file__).with_name("_native.pyi").read_text())
    assert declared(stub) == present(bitmill._native)
    for node in stub.body:
        if isinstance(node, ast.ClassDef):
            assert declared(node) == present(getattr(bitmill._native, node.name))


def test_wrong_weights_raise(tmp_path):
    (tmp_path / "cut.gguf").write_bytes(b"GGUF\x03\0\0\0")
    w = bitmill.quantize(VALUES, "Q8_0")
    for error, message, call in [
        (FileNotFoundError, "absent", lambda: bitmill.open(tmp_path / "absent.gguf")),
        (OSError, "cut.gguf", lambda: bitmill.open(tmp_path / "cut.gguf")),
        (ValueError, "unknown format", lambda: bitmill.quantize(VALUES, "Q9")),
        (ValueError, "multiple of 256", lambda: bitmill.quantize(VALUES[..., :32].copy(), "Q4_K")),
        (ValueError, "contiguous", lambda: bitmill.quantize(VALUES[..., :32], "Q8_0")),
        (ValueError, "NaN", lambda: bitmill.quantize(VALUES * np.nan, "Q8_0")),
        (ValueError, "empty", lambda: bitmill.quantize(VALUES[:0], "Q8_0")),
        (ValueError, "codes has 33 bytes", lambda: bitmill.Weight("Q8_0", (1, 32), bytes(33))),
        (TypeError, "integer", lambda: bitmill.Weight("F32", (1, 2), bytes(8), column_order=[1.5, 0])),
        (NotImplementedError, "Q9", lambda: bitmill.Weight("Q9", (1, 32), bytes(34))),
        (ValueError, "unknown device", lambda: w.to("tpu")),
        (RuntimeError, "cuda|NVIDIA", lambda: w.to("cuda:99")),
        (IndexError, "no expert 3", lambda: w.expert(3)),
        (ValueError, "one matrix", lambda: bitmill.torch.Linear(w)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_file_that_is_cut_gives_an_error_and_no_signal(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", {"w": np.ones((256, 256), np.float32)})
    file = bitmill.open(path)
    weight = file["w"]
    path.write_bytes(b"")
    for use in (lambda: weight.to("cpu"), lambda: pickle.dumps(weight), lambda: file["w"]):
        with pytest.raises(OSError, match="was cut"):
            use()
