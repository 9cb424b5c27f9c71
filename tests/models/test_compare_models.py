import json
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8lab import Report, compare_models, kernels
from fp8lab.cli import main


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)
        self.factor = 0.5

    def forward(self, x):
        return x + self.down(F.silu(self.up(self.norm(x))) * self.factor)


class Calls(nn.Module):
    """A module with `function(self, ...)` as its forward."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def twins(model=None):
    model = nn.Sequential(Block(), Block()) if model is None else model
    return model, deepcopy(model)


def scale(module, factor=1.01):
    module.register_forward_hook(lambda module, args, out: out * factor)


def wrong(report):
    return [name for name, x in report.modules.items() if x.is_wrong]


def state(model):
    """All that a comparison might leave changed."""
    values = {name: x.tolist() for name, x in model.state_dict().items()}
    attributes = [{key: id(x) for key, x in vars(m).items()} for m in model.modules()]
    hooks = [(len(x._backward_hooks or ()), x.grad) for x in model.parameters()]
    return values, attributes, hooks, torch.get_rng_state().tolist()


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(12, 16)


def test_a_bf16_copy_passes_with_its_logic_compared_and_its_errors_measured(x):
    reference, model = twins()
    report = compare_models(reference, model.bfloat16(), x, dout=torch.randn(12, 16))
    assert isinstance(report, Report)
    assert (report.ok, report.logic, report.first_wrong) == (True, "same", None)
    assert set(report.tensors) == {name or "(model)" for name, _ in model.named_modules()}
    exact, got = reference(x).double(), model(x.bfloat16()).double()
    built_up = ((got - exact).norm() / exact.norm()).item()
    assert report.modules["(model)"].built_up == pytest.approx(built_up)
    layer = report.modules["1.down"]
    assert 2**-11 < layer.own < 2**-8 < 2 * layer.built_up
    assert 2**-11 < layer.own_backward < 2**-8


def test_a_fault_under_the_noise_is_named_and_nothing_round_it(x, capsys):
    reference, model = twins()
    scale(model.bfloat16()[1].up, 1.001)
    report = compare_models(reference, model, x)
    assert (report.verdict, wrong(report), report.first_wrong) == ("fault", ["1.up"], "1.up")
    assert (report.findings[0].kind, report.findings[0].tensors) == ("gain", ("1.up",))
    assert report.findings[0].factor == pytest.approx(1.001, abs=1e-5)
    assert "1.up (Linear) is the first module that is wrong" in repr(report)

    report.save("report", tensors=True)
    with open("report/report.json") as file:
        saved = json.load(file)
    assert (saved["first_wrong"], saved["images"][0]) == ("1.up", "depth.png")
    assert saved["modules"]["1.down"]["verdict"] == "noise"
    files = ["report/actual.safetensors", "report/expected.safetensors"]
    assert main(["diff", *files, "--no-images"]) == 1
    assert "1.up" in capsys.readouterr().out


def test_a_fault_between_two_children_is_their_parents(x):
    reference, model = twins()
    model[0].factor = 0.51
    report = compare_models(reference, model, x)
    assert wrong(report) == ["0"]
    assert report.findings[0].place.startswith("down.input")


def test_a_parent_that_hands_on_the_wrong_tensor_is_named(x):
    layers = {"a": nn.Linear(16, 16), "b": nn.Linear(16, 16)}
    reference, model = twins(Calls(lambda m, x: m.b(m.a(x)), **layers))
    model.function = lambda m, x: (m.a(x), m.b(x))[1]
    assert wrong(compare_models(reference, model, x)) == ["(model)"]


@pytest.mark.parametrize(
    ("spoil", "gradient"),
    [
        (lambda m, x: F.linear(x.detach(), m.weight, m.bias), "dinput"),
        (lambda m, x: F.linear(x, 2 * m.weight - m.weight.detach(), m.bias), "dweight"),
    ],
)
def test_a_fault_in_the_backward_pass_needs_dout(x, spoil, gradient):
    reference, model = twins(Block())
    model.down = Calls(spoil, weight=model.down.weight, bias=model.down.bias)
    assert compare_models(reference, model, x, layers="down").ok
    report = compare_models(reference, model, x, dout=torch.randn(12, 16))
    assert wrong(report) == ["down"]
    assert report.findings[0].place.startswith(gradient)


def test_a_view_that_is_then_changed_in_place_has_its_backward_judged(x):
    reference, model = twins(nn.Sequential(nn.Linear(16, 16), nn.ReLU(inplace=True)))
    x = x.view(2, 6, 16)  # so that the layer returns a view
    model[0].register_forward_hook(lambda module, args, out: 2 * out - out.detach())
    assert wrong(compare_models(reference, model, x, dout=x.flip(0))) == ["0"]


def test_every_row_of_a_large_weights_gradient_counts(x, monkeypatch):
    monkeypatch.setattr("fp8lab.models.twins.replay._MOST_ELEMENTS", 100)
    reference, model = twins(nn.Linear(16, 33, bias=False))
    dout = torch.randn(12, 33)
    assert compare_models(reference, deepcopy(model).bfloat16(), x, dout=dout).ok
    for row in (7, 32):
        keep = torch.arange(33)[:, None] != row
        model.forward = lambda x, keep=keep: x @ model.weight.where(keep, model.weight.detach()).T
        report = compare_models(reference, model, x, dout=dout)
        assert report.findings[0].place.startswith("dweight in sums of 6 rows")


def test_nan_from_one_module_does_not_hide_the_next_fault(x):
    reference, model = twins()
    scale(model[0].up, torch.nan), scale(model[1].down)
    report = compare_models(reference, model, x)
    assert wrong(report) == ["0.up", "1.down"]
    assert json.loads(report.to_json())["modules"]["1"]["built_up"] is None


def test_judging_stops_after_three_wrong_modules(x):
    reference, model = twins(nn.Sequential(*(nn.Tanh() for _ in range(4))))
    for layer in model:
        scale(layer)
    report = compare_models(reference, model, x)
    assert (wrong(report), report.modules["3"].verdict) == (["0", "1", "2"], "not judged")
    assert report.modules["3"].own == pytest.approx(0.01, rel=1e-3)
    assert wrong(compare_models(reference, model, x, layers=["3"])) == ["3"]


def test_keywords_tuples_tied_weights_and_a_module_that_is_called_twice(x):
    def forward(m, x, *, shift):
        y, doubled = m.both(x=m.a(x))
        return {"y": m.b(m.a(y)) + shift, "rest": (doubled, None)}

    both = Calls(lambda m, x: (x.sin(), 2 * x))
    reference = Calls(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16), both=both)
    reference.b.weight = reference.a.weight
    model = deepcopy(reference).bfloat16()
    report = compare_models(reference, model, x, shift=x[0], dout=(x, x))
    assert (report.ok, list(report.tensors)) == (True, ["a", "both", "a#2", "b", "(model)"])
    model.both.function = lambda m, x: (x.sin(), 2.01 * x)
    model.b.weight = nn.Parameter(model.a.weight.clone())
    report = compare_models(reference, model, x, shift=x[0])
    assert wrong(report) == ["both"]
    assert "the reference ties b.weight to a.weight, and the model does not" in report.notes


class Cache:
    def __init__(self, *rows):
        self.rows = list(rows)


def test_a_cache_is_an_output_and_the_users_stays_as_it_is(x):
    def attend(m, x, cache, factor=1.0):
        keys = torch.cat([*cache.rows, x])
        cache.rows.append(x * factor)
        return (x @ keys.T / 4).softmax(-1) @ keys

    layers = {"a": Calls(attend), "b": Calls(attend), "w": nn.Linear(16, 16)}
    reference, model = twins(Calls(lambda m, x, cache: m.b(m.a(m.w(x), cache), cache), **layers))
    cache = Cache(torch.randn(5, 16))
    report = compare_models(reference, model.bfloat16(), x, cache=cache)
    assert (report.ok, report.unpaired, report.modules["(model)"].includes) == (True, {}, ())
    model.a.function = lambda m, x, cache: attend(m, x, cache, 1.01)
    report = compare_models(reference, model, x, cache=cache)
    assert (wrong(report), len(cache.rows)) == (["a"], 1)
    assert report.findings[0].place.startswith("input1.rows[1]")


def test_working_in_place_is_a_fault_only_where_the_input_is_used_again(x):
    reference, model = twins(Calls(lambda m, x: m.act(x) + 1, act=nn.ReLU()))
    model.act.inplace, before = True, x.clone()
    assert compare_models(reference, model, x, dout=x).ok
    reference.function = model.function = lambda m, x: m.act(x) + x
    report = compare_models(reference, model, x)
    assert wrong(report) == ["(model)"]
    assert "an argument is overwritten by act" in repr(report)
    assert torch.equal(x, before)
    scale(model.act)
    assert wrong(compare_models(reference, model, x)) == ["act"]


def test_a_result_that_the_next_call_overwrites_is_found(x):
    reference, model = twins(Calls(lambda m, x: m.f(x) * m.f(x + 1), f=nn.Tanh()))
    model.f = Calls(lambda m, x: torch.tanh(x, out=m.workspace), workspace=torch.zeros(12, 16))
    assert wrong(compare_models(reference, model, x)) == ["(model)"]


def test_a_fault_that_needs_the_callers_context_is_found(x):
    mode = [1.0]

    def forward(m, x):
        mode[0] = 1.01
        try:
            return m.f(x)
        finally:
            mode[0] = 1.0

    reference = Calls(lambda m, x: m.f(x), f=nn.Tanh())
    model = Calls(forward, f=Calls(lambda m, x: x.tanh() * mode[0]))
    report = compare_models(reference, model, x)
    assert (wrong(report), report.modules["(model)"].includes) == (["(model)"], ("f",))


def test_a_module_is_not_blamed_for_the_option_that_it_is_given(x):
    f = Calls(lambda m, x, power: x.abs() ** power)
    reference, model = twins(Calls(lambda m, x: m.f(x, power=2), f=f))
    model.function = lambda m, x: m.f(x, power=3)
    report = compare_models(reference, model, x)
    assert wrong(report) == ["(model)"]
    assert report.unpaired == {"f": "is given power=3 where the reference has 2"}


def test_a_fused_module_is_judged_in_its_parent_and_the_unpaired_are_listed(x):
    def fused(m, x, order=1):
        gate, up = m.both(x).chunk(2, -1)[::order]
        return m.down(F.silu(gate) * up)

    layers = {name: nn.Linear(16, 16, bias=False) for name in ("gate", "up", "down")}
    reference = Calls(lambda m, x: m.down(F.silu(m.gate(x)) * m.up(x)), **layers)
    model = Calls(fused, both=nn.Linear(16, 32, bias=False), down=deepcopy(reference.down))
    reference.spare, model.spare = nn.Tanh(), nn.Tanh()
    model.both.weight.data = torch.cat([reference.gate.weight, reference.up.weight]).detach()
    report = compare_models(reference, model, x, dout=x)
    assert (report.ok, list(report.tensors)) == (True, ["down", "(model)"])
    only = "only in the reference"
    others = {"both": "only in the model", "spare": "called by neither model"}
    assert report.unpaired == {"gate": only, "up": only} | others
    assert report.not_checked == ("(model): d(gate.weight)", "(model): d(up.weight)")
    model.function = lambda m, x: fused(m, x, -1)
    assert wrong(compare_models(reference, model, x)) == ["(model)"]


def test_experts_that_get_other_tokens_on_the_two_sides_are_no_fault():
    def forward(m, x):
        weights, chosen = m.gate(x := m.pre(x)).float().softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            tokens, rank = torch.where(chosen == number)
            out.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, rank, None].to(x.dtype))
        return out

    torch.manual_seed(1)
    experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(8))
    layers = {"pre": nn.Linear(16, 16), "gate": nn.Linear(16, 8), "experts": experts}
    reference, model = twins(Calls(forward, **layers))
    report = compare_models(reference, model.bfloat16(), torch.randn(600, 16))
    assert (report.ok, report.logic) == (True, "same")
    assert set(report.modules["(model)"].includes) == {f"experts.{n}" for n in range(8)}
    assert report.unpaired


def test_changes_that_cancel_pass_when_their_parent_is_judged_whole(x):
    reference, model = twins(nn.Sequential(Block()))
    scale(model[0].norm, 2), model[0].up.weight.data.div_(2)
    report = compare_models(reference, model, x)
    assert wrong(report) == ["0.norm", "0.up"]
    assert "other values in weight (off by 50%)" in report.modules["0.up"].report.notes[0]
    report = compare_models(reference, model, x, whole="0")
    assert (report.ok, list(report.tensors)) == (True, ["0", "(model)"])


def test_training_mode_is_judged_and_changes_neither_model(x):
    reference, model = twins(nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.5)))
    before = state(reference), state(model.bfloat16())
    report = compare_models(reference, model, x, dout=torch.ones(12, 16) * x[0] + x.flip(0))
    assert (report.ok, report.modules["1"].report.logic) == (True, "same")
    assert (state(reference), state(model)) == before
    report = compare_models(reference, model.eval(), x, layers="1")
    assert "one side is in training mode" in repr(report)


def test_dropout_with_other_random_numbers_is_no_fault_and_no_pass(x):
    model = Calls(lambda m, x: 2 * x * (torch.rand(2, *x.shape)[1] < 0.5))
    report = compare_models(nn.Dropout(0.5), model, x)
    assert (report.verdict, report.findings) == ("inconclusive", ())
    assert "call eval()" in report.notes[0]


def test_an_error_in_the_model_changes_neither(x):
    def fails(m, x):
        m.norm(x)
        raise KeyError("the model's own")

    reference, model = twins(Calls(lambda m, x: m.norm(x), norm=nn.BatchNorm1d(16)))
    model.function = fails
    before = state(reference), state(model)
    with pytest.raises(KeyError, match="the model's own"):
        compare_models(reference, model, x, dout=x)
    assert (state(reference), state(model)) == before


def test_autocast_and_checkpointing_inside_the_model(x):
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(lambda x: m.b(m.a(x).sin()).cos(), x, use_reentrant=False)

    layers = {"a": nn.Linear(16, 16), "b": nn.Linear(16, 16)}
    reference, model = twins(Calls(lambda m, x: m.b(m.a(x).sin()).cos(), **layers))
    model.function = forward
    report = compare_models(reference, model, x, dout=x)
    assert (report.ok, report.modules["(model)"].includes) == (True, ())
    assert report.modules["a"].own > 1e-3


def test_layers_covers_all_that_a_block_holds_or_calls(x):
    reference, model = twins()
    scale(model[0].down), scale(model[1].down)
    report = compare_models(reference, model, x, layers="1")
    assert (wrong(report), list(report.modules)) == (["1.down"], ["1.norm", "1.up", "1.down", "1"])
    reference, model = twins(nn.Sequential(act := nn.Tanh(), nn.Sequential(act)))
    scale(model[0])
    assert wrong(compare_models(reference, model, x, layers="1")) == ["0#2"]


def test_the_gradients_of_weights_that_only_the_model_has_frozen_are_listed(x):
    reference, model = twins(nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 16, bias=False)))
    report = compare_models(reference, model.requires_grad_(False), torch.arange(12), dout=x)
    assert report.not_checked == ("0: d(weight)", "1: d(weight)")
    assert "the model does not train 0.weight, 1.weight" in repr(report)
    report = compare_models(reference, model, torch.arange(12))
    assert (report.not_checked, report.notes) == ((), ())


def test_a_scaled_weight_is_a_fault_and_a_quantized_one_is_not(x):
    reference, model = twins(nn.Linear(16, 64))
    w = reference.weight.detach()
    model.bfloat16().weight.data *= 1.02
    report = compare_models(reference, model, x)
    assert (report.verdict, report.findings[0].kind) == ("fault", "weights")
    assert report.findings[0].params["factors"] == pytest.approx({"weight": 1.02}, abs=1e-3)
    assert json.loads(report.to_json())["findings"][0]["kind"] == "weights"
    model.weight.data.copy_((w * 1024).to(torch.float8_e4m3fn).float() / 1024)
    report = compare_models(reference, model, x)
    assert (report.verdict, report.findings[0].fix) == ("convention", "precision='e4m3'")
    assert "the model holds other values in weight" in report.findings[0].cause
    assert compare_models(reference, model, x, precision="e4m3").ok
    assert compare_models(reference, model.float(), x).findings[0].kind == "weights"
    assert compare_models(reference, model, x, precision="e4m3", logic=False).ok


def test_a_module_is_not_blamed_for_its_callers_no_grad(x):
    layers = {"a": nn.Linear(16, 16), "b": nn.Linear(16, 16)}
    reference, model = twins(Calls(lambda m, x: m.b(m.a(x)), **layers))
    model.function = lambda m, x: m.b(torch.no_grad()(m.a)(x))
    report = compare_models(reference, model, x, dout=x)
    assert wrong(report) == ["(model)"]
    assert report.unpaired == {"a": "is called with gradients off where the reference has them on"}
    assert compare_models(reference, model, x).ok


def test_gradients_from_a_dout_of_zeros_are_said_not_to_be_judged(x):
    reference = nn.Sequential(nn.Tanh(), nn.Linear(16, 16))
    (note,) = compare_models(*twins(reference), x, dout=0 * x).notes
    assert note.startswith("0, 1, (model): the gradients were not judged")
    assert not compare_models(*twins(reference), x, dout=x).notes
    nn.init.zeros_(reference[1].weight)
    assert compare_models(*twins(reference), x, dout=x).notes[0].startswith("0: the gradients")


def test_an_input_may_have_neither_models_dtype(x):
    reference, model = twins(nn.Linear(16, 16))
    report = compare_models(reference.double(), model.bfloat16(), x, dout=x)
    assert (report.ok, report.logic) == (True, "same")


def test_a_check_that_judged_nothing_does_not_pass(x):
    assert compare_models(*twins(nn.Tanh()), x * torch.nan).verdict == "inconclusive"
    report = compare_models(*twins(Calls(lambda m, x: None)), x)
    assert report.verdict == "inconclusive"
    with pytest.raises(AssertionError, match="nothing was judged"):
        report.check()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": torch.tanh}, "model must be a torch.nn.Module"),
        ({"model": nn.Linear(16, 3)}, r"returns float32\[12, 3\] where the reference has"),
        ({"dout": torch.ones(3)}, r"dout must have the shape of out, \(12, 16\)"),
        ({"layers": "*.attn"}, "layers must match modules"),
        ({"layers": []}, "layers must be names"),
        ({"whole": 3}, "whole must be names"),
        ({"logic": "yes"}, "logic must be"),
    ],
)
def test_bad_arguments_are_named(x, change, message):
    reference, model = twins(nn.Tanh())
    with pytest.raises((TypeError, ValueError), match=message):
        compare_models(reference, **{"model": model} | change, input=x)


def test_a_model_that_was_converted_in_place_is_refused(x):
    with pytest.raises(ValueError, match="deepcopy"):
        compare_models(*[nn.Tanh()] * 2, x)


def llama(**options):
    config = transformers.LlamaConfig(
        vocab_size=96, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True,
        initializer_range=0.2, **options,
    )  # fmt: skip
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval(), torch.randint(96, (2, 16))


@pytest.mark.long
def test_hugging_faces_eager_attention_against_sdpa_with_padding():
    (reference, ids), (model, _) = llama(attn_implementation="eager"), llama()
    mask = torch.arange(16) < torch.tensor([[16], [11]])
    options = {"attention_mask": mask, "output_hidden_states": True}
    report = compare_models(reference, model.bfloat16(), ids, labels=ids, dout=1.0, **options)
    assert (report.ok, report.unpaired) == (True, {})
    assert not any(x.includes for x in report.modules.values())
    model.model.layers[1].self_attn.scaling *= 1.01
    assert wrong(compare_models(reference, model, ids)) == ["model.layers.1.self_attn"]


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_torchaos_float8_passes(recipe):
    float8 = pytest.importorskip("torchao.float8")
    reference, ids = llama()
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    config = type(config)(**vars(config) | {"emulate": True})
    model = float8.convert_to_float8_training(deepcopy(reference).bfloat16(), config=config)
    report = compare_models(reference, model, ids, labels=ids, dout=1.0)
    assert report.ok
    assert report.modules["lm_head"].own > 0.01


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8", "nvfp4"])
def test_our_conversion_passes_and_is_simulated_without_being_asked(recipe):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)).bfloat16()
    model = kernels.convert(deepcopy(reference), recipe)
    x, dout = torch.randn(2, 64, 128).bfloat16()
    report = compare_models(reference, model, x, dout=dout)
    assert report.ok
    assert report.modules["2"].own_backward > 0.01
    scale(model[2], 1.5 if recipe == "nvfp4" else 1.2)
    assert wrong(compare_models(reference, model, x)) == ["2"]


def test_an_embedding_may_sum_its_gradient_in_16_bits_on_a_cpu():
    torch.manual_seed(0)
    reference, tokens, dout = nn.Embedding(4, 32), torch.randint(4, (512,)), torch.randn(512, 32)
    model = deepcopy(reference).bfloat16()
    compare_models(reference, model, tokens, dout=dout).check()
    model.register_forward_hook(lambda module, args, out: 2 * out - out.detach())
    assert not compare_models(reference, model, tokens, dout=dout).ok
