"""The ops on heads. Their arrays are `[rows, heads, head_dim]`, with each row contiguous."""

from typing import cast

from . import _native
from ._arrays import A, Array, result, shape_of


def check_heads(op: str, head_dim: int, **arrays: Array) -> None:
    for name, array in arrays.items():
        if array is not None and (len(shape := shape_of(array)) != 3 or shape[2] != head_dim):
            raise ValueError(f"{op}: {name} is {list(shape)}, and must be [rows, heads, {head_dim}]")


def rope(
    x: A, positions: Array, frequencies: Array, *, adjacent: bool = False, magnitude: float = 1, out: A | None = None
) -> A:
    """Turns pair i of each head of x `[..., heads, head_dim]` by `positions[...] * frequencies[i]`.

    For P float32 frequencies, pair i is (i, i + P), or if `adjacent` (2i, 2i + 1). Elements from 2P on are kept.
    `magnitude` multiplies each turned pair. `out` may be x.
    """
    out = result(out, x, shape_of(x))
    _native.rope(x, out, positions, frequencies, (0, *shape_of(x))[-1], adjacent, magnitude)
    return cast(A, out)


def attention(
    q: A,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int = 0,
    soft_cap: float = 0,
    out: A | None = None,
) -> A:
    """Of one sequence, whose last positions the queries are. Consecutive query heads share a KV head.

    `scale` is 1 / sqrt(head_dim) unless given. With `window`, a query sees only keys with query - key < window.
    With `soft_cap`, a scaled score s becomes soft_cap * tanh(s / soft_cap).
    """
    head_dim = (0, *shape_of(q))[-1]
    check_heads("attention", head_dim, q=q, k=k, v=v)
    out = result(out, q, shape_of(q))
    _native.attention(q, k, v, out, head_dim, scale, causal, window, soft_cap)
    return cast(A, out)


class PagedCache:
    """The keys and values of one layer, as float16 or int8, in pages of 32 tokens that you assign to sequences."""

    def __init__(self, pages: int, kv_heads: int, head_dim: int, *, int8: bool = False, device: object = "cpu") -> None:
        self._cache = _native.Cache(str(device), pages, kv_heads, head_dim, int8)
        self._head_dim = head_dim


def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    cache: PagedCache,
    *,
    positions: Array,
    starts: Array,
    page_table: Array,
    scale: float | None = None,
    causal: bool = True,
    window: int = 0,
    soft_cap: float = 0,
    out: Array = None,
) -> Array:
    """Stores k and v in the cache, then attends over each sequence. If q is None it only stores; k and v may be None.

    Sequence s has rows `starts[s]` to `starts[s + 1] - 1`, at consecutive `positions`, and its position p lies in page
    `page_table[s, p // 32]`. On a GPU nothing checks these values.
    """
    check_heads("paged_attention", cache._head_dim, q=q, k=k, v=v)
    if q is not None:
        out = result(out, q, shape_of(q))
    _native.paged_attention(q, k, v, out, cache._cache, positions, starts, page_table, scale, causal, window, soft_cap)
    return out
