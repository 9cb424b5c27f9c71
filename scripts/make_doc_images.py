"""Draw the manual's pictures, from the demo and from its own examples."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from fp8lab.cli import main

DOCS = Path(__file__).resolve().parents[1] / "docs"
PICTURES = {
    "demo/dv.png": "demo-dv.png",
    "demo/dv.summary.png": "demo-dv-summary.png",
    "pictures/x.png": "fp8-view.png",
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(["demo", "--out-dir", "demo"])
        for code in re.findall(r"```python\n(.*?)```", (DOCS / "reports.md").read_text(), re.S):
            exec(code, {})
        for source, target in PICTURES.items():
            shutil.copyfile(source, DOCS / target)
