"""Dumps as people really save them, and exit codes that must not be 0."""

import os

import numpy as np
import pytest
import torch

from fp8lab import load, reference
from fp8lab.cli import main


def run(words, *dumps, **how):
    for i, dump in enumerate(dumps):
        torch.save(dump, f"{i}.pt", **how)
    return main([*words.split(), *(f"{i}.pt" for i in range(len(dumps))), "--no-images"])


@pytest.fixture
def dump():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 40, 2, 32).bfloat16()
    out = torch.tensor(reference.attention(q, k, v)["out"].exact).bfloat16()
    return {"q": q, "k": k, "v": v, "out": out}


def test_two_names_for_one_result_are_refused(dump, capsys):
    dump["out_fp8"] = dump["out"] * 0
    assert run("check attention", dump) == 2
    assert "out, out_fp8 could each be out" in capsys.readouterr().err
    assert [run(f"check attention --only {name}", dump) for name in ("out", "out_fp8")] == [0, 1]


def test_equal_inputs_are_not_equal_results(dump, capsys):
    out = dump.pop("out")
    assert run("diff", dump | {"tri_out": out * 0}, dump | {"ref_out": out}) == 1
    assert "tri_out and ref_out may be the same result" in capsys.readouterr().out
    assert run("diff", dump | {"out": out}, dump) == 1
    assert run("diff", dump | {"out": out}, {"out": out}) == 0
    assert run("diff --only q", dump | {"out": out}, dump) == 0


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_equal_codes_under_other_scales_do_not_pass(dump, kind):
    codes = dump["q"].to(torch.float8_e4m3fn)
    assert run("diff", *({"y": codes, "scale": kind(x)} for x in (1.0, 448.0))) == 1


@pytest.mark.parametrize("with_lse", [False, True])
def test_torchs_layout_is_a_convention(dump, with_lse, capsys):
    dump = {name: x.transpose(1, 2) for name, x in dump.items()}
    if with_lse:
        dump["lse"] = (dump["q"].float() @ dump["k"].float().mT / 32**0.5).logsumexp(-1)
    assert run("check attention", dump) == 1
    assert capsys.readouterr().out.startswith("CONVENTION")
    assert run("check attention --layout bhsd", dump) == 0


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_pickle_protocol_gives_the_same_entries(protocol):
    entries = {
        "q": torch.randn(8, 8),
        "codes": torch.ones(3).to(torch.float8_e4m3fn),
        "nested": {"q": torch.arange(4), "name": "é" * 300, "again": "q"},
        "torch": torch.__version__,
        "freqs": torch.ones(4, dtype=torch.complex64),
        "none": torch.zeros(0, 3),
        "numpy": np.arange(3.0),
    }
    torch.save(entries, "plain.pt")
    assert run("show", entries, pickle_protocol=protocol) == 0
    np.testing.assert_equal(load("0.pt"), load("plain.pt"))
    assert load("0.pt")["torch"] == str(torch.__version__)


def test_a_later_protocol_runs_no_code(capsys):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    assert run("show", {"x": MakesAFolder()}, pickle_protocol=4) == 2
    assert "never loaded" in capsys.readouterr().err
    assert not os.path.exists("made")


def test_a_complex_tensor_is_compared():
    x = torch.ones(4, dtype=torch.complex64)
    assert [run("diff", {"y": x}, {"y": y}) for y in (x, x * 1j)] == [0, 1]


@pytest.mark.parametrize("suffix", [".pt", ".npz", ".safetensors"])
def test_only_reads_only_that(suffix):
    from safetensors.torch import save_file

    entries, path = {"q": torch.ones(4), "large": torch.ones(100_000)}, f"dump{suffix}"
    savers = {".pt": torch.save, ".safetensors": save_file, ".npz": lambda x, to: np.savez(to, **x)}
    savers[suffix](entries, path)
    command = ["show", path, "--no-images", "--max-bytes", "10000"]
    assert (main(command), main([*command, "--only", "q"])) == (2, 0)
