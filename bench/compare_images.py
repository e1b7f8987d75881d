"""Holds bitmill's work on real photos against transformers', with trained weights, in float32 on the CPU.

compare_images.py chat HuggingFaceTB/SmolVLM-256M-Instruct PHOTO... [--longest-edge N]
compare_images.py embed google/siglip-base-patch16-224 PHOTO... [--devices ref cpu]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import bitmill
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image

FACTORIES: Any = transformers  # whose from_pretrained has no types
QUESTION = "Describe this image."
TEXTS = ["a photo of a cat", "An astronaut, smiling, in front of a flag.", "une tasse de café", "2 motorcycles!"]


def with_longest_edge(source: Path, folder: Path, pixels: int) -> Path:
    """The same model, but it cuts an image into fewer tiles."""
    name = "preprocessor_config.json"
    for file in source.iterdir():
        if file.name != name:
            (folder / file.name).symlink_to(file)
    (folder / name).write_text(json.dumps(json.loads((source / name).read_text()) | {"size": {"longest_edge": pixels}}))
    return folder


def chat(folder: Path, args: argparse.Namespace) -> None:
    processor = FACTORIES.AutoProcessor.from_pretrained(folder)
    theirs = FACTORIES.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    ours = {device: bitmill.Model(folder, device=device, threads=args.threads) for device in args.devices}
    for photo in args.photos:
        content = [{"type": "image", "image": photo}, {"type": "text", "text": QUESTION}]
        messages = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        start = time.process_time()
        inputs = processor(text=text, images=[Image.open(photo)], return_tensors="pt")
        prompt = inputs.input_ids[0].tolist()
        answer = theirs.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)[0, len(prompt) :]
        expected = processor.decode(answer, skip_special_tokens=True)
        print(f"{photo.name}, {len(prompt)} tokens, {time.process_time() - start:.1f} s of CPU: {expected!r}")
        for device, model in ours.items():
            start = time.process_time()
            actual = model.chat(messages, max_tokens=args.tokens, temperature=0)["content"]
            verdict = "the same text" if actual.strip() == expected.strip() else repr(actual)
            same_prompt = model.chat_prompt(messages) == prompt
            print(f"  {device}, {time.process_time() - start:.1f} s of CPU, same prompt: {same_prompt}; {verdict}")


def embed(folder: Path, args: argparse.Namespace) -> None:
    photos = [Image.open(photo) for photo in args.photos]
    processor = FACTORIES.AutoProcessor.from_pretrained(folder)
    inputs = processor(text=TEXTS[: args.texts], images=photos, padding="max_length", return_tensors="pt")
    expected = FACTORIES.AutoModel.from_pretrained(folder, dtype=torch.float32)(**inputs)
    for name in args.devices:
        device, _, quantize = name.partition("/")
        model = bitmill.Model(folder, device=device, threads=args.threads, quantize=quantize)
        images = np.sum(model.embed_images(args.photos) * expected.image_embeds.numpy(), axis=1)
        texts = np.sum(model.embed(TEXTS[: args.texts]) * expected.text_embeds.numpy(), axis=1)
        print(f"{name}: the least cosine is {images.min():.6f} for images and {texts.min():.6f} for texts")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["chat", "embed"])
    parser.add_argument("model")
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--devices", nargs="+", default=["cpu"], help="for embed also such as cpu/Q8_0")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--texts", type=int, default=len(TEXTS))
    parser.add_argument("--longest-edge", type=int)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    files = ["*.json", "*.model", "model.safetensors"]
    folder = Path(snapshot_download(args.model, allow_patterns=files, ignore_patterns="onnx/*"))
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        if args.longest_edge:
            folder = with_longest_edge(folder, Path(temporary), args.longest_edge)
        (chat if args.task == "chat" else embed)(folder, args)


if __name__ == "__main__":
    main()
