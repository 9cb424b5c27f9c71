import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.faults.operations.paged_attention import exact, paged
from fp8lab import compare, compare_kernel, reference
from fp8lab.reference import Quantized, paged_attention

from .calls import BLOCKS, call, unused_slots

SINKS = np.array([1.0, 4.0, -2.0, 3.0], np.float32)
FORMS = {
    "decode": ((3,), {}),
    "several tokens": ((3, 5), {"causal": True}),
    "mixed": ((21,), {"causal": True, "cu_seqlens_q": np.array([0, 20, 20, 21])}),
}


def assert_same(expected, wanted):
    for name in ("out", "lse"):
        np.testing.assert_allclose(expected[name].exact, wanted[name], rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [1, 5, 16, 256])
def test_values_are_those_of_an_independent_implementation(form, size):
    rows, options = FORMS[form]
    inputs = call(size=size, rows=rows, scaling="token")
    assert_same(paged_attention(*inputs, **options), exact(*inputs, **options))
    options = options | {"window": (9, 0), "softcap": 2.0, "sinks": SINKS, "softmax_scale": 0.3}
    assert_same(paged_attention(*inputs, **options), exact(*inputs, **options))


@pytest.mark.parametrize("scaling", BLOCKS)
def test_any_block_of_descales_in_either_layout_matches_torch(scaling):
    q, k, v, table, lengths = call(scaling=scaling)
    keys, values = (
        torch.tensor(x.dequantize(np.float64))[table[0]].flatten(0, 1)[:70].transpose(0, 1)
        for x in (k, v)
    )
    wanted = torch.nn.functional.scaled_dot_product_attention(
        torch.tensor(q[0, :, None]).double(), keys, values, enable_gqa=True
    )[:, 0]

    def as_hnd(x):
        block = x.block and tuple(x.blocks.sizes[axis] for axis in (0, 2, 1, 3))
        descale = x.descale.swapaxes(1, 2) if x.block else x.descale
        return Quantized(x.codes.swapaxes(1, 2), descale, "e4m3", block)

    for caches, layout in (((k, v), "nhd"), (map(as_hnd, (k, v)), "hnd")):
        found = paged_attention(q, *caches, table, lengths, cache_layout=layout)
        np.testing.assert_allclose(found["out"].exact[0], wanted, rtol=1e-9, atol=1e-12)


def test_mla_takes_v_from_the_first_channels_of_k():
    q, k, _, table, lengths = call(heads=(4, 1), dim=576, scaling=None)
    k = reference.quantize(k, "e4m3", block=128)
    values = k.dequantize(np.float64)
    found = paged_attention(q, k, None, table, lengths, v_dim=512)
    wanted = paged_attention(q, values, values[..., :512], table, lengths)
    assert found["out"].shape == (3, 4, 512)
    assert_same(found, {name: x.exact for name, x in wanted.items()})


def test_an_fp8_q_gets_the_budget_of_an_fp8_p():
    q, *rest = call(rows=(3, 2))
    q = reference.quantize(q, "e4m3", block=-1)
    in_fp8, in_bf16 = (paged_attention(x, *rest) for x in (q, q.dequantize(np.float64)))
    assert_same(in_fp8, exact(q, *rest))
    assert np.median(in_fp8["out"].noise / in_bf16["out"].noise) > 4
    assert compare(paged(q, *rest, lse_base="e"), in_fp8).ok
    assert not compare(paged(q, *rest, lse_base="e"), in_bf16).ok


@pytest.mark.parametrize("layout", ["bhs", "bsh"])
def test_the_lse_has_either_layout_and_base(layout):
    inputs = call(rows=(3, 5))
    found = paged_attention(*inputs, lse_layout=layout, lse_base=2)["lse"]
    wanted = exact(*inputs)["lse"] / np.log(2)
    np.testing.assert_allclose(found.exact, wanted if layout == "bhs" else wanted.swapaxes(1, 2))
    assert compare(found.emulated, found).ok


def test_what_no_query_sees_changes_nothing():
    q, k, v, table, lengths = call(lengths=(70, 0, 41), scaling="token")
    before = paged_attention(q, k, v, table, lengths, window=(20, 0))
    for cache in (k, v):
        unused = unused_slots(cache, table, lengths)
        cache.codes[unused], cache.descale[unused] = 0x7F, np.nan
        cache.codes[table[2, 0]] = 0x7F  # before the window
    table[0, 5:], table[1], table[0, :3] = 2**31 - 1, -1, -1
    after = paged_attention(q, k, v, table, lengths, window=(20, 0))
    for name, x in after.items():
        np.testing.assert_array_equal(x.exact, before[name].exact)
        np.testing.assert_array_equal(x.noise, before[name].noise)
    assert not after["out"].exact[1].any()
    assert (after["lse"].exact[1] == -np.inf).all()


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_huge_cache_costs_only_the_pages_that_are_used(library):
    shape = (2**30, 16, 2, 32)  # a terabyte, were it not one page over and over
    q, k, _, table, lengths = call()
    codes = np.broadcast_to(k.codes[:1], shape)
    if library == "torch":
        codes = torch.tensor(k.codes[:1]).view(torch.float8_e4m3fn).expand(shape)
    cache = Quantized(codes, np.broadcast_to(np.float32(0.01), (*shape[:3], 1)), "e4m3", -1)
    tracemalloc.start()
    found = paged_attention(q, cache, cache, table + 2**29, lengths)
    assert not compare(found["out"].exact[::-1], found).ok  # the search reads few pages too
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def changed(index, value):
    def change(inputs):
        inputs[index] = value(inputs[index])

    return change


def entry(index, at, value):
    def change(inputs):
        inputs[index][at] = value

    return change


def poison(inputs):
    inputs[2].codes[inputs[3][2, 1], 3, 1, 0] = 0x7F


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (entry(3, (2, 1), 19), {}, r"block_table\[2, 1\] must be one of .* 19 pages.*got 19"),
        (entry(3, (0, 4), -1), {}, r"block_table\[0, 4\].*seq_lens\[0\] is 70.*got -1"),
        (entry(4, 1, 97), {}, r"seq_lens\[1\] must be from 0 to 96.*got 97"),
        (entry(4, 0, -3), {}, r"seq_lens\[0\] must be from 0"),
        (poison, {}, "v_cache must be finite within seq_lens.*key 19 of request 2.*slot 3"),
        (changed(3, lambda x: x * 1.0), {}, "block_table must be an array of integers"),
        (changed(4, lambda x: x[:2]), {}, r"seq_lens must have shape \(3,\)"),
        (changed(0, lambda x: x[:2]), {}, "a packed q needs cu_seqlens_q"),
        (changed(0, lambda x: x[..., :16]), {}, "k_cache must have q's head dim"),
        (changed(1, lambda x: x.codes), {}, "k_cache must hold floats"),
        (changed(2, lambda x: None), {}, "v_dim must be from 1 to 32"),
        (None, {"v_dim": 16}, "v_dim must be None or"),
        (None, {"cache_layout": "hnd"}, r"divides q's 4, got 16: cache_layout='hnd'"),
        (None, {"cache_layout": "NHD"}, "cache_layout must be one of"),
        (None, {"cu_seqlens_q": np.array([0, 1, 2, 4])}, "cu_seqlens_q must end at"),
        (None, {"lse_layout": "bhs"}, "lse_layout must be one of"),
    ],
)  # fmt: skip
def test_bad_arguments_are_named(change, options, words):
    inputs = call()
    if change:
        change(inputs)
    with pytest.raises((ValueError, TypeError), match=words):
        paged_attention(*inputs, **options)


def test_a_torch_kernel_passes_by_the_first_call_a_user_would_make():
    def kernel(q, k_cache, v_cache, block_table, seq_lens):
        k, v = (
            (x.codes.float() * x.descale)[block_table].flatten(1, 2).transpose(1, 2).to(q.dtype)
            for x in (k_cache, v_cache)
        )
        mask = torch.arange(k.shape[2]) < seq_lens[:, None, None, None]
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q[:, :, None], k, v, mask, enable_gqa=True)[:, :, 0]

    q, k, v, table, lengths = call()
    k, v = (
        replace(
            x,
            codes=torch.tensor(x.codes).view(torch.float8_e4m3fn),
            descale=torch.tensor(x.descale),
        )
        for x in (k, v)
    )
    inputs = torch.tensor(q).bfloat16(), k, v, torch.tensor(table), torch.tensor(lengths)
    assert compare_kernel(paged_attention, kernel, *inputs, outputs=("out",)).ok
