"""torch.compile, CUDA graphs, autocast and the drop-in for scaled_dot_product_attention."""

from functools import partial

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from fp8lab import kernels
from fp8lab.reference import CUDNN, Quantized

from ..problems import gaussian
from .running import RECIPES, assert_same, on, run, with_lse

_NOISE = torch.randn(2, 1, 1, 20, 30, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def compiled(device):
    """Inductor on a GPU. On a CPU it would need a C++ compiler, and traces no more than this."""
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    return partial(torch.compile, fullgraph=True, backend=backend)


@pytest.mark.parametrize("recipe", [*RECIPES, CUDNN.with_formats(gradients="e5m2")], ids=range(8))
def test_compiled_equals_eager(recipe, compiled, device):
    arrays, packing = gaussian([20, 9], [30, 5], heads=1)
    tensors = on(device, arrays)
    options = {name: torch.tensor(x, device=device) for name, x in packing.items()}
    options |= {"recipe": recipe, "window": (8, 2), "dropout_p": 0.1, "dropout_seed": 7}
    assert_same(run(*tensors, compiled(with_lse), **options), run(*tensors, **options))


def test_one_graph_serves_every_length(compiled, device):
    function = compiled(partial(with_lse, causal=True), dynamic=True)
    for i, lengths in enumerate([(20, 30), (150, 70)]):
        tensors = on(device, gaussian(*lengths, heads=1)[0])
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_same(run(*tensors, function), run(*tensors, causal=True))


def test_the_other_entry_points_compile(compiled, device):
    q, k, v, dout = on(device, gaussian(20, 20, heads=1)[0])
    cache = kernels.quantize(k, "e4m3", block=32, rule="mx_rceil")
    values = Quantized(v.to(torch.float8_e4m3fn), torch.tensor(0.5, device=device), "e4m3")
    offsets = torch.tensor([0, 20], device=device)

    def entries(q, k, v):
        out, lse = with_lse(q, cache, values)
        params = {"descale_q": 0.01, "scale_o": offsets[1]}
        return (
            *kernels.attention_backward(q, k, values, dout, out=out, lse=lse),
            *kernels.attention(q, k, v, recipe="cudnn", fp8_params=params, return_amax=True),
            kernels.attention(q[0], k[0], v[0], cu_seqlens_q=[0, 20], cu_seqlens_k=[0, 20]),
            kernels.flash_attn_varlen_fp8_func(q[0], k[0], v[0], offsets, offsets, 20, 20),
            kernels.scaled_dot_product_attention(
                q[0, :, 0], k[0, :, 0], v[0, :, 0], is_causal=True
            ),
        )

    assert_same(*(dict(enumerate(f(q, k, v))) for f in (compiled(entries), entries)))


def test_compiled_delayed_scaling_equals_eager(compiled, device):
    modules = [kernels.DelayedScalingAttention().to(device) for _ in range(2)]
    functions = [compiled(modules[0]), modules[1]]
    for seed in range(2):
        tensors = on(device, gaussian(20, 20, heads=1, seed=seed)[0])
        assert_same(*(run(*tensors, f, return_lse=True) for f in functions))
        for module in modules:
            module.update()
        assert torch.equal(modules[0].scale, modules[1].scale)


def test_a_second_derivative_is_refused(device):
    q = on(device, gaussian(9, 9, heads=1)[0])[0].requires_grad_()
    (dq,) = torch.autograd.grad(kernels.attention(q, q, q).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        dq.sum().backward()


def test_a_call_that_was_checked_before_is_not_mistaken_for_another(device):
    q = on(device, gaussian(9, 9, heads=1)[0], torch.float32)[0]
    assert not kernels.attention(q, q, q, window=(2, 0)).requires_grad
    assert kernels.attention(q.clone().requires_grad_(), q, q, window=(2, 0)).requires_grad
    with torch.autocast(device, torch.bfloat16):
        assert kernels.attention(q, q, q, window=(2, 0)).dtype == torch.bfloat16
    with pytest.raises(ValueError, match="window must be"):
        kernels.attention(q, q, q, window=(2.0, 0))


def test_checkpointing_redraws_the_same_dropout(device):
    tensors = on(device, gaussian(20, 20, heads=1)[0])
    results = []
    for function in (with_lse, partial(checkpoint, with_lse, use_reentrant=False)):
        torch.manual_seed(0)
        results.append(run(*tensors, function, dropout_p=0.5))
    assert_same(*results)


def test_autocast(device):
    tensors = on(device, gaussian(20, 20, heads=1)[0])
    with torch.autocast(device, torch.bfloat16):
        got = run(tensors[0].float(), tensors[1], tensors[2].float(), tensors[3])
    assert (got["out"].dtype, got["dq"].dtype) == (torch.bfloat16, torch.float32)
    assert_same(got, run(*tensors))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_cuda_graph_replays_with_new_data_offsets_and_dropout(recipe):
    tensors = on("cuda", gaussian([200, 100], [200, 100], dim=128)[0])
    offsets = torch.tensor([0, 200, 300], device="cuda")
    step = partial(run, *tensors, recipe=recipe, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    step(), step(dropout_p=0.1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        plain, dropped = step(), step(dropout_p=0.1)
    tensors[0].normal_()
    offsets[1] = 17
    graph.replay()
    assert_same(plain, step())
    first = dropped["out"].clone()
    graph.replay()
    assert not torch.equal(dropped["out"], first)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(1, 2, 20, 32), (1, 1, 30, 32), (1, 1, 30, 16)], {"is_causal": True, "scale": 0.3}),
        ([(4, 20, 32), (2, 30, 32), (2, 30, 32)], {"enable_gqa": True}),
        ([(2, 1, 1, 20, 32), (1, 30, 32), (30, 32)], {}),
        ([(20, 32), (30, 32), (30, 32)], {"attn_mask": causal_lower_right(20, 30)}),
        ([(2, 2, 1, 20, 32), (30, 32), (30, 32)], {"attn_mask": _NOISE > -0.5}),
        ([(2, 20, 32), (2, 30, 32), (2, 30, 32)], {"attn_mask": _NOISE[0, 0, 0]}),
    ],
)
def test_the_drop_in_is_close_to_torchs(shapes, options, device):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
    if type(mask := options.get("attn_mask")) is torch.Tensor:
        options = {"attn_mask": mask.to(device)}
    got = kernels.scaled_dot_product_attention(*inputs, **options)
    if hasattr(mask, "variant"):
        options = {"attn_mask": torch.ones(20, 30, dtype=bool, device=device).tril(10)}
    wanted = scaled_dot_product_attention(*inputs, **options)
    dout = torch.randn_like(wanted)
    for a, b in zip(
        *((x, *torch.autograd.grad(x, inputs, dout)) for x in (got, wanted)), strict=True
    ):
        assert a.shape == b.shape
        assert (a - b).norm() < 0.12 * b.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask": torch.ones(5, 4, dtype=bool)}, "attn_mask must broadcast to the scores'"),
        ({"attn_mask": causal_lower_right(5, 6)}, r"attn_mask must be for the lengths \(5, 5\)"),
        ({"query": torch.ones(4, 5, 8)}, "or differ in heads with enable_gqa=True"),
        ({"key": torch.ones(8)}, "key must have shape"),
    ],
)
def test_the_drop_in_refuses_what_it_cannot_do(options, message):
    tensors = dict.fromkeys(("query", "key", "value"), torch.ones(2, 5, 8))
    with pytest.raises(ValueError, match=message):
        kernels.scaled_dot_product_attention(**tensors | options)
