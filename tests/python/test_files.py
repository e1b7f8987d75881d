"""Unusual but valid checkpoints open, and give the right weights."""

import json
import struct

import gguf
import mlx.core as mx
import numpy as np
import pytest
from stored import assert_same_weights, decoded, mlx_layer, write_gguf, write_mlx

TENSORS = {name: np.arange(15, dtype=np.float32).reshape(3, 5) + ord(name) for name in "abc"}


def assert_holds_tensors(bitmill, model):
    assert [tensor["name"] for tensor in json.loads(bitmill("inspect", model, "--json"))["tensors"]] == list(TENSORS)
    for name, expected in TENSORS.items():
        np.testing.assert_array_equal(decoded(bitmill, model, name), expected)


def write_shards(folder):
    for number, (name, tensor) in enumerate(TENSORS.items(), 1):
        write_mlx(folder, {name: mx.array(tensor)}, name=f"model-{number:05}-of-00003.safetensors")
    return folder


def write_index(folder, files):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict(enumerate(files))}))


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_gguf_alignment(bitmill, tmp_path, alignment):
    assert_holds_tensors(bitmill, write_gguf(tmp_path / "m.gguf", TENSORS, alignment))


def test_gguf_version_2_with_nested_arrays_padding_and_no_extension(bitmill, tmp_path):
    data = write_gguf(tmp_path / "m.gguf", TENSORS, keys={"nested": [["x", "y"], ["z"]]}).read_bytes()
    (tmp_path / "blob").write_bytes(data[:4] + struct.pack("<I", 2) + data[8:] + bytes(1000))
    assert_holds_tensors(bitmill, tmp_path / "blob")


def test_split_gguf_opens_by_any_shard_or_by_its_folder(bitmill, tmp_path):
    (tmp_path / "m").mkdir()
    write_gguf(tmp_path / "m" / "m.gguf", TENSORS, split_max_tensors=2, small_first_shard=True)
    shards = sorted((tmp_path / "m").iterdir())
    assert len(shards) == 3
    for model in [*shards, tmp_path / "m"]:
        assert_holds_tensors(bitmill, model)
        assert json.loads(bitmill("inspect", model, "--json"))["architecture"] == "none"


def test_an_unsupported_tensor_leaves_the_others_readable(bitmill, tmp_path):
    exotic = (np.zeros((2, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)
    model = write_gguf(tmp_path / "m.gguf", {"exotic": exotic, **TENSORS})
    np.testing.assert_array_equal(decoded(bitmill, model, "a"), TENSORS["a"])
    report = json.loads(bitmill("inspect", model, "--json"))
    assert report["formats"]["Q8_K"] == {"tensors": 1, "parameters": 512, "bytes": 584}
    assert "tensor exotic is Q8_K" in bitmill.error("inspect", model, "--tensor", "exotic", "-o", tmp_path / "o.npy")


def test_safetensors_index_hides_a_stray_file(bitmill, tmp_path):
    folder = write_shards(tmp_path / "m")
    write_index(folder, [path.name for path in folder.iterdir()])
    write_mlx(folder, {"a": mx.zeros(2)})
    assert_holds_tensors(bitmill, folder)


def test_safetensors_stale_index_is_ignored(bitmill, tmp_path):
    folder = write_shards(tmp_path / "m")
    write_index(folder, [f"model-{number:05}-of-00009.safetensors" for number in range(1, 10)])
    write_mlx(folder, {"a": mx.zeros(2)}, name="consolidated.safetensors")
    assert_holds_tensors(bitmill, folder)
    assert_holds_tensors(bitmill, folder / "model-00002-of-00003.safetensors")


def test_safetensors_at_an_odd_offset_with_scalar_and_empty_tensors(bitmill, tmp_path):
    header = {"x": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]}}
    header["none"] = {"dtype": "F16", "shape": [4, 0], "data_offsets": [4, 4]}
    text = json.dumps(header).encode().ljust(201)
    (tmp_path / "m.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + struct.pack("<f", 2.5))
    assert decoded(bitmill, tmp_path / "m.safetensors", "x").tolist() == 2.5
    assert decoded(bitmill, tmp_path / "m.safetensors", "none").shape == (4, 0)


def test_config_with_a_byte_order_mark_crlf_and_python_numbers(bitmill, tmp_path):
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"model_type": "NaN",\r\n"limit": [-Infinity, NaN]}')
    assert json.loads(bitmill("inspect", tmp_path, "--json"))["architecture"] == "NaN"


def test_mlx_layers_resolve_one_by_one(bitmill, tmp_path):
    """These have equal shapes in the file wherever bits x group is equal, so only the config tells them apart."""
    schemes = {
        "language_model.model.plain": {"mode": "mxfp4"},
        "language_model.model.router": {"bits": 8, "group_size": 32},
        "language_model.model.narrow": {"bits": 2, "group_size": 128},
        "language_model.model.flagged": {"mode": "mxfp4"},
    }
    quantization = {
        "mode": "mxfp4",
        "bits": 4,
        "group_size": 32,
        "language_model.model.router": {"bits": 8, "group_size": 32},
        "model.language_model.narrow": {"bits": 2, "group_size": 128},
        "language_model.model.flagged": True,
        "float": False,
    }
    weights = mx.random.normal((4, 256), key=mx.random.key(0))
    layers = {name: mlx_layer(name, weights, **scheme) for name, scheme in schemes.items()}
    layers["float"] = {"float.weight": weights}, np.array(weights)
    arrays = {key: array for layer, _ in layers.values() for key, array in layer.items()}
    model = write_mlx(tmp_path / "m", arrays, {"quantization": quantization})
    for name, (_, expected) in layers.items():
        assert_same_weights(decoded(bitmill, model, f"{name}.weight"), expected)
    scales = "language_model.model.router.scales"
    np.testing.assert_array_equal(decoded(bitmill, model, scales), np.array(arrays[scales]))


def test_mlx_without_a_config_opens_only_what_shapes_decide(bitmill, tmp_path):
    weights = mx.random.normal((4, 256), key=mx.random.key(0))
    clear, expected = mlx_layer("clear", weights, bits=5, group_size=64)
    model = write_mlx(tmp_path / "m", clear | mlx_layer("unclear", weights, bits=4, group_size=64)[0])
    assert_same_weights(decoded(bitmill, model, "clear.weight"), expected)
    assert "no config.json" in bitmill.error("inspect", model, "--tensor", "unclear.weight", "-o", tmp_path / "o.npy")


def test_control_characters_in_names_are_escaped(bitmill, tmp_path):
    model = write_gguf(tmp_path / "m.gguf", {"a\x1b[2J\n\x9bé": TENSORS["a"]})
    assert "a\\x1b[2J\\n\\xc2\\x9bé " in bitmill("inspect", model, "-v")
    assert bitmill("inspect", model, "--json").strip().isprintable()
