"""The Python package's ops against PyTorch's, in float64."""

import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from c_abi import Quantized, error_of
from package import MATMUL_ERROR, bitmill, needs_gpu, on_each_device, run_script, weight_of

N, K = 96, 256


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def exact(*tensors):
    return [tensor.double().cpu() for tensor in tensors]


@on_each_device
@pytest.mark.parametrize("shape", [(K,), (5, K), (2, 20, K)])
@pytest.mark.parametrize("format_name", ["Q8_0", "mlx-4-g64-bf16"])
def test_matmul(device, shape, format_name):
    stored = Quantized(format_name, N, K)
    x = torch.randn(shape, device=device)
    y = bitmill.matmul(x, weight_of(stored, device))
    assert (y.shape, y.dtype, y.device) == ((*shape[:-1], N), x.dtype, x.device)
    assert error_of(y, x.double().cpu() @ stored.values.T) < MATMUL_ERROR[device]


@on_each_device
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_matmul_reads_and_writes_views_where_they_lie(device, dtype):
    stored = Quantized("Q8_0", N, K)
    w = weight_of(stored, device)
    x = torch.randn(2, 3, K + 8, device=device).to(dtype)[..., 3 : K + 3]
    wide = torch.zeros(2, 3, N + 5, device=device)
    out = wide[..., 2 : N + 2]
    assert bitmill.matmul(x, w, out=out) is out
    assert error_of(out, x.double().cpu() @ stored.values.T) < MATMUL_ERROR[device]
    assert not wide[..., :2].any() and not wide[..., N + 2 :].any()
    y = bitmill.matmul(x, w)
    assert y.dtype == dtype
    assert error_of(y, out) < torch.finfo(dtype).eps
    assert bitmill.matmul(x[:0], w).shape == (0, 3, N)


@on_each_device
def test_matmul_options_and_joins(device):
    a, b = Quantized("Q8_0", N, K), Quantized("Q8_0", N, K)
    wa, wb = weight_of(a, device), weight_of(b, device)
    x, norm, bias, out = (torch.randn(shape, device=device) for shape in [(3, K), K, N, (3, N)])
    x64, norm64, bias64, before = exact(x, norm, bias, out)
    bitmill.matmul(x, wa, bias=bias, activation="tanh", norm_weight=norm, norm_eps=0.5, out=out, accumulate=True)
    expected = before + torch.tanh(F.rms_norm(x64, [K], norm64, 0.5) @ a.values.T + bias64)
    assert error_of(out, expected) < MATMUL_ERROR[device]
    both = bitmill.matmul(x, bitmill.join([wa, wb]))
    assert error_of(both, x64 @ torch.cat([a.values, b.values]).T) < MATMUL_ERROR[device]
    gated = bitmill.matmul(x, bitmill.join([wa, wb], gate_up=True), activation="silu")
    assert error_of(gated, F.silu(x64 @ a.values.T) * (x64 @ b.values.T)) < 2 * MATMUL_ERROR[device]


@on_each_device
def test_experts(device):
    stored = Quantized("Q8_0", 4, N, K)
    w = weight_of(stored, device)
    x, logits = torch.randn(2, 3, K, device=device), torch.randn(2, 3, 4, device=device)
    ids, mix = bitmill.route(logits, 2, renormalize=False)
    best = logits.softmax(-1).topk(2)
    assert torch.equal(ids.long(), best.indices)
    assert error_of(mix, best.values) < 1e-5
    each = torch.einsum("btk,btenk->bten", x.double().cpu(), stored.values[ids.long().cpu()])
    assert error_of(bitmill.matmul(x, w, expert_ids=ids), each) < MATMUL_ERROR[device]
    mixed = bitmill.matmul(x, w, expert_ids=ids, expert_mix=mix)
    assert error_of(mixed, (each * mix.cpu()[..., None]).sum(-2)) < MATMUL_ERROR[device]
    assert error_of(bitmill.matmul(x, w.expert(3)), x.double().cpu() @ stored.values[3].T) < MATMUL_ERROR[device]
    assert error_of(bitmill.dequantize(w, out=torch.empty(w.shape, device=device)), stored.values) < 1e-5
    assert error_of(torch.from_numpy(bitmill.dequantize(w.expert(2))), stored.values[2]) < 1e-5


@on_each_device
def test_embed_and_an_id_out_of_range(device):
    stored = Quantized("Q8_0", N, K)
    table, ids = weight_of(stored, device), ints([[5, 0], [N - 1, 5]], device)
    assert error_of(bitmill.embed(ids, table, scale=2), 2 * stored.values[ids.long().cpu()]) < 1e-5
    with pytest.raises(ValueError, match="out of range"):
        bitmill.synchronize(bitmill.embed(ids + 1, table))
    bitmill.synchronize(ids)


@on_each_device
def test_ops_on_rows(device):
    tensors = [torch.randn(shape, device=device) for shape in [(2, 3, 64), (2, 3, 64), 64, 64, 64]]
    x, other, weight, bias, scale = tensors
    x64, other64, weight64, bias64, scale64 = exact(*tensors)
    got = bitmill.elementwise(x, activation="gelu_erf", scale=3, times=other, plus=bias)
    assert error_of(got, 3 * F.gelu(x64) * other64 + bias64) < 1e-5
    assert error_of(bitmill.rms_norm(x, weight, eps=0.1), F.rms_norm(x64, [64], weight64, 0.1)) < 1e-5
    total = torch.empty_like(x)
    got = bitmill.layer_norm(x, weight, bias, addend=other, addend_scale=scale, sum_out=total)
    assert error_of(total, x64 + other64 * scale64) < 1e-5
    assert error_of(got, F.layer_norm(x64 + other64 * scale64, [64], weight64, bias64)) < 1e-5
    assert torch.equal(bitmill.argmax(x).long(), x.argmax(-1))
    assert int(bitmill.argmax(bias)) == int(bias.argmax())
    assert error_of(bitmill.softmax(x, out=x), x64.softmax(-1)) < 1e-5


@on_each_device
def test_rope(device):
    x, frequencies = torch.randn(2, 3, 4, 32, device=device), torch.rand(16, device=device)
    positions = ints([[0, 1, 2], [7, 8, 9]], device)
    x64, angles = x.double().cpu(), (positions.double()[..., None, None] * frequencies.double()).cpu()
    turned = torch.complex(x64[..., :16], x64[..., 16:]) * torch.polar(torch.ones_like(angles), angles)
    assert error_of(bitmill.rope(x, positions, frequencies), torch.cat([turned.real, turned.imag], -1)) < 1e-5


def attend(q, k, v):
    """Causal, with the queries last."""
    q, k, v = (tensor.transpose(0, 1) for tensor in exact(q, k, v))
    mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(0, 1)


@on_each_device
def test_attention(device):
    q, k, v = (torch.randn(45, heads, 64, device=device) for heads in (4, 2, 2))
    assert error_of(bitmill.attention(q[-9:], k, v), attend(q[-9:], k, v)) < 2e-3

    cache = bitmill.PagedCache(4, 2, 64, device=device)
    batch = {"positions": [*range(40), *range(5)], "starts": [0, 40, 45], "page_table": [[3, 1], [0, 0]]}
    batch = {name: ints(values, device) for name, values in batch.items()}
    assert bitmill.paged_attention(None, k, v, cache, **batch) is None
    expected = torch.cat([attend(q[rows], k[rows], v[rows]) for rows in (slice(40), slice(40, 45))])
    assert error_of(bitmill.paged_attention(q, None, None, cache, **batch), expected) < 2e-3


@pytest.mark.parametrize("device", ["cpu", "ref", "sim"])
def test_numpy_on_the_devices_that_take_host_arrays(device):
    stored = Quantized("Q8_0", N, K)
    x = np.random.default_rng(0).standard_normal((3, K + 2), np.float32)[:, 2:]
    x.flags.writeable = False
    w, expected = weight_of(stored, device), torch.from_numpy(x.astype(float)) @ stored.values.T
    y = bitmill.matmul(x, w)
    assert (type(y), y.dtype) == (np.ndarray, np.float32)
    assert error_of(torch.from_numpy(y), expected) < (1e-2 if device == "cpu" else 1e-3)
    wide = np.ones((3, N + 1), np.float32)
    bitmill.matmul(x, w, bias=torch.ones(N), out=wide[:, 1:], accumulate=True)
    np.testing.assert_allclose(wide, np.pad(y + 2, [(0, 0), (1, 0)], constant_values=1), atol=1e-5)


JAX = """
import os, sys
os.environ.update(JAX_PLATFORMS=sys.argv[1], XLA_PYTHON_CLIENT_PREALLOCATE="false")
import bitmill, jax, jax.numpy as jnp, numpy as np, pytest
dense, x = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
w = bitmill.quantize(dense, "F32").to(sys.argv[1])
first, second = (bitmill.matmul(jnp.asarray(x) * factor, w) for factor in (1, 2))
assert isinstance(first, jax.Array)
np.testing.assert_allclose([first + 0, second / 2], [x @ dense.T] * 2, atol=1e-4)
assert not jnp.zeros_like(first).any()
assert bitmill.argmax(first).tolist() == first.argmax(-1).tolist()
assert bitmill.softmax(first.astype(jnp.bfloat16)).dtype == jnp.bfloat16
with pytest.raises(ValueError, match="immutable"):
    bitmill.softmax(first, out=first)
print("done")
"""


@on_each_device
def test_jax(device):
    """In a process of its own, since JAX's threads make every later fork unsafe."""
    assert run_script(JAX, device) == "done\n"


def test_other_threads_run_during_an_op():
    """With no forced switches, this thread gets the GIL back before the other ends only if the op lets go of it."""
    w = bitmill.quantize(np.ones((512, 512), np.float32), "F32").to("ref")
    x, out = np.ones((2, 64, 512), np.float32)
    overtaken, results = threading.Event(), []

    def multiply():
        while len(results) < 100 and not overtaken.is_set():
            results.append(bitmill.matmul(x, w, out=out))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread = threading.Thread(target=multiply)
        thread.start()
        overtaken.set()
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert 0 < len(results) < 100


def test_wrong_operands_raise():
    w, x = weight_of(Quantized("Q8_0", N, K), "cpu"), torch.zeros(4, K)
    frozen, heads = np.broadcast_to(np.zeros(N, np.float32), (1, N)), torch.zeros(1, 1, 64)
    batch = {"positions": ints([0], "cpu"), "starts": ints([0, 1], "cpu"), "page_table": ints([[1]], "cpu")}
    for error, message, call in [
        (ValueError, r"x is \[4, 255\]", lambda: bitmill.matmul(x[:, 1:], w)),
        (ValueError, "x is float64", lambda: bitmill.matmul(x.double().numpy(), w)),
        (ValueError, "ids is int64", lambda: bitmill.embed(torch.tensor([1]), w)),
        (ValueError, "contiguous", lambda: bitmill.matmul(torch.zeros(K, 4).T, w)),
        (ValueError, "contiguous", lambda: bitmill.matmul(torch.zeros(2, 4, K)[:, :3], w)),
        (ValueError, "contiguous", lambda: bitmill.matmul(x.numpy()[::-1], w)),
        (ValueError, "too few axes", lambda: bitmill.softmax(x[0, 0])),
        (ValueError, "out is read-only", lambda: bitmill.matmul(x[:1], w, out=frozen)),
        (ValueError, "bias has the empty shape", lambda: bitmill.matmul(x, w, bias=torch.zeros(0))),
        (ValueError, "overlaps", lambda: bitmill.matmul(x, w, out=x[:, :N])),
        (ValueError, "needs `out`", lambda: bitmill.matmul(x, w, accumulate=True)),
        (ValueError, "unknown activation", lambda: bitmill.matmul(x, w, activation="mish")),
        (ValueError, r"must be \[rows, heads, 64\]", lambda: bitmill.attention(heads, heads[None], heads)),
        (ValueError, "lacks", lambda: bitmill.paged_attention(*[heads] * 3, bitmill.PagedCache(1, 1, 64), **batch)),
        (TypeError, "not list", lambda: bitmill.matmul([0.0] * K, w)),
        (TypeError, "bias must be an array", lambda: bitmill.matmul(x, w, bias=1.0)),
        (TypeError, "Weight is needed", lambda: bitmill.matmul(x, x)),
        (TypeError, "not None", lambda: bitmill.synchronize(None)),
        (Exception, "[Mm]eta", lambda: bitmill.matmul(x.to("meta"), w)),
    ]:
        with pytest.raises(error, match=message):
            call()


@needs_gpu
def test_devices_must_agree():
    w, x = weight_of(Quantized("Q8_0", N, K), "cpu"), torch.zeros(4, K)
    with pytest.raises(ValueError, match="x is on cuda:0, but the op runs on cpu"):
        bitmill.matmul(x.cuda(), w)
    with pytest.raises(ValueError, match="bias is on cpu, but the op runs on cuda:0"):
        bitmill.matmul(x.cuda(), w.to("cuda"), bias=np.zeros(N, np.float32))


@needs_gpu
@pytest.mark.parametrize("rows", [1, 40])
def test_ops_wait_in_the_callers_stream_and_the_host_does_not(rows):
    stored = Quantized("Q8_0", N, K)
    w, x, late = weight_of(stored, "cuda"), torch.zeros(rows, K, device="cuda"), torch.randn(rows, K, device="cuda")
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for delay in 0, 400_000_000:  # the first turn loads every kernel, which may wait
            x.zero_()
            torch.cuda._sleep(delay)
            x.copy_(late)
            y = bitmill.matmul(x, w) + 0
        assert not stream.query()
        bitmill.synchronize(y)
        assert stream.query()
    assert error_of(y, late.double().cpu() @ stored.values.T) < 1e-3
