"""bitmill.torch, against float layers that hold the same decoded weights."""

import copy
import gc
import io

import pytest
import torch
import transformers
from c_abi import error_of
from package import MATMUL_ERROR, bitmill, needs_gpu, on_each_device

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
WIDTH = 256


def decoded(model, original):
    """`original`, in float64 on the CPU, with the weights that `model` stands for."""
    original = copy.deepcopy(original).to("cpu", torch.float64)
    for name, layer in model.named_modules():
        if isinstance(layer, bitmill.torch.Linear):
            weight = torch.from_numpy(bitmill.dequantize(layer.weight)).double()
            original.get_submodule(name).weight = torch.nn.Parameter(weight)
    return original


def two_layers(device):
    if device == "cuda":
        gc.collect()  # so that no earlier test's weight is freed during a capture
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.Tanh(), torch.nn.Linear(2 * WIDTH, 64, bias=False)]
    original = torch.nn.Sequential(*layers)
    model = copy.deepcopy(original)
    assert bitmill.torch.quantize(model, "Q4_K") == ["0", "2"]
    return model.to(device), decoded(model, original)


@on_each_device
def test_forward_and_the_gradient_of_x(device):
    model, reference = two_layers(device)
    x = torch.randn(WIDTH, 3, 2, device=device).permute(2, 1, 0).requires_grad_()
    x64 = x.detach().double().cpu().requires_grad_()
    y, expected = model(x), reference(x64)
    assert error_of(y, expected) < 2 * MATMUL_ERROR[device]
    assert torch.equal(model(x.detach()), y)
    del model
    y.sum().backward()
    expected.sum().backward()
    assert error_of(x.grad, x64.grad) < 2 * MATMUL_ERROR[device]


@on_each_device
def test_casting_copying_and_storing(device):
    model, _ = two_layers(device)
    x = torch.randn(3, WIDTH, device=device)
    expected = model(x)
    assert model.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(model(x), expected)
    assert torch.equal(copy.deepcopy(model).cpu().to(device)(x), expected)

    def stored(thing, **options):
        torch.save(thing, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), **options)

    other = torch.nn.Sequential(
        torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.Tanh(), torch.nn.Linear(2 * WIDTH, 64, False)
    )
    bitmill.torch.quantize(other.to(device), "Q8_0")
    other.load_state_dict(stored(model.state_dict(), weights_only=True))
    assert torch.equal(other(x), expected)
    whole = stored(model, weights_only=False)
    del model
    assert torch.equal(whole(x.requires_grad_()), expected)


@on_each_device
def test_compile_takes_it_in_one_graph(device):
    """Inductor's C++ for the CPU takes too long to build."""
    model, _ = two_layers(device)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for rows in 1, 4, 40:
        x = torch.randn(rows, WIDTH, device=device)
        assert error_of(compiled(x), model(x)) < MATMUL_ERROR[device]
    x.requires_grad_()
    (got,), (expected,) = (torch.autograd.grad(run(x).sum(), x) for run in (compiled, model))
    assert error_of(got, expected) < MATMUL_ERROR[device]


@needs_gpu
@pytest.mark.parametrize("rows", [1, 4, 40])
def test_a_cuda_graph_replays_it(rows):
    model, reference = two_layers("cuda")
    x, graph = torch.zeros(rows, WIDTH, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert error_of(y, reference(x.double().cpu())) < 2e-3


@needs_gpu
@pytest.mark.parametrize("rows", [1, 40])
def test_compile_with_cuda_graphs(rows):
    model, reference = two_layers("cuda")
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):  # a warm-up, the recording, and replays
            x = torch.randn(rows, WIDTH, device="cuda")
            assert error_of(compiled(x), reference(x.double().cpu())) < 2e-3
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


@on_each_device
def test_a_transformers_model_with_its_layers_swapped(device):
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "hidden_size": WIDTH, "intermediate_size": 352, "num_hidden_layers": 2}
    config = transformers.Qwen2Config(**sizes, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True)
    original = transformers.Qwen2ForCausalLM(config).eval()
    model = copy.deepcopy(original).to(device)
    assert len(bitmill.torch.quantize(model, "Q4_K")) == 2 * 7 + 1
    assert not any(isinstance(layer, torch.nn.Linear) for layer in model.modules())
    mlp = model.model.layers[0].mlp
    assert (mlp.up_proj.weight.format, mlp.down_proj.weight.format) == ("Q4_K", "Q5_0")
    reference, ids = decoded(model, original), torch.randint(320, (2, 12))
    with torch.no_grad():
        error = error_of(model(ids.to(device)).logits, reference(ids).logits)
        assert error < 3 * MATMUL_ERROR[device] < error_of(original(ids).logits, reference(ids).logits)
        options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        answer = model.generate(ids.to(device), **options)
        expected = reference(answer.sequences.cpu()).logits[:, -5:-1]
        assert error_of(torch.stack(answer.logits, 1), expected) < 3 * MATMUL_ERROR[device]


def test_which_layers_are_swapped():
    shared = torch.nn.Linear(64, 8)
    model = torch.nn.ModuleDict(
        {"a": shared, "b": shared, "odd": torch.nn.Linear(33, 8), "head": torch.nn.Linear(64, 8)}
    )
    assert bitmill.torch.quantize(model, "Q8_0", skip=["head"]) == ["a", "b"]
    assert model.a is model.b
    assert type(model.odd) is type(model.head) is torch.nn.Linear
    with pytest.raises(ValueError, match="multiple of 32"):
        bitmill.torch.Linear.from_linear(model.odd, "Q8_0")
