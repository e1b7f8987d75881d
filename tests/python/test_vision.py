"""Images in chat: each family's tower against transformers, from each kind of file."""

import functools
import shutil

import numpy as np
import pytest
from llama_cpp_tools import convert, needs_llama_cpp
from mock_hub import REPO, MockHub
from model_zoo import TOLERANCE, logits, needs_gpu
from safetensors.torch import load_file, save_file
from serving import CHAT, Server
from tiny_vision import FAMILIES, FIRST, Seer, noise, saved, user

# On `ref`, whose steps have 128 rows, the first would end within the first image.
PARTS = ("ab" * 54, noise(61, 37), "and", noise(23, 52, 1), "?")
SHORT = ("A", noise(61, 37), "?")


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return functools.cache(lambda name: Seer(tmp_path_factory.mktemp(name), name))


def check(seer, path, device, *options, parts=PARTS, tolerance=None):
    """The logprobs of three tokens' likeliest twenty, by their distance relative to the size of the logits."""
    forced = ord("x") - ord("!")
    request = {"messages": [user(*parts)], "max_tokens": 3, "logit_bias": {forced: 100}}
    with Server(path, "--parallel", 1, "-c", 1024, "--speculate", "off", *options, device=device) as server:
        reply = server.answer(CHAT, request | {"logprobs": True, "top_logprobs": 20})
    length, scores = seer.logits(parts, [forced] * 2)
    assert reply["usage"]["prompt_tokens"] == length
    if path.suffix != ".gguf":  # whose vocabulary is filled up to the model's rows
        scores = scores[:, : FIRST + len(seer.family.markers)]
    expected = scores.log_softmax(-1).topk(20).values.numpy()
    actual = np.array(
        [[top["logprob"] for top in t["top_logprobs"]] for t in reply["choices"][0]["logprobs"]["content"]]
    )
    error = np.sqrt(np.mean((actual - expected) ** 2)) / float(scores.square().mean().sqrt())
    print(f"error {error:.1e}")
    assert error < (tolerance or TOLERANCE[device])


@pytest.mark.parametrize("device", ["ref", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", FAMILIES)
def test_two_images_and_a_step_that_ends_within_one(seer, name, device):
    check(seer(name), seer(name).path, device)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_the_gpus_kernels(seer, name):
    check(seer(name), seer(name).path, "sim", parts=SHORT)


def test_a_tower_is_quantized_with_its_model(seer):
    check(seer("qwen3_vl"), seer("qwen3_vl").path, "cpu", "--quantize", "Q8_0")


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_mlx_has_other_names_and_its_channels_last(seer, name, tmp_path):
    folder = shutil.copytree(seer(name).path, tmp_path / "mlx")
    weights = {
        key.replace("model.visual.", "vision_tower.").replace("model.language_model.", "language_model.model."): (
            value.movedim(1, -1).contiguous() if value.dim() > 3 else value
        )
        for key, value in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors")
    check(seer(name), folder, "ref", parts=SHORT)


@pytest.mark.parametrize("layout", ["published", "outputs first", "mlx"])
def test_qwen3_vls_experts_in_each_layout(bitmill, seer, layout, tmp_path):
    moe = seer("qwen3_vl_moe")
    folder = shutil.copytree(moe.path, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    for name, stack in moe.model.state_dict().items():
        if ".experts." not in name:
            continue
        del weights[name]
        if layout == "mlx":
            roles = name.rpartition(".")[2].split("_")[:-1]
            stem = name.partition("experts")[0] + "switch_mlp"
            pieces = {f"{stem}.{r}_proj.weight": s for r, s in zip(roles, stack.chunk(len(roles), 1), strict=True)}
        else:
            pieces = {name: stack.mT if layout == "published" else stack}
        weights |= {key: piece.contiguous().clone() for key, piece in pieces.items()}
    save_file(weights, folder / "model.safetensors")
    if layout == "published":
        assert "[inputs, outputs]" in bitmill.error("quantize", folder, tmp_path / "model.gguf", "--format", "F32")
        check(moe, folder, "cpu", "--quantize", "Q8_0", parts=SHORT)
    if layout == "outputs first":
        bitmill("quantize", folder, tmp_path / "model.gguf", "--format", "F32", "-t", 1)
        both = [logits(bitmill, path, [5, 9, 2], "--device", "ref") for path in (folder, tmp_path / "model.gguf")]
        np.testing.assert_allclose(*both, atol=1e-5)
    check(moe, folder, "ref", parts=SHORT)


def with_pixels(seer, **settings):
    """A projector file has no place for the processor's limits, so the usual ones apply."""
    usual = object.__new__(Seer)
    usual.__dict__ = seer.__dict__ | {"processor": type(seer.processor)(**seer.family.pixels | settings)}
    return usual


@pytest.fixture(scope="module")
def converted(bitmill, seer, tmp_path_factory):
    @functools.cache
    def gguf(name):
        folder = tmp_path_factory.mktemp("gguf")
        source = shutil.copytree(seer(name).path, folder / "source")
        # The converter knows SigLIP's tensors only by the names that they were published with.
        weights = load_file(source / "model.safetensors")
        if name == "gemma3":
            weights = {key.replace("vision_tower.", "vision_tower.vision_model."): weights[key] for key in weights}
        save_file(weights, source / "model.safetensors")
        convert(source, folder / "mmproj-f32.gguf", "--mmproj")
        bitmill("quantize", source, folder / "model.gguf", "--format", "F32", "-t", 1)
        return folder / "model.gguf"

    return gguf


@needs_llama_cpp
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "gemma3", "gemma4_small"])
def test_llama_cpps_projector_is_found_beside_the_model(seer, converted, name):
    usual = {
        "qwen3_vl": {"size": {"shortest_edge": 256**2, "longest_edge": 4096 * 64}},
        "gemma4_small": {"max_soft_tokens": 280},
    }
    parts = ("A", noise(256, 256) if name == "qwen3_vl" else SHORT[1], "?")
    check(
        with_pixels(seer(name), **usual.get(name, {})), converted(name), "cpu", "-c", 2048, parts=parts, tolerance=1e-3
    )


@needs_llama_cpp
def test_a_hub_name_fetches_the_projector_only_for_images(bitmill, converted, tmp_path, monkeypatch):
    model = converted("gemma3")
    (photo := tmp_path / "photo.png").write_bytes(saved(noise(9, 9)))
    ask = ["-p", "Hi", "-n", 4, "--temp", 0, "--device", "ref"]
    hub = MockHub()
    hub.files = {"m-Q4_K_M.gguf": model.read_bytes(), "mmproj-F32.gguf": b"not the preferred one"}
    hub.files["mmproj-F16.gguf"] = model.with_name("mmproj-f32.gguf").read_bytes()
    hub.adopt(monkeypatch, tmp_path / "hf")
    fetched = lambda: {path.name for path in (tmp_path / "hf").rglob("*.gguf")}  # noqa: E731
    try:
        bitmill("run", REPO, *ask)
        assert fetched() == {"m-Q4_K_M.gguf"}
        assert bitmill("run", REPO, "--image", photo, *ask) == bitmill("run", model, "--image", photo, *ask)
        assert fetched() == {"m-Q4_K_M.gguf", "mmproj-F16.gguf"}
        bitmill("rm", f"{REPO}:Q4_K_M")
        assert not fetched()
    finally:
        hub.close()

    alone = shutil.copy(model, tmp_path)
    assert "no projector file" in bitmill.error("run", alone, "--image", photo, *ask)
    assert "not a projector for this model" in bitmill.error("run", alone, "--mmproj", model, *ask)
    bitmill("run", alone, "--mmproj", model.with_name("mmproj-f32.gguf"), "--image", photo, *ask)
