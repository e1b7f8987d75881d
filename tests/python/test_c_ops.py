"""Each op of the C interface against PyTorch in float64, on PyTorch's own memory and stream."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import c_abi
import pytest
import torch
from c_abi import Handle, Quantized, StatusError, call, error_of
from torch.nn import functional

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
MLX = "mlx-4-g64-bf16"


class Device:
    def __init__(self, name):
        self.place = name.split(":")[0].replace("ref", "cpu")
        self.matmul_tolerance = {"ref": 1e-5, "cpu": 1e-2}.get(name, 1e-3)
        stream = torch.cuda.current_stream().cuda_stream if self.place == "cuda" else 0
        self.context = Handle("context_on_stream", Handle("context_create", name, 2), stream)

    def __call__(self, op, *values):
        call(op, self.context, *values)

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(*shape).to(self.place, dtype)

    def ints(self, values):
        return torch.as_tensor(values, dtype=torch.int32).to(self.place)

    def output(self, *shape, dtype=torch.float32):
        return torch.full(shape, -1 if dtype == torch.int32 else torch.nan, dtype=dtype, device=self.place)

    def weight(self, quantized, how="prepare"):
        data = quantized.data("cpu" if how == "prepare" else self.place)
        weight = Handle(f"weight_{how}", self.context, data)
        weight.keep_alive = data if how == "in_place" else None
        return weight


@pytest.fixture(scope="module", params=["ref", "cpu", *(pytest.param(d, marks=NO_GPU) for d in ["cuda", "cuda:sm_80"])])
def on(request):
    return Device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def wide(*tensors):
    return [tensor.double().cpu() for tensor in tensors]


@pytest.mark.parametrize(("how", "rows", "name"), [("prepare", 1, MLX), ("prepare", 40, "Q8_0"), ("in_place", 3, MLX)])
def test_matmul_on_strided_views(on, how, rows, name):
    w = Quantized(name, 131, 320)
    x, bias, whole = on.normal(rows, 400, dtype=torch.bfloat16)[:, 3:323], on.normal(131), on.output(rows, 140)
    on("matmul", x, on.weight(w, how), whole[:, 5:136], c_abi.matmul_options(bias=bias))
    x, bias = wide(x, bias)
    assert error_of(whole[:, 5:136], x @ w.values.T + bias) < on.matmul_tolerance
    assert whole.isnan().sum() == rows * 9


def test_joined_weights_with_a_norm(on):
    parts = [Quantized("Q8_0", 72, 128), Quantized("Q8_0", 72, 128)]
    data = [part.data() for part in parts]
    pointers = (ctypes.c_void_p * 2)(*map(ctypes.addressof, data))
    x, scale, both, gated = on.normal(5, 128), on.normal(128), on.output(5, 144), on.normal(5, 72)
    start, normed = gated.double().cpu(), functional.rms_norm(*wide(x), [128], *wide(scale), 0.1)
    gate, up = (normed @ part.values.T for part in parts)

    w = Handle("weight_prepare_joined", on.context, pointers, 2, c_abi.CONCATENATE)
    on("matmul", x, w, both, c_abi.matmul_options(norm_weight=scale, norm_eps=0.1))
    assert error_of(both, torch.cat([gate, up], 1)) < on.matmul_tolerance

    w = Handle("weight_prepare_joined", on.context, pointers, 2, c_abi.GATE_UP)
    on(
        "matmul",
        x,
        w,
        gated,
        c_abi.matmul_options(norm_weight=scale, norm_eps=0.1, activation=c_abi.SILU, accumulate=1),
    )
    assert error_of(gated, start + functional.silu(gate) * up) < 2 * on.matmul_tolerance


@pytest.mark.parametrize("sigmoid", [0, 1])
def test_routing_and_experts(on, sigmoid):
    stack = Quantized(MLX, 6, 48, 128)
    w, x, logits = on.weight(stack), on.normal(7, 128), on.normal(7, 6)
    ids, mix, y, one = on.output(7, 2, dtype=torch.int32), on.output(7, 2), on.output(7, 48), on.output(7, 48)
    on("route", logits, ids, mix, c_abi.route_options(sigmoid=sigmoid, renormalize=sigmoid))
    on("matmul", x, w, y, c_abi.matmul_options(expert_ids=ids, expert_mix=mix))
    on("matmul", x, Handle("weight_expert", w, 4), one, None)

    x, logits = wide(x, logits)
    shares, best = (logits.sigmoid() if sigmoid else logits.softmax(1)).topk(2)
    shares = shares / shares.sum(1, keepdim=True) if sigmoid else shares
    assert ids.tolist() == best.tolist()
    assert error_of(mix, shares) < 1e-5
    assert error_of(y, torch.einsum("tj,tjnk,tk->tn", shares, stack.values[best], x)) < on.matmul_tolerance
    assert error_of(one, x @ stack.values[4].T) < on.matmul_tolerance


def test_embed_and_dequantize(on):
    table = Quantized("Q8_0", 20, 96)
    w, rows, whole = on.weight(table), on.output(3, 96), on.output(20, 96)
    on("embed", w, on.ints([19, 0, 7]), rows, 2.0)
    on("dequantize", w, whole)
    assert error_of(rows, 2 * table.values[[19, 0, 7]]) == 0
    assert error_of(whole, table.values) == 0


def test_an_id_out_of_range_is_reported_once(on):
    w, rows = on.weight(Quantized("Q8_0", 20, 96)), on.output(2, 96)
    on("embed", w, on.ints([3, 20]), rows, 1.0)
    with pytest.raises(StatusError, match="out of range") as error:
        on("synchronize")
    assert error.value.status == c_abi.INVALID_ARGUMENT
    on("synchronize")
    assert rows[0].any()
    assert not rows[1].any()


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        (0, lambda x: x),
        (c_abi.SILU, functional.silu),
        (c_abi.GELU_ERF, functional.gelu),
        (c_abi.GELU_TANH, lambda x: functional.gelu(x, approximate="tanh")),
        (c_abi.GELU_SIGMOID, lambda x: x * torch.sigmoid(1.702 * x)),
        (c_abi.RELU, functional.relu),
        (c_abi.RELU_SQUARED, lambda x: functional.relu(x) ** 2),
        (c_abi.SOFTPLUS, functional.softplus),
        (c_abi.SIGMOID, torch.sigmoid),
        (c_abi.TANH, torch.tanh),
    ],
)
def test_elementwise(on, activation, function):
    x, times, plus, y = on.normal(5, 77), on.normal(77), on.normal(5, 77, dtype=torch.float16), on.output(5, 77)
    on("elementwise", x, y, c_abi.elementwise_options(activation=activation, scale=-0.5, times=times, plus=plus))
    x, times, plus = wide(x, times, plus)
    assert error_of(y, -0.5 * function(x) * times + plus) < 1e-5


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm"])
def test_norms(on, op):
    x, addend, total, y = on.normal(5, 77) + 1, on.normal(5, 77), on.output(5, 77), on.output(5, 77)
    weight, bias, scale = on.normal(3, 77)
    on(op, x, y, c_abi.norm_options(weight=weight, bias=bias, addend=addend, addend_scale=scale, sum=total, eps=0.1))
    x, addend, weight, bias, scale = wide(x, addend, weight, bias, scale)
    assert error_of(total, x + addend * scale) < 1e-5
    assert error_of(y, getattr(functional, op)(x + addend * scale, [77], eps=0.1) * weight + bias) < 1e-5


def test_softmax_and_argmax(on):
    x, y, indices = on.normal(5, 1500), on.output(5, 1500), on.output(5, dtype=torch.int32)
    on("softmax", x, y)
    on("argmax", x, indices)
    assert error_of(y, x.double().softmax(1)) < 1e-5
    assert indices.tolist() == x.argmax(1).tolist()


@pytest.mark.parametrize("adjacent", [0, 1])
def test_rope(on, adjacent):
    x, y, positions, frequencies = on.normal(4, 60), on.output(4, 60), on.ints([0, 1, 5, 30]), on.normal(8)
    on("rope", x, y, positions, frequencies, 20, c_abi.rope_options(adjacent=adjacent, magnitude=1.5))
    heads, angles = wide(x.view(4, 3, 20), positions[:, None, None] * frequencies)
    real, imaginary = (slice(0, 16, 2), slice(1, 16, 2)) if adjacent else (slice(0, 8), slice(8, 16))
    turned = torch.complex(heads[..., real], heads[..., imaginary]) * 1.5 * torch.exp(1j * angles)
    heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    assert error_of(y, heads.flatten(1)) < 1e-5


def attend(q, k, v, scale=64**-0.5, causal=1, window=0, soft_cap=0):
    """Four query heads of 64 on two KV heads."""
    q, k, v = (tensor.unflatten(1, (-1, 64)).transpose(0, 1) for tensor in wide(q, k, v))
    scores = scale * q @ k.repeat_interleave(2, 0).mT
    scores = soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores
    distance = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(k.shape[1])
    hidden = (distance < 0) & bool(causal) | (distance >= window) & bool(window)
    return (scores.masked_fill(hidden, -torch.inf).softmax(2) @ v.repeat_interleave(2, 0)).transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [(1, 70, {}), (37, 70, {"scale": 0.1, "window": 20, "soft_cap": 2}), (45, 20, {"causal": 0})],
)
def test_attention(on, queries, keys, options):
    q, (k, v), y = on.normal(queries, 256), on.normal(2, keys, 128), on.output(queries, 256)
    on("attention", q, k, v, y, 64, c_abi.attention_options(**options))
    assert error_of(y, attend(q, k, v, **options)) < 2e-3


@pytest.mark.parametrize(("int8", "tolerance"), [(0, 2e-3), (1, 2e-2)])
def test_paged_attention_goes_on_from_a_prompt(on, int8, tolerance):
    cache = Handle("cache_create", on.context, 4, 2, 64, c_abi.cache_options(int8=int8))
    q, (k, v), y = on.normal(46, 256), on.normal(2, 46, 128), on.output(46, 256)
    table = on.ints([[3, 1], [0, 0]])
    # Both sequences' prompts, and then a token of each.
    for rows, positions, starts in (
        (slice(44), [*range(40), *range(4)], [0, 40, 44]),
        (slice(44, 46), [40, 4], [0, 1, 2]),
    ):
        tensors = on.ints(positions), on.ints(starts), table
        on(
            "paged_attention",
            q[rows],
            k[rows],
            v[rows],
            y[rows],
            cache,
            (c_abi.Tensor * 3)(*map(c_abi.view, tensors)),
            None,
        )
    for rows in [*range(40), 44], [40, 41, 42, 43, 45]:
        assert error_of(y[rows], attend(q[rows], k[rows], v[rows])) < tolerance


def test_threads_share_a_context_and_a_weight(on):
    quantized = Quantized(MLX, 200, 512)
    w = on.weight(quantized)

    def work(x):
        y = on.output(20, len(x), 200)
        for one in y:
            on("matmul", x, w, one, None)
        with pytest.raises(StatusError, match=rf"must be \[{len(x)}, 200\]"):  # Each thread has its own last error.
            on("matmul", x, w, x, None)
        return y

    inputs = [on.normal(rows, 512) for rows in (1, 2, 3, 9, 17, 40)]
    with ThreadPoolExecutor(len(inputs)) as pool:
        for x, y in zip(inputs, pool.map(work, inputs), strict=True):
            assert error_of(y[0], wide(x)[0] @ quantized.values.T) < on.matmul_tolerance
            assert (y == y[0]).all()
