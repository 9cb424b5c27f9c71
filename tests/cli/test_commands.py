import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from fp8lab import compare, reference
from fp8lab.cli import main, names
from tests.problems import gaussian


@pytest.fixture
def run(capsys):
    def run(line):
        code = main(line.split())
        out, err = capsys.readouterr()
        return code, json.loads(out, parse_constant=pytest.fail) if "--json" in line else out + err

    return run


def results(*inputs, **options):
    expected = reference.attention(*inputs, **options)
    return {name: torch.tensor(x.emulated, dtype=torch.float32) for name, x in expected.items()}


@pytest.mark.parametrize(
    ("given", "usual"),
    {
        "O": "out", "dO": "dout", "grad_output": "dout", "grads.dQ": "dq", "k.grad": "dk",
        "softmax_lse": "lse", "cu_seqlens_kv": "cu_seqlens_k", "sm_scale": "softmax_scale",
        "descale_dO": "dout_descale", "q8": "q", "v_scale_inv": "v_descale", "k_scale": "k_scale",
        "out_ref": "out_ref", "w8": "w8",
    }.items(),
)  # fmt: skip
def test_common_names(given, usual):
    assert names.usual(given) == usual


def test_names_are_matched_only_where_there_is_no_doubt():
    assert names.matched(["a.o", "b.o", "dQ"], ["b.out", "a.out", "ref.dq"]) == {
        "a.o": "a.out",
        "b.o": "b.out",
        "dQ": "ref.dq",
    }
    assert names.matched(["layer0.q", "o"], ["layer1.q", "a.out", "b.out"]) == {}


def test_diff_across_kinds_of_file_and_spellings(run, rng):
    out, dk = torch.randn(30, 2, 8), torch.randn(50, 1, 8)
    wanted = {"out": out.numpy(), "dk": dk.numpy(), "extra": np.ones(2), "causal": False}
    np.savez("b.npz", cu_seqlens_q=np.array([0, 10, 30], np.uint8), **wanted)
    dump = {"O": out.bfloat16(), "grads": {"dK": dk}, "cu_seqlens_k": [0, 20, 50]}
    torch.save(dump, "a.pt")
    code, said = run("diff a.pt b.npz")
    assert (code, said.split()[0]) == (0, "NOISE")
    assert "only b.npz has them: extra\n" in said
    assert not Path("fp8lab-report").exists()

    dk[25] = 0
    torch.save(dump | {"causal": True}, "a.pt")
    code, document = run("diff a.pt b.npz --json --max-sequences 0")
    (finding,) = document["findings"]
    assert (code, finding["tensors"], finding["where"]["sequence"]) == (1, ["grads.dK"], [1])
    assert "causal is True in a.pt and False in b.npz" in document["notes"]
    assert (Path(document["folder"]) / "report.html").exists()
    assert run("diff a.pt b.npz --atol 100 --no-images")[1].startswith("INCONCLUSIVE")
    assert run("diff a.pt b.npz --only O --only out")[0] == 0


def test_diff_of_raw_codes_integers_and_scaled_codes(run, rng):
    x = rng.standard_normal((8, 64)).astype(np.float32)
    cast = reference.quantize(x, "e4m3", block=32, rule="mx_rceil")
    cast.codes.tofile("kernel.bin")
    np.save("ref.npy", cast.codes.view("float8_e4m3fn"))
    assert run("diff kernel.bin ref.npy --shape -1x64 --format e4m3")[0] == 0
    assert (
        run("diff kernel.bin ref.npy --shape 8,64 --format e4m3 --format kernel=e5m2 --no-images")[
            0
        ]
        == 1
    )

    np.savez("a.npz", y=cast.codes, y_descale=cast.descale, ids=np.array([2**60, 5]))
    np.savez("b.npz", y=x, ids=np.array([2**60 + 1, 5]))
    code, document = run("diff a.npz b.npz --format e4m3 --format *scale=e8m0 --json --no-images")
    assert code == 1
    assert {name: t["failing"] for name, t in document["tensors"].items()} == {"y": 0, "ids": 1}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("diff a.npz gone.npz", "gone.npz"),
        ("diff a.npz .", "not a file"),
        ("diff a.npz other.npz", "no tensor has a match"),
        ("diff codes.npz codes.npz", "--format x=FORMAT"),
        ("diff a.npz codes.npz --format x=uint8", "integers in one file"),
        ("diff a.npz a.npz --only y", "--only y fits no entry"),
        ("diff a.npz a.npz --name y=z", "--name z fits no entry"),
        ("diff a.npz a.npz --shape 3", "fits no raw file"),
        ("diff a.npz a.npz --cu-seqlens 0,9", "must end at the token count"),
        ("diff a.npz a.npz --layout bshd", "fits none of x (4,)"),
        ("diff a.npz a.npz --atol -1", "atol must be"),
        ("diff a.npz a.npz --tile 0", "--tile must be 1 or more"),
        ("diff a.npz a.npz --no-images --out-dir x", "no use with --no-images"),
        ("diff a.npz a.npz --max-bytes 9", "over the limit of 9"),
        ("show a.npz --block 32", "need --cast"),
        ("check attention a.npz", "lacks q, k, v, a result"),
    ],
)
def test_bad_input_exits_with_2_and_its_cause(line, message, run):
    np.savez("a.npz", x=np.ones(4))
    np.savez("other.npz", y=np.ones(4))
    np.savez("codes.npz", x=np.ones(4, np.uint8))
    code, said = run(line)
    assert (code, len(said.splitlines())) == (2, 1)
    assert message in said
    assert message in run(line + " --json")[1]["error"]


def test_a_folder_that_cannot_be_written_keeps_the_verdict(run):
    np.save("a.npy", np.ones(4))
    np.save("b.npy", np.arange(4.0))
    code, said = run("diff a.npy b.npy --out-dir a.npy")
    assert (code, said.split()[0]) == (1, "FAULT")
    assert "nothing written to a.npy" in said


def test_show(run):
    codes = torch.tensor([[448.0, 0, 1, 2]] * 2).to(torch.float8_e4m3fn)
    tensors = {
        "q": codes,
        "q_descale": torch.tensor([1.0, 2]),
        "$x": torch.tensor([1e-9, torch.nan]),
    }
    safetensors.torch.save_file(tensors, "x.safetensors", {"causal": "true"})
    code, document = run("show x.safetensors --json --max-tensors 1")
    assert (code, document["version"], document["values"]) == (0, 1, {"causal": True})
    found = document["tensors"]
    assert (found["q"]["max"], found["q"]["zeros"], found["q"]["image"]) == (896, 2, None)
    assert Path(found["$x"]["image"]).exists()  # the one with a NaN comes first
    np.save("y.npy", [500.0, 1e-9, 1, 1])
    said = run("show y.npy --cast e4m3 --rule mx_floor --block 4 --no-images")[1]
    assert "25.0% clipped, 25.0% flushed" in said


def test_check_attention_on_a_packed_dump(run):
    inputs, offsets = gaussian([20, 45], [30, 45])
    got = results(*inputs, causal=True, softmax_scale=0.3, **offsets)
    dump = {
        "inputs": dict(zip(("Q", "K", "V", "dO"), map(torch.tensor, inputs), strict=True)),
        "o": got["out"], "softmax_lse": got["lse"], "dQ": got["dq"], "dK": got["dk"],
        "cu_seqlens_q": offsets["cu_seqlens_q"],
        "cu_seqlens_k": torch.tensor(offsets["cu_seqlens_k"], dtype=torch.int16),
        "causal": True, "sm_scale": 0.3, "window_size": (-1, -1), "alibi_slopes": None, "step": 7,
    }  # fmt: skip
    torch.save(dump, "dump.pt")
    code, document = run("check attention dump.pt --json")
    assert (code, list(document["tensors"])) == (0, ["out", "lse", "dq", "dk"])
    assert (document["not_checked"], document["notes"][-1]) == (["dv"], "not used: step")
    assert list(run("check attention dump.pt --backward --json")[1]["tensors"]) == ["dq", "dk"]
    only = run("check attention dump.pt --only o --empty-lse -inf --json")[1]
    assert list(only["tensors"]) == ["out"]
    code, said = run("check attention dump.pt --causal-align top_left --no-images")
    assert (code, said.split()[0]) == (1, "CONVENTION")

    torch.save(dump | {"ref": {"out": got["out"] * 2}}, "dump.pt")
    assert "--name out=o" in run("check attention dump.pt")[1]
    assert run("check attention dump.pt --name out=o")[0] == 0


@pytest.mark.parametrize(
    ("layout", "block", "squeezed"),
    [
        ("bshd", (-1, 1, -1), True),
        ("bhsd", (-1, -1), True),
        ("bshd", 16, False),
        ("bshd", None, False),
    ],
)
def test_check_attention_joins_codes_and_descales(layout, block, squeezed, run):
    inputs = [x * [[1.0], [9.0]] for x in gaussian(24, 24, kv_heads=2, batch=2)[0][:3]]
    inputs = [x.swapaxes(1, 2) / 4 if layout == "bhsd" else x / 4 for x in inputs]
    cast = [reference.quantize(x, "e4m3", block=block) for x in inputs]
    np.save("out.npy", results(*cast, layout=layout)["out"].numpy())
    dump = {name: x.codes for name, x in zip("qkv", cast, strict=True)}
    scales = {
        n: x.descale.squeeze() if squeezed else x.descale for n, x in zip("qkv", cast, strict=True)
    }
    line = f"check attention x.npz out.npy --layout {layout} --no-images"
    np.savez("x.npz", **dump, **{f"descale_{name}": x for name, x in scales.items()})
    assert "--format q=FORMAT" in run(line)[1]
    assert run(line + " --format e4m3")[0] == 0
    np.savez("x.npz", **dump, **{f"{name}_scale": x for name, x in scales.items()})
    assert "--name q_descale=q_scale" in run(line + " --format e4m3")[1]


def test_check_attention_takes_cudnns_scales(run):
    inputs = gaussian(32, 32)[0][:3]
    params = {"descale_q": 0.02, "descale_k": 0.02, "descale_v": 0.02, "scale_o": 64.0}
    out = results(*inputs, recipe="cudnn", fp8_params=params)["out"].numpy()
    codes = reference.encode(out * 64, "e4m3")
    np.savez("x.npz", **dict(zip("qkv", inputs, strict=True)), o=codes, recipe="cudnn", **params)
    code, said = run("check attention x.npz --format e4m3")
    assert (code, "not used" in said) == (0, False)


@pytest.mark.parametrize("kind", ["bf16", "quantized", "tolerance", "codes"])
def test_saved_tensors_replay_to_the_same_errors(kind, run):
    inputs, offsets = gaussian([20, 45], [20, 45])
    expected, options = reference.attention(*inputs[:3], **offsets)["out"], {}
    actual = expected.emulated.copy()
    actual[30:40, 1] = 0
    if kind == "bf16":
        actual = torch.tensor(actual).bfloat16()
    elif kind == "tolerance":
        options = {"atol": 0.05}
    else:
        actual = reference.quantize(actual, "e4m3", block=-1)
    if kind == "codes":
        expected = reference.quantize(expected.emulated, "e4m3", block=-1)
    report = compare(actual, expected, **options)
    report.save("saved", tensors=True, max_tensors=0)
    code, again = run("diff saved/actual.safetensors saved/expected.safetensors --json --no-images")
    first = json.loads(report.to_json())
    assert code == 1
    assert again["tensors"]["out"] == first["tensors"]["out"]
    assert [f["where"] for f in again["findings"]] == [f["where"] for f in first["findings"]]


def test_check_attention_takes_masks_biases_and_sinks(run, rng):
    (q, k, v, dout), _ = gaussian(40, 40)
    mask, bias, sinks = rng.random((40, 40)) < 0.5, rng.normal(size=(2, 40, 40)), np.array([3.0, 4])
    inputs = {"q": q, "k": k, "v": v, "dout": dout, "s_aux": sinks}
    found = results(q, k, v, dout, mask=mask, bias=bias, sinks=sinks)
    found["bias.grad"] = found.pop("dbias")
    for terms in (
        {"mask": mask, "attn_bias": bias},
        {"mask": mask.astype(np.uint8), "bias": bias},
        {"attn_mask": np.where(mask, bias, -np.inf)},
    ):
        np.savez("dump.npz", **inputs, **terms, **found)
        code, said = run("check attention dump.npz")
        assert (code, "dbias, dsinks" in said, "not used" in said) == (0, True, False)
    assert run("check attention dump.npz --only out")[0] == 0
    assert run("check attention dump.npz --backward")[0] == 0
    code, said = run("check attention dump.npz --no-lse-includes-sinks --no-images")
    assert (code, "lse_includes_sinks=True" in said) == (1, True)
    np.savez("dump.npz", **inputs, **found)
    assert "lacks bias" in run("check attention dump.npz")[1]
