"""Weight matrices: in a file, from floats, and on a device."""

import errno
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import Array, shape_of


class Part(NamedTuple):
    """`[experts, rows, cols]` weights in host memory, as a file lays them out."""

    format: str
    experts: int
    rows: int
    cols: int
    codes: NDArray[np.uint8]
    scales: NDArray[np.uint8]
    biases: NDArray[np.uint8]
    scale: float
    column_order: NDArray[np.int32] | None = None

    def expert(self, index: int) -> "Part":
        def own(array: NDArray[np.uint8]) -> NDArray[np.uint8]:
            size = array.size // self.experts
            return array[index * size : (index + 1) * size]

        return self._replace(experts=1, codes=own(self.codes), scales=own(self.scales), biases=own(self.biases))


class Weight:
    """An immutable matrix `[N, K]`, or a stack of them, on a device. It keeps its source, and so can move again."""

    def __init__(
        self,
        format: str,
        shape: Sequence[int],
        codes: Any,
        scales: Any = b"",
        biases: Any = b"",
        *,
        scale: float = 1,
        column_order: Sequence[int] | None = None,
        device: object = "cpu",
    ) -> None:
        """Copies bytes, or contiguous NumPy arrays, in a file's layout. A GGUF format has only codes."""
        if len(shape) not in (2, 3):
            raise ValueError(f"a weight is [N, K] or [experts, N, K], not {list(shape)}")
        experts, rows, cols = (1, *shape)[-3:]
        a, b, c = (np.frombuffer(data, np.uint8).copy() for data in (codes, scales, biases))
        order = None if column_order is None else np.array(list(map(operator.index, column_order)), np.int32)
        parts = [Part(format, experts, rows, cols, a, b, c, scale, order)]
        self._set(parts, False, _native.prepare(str(device), parts, False))

    def _set(self, parts: Sequence[Part], gate_up: bool, prepared: _native.Prepared | None) -> None:
        self._parts, self._gate_up, self._prepared = parts, gate_up, prepared
        self._rows = parts[0].rows if gate_up else sum(part.rows for part in parts)

    @classmethod
    def _of(cls, parts: Sequence[Part], gate_up: bool = False, prepared: _native.Prepared | None = None) -> "Weight":
        weight = cls.__new__(cls)
        weight._set(parts, gate_up, prepared)
        return weight

    def _ready(self) -> _native.Prepared:
        """A weight is repacked for the CPU only when the CPU uses it, since many go straight to a GPU."""
        if self._prepared is None:
            self._prepared = _native.prepare("cpu", self._parts, self._gate_up)
        return self._prepared

    @property
    def shape(self) -> tuple[int, ...]:
        """`(N, K)`, or `(experts, N, K)`. A vector is one row."""
        first = self._parts[0]
        return (first.experts, self._rows, first.cols)[first.experts == 1 :]

    @property
    def format(self) -> str:
        """Such as "Q4_K". Joined parts that differ give "Q4_K+Q6_K"."""
        return "+".join(dict.fromkeys(part.format for part in self._parts))

    @property
    def device(self) -> str:
        return "cpu" if self._prepared is None else self._prepared.device

    def to(self, device: object) -> "Weight":
        """The same weight in the fastest layout of `device`: a name as for `--device`, or a `torch.device`."""
        name = _native.device_name(str(device))
        if name == self.device:
            self._ready()
            return self
        return Weight._of(self._parts, self._gate_up, _native.prepare(name, self._parts, self._gate_up))

    def expert(self, index: int) -> "Weight":
        """One matrix of a stack, with no copy."""
        if not 0 <= index < self._parts[0].experts:
            raise IndexError(f"there is no expert {index} among {self._parts[0].experts}")
        prepared = self._prepared and self._prepared.expert(index)
        return Weight._of([part.expert(index) for part in self._parts], self._gate_up, prepared)

    def _state(self) -> dict[str, Any]:
        """What pickles and state dicts store, so later versions must go on reading it."""
        for array in (array for part in self._parts for array in (part.codes, part.scales, part.biases)):
            _native.require_intact(array)  # what was cut from a mapped file reads as zeros
        parts = [{name: value for name, value in part._asdict().items() if value is not None} for part in self._parts]
        return {"parts": parts, "gate_up": self._gate_up}

    @classmethod
    def _from_state(cls, state: Mapping[str, Any], device: str) -> "Weight":
        return cls._of([Part(**part) for part in state["parts"]], state["gate_up"]).to(device)

    def __getstate__(self) -> dict[str, Any]:
        return {**self._state(), "device": self.device}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.__dict__.update(Weight._from_state(state, state["device"]).__dict__)

    def __deepcopy__(self, memo: object) -> "Weight":
        return self

    def __repr__(self) -> str:
        return f"<bitmill.Weight {self.format} {self.shape} on {self.device}>"


def checked(weight: Weight) -> Weight:
    if not isinstance(weight, Weight):
        raise TypeError(f"a bitmill.Weight is needed, not {type(weight).__name__}; bitmill.quantize makes one")
    return weight


class File(Mapping[str, Weight]):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.path.exists(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        self._file = _native.File(os.fsencode(path))
        self._names = dict.fromkeys(self._file.names())

    def __getitem__(self, name: str) -> Weight:
        if name not in self._names:
            raise KeyError(name)
        return Weight._of([Part(*self._file.part(name))])

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def open(path: str | os.PathLike[str]) -> Mapping[str, Weight]:
    """The tensors of a GGUF file, a safetensors file, or an MLX or Hugging Face folder. They are mapped, not read."""
    return File(path)


def quantize(array: Array, format: str) -> Weight:
    """From contiguous floats `[N, K]` or `[experts, N, K]` in host memory. `format` is as for `--quantize`."""
    shape = shape_of(array)
    if len(shape) not in (2, 3):
        raise ValueError(f"quantize: a weight is [N, K] or [experts, N, K], not {list(shape)}")
    part = Part(*_native.quantize(array, format))
    return Weight._of([part._replace(experts=part.rows // shape[-2], rows=shape[-2])])


def join(weights: Sequence[Weight], *, gate_up: bool = False, device: object = None) -> Weight:
    """Several matrices with one K as one weight, on `device` or else on the first one's.

    A matmul gives their outputs side by side, or with `gate_up`, for two of a shape and format, activation(gate) * up.
    """
    if not weights or any(checked(weight)._gate_up for weight in weights):
        raise ValueError("join: give one or more weights, none of them joined as gate and up")
    parts = [part for weight in weights for part in weight._parts]
    return Weight._of(parts, gate_up, _native.prepare(str(device or weights[0].device), parts, gate_up))
