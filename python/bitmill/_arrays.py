"""Results are made by the caller's own array library, so they come from its allocator and in its stream."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

Array: TypeAlias = Any  # anything with DLPack
A = TypeVar("A")


def shape_of(array: Array) -> Sequence[int]:
    try:
        return array.shape  # type: ignore[no-any-return]
    except AttributeError:
        raise TypeError(f"an array with DLPack is needed, not {type(array).__name__}") from None


def empty(like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
    """An array of `like`'s library, on its device."""
    if hasattr(like, "new_empty"):
        if dtype:
            return like.new_empty(size=shape, dtype=getattr(sys.modules["torch"], dtype))
        return like.new_empty(size=shape)  # PyTorch parses it a microsecond sooner by name
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules[type(like).__module__.partition(".")[0]]
    if not hasattr(library, "empty"):
        raise TypeError(f"no result can be made for a {type(like).__name__}; pass one as `out`")
    place = {"device": like.device} if library.__name__.startswith("jax") else {}
    return library.empty(tuple(shape), dtype=getattr(library, dtype) if dtype else like.dtype, **place)


def writable(out: A) -> A:
    """JAX does not mark its arrays as read-only, though other arrays may share their memory."""
    if type(out).__module__.startswith("jax"):
        raise ValueError("a JAX array is immutable, and cannot be an output")
    return out


def result(out: Array, like: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
    return empty(like, shape, dtype) if out is None else writable(out)
