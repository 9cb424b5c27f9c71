"""Masks, bias, sinks and the LSE's gradient, on a Hopper GPU or in the simulator."""

from functools import partial
from unittest import mock

import pytest
import torch

from fp8lab import compare, kernels, reference, sweep
from fp8lab.kernels.attn import launch
from fp8lab.kernels.attn.mask_bits import packed_bits

from .. import oracles
from ..problems import gaussian
from .running import RECIPES, assert_same, on, portable_only, run, with_lse


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def padding(starts, stops, length):
    keys = torch.arange(length)
    return ((keys >= torch.tensor(starts)[:, None]) & (keys < torch.tensor(stops)[:, None]))[
        :, None, None
    ]


def with_terms(tensors, attention=with_lse, dlse=None, **options):
    """The results by name, with the gradients of the bias and the sinks."""
    names = ["q", "k", "v", *(name for name in ("bias", "sinks") if name in options)]
    given = dict(zip("qkv", tensors, strict=False)) | options
    given |= {name: given[name].detach().requires_grad_() for name in names}
    out, lse = attention(**given, **{} if dlse is None else {"differentiable_lse": True})
    roots = ([out], [tensors[3]]) if dlse is None else ([out, lse], [tensors[3], dlse])
    grads = torch.autograd.grad(roots[0], [given[name] for name in names], roots[1])
    found = {f"d{name}": grad for name, grad in zip(names, grads, strict=True)}
    return {"out": out.detach(), "lse": lse.detach(), **found}


def case(name, problem, long=True, **options):
    return pytest.param(problem, options, id=name, marks=[pytest.mark.long] * long)


HOLES = torch.block_diag(torch.ones(64, 140), torch.ones(70, 150)).bool() | (torch.arange(290) < 3)
GQA = gaussian(70, 140, heads=4, kv_heads=2, batch=2)
PACKED = gaussian([70, 0, 9, 3], [130, 4, 0, 20])
EVERYTHING = {"mask": noise(2, 20, 30) > -1, "bias": noise(20, 30), "sinks": noise(2)}
CASES = [
    case("padding", gaussian(140, 140, heads=1, batch=2), False, causal=True,
         mask=padding([0, 130], [20, 140], 140)),
    case("everything", gaussian(20, 30, batch=2), False, **EVERYTHING, softcap=3.0, window=(15, 2),
         dlse=noise(2, 2, 20), dropout_p=0.2, dropout_seed=1, lse_base=2),
    case("packed", PACKED, False, bias=noise(4, 1, 1, 130), sinks=noise(2), recipe="fp8lab_train"),
    case("bf16", gaussian(20, 30), False, **EVERYTHING, recipe="bf16"),
    case("holes", gaussian(134, 290, heads=1), mask=HOLES),
    case("by head", GQA, mask=noise(4, 70, 140) > 1.5, causal=True, causal_align="top_left"),
    case("by query", GQA, mask=noise(2, 1, 70, 1) > 0, bias=noise(4, 70, 1)),
    case("dense bias", GQA, bias=noise(2, 4, 70, 140).bfloat16(), alibi_slopes=noise(4).abs()),
    case("transposed bias", GQA, bias=noise(140, 70).T, causal=True),
    case("hiding bias", GQA, bias=noise(70, 140).masked_fill(~HOLES[20:90, :140], -torch.inf)),
    case("packed, by token", PACKED, mask=noise(4, 2, 75, 130) > 0, bias=noise(2, 70, 133),
         causal=True, dlse=noise(82, 2), lse_layout="th"),
    case("far sinks", GQA, sinks=torch.tensor([-torch.inf, -30, 9, 40]), window=(-1, 0)),
    case("only sinks", gaussian(70, 3), sinks=noise(2), causal=True, dlse=noise(1, 2, 70)),
    case("no keys", gaussian(5, 0), sinks=noise(2), bias=noise(5, 1), dlse=noise(1, 2, 5)),
    *(
        case(name, gaussian(70, 140), mask=HOLES[20:90, 60:200], bias=noise(2, 70, 140),
             sinks=noise(2) + 3, dlse=noise(1, 2, 70), recipe=recipe)
        for name, recipe in (RECIPES | {"fp8lab_128": "fp8lab_128"}).items()
    ),
]  # fmt: skip


@pytest.mark.parametrize(("problem", "options"), CASES)
def test_within_the_references_noise(problem, options, device):
    tensors, options = on(device, problem[0]), {"recipe": "fp8lab"} | problem[1] | options
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    compare(with_terms(tensors, **options), reference.attention(*tensors, **options)).check()


def test_the_backward_alone_ignores_the_lse_of_a_row_that_sees_nothing(device):
    q, k, v, dout = on(device, gaussian(20, 30)[0])
    bias = noise(20, 30).index_fill(0, torch.tensor([3]), torch.finfo(torch.float32).min)
    options = {"bias": bias.to(device), "sinks": torch.tensor([1, -torch.inf], device=device)}
    out, lse = with_lse(q, k, v, **options)
    assert not out[0, 3].any()
    dlse = torch.ones_like(lse)
    wanted = with_terms((q, k, v, dout), dlse=dlse, **options)
    dlse[0, 1, 3] = torch.nan
    found = kernels.attention_backward(q, k, v, dout, out=out, lse=lse, dlse=dlse, **options)
    for name, x in zip(("dq", "dk", "dv", "dbias", "dsinks"), found, strict=True):
        assert (x - wanted[name]).norm() < 0.01 * wanted[name].norm(), name


def test_a_ring_of_two_has_the_gradients_of_the_whole(device):
    def ring(q, k, v):
        parts = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
        options = {"recipe": "bf16", "differentiable_lse": True, "lse_layout": "bsh"}
        outs, lses = map(
            torch.stack, zip(*(with_lse(q, *x, **options) for x in parts), strict=True)
        )
        return (outs * lses.softmax(0)[..., None]).sum(0), lses.logsumexp(0).detach()

    tensors = on(device, gaussian(20, 30, heads=1)[0])
    found, wanted = run(*tensors, ring), oracles.with_gradients(*(x.cpu() for x in tensors))
    for name in ("out", "dq", "dk", "dv"):
        assert (found[name].cpu() - wanted[name]).norm() < 0.01 * wanted[name].norm(), name


def test_a_job_lists_the_tiles_that_it_sees_and_flags_those_that_are_cut(device):
    q, k, v, _ = on(device, gaussian(100, 600, heads=1)[0])
    mask = torch.zeros(100, 600, dtype=bool, device=device)
    mask[:, :128], mask[:64, 384:512], mask[99, 300] = True, True, True
    made, new_mask = [], launch.new_mask
    with (
        portable_only(),
        mock.patch.object(launch, "new_mask", lambda *x: made.append(new_mask(*x)) or made[-1]),
    ):
        kernels.attention(q, k, v, mask=mask)
    assert [x[8 : 8 + x[0]].tolist() for x in made[0].lists[0]] == [[0, 384], [0, 256 + 1]]


def test_compiled_equals_eager(device):
    tensors = on(device, gaussian(20, 30)[0])
    options = {name: x.to(device) for name, x in (EVERYTHING | {"dlse": noise(1, 2, 20)}).items()}
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(with_lse, fullgraph=True, backend=backend)
    assert_same(with_terms(tensors, compiled, **options), with_terms(tensors, **options))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_a_new_mask():
    tensors = on("cuda", gaussian(300, 300, dim=128, batch=2)[0])
    mask = padding([0, 130], [200, 300], 300).cuda()
    step = partial(with_terms, tensors, mask=mask, sinks=noise(2).cuda(), causal=True)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    mask.copy_(padding([250, 0], [300, 7], 300))
    graph.replay()
    assert_same(captured, step())


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::fp8lab.kernels.FallbackWarning")
@pytest.mark.parametrize("recipe", ["fp8lab", "fp8lab_128", "fp8lab_train", "cudnn", "bf16"])
@pytest.mark.parametrize("causal", [False, True])
def test_the_hopper_kernels_take_masks_and_sinks(recipe, causal):
    tensors = on("cuda", gaussian(700, 900, heads=4, kv_heads=2, dim=128, batch=2)[0])
    blocks = noise(2, 4, 7, 9).repeat_interleave(100, 2).repeat_interleave(100, 3) > 0.3
    options = {"mask": blocks.cuda(), "sinks": noise(4).cuda(), "dlse": noise(2, 4, 700).cuda()}
    options |= {"recipe": recipe, "causal": causal}
    compare(with_terms(tensors, **options), reference.attention(*tensors, **options)).check()


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["fp8lab", "bf16"])
def test_the_sweep(recipe, device):
    kernel, also = partial(with_lse, recipe=recipe), ("mask", "bias", "sinks", "empty")
    sweep(reference.attention, kernel, recipe=recipe, also=also, dims=32, max_length=270).check()


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["fp8lab_train", "bf16"])
def test_a_hugging_face_model_trains_on_padded_batches(recipe, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=64, intermediate_size=64, num_hidden_layers=1,
        num_attention_heads=2, num_key_value_heads=1, attn_implementation="sdpa",
    )  # fmt: skip
    kept = padding([0, 9], [15, 24], 24)[:, 0, 0].to(device)  # on the right, and on the left

    def losses(attention):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config).to(device)
        optimizer, found = torch.optim.AdamW(model.parameters(), 2e-3), []
        with mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", attention):
            for _ in range(16):  # a sequence repeats one token among noise, which takes attention
                token, other = torch.randint(4, (2, 1)), torch.randint(4, 32, (2, 24))
                tokens = token.where(torch.rand(2, 24) < 0.5, other).to(device)
                labels = tokens.where(kept & kept.roll(1, 1), -100)
                loss = model(tokens, attention_mask=kept, labels=labels).loss
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                found.append(loss.item())
        return torch.tensor(found)

    torchs = torch.nn.functional.scaled_dot_product_attention
    ours = mock.Mock(wraps=partial(kernels.scaled_dot_product_attention, recipe=recipe))
    wanted, found = losses(torchs), losses(ours)
    unmasked = losses(lambda *qkv, attn_mask, **x: torchs(*qkv, **x | {"is_causal": True}))
    assert ours.call_args.kwargs["attn_mask"].dtype == torch.bool
    assert found[-4:].mean() < found[0] - 0.3
    assert (found - wanted).abs().max() < min(0.02, (unmasked - wanted).abs().max() / 5)


Q = torch.ones(1, 6, 2, 32)
PACKED_Q = dict.fromkeys("qkv", Q[0]) | {"cu_seqlens_q": [0, 1, 6], "cu_seqlens_k": [0, 3, 6]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": torch.ones(6, 6)}, "mask must be boolean"),
        ({"mask": torch.ones(6, dtype=bool).numpy()}, "mask must be a torch tensor"),
        ({"mask": torch.ones(6, dtype=bool, device="meta")}, "mask must be on q's device"),
        ({"bias": torch.ones(3, 6, 6)}, "bias must broadcast to"),
        ({"bias": torch.ones(6, dtype=torch.float64)}, "bias must be bfloat16, float16 or float32"),
        (
            PACKED_Q | {"bias": torch.ones(4, 3)},
            "bias must cover the longest sequence, which has 5",
        ),
        ({"differentiable_lse": True}, "differentiable_lse needs return_lse=True"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kernels.attention(**dict.fromkeys("qkv", Q) | change)


@pytest.mark.parametrize(
    "form", ["in fours", "aligned", "any true byte", "odd", "unaligned", "transposed", "floats"]
)
def test_packed_bits_are_the_masks_and_its_transposes(form, device):
    seen = (noise(2, 1, 150, 320 if form == "aligned" else 264) > 0).to(device)
    seen[0, 0, :128, :96], seen[0, 0, :128, 96:130], seen[1, 0, 96:, 160:] = False, True, True
    seen = {"odd": seen[..., :261], "unaligned": seen[..., 1:261], "transposed": seen.mT}.get(
        form, seen
    )
    given = seen.float().log() if form == "floats" else seen
    if form == "any true byte":
        given = (seen * torch.randint(1, 256, seen.shape, device=device)).byte().view(torch.bool)
    found = packed_bits(given, transposed=True)
    for bits, wanted in zip(found, (seen.cpu(), seen.mT.cpu()), strict=True):
        words, summary = (x.cpu().mT.flatten(2, 3) for x in bits)
        got = (words[..., None] >> torch.arange(32) & 1).flatten(3).bool()
        rows, columns = wanted.shape[2:]
        assert torch.equal(got[..., :rows, :columns], wanted)
        assert got.sum() == wanted.sum()
        for i, strip in enumerate(wanted.split(32, 2)):
            for j, block in enumerate(strip.split(32, 3)):
                assert torch.equal(
                    summary[:, :, i, j], block.any((2, 3)) + 2 * (~block).any((2, 3))
                )
