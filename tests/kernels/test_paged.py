"""The split-KV kernel, through `paged_attention` and through `attention` with a few queries."""

from functools import partial
from unittest import mock

import pytest
import torch

from fp8lab import compare, compare_kernel, kernels, reference, sweep
from fp8lab.kernels.attn import dispatch
from fp8lab.reference import Quantized

from .. import oracles

with_lse = partial(kernels.paged_attention, return_lse=True)
PER_HEAD, PER_PAGE, PER_TOKEN = (-1, -1, 1, -1), (1, -1, -1, -1), (1, 1, 1, -1)


def quantized(x, device, block, format="e4m3"):
    cast = reference.quantize(x, format, block=block)
    codes, descale = (torch.tensor(part).to(device) for part in (cast.codes, cast.descale))
    return Quantized(codes, descale, format, block)


def problem(device, q_shape, lengths, *, page=16, kv_heads=2, v_dim=None, block=None, fp8=True):
    """q, the caches, the table and the lengths. All that is past a length is NaN, or no page."""
    torch.manual_seed(0)
    width, lengths = -(-max(lengths) // page) + 1, torch.tensor(lengths)
    table = torch.randperm(len(lengths) * width).view(-1, width)
    unused = torch.ones(table.numel(), page, dtype=bool)
    unused[table] = torch.arange(width * page).view(width, page) >= lengths[:, None, None]

    def cache(dim):
        x = torch.randn(*unused.shape, kv_heads, dim).bfloat16()
        if not fp8:
            return x.masked_fill(unused[..., None, None], torch.nan).to(device)
        cast = quantized(x * 2 ** torch.randn(*x.shape[:3], 1), device, block)
        cast.codes[unused] = 0x7F
        if block == PER_TOKEN:
            cast.descale[unused] = torch.nan
        return cast

    q, k, v = torch.randn(q_shape).bfloat16(), cache(q_shape[-1]), cache(v_dim or q_shape[-1])
    table[torch.arange(width) * page >= lengths[:, None]] = 2**31 - 1
    return [q.to(device), k, v, table.to(device, torch.int32), lengths.to(device)]


def case(name, q_shape, lengths, sizes, long=True, **options):
    return pytest.param(q_shape, lengths, sizes, options, id=name, marks=[pytest.mark.long] * long)


SINKS = torch.tensor([3.0, -torch.inf, 0, 20])
CASES = [
    case("decode", (3, 4, 32), [100, 0, 33], {}, False, num_splits=3, sinks=SINKS, lse_base=2),
    case("mixed", (24, 6, 40), [50, 9, 0, 20], {"page": 5, "block": PER_TOKEN, "v_dim": 24}, False,
         cu_seqlens_q=torch.tensor([0, 1, 1, 2, 24]), causal=True, window=(17, 0), softcap=2.0,
         num_splits=2),
    case("mla", (1, 2, 3, 576), [40], {"kv_heads": 1, "fp8": False}, False, v_dim=512, causal=True),
    case("fp8 mla", (2, 20, 576), [70, 3], {"kv_heads": 1, "page": 64}, v_dim=512, num_splits=2),
    case("speculative", (2, 4, 8, 128), [300, 4], {"block": PER_HEAD}, causal=True, empty_lse=0.0),
    case("prefill", (150, 4, 64), [149, 600], {"page": 24, "block": PER_PAGE}, causal=True,
         cu_seqlens_q=torch.tensor([0, 149, 150]), lse_layout="th"),
    case("many heads", (2, 70, 32), [65, 1], {"kv_heads": 1, "page": 1}, lse_layout="ht"),
    case("more splits than keys", (1, 4, 256), [70], {"fp8": False}, num_splits=40, sinks=SINKS),
    case("both sides", (1, 9, 2, 32), [90], {"page": 256}, window=(40, 3), softmax_scale=0.5),
]  # fmt: skip


@pytest.mark.parametrize(("q_shape", "lengths", "sizes", "options"), CASES)
def test_within_the_references_noise(q_shape, lengths, sizes, options, device):
    q, k, v, *tables = problem(device, q_shape, lengths, **sizes)
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    kernel = partial(with_lse, num_splits=options.pop("num_splits", None))
    inputs = q, k, None if "v_dim" in options else v, *tables
    compare_kernel(reference.paged_attention, kernel, *inputs, logic=False, **options).check()


def test_close_to_float64_in_the_other_layout_with_an_fp8_q(device):
    q, k, v, table, lengths = problem(device, (1, 3, 4, 32), [70], fp8=False)
    q = quantized(q, device, -1, "e5m2")
    options = {"causal": True, "out_dtype": torch.float32, "cache_layout": "hnd"}
    out, lse = with_lse(q, k.transpose(1, 2), v.transpose(1, 2), table, lengths, **options)
    dense = (x[table[0, :5]].flatten(0, 1)[None, :70].double().cpu() for x in (k, v))
    wanted = oracles.attention(torch.tensor(q.dequantize(float)), *dense, causal=True)
    assert (out.cpu() - wanted[0]).norm() < 2**-8 * wanted[0].norm()
    torch.testing.assert_close(lse.cpu(), wanted[1].float())


@pytest.mark.parametrize("page", [16, 3])
def test_a_bad_page_or_length_gives_that_request_nan(page, device):
    """The simulator refuses any access outside the tensors."""
    q, k, v, table, lengths = problem(device, (6, 2, 32), [40] * 6, page=page, kv_heads=1)
    wanted, table = kernels.paged_attention(q, k, v, table, lengths, num_splits=2), table.long()
    table[0, 2], table[1, 0], table[2, 1] = len(k.codes), -1, 2**32
    lengths[3], lengths[4] = -1, table.shape[1] * page + 1
    out, lse = with_lse(q, k, v, table, lengths, num_splits=2)
    assert out[:5].isnan().all()
    assert lse[:5].isnan().all()
    assert torch.equal(out[5], wanted[5])


def test_pages_before_the_window_may_have_been_freed(device):
    q, k, v, table, lengths = problem(device, (1, 2, 32), [70], kv_heads=1, fp8=False)
    wanted = kernels.paged_attention(q, k, v, table, lengths, window=(18, 0))
    v[table[0, 3], :3], table[0, :3] = torch.nan, -1
    assert torch.equal(kernels.paged_attention(q, k, v, table, lengths, window=(18, 0)), wanted)


def test_offsets_past_32_bits(device):
    q, near = torch.randn(1, 2, 32, device=device), torch.randn(3, 4, 1, 32, device=device)
    near = near.to(torch.float8_e4m3fn)
    far = near.new_empty(2**31 + 128).as_strided(near.shape, (2**30, 32, 32, 1)).copy_(near)
    assert torch.equal(*(kernels.paged_attention(q, x, x, [[2, 0]], [7]) for x in (near, far)))


def test_compiled_equals_eager(device):
    inputs = problem(device, (3, 4, 32), [40, 9], block=PER_HEAD)
    options = {"cu_seqlens_q": torch.tensor([0, 2, 3], device=device), "sinks": SINKS.to(device)}
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(with_lse, fullgraph=True, backend=backend)
    assert all(map(torch.equal, compiled(*inputs, **options), with_lse(*inputs, **options)))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_lengths_and_pages():
    inputs = problem("cuda", (2, 8, 128), [3000, 3000])
    with_lse(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_lse(*inputs)
    inputs[3].copy_(inputs[3].flip(0))
    inputs[4][0] = 17
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        wanted = with_lse(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, captured, wanted))


@pytest.mark.long
@pytest.mark.parametrize("splits", [None, 3])
def test_the_sweep(splits, device):
    kernel = partial(with_lse, num_splits=splits)
    sweep(reference.paged_attention, kernel, also=("empty", "wild_table")).check()


Q, CACHE = torch.ones(2, 4, 32), torch.ones(3, 16, 2, 32)
CODES = CACHE.to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"recipe": "fp8lab"}, "recipe must be 'bf16'"),
        ({"lse_includes_sinks": False}, "lse_includes_sinks must be True: the kernels' LSE"),
        ({"lse_includes_sinks": True, "num_splits": -1}, "num_splits must be None or from 1"),
        ({"num_splits": 0}, "num_splits must be None or from 1"),
        ({"v_cache": CACHE.numpy()}, "v_cache must be a torch tensor"),
        ({"k_cache": CACHE.to(torch.float8_e4m3fnuz)}, "k_cache must be in an FP8 format that"),
        ({"k_cache": Quantized(CODES, torch.ones(3, 16, 2, 2), "e4m3", 16)}, "k_cache must have a"),
        ({"v_cache": torch.ones(3, 16, 2, 520)}, "must have head dims of at most"),
        ({"seq_lens": torch.ones(2, dtype=int, device="meta")}, "seq_lens must be on the host or"),
        ({"sinks": torch.ones(2)}, "sinks must have shape"),
        ({"cu_seqlens_q": [0, 1, 3]}, "cu_seqlens_q must end at the token count 2"),
    ],
)
def test_bad_input(change, message):
    tables = {"block_table": [[0], [1]], "seq_lens": [5, 6]}
    with pytest.raises((ValueError, TypeError), match=message):
        kernels.paged_attention(**{"q": Q, "k_cache": CACHE, "v_cache": CACHE} | tables | change)


@pytest.mark.parametrize(
    ("queries", "options", "splits"),
    [
        (1, {"recipe": "fp8lab", "sinks": SINKS}, True),
        (3, {"recipe": "fp8lab", "causal": True, "layout": "bhsd", "lse_layout": "bsh"}, True),
        (2, {"recipe": "bf16", "window": (-1, 150), "causal_align": "top_left"}, True),
        (1, {"recipe": "fa3"}, False),  # its sums stay in the tensor core
    ],
)
def test_attention_splits_the_keys_of_a_few_queries(queries, options, splits, device):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, n, h, 32).bfloat16() for n, h in ((queries, 4), (520, 2), (520, 2)))
    q, block = q * torch.tensor([1, 0.01, 3, 1]).bfloat16()[:, None], (1, -1, 1, -1)
    if options.get("layout"):
        q, k, v, block = *(x.transpose(1, 2) for x in (q, k, v)), (1, 1, -1, -1)
    k, v = (quantized(x, device, block) for x in (k, v))
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    with mock.patch.object(dispatch, "decode", wraps=dispatch.decode) as decode:
        out, lse = kernels.attention(q.to(device), k, v, return_lse=True, **options)
    assert decode.called == splits
    compare({"out": out, "lse": lse}, reference.attention(q, k, v, **options)).check()
