from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

from fp8lab import Capture, capture, reference

SIZES = {"vocab_size": 50, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}
MIXTURE = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 16, "sliding_window": 5}
MIXTURE |= {"num_local_experts": 2, "num_experts_per_tok": 1}
T5 = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 4}
ROW = torch.arange(12)
AHEAD = ROW - ROW[:, None]
PADDED = (torch.tensor([0, 5])[:, None] <= ROW)[:, None, None]


def reference_of(call):
    return reference.attention(call.q, call.k, call.v, call.dout, **call.options)


@pytest.mark.parametrize(
    ("queries", "arguments", "options"),
    [
        (12, {"is_causal": True, "scale": 0.3}, {"causal": True, "softmax_scale": 0.3}),
        (5, {"is_causal": True}, {"causal": True, "causal_align": "top_left"}),
        (5, {"attn_mask": causal_lower_right(5, 12)}, {"causal_align": "bottom_right"}),
        (12, {"attn_mask": (AHEAD <= 0) & (AHEAD >= -3)}, {"causal": True, "window": (3, 0)}),
        (12, {"attn_mask": torch.where(AHEAD <= 2, 0, -1e9).double()}, {"window": (-1, 2)}),
        (12, {"attn_mask": PADDED & (AHEAD <= 0)}, {"causal": True, "cu_seqlens_q": [0, 12, 19]}),
        (12, {"attn_mask": PADDED}, {"cu_seqlens_q": [0, 12, 24], "cu_seqlens_k": [0, 12, 19]}),
        (12, {"attn_mask": AHEAD % 3 == 0}, {"causal": False}),
        (12, {"attn_mask": AHEAD.abs() <= ROW[:4, None, None]}, {"causal": False}),
        (12, {"attn_mask": torch.where(PADDED, AHEAD / 4, -1e9).double()}, {"causal": False}),
    ],
)
def test_the_reference_on_a_captured_call_gives_torchs_gradients(queries, arguments, options):
    torch.manual_seed(0)
    q, k, v = (
        torch.randn(2, heads, n, 8, dtype=torch.float64, requires_grad=True)
        for heads, n in ((4, queries), (2, 12), (2, 12))
    )
    with capture() as calls:
        out = sdpa(q, k, v, enable_gqa=True, **arguments)
    out.square().sum().backward()
    (call,) = calls.values()
    assert options.items() <= call.options.items()
    expected = reference_of(call)
    for name, x in (("dq", q), ("dk", k), ("dv", v)):
        wanted = x.grad.transpose(1, 2).flatten(0, 1)
        got = expected[name].exact.reshape(-1, *wanted.shape[1:])
        if len(got) < len(wanted):
            wanted = wanted[PADDED.flatten()]
        np.testing.assert_allclose(got, wanted, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "more", "last"),
    [
        ("llama", {"num_key_value_heads": 2, "intermediate_size": 32}, "model.layers.1.self_attn"),
        ("gpt2", {"bos_token_id": 0, "eos_token_id": 0}, "transformer.h.1.attn"),
    ],
)
def test_hugging_face_models_with_a_padded_batch(kind, more, last):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **more)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16().eval()
    tokens, mask = torch.randint(50, (2, 12)), (torch.tensor([12, 7])[:, None] > ROW).long()
    arguments = {"attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
    plain = model(tokens, **arguments).loss
    with capture(model) as calls:
        loss = model(tokens, **arguments).loss
        loss.backward()
    assert torch.equal(loss, plain)
    assert not any(module._forward_hooks for module in model.modules())
    assert list(calls)[1:] == [last]
    call = calls[last]
    assert (call.q.shape, call.dout.shape, call.q.dtype) == ((19, 4, 16), (19, 4, 16), "bfloat16")
    assert (call.options["causal"], call.options["cu_seqlens_k"]) == (True, [0, 12, 19])
    assert call.dout.any()

    model.set_attn_implementation("eager")
    with pytest.raises(RuntimeError, match="attn_implementation='sdpa'"), capture(model):
        model(tokens)


@pytest.mark.parametrize(
    ("kind", "more", "parameter", "option"),
    [
        ("gpt_oss", SIZES | MIXTURE, "layers.0.self_attn.sinks", "sinks"),
        ("t5", T5, "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight", "bias"),
    ],
)
def test_hugging_face_models_with_sinks_or_a_bias(kind, more, parameter, option):
    """The gradient of the learned parameter sums to that of the captured call's, for each head."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **more)
    build = transformers.T5EncoderModel if kind == "t5" else transformers.AutoModel.from_config
    model = build(config).eval()
    tokens, mask = torch.randint(50, (2, 12)), PADDED[:, 0, 0]
    with capture(model) as calls:
        hidden = model(tokens, attention_mask=mask.long()).last_hidden_state
    (hidden * torch.randn_like(hidden))[mask].sum().backward()
    call = next(iter(calls.values()))
    got, wanted = reference_of(call)[f"d{option}"].exact, model.get_parameter(parameter).grad
    if option == "bias":  # bucket 0 is the diagonal
        got, wanted = np.einsum("bhii->h", got), wanted[0]
    np.testing.assert_allclose(got, wanted, rtol=1e-3)


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 16, dropout=0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2)


def test_torchs_own_layers_under_checkpointing_and_called_twice(encoder):
    x = torch.randn(1, 9, 32)
    with capture(encoder, layers="*.1.*") as calls:
        checkpoint(encoder, x, use_reentrant=False).square().sum().backward()
        with torch.no_grad():
            encoder.eval()(x)
    first, second = calls.values()
    assert list(calls) == ["layers.1.self_attn", "layers.1.self_attn#2"]
    assert (first.dout.shape, second.dout) == ((1, 9, 2, 16), None)
    with pytest.raises(ValueError, match=r"match some of layers\.0"), capture(encoder, layers="h"):
        encoder(x)


def test_saving_and_loading_and_the_table_and_plot(encoder):
    with capture(encoder) as calls:
        encoder(torch.randn(1, 20, 32)).square().sum().backward()
        x = torch.randn(1, 1, 4, 8)
        sdpa(x, x, x, attn_mask=torch.randn(4, 4), dropout_p=0.1)
        sdpa(x, x, x, attn_mask=torch.eye(4, dtype=torch.bool).flip(0))
    calls.save("calls.safetensors")
    calls.save("calls.safetensors")
    name = "layers.0.self_attn"
    assert np.array_equal(
        safetensors.torch.load_file("calls.safetensors")[f"{name}.q"], calls[name].q
    )
    again = Capture.load("calls.safetensors")
    assert repr(again) == repr(calls)
    for call, option in (("attention", "bias"), ("attention#2", "mask")):
        saved, loaded = (x[call].options[option] for x in (calls, again))
        np.testing.assert_array_equal(loaded, saved, strict=True)

    costs, call = again.costs(["fp8lab", "fa3"]), calls[name]
    wanted = reference.recipe_costs(call.q, call.k, call.v, call.dout, recipes="fp8lab")["fp8lab"]
    assert costs[name]["fp8lab"] == wanted
    rows = [line.split() for line in str(costs).splitlines()]
    assert ["dq", name, f"{wanted['dq'].total:.2%}", "-"] in rows
    assert "attention is left out, as it has dropout" in str(costs)
    assert costs.plot("costs.png").read_bytes().startswith(b"\x89PNG")

    for path, write in (("mine.safetensors", calls.save), ("mine.png", costs.plot)):
        Path(path).write_text("mine")
        with pytest.raises(FileExistsError):
            write(path)
        assert Path(path).read_text() == "mine"


def test_another_kernels_call_can_be_recorded():
    q, calls = torch.randn(6, 2, 8, requires_grad=True), Capture()
    out, offsets = q * 2, torch.tensor([0, 2, 6])
    calls.record(
        "flash", q, q, q, out, cu_seqlens_q=offsets, cu_seqlens_k=offsets, sinks=q[0, :, 0]
    )
    for _ in range(2):
        out.sum().backward(retain_graph=True)
    assert (calls["flash"].dout == 2).all()
    assert reference_of(calls["flash"])["dq"].segments.offsets == (0, 2, 6)
