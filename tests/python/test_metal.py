"""The Metal back end's own code and printed kernels, over a stand-in for Metal. `make metal` runs every case."""

import re

import numpy as np
import pytest
from metal_stand_in import OnStandIn, needs_stand_in
from model_zoo import logits, make_example

pytestmark = needs_stand_in


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("metal")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return make_example(tmp_path_factory.mktemp("dense"), "llama", "Q4_K_M")


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return make_example(tmp_path_factory.mktemp("experts"), "qwen3_moe", "mlx")


def test_some_cases_of_each_kind(folder):
    filters = ["sample/all/", "attention/,int8", "matmul/IQ4_XS/,/k512/", "experts/,out_of_range,borrowed", "rope/"]
    kernels = OnStandIn(folder).selftest(*filters, "sample/checked/,mask", "chain/copy/", "chain/feedback/")
    assert {"apple_matvec", "apple_tiled", "apple_flash_attention", "apple_join_pieces", "sample"} <= kernels


@pytest.mark.parametrize("name", ["dense", "experts"])
def test_a_model_gives_the_references_logits(bitmill, folder, request, name):
    example = request.getfixturevalue(name)
    metal = OnStandIn(folder)
    example.check(metal, "metal")
    assert metal.counts()["bitmill_apple_tiled"] > 0
    ids = example.oracle.example()[0][:5]
    expected = logits(bitmill, example.path, ids, "--device", "ref")
    actual = logits(metal, example.path, ids, "--device", "metal", "--chunk", 1)
    assert np.linalg.norm(actual - expected) < 1e-2 * np.linalg.norm(expected)
    assert metal.counts()["live_objects"] == 0


def test_weights_stay_in_the_file_unless_metal_refuses(folder, dense):
    counts = []
    for fault in ["", "no_mapping"]:
        metal = OnStandIn(folder, fault=fault)
        dense.check(metal, "metal", "--chunk", 1, length=2)
        counts.append(metal.counts())
    size = dense.path.stat().st_size
    assert counts[0]["bytes_in_place"] > 0.95 * size
    assert counts[1]["bytes_allocated"] - counts[0]["bytes_allocated"] > 0.95 * size


def test_a_step_is_one_command_buffer(folder, dense):
    metal = OnStandIn(folder)
    counts = []
    for tokens in [3, 8]:
        metal("bench", dense.path, "--device", "metal", "-p", 0, "-n", tokens, "-r", 1)
        counts.append(metal.counts())
    steps = counts[1]["bitmill_embed"] - counts[0]["bitmill_embed"]
    assert steps >= 5
    assert counts[1]["command_buffers"] - counts[0]["command_buffers"] == steps
    assert counts[1]["libraries"] == counts[0]["libraries"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("no_device", "Metal has no GPU"),
        ("old_gpu", "needs an M1 or later"),
        ("wrong_space", "cannot compile the kernel .*error: .*address_space"),
        ("gpu_error", "the GPU failed: a fault made to order"),
    ],
)
def test_a_failure_is_an_error_with_its_cause(folder, dense, fault, words):
    arguments = ("logits", dense.path, "--ids", "1", "-o", folder / "unused.npy", "--device", "metal")
    assert re.search(words, OnStandIn(folder, fault=fault).error(*arguments))


def test_without_metal_it_is_an_error(bitmill):
    assert "no Metal" in bitmill.error("selftest", "--device", "metal")
    assert bitmill.run("selftest", "--filter", "softmax/", "--size", "tiny").stderr == b""


@pytest.mark.parametrize(
    ("fault", "device"), [("", "metal"), ("idle_gpu", "cpu"), ("gpu_error", "cpu"), ("old_gpu", "cpu")]
)
def test_auto_takes_metal_only_after_a_probe(folder, fault, device):
    result = OnStandIn(folder, fault=fault).run("selftest", "--filter", "chain/feedback/")
    assert result.returncode == 0, result.stderr
    assert result.stdout.decode().startswith(device)
    assert result.stderr.startswith(b"warning: using the CPU and not Metal: ") == (device == "cpu")
