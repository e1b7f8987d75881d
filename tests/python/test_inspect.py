"""`inspect` says what a model holds and needs, or why it cannot run."""

import json

import pytest
from chat_folder import CONTEXT, WIDTH, write_chat_folder


def report(bitmill, model, *options):
    return json.loads(bitmill("inspect", model, "--json", *options))


def test_sizes_and_memory(bitmill, tmp_path):
    weights = write_chat_folder(tmp_path)
    size = sum(array.nbytes for array in weights.values())
    found = report(bitmill, tmp_path, "--device", "cpu")
    assert (found["architecture"], found["problem"]) == ("llama", None)
    assert found["formats"] == {"F32": {"tensors": len(weights), "parameters": size // 4, "bytes": size}}
    assert {tensor["name"]: tuple(tensor["shape"]) for tensor in found["tensors"]} == {
        name: array.shape for name, array in weights.items()
    }
    rope = 256  # the frequencies, padded
    scales = 2 * 8  # two heads, whose keys and values have a float each
    assert found["memory"] == {
        "weight_bytes": size + rope,
        "kv_bytes_per_token": 2 * WIDTH * 2 + scales,
        "context": CONTEXT,
        "kv_bytes": (2 * WIDTH * 2 + scales) * CONTEXT,
    }

    smaller = report(bitmill, tmp_path, "--quantize", "Q8_0", "-c", 16)["memory"]
    assert smaller["context"] == 16
    quantized = sum(array.size // 32 * 34 if array.ndim == 2 else array.nbytes for array in weights.values())
    assert smaller["weight_bytes"] == quantized + rope


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "windmill"}, "windmill"),
        ({"intermediate_size": 2 * WIDTH}, "mlp.gate_proj.weight"),
        ({"num_hidden_layers": 2}, "model.layers.1."),
    ],
)
def test_a_model_that_cannot_run(bitmill, tmp_path, change, cause):
    write_chat_folder(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    found = report(bitmill, tmp_path)
    assert found["memory"] is None
    assert cause in found["problem"]
    assert cause in bitmill("inspect", tmp_path)
    assert cause in bitmill.error("logits", tmp_path, "--ids", 1, "-o", tmp_path / "o.npy", "--device", "ref")


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("tokenizer.json", '{"model": {"type": "Windmill", "vocab": {"a": 0}}}', "Windmill"),
        ("tokenizer.json", None, "tokenizer"),
        ("generation_config.json", "{", "generation_config.json"),
    ],
)
def test_a_model_that_cannot_take_text(bitmill, tmp_path, file, text, cause):
    write_chat_folder(tmp_path)
    (tmp_path / file).write_text(text) if text else (tmp_path / file).unlink()
    assert cause in report(bitmill, tmp_path)["problem"]
    assert cause in bitmill("inspect", tmp_path)
    assert cause in bitmill.error("run", tmp_path, "-p", "hi", "--device", "ref")


def test_a_tensor_needs_an_output(bitmill, tmp_path):
    assert "go together" in bitmill.error("inspect", tmp_path, "--tensor", "w", code=2)
