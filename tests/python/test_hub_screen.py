"""What a family's table rules out is refused before the weights are downloaded."""

import json

import pytest
from mock_hub import REPO
from test_hub import hub  # noqa: F401

LLAMA = {"model_type": "llama", "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "windmill"}, "'windmill' is not supported"),
        (LLAMA | {"hidden_act": "relu2"}, "hidden_act"),
        (LLAMA | {"rope_scaling": {"type": "dynamic"}}, "dynamic"),
    ],
    ids=str,
)
def test_by_its_config(bitmill, hub, tmp_path, config, cause):  # noqa: F811
    hub.files = {"config.json": json.dumps(config).encode(), "model.safetensors": bytes(1000)}
    assert cause in bitmill.error("run", REPO, "-p", "hi", "--device", "ref")
    assert cause in bitmill.error("quantize", REPO, tmp_path / "out", "--format", "Q8_0")
    assert not [r for r in hub.requests if r.method == "GET" and r.path.endswith(".safetensors")]


def test_by_what_it_would_be_converted_to(bitmill, hub, tmp_path):  # noqa: F811
    hub.files = {"config.json": b'{"model_type": "bert"}', "model.safetensors": bytes(1000)}
    assert "cannot be converted" in bitmill.error("quantize", REPO, tmp_path / "out", "--format", "mlx-4")
    assert not [r for r in hub.requests if r.method == "GET" and r.path.endswith(".safetensors")]
