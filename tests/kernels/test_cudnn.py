"""cuDNN's way: per-tensor FP8 in and out, `fp8_params`, amaxes, and delayed scaling."""

import copy
from functools import partial

import numpy as np
import pytest
import torch

from fp8lab import compare, compare_kernel, kernels, reference
from fp8lab.kernels.delayed import TENSORS
from fp8lab.reference import CUDNN, DelayedScaling, Quantized

from ..problems import gaussian
from ..reference.ops.attention.test_cudnn import PARAMS, RECORDED
from .running import on

AMAXES = ("amax_dQ", "amax_dK", "amax_dV", "amax_dP")


def recorded(name, device):
    return torch.tensor(RECORDED[name][:, :, :1]).to(device).view(torch.float8_e4m3fn)


def test_fp8_in_and_out_gives_cudnns_recorded_codes(device):
    inputs = [recorded(name, device) for name in ("q", "k", "v", "do")]
    params = {name: torch.tensor(x, device=device).view(1, 1, 1, 1) for name, x in PARAMS.items()}
    options = {"causal": True, "recipe": "cudnn", "fp8_params": params, "return_amax": True}
    results = kernels.attention(*inputs[:3], **options, return_lse=True)
    compare(results, reference.attention(*inputs[:3], **options)).check()

    cudnns = Quantized(recorded("causal/o", device), 1 / 64, "e4m3")
    forward = {"out": cudnns, "lse": results[1]}
    grads = kernels.attention_backward(*inputs, **forward, **options)
    compare(grads, reference.attention_backward(*inputs, **forward, **options)).check()
    for name, got in (("o", results[0]), ("dq", grads[0]), ("dk", grads[1])):
        assert got.descale.item() == 1 / 64
        assert (
            got.codes.float() == recorded(f"causal/{name}", device).float()
        ).float().mean() > 0.8


@pytest.mark.parametrize("gradients", ["e4m3", "e5m2"])
def test_autograd_under_given_scales_returns_the_amaxes_as_gradients(gradients, device):
    *qkv, dout = on(device, gaussian(70, 90)[0])
    params = {f"descale_{name}": 0.011 for name in ("q", "k", "v", "dO")}
    params |= {"scale_s": 300, "scale_dP": 150, "scale_o": 900, "scale_dQ": 99, "scale_dK": 77}
    params |= {name: torch.zeros(1, device=device, requires_grad=True) for name in AMAXES}
    recipe = CUDNN.with_formats(gradients=gradients)
    options = {"fp8_params": params, "return_amax": True, "dropout_p": 0.1, "dropout_seed": 0}
    out, amax_s, amax_o = kernels.attention(
        *(x.requires_grad_() for x in qkv), recipe=recipe, **options
    )
    out.backward(dout)
    actual = {"out": out, "amax_s": amax_s, "amax_o": amax_o}
    actual |= {f"d{name}": x.grad for name, x in zip("qkv", qkv, strict=True)}
    actual |= {name: params[name].grad[0] for name in AMAXES}
    compare(actual, reference.attention(*qkv, dout, recipe=recipe, **options)).check()
    assert out.abs().max().item() == pytest.approx(448 / 900, rel=0.01) != amax_o.item()  # it clips


def test_long_sums_shrink_as_on_cudnn_and_the_recipe_expects_it(device):
    q, k, v, _ = gaussian(8, 4096, heads=1)[0]
    q, k, v = on(device, (q, k, v + 2))
    kernel = partial(kernels.attention, recipe="cudnn")
    compare_kernel(reference.attention, kernel, q, k, v, recipe="cudnn").check()
    assert 0.9 < kernel(q, k, v).float().mean() / v.float().mean() < 0.96


def test_a_quantized_with_another_descale_than_the_params_is_refused():
    q = Quantized(torch.ones(1, 4, 1, 32).to(torch.float8_e4m3fn), 0.5, "e4m3")
    with pytest.raises(ValueError, match="k must have the descale that fp8_params gives it, 2"):
        kernels.attention(q, q, q, recipe="cudnn", fp8_params={"descale_q": 0.5, "descale_k": 2})


def test_delayed_scaling_follows_the_references_rule(device):
    recipe = CUDNN.with_formats(gradients="e5m2")
    module = kernels.DelayedScalingAttention(recipe, history_length=2, margin=1).to(device)
    states = [DelayedScaling("e5m2" if name[0] == "d" else "e4m3", 2, 1) for name in TENSORS]
    for step, size in enumerate([1, 1.5, 0.1, 0.1]):
        *qkv, dout = on(device, [x * size for x in gaussian(40, 40, heads=1, seed=step)[0]])
        params = module.fp8_params()
        assert bool(params) == (step > 0)
        options = {"recipe": recipe, "fp8_params": params, "return_amax": True, "causal": True}
        expected = reference.attention(*qkv, dout, **options)
        out = module(*(x.requires_grad_() for x in qkv), causal=True)
        out.backward(dout)
        noted = dict(zip(TENSORS, module.amax.cpu().numpy().copy(), strict=True))
        actual = {"out": out, "dq": qkv[0].grad, "dk": qkv[1].grad, "dv": qkv[2].grad}
        actual |= {"amax_o": noted["out"], "amax_dK": noted["dk"], "amax_dP": noted["ds"]}
        compare(actual, expected).check()
        assert (noted["k"], noted["dout"]) == (qkv[1].abs().max().item(), dout.abs().max().item())
        module.update()
        states = [state.observe(noted[name]) for name, state in zip(TENSORS, states, strict=True)]
        np.testing.assert_allclose(module.scale.cpu(), [x.scale for x in states], rtol=1e-6)

    restored = kernels.DelayedScalingAttention(recipe, history_length=2).to(device).eval()
    restored.load_state_dict(copy.deepcopy(module.state_dict()))
    assert torch.equal(restored(*qkv), module(*qkv))
    assert not restored.amax.any()


def test_delayed_scaling_waits_for_real_gradients_and_shows_an_overflow(device):
    module = kernels.DelayedScalingAttention().to(device, torch.bfloat16)
    *qkv, dout = on(device, gaussian(9, 9, heads=1)[0])
    for size, calibrated in ((0, False), (1e-5, True), (torch.inf, True)):
        dq = torch.autograd.grad(module(qkv[0].requires_grad_(), *qkv[1:]), qkv[0], dout * size)[0]
        module.update()
        assert (module.calibrated, module.scale.dtype) == (calibrated, torch.float32)
        assert (dq.any(), dq.isnan().all()) == (size > 0, size > 1)
