"""The ops on weights and on rows.

An op works along the last axis, which must be contiguous, and takes the others as rows. Numbers are float32, float16 or
bfloat16, and ids are int32. A result has x's library, device and type, unless `out` is given.
"""

from typing import Literal, TypeAlias, cast

import numpy as np

from . import _native
from ._arrays import A, Array, empty, result, shape_of, writable
from ._weight import Weight, checked

Activation: TypeAlias = (
    Literal["silu", "gelu_erf", "gelu_tanh", "gelu_sigmoid", "sigmoid", "tanh", "relu", "relu_squared", "softplus"]
    | None
)


def matmul(
    x: A,
    w: Weight,
    *,
    bias: Array = None,
    activation: Activation = None,
    norm_weight: Array = None,
    norm_eps: float = 1e-5,
    expert_ids: Array = None,
    expert_mix: Array = None,
    out: A | None = None,
    accumulate: bool = False,
) -> A:
    """`activation(x @ W.T + bias)`, after an RMSNorm of x if `norm_weight` is given. Both vectors are float32.

    With a stack, `expert_ids` `[..., k]` are each token's experts, x is `[..., K]` or `[..., k, K]`, and the result is
    `[..., k, N]`. With float32 `expert_mix` `[..., k]` too, it is their weighted sum, `[..., N]`.
    `accumulate` adds to `out`, which must be float32.
    """
    rows = checked(w)._rows
    if out is not None:
        y = writable(out)
    elif accumulate:
        raise ValueError("matmul: accumulate needs `out`")
    elif expert_ids is None:
        y = empty(x, (*shape_of(x)[:-1], rows))
    else:
        pairs = shape_of(expert_ids)
        y = empty(x, (*(pairs if expert_mix is None else pairs[:-1]), rows))
    _native.matmul(x, w._ready(), y, bias, activation, norm_weight, norm_eps, accumulate, expert_ids, expert_mix)
    return y


def route(logits: A, k: int, *, sigmoid: bool = False, renormalize: bool = True) -> tuple[A, A]:
    """The best k experts of each token, best first, and their weights: a matmul's `expert_ids` and `expert_mix`.

    Weights are the softmax of the float32 logits, or their sigmoid. `renormalize` makes the chosen ones sum to 1.
    """
    shape = (*shape_of(logits)[:-1], k)
    ids, mix = empty(logits, shape, "int32"), empty(logits, shape, "float32")
    _native.route(logits, ids, mix, sigmoid, renormalize)
    return ids, mix


def embed(ids: A, table: Weight, *, scale: float = 1, out: A | None = None) -> A:
    """`scale * table[ids]`, as float32."""
    out = result(out, ids, (*shape_of(ids), checked(table).shape[-1]), "float32")
    _native.embed(table._ready(), ids, out, scale)
    return cast(A, out)


def dequantize(w: Weight, *, out: Array = None) -> Array:
    """The weights as a float32 NumPy array, or in `out`, which lies on their device."""
    if out is None:
        w, out = checked(w).to("cpu"), np.empty(w.shape, np.float32)
    _native.dequantize(checked(w)._ready(), writable(out))
    return out


def elementwise(
    x: A,
    *,
    activation: Activation = None,
    scale: float = 1,
    times: Array = None,
    plus: Array = None,
    out: A | None = None,
) -> A:
    """`scale * activation(x) * times + plus`. `times` and `plus` may be one row. `out` may be any of the inputs."""
    out = result(out, x, shape_of(x))
    _native.elementwise(x, out, activation, scale, times, plus)
    return cast(A, out)


def rms_norm(
    x: A,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
    addend: Array = None,
    addend_scale: Array = None,
    sum_out: Array = None,
    out: A | None = None,
) -> A:
    """Normalises `x + addend * addend_scale`, and writes that sum to `sum_out`. An output may be x or the addend."""
    out = result(out, x, shape_of(x))
    _native.norm(False, x, out, weight, bias, eps, addend, addend_scale, writable(sum_out))
    return cast(A, out)


def layer_norm(
    x: A,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
    addend: Array = None,
    addend_scale: Array = None,
    sum_out: Array = None,
    out: A | None = None,
) -> A:
    """As `rms_norm`, with the mean taken out first."""
    out = result(out, x, shape_of(x))
    _native.norm(True, x, out, weight, bias, eps, addend, addend_scale, writable(sum_out))
    return cast(A, out)


def softmax(x: A, *, out: A | None = None) -> A:
    """Of each row. `out` may be x."""
    out = result(out, x, shape_of(x))
    _native.softmax(x, out)
    return cast(A, out)


def argmax(x: A, *, out: A | None = None) -> A:
    """The int32 index of each row's largest value. Ties go to the lowest index, and NaN counts as minus infinity."""
    out = result(out, x, shape_of(x)[:-1], "int32")
    _native.argmax(x, out)
    return cast(A, out)


def synchronize(array: Array) -> None:
    """Waits for the stream in which ops on `array` run. Raises, once, if an op on its GPU met an id out of range."""
    _native.synchronize(array)


def set_threads(count: int) -> None:
    """For ops on the CPU; 0, the default, is every core. Weights and caches in use keep the threads that they have."""
    _native.set_threads(count)
