"""Quantized inference kernels and a model runner, on NumPy, PyTorch and JAX arrays."""

import importlib
from types import ModuleType

from . import _native
from ._attention import PagedCache, attention, paged_attention, rope
from ._model import Model
from ._ops import (
    argmax,
    dequantize,
    elementwise,
    embed,
    layer_norm,
    matmul,
    rms_norm,
    route,
    set_threads,
    softmax,
    synchronize,
)
from ._weight import Weight, join, open, quantize

Weight.__module__ = __name__  # the name that pickles store
__version__: str = _native.version
__all__ = [
    "Model",
    "PagedCache",
    "Weight",
    "argmax",
    "attention",
    "dequantize",
    "elementwise",
    "embed",
    "join",
    "layer_norm",
    "matmul",
    "open",
    "paged_attention",
    "quantize",
    "rms_norm",
    "rope",
    "route",
    "set_threads",
    "softmax",
    "synchronize",
]


def __getattr__(name: str) -> ModuleType:
    if name == "torch":  # on first use, since importing PyTorch takes seconds
        return importlib.import_module(".torch", __name__)
    raise AttributeError(f"module 'bitmill' has no attribute {name!r}")
