"""The compiled module, from python/native. It is private, and takes its arguments by position."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Array: TypeAlias = Any
_Bytes: TypeAlias = NDArray[np.uint8]
_Part: TypeAlias = tuple[str, int, int, int, _Bytes, _Bytes, _Bytes, float, NDArray[np.int32] | None]

version: str

def set_threads(count: int, /) -> None: ...
def device_name(name: str, /) -> str: ...

class File:
    def __init__(self, path: bytes, /) -> None: ...
    def names(self) -> list[str]: ...
    def part(self, name: str, /) -> _Part: ...

class Prepared:
    @property
    def device(self) -> str: ...
    @property
    def place(self) -> str:
        """Where the arrays that it is used with lie: "cpu" or "cuda:N"."""
    def expert(self, index: int, /) -> Prepared: ...

def prepare(device: str, parts: Sequence[_Part], gate_up: bool, /) -> Prepared: ...
def require_intact(array: _Bytes, /) -> None: ...
def quantize(array: _Array, format: str, /) -> _Part: ...
def fitting_format(wanted: str, cols: int, /) -> str:
    """Empty if none fits."""

class Cache:
    def __init__(self, device: str, pages: int, kv_heads: int, head_dim: int, int8: bool, /) -> None: ...

def matmul(
    x: _Array,
    w: Prepared,
    out: _Array,
    bias: _Array,
    activation: str | None,
    norm_weight: _Array,
    norm_eps: float,
    accumulate: bool,
    expert_ids: _Array,
    expert_mix: _Array,
    /,
) -> None: ...
def route(logits: _Array, ids: _Array, mix: _Array, sigmoid: bool, renormalize: bool, /) -> None: ...
def embed(table: Prepared, ids: _Array, out: _Array, scale: float, /) -> None: ...
def dequantize(w: Prepared, out: _Array, /) -> None: ...
def elementwise(
    x: _Array, out: _Array, activation: str | None, scale: float, times: _Array, plus: _Array, /
) -> None: ...
def norm(
    centered: bool,
    x: _Array,
    out: _Array,
    weight: _Array,
    bias: _Array,
    eps: float,
    addend: _Array,
    addend_scale: _Array,
    sum_out: _Array,
    /,
) -> None: ...
def softmax(x: _Array, out: _Array, /) -> None: ...
def argmax(x: _Array, out: _Array, /) -> None: ...
def rope(
    x: _Array, out: _Array, positions: _Array, frequencies: _Array, head_dim: int, adjacent: bool, magnitude: float, /
) -> None: ...
def attention(
    q: _Array,
    k: _Array,
    v: _Array,
    out: _Array,
    head_dim: int,
    scale: float | None,
    causal: bool,
    window: int,
    soft_cap: float,
    /,
) -> None: ...
def paged_attention(
    q: _Array,
    k: _Array,
    v: _Array,
    out: _Array,
    cache: Cache,
    positions: _Array,
    starts: _Array,
    page_table: _Array,
    scale: float | None,
    causal: bool,
    window: int,
    soft_cap: float,
    /,
) -> None: ...
def synchronize(array: _Array, /) -> None: ...

class GenerateOptions:
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    ignore_end_tokens: bool
    stop: Sequence[str]
    json_schema: str
    regex: str
    grammar: str
    lora: str | None

class Model:
    def __init__(
        self,
        model: bytes,
        device: str,
        threads: int,
        context: int,
        kv_type: str,
        quantize: str,
        chat_template: str,
        deterministic: bool,
        speculate: int,
        draft: bytes,
        lora: Sequence[bytes],
        gpu_memory: str,
        on_progress: Callable[[str, int, int], object],
        on_note: Callable[[str], object],
        /,
    ) -> None: ...
    def device(self) -> str: ...
    def context(self) -> int: ...
    def vocab_size(self) -> int: ...
    def has_chat_template(self) -> bool: ...
    def tokenize(self, text: str, special: bool, /) -> list[int]: ...
    def detokenize(self, tokens: Sequence[int], /) -> str: ...
    def chat_prompt(self, request: str, /) -> list[int]: ...
    def chat(self, request: str, options: GenerateOptions, on_part: Callable[[str], bool], /) -> str: ...
    def generate(self, prompt: Sequence[int], options: GenerateOptions, on_text: Callable[[str], bool], /) -> None: ...
    def logits(self, tokens: Sequence[int], out: NDArray[np.float32], /) -> None: ...
    def embed(self, texts: Sequence[str], truncate: bool, dimensions: int, /) -> bytearray: ...
    def embed_images(self, files: Sequence[bytes], /) -> list[list[float]]: ...
    def transcribe(
        self,
        audio: NDArray[np.uint8] | NDArray[np.float32],
        rate: int,
        language: str,
        translate: bool,
        timestamps: bool,
        prompt: str,
        temperature: float,
        on_progress: Callable[[float, float], object],
        /,
    ) -> str: ...
    def rerank(self, query: str, documents: Sequence[str], truncate: bool, /) -> list[float]: ...
