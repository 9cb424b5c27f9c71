import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

import fp8lab
from fp8lab.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run_and_their_own_checks_hold(name, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[name], "utf-8")
    assert runpy.run_path(str(script))


def test_the_commands_in_the_page_on_dumps_run_on_its_examples_files():
    exec(EXAMPLES["dumps-0"], {})
    lines = re.findall(
        r"^fp8lab (.*?) +# exits with (\d)", (ROOT / "docs/dumps.md").read_text("utf-8"), re.M
    )
    assert len(lines) >= 4
    assert [main([*shlex.split(line), "--no-images"]) for line, _ in lines] == [
        int(c) for _, c in lines
    ]


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    names = [*fp8lab.__all__, *fp8lab.reference.__all__, *fp8lab.kernels.__all__]
    assert [name for name in names if not re.search(rf"`(\w+\.)*{name}\b", page)] == []


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_are_stored_as_they_ran_with_their_pictures(notebook):
    cells = [c for c in json.loads(notebook.read_bytes())["cells"] if c["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert "error" not in {output["output_type"] for output in outputs}
    assert "image/png" in json.dumps(outputs)


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    if page in NOTEBOOKS:
        cells = json.loads(text)["cells"]
        text = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    prose = re.sub(r"```.*?```", "", text, flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", prose):
        target = page.parent / path
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
