"""CLIP and SigLIP against transformers and, through a tower that any changed byte moves, pixels against Pillow's."""

import io
import json
import struct

import numpy as np
import pytest
import torch
import transformers
from model_zoo import TOLERANCE, download, on_every_device
from package import bitmill as package
from PIL import Image, ImageOps
from tiny_vision import SIDE, noise, png, saved, write_embedder

TEXTS = ["The cat's  there, 42!", "thé"]


@torch.no_grad()
def oracle(model, tokenizer, processor, texts, images):
    length = model.config.text_config.max_position_embeddings
    ids = tokenizer(texts, padding="max_length", max_length=length, return_tensors="pt").input_ids
    result = model(input_ids=ids, **processor(images, return_tensors="pt"))
    return result.text_embeds.numpy(), result.image_embeds.numpy()


@on_every_device
@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_random_weights(kind, device, tmp_path):
    images = [noise(51, 37), noise(20, 45, 1)]
    expected = oracle(*write_embedder(tmp_path, kind), TEXTS, images)
    model = package.Model(tmp_path, device=device, threads=1)
    for actual, wanted in zip((model.embed(TEXTS), model.embed_images(images)), expected, strict=True):
        assert np.linalg.norm(actual - wanted, axis=1).max() < TOLERANCE[device]


def test_clip_stretches_an_image_if_its_processor_does(tmp_path):
    oracles = write_embedder(tmp_path, "clip")[:2]
    processor = transformers.CLIPImageProcessorPil(size={"height": SIDE, "width": SIDE + 4}, crop_size=SIDE)
    processor.save_pretrained(tmp_path)
    _, expected = oracle(*oracles, processor, TEXTS, images := [noise(71, 37)])
    assert np.linalg.norm(package.Model(tmp_path, device="ref").embed_images(images) - expected) < TOLERANCE["ref"]


def test_siglips_published_weights(bitmill, tmp_path):
    folder = download("google/siglip-base-patch16-224", tmp_path)
    model = transformers.AutoModel.from_pretrained(folder).eval()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), pad_token="</s>")
    fractal = Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50)
    processor = transformers.SiglipImageProcessorPil.from_pretrained(folder)
    text, image = oracle(model, tokenizer, processor, ["A photo of a Fractal."], [fractal.convert("RGB")])
    (tmp_path / "text").write_text("A photo of a Fractal.")
    fractal.save(tmp_path / "fractal.png")
    for option, name, expected in (("--file", "text", text), ("--image", "fractal.png", image)):
        vector = json.loads(bitmill("embed", folder, option, tmp_path / name, "--device", "cpu", "-t", 1))
        assert np.dot(vector, expected[0]) > 0.999


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_embedder(path := tmp_path_factory.mktemp("siglip"), "siglip")
    return path


@pytest.fixture(scope="module")
def same(folder):
    """Whether two images are the same to the tower, to the bit."""
    model = package.Model(folder, device="ref")
    compare = lambda first, second: np.array_equal(*model.embed_images([first, second]))  # noqa: E731
    changed = (image := noise(SIDE, SIDE)).copy()
    changed.putpixel((3, 4), (image.getpixel((3, 4))[0] ^ 1, *image.getpixel((3, 4))[1:]))
    assert not compare(image, changed)
    return compare


def as_viewed(file):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def square(mode):
    return noise(SIDE, SIDE, mode=mode)


JPEG = saved(square("RGB"), "JPEG")
ORDINARY = {
    "jpeg": JPEG,
    "jpeg, 4:2:2 with restarts": saved(square("RGB"), "JPEG", subsampling=1, restart_marker_rows=1),
    "jpeg, progressive": saved(square("RGB"), "JPEG", progressive=True),
    "jpeg, grey": saved(square("L"), "JPEG"),
    "jpeg, CMYK": saved(square("CMYK"), "JPEG"),
    "jpeg, with a film after it": JPEG + b"\0\0\0\x18ftypmp42\xff\xd8\xff",
    "jpeg, with stray bytes": JPEG.replace(b"\xff\xdb", b"\0\1\xff\xdb", 1),
    "jpeg, padded": JPEG[:-2] + bytes(40) + JPEG[-2:],
    "jpeg, with a scan's fields unset": JPEG.replace(b"\x03\x11\x00\x3f\x00", b"\x03\x11\x00\x00\x00", 1),
    "png, alpha": saved(square("RGBA")),
    "png, grey": saved(square("L")),
    "png, grey and alpha": saved(square("LA")),
    "png, one bit": saved(square("L").convert("1")),
    "png, palette": saved(square("RGB").quantize(16)),
    "png, transparent palette": saved(square("RGBA").quantize(200)),
    "png, transparent colour": saved(square("RGB"), transparency=square("RGB").getpixel((1, 1))),
    "webp": saved(square("RGB"), "WEBP"),
    "webp, alpha": saved(square("RGBA"), "WEBP"),
    "webp, lossless": saved(square("RGBA"), "WEBP", lossless=True),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_is_what_pillow_shows(same, name):
    assert same(ORDINARY[name], as_viewed(ORDINARY[name]))


def test_sixteen_bits_gamma_and_interlacing_change_nothing(same):
    for mode, colour in (("L", 0), ("RGB", 2)):
        rows = [(row.astype(np.uint16) * 257).astype(">u2").tobytes() for row in np.asarray(square(mode))]
        assert same(png(SIDE, SIDE, 16, colour, rows, b"gAMA" + struct.pack(">I", 100_000)), square(mode))
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
    rows = [row.tobytes() for x, y, across, down in passes for row in np.asarray(square("RGB"))[y::down, x::across]]
    assert same(png(SIDE, SIDE, 8, 2, rows, interlaced=True), square("RGB"))


@pytest.mark.parametrize("mode", ["I;16", "I;16L", "I;16B"])
def test_pillows_sixteen_bits_are_not_clipped(same, mode):
    deep = (np.asarray(square("L")).astype(np.uint16) * 256 + 7).astype(">u2" if mode == "I;16B" else "<u2")
    assert same(Image.frombytes(mode, (SIDE, SIDE), deep.tobytes()), square("L"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_an_image_upright(same, kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif[0x112] = orientation
        file = saved(noise(41, 27), kind, exif=exif)
        assert same(file, as_viewed(file))
        assert same(file, Image.open(io.BytesIO(file)))


@pytest.mark.parametrize("resample", [Image.LANCZOS, Image.BILINEAR, Image.BICUBIC])
def test_resizing_gives_pillows_bytes(tmp_path, resample):
    write_embedder(tmp_path, "siglip")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"resample": resample}))
    sizes = [
        (1, 1),
        (SIDE, 77),
        (5, SIDE),
        (3, 500),
        (500, 3),
        *np.random.default_rng(0).integers(2, 200, (25, 2)).tolist(),
    ]
    images = [noise(*size) for size in sizes]
    model = package.Model(tmp_path, device="ref")
    expected = model.embed_images([image.resize((SIDE, SIDE), resample) for image in images])
    assert [
        size for size, a, b in zip(sizes, model.embed_images(images), expected, strict=True) if (a != b).any()
    ] == []
