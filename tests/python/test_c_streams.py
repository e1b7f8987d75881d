"""The C interface on the caller's CUDA streams and in the caller's graphs."""

from concurrent.futures import ThreadPoolExecutor

import c_abi
import pytest
import torch
from c_abi import Handle, Quantized, StatusError, call, error_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
WIDTH = 1024
DELAY_CYCLES = 400_000_000


class Layer:
    """Ops that between them take scratch memory, counters, a temporary cache and chains of launches."""

    def __init__(self):
        torch.manual_seed(0)
        self.context = Handle("context_create", "cuda", 0)
        self.dense = Quantized("mlx-4-g64-bf16", WIDTH, WIDTH)
        self.lent = self.dense.data("cuda")
        self.prepared = Handle("weight_prepare", self.context, self.dense.data())
        self.in_place = Handle("weight_in_place", self.context, self.lent)
        self.experts = Handle("weight_prepare", self.context, Quantized("Q8_0", 8, WIDTH, WIDTH).data())
        torch.cuda.synchronize()

    def __call__(self, x):
        """On PyTorch's current stream, between ops of PyTorch's own."""
        context = Handle("context_on_stream", self.context, torch.cuda.current_stream().cuda_stream)
        a, b, c, y = torch.full((4, *x.shape), torch.nan, device="cuda")
        ids, mix = torch.empty(len(x), 2, dtype=torch.int32, device="cuda"), torch.empty(len(x), 2, device="cuda")
        call("matmul", context, x, self.prepared, a, None)
        call("matmul", context, x, self.in_place, b, None)
        call("attention", context, a, x, b, c, 128, None)
        call("rms_norm", context, c, c, None)
        call("route", context, c[:, :8], ids, mix, None)
        call("matmul", context, c, self.experts, y, c_abi.matmul_options(expert_ids=ids, expert_mix=mix))
        return a + 0, y + 0

    def check(self, x, results):
        """The first matmul against PyTorch, and the whole against a run with nothing beside it."""
        torch.cuda.synchronize()
        assert error_of(results[0], x.double().cpu() @ self.dense.values.T) < 1e-3
        assert torch.equal(results[1], self(x)[1])


@pytest.fixture
def layer():
    return Layer()


def test_ops_wait_in_the_callers_stream_and_the_host_does_not(layer):
    x, late = torch.zeros(40, WIDTH, device="cuda"), torch.randn(40, WIDTH, device="cuda")
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        layer(x)  # compiles
        torch.cuda._sleep(DELAY_CYCLES)
        x.copy_(late)
        results = layer(x)
    assert not stream.query()
    layer.check(late, results)


@pytest.mark.parametrize("rows", [1, 40])
def test_the_very_first_call_can_be_captured(layer, rows):
    x, graph = torch.zeros(rows, WIDTH, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        layer.check(x, results)


def test_a_captured_decode_step_follows_its_positions(layer):
    steps, graph = 40, torch.cuda.CUDAGraph()
    cache = Handle("cache_create", layer.context, 2, 2, 64, None)
    qkv, step, y = (
        torch.randn(steps, 384, device="cuda"),
        torch.zeros(1, 384, device="cuda"),
        torch.zeros(1, 128).cuda(),
    )
    batch = [torch.tensor(values, dtype=torch.int32, device="cuda") for values in ([0], [0, 1], [1, 0])]
    with torch.cuda.graph(graph):
        context = Handle("context_on_stream", layer.context, torch.cuda.current_stream().cuda_stream)
        call("paged_attention", context, *step.chunk(3, 1), y, cache, (c_abi.Tensor * 3)(*map(c_abi.view, batch)), None)
        batch[0] += 1
    got = []
    for row in qkv:
        step.copy_(row)
        graph.replay()
        got.append(y.clone())
    q, k, v = qkv.double().cpu().view(steps, 3, 2, 64).permute(1, 2, 0, 3)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert error_of(torch.cat(got), expected.transpose(0, 1).flatten(1)) < 2e-3


def test_threads_with_streams_of_their_own(layer):
    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [layer(x) for _ in range(30)]

    inputs = [torch.randn(rows, WIDTH, device="cuda") for rows in (1, 1, 1, 40, 40, 40)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(inputs)) as pool:
        runs = list(pool.map(work, inputs))
    for x, results in zip(inputs, runs, strict=True):
        layer.check(x, results[0])
        assert all(torch.equal(y, results[0][1]) for _, y in results)


def test_host_memory_is_refused(layer):
    x = torch.zeros(1, WIDTH)
    with pytest.raises(StatusError, match="matmul: x is not in the memory of cuda:0"):
        call("matmul", layer.context, x, layer.prepared, x.cuda(), None)
    with pytest.raises(StatusError, match="codes is not in the memory of cuda:0"):
        Handle("weight_in_place", layer.context, layer.dense.data())


def test_gpu_memory_cannot_be_prepared(layer):
    with pytest.raises(StatusError, match="must be in host memory"):
        Handle("weight_prepare", layer.context, layer.lent)
