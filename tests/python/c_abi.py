"""The C interface through ctypes, on PyTorch's tensors.

The structs and numbers are those of the first release. A program built then has them baked in, so they must not follow
the header when it grows.
"""

import ctypes
import functools
from ctypes import byref, c_char_p, c_double, c_float, c_int32, c_int64, c_size_t, c_void_p

import torch
from program import BUILD

INVALID_ARGUMENT, BAD_FILE, UNSUPPORTED = 1, 2, 3
SILU, GELU_ERF, GELU_TANH, SIGMOID, TANH, GELU_SIGMOID, RELU, RELU_SQUARED, SOFTPLUS = range(1, 10)
CONCATENATE, GATE_UP = 0, 1
END_TOKEN, MAX_TOKENS, CONTEXT_FULL, CANCELLED = 0, 1, 2, 3
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3}


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int32), ("rows", c_int64), ("cols", c_int64), ("stride", c_int64))


class Message(ctypes.Structure):
    _fields_ = (("role", c_char_p), ("content", c_char_p))


def view(tensor):
    matrix = torch.atleast_2d(tensor)
    assert matrix.stride(1) == 1
    return Tensor(matrix.data_ptr(), DTYPES[matrix.dtype], *matrix.shape, matrix.stride(0))


def growing(defaults=None, **fields):
    """Gives the function that makes such a struct, with its size and defaults set."""
    struct = type("Struct", (ctypes.Structure,), {"_fields_": [("size", c_size_t), *fields.items()]})

    def make(**values):
        assert set(values) <= set(fields)
        views = {name: view(value) if torch.is_tensor(value) else value for name, value in values.items()}
        made = struct(ctypes.sizeof(struct), **{**(defaults or {}), **views})
        made.keep_alive = values
        return made

    return make


TextCallback = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_size_t)
# fmt: off
weight_data = growing(
    {"experts": 1, "tensor_scale": 1}, format=c_char_p, experts=c_int64, rows=c_int64, cols=c_int64, codes=c_void_p,
    scales=c_void_p, biases=c_void_p, codes_bytes=c_size_t, scales_bytes=c_size_t, biases_bytes=c_size_t,
    tensor_scale=c_double)
matmul_options = growing(
    {"norm_eps": 1e-5}, norm_weight=Tensor, bias=Tensor, expert_ids=Tensor, expert_mix=Tensor, norm_eps=c_double,
    activation=c_int32, accumulate=c_int32)
route_options = growing({"renormalize": 1}, sigmoid=c_int32, renormalize=c_int32)
elementwise_options = growing({"scale": 1}, times=Tensor, plus=Tensor, activation=c_int32, scale=c_float)
norm_options = growing(
    {"eps": 1e-5}, weight=Tensor, bias=Tensor, addend=Tensor, addend_scale=Tensor, sum=Tensor, eps=c_double)
rope_options = growing({"magnitude": 1}, adjacent=c_int32, magnitude=c_float)
attention_options = growing({"causal": 1}, scale=c_double, window=c_int64, causal=c_int32, soft_cap=c_float)
cache_options = growing(int8=c_int64)
model_options = growing(
    device=c_char_p, kv_type=c_char_p, quantize=c_char_p, chat_template=c_char_p, threads=c_int64, context=c_int64,
    draft=c_char_p, deterministic=c_int32, speculate=c_int32, lora=c_void_p, gpu_memory=c_int64)
generate_options = growing(
    dict.fromkeys(["max_tokens", "seed", "temperature", "top_p", "min_p", "top_k", "min_tokens"], -1)
    | dict.fromkeys(["repetition_penalty", "frequency_penalty", "presence_penalty"], float("nan")),
    on_text=TextCallback,
    user=c_void_p, max_tokens=c_int64, seed=c_int64, temperature=c_double, top_p=c_double, min_p=c_double,
    top_k=c_int32, ignore_end_tokens=c_int32, repetition_penalty=c_double, frequency_penalty=c_double,
    presence_penalty=c_double, min_tokens=c_int64, stop=ctypes.POINTER(c_char_p), on_reasoning=TextCallback,
    json_schema=c_char_p, regex=c_char_p, grammar=c_char_p)
# fmt: on


class StatusError(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


@functools.cache
def library():
    loaded = ctypes.CDLL(str(BUILD / "libbitmill.so"))
    loaded.bitmill_last_error.restype = c_char_p
    return loaded


def argument(value):
    if torch.is_tensor(value):
        return view(value)
    if isinstance(value, ctypes.Structure) and not isinstance(value, Tensor):
        return byref(value)
    return {int: c_int64, float: c_float, str: str.encode}.get(type(value), lambda same: same)(value)


def call(name, *values):
    status = getattr(library(), f"bitmill_{name}")(*map(argument, values))
    if status != 0:
        raise StatusError(status, library().bitmill_last_error().decode())


class Handle:
    """What the function `maker` gives through its last argument. It is freed with this object."""

    def __init__(self, maker, *values):
        self._as_parameter_ = c_void_p()
        self.free = getattr(library(), f"bitmill_{maker.split('_')[0]}_free")
        call(maker, *values, byref(self._as_parameter_))

    def __del__(self):
        self.free(self._as_parameter_)


class Quantized:
    """Random weights as a file lays them out, and the numbers that they stand for."""

    def __init__(self, format_name, *shape):
        self.format_name, self.shape = format_name, (1, *shape)[-3:]
        step = shape[-1] ** -0.5
        if format_name == "Q8_0":
            codes = torch.randint(-127, 128, (*shape[:-1], shape[-1] // 32, 32), dtype=torch.int8)
            scales = (step / 73 * (torch.rand(*codes.shape[:-1], 1) + 0.5)).half()
            self.arrays = {"codes": torch.cat([scales.view(torch.int8), codes], -1)}
            self.values = (scales.double() * codes).flatten(-2)
        else:
            assert format_name == "mlx-4-g64-bf16"
            codes = torch.randint(16, (*shape[:-1], shape[-1] // 64, 64), dtype=torch.uint8)
            scales = (step / 4.6 * torch.randn(*codes.shape[:-1], 1)).bfloat16()
            biases = -7.5 * scales
            self.arrays = {"codes": codes[..., ::2] | codes[..., 1::2] << 4, "scales": scales, "biases": biases}
            self.values = (scales.double() * codes + biases.double()).flatten(-2)

    def data(self, device="cpu"):
        arrays = {name: array.to(device) for name, array in self.arrays.items()}
        data = weight_data(
            format=self.format_name.encode(),
            **dict(zip(("experts", "rows", "cols"), self.shape, strict=True)),
            **{name: array.data_ptr() for name, array in arrays.items()},
            **{f"{name}_bytes": array.nbytes for name, array in arrays.items()},
        )
        data.arrays = arrays
        return data


def error_of(got, expected):
    """Relative L2."""
    return ((got.double().cpu() - expected.cpu()).norm() / expected.norm().cpu()).item()
