"""Write `stored/` with the released fp8lab, commit 2e97595. Never run it on later code.

From the repository's root:

    mkdir ../released && git archive 2e97595 fp8lab | tar -x -C ../released
    PYTHONPATH=$PWD/../released python tests/compatibility/record.py
"""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import fp8lab
from fp8lab import cli, reference
from fp8lab.interop.files import save

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests/compatibility/stored"
sys.path.insert(0, str(ROOT))  # only now, so that fp8lab above is the released one

from tests.compatibility import interface, kernels, samples  # noqa: E402


def record_report():
    """The images are cut short, and taken out of the page: they are large, and never read."""
    report = fp8lab.compare(samples.failing_result(), samples.expected())
    report.save("report", tensors=True, max_sequences=0)
    for image in Path("report").glob("*.png"):
        image.write_bytes(image.read_bytes()[:128])
    page = Path("report/report.html")
    page.write_text(re.sub(r"base64,[^\"]*", "base64,", page.read_text("utf-8")), "utf-8")


def record_tensors():
    """One entry of each type, and an `Expected` with every part that is stored."""
    exact = samples.values(4, 3)
    expected = reference.Expected(
        exact,
        noise=0.5,
        bias=np.abs(exact),
        valid=[True, True, False],
        axes=("row", "column"),
        segments=reference.Segments("row", (0, 1, 4), "group"),
        lean=exact / 2,
        reach=12.0,
    )
    entries = {
        "expected": expected,
        "quantized": reference.quantize(exact, "e4m3", block=-1),
        "bf16": exact.astype("bfloat16"),
        "window": [3, 0],
    }
    save(Path("tensors.safetensors"), entries, "fp8lab-tensors")


def record_capture():
    q, k, v, dout = (torch.tensor(x).bfloat16().transpose(1, 2) for x in samples.attention_inputs())
    window = torch.ones(6, 6, dtype=torch.bool).tril().triu(-2)
    attend = torch.nn.functional.scaled_dot_product_attention
    with fp8lab.capture() as calls:
        attend(q.requires_grad_(), k, v, window, scale=0.25).backward(dout)
        attend(q, k, v, dropout_p=0.5)
    calls.save("capture.safetensors")


def record_commands():
    for name, line in samples.COMMANDS.items():
        with open(f"{name}.json", "w") as file, contextlib.redirect_stdout(file):
            cli.main(line.split())


def record_reproducers():
    """They end in .txt so that neither pytest nor the formatter takes them up."""
    small = {"device": "numpy", "max_length": 40, "count": 0, "repeats": 1}
    sweeps = {
        "attention": partial(
            fp8lab.sweep,
            reference.attention,
            kernels.attention_with_doubled_scale,
            dims=16,
            skip="backward",
            recipe=reference.GENERIC,
        ),
        "scaled_matmul": partial(
            fp8lab.sweep,
            reference.scaled_matmul,
            kernels.matmul_without_its_last_row,
            multiple_of=8,
        ),
        "quantize": partial(
            fp8lab.sweep,
            reference.quantize,
            partial(kernels.quantize, rounding="toward_zero"),
            format=reference.E4M3,
            block=32,
        ),
    }
    found = {}
    for name, sweep in sweeps.items():
        with tempfile.TemporaryDirectory() as folder:
            report = sweep(**small, out_dir=folder)
            text = re.sub(r" *sys\.path\.insert.*\n", "", report.reproducer.read_text("utf-8"))
        Path(f"reproducer_{name}.py.txt").write_text(text, "utf-8")
        found[name] = {"kind": report.findings[0].kind, "inputs": samples.input_sums(report.case)}
    Path("reproducers.json").write_text(json.dumps(found) + "\n", "utf-8")


def record_interface():
    described = interface.describe("capture.safetensors")
    lines = [f"{json.dumps(name)}: {json.dumps(described[name])}" for name in sorted(described)]
    Path("interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    if Path(fp8lab.__file__).is_relative_to(ROOT):
        sys.exit("fp8lab is this checkout's. Put the released one on PYTHONPATH")
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    os.chdir(STORED)
    record_report()
    record_tensors()
    record_capture()
    record_commands()
    record_reproducers()
    record_interface()
