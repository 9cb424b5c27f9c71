"""`kernels.moe`."""

import pytest
import torch

from fp8lab import compare, compare_kernel, kernels, reference, sweep
from fp8lab.kernels.experts.routing import sort_by_expert

from ..experts import BLOCKS, layer


@pytest.mark.parametrize("scaling", BLOCKS)
def test_each_scaling_with_empty_experts_and_skipped_slots(scaling, device, rng):
    *operands, weights, ids = layer(rng, 9, sides=(160, 40), scaling=scaling, device=device)
    ids[ids == 1], ids[0], ids[1] = -1, -1, 3
    weights[ids < 0] = torch.nan
    compare(kernels.moe(*operands, weights, ids), reference.moe(*operands, weights, ids)).check()


def test_its_logic_is_the_references(device, rng):
    inputs = layer(rng, 6, 3, sides=(64, 32), device=device)
    report = compare_kernel(reference.moe, kernels.moe, *inputs, activation="swigluoai")
    assert (report.verdict, report.logic) == ("noise", "same")


@pytest.mark.parametrize(
    "cast", [{"block": 32, "rule": "mx_rceil"}, {"block": (4, 32)}, {}], ids=str
)
def test_a_quantized_x(cast, device, rng):
    x, *rest = layer(rng, 9, 2, sides=(64, 32), device=device)
    x, options = kernels.quantize(x, "e4m3", **cast), {"accumulator": "promoted"}
    out = kernels.moe(x, *rest, **options)
    assert out.dtype == torch.bfloat16
    compare(out, reference.moe(x, *rest, **options)).check()


def test_bad_ids_are_skipped_and_a_token_does_not_depend_on_the_others(device, rng):
    """The simulator would raise on a stray read."""
    x, w1, w2, weights, ids = layer(rng, 8, 3, sides=(64, 32), device=device)
    bad = ids.clone()
    ids[:4, 0], bad[:4, 0] = -1, torch.tensor([3, -7, 1 << 32, -(1 << 40)])
    out = kernels.moe(x, w1, w2, weights, ids.int())
    strided = (t.flip(0).T.contiguous().T for t in (x, weights, bad))
    assert torch.equal(kernels.moe(next(strided), w1, w2, *strided).flip(0), out)
    assert kernels.moe(x[:0], w1, w2, weights[:0], ids[:0]).shape == (0, 64)


def test_slots_are_sorted_in_order(device, rng):
    ids = torch.tensor(rng.integers(-1, 4, (1500, 3)), device=device)
    rows, sizes = sort_by_expert(ids, 5)
    order = torch.where(ids < 0, 5, ids).flatten().argsort(stable=True)
    assert torch.equal(rows.long(), torch.where(ids < 0, -1, order.argsort().view(ids.shape)))
    assert torch.equal(sizes.long(), ids[ids >= 0].bincount(minlength=5))


def test_bad_arguments_are_named(device, rng):
    x, w1, w2, weights, ids = layer(rng, device=device)
    with pytest.raises(TypeError, match="topk_ids must be a torch tensor of int32 or int64"):
        kernels.moe(x, w1, w2, ids.float(), weights)
    with pytest.raises(TypeError, match="w1 must be a Quantized"):
        kernels.moe(x, w1.codes.float(), w2, weights, ids)
    with pytest.raises(ValueError, match="w2 must have shape"):
        kernels.moe(x, w1, w1, weights, ids)


def test_a_backward_pass_raises(device, rng):
    inputs = layer(rng, 2, 2, sides=(32, 32), device=device)
    inputs[3].requires_grad_()
    with pytest.raises(RuntimeError, match="moe has no gradient"):
        kernels.moe(*inputs).sum().backward()


@pytest.mark.long
def test_a_block_is_one_graph_under_torch_compile(device, rng):
    x, *rest = layer(rng, 4, 2, sides=(64, 32), device=device)

    def block(x, weight):
        normed, total = kernels.rms_norm_quantize(x, weight, residual=x, block=32)
        gated = kernels.swiglu_quantize(total, activation="swigluoai")
        return kernels.moe(normed, *rest), kernels.moe(total, *rest), gated.descale

    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(x, x[0]), block(x, x[0])))


@pytest.mark.long
def test_a_sweep_passes(device):
    sweep(reference.moe, kernels.moe, device=device, count=4, repeats=1, also="gelu").check()


@pytest.mark.gpu
def test_a_cuda_graph_is_replayed_with_new_ids(rng):
    *operands, ids = layer(rng, 300, 8, sides=(512, 256), scaling="128x128", device="cuda")
    kernels.moe(*operands, ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = kernels.moe(*operands, ids)
    ids.copy_(torch.where(ids == 3, -1, (ids + 1) % 8))
    graph.replay()
    assert torch.equal(out, kernels.moe(*operands, ids))
    compare(out, reference.moe(*operands, ids)).check()
