"""What only a Hopper GPU shows: the Gluon kernel at full size, torch's kernels, and CUDA graphs."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from fp8lab import compare, compare_kernel, kernels, reference
from fp8lab.kernels import fbgemm
from fp8lab.kernels.matmul.api import _scaled_matmul
from fp8lab.kernels.replay import Replay

from ..matmuls import SCALINGS, for_torch, operands, torch_grouped_mm, torch_scaled_mm
from .running import portable_only

pytestmark = pytest.mark.gpu
both_accumulators = pytest.mark.parametrize("accumulator", ["promoted", "fast"])


def quantized(shape, options, format="e4m3", draw=torch.randn):
    x = draw(shape, device="cuda") * torch.rand(*shape[:-1], 1, device="cuda").add(0.2)
    return kernels.quantize(x, format, **options)


def pair(a_shape, b_shape, scaling="row", **options):
    torch.manual_seed(0)
    shapes = zip((a_shape, b_shape), SCALINGS[scaling], strict=True)
    return [quantized(shape, blocks, **options) for shape, blocks in shapes]


def assert_same_as_portable(run):
    """The portable kernel is the one whose bits the other tests hold to the emulation."""
    with portable_only():
        wanted = run()
    for _ in range(4):  # a race would move between runs, and the last two are replays
        for got, right in zip(run(), wanted, strict=True):
            assert torch.equal(
                got.reshape(-1).view(torch.uint8), right.reshape(-1).view(torch.uint8)
            )


@both_accumulators
@pytest.mark.parametrize("shape", [(4100, 2312, 1040), (900, 2001, 300), (100, 7168, 2048)])
@pytest.mark.parametrize(
    "scaling", ["tensor", "row", "1x128 with 128x128", "1x128 with 1x128", "mx"]
)
def test_every_tile_of_the_hopper_kernel(scaling, shape, accumulator):
    m, n, k = shape
    a, b = pair((m, k), (n, k), scaling)
    assert_same_as_portable(lambda: [kernels.scaled_matmul(a, b, accumulator=accumulator)])


@pytest.mark.parametrize(
    ("rows", "scaling", "accumulator"),
    [(1, "row", "fast"), (16, "tensor", "promoted"), (17, "row", "fast"), (32, "mx", "promoted")],
)
def test_few_rows_leave_the_rest_of_a_tile_unloaded(rows, scaling, accumulator):
    a, b = pair((rows, 1296), (1000, 1296), scaling)
    nan = torch.full((2048, 1024), torch.nan, device="cuda").to(torch.float8_e4m3fn)

    def run():
        kernels.scaled_matmul(nan, nan)  # which leaves NaNs in shared memory
        return kernels.scaled_matmul(a, b, accumulator=accumulator, return_amax=True)

    assert_same_as_portable(run)


def test_each_of_a_chain_waits_for_the_one_before():
    """The kernels overlap, and a replay reuses the memory that the last one still reads."""
    x, w = pair((2048, 1024), (1024, 1024))

    def run():
        y = x.codes
        for _ in range(20):
            y = kernels.scaled_matmul(y, w, out_format="e4m3", out_scale=0.04, accumulator="fast")
        return [y]

    assert run()[0].float().std() > 1
    assert_same_as_portable(run)


def test_replays_follow_their_arguments_on_any_stream_and_in_a_graph():
    def layer(x, w):
        a = kernels.quantize(x, "e4m3")
        return kernels.scaled_matmul(a, kernels.quantize(w, "e4m3", block=-1), return_amax=True)

    inputs = torch.randn(6, 2, 256, 256, device="cuda") * torch.rand(6, 2, 1, 1, device="cuda")
    with portable_only():
        wanted = [layer(*two) for two in inputs]
    for two, results in zip(inputs, wanted, strict=True):
        assert all(map(torch.equal, layer(*two), results))
    assert [type(plan) for plan in _scaled_matmul.plans.values()] == [Replay]

    stream, held = torch.cuda.Stream(), torch.zeros_like(inputs[0])
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a launch on another stream would run before the copy
        assert all(map(torch.equal, layer(*held.copy_(inputs[1])), wanted[1]))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layer(*held)
    for two, right in zip(inputs, wanted, strict=True):
        held.copy_(two)
        graph.replay()
        assert all(map(torch.equal, results, right))


@both_accumulators
@pytest.mark.parametrize(
    ("activation", "out_format", "columns"),
    [
        ("gelu", "e4m3", 2320),
        ("gelu_tanh", "e5m2", 2319),
        ("relu", "fp32", 2320),
        (None, "fp16", 2320),
    ],
)
def test_the_epilogue_on_wide_tiles(activation, out_format, columns, accumulator):
    a, b = pair((2100, 400), (columns, 400))
    run = partial(kernels.scaled_matmul, a, b, return_amax=True)
    options = {"activation": activation, "out_format": out_format, "accumulator": accumulator}
    options |= {"bias": torch.randn(columns, device="cuda").bfloat16(), "out_scale": 16.0}
    assert_same_as_portable(partial(run, **options))
    compare(run(**options), reference.scaled_matmul(a, b, **options)).check()


@pytest.mark.parametrize(
    ("scaling", "accumulator"),
    [("row", "fast"), ("row", "promoted"), ("1x128 with 128x128", "fast")],
)
@pytest.mark.parametrize("form", ["group_sizes", "valid_rows", "group_ids"])
def test_many_groups_on_wide_tiles(form, scaling, accumulator, rng):
    sizes = torch.tensor(rng.integers(300, size=40) * (rng.random(40) < 0.8), device="cuda")
    ids = torch.arange(40, device="cuda").repeat_interleave(sizes)
    ids[1000:1300] = -1
    a, b = pair(
        (40, 300, 656) if form == "valid_rows" else (len(ids), 656), (40, 1096, 656), scaling
    )
    options = {form: ids if form == "group_ids" else sizes, "accumulator": accumulator}
    run = partial(kernels.grouped_matmul, a, b, padding="zero", return_amax=True, **options)
    assert_same_as_portable(run)
    compare(run()[0], reference.grouped_matmul(a, b, padding="zero", **options)).check()


@both_accumulators
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.parametrize("shape", [(1024, 1024, 2048), (128, 256, 16384)])
@pytest.mark.parametrize("scaling", [name for name in SCALINGS if name != "mx"])
def test_torch_scaled_mm_passes(scaling, shape, draw, accumulator):
    m, n, k = shape
    a, b = map(for_torch, pair((m, k), (n, k), scaling, draw=draw))
    try:
        torch_scaled_mm(a, b, accumulator=accumulator)
    except (RuntimeError, ValueError) as error:
        if "fast accum" not in str(error):
            raise
        pytest.skip("torch has no fast accumulator with block scales")
    expected = reference.scaled_matmul(a, b, accumulator=accumulator)
    for dtype in (torch.bfloat16, torch.float32):
        compare_kernel(
            expected, torch_scaled_mm(a, b, accumulator=accumulator, out_dtype=dtype)
        ).check()
    compare_kernel(expected, kernels.scaled_matmul(a, b, accumulator=accumulator)).check()


@both_accumulators
@pytest.mark.parametrize("scaling", ["tensor", "row"])
def test_torch_scaled_mm_passes_with_a_bias_and_e5m2(scaling, accumulator, rng):
    a, b = operands(rng, (256, 1024), (512, 1024), scaling, "cuda", ("e5m2", "e4m3"))
    options = {"bias": 30 * torch.randn(512, device="cuda").bfloat16(), "accumulator": accumulator}
    compare_kernel(reference.scaled_matmul, torch_scaled_mm, a, b, **options).check()


@both_accumulators
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
def test_torch_scaled_grouped_mm_passes(draw, accumulator):
    sizes = torch.tensor([300, 0, 17, 512, 195], device="cuda")
    a, b = pair((1024, 2048), (5, 512, 2048), draw=draw)
    out = torch_grouped_mm(a, b, ends=sizes.cumsum(0).int(), accumulator=accumulator)
    expected = reference.grouped_matmul(a, b, group_sizes=sizes, accumulator=accumulator)
    compare_kernel(expected, out).check()
    a, _ = pair((5, 128, 2048), (1, 16), draw=draw)
    expected = reference.grouped_matmul(a, b, valid_rows=[128] * 5, accumulator=accumulator)
    compare_kernel(expected, torch_grouped_mm(a, b, accumulator=accumulator)).check()


@both_accumulators
@pytest.mark.parametrize("kernel", [kernels.scaled_matmul, torch_scaled_mm])
def test_faults_in_real_kernels_are_caught(kernel, accumulator):
    a, b = pair((4096, 4096), (256, 4096))
    expected = reference.scaled_matmul(a, b, accumulator=accumulator)
    run = partial(kernel, accumulator=accumulator)
    zeroed, short = run(a, b), replace(a, codes=a.codes.clone())
    compare_kernel(expected, zeroed).check()
    zeroed[1234], short.codes.view(torch.uint8)[:, -1] = 0, 0
    assert compare_kernel(expected, zeroed).findings[0].where["row"] == [1234]
    for gain in (0.995, 1.005):
        report = compare_kernel(expected, run(replace(a, descale=a.descale * gain), b))
        assert (report.verdict, report.findings[0].kind) == ("fault", "gain")
    assert compare_kernel(expected, run(short, b)).verdict == "fault"


def test_transposed_scales_and_the_wrong_expert_are_caught():
    a, b = pair((512, 1024), (1024, 1024), "1x128 with 128x128")
    out = kernels.scaled_matmul(a, replace(b, descale=b.descale.T))
    assert compare_kernel(reference.scaled_matmul(a, b), out).verdict == "fault"
    a, b = pair((512, 1024), (3, 256, 1024))
    out = kernels.grouped_matmul(a, b, group_sizes=[200, 101, 211])
    report = compare_kernel(reference.grouped_matmul(a, b, group_sizes=[200, 100, 212]), out)
    assert [(f.where["group"], f.where["row"]) for f in report.findings] == [([2], [300])]


@pytest.mark.parametrize("form", ["group_sizes", "valid_rows", "group_ids"])
def test_a_cuda_graph_replays_with_new_sizes(form, rng):
    a, b = pair((4, 300, 256) if form == "valid_rows" else (300, 256), (4, 136, 256))
    index = torch.zeros(300 if form == "group_ids" else 4, dtype=torch.int32, device="cuda")
    run = partial(kernels.grouped_matmul, a, b, **{form: index}, padding="zero")
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capturing fails if the host waits for the GPU
        out = run()
    for sizes in ([0, 300, 0, 0], [1, 130, 0, 169], [75, 75, 75, 75]):
        values = np.repeat([0, 1, -1, 3], sizes) if form == "group_ids" else sizes
        index.copy_(torch.tensor(values))
        graph.replay()
        compare(out, reference.grouped_matmul(a, b, **{form: values}, padding="zero")).check()


def test_tables_from_the_host_survive_in_a_cuda_graph():
    a, b = pair((300, 256), (2, 136, 256))
    x, cap = torch.randn(8, 64, device="cuda"), torch.ones(1, device="cuda")

    def run(sizes):
        lists = kernels.grouped_matmul([a, a], [a, a])
        rows = fbgemm.quantize_fp8_row(x, cap)[1]
        return [kernels.grouped_matmul(a, b, group_sizes=sizes), *lists, rows]

    wanted, graph = run([100, 200]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = run([100, 200])
    run([299, 1])
    graph.replay()
    assert all(map(torch.equal, outs, wanted))


def test_offsets_past_32_bits():
    a, b = pair((66000, 32), (33008, 32))
    out = kernels.grouped_matmul(
        a, replace(b, codes=b.codes[None], descale=b.descale[None]), group_sizes=[66000]
    )
    last = replace(a, codes=a.codes[-150:], descale=a.descale[-150:])
    assert torch.equal(out[-150:], kernels.scaled_matmul(last, b))
