"""Quantized linear layers for PyTorch models."""

import itertools
import weakref
from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np
import torch

from . import _native, _ops, _weight
from ._weight import Weight

__all__ = ["Linear", "quantize"]

# A compiled graph carries only tensors and numbers, so it names a weight by a key. Keys are never used again.
_weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
_keys = itertools.count()


def _multiply(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor:
    return _ops.matmul(x.contiguous(), weight, bias=bias)


@torch.library.custom_op("bitmill::linear", mutates_args=())
def _linear(x: torch.Tensor, bias: torch.Tensor | None, key: int, rows: int) -> torch.Tensor:
    return _multiply(x.detach(), _weights[key], bias)  # `__dlpack__` refuses a tensor that wants a gradient


@_linear.register_fake
def _(x: torch.Tensor, bias: torch.Tensor | None, key: int, rows: int) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], rows))


@torch.library.custom_op("bitmill::linear_backward", mutates_args=())
def _linear_backward(grad: torch.Tensor, key: int, cols: int) -> torch.Tensor:
    weight = _weights[key]
    dense: torch.Tensor = _ops.dequantize(weight, out=grad.new_empty(weight.shape))
    return (grad @ dense).contiguous()


@_linear_backward.register_fake
def _(grad: torch.Tensor, key: int, cols: int) -> torch.Tensor:
    return grad.new_empty((*grad.shape[:-1], cols))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.key, ctx.cols = inputs[2], inputs[0].shape[-1]
    ctx.weight = _weights.get(int(ctx.key))  # kept alive, since the layer may move or go before the backward pass


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _linear_backward(grad, ctx.key, ctx.cols), None, None, None


_linear.register_autograd(_backward, setup_context=_remember)


def _with_arrays(state: dict[str, Any], kind: type, convert: Callable[[Any], Any]) -> dict[str, Any]:
    parts = [{k: convert(v) if isinstance(v, kind) else v for k, v in part.items()} for part in state["parts"]]
    return {**state, "parts": parts}


class Linear(torch.nn.Module):
    """`x @ W.T + bias` with a `bitmill.Weight`. Both are frozen, but gradients pass through to x."""

    bias: torch.Tensor | None
    _place: torch.Tensor

    def __init__(self, weight: Weight, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        if len(_weight.checked(weight).shape) != 2:
            raise ValueError(f"a linear layer has one matrix, not {weight.shape}")
        self.out_features, self.in_features = weight.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"the bias is {list(bias.shape)}, and must be [{self.out_features}]")
        self._hold(weight)
        device = weight._ready().place
        self.register_buffer("bias", None if bias is None else bias.detach().to(device, torch.float32, copy=True))
        # `to` and its kin see only tensors, so this one tells where they sent the layer.
        self.register_buffer("_place", torch.empty(0, dtype=torch.uint8, device=device), persistent=False)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, format: str) -> Self:
        """Quantizes the layer's weights on the CPU, and puts the result on the layer's device."""
        weight = _weight.quantize(linear.weight.detach().cpu().contiguous(), format)
        return cls(weight.to(linear.weight.device), linear.bias).train(linear.training)

    @property
    def weight(self) -> Weight:
        return self._quantized

    def _hold(self, weight: Weight) -> None:
        self._quantized, self._key = weight, next(_keys)
        _weights[self._key] = weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # PyTorch's dispatcher costs more than the matmul's launch, so it is used only where it is needed.
        if torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled()):
            y: torch.Tensor = _linear(x, self.bias, self._key, self.out_features)
            return y
        return _multiply(x, self._quantized, self._buffers["bias"])

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        device = fn(self._place).device
        if device != self._place.device:
            self._hold(self._quantized.to(device))
            self._place = self._place.to(device)
            self.bias = None if self.bias is None else self.bias.to(device)  # float32, whatever the model becomes
        return self

    def get_extra_state(self) -> dict[str, Any]:
        return _with_arrays(self._quantized._state(), np.ndarray, lambda array: torch.from_numpy(array.copy()))

    def set_extra_state(self, state: dict[str, Any]) -> None:
        state = _with_arrays(state, torch.Tensor, lambda tensor: tensor.cpu().numpy().copy())
        weight = Weight._from_state(state, self._quantized.device)
        if weight.shape != self._quantized.shape:
            raise ValueError(f"the stored weight is {weight.shape}, and the layer's {self._quantized.shape}")
        self._hold(weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._hold(self._quantized.to(self._place.device))  # a stored key means nothing here

    def extra_repr(self) -> str:
        shape = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{shape}, bias={self.bias is not None}, format={self._quantized.format}"


def quantize(model: torch.nn.Module, format: str, *, skip: Collection[str] = ()) -> list[str]:
    """Replaces each `torch.nn.Linear` within `model`, but those whose full or last name is in `skip`.

    Where a layer's width does not hold whole blocks of `format`, it gets a similar format with smaller ones, or stays.
    Gives the names of those replaced.
    """
    skip = {skip} if isinstance(skip, str) else set(skip)
    made: weakref.WeakKeyDictionary[torch.nn.Module, Linear] = weakref.WeakKeyDictionary()  # layers may be shared
    swapped = []
    for name in [name for name, layer in model.named_modules(remove_duplicate=False) if type(layer) is torch.nn.Linear]:
        parent, _, last = name.rpartition(".")
        if not name:
            raise ValueError("the model is itself a linear layer; use Linear.from_linear")
        layer = model.get_submodule(name)
        if not isinstance(layer, torch.nn.Linear) or skip & {name, last}:
            continue
        if fitting := _native.fitting_format(format, layer.in_features):
            if layer not in made:
                made[layer] = Linear.from_linear(layer, fitting)
            setattr(model.get_submodule(parent), last, made[layer])
            swapped.append(name)
    return swapped
