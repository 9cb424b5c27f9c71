import numpy as np
import pytest
import torch

from benchmarks.faults.operations.paged_attention import paged
from fp8lab import compare, compare_kernel, reference, vis_close
from fp8lab.reference import Quantized, paged_attention

from .calls import call, unused_slots

LENGTHS = (200, 64, 137)


def checked(inputs, fault=None, **options):
    actual = paged(*inputs, **options, fault=fault, lse_base="e")
    return compare(actual, paged_attention(*inputs, **options))


@pytest.mark.parametrize(
    ("fault", "scaling", "kind", "words"),
    [
        ("tail_unmasked", None, "tail", "the last page is not masked"),
        ("full_last_page_dropped", "tensor", "tail", "a full last page is skipped"),
        ("table_ignored", "tensor", "page_table", "the table is ignored"),
        ("table_one_late", "token", "page_table", "one entry too late"),
        ("offset_wraps", "tensor", "wrapped_offset", "page numbers wrap at 32"),
        ("slot_wraps_in_page", "tensor", "wrapped_offset", "changes only every 32 keys"),
        ("other_layout", "tensor", "cache_layout", "read as (page, head, slot, dim)"),
        ("k_descale_twice", "token", "softmax_scale", "descale of K is applied twice"),
        ("k_descale_missing", "token", "softmax_scale", "descale of k is not applied"),
        ("v_descale_missing", "token", "gain", "descale of V is not applied"),
        ("v_descale_in_first_split_only", "head", "gain", "in every split but the first"),
        ("v_scale_off_in_one_split", "tensor", "gain", "V is 1.05 times its value in the first"),
        ("descales_by_query_head", "head", "scale_layout", "indexed by the query head"),
        ("descales_skip_the_table", "token", "scale_layout", "use the table"),
        ("merge_by_maxima", "tensor", "online_softmax", "weighted by their maxima alone"),
        ("sinks_ignored", "tensor", "sinks", "the sinks are ignored"),
        ("sink_in_each_split", "tensor", "sinks", "counted up to 4 times"),
    ],
)
def test_faults_are_named(fault, scaling, kind, words):
    options = {"sinks": np.full(4, 4, np.float32)} if "sink" in fault else {}
    report = checked(call(LENGTHS, scaling=scaling, dim=64), fault, **options)
    assert (report.verdict, report.findings[0].kind) == ("fault", kind)
    assert words in report.findings[0].cause


def test_nan_from_the_tail_of_v_is_named_and_placed_by_request():
    inputs = call(LENGTHS, rows=(3, 2))
    inputs[2].codes[unused_slots(inputs[2], *inputs[3:])] = 0x7F
    assert checked(inputs, causal=True).ok
    finding = checked(inputs, "tail_of_v_loaded", causal=True).findings[0]
    assert (finding.kind, finding.where["request"]) == ("tail", [0, 2])
    assert (
        "request 2 (137 keys, in pages {}, {}, ..., {})".format(*inputs[3][2, [0, 1, 8]])
        in finding.place
    )


def test_an_unknown_fault_is_traced_to_its_page_in_words_and_in_a_picture(tmp_path):
    q, k, v, table, lengths = call(LENGTHS, rows=(3, 2), dim=64)
    wrong = table.copy()
    wrong[2, 5] = table[1, 9]
    actual, expected = paged(q, k, v, wrong, lengths), paged_attention(q, k, v, table, lengths)
    report = compare(actual, expected)
    assert (report.findings[0].kind, report.findings[0].where["request"]) == ("unexplained", [2])
    assert f"page {table[2, 5]} adds to out (entry 5 of its table, keys 80-95)" in str(report.notes)
    with pytest.raises(AssertionError):
        vis_close(actual, expected, out_dir=tmp_path)
    assert {x.name for x in tmp_path.glob("*.png")} == {
        "out.png",
        "out.summary.png",
        "out.pages.png",
    }


def test_the_page_is_named_when_the_logic_is_compared_too():
    torch.manual_seed(0)
    q, (k, v) = torch.randn(2, 2, 64).bfloat16(), torch.randn(2, 16, 16, 2, 64).bfloat16()
    table, lengths = torch.randperm(16).view(2, 8), torch.tensor([128, 128])

    def halves_a_page(q, k, v, table, lengths):
        k, v = k[table].flatten(1, 2).float(), v[table].flatten(1, 2).float()
        p = (torch.einsum("bhd,bkhd->bhk", q.float(), k) / 8).softmax(-1)
        v[1, 32:48] *= 0.5
        return torch.einsum("bhk,bkhd->bhd", p, v).bfloat16()

    report = compare_kernel(paged_attention, halves_a_page, q, k, v, table, lengths)
    assert (report.logic, report.findings[0].kind) == ("different", "unexplained")
    assert f"page {table[1, 2]} adds to out" in str(report)
    assert not any('recipe="generic"' in note for note in report.notes)


def test_errors_that_come_from_no_page_point_at_none():
    inputs = call(LENGTHS, dim=64)
    expected = paged_attention(*inputs)
    noisy = expected["out"].exact + np.random.default_rng(0).normal(0, 0.02, (3, 4, 64))
    report = compare(noisy, expected)
    assert report.findings[0].kind == "unexplained"
    assert "lies along" not in str(report)


def test_requests_beyond_a_32_bit_offset_are_pointed_out():
    q, k, _, table, lengths = call()
    cache = Quantized(np.broadcast_to(k.codes[:1], (2**22, 16, 2, 32)), k.descale, "e4m3")
    table[1] += 2**21
    expected = paged_attention(q, cache, cache, table, lengths)
    actual = expected["out"].exact.copy()
    actual[1] = np.random.default_rng(0).standard_normal((4, 32))
    assert "past element 2**31" in " ".join(compare(actual, expected).notes)


def test_every_modulus_that_reads_the_same_values_is_given():
    q, k, v, table, lengths = call(scaling=None)
    k, v = (np.concatenate([x, np.zeros((1024 - len(x), *x.shape[1:])), x[::-1]]) for x in (k, v))
    actual = paged(q, k, v, (table + 1024) % 256, lengths, lse_base="e")
    finding = compare(actual, paged_attention(q, k, v, table + 1024, lengths)).findings[0]
    assert "page numbers wrap at 32 or a doubling of it up to 1024:" in finding.cause


def test_a_kernel_that_casts_q_is_told_its_recipe():
    q, *rest = call(LENGTHS, dim=64)
    actual = paged(Quantized(reference.encode(q, "e4m3"), 1.0, "e4m3"), *rest, lse_base="e")
    report = compare(actual, paged_attention(q, *rest))
    assert (report.verdict, report.findings[0].kind) == ("convention", "input_quantization")
    assert compare(actual, paged_attention(q, *rest, recipe="sglang")).ok


def test_a_16_bit_kernel_under_the_generic_recipe_is_told_of_the_tighter_one():
    inputs = call(LENGTHS)
    report = compare(paged(*inputs), paged_attention(*inputs, recipe="generic"))
    assert report.ok
    assert 'recipe="bf16"' in " ".join(report.notes)
