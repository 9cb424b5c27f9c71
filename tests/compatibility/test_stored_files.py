"""Files that the release wrote, which `record.py` made from `samples.py`, still serve."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors

from fp8lab import Capture, compare, load, reference
from fp8lab.cli import main
from fp8lab.interop.files import save

from . import samples

STORED = Path(__file__).parent / "stored"
PROSE = {"place", "cause", "message", "error"}  # keys whose wording may change


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def assert_holds(today, released, path=""):
    """Today's JSON has each released key, with the same value unless that is prose."""
    if isinstance(released, dict):
        assert not released.keys() - today.keys(), path
        for key in released.keys() - PROSE:
            assert_holds(today[key], released[key], f"{path}/{key}")
    elif isinstance(released, list):
        assert len(today) == len(released), path
        for new, old in zip(today, released, strict=True):
            assert_holds(new, old, path)
    else:
        assert today == pytest.approx(released), path


def test_a_reports_tensors_give_the_same_report_again():
    actual, expected = (load(STORED / f"report/{x}.safetensors") for x in ("actual", "expected"))
    assert actual["out"].dtype == np.float16
    np.testing.assert_array_equal(actual["out"], samples.failing_result())
    np.testing.assert_array_equal(expected["out"].exact, samples.expected().exact)
    compare(actual, expected).save("again", tensors=True, max_sequences=0)
    assert_holds(read_json("again/report.json"), read_json(STORED / "report/report.json"))


def test_a_new_report_replaces_the_stored_one_and_no_other_file():
    folder = shutil.copytree(STORED / "report", Path("report"))
    (folder / "mine.txt").write_text("mine")
    compare({"y": [1.0, 2.0]}, {"y": [1.0, 3.0]}).save(folder, tensors=True, max_tensors=0)
    assert sorted(path.name for path in folder.iterdir()) == [
        "actual.safetensors",
        "expected.safetensors",
        "mine.txt",
        "report.html",
        "report.json",
        "report.txt",
    ]
    assert list(read_json(folder / "report.json")["tensors"]) == ["y"]
    assert load(folder / "actual.safetensors")["y"].tolist() == [1, 2]
    for name in ("report.html", "report.txt"):
        assert "y[1] is 2" in (folder / name).read_text("utf-8")


def test_a_tensors_file_opens_whole():
    entries, values = load(STORED / "tensors.safetensors"), samples.values(4, 3)
    assert list(entries) == ["expected", "quantized", "bf16", "window"]
    expected, quantized, bf16, window = entries.values()
    np.testing.assert_array_equal(expected.exact, values)
    np.testing.assert_array_equal(expected.noise, np.full((4, 3), 0.5))
    np.testing.assert_array_equal(expected.bias, np.abs(values))
    np.testing.assert_array_equal(expected.valid, [[True, True, False]] * 4)
    assert expected.axes == ("row", "column")
    assert expected.segments == reference.Segments("row", (0, 1, 4), "group")
    assert (quantized.format, quantized.block) == (reference.E4M3, (-1,))
    np.testing.assert_allclose(quantized.descales()[:, 0], np.abs(values).max(1) / 448, rtol=1e-6)
    np.testing.assert_allclose(quantized.dequantize(), values, rtol=2**-4)
    assert (bf16.dtype, bf16.tolist(), window) == ("bfloat16", values.tolist(), [3, 0])


def test_a_tensors_file_loses_nothing_when_it_is_saved_again():
    """This covers the stored parts "lean" and "reach", whatever the code calls them."""
    path = STORED / "tensors.safetensors"
    save(Path("again.safetensors"), load(path), "fp8lab-tensors")
    contents = []
    for file in (path, Path("again.safetensors")):
        with safetensors.safe_open(file, "numpy") as opened:
            described = json.loads(opened.metadata()["fp8lab"])
        tensors = safetensors.deserialize(file.read_bytes())
        contents.append((described, {name: (x["shape"], x["data"]) for name, x in tensors}))
    (old_description, old_tensors), (new_description, new_tensors) = contents
    assert old_description["entries"]["expected"]["reach"] == 12
    assert "expected.lean" in old_tensors
    assert_holds(new_description, old_description)
    assert new_tensors == old_tensors


def test_a_capture_opens_whole_and_can_be_replaced():
    path = shutil.copy(STORED / "capture.safetensors", "capture.safetensors")
    calls = Capture.load(path)
    assert list(calls) == ["attention", "attention#2"]
    first, second = calls.values()
    tensors = first.q, first.k, first.v, first.dout
    for x, values in zip(tensors, samples.attention_inputs(), strict=True):
        assert (x.dtype, x.tolist()) == ("bfloat16", values.tolist())
    assert first.options == {"causal": True, "window": (2, 0), "softmax_scale": 0.25}
    assert (first.unsupported, second.dout) == (None, None)
    assert "dropout of 0.5" in second.unsupported
    assert 0 < calls.costs("fp8lab")["attention"]["fp8lab"]["dq"].total < 0.2
    Capture({"one": first}).save(path)
    assert list(Capture.load(path)) == ["one"]


@pytest.mark.parametrize("name", samples.COMMANDS)
def test_the_commands_print_every_released_key(name, monkeypatch, capsys):
    monkeypatch.chdir(STORED)
    assert main(samples.COMMANDS[name].split()) == {"show": 0, "diff": 1, "error": 2}[name]
    assert_holds(json.loads(capsys.readouterr().out), read_json(f"{name}.json"))


@pytest.mark.parametrize("operation", ["attention", "scaled_matmul", "quantize"])
def test_a_reproducer_makes_the_same_inputs_and_finds_its_fault(operation):
    released = read_json(STORED / "reproducers.json")[operation]
    reproducer = runpy.run_path(str(STORED / f"reproducer_{operation}.py.txt"))
    assert samples.input_sums(reproducer["CASE"]) == pytest.approx(released["inputs"])
    with pytest.raises(AssertionError, match=rf"\b{released['kind']}\b"):
        reproducer["test_case"]()
