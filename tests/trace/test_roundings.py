import json
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fp8lab import compare_kernel

from .kernels import BF16, E4M3, attention, attention_reference, qkv, randn


@pytest.fixture(scope="module")
def report():
    return compare_kernel(attention_reference, attention, *qkv())


def test_each_line_that_rounds_is_listed_largest_first(report):
    assert [(x.format, x.source.split()[0]) for x in report.roundings] == [
        ("e4m3", "sums"),
        ("e4m3", "codes"),
        ("bf16", "tl.store(out"),
        ("FP8 accumulator", "sums"),
    ]
    q, k, v = qkv()
    exact = attention_reference(q, k, v)
    of_v = (attention_reference(q, k, v.to(E4M3)) - exact).norm() / exact.norm()
    assert report.roundings[0].share["out"] == pytest.approx(float(of_v), rel=1e-3)
    assert report.roundings[0].flushed == float(
        ((v.to(E4M3).float() == 0) & (v != 0)).float().mean()
    )


def test_the_shares_add_in_quadrature(report):
    exact, real = attention_reference(*qkv()), torch.from_numpy(report.tensors["out"].actual)
    total = math.hypot(*(site.share["out"] for site in report.roundings))
    assert total == pytest.approx(float((real - exact).norm() / exact.norm()), rel=0.05)


def test_the_files_show_them_beside_the_source(report, tmp_path):
    report.save(tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "new_top = tl.maximum(top, tl.max(scores, 1))" in page
    assert f"kernels.py:{report.roundings[0].line}" in page
    saved = json.loads((tmp_path / "report.json").read_text("utf-8"))
    assert saved["logic"] == "same"
    assert [x["line"] for x in saved["roundings"]] == [x.line for x in report.roundings]


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"lift": 4096.0}, "saturation"),
        ({"lift": 0.01}, "underflow"),
        ({"rounding": "rtz"}, "rounding_mode"),
    ],
)
def test_a_harmful_cast_is_a_fault_at_its_line(options, kind):
    q, k, v = qkv()
    report = compare_kernel(attention_reference, partial(attention, **options), q, k, v + 1)
    (finding,) = report.findings
    assert (report.verdict, report.logic, finding.kind) == ("fault", "same", kind)
    assert "codes = (p * LIFT)" in finding.cause
    assert not report.tensors["out"].ok


def test_flushing_that_the_reference_shares_is_no_fault():
    def unscaled(x):
        return x.to(E4M3).float()

    assert compare_kernel(unscaled, unscaled, randn(16, 64) / 200).ok
    assert (
        compare_kernel(torch.clone, unscaled, randn(16, 64) / 200).findings[0].kind == "underflow"
    )


def test_a_rounding_that_the_operation_amplifies_is_a_fault():
    def rotated(x, dtype=torch.float32):
        positions = torch.arange(3000, 3032).to(dtype)
        return x * (positions[:, None].float() * torch.linspace(0.01, 1, 64)).cos()

    (finding,) = compare_kernel(rotated, partial(rotated, dtype=BF16), randn(32, 64)).findings
    assert finding.kind == "amplified"
    assert "positions = torch.arange" in finding.cause


def test_autograds_roundings_go_by_their_forward_line():
    def kernel(x):
        return F.silu(x)

    report = compare_kernel(lambda x: F.silu(x.float()), kernel, randn(8, 64), dout=randn(8, 64))
    (site,) = report.roundings
    assert site.source == "return F.silu(x)"
    assert min(site.share["out"], site.share["dx"]) > 1e-3


def test_what_is_wrong_only_in_the_real_run_is_said_to_be_so():
    calls = []

    def racy(x):
        out = x * 1.5
        if not calls:
            out[3] = 0
        calls.append(None)
        return out

    report = compare_kernel(lambda x: x * 1.5, racy, randn(8, 64))
    assert (report.verdict, report.logic) == ("fault", "same")
    assert report.findings[0].where["row"] == [3]
    assert "wrong only in the real run" in str(report)


def test_precision_limits_the_formats_that_a_kernel_may_use():
    report = compare_kernel(attention_reference, attention, *qkv(64), precision="bf16")
    assert (report.verdict, report.findings[0].fix) == ("convention", "precision='e4m3'")


@pytest.mark.parametrize("logic", [None, False])
def test_the_16_bit_sums_of_torchs_layer_norm_are_allowed_to_it_alone(logic):
    def norm(x, w, b):
        return F.layer_norm(x, w.shape, w, b)

    def ref(x, w, b):
        return (x - x.mean(-1, keepdim=True)) / (
            x.var(-1, False, keepdim=True) + 1e-5
        ).sqrt() * w + b

    def drops_rows(x, w, b):
        return torch.cat([norm(x[:-200], w, b), norm(x[-200:], w.detach(), b)])

    def sums_by_itself(x, w, b, dout):
        out, total = norm(x, w, b), torch.zeros_like(b)
        for row in dout.float().numpy():  # out of sight
            total += torch.from_numpy(row).to(b.dtype)
        return {"out": out, "db": total}

    torch.manual_seed(0)
    (x, dout), (w, b) = torch.randn(2, 1024, 16).bfloat16(), torch.randn(2, 16).bfloat16()
    check = partial(compare_kernel, dout=dout, logic=logic)
    report = check(ref, norm, x, w, b)
    assert report.ok
    assert "which is allowed for in dw, db" in repr(report)
    assert not check(norm, drops_rows, x, w, b).tensors["dw"].ok
    assert not check(norm, sums_by_itself, x, w, b, grad="returned").tensors["db"].ok
