"""All that a file from `quantize` holds, as the program reads it."""

import hashlib
import json

import numpy as np

OUTPUTS = {"model.gguf": "Q4_K_M", "model-mlx": "mlx-4"}


def contents_of(bitmill, model, scratch):
    """A digest of each tensor, what the tokenizer, the template and the sampling settings give, and logits."""
    array, text, request = scratch / "array.npy", scratch / "text", scratch / "request"
    tensors = {}
    for tensor in json.loads(bitmill("inspect", model, "--json", "--device", "ref"))["tensors"]:
        bitmill("inspect", model, "--tensor", tensor["name"], "-o", array)
        values = np.load(array) + np.float32(0)  # without negative zeros
        tensors[tensor["name"]] = f"{list(values.shape)} {hashlib.sha256(values.tobytes()).hexdigest()[:16]}"
    text.write_text("Naïve 日本<end>")
    request.write_text(json.dumps({"messages": [{"role": "user", "content": "Hi"}]}))
    facts = {
        "tensors": tensors,
        "tokens": bitmill("tokenize", model, "--file", text),
        "prompt": bitmill("template", model, "--request", request),
        "answer": bitmill("run", model, "-p", "Hi", "-n", 16, "--device", "ref"),  # the file's top_k of 1 settles it
    }
    bitmill("logits", model, "--ids", "1,100,256", "-o", array, "--device", "ref")
    return facts, np.load(array)
